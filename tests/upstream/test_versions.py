"""Every usual way to name a version of PyTorch."""

import hashlib
import re
import shlex
import shutil
from datetime import date
from itertools import count
from types import SimpleNamespace

import pytest

from lab import Upstream
from torchrepro.model.progress import Progress
from torchrepro.options.revision import revision
from torchrepro.upstream.mirror import Mirror
from torchrepro.upstream.versions import find_version
from torchrepro.util.errors import UsageError
from torchrepro.util.state import Home

GITHUB = "https://github.com/pytorch/pytorch"
HUD = "https://hud.pytorch.org"


def landing(title, number):
    return f"{title} (#{number})\n\nPull Request resolved: {GITHUB}/pull/{number}\nApproved by: somebody"


def revert(title, number, sha):
    return f'Revert "{title} (#{number})"\n\nThis reverts commit {sha}.\n\nReverted {GITHUB}/pull/{number} on behalf of'


@pytest.fixture(scope="module")
def history(sample, tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    upstream = Upstream(shutil.copytree(sample.path, folder / "upstream"))
    shas = dict(zip(("aug18", "aug19", "aug20", "aug21"), sample.nights, strict=True))

    def add(name, message):
        shas[name] = upstream.commit(message=message)

    add("short", landing("Short", 130))
    add("first", landing("Twice", 1300))
    add("undone", revert("Twice", 1300, shas["first"]))
    add("again", landing("Twice", 1300))
    add("follower", landing("Mend what #1300 broke (#1300)", 13001) + f"\nFollows {GITHUB}/pull/1300 and #1500")
    add("gone", landing("Gone", 1400))
    add("removed", revert("Gone", 1400, shas["gone"]))
    add("imported", f"Imported\n\nSummary: Pull Request\n\nPull Request resolved: {GITHUB}/pull/1450")
    upstream.git("checkout", "--quiet", "-b", "release/2.6", shas["aug19"])
    add("picked", landing("Twice", 1300).replace("\n", " (#1350)\n", 1) + f"\n(cherry picked from {shas['again']})")
    add("release", "Pin the dependencies")
    for tag, name in {"v2.6.0-rc1": "picked", "v2.6.0": "release", "v2.5.0": "aug18", "2.5": "aug19"}.items():
        upstream.git("tag", "-a", "-m", tag, tag, shas[name])
    upstream.git("branch", "2026-08-18", shas["short"])
    upstream.git("checkout", "--quiet", "nightly")
    shas["cut20"] = upstream.git("rev-parse", "nightly~1")
    add("cut23", f"2026-08-23 nightly release ({shas['aug21']})")
    upstream.git("checkout", "--quiet", "main")
    shas["before21"] = upstream.git("rev-parse", f"{shas['aug21']}~2")
    return SimpleNamespace(upstream=upstream, shas=shas, home=Home(folder / "home", folder / "cache"))


@pytest.fixture(scope="module")
def find(history):
    mirror = Mirror(f"file://{history.upstream.path}", history.home, Progress())
    short = {f"{name}_7": sha[:7] for name, sha in history.shas.items()}
    return lambda name: find_version(mirror, revision(name.format(**history.shas, **short)))


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("2.14.0a0+git{picked_7}", "picked"),  # First, while the release branches are still to be fetched.
        ("2.14.0.dev20260819+cu130", "aug19"),
        ("2.14.0.dev20260819", "aug19"),
        ("torch==2.14.0.dev20260819+rocm7.2", "aug19"),
        ("[pip3] torch==2.14.0.dev20260819+cpu", "aug19"),
        ("torch-2.14.0.dev20260819+cu130", "aug19"),
        ("dist/torch-2.14.0.dev20260819+cu130-cp312-cp312-manylinux_2_28_x86_64.whl", "aug19"),
        ("https://example.invalid/torch-2.14.0.dev20260819%2Bcpu-cp312-none-any.whl#sha256=ab", "aug19"),
        (" PyTorch version: 2.14.0.dev20260819+cu130\n", "aug19"),
        ("2026-08-21", "aug21"),
        ("20260821", "aug21"),
        ("2026-08-23", "aug21"),
        ("2026-08-21~2", "before21"),
        ("2.14.0.dev20260821+cpu^^", "before21"),
        ("nightly", "aug21"),
        ("nightly~2", "aug20"),
        ("2.14.0a0+git{again_7}", "again"),
        ("2.14.0.dev20260819+git{again_7}", "again"),
        ("2.14.0a0+git{cut20_7}", "aug20"),
        ("2.14.0a0+{again_7}.nv26.08", "again"),
        ("2.6.0+rocm6.4.0.git{release_7}", "release"),
        ("2.6.0", "release"),
        ("v2.6.0", "release"),
        ("'2.6.0+cu124'", "release"),
        ("2.6", "release"),
        ("2.6.0rc1", "picked"),
        ("2.6.0-rc1", "picked"),
        ("v2.6.0^", "picked"),
        (f"{GITHUB}/releases/tag/v2.6.0", "release"),
        ("#130", "short"),
        ("#1300", "again"),
        ("#1300~1", "undone"),
        ("#1350", "picked"),
        ("#1450", "imported"),
        ("PR #13001", "follower"),
        ("pytorch/pytorch#130", "short"),
        (f"{GITHUB}/pull/1300/files#diff-12", "again"),
        (f"{GITHUB}/pull/130#issuecomment-1300", "short"),
        (f"{HUD}/pr/130", "short"),
        (f"{HUD}/pr/pytorch/pytorch/130#20830570884", "short"),
        (f"{GITHUB}/commit/{{first}}", "first"),
        (f"{GITHUB}/commit/{{first_7}}^", "short"),
        (f"{GITHUB}/pull/1300/commits/{{first}}", "first"),
        (f"{HUD}/pytorch/pytorch/commit/{{first}}#123-box", "first"),
        (f"{HUD}/commit/pytorch/pytorch/{{cut20}}", "aug20"),
        ("2.5", "aug19"),  # A tag or branch of that very name comes first.
        ("2026-08-18", "short"),
        ("{again_7}~1", "undone"),
    ],
)
def test_a_name_stands_for_its_commit(find, history, name, meant):
    assert find(name).sha == history.shas[meant]


def test_two_nights_of_one_commit_stay_apart(find):
    nights = [find(name).night for name in ("2026-08-21", "2.14.0.dev20260823", "{cut23}", "{aug21}", "nightly~1")]
    assert [night and night.date[-2:] for night in nights] == ["21", "23", "23", None, "21"]


def test_a_revert_or_a_second_landing_is_told(find, history):
    assert find("#130").warning == ""
    assert find("#1300").warning.endswith(f"The earlier ones: {history.shas['first'][:12]}.")
    assert find("#1400").warning == f"#1400 was reverted in {history.shas['removed'][:12]}."


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("2026-08-22", "The nearest are 2026-08-21 and 2026-08-23"),
        ("2.14.0.dev20990101+cpu", "The newest is 2026-08-23"),
        ("20200101", "The oldest is 2026-08-18"),
        ("2026-02-30", "nor a real date"),
        ("0.29.0.dev20260819+cu130", "was torch 2.14.0"),
        ("2.14.0a0", "matches every commit"),
        ("2.14.0a0+git0000000", "not on main, nightly or a release branch"),
        ("2.7.1+cpu", "no release v2.7.1"),
        ("#13", "has not landed"),
        ("#1500", "name pull/1500/head"),
        ("https://github.com/pytorch/vision/pull/1300", "another repository"),
        ("2.6.0~999", "does not exist"),
        ("1300", "is not a commit, tag or branch"),
    ],
)
def test_a_name_that_fits_no_commit_is_explained(find, name, message):
    with pytest.raises(UsageError, match=message):
        find(name)


@pytest.mark.parametrize(
    "name", ["", "#", "-x", "torchvision==0.21.0", "a b", "#1300\x1b", f"{GITHUB}/issues/5", "#1" + "^" * 100_000 + "x"]
)
def test_what_is_no_name_is_refused_at_once(name):
    with pytest.raises(ValueError, match="expected a commit, tag or branch"):
        revision(name)


def commit_like_a_date(upstream):
    """About one commit in 100,000 begins with one."""
    person = "T <t@example.invalid> 0 +0000"
    start = f"tree {upstream.git('rev-parse', 'main^{tree}')}\nauthor {person}\ncommitter {person}\n\n"
    texts = (f"{start}{number}\n".encode() for number in count())
    pattern = re.compile(r"20\d\d(0[1-9]|1[012])[012][1-8]")
    found = next(
        text for text in texts if pattern.match(hashlib.sha1(b"commit %d\0%s" % (len(text), text)).hexdigest())
    )
    (upstream.path / "commit").write_bytes(found)
    return upstream.git("hash-object", "-w", "-t", "commit", "commit")


def test_eight_digits_that_begin_a_commit_are_that_commit(upstream, sample, tmp_path):
    sha = commit_like_a_date(upstream)
    day = date.fromisoformat(sha[:8]).isoformat()
    upstream.git("checkout", "--quiet", "nightly")
    upstream.commit(message=f"{day} nightly release ({sample.nights[0]})")
    mirror = Mirror(str(upstream.path), Home(tmp_path / "home", tmp_path / "cache"), Progress())
    found = find_version(mirror, sha[:8])
    assert (found.sha, "Write a night with dashes" in found.warning) == (sha, True)
    assert find_version(mirror, day).sha == sample.nights[0]


def test_a_command_says_once_what_it_took_and_prints_a_line_that_keeps_to_it(new_machine, history):
    done = new_machine(history.upstream.path).run("nightly", "--sha", "#1300", "--dry-run", "--json")
    again = history.shas["again"]
    assert done.stderr.count(f"#1300 is {again[:12]}: Twice (#1300)") == done.stderr.count("more than once") == 1
    for words in (shlex.split(run["reproduce"], comments=True) for run in done.json["runs"]):
        assert words[words.index("--sha") + 1] == again


@pytest.mark.parametrize("name", ["#1300", f"{GITHUB}/pull/1300", "torch==2.14.0a0+git{}"])
def test_a_run_is_named_by_its_version(new_machine, history, name):
    again = history.shas["again"]
    done = new_machine(history.upstream.path).run("triage", name.format(again[:7]), code=2)
    assert f"There is no sample run of commit {again[:12]}" in done.stderr


def test_select_takes_versions_in_a_clone_that_has_only_main(new_machine, history, tmp_path):
    history.upstream.git("clone", "--quiet", history.upstream.path, tmp_path / "clone")
    done = new_machine(tmp_path / "clone").run("select", "--base=2026-08-20", "--sha=nightly", "--dry-run", "--json")
    expected = history.upstream.git("diff", "--name-only", history.shas["aug20"], history.shas["aug21"]).split()
    assert sorted(done.json["changed"]) == expected

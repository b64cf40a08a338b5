"""--patch."""

from pathlib import Path

import pytest

from knobs import answers, knob, native, other_native, other_python, python
from lab import failed_ids
from projects import new_repository
from torchrepro.model.progress import Progress
from torchrepro.upstream.mirror import Mirror
from torchrepro.upstream.patches import DoesNotApply, read_patches
from torchrepro.util.errors import UsageError
from torchrepro.util.state import Home

PORT = "torch/port.py"


def patch_of(repository, files, path):
    repository.commit(files)
    path.write_text(repository.git("diff", "HEAD~1") + "\n")
    repository.git("reset", "--quiet", "--hard", "HEAD~1")
    return path


def test_a_patch_is_carried_and_where_it_stops_applying_commits_are_untestable(host, tmp_path):
    upstream, unported, ported = host.upstream, "raise SystemExit('not ported')\n", "PORTED = True\n"
    start = {PORT: unported, "torch/knobs.py": ("import importlib,", "import torch.port, importlib,")}
    commits = host.history(start)[1:]
    patch = patch_of(upstream, {PORT: ported, **native("b")}, tmp_path / "port.diff")
    changes = [python("a"), other_native(), {PORT: "raise SystemExit('moved')\n"}, python("c"), {PORT: unported}]
    commits += map(upstream.commit, [*changes, {PORT: ported, **native("b")}, other_python()])  # It lands upstream.
    done = host.bisect(commits, knob("a"), knob("c"), "--patch", patch)
    assert answers(done, commits) == [("culprit", [1]), ("range", [3, 4, 5])]
    assert f"--patch does not apply to {commits[3][:12]}, {commits[4][:12]}" in " ".join(
        done.json["results"][1]["notes"]
    )

    words = ("--engine=host", "-i", "test_knobs")
    red = host.machine.test(commits[0], *words, "--patch", patch, code=1)
    assert failed_ids(red) == [knob("b")] and "-patched-" in red["image"]["ref"]
    assert [Path(red["path"], "inputs", name).read_text() for name in red["patches"]] == [patch.read_text()]
    assert (
        "There is no sample image"
        in host.machine.run("test", "--category=cpu", "--sha", commits[0], *words, code=2).stderr
    )
    again = host.machine.run("build", "--engine=host", "--sha", commits[0], "--patch", patch, "--json").json
    assert again["image"]["id"] == red["image"]["id"]
    refused = host.machine.run("build", "--engine=host", "--sha", commits[3], "--patch", patch, code=2).stderr
    assert f"The patch port.diff does not apply to {commits[3][:12]}" in refused


def test_a_run_brings_its_patches_to_bisect(host, tmp_path):
    commits = host.history()
    patch = patch_of(host.upstream, python("both"), tmp_path / "half.diff")
    commits += map(host.upstream.commit, (other_python(), native("both")))
    words = ("--engine=host", "--build", "-i", "test_knobs", "--patch", patch)
    host.machine.test(commits[0], *words)
    red = host.machine.test(commits[-1], *words, code=1)
    patch.unlink()
    done = host.machine.run("bisect", red["id"], "--json")
    assert answers(done, commits) == [("culprit", [2])] and "tried with --patch" in done.json["markdown"]
    assert any(f"{red['id']} ran with --patch" in note for note in host.machine.inspect("triage", red["id"])["notes"])
    assert "(with --patch" in host.machine.run("report", red["id"]).output


def test_a_build_that_breaks_only_with_the_patch_says_so(host, tmp_path):
    header = "aten/src/ATen/native/port.h"
    commits = host.history({header: "using Old = int;\n"})[1:]
    uses = {"aten/src/ATen/native/port.cpp": '#include "port.h"\nOld port;\n'}
    patch = patch_of(host.upstream, uses, tmp_path / "uses.diff")
    commits.append(host.upstream.commit({header: ("Old", "New")}))
    done = host.bisect(commits, "--build", "--patch", patch)
    assert answers(done, commits) == [("culprit", [1])] and "tried with --patch uses.diff" in done.json["markdown"]
    assert f"--patch {patch}" in done.json["results"][0]["reproduce"]


@pytest.fixture
def small(tmp_path):
    repository = new_repository(tmp_path / "small", {"f": "".join(f"{n}\n" for n in range(20))})
    mirror = Mirror(str(repository.path), Home(tmp_path / "state", tmp_path / "cache"), Progress())
    repository.read_patches = lambda *names: read_patches(mirror, tmp_path, list(map(str, names)))
    return repository


def test_a_commit_is_a_patch_and_is_not_applied_twice(small):
    fix = small.commit({"f": small.read("f") + "added\n"})
    rewritten = small.commit({"f": "all new\n"})
    patches = small.read_patches(fix)
    assert [list(patches.changes(sha)) for sha in (small.first, fix, rewritten)] == [["f"], [], []]


def test_a_patch_that_landed_is_not_needed_after_its_lines_are_edited(small, tmp_path):
    patch = patch_of(small, {"f": ("10\n", "ten\n")}, tmp_path / "p.diff")
    other = patch_of(small, {"g": "new\n"}, tmp_path / "other.diff")
    small.commit({"f": ("10\n", "ten\n")})
    edited = small.commit({"f": ("11\n", "eleven\n")})
    assert [list(small.read_patches(*both).changes(edited)) for both in ((patch, other), (other, patch))] == [["g"]] * 2


def test_a_revert_has_not_landed_because_older_commits_lack_what_it_reverts(small, tmp_path):
    small.commit({"f": ("10\n", "ten\n")})
    revert = patch_of(small, {"f": ("ten\n", "10\n")}, tmp_path / "p.diff")
    edited = small.commit({"f": ("11\n", "eleven\n")})
    assert not small.read_patches(revert).apply_to(edited)


def test_a_series_may_land_as_one_commit(small, tmp_path):
    first = patch_of(small, {"f": ("10\n", "ten\n")}, tmp_path / "1.diff")
    small.commit({"f": ("10\n", "ten\n")})
    second = patch_of(small, {"f": ("ten\n", "TEN\n")}, tmp_path / "2.diff")
    small.git("reset", "--quiet", "--hard", small.first)
    squashed = small.commit({"f": ("10\n", "TEN\n")})
    patches = small.read_patches(first, second)
    assert not patches.changes(squashed) and not patches.diff(small.first, squashed)


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        (lambda text: text.encode("utf-16"), "is not a patch that git can read"),
        (lambda text: text.replace(" a/", " ").replace(" b/", " ").encode(), "no a/ and b/"),
        (lambda text: b"", "is not a patch that git can read"),
        (lambda text: text.replace("\n", "\r\n").encode(), "Windows line ends"),
        (lambda text: b"diff --git a/f b/f\nold mode 100644\nnew mode 100755\n", "cannot carry a changed"),
    ],
)
def test_a_patch_that_was_spoilt_is_named(small, tmp_path, saved, said):
    path = patch_of(small, {"f": ("10\n", "ten\n")}, tmp_path / "p.diff")
    path.write_bytes(saved(path.read_text()))
    with pytest.raises((UsageError, DoesNotApply), match=said):
        small.read_patches(path).changes(small.first)

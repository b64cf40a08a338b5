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
    assert answers(host.machine.run("bisect", red["id"], "--json"), commits) == [("culprit", [2])]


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


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        (lambda text: text.encode("utf-16"), "is not a patch that git can read"),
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

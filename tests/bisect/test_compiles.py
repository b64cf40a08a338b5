"""How bisect compiles: the cheap way where that is exact, and never leaving the kept tree to answer for a commit."""

import json
from pathlib import Path

import pytest

from knobs import answers, before_build, knob, native, other_native, other_python, python
from scripted import ScriptedEngine
from torchrepro.answers.packages import PackageAnswer

SOFTMAX = "aten/src/ATen/native/SoftMax.cpp"
TEST = "test/test_nn.py::TestNN::test_softmax_large_logits"
CULPRIT = {SOFTMAX: ("self[i] - largest", "self[i]")}


def comment():
    return {"aten/src/ATen/native/BinaryOps.cpp": ("AT_KERNEL add", "// Adds.\nAT_KERNEL add")}


def steps(done):
    record = json.loads(Path(done.json["path"], "run.json").read_text())
    return [(step["kind"], step["outcome"]) for step in record["steps"] if step["kind"] in ("compile", "install")]


@pytest.fixture(params=["host", "contained"])
def bisector(request):
    return request.getfixturevalue(request.param)


@pytest.mark.slow
def test_edits_to_native_files_are_probed_with_no_wheel(bisector):
    commits = bisector.history(comment(), other_python(), CULPRIT, comment())
    done = bisector.bisect(commits, TEST)
    assert answers(done, commits) == [("culprit", [3])]
    assert steps(done) == [("compile", "passed")] * 2


def test_an_incremental_command_that_installs_nothing_proves_nothing(contained):
    only_version = "import runpy; runpy.run_path('tools/build_libtorch.py')['write_version']()"
    contained.machine.configure(build={"incremental": ["python", "-B", "-c", only_version]})
    commits = contained.history(CULPRIT, comment())
    done = contained.bisect(commits, TEST)
    assert answers(done, commits) == [("culprit", [1])]
    assert steps(done) == [("compile", "retried"), ("compile", "passed"), ("install", "passed")]


def test_a_damaged_tree_hides_no_commit(host):
    commits = host.history(native("a"), native("b"))
    for end in (commits[0], commits[-1]):
        host.build(end)
    (host.machine.home / "cache/builds/sample-host/tree/build/aten/src/ATen/native/SoftMax.cpp.o").write_text("junk")
    done = host.bisect(commits, knob("a"))
    assert answers(done, commits) == [("culprit", [1])]
    assert ("compile", "retried") in steps(done)


def test_the_commit_whose_module_is_not_packaged_is_blamed(host):
    lazy = "import importlib\ndef value():\n    return importlib.import_module('torch.newpkg.impl').VALUE\n"
    unpackaged = {"torch/newpkg/impl.py": "VALUE = 0\n", "torch/knob_a.py": lazy}
    commits = host.history(other_python(), unpackaged, comment(), other_python())
    assert answers(host.bisect(commits, knob("a")), commits) == [("culprit", [2])]


def test_an_outage_is_not_stored_as_a_commit_that_does_not_build(host, tmp_path):
    pip = "WARNING: Retrying: Temporary failure in name resolution\\nERROR: No matching distribution found for numpy"
    downloads = before_build(f"if test -e {tmp_path}/outage; then printf '{pip}'; exit 1; fi")
    commits = host.history(downloads | native("a"), native("b"))
    for end in (commits[0], commits[-1]):
        host.build(end)
    (tmp_path / "outage").touch()
    assert "could not download" in host.bisect(commits, knob("a"), code=3).output
    (tmp_path / "outage").unlink()
    assert answers(host.bisect(commits, knob("a")), commits) == [("culprit", [1])]


def test_a_compiler_out_of_memory_is_the_hosts_fault(scripted, monkeypatch):
    commits = scripted.history(native("a"), native("b"))
    for end in (commits[0], commits[-1]):
        scripted.build(end)
    with monkeypatch.context() as patch:
        patch.setattr(ScriptedEngine, "_compile", failing_with("cc1plus: out of memory allocating 65536 bytes"))
        said = scripted.bisect(commits, knob("a"), code=3).output
    assert ("because of this host" in said, "does not compile" in said) == (True, False)
    assert answers(scripted.bisect(commits, knob("a")), commits) == [("culprit", [1])]


def failing_with(line):
    return lambda *_: print(line) or 1


def test_a_stored_build_failure_is_tried_again_before_an_answer_rests_on_it(scripted, monkeypatch):
    commits = scripted.history(native("a"), native("b"))
    for end in (commits[0], commits[-1]):
        scripted.build(end)
    with monkeypatch.context() as patch:
        patch.setattr(ScriptedEngine, "_compile", failing_with("c++: internal compiler error: Segmentation fault"))
        assert "does not compile" in scripted.bisect(commits, knob("a")).json["markdown"]
    assert "does not compile" not in scripted.bisect(commits, knob("a"), "--max-compiles=0").json["markdown"]
    assert answers(scripted.bisect(commits, knob("a")), commits) == [("culprit", [1])]


def released(bisector, commits):
    """Name both ends' images, as ones that torchrepro did not build."""
    store, options = bisector.machine.store, []
    for flag, sha in (("--good-image", commits[0]), ("--bad-image", commits[-1])):
        contents = store.contents[bisector.build(sha)["id"]]
        options += [flag, store.add(contents, {}).id]
    return options


@pytest.mark.parametrize(
    ("changes", "has_compiled", "answer"),
    [
        ([other_native(), native("a"), other_native()], False, ("range", [1, 2, 3])),
        ([other_native(), python("a"), other_python()], False, ("culprit", [2])),
        ([native("a"), other_python()], False, ("range", [1])),
        ([native("a"), other_python()], True, ("range", [1])),
    ],
)
def test_a_budget_of_no_compiles_builds_nothing_between_two_releases(
    scripted, monkeypatch, changes, has_compiled, answer
):
    monkeypatch.setattr("torchrepro.bisect.point_images.same_environment", lambda *_: False)
    monkeypatch.setattr("torchrepro.bisect.failure.search.find_packages", lambda *_: PackageAnswer())
    commits, store = scripted.history(*changes), scripted.machine.store
    images = released(scripted, commits)
    if has_compiled:  # Its builds are no evidence without that of the bad commit, which is gone.
        before = set(store.images)
        scripted.bisect(commits, knob("a"), *images)
        for name in set(store.images) - before:
            if store.contents[store.images[name].id].commit == commits[-1]:
                del store.images[name]
    done = scripted.bisect(commits, knob("a"), *images, "--max-compiles=0")
    assert answers(done, commits) == [answer]
    record = json.loads(Path(done.json["path"], "run.json").read_text())
    assert not {"toolchain", "compile"} & {step["kind"] for step in record["steps"]}


@pytest.mark.parametrize("check", [[f"--test={knob('a')}"], ["--command=python -c 'print(1)'", "--metric=time"]])
def test_a_budget_of_no_compiles_builds_no_good_end_that_nobody_named(scripted, check):
    bad = scripted.history(*(other_python() for _ in range(16)), python("a"))[-1]
    scripted.build(bad)
    done = scripted.machine.run("bisect", "--engine=host", "--bad", bad, *check, "--max-compiles=0", code=None)
    assert "built first" not in done.output

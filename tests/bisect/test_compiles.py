"""How bisect compiles: the cheap way where that is exact, and never leaving the kept tree to answer for a commit."""

import json
from pathlib import Path

import pytest

from knobs import answers, before_build, knob, native, other_python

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

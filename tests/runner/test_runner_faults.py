"""What the runner, the disk or the number of shards did is none of PyTorch's failures."""

import shutil
from pathlib import Path

import pytest

from lab import TORCHREPRO, Machine, Upstream, case_file, failed_ids

pytestmark = pytest.mark.slow

RUN_TEST = "test/run_test.py"
FILLS = """
def test_a(self): self.assertNotIn("wrong", os.environ["TROUBLE"])
def test_b(self):
    if "full" in os.environ["TROUBLE"]: raise OSError(28, "No space left on device")
"""
# torchrepro, on a host whose disk has 1 GiB free.
LITTLE_SPACE = (
    "import runpy, shutil; real = shutil.disk_usage; shutil.disk_usage = lambda path: real(path)._replace(free=2**30);"
    "runpy.run_module('torchrepro', run_name='__main__')"
)


def when(trouble, code):
    return f"import os, sys\nif os.environ.get('TROUBLE') == '{trouble}':\n    {code}\n"


@pytest.fixture(scope="module")
def built(sample, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runner")
    upstream = Upstream(Path(shutil.copytree(sample.path, folder / "upstream")))
    upstream.git("reset", "--quiet", "--hard", sample.nights[-2])
    at_start = when("import", "import pkg_resources_gone") + when("exit", "sys.exit('Missing pip dependency: x')")
    upstream.commit({RUN_TEST: ("import argparse\n", f"import argparse\n{at_start}")})
    at_end = "    return int(failed) + (os.environ.get('TROUBLE') == 'end' and {}['stats'])"
    files = {
        RUN_TEST: ("    return int(failed)", at_end),
        "torch/__init__.py": when("torch", "import gone") + upstream.read("torch/__init__.py"),
        "test/test_fills.py": case_file(FILLS),
    }
    machine = Machine(folder / "machine", upstream.path)
    machine.sha = upstream.commit(files)
    machine.configure(engine="host")
    machine.run("build", "--sha", machine.sha)
    return machine


@pytest.mark.parametrize(
    ("trouble", "error"),
    [("import", "No module named 'pkg_resources_gone'"), ("exit", "Missing pip dependency: x"), ("end", "KeyError")],
)
def test_a_runner_that_dies_fails_no_test(built, trouble, error):
    built.env["TROUBLE"] = trouble
    record = built.test(built.sha, "-i", "test_nn", "test_torch", "--allow-failures", code=3)
    first = record["reason"].splitlines()[0]
    assert first.startswith("The runner did not start") and error in first
    assert (record["counts"]["failed"], record["failures"]) == (0, [])
    assert built.inspect("triage", record["id"])["new"] == []


def test_a_torch_that_cannot_be_imported_is_pytorchs_failure(built):
    built.env["TROUBLE"] = "torch"
    (failure,) = built.test(built.sha, "-i", "test_nn", code=1)["failures"]
    assert failure["message"].startswith("ModuleNotFoundError: No module named 'gone'")


def test_bisect_steps_over_commits_whose_runner_does_not_start(new_machine, upstream):
    machine = new_machine(upstream.path)
    machine.configure(engine="host")
    good = upstream.commit({"test/test_x.py": case_file("def test_it(self): pass")})
    upstream.commit({RUN_TEST: ("import argparse\n", "import argparse, gone\n")})
    upstream.commit({"test/test_x.py": ("pass", "pass  # Still good.")})
    mended = upstream.commit({RUN_TEST: ("import argparse, gone\n", "import argparse\n")})
    culprit = upstream.commit({"test/test_x.py": ("pass", "self.fail()")})
    asked = ("bisect", "--test", "test/test_x.py", "--good", good, "--bad")
    (result,) = machine.inspect(*asked, culprit)["results"]
    assert (result["verdict"], result["commits"]) == ("culprit", [culprit])
    assert "The runner did not start" in machine.run(*asked, f"{mended}~", code=3).output


@pytest.mark.parametrize(("trouble", "failed"), [("full", []), ("full wrong", ["test/test_fills.py::T::test_a"])])
def test_what_a_full_disk_failed_is_forgiven_on_resume_and_nothing_else_is(built, trouble, failed):
    built.env["TROUBLE"] = trouble
    test = ("test", "--category=cpu", *built.options, "--sha", built.sha, "-i", "test_fills", "--json")
    first = built.call(TORCHREPRO[0], "-c", LITTLE_SPACE, *test, code=3).json
    assert "disk is full" in first["reason"] and failed_ids(first) == failed
    built.env["TROUBLE"] = ""
    record = built.call(*TORCHREPRO, "test", "--json", "--resume", first["id"], code=len(failed)).json
    assert (failed_ids(record), record["counts"]["passed"]) == (failed, 2 - len(failed))


def test_a_shard_that_has_no_file_exits_0_and_never_stands_for_the_job(built):
    built.env["TROUBLE"] = ""
    spare = built.test(built.sha, "-i", "test_nn", "--shard=2/2")
    assert (spare["conclusion"], spare["steps"]) == ("skipped", [])
    assert built.inspect("triage", spare["id"])["conclusion"] == "error"
    built.test(built.sha, "-i", "test_nn", "--shard=1/2")
    assert built.inspect("triage", spare["id"])["conclusion"] == "success"

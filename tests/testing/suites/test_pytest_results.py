"""Real pytest, on this host, through the script that containers run."""

import subprocess
import sys

import pytest

from torchrepro.config.loader import SCRIPTS
from torchrepro.results import pytest_events
from torchrepro.results.cases import Ending
from torchrepro.results.logscan import Log
from torchrepro.results.run_test_log import Markers

A, B, FILE, ALL = "suite/t/test_x.py::test_a", "suite/t/test_x.py::test_b", "suite/t/test_x.py", "suite/t"
HEAD = "import os, pytest\ndef test_a(): pass\n"
TEARDOWN = "@pytest.fixture\ndef f():\n    yield\n    1 / 0\ndef test_b(f): pass"


def results_of(folder, source, target="t", *arguments):
    (folder / "t").mkdir(exist_ok=True)
    (folder / "t" / "test_x.py").write_text(source)
    argv = [sys.executable, SCRIPTS / pytest_events.DRIVER, folder / "events.jsonl", target, *arguments]
    with (folder / "log").open("w+b") as log:
        code = subprocess.run(argv, cwd=folder, stdout=log, stderr=log).returncode
        return pytest_events.merge(0, ALL, folder, Markers(Log(log)), Ending(code))


def cases_of(*arguments):
    return results_of(*arguments).cases


def run(*arguments):
    return {test: case.status for test, case in cases_of(*arguments).items()}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("", {}),
        ("import nowhere", {FILE: "failed"}),
        ("import os; os._exit(0)", {ALL: "failed"}),
        (HEAD + "def test_b(): os._exit(0)", {A: "passed", B: "failed"}),
        (HEAD + "def test_b(): pytest.exit('enough', returncode=0)", {A: "passed", B: "failed"}),
        (HEAD + "import atexit; atexit.register(os._exit, 9)", {A: "passed", ALL: "failed"}),
        (HEAD + TEARDOWN, {A: "passed", B: "failed"}),
        (HEAD + "@pytest.mark.skip\ndef test_b(): pass", {A: "passed", B: "skipped"}),
        (HEAD + "@pytest.mark.xfail\ndef test_b(): 1 / 0", {A: "passed", B: "skipped"}),
    ],
)
def test_only_a_test_that_ran_to_its_end_passes(tmp_path, source, expected):
    assert run(tmp_path, source) == expected


def test_tests_that_were_collected_and_never_run_are_a_failure(tmp_path):
    assert run(tmp_path, HEAD, "t", "--collect-only") == {ALL: "failed"}


def test_a_file_that_fails_to_import_has_the_exception_as_its_message(tmp_path):
    (tmp_path / "t").mkdir()
    (tmp_path / "t/test_y.py").write_text("raise ImportError('no y\\nInstall it.')")
    assert cases_of(tmp_path, HEAD)["suite/t/test_y.py"].message.splitlines()[0] == "ImportError: no y"


@pytest.mark.parametrize(
    ("conftest", "arguments", "error"),
    [
        ("raise ImportError('no y\\nInstall it.')", (), "ImportError: no y"),
        ("def pytest_collect_file(unknown): pass", (), "PluginValidationError"),
        ("def pytest_runtest_makereport(): 1 / 0", (), "ZeroDivisionError"),
        ("", ("--no-such-plugin",), "unrecognized arguments: --no-such-plugin"),
    ],
)
def test_a_pytest_that_cannot_start_or_crashes_fails_no_test(tmp_path, conftest, arguments, error):
    (tmp_path / "conftest.py").write_text(conftest)
    results = results_of(tmp_path, HEAD, "t", *arguments)
    first = results.runner_fault.partition("\n")[0]
    assert first.startswith("The runner did not start") and error in first
    assert not results.cases


def test_a_conftest_that_cannot_import_torch_is_pytorchs_failure(tmp_path):
    (tmp_path / "site-packages/torch").mkdir(parents=True)
    (tmp_path / "site-packages/torch/__init__.py").write_text("raise OSError('no libgomp')")
    (tmp_path / "conftest.py").write_text(f"import sys; sys.path.insert(0, '{tmp_path}/site-packages'); import torch")
    assert cases_of(tmp_path, HEAD)[ALL].message.startswith("OSError: no libgomp")


def test_a_message_has_no_colour_codes(tmp_path):
    assert cases_of(tmp_path, "def test_a(): raise OSError('\\x1b[31mred\\x1b[0m')")[A].message == "OSError: red"


def test_a_parametrised_case_that_exits_ends_the_run_early(tmp_path):
    source = "@pytest.mark.parametrize('v', ['a b', 'c::d', 'e'])\ndef test_b(v): v == 'c::d' and pytest.exit('', 0)"
    cases = cases_of(tmp_path, HEAD + source)
    assert [case.status for case in cases.values()] == ["passed", "passed", "failed"]
    assert "ended early" in cases[f"{B}[c::d]"].message


def test_one_case_runs_alone(tmp_path):
    assert run(tmp_path, HEAD + "def test_b(): pass", "t/test_x.py::test_b") == {B: "passed"}


@pytest.mark.slow
def test_workers_report_each_case_once_and_their_crashes(tmp_path):
    assert run(tmp_path, HEAD + "def test_b(): os._exit(1)", "t", "-n1") == {A: "passed", B: "failed"}
    assert (tmp_path / "events.jsonl").read_text().count('"passed"') == 1


@pytest.mark.parametrize("arguments", [(), ("-n1",)])
def test_a_failed_subtest_is_named_in_the_message(tmp_path, arguments):
    source = "def test_a(subtests):\n    for n in (1, 0):\n        with subtests.test(n=n): 1 / n"
    (case,) = cases_of(tmp_path, source, "t", *arguments).values()
    assert (case.id, case.message) == (A, "Subtest (n=0) failed: ZeroDivisionError: division by zero")

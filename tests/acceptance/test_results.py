"""What real run_test.py does with awkward files, and what we make of it."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from acceptance.real_pytorch import with_files

HEAD = """
import ctypes, os, resource, subprocess, sys
import pytest
from torch.testing._internal.common_utils import TestCase, run_tests
"""
BODIES = {
    "thousands": """
class T(TestCase):
    pass

for number in range(7500):
    setattr(T, f"test_with_a_name_as_long_as_those_of_the_operator_tests_{number}", lambda self: None)
""",
    "crashes_in_company": """
@pytest.mark.parametrize("value", [f"{number} a, b.py::c" for number in range(300)])
def test_it(value):
    if value.startswith("7 ") and not os.path.exists("/tmp/crashed"):
        open("/tmp/crashed", "w").close()
        os.write(1, b"\\ntest_crashes_in_company.py::test_innocent \\n")
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
""",
    "reruns": """
class T(TestCase):
    tries = []

    def count(self):
        self.tries.append(self.id())
        return self.tries.count(self.id())

    def test_passes_at_last(self):
        self.assertEqual(self.count(), 3)

    def test_skips_later(self):
        self.fail("at first") if self.count() == 1 else self.skipTest("not again")
""",
    "exits": """
@pytest.mark.parametrize("value", [1, 2, 3])
def test_it(value):
    if value == 2:
        pytest.exit("enough", returncode=0)
""",
    "nested": """
class TestOuter:
    class TestInner:
        @pytest.mark.parametrize("value", ["a b, c.py::d"])
        def test_it(self, value):
            raise ValueError("nested")
""",
    "unimportable": "import missing_module",
    "uncollectable": """
def pytest_generate_tests(metafunc):
    import missing_module

def test_it():
    pass
""",
    # run_test.py runs a file of this name with --subprocess.
    "cuda_primary_ctx": """
def pytest_generate_tests(metafunc):
    import missing_module

def test_it():
    pass
""",
    "starts_another": """
class T(TestCase):
    def test_outer(self):
        inner = [sys.executable, "test_starts_another.py", "--use-pytest", "--save-xml", "-k", "inner"]
        self.assertEqual(subprocess.call(inner, env={**os.environ, "INNER": "1"}), 1)

    if "INNER" in os.environ:
        def test_inner(self):
            self.fail("on purpose")
""",
}
# run_test.py makes a piece of every ten minutes.
TIMES = {"default": {"default": {"test_thousands": 1700, "test_crashes_in_company": 1700}}}


@pytest.fixture
def run_file(run_session, pytorch):
    main = "\nif __name__ == '__main__':\n    run_tests()\n"
    files = {f"/pytorch/test/test_{name}.py": HEAD + body + main for name, body in BODIES.items()}
    image = with_files(pytorch.image, files | {"/pytorch/.additional_ci_files/test-times.json": json.dumps(TIMES)})
    return lambda name, code: run_session("tests-cpu", "-i", f"test_{name}", image=image, code=code)


@pytest.fixture
def busy_cores():
    """Pieces cut each other's lines when the reader of their pipe falls behind."""
    idle = round(os.cpu_count() * (1 - psutil.cpu_percent(interval=1) / 100))
    with ExitStack() as stack:
        for _ in range(idle):
            loop = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(loop.kill)
        yield


def attempts(cases):
    return {case["id"].partition("::")[2]: case["attempts"] for case in cases}


@pytest.mark.usefixtures("busy_cores")
def test_three_pieces_on_one_stdout_are_green_ten_times_in_a_row(run_file):
    for _ in range(10):
        record = run_file("thousands", code=0)
        assert record["counts"] == {"passed": 7500, "failed": 0, "skipped": 0, "flaky": 0}
        (log,) = Path(record["path"], "logs").iterdir()
        assert b"test_thousands 3/3" in log.read_bytes()


def test_a_crash_among_pieces_is_pinned_on_its_own_test(run_file):
    record = run_file("crashes_in_company", code=0)
    assert attempts(record["flaky"]) == {"test_it[7 a, b.py::c]": ["crashed", "passed"]}
    assert "SIGSEGV" in record["flaky"][0]["message"]
    assert record["counts"]["passed"] + record["steps"][0]["unreported"] == 299


def test_reruns_have_their_true_attempts_and_a_skip_cures_nothing(run_file):
    record = run_file("reruns", code=1)
    assert attempts(record["flaky"]) == {"T::test_passes_at_last": ["failed", "failed", "passed"]}
    assert attempts(record["failures"]) == {"T::test_skips_later": ["failed", "skipped"]}


def test_a_session_that_a_parametrised_case_ends_is_red(run_file):
    record = run_file("exits", code=1)
    assert attempts(record["failures"]) == {"test_it[2]": ["crashed"]}
    assert "ended early" in record["failures"][0]["message"]
    assert (record["counts"]["passed"], record["steps"][0]["unreported"]) == (1, 1)


def test_a_nested_class_gets_an_id_that_repro_runs(run_file, run_command):
    test = "test/test_nested.py::TestOuter::TestInner::test_it[a b, c.py::d]"
    record = run_file("nested", code=1)
    assert [(failure["id"], failure["attempts"]) for failure in record["failures"]] == [(test, ["failed"] * 9)]
    (result,) = run_command("repro", record["id"], "--test", test, code=1)["results"]
    assert (result["verdict"], result["alone"]) == ("reproduced", {"runs": 1, "failures": 1})


@pytest.mark.parametrize("name", ["unimportable", "uncollectable"])
def test_an_import_error_is_the_message(run_file, name):
    (failure,) = run_file(name, code=1)["failures"]
    assert failure["id"] == f"test/test_{name}.py"
    assert failure["message"].splitlines()[0] == "ModuleNotFoundError: No module named 'missing_module'"


def test_a_file_whose_cases_cannot_be_listed_is_red(run_file):
    (failure,) = run_file("cuda_primary_ctx", code=1)["failures"]
    assert failure["id"] == "test/test_cuda_primary_ctx.py"
    assert "missing_module" in failure["message"]


def test_a_failure_that_the_runner_disputes_is_red_and_not_bisected(run_file, run_command):
    record = run_file("starts_another", code=1)
    (failure,) = record["failures"]
    assert failure["id"] == "test/test_starts_another.py::T::test_inner"
    assert failure["message"].startswith("Exit code 0 and the XML disagree")
    assert run_command("bisect", record["id"], code=4)["results"] == []

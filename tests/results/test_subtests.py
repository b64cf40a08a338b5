"""A failed subtest under real pytest, with the plugin that PyTorch's test files load."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from records import write_run
from torchrepro.config.loader import SCRIPTS
from torchrepro.model.record import Case
from torchrepro.results.junit import read_cases
from torchrepro.results.signature import numbers_in, same_failure, signature, signature_of, tells_its_error
from torchrepro.triage.causes import group_by_cause

SOURCE = """
import contextlib, unittest

def check(error): raise error

class T(unittest.TestCase):
    def test_sizes(self):
        for size in range(3):
            with self.subTest("shape", size=size):
                size and check(ValueError("off by 7"))
    def test_names(self):
        with self.subTest(name="it failed: x"):
            check(ValueError("off by 7"))
    def test_huge(self):
        with self.subTest(values=list(range(999))):
            check(ValueError("off by 7"))
    def test_after(self):
        with contextlib.suppress(KeyboardInterrupt), self.subTest(size=1):
            check(KeyboardInterrupt())
        check(ValueError("off by 7"))
    def test_wrapped(self):
        with self.subTest(size=1):
            check(RuntimeError("TypeError: inside"))
"""
# As in pytest before 9, where pytest-subtests is not installed.
WITHOUT_SUPPORT = "from _pytest.unittest import TestCaseFunction\ndel TestCaseFunction.addSubTest"
SHOWN = "Subtest [shape] (size=1) failed: ValueError: off by 7"


@pytest.fixture(scope="module", params=["", WITHOUT_SUPPORT], ids=["reported", "not reported"])
def failed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("subtests")
    (folder / "test_x.py").write_text(SOURCE)
    (folder / "conftest.py").write_text(request.param)
    argv = [sys.executable, "-m", "pytest", "--tb=native", "--junitxml=a.xml", "-p", "torchrepro_progress"]
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(SCRIPTS), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    log = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True).stdout
    cases = {
        one.id.removeprefix("test/test_x.py::T::test_"): Case(
            one.id, one.outcome, (one.outcome,), 0, message=one.message, details=one.details
        )
        for one in read_cases(folder / "a.xml", "test/test_x.py")
    }
    return cases, log


def test_the_message_names_the_first_subtest_that_failed(failed):
    cases, _ = failed
    assert (cases["sizes"].message, cases["after"].message) == (SHOWN, "ValueError: off by 7")
    assert cases["huge"].message.startswith("Subtest (values=[0, 1, 2,")
    assert len(cases["huge"].message) < 150
    assert cases["wrapped"].message.startswith("Subtest (size=1) failed: TypeError: inside\n")


def test_the_parameters_split_no_failure_and_no_cause(failed):
    cases = [case for name, case in failed[0].items() if name != "wrapped"]
    plain = failed[0]["after"]
    for case in cases:
        assert signature(case) == signature_of(case.message) == signature(plain)
        assert (numbers_in(case.message), tells_its_error(case), same_failure(plain, case)) == (("7",), True, True)
        assert same_failure(replace(case, message=case.message[:97].ljust(97) + "...", details=""), plain)
    assert [(cause.message, len(cause.tests)) for cause in group_by_cause(cases)] == [(plain.message, 4)]


def test_each_command_shows_the_parameters(failed, machine):
    cases, log = failed
    run = write_run(machine.home / "runs", {"test_sizes": ("failed", cases["sizes"].message)})
    run.log(0).parent.mkdir(exist_ok=True)
    run.log(0).write_text(log)
    report = machine.inspect("report", run.record.id)
    shown = [machine.run(command, run.record.id, code=None).output for command in ("triage", "logs", "report")]
    for text in (*shown, Path(report["markdown"]).read_text(), Path(report["html"]).read_text()):
        assert SHOWN in text
    assert ("size=2" in shown[1]) == ("size=2" in log)

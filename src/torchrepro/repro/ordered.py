"""Try a test after chosen tests of its file, and find a plain command that does the same."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from torchrepro.model.plan import CHECKOUT
from torchrepro.model.record import StepRecord
from torchrepro.model.testid import EXTERNAL, TestId, file_of, is_case
from torchrepro.model.variables import shell_prefix
from torchrepro.probe.ordered import collected_tests
from torchrepro.probe.probe import Check, Probe
from torchrepro.probe.runner import ProbeRunner
from torchrepro.probe.trials import Target, Trial, step_of
from torchrepro.results import pytest_events
from torchrepro.results.junit import MAX_MESSAGE
from torchrepro.results.logscan import Log
from torchrepro.results.order import Predecessors, predecessors
from torchrepro.results.signature import signature_of
from torchrepro.upstream import runtest

_MAX_LOG = 2**20
# These serve run_test.py or lead to the image's Python, and mean nothing to a command in a checkout.
_NOT_SHOWN = ("PATH", "CONDA_PREFIX", "BUILD_ENVIRONMENT", "CONTINUE_THROUGH_ERROR", "TEST_REPORT_SOURCE_OVERRIDE")


@dataclass
class OrderedTrials:
    """Runs one order-dependent test for the search for its polluters."""

    runner: ProbeRunner
    target: Target
    failed_in: int  # The step of this record in which it failed with its file.
    _collected: list[str] = field(default_factory=list)  # All tests of the file.

    def after(self, tests: Sequence[str]) -> Trial:
        """Run these tests and then the target, in one new process."""
        result = self.runner.run(Probe(Check(self.target, "alone", after=tuple(tests))))
        if not self._collected:
            self._collected = collected_tests(self.runner.recorder.run.reports(result.step.index), self.target.id)
        return result.trials[0]

    def earlier(self) -> Predecessors:
        """List the tests that ran before the target when it failed. Call `after(())` first, which lists the file."""
        run, target = self.runner.recorder.run, self.target
        reports = run.reports(self.failed_in)
        if target.step.external:
            started = pytest_events.started_before(reports, target.id)
            tests = [test for test in started if is_case(test) and file_of(test) == file_of(target.id)]
            return Predecessors(tests, tests)
        cases = (case for case in run.results() if case.step == self.failed_in and case.id != target.id)
        fatal = {case.id for case in cases if {"crashed", "timed-out"} & set(case.attempts)}  # Nothing runs after one.
        return predecessors(reports, target.id, target.variant, [t for t in self._collected if t not in fatal])

    def plain_command(self, polluters: Sequence[str], expected: str) -> str:
        """Find a command that shows the failure from the root of a checkout, by running it. Empty if none does."""
        recorder = self.runner.recorder
        step, tests = step_of(recorder.context, self.target, "alone"), [*polluters, self.target.id]
        if step.external:
            lines = [("python", "-m", "pytest", *(test.removeprefix(EXTERNAL) for test in tests), *step.argv[4:])]
        else:
            step, lines = replace(step, workdir=CHECKOUT), runtest.plain_commands(tests)
        # A variable that names a path in the image is of no use to a reader either.
        shown = {name: text for name, text in step.env.items() if name not in _NOT_SHOWN and f"{CHECKOUT}/" not in text}
        for argv in lines:
            finished = self.runner.run_step(replace(step, name="the plain command", kind="command", argv=argv))
            with recorder.run.log(finished.index).open("rb") as log:
                if _shows_failure(self.target.id, expected, finished.record, Log(log).tail(_MAX_LOG)):
                    return " ".join([*shell_prefix(shown), shlex.join(argv)])
        return ""


def _shows_failure(test: str, expected: str, ended: StepRecord, output: str) -> bool:
    """Whether a plain command made the test fail as expected. The exit code is not enough: a polluter may fail too."""
    if expected == "timed-out":
        return ended.outcome == "timed-out"
    if expected in ("crashed", "killed"):
        return (ended.exit_code or 0) > 128
    node = TestId.parse(test)
    as_unittest = rf"(FAIL|ERROR): {re.escape(node.label)} \(\S*{re.escape(''.join(node.parts[:1]))}\b"
    as_pytest = rf"(FAILED|ERROR) .*::{re.escape(node.case)}( |$)"
    if not re.search(rf"^({as_unittest}|{as_pytest})", output, re.MULTILINE):
        return False
    output = re.sub(r"(?m)^E +", "", output)
    starts = (found.start() for found in re.finditer(r"(?m)^\S", output))
    # An error can go on over several lines. One with no words of its own is known by frames that differ here.
    errors = (signature_of(output[at : at + MAX_MESSAGE].partition("\nTraceback")[0]) for at in starts)
    return any(error.endswith(expected) or expected.startswith(f"{error} at ") for error in errors)

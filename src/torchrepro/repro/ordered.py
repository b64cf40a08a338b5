"""Try a test after chosen tests of its file, in one process, and find a plain command that does the same."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from torchrepro.config.loader import SCRIPTS
from torchrepro.model.plan import CHECKOUT, REPORTS, Step
from torchrepro.model.record import Case, StepRecord
from torchrepro.model.testid import EXTERNAL, TestId, case_of, file_of, is_case, join_id
from torchrepro.model.variables import shell_prefix
from torchrepro.probe.trials import Target, Trial, Trials, read_trial
from torchrepro.results import pytest_events
from torchrepro.results.logscan import Log
from torchrepro.results.order import Predecessors, predecessors
from torchrepro.results.signature import signature
from torchrepro.upstream import runtest
from torchrepro.util.digest import digest_of

_PLUGIN = "torchrepro_order.py"
_COLLECTED = "collected.json"
_MAX_LOG = 2**20
# These serve run_test.py or lead to the image's Python, and mean nothing to a command in a checkout.
_NOT_SHOWN = ("PATH", "CONDA_PREFIX", "BUILD_ENVIRONMENT", "CONTINUE_THROUGH_ERROR", "TEST_REPORT_SOURCE_OVERRIDE")


@dataclass
class OrderedTrials:
    trials: Trials
    target: Target
    failed_in: int  # The step of this record in which it failed with its file.
    _collected: list[str] = field(default_factory=list)

    def after(self, tests: Sequence[str]) -> Trial:
        recorder, test = self.trials.recorder, self.target.id
        names = [case_of(name) for name in (*tests, test)]
        order = f"order-{digest_of(names)}.json"
        recorder.pin({_PLUGIN: (SCRIPTS / _PLUGIN).read_bytes(), order: msgspec.json.encode(names)})
        step = runtest.with_plugin(self._whole_file(), test, _PLUGIN, order)
        env = {**step.env, "TORCHREPRO_ORDER": runtest.beside(step, test, order)}
        wants_listing = not (self._collected or step.external)
        if wants_listing:
            env["TORCHREPRO_COLLECTED"] = f"{REPORTS}/{_COLLECTED}"
        ended, results = self.trials.run(replace(step, name=f"{test} after {len(tests):,}", env=env), None)
        if wants_listing:
            with suppress(OSError, ValueError):
                listing = (recorder.run.reports(results.step) / _COLLECTED).read_bytes()
                file = file_of(test)
                self._collected = [join_id(file, name) for name in msgspec.json.decode(listing, type=list[str])]
        return read_trial(self.target, ended, results)

    def _whole_file(self) -> Step:
        step = self.trials.step_alone(self.target)
        if step.external:
            return replace(step, argv=pytest_events.only(step.argv, file_of(self.target.id)))
        return replace(step, argv=runtest.without_single_test(step.argv))

    def earlier(self) -> Predecessors:
        """After a first run, which lists the file's tests."""
        run, target = self.trials.recorder.run, self.target
        reports = run.reports(self.failed_in)
        if target.step.external:
            file = file_of(target.id)
            tests = [
                test
                for test in pytest_events.started_before(reports, target.id)
                if is_case(test) and file_of(test) == file
            ]
            return Predecessors(tests, tests)
        cases = (case for case in run.results() if case.step == self.failed_in and case.id != target.id)
        fatal = {case.id for case in cases if {"crashed", "timed-out"} & set(case.attempts)}  # Nothing runs after one.
        return predecessors(reports, target.id, target.variant, [t for t in self._collected if t not in fatal])

    def plain_command(self, polluters: Sequence[str], expected: str) -> str:
        """One that was seen to show the failure, from the root of the checkout. Empty if none did."""
        step, tests = self.trials.step_alone(self.target), [*polluters, self.target.id]
        if step.external:
            lines = [("python", "-m", "pytest", *(test.removeprefix(EXTERNAL) for test in tests), *step.argv[4:])]
        else:
            step, lines = replace(step, workdir=CHECKOUT), runtest.plain_commands(tests)
        for argv in lines:
            ended, results = self.trials.run(replace(step, name="the plain command", kind="command", argv=argv), None)
            with self.trials.recorder.run.log(results.step).open("rb") as log:
                if _shows(self.target.id, expected, ended, Log(log).tail(_MAX_LOG)):
                    shown = {k: v for k, v in step.env.items() if k not in _NOT_SHOWN and f"{CHECKOUT}/" not in v}
                    return " ".join([*shell_prefix(shown), shlex.join(argv)])
        return ""


def _shows(test: str, expected: str, ended: StepRecord, output: str) -> bool:
    """Its exit code is not enough, because a polluter may fail too."""
    if expected == "timed-out":
        return ended.outcome == "timed-out"
    if expected in ("crashed", "killed"):
        return (ended.exit_code or 0) > 128
    node = TestId.parse(test)
    as_unittest = rf"(FAIL|ERROR): {re.escape(node.label)} \(\S*{re.escape(''.join(node.parts[:1]))}\b"
    as_pytest = rf"(FAILED|ERROR) .*::{re.escape(node.case)}( |$)"
    if not re.search(rf"^({as_unittest}|{as_pytest})", output, re.MULTILINE):
        return False
    lines = (re.sub(r"^E +", "", line) for line in output.splitlines())
    return any(signature(Case(test, "failed", ("failed",), 0, message=line)).endswith(expected) for line in lines)

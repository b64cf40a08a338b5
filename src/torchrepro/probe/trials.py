"""Try one test once, alone or with its file, and see how its first attempt went."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from torchrepro.engine.base import Placement
from torchrepro.model.plan import CHECKOUT, REPORTS, Step
from torchrepro.model.record import Case, Outcome, StepRecord
from torchrepro.model.testid import case_of, file_of, is_case
from torchrepro.results import pytest_events
from torchrepro.results.cases import Results
from torchrepro.results.check_output import did_not_start, last_error, shown
from torchrepro.results.logscan import Log
from torchrepro.results.signature import signature
from torchrepro.results.status import BY_SEVERITY, ran_to_its_end
from torchrepro.runner.conclusion import lacks_runner
from torchrepro.runner.outcomes import timeout_message
from torchrepro.runner.recorder import Recorder
from torchrepro.upstream import runtest
from torchrepro.util.errors import InfraError
from torchrepro.util.signals import raise_if_cancelled
from torchrepro.workspace.gpus import gpus_on_idle_host

KILLED = "killed"
SKIPPED = "skipped"
CANNOT_START = "cannot start"  # Of a check. `advice_for` its message says what to do.
_CHECK_OUTPUT = 2**20  # A compiler's error can quote a whole graph.
_SCRATCH = "scratch"
_NOTHING_TO_RUN = (2, 4, 5)  # No such file; no such test; nothing collected.
_NO_SUCH_FILE = "argument -i/--include: invalid choice"  # From run_test.py.


class RunnerError(InfraError):
    """run_test.py or pytest did not work on this image, which says nothing about the test."""


@dataclass(frozen=True)
class Target:
    """A test, and the recorded command that ran it."""

    id: str
    step: Step
    variant: str = ""
    expected: str | None = None  # The signature of the original failure, where there is one.

    @property
    def can_run_alone(self) -> bool:
        return self.step.kind == "tests" and is_case(self.id) and not self.variant.startswith("mpi")


def target_of(case: Case, step: Step, outcome: Outcome) -> Target:
    expected = signature(case) if case.status in ("failed", "flaky") else None
    was_killed = outcome == "killed" and expected == "crashed"
    return Target(case.id, step, case.variant, KILLED if was_killed else expected)


@dataclass(frozen=True)
class Trial:
    result: Literal["passed", "failed", "absent"]  # Absent: skipped, or not in this commit.
    signature: str = ""
    message: str = ""
    whole_file: bool = False  # The file failed before any case did.


def alone(target: Target, gpus: int) -> Step:
    """Straight through the test file, which spares run_test.py's start-up and retries."""
    if target.step.external:
        return replace(
            target.step, name=target.id, argv=pytest_events.only(target.step.argv, target.id), must_execute=False
        )
    env = runtest.direct_environment(target.variant, gpus, f"{REPORTS}/{_SCRATCH}")
    return replace(
        target.step,
        name=target.id,
        argv=runtest.direct_command(target.id, target.step.argv),
        env={**target.step.env, **env},
        workdir=f"{CHECKOUT}/test",
        must_execute=False,
    )


def make_scratch(placement: Placement) -> None:
    for name in runtest.SCRATCH_FOLDERS:
        (placement.volumes["reports"] / _SCRATCH / name).mkdir(parents=True, exist_ok=True)


@dataclass(frozen=True)
class Trials:
    recorder: Recorder

    def step_alone(self, target: Target) -> Step:
        return alone(target, len(gpus_on_idle_host(self.recorder.context, target.step.needs).gpus))

    def run(self, step: Step, image: str | None) -> tuple[StepRecord, Results]:
        raise_if_cancelled()
        index, placement = self.recorder.place(replace(step, image=image or step.image, must_execute=False))
        if "TEMP_DIR" in step.env:
            make_scratch(placement)
        results = self.recorder.observe(index, placement)
        ended = self.recorder.record.steps[index]
        if lacks_runner(ended) and _NO_SUCH_FILE in ended.message:  # Then the test is absent from this commit.
            return ended, results
        if lacks_runner(ended):
            raise RunnerError(ended.message)
        if ended.outcome == "error":
            raise InfraError(f"{ended.name}: {ended.message}")
        return ended, results

    def check(self, step: Step, image: str | None = None) -> None:
        """A step that is not a test, such as counting GPUs."""
        self.run(step, image)

    def alone(self, target: Target, image: str | None = None) -> Trial:
        return read_trial(target, *self.run(self.step_alone(target), image))

    def command(self, step: Step) -> Trial:
        """A check of the user's own. Its message is the end of its output."""
        ended, _ = self.run(step, None)
        if ended.outcome == "killed":
            raise InfraError(f"{ended.name}: {ended.message}")
        with self.recorder.run.log(len(self.recorder.record.steps) - 1).open("rb") as log:
            output = Log(log).tail(_CHECK_OUTPUT)
        return read_check(ended, self.recorder.context.engine.as_in_image(output))

    def with_file(self, targets: Sequence[Target], image: str | None = None) -> list[Trial]:
        """One run of the recorded command serves all its tests."""
        ended, results = self.run(targets[0].step, image)
        return [read_trial(target, ended, results) for target in targets]


def read_check(step: StepRecord, output: str) -> Trial:
    if step.outcome in ("passed", "empty"):
        return Trial("passed" if step.outcome == "passed" else "absent", message=shown(output))
    if step.exit_code is None:
        return Trial("failed", step.outcome, shown(output, timeout_message(step)))
    if did_not_start(output, step.exit_code):
        return Trial("absent", CANNOT_START, shown(output))
    error = last_error(output, step.exit_code)
    return Trial("failed", error.signature, shown(output, error.line))


def read_trial(target: Target, step: StepRecord, results: Results) -> Trial:
    case = results.get(target.id, target.variant)
    if case is None and not target.variant:  # Nobody named a backend, so the one that fails is meant.
        variants = [other for other in results.cases.values() if other.id == target.id]
        case = max(variants, key=lambda other: BY_SEVERITY.index(other.status), default=None)
    was_hit = case is None or "crashed" in case.attempts[:1]
    if step.outcome == "killed" and was_hit:
        if target.expected != KILLED:  # It says nothing about the test.
            raise InfraError(f"{step.name}: {step.message}")
        return Trial("failed", KILLED, step.message)
    file = results.get(file_of(target.id), "")
    if case is None and not is_case(target.id) and step.counts.executed:
        # A failure of the whole file is over once it runs to its end. A file that was only named means all its cases.
        case = next((other for other in results.cases.values() if other.status in ("failed", "flaky")), None)
        if ran_to_its_end(step) and (target.expected is not None or case is None):
            return Trial("passed")
    if case is None and file and len(results.cases) == 1:
        case = file  # It could not even be imported.
    first = next((attempt for attempt in case.attempts if attempt != "skipped"), None) if case else None
    if case is None or (case is file and step.exit_code in _NOTHING_TO_RUN):
        return Trial("absent")
    if first is None:
        return Trial("absent", SKIPPED, case.message)
    if first == "passed" and case.status == "passed":
        return Trial("passed")
    # Two cases of a file often fail in the same words, and each has its own culprit.
    which = "" if case is file or case.id == target.id else f"{case_of(case.id)}: "
    return Trial("failed", which + signature(case), case.message, whole_file=case is file and case.id != target.id)

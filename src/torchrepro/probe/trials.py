"""What a probe tries, the step that runs it, and how one try went. Only a test's first attempt counts."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from torchrepro.engine.base import Placement
from torchrepro.model.plan import BAD_IF, CHECKOUT, REPORTS, Step
from torchrepro.model.record import Case, Outcome, StepRecord
from torchrepro.model.testid import case_of, file_of, is_case
from torchrepro.results import pytest_events
from torchrepro.results.cases import Results
from torchrepro.results.check_output import did_not_start, last_error, shown
from torchrepro.results.exits import HUNG_AT_EXIT
from torchrepro.results.own_check import missing_module
from torchrepro.results.runner_faults import IN_CONFTEST
from torchrepro.results.signature import signature, tells_its_error
from torchrepro.results.status import BY_SEVERITY, ran_to_its_end
from torchrepro.runner.checks import SKIP_CODE
from torchrepro.runner.outcomes import timeout_message
from torchrepro.upstream import runtest
from torchrepro.util.errors import InfraError
from torchrepro.workspace.context import Context
from torchrepro.workspace.gpus import gpus_on_idle_host

# How a target runs: one case by itself, the recorded command for its whole file, or a check of the user's own.
Scope = Literal["alone", "file", "command"]

# Signatures that stand for an ending, and not for an error's text. Stored verdicts hold them.
KILLED = "killed"
SKIPPED = "skipped"
HANGS_AT_EXIT = "hung at exit"  # These two are of a case that passed.
FAILS_AT_EXIT = "failed at exit"
CANNOT_START = "cannot start"  # Of a user's check. `advice_for` its message says what to do.
MATCHES = "matches --bad-if"
NO_MATCH = "ended early"  # With --bad-if, it failed and printed no match.

# Stored verdicts hold these messages too.
XFAIL = "It failed, as it is expected to."
CUT_SHORT = "The search stopped this run before its timeout."

_SCRATCH = "scratch"
_NOTHING_TO_RUN = (2, 4, 5)  # pytest's exit codes: no such file; no such test; nothing collected.


@dataclass(frozen=True)
class Target:
    """A test and the recorded command that ran it, or a check of the user's own and its command."""

    id: str
    step: Step
    variant: str = ""
    expected: str | None = None  # The signature of the original failure, where there is one.

    @property
    def can_run_alone(self) -> bool:
        return self.step.kind == "tests" and is_case(self.id) and not self.variant.startswith("mpi")

    @property
    def narrowest_scope(self) -> Scope:
        if self.can_run_alone:
            return "alone"
        return "command" if self.step.kind == "command" else "file"


def target_of(case: Case, step: Step, outcome: Outcome) -> Target:
    """Make a target of a case in a record. `outcome` is that of the step in which it ran."""
    is_known = case.status in ("failed", "flaky") and (tells_its_error(case) or not is_case(case.id))
    expected = signature(case) if is_known else None
    was_killed = outcome == "killed" and expected == "crashed"
    return Target(case.id, step, case.variant, KILLED if was_killed else expected)


class Trial(Struct, frozen=True):
    """How one try of a target went. Journals store it, so its fields keep their names."""

    result: Literal["passed", "failed", "absent"]  # Absent: skipped, or not in this commit.
    signature: str = ""
    message: str = ""
    whole_file: bool = False  # The file failed before any case did.

    @property
    def state(self) -> tuple[str, str]:
        return self.result, self.signature

    @property
    def is_cut_short(self) -> bool:
        return self.message.endswith(CUT_SHORT)


def is_hang(signature: str | None) -> bool:
    return signature is not None and (signature == HANGS_AT_EXIT or signature.rpartition(": ")[2] == "timed-out")


def step_of(context: Context, target: Target, scope: Scope) -> Step:
    """Make the step that runs a target. Alone, it calls the test's file, without run_test.py's start-up and retries."""
    step = target.step
    if scope != "alone":
        return step
    if step.external:
        return replace(step, name=target.id, argv=pytest_events.only(step.argv, target.id), must_execute=False)
    gpus = len(gpus_on_idle_host(context, step.needs).gpus)
    return replace(
        step,
        name=target.id,
        argv=runtest.direct_command(target.id, step.argv),
        env=step.env | runtest.direct_environment(target.variant, gpus, f"{REPORTS}/{_SCRATCH}"),
        workdir=f"{CHECKOUT}/test",
        must_execute=False,
    )


def make_scratch(placement: Placement) -> None:
    """Make the folders that run_test.py would make for a distributed test."""
    for name in runtest.SCRATCH_FOLDERS:
        (placement.volumes["reports"] / _SCRATCH / name).mkdir(parents=True, exist_ok=True)


def read_check(step: StepRecord, output: str) -> Trial:
    """Read how a check of the user's own went. Its message is the end of its output."""
    if step.outcome == "passed" or (step.outcome == "empty" and step.exit_code in (0, SKIP_CODE)):
        return Trial("passed" if step.outcome == "passed" else "absent", message=shown(output))
    if step.outcome == "killed":
        return Trial("absent" if BAD_IF in step.env else "failed", KILLED, shown(output, step.message))
    if BAD_IF in step.env and step.outcome == "failed":
        return Trial("failed", MATCHES, shown(output, step.message))
    if step.exit_code and (did_not_start(output, step.exit_code) or missing_module(output)):
        return Trial("absent", CANNOT_START, shown(output))
    if BAD_IF in step.env:
        return Trial("absent", NO_MATCH, shown(output))
    if step.exit_code is None:
        return Trial("failed", step.outcome, shown(output, timeout_message(step)))
    error = last_error(output, step.exit_code)
    return Trial("failed", error.signature, shown(output, error.line))


def _case_of(target: Target, results: Results) -> Case | None:
    case = results.get(target.id, target.variant)
    if case is None and not target.variant:  # Nobody named a backend, so the one that fails is meant.
        variants = [other for other in results.cases.values() if other.id == target.id]
        return max(variants, key=lambda other: BY_SEVERITY.index(other.status), default=None)
    return case


def _at_exit(file: Case) -> Trial | None:
    """Read a file's failure as that of a case that passed in it, if all that went wrong was its process's exit."""
    if file.message.startswith(HUNG_AT_EXIT):
        return Trial("failed", HANGS_AT_EXIT, file.message)
    ending = file.message.partition("\n")[0]
    if "and no test case failed" in ending:
        return Trial("failed", FAILS_AT_EXIT, f"The test passed, and its process failed at exit. {ending}")
    return None


def read_trial(target: Target, step: StepRecord, results: Results) -> Trial:
    """Read how a test went in a step. Raises InfraError if it was killed, unless that is the failure in question."""
    case = _case_of(target, results)
    was_hit = case is None or "crashed" in case.attempts[:1]
    if step.outcome == "killed" and was_hit:
        if target.expected != KILLED:
            raise InfraError(f"{step.name}: {step.message}")
        return Trial("failed", KILLED, step.message)
    file = results.get(file_of(target.id), "") or results.get(step.file, "")  # A suite's step has many files.
    if case is None and not is_case(target.id) and step.counts.executed:
        # A failure of the whole file is over once it runs to its end. A file that was only named means all its cases.
        case = next((other for other in results.cases.values() if other.status in ("failed", "flaky")), None)
        if ran_to_its_end(step) and (target.expected is not None or case is None):
            return Trial("passed")
    if case is None and file and len(results.cases) == 1:
        case = file  # The file could not even be imported.
    if case is None or (case is file and step.exit_code in _NOTHING_TO_RUN and IN_CONFTEST not in case.details):
        return Trial("absent")
    first = next((attempt for attempt in case.attempts if attempt != "skipped"), None)
    if first is None:
        return Trial("absent", SKIPPED, XFAIL if case.xfail else case.message)
    if first == "passed" and case.status == "passed":
        return (_at_exit(file) if file and target.expected is None else None) or Trial("passed")
    # Two cases of a file often fail in the same words, and each has its own culprit.
    which = "" if case is file or case.id == target.id else f"{case_of(case.id)}: "
    return Trial("failed", which + signature(case), case.message, whole_file=case is file and case.id != target.id)

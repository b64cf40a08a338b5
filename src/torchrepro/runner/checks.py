"""Judge a step that runs a user's own check."""

from torchrepro.model.plan import BAD_IF, Step
from torchrepro.model.record import Attempt
from torchrepro.results.cases import Results
from torchrepro.results.check_output import last_error, shown
from torchrepro.results.logscan import Log
from torchrepro.results.own_check import line_matching, skipped_every_test
from torchrepro.runner.outcomes import StepVerdict, timeout_message

SKIP_CODE = 125  # As for `git bisect run`.
_OUTPUT = 2**20
_ATTEMPTS: dict[str, Attempt] = {"passed": "passed", "empty": "skipped", "failed": "failed", "timed-out": "timed-out"}


def judge_check(step: Step, log: Log, code: int | None) -> StepVerdict:
    """Go by the exit code, or else by the pattern of --bad-if. A crash with no match is neither good nor bad."""
    if code == SKIP_CODE:
        return StepVerdict("empty", f"The check exited {SKIP_CODE}, which says that it cannot tell.")
    if code == 0 and BAD_IF not in step.env and skipped_every_test(log.tail(_OUTPUT)):
        return StepVerdict("empty", "The check's tests were all skipped.")
    if (pattern := step.env.get(BAD_IF)) is None:
        return StepVerdict("timed-out" if code is None else "failed" if code else "passed")
    if (line := line_matching(log.file, pattern)) is not None:
        return StepVerdict("failed", f"Its output matches --bad-if: {line}")
    if code == 0:
        return StepVerdict("passed")
    ending = timeout_message(step) if code is None else last_error(log.tail(_OUTPUT), code).line
    return StepVerdict("empty", f"The check did not finish, and nothing matches --bad-if. {ending}")


def as_case(index: int, step: Step, verdict: StepVerdict, output: str, code: int | None) -> Results:
    """Make the check a test case of its run, so that `repro`, `logs` and reports have it."""
    results = Results(index)
    if attempt := _ATTEMPTS.get(verdict.outcome):
        case = results.add(step.name, "", (attempt,))
        if case.status == "failed":
            error = timeout_message(step) if code is None else last_error(output, code).line
            results.describe(case, verdict.message or error, shown(output))
    return results

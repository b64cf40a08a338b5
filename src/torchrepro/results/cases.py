"""Collect the cases of one test command, each with its attempts and the status that they add up to."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cache

from torchrepro.model.record import MAX_LISTED, Attempt, Case, Counts, Status, case_key
from torchrepro.util.text import shorten

_BAD: frozenset[Attempt] = frozenset({"failed", "crashed", "timed-out"})
BRIEF_MESSAGE = 100
_MAX_BRIEF = 100_000
# These replace a failure's own message where it is not known. Stored records hold them, so they must not change.
TOO_MANY = "Too many tests failed to keep each message. This one is in the JUnit XML or the log."
ONLY_IN_LOG = "It failed in a command that was cut off before it wrote its report."


@dataclass(frozen=True)
class Ending:
    """How the command as a whole ended."""

    exit_code: int | None
    timeout: str = ""  # The message, if it timed out.
    interrupted: bool = False  # By us or by the host, so the test that was running is not to blame.
    of_run_test: bool = False  # The command is run_test.py, and not a test file or a script.


@dataclass
class Results:
    """The results of one test command, while they are being merged."""

    step: int
    cases: dict[str, Case] = field(default_factory=dict)
    lost_reports: int = 0
    unreported: int = 0
    also_wrong: str = ""  # What would have failed the file, had no case failed.
    runner_fault: str = ""  # The error of run_test.py or pytest, for which no test is to blame.
    described: int = 0  # How many cases have been given a message.
    tries: list[tuple[int | None, "Results"]] = field(default_factory=list)  # Of forks, each with its exit code.

    def counts(self) -> Counts:
        seen = Counter(case.status for case in self.cases.values())
        return Counts(seen["passed"], seen["failed"], seen["skipped"], seen["flaky"])

    def get(self, test: str, variant: str) -> Case | None:
        return self.cases.get(case_key(test, variant))

    def add(self, test: str, variant: str, attempts: tuple[Attempt, ...], seconds: float = 0.0) -> Case:
        """Append attempts to a case, which is created if it is new, and update its status."""
        case = self.cases.setdefault(case_key(test, variant), Case(test, "skipped", (), self.step, variant=variant))
        case.attempts, case.status = _summed_up(case.attempts + attempts)
        case.seconds += seconds
        return case

    def describe(self, case: Case, message: str, details: str) -> None:
        """Give a case its message and traceback, unless an earlier attempt has."""
        if case.message:
            return
        # When a whole file of 500,000 cases fails, keeping every traceback would take gigabytes.
        self.described += 1
        if self.described <= MAX_LISTED:
            case.message, case.details = message or "The test failed with no message.", details
        elif self.described <= _MAX_BRIEF:
            case.message = shorten(message, BRIEF_MESSAGE)
        else:
            case.message = TOO_MANY

    def fail(self, test: str, variant: str, attempt: Attempt, message: str, details: str = "") -> Case:
        """Add one attempt that went wrong, with its message."""
        case = self.add(test, variant, (attempt,))
        self.describe(case, message, details)
        return case


@cache  # Also shares one tuple among the many cases with the same history.
def _summed_up(attempts: tuple[Attempt, ...]) -> tuple[tuple[Attempt, ...], Status]:
    """Find the status of a series of attempts. Skips are ignored, so a skip on a retry fixes nothing."""
    executed = [attempt for attempt in attempts if attempt != "skipped"]
    if not executed:
        return attempts, "skipped"
    if executed[-1] in _BAD:
        return attempts, "failed"
    return attempts, "flaky" if _BAD.intersection(executed) else "passed"

"""A run answers only for what it covered. This is the one place that says what that is, and which run answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torchrepro.model.plan import Step
from torchrepro.model.provenance import PartialReason
from torchrepro.model.record import UNKNOWN_COMMIT, Record
from torchrepro.model.run import Run
from torchrepro.util.errors import Conclusion, UsageError

_BREADTH = {"sanity": 1, "critical": 2, "delta": 3, "full": 4}


def breadth(record: Record) -> int:
    """Orders runs by their tier, with a filtered one lowest. One that names no tier counts as the default."""
    return 0 if record.filtered else _BREADTH.get(record.tier, _BREADTH["critical"])


def keyword_of(step: Step) -> str:
    """The expression after -k in the step's command, if it has one."""
    for word, after in zip(step.argv, (*step.argv[1:], ""), strict=True):
        if word == "-k" or word.startswith("-k="):
            return word[3:] or after
    return ""


@dataclass(frozen=True)
class Scope:
    """What a run or a request is about."""

    sha: str
    breadth: int
    tests: frozenset[tuple[str, str]] | None = None  # Each file and its -k. None if only the tier is known.

    @classmethod
    def of_tier(cls, sha: str, tier: str) -> Self:
        return cls(sha, _BREADTH[tier])

    @classmethod
    def of(cls, run: Run) -> Self:
        record = run.record
        tests = frozenset((step.test, keyword_of(step)) for step in record.steps if step.kind == "tests")
        is_known = tests and run.is_whole and ("run_test", "") not in tests  # Upstream's script chooses its own files.
        return cls(record.sha, breadth(record), tests if is_known else None)


def covers(run: Run, scope: Scope) -> bool:
    """Whether the run is of that commit and planned all those tests."""
    own = Scope.of(run)
    if own.sha != scope.sha:
        return False
    if own.tests is None or scope.tests is None:
        return own.breadth >= scope.breadth
    return all((file, keyword) in own.tests or (file, "") in own.tests for file, keyword in scope.tests)


def is_of_plain_commit(run: Run) -> bool:
    """What it saw is the commit's doing: it had no edits or variables of the user's, and is no replay."""
    return not run.record.provenance.why_partial(
        PartialReason.FILTERED, PartialReason.PULL_REQUEST, PartialReason.UNVERIFIED
    )


def answer_of(runs: Sequence[Run]) -> Run:
    """Of the runs of one job, oldest first, the one that answers for it. A red one stands until it is replaced."""
    if plain := [run for run in runs if is_of_plain_commit(run)]:
        # Whatever went wrong in the same call still counts.
        calls = {run.record.call for run in plain} - {None}
        runs = [run for run in runs if is_of_plain_commit(run) or (run.record.call in calls and not _passed(run))]
    left = [run for at, run in enumerate(runs) if not any(_replaces(later, run) for later in runs[:at:-1])]
    left = [run for at, run in enumerate(left) if not any(_adds_nothing(run, earlier) for earlier in left[:at])]

    def weight(run: Run) -> tuple[int, ...]:
        record = run.record
        return run.record.is_red, not record.filtered, record.scheduled, breadth(record), not _passed(run)

    answer = max(reversed(left), key=weight)

    def counts_against(run: Run) -> bool:
        """A success says nothing of another commit, or of what else its own call asked for."""
        record, best = run.record, answer.record
        return not _passed(run) and (record.sha != best.sha or (record.call is not None and record.call == best.call))

    return next(filter(counts_against, reversed(left)), answer) if _passed(answer) else answer


def _passed(run: Run) -> bool:
    return run.record.conclusion == Conclusion.SUCCESS


def _has_verdict(run: Run) -> bool:
    return run.record.conclusion in (Conclusion.SUCCESS, Conclusion.FAILURE)


def _adds_nothing(later: Run, earlier: Run) -> bool:
    """It stopped short of a verdict that another group has reached, as after Ctrl-C or with one shard of several."""
    new, old = later.record, earlier.record
    if (
        _has_verdict(later)
        or not _has_verdict(earlier)
        or new.group == old.group
        or (new.call and new.call == old.call)
    ):
        return False
    return covers(earlier, Scope.of(later)) and (earlier.record.is_red or not (later.record.is_red or new.scheduled))


def _replaces(later: Run, earlier: Run) -> bool:
    new, old = later.record, earlier.record
    if old.sha != new.sha:
        # A workflow that is run again may take a newer commit, and the first attempt may not have got as far as one.
        attempts = {record.workflow_run.attempt for record in (old, new) if record.workflow_run}
        return old.group == new.group and (len(attempts) > 1 or (old.sha == UNKNOWN_COMMIT and not old.steps))
    # A call that runs a job twice, as a user's nox session may, asks for both results. It is not trying again.
    if (old.call and old.call == new.call and _passed(later)) or (old.scheduled and not new.scheduled):
        return False
    if (new.filtered and not old.filtered) or not covers(later, Scope.of(earlier)):
        return False
    if not earlier.record.is_red:
        return not _adds_nothing(later, earlier)
    if _has_verdict(later):
        return not _skips_a_failure(later, earlier)
    # A job that is tried again and breaks down must say so. Elsewhere such a run has nothing to add.
    return old.group == new.group and new.conclusion != Conclusion.SKIPPED


def _skips_a_failure(later: Run, earlier: Run) -> bool:
    """As when the test has been disabled, or the host lacks what it needs."""
    if not later.record.counts.skipped:
        return False
    try:
        failed = {case.key for case in earlier.listed("failed")}
        return any(case.status == "skipped" and case.key in failed for case in later.results())
    except UsageError:  # What cannot be read proves nothing.
        return True

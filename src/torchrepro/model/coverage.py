"""Decide what a run covered, and which of several runs of one job gives the job's result.

A run covers another if it is of the same commit and plans each of the other's test files, whole or with the same -k.
Where the files are not known, as for a run that lost a shard, the tiers decide.

A later run replaces one that it covers, except that:

- one which skips a failed test, or has too few GPUs, does not replace the red run
- one which broke down, was cancelled or lacks a shard does not replace another group's red run, nor its green one
  unless it saw a failure or was scheduled
- a manual run does not replace a scheduled one, and a filtered run does not replace a whole one
- a success does not replace another run of the same call, which asked for both results

Of the runs that are left, a red one decides, however small. Otherwise a scheduled one does, and then the widest. A
replay, or a run with --src or --env, decides only if there is no other.
"""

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
    """Rank a run by its tier, with a filtered one lowest. One that names no tier counts as the default."""
    return 0 if record.filtered else _BREADTH.get(record.tier, _BREADTH["critical"])


def keyword_of(step: Step) -> str:
    """Return the expression after -k in the step's command, or an empty string."""
    for word, after in zip(step.argv, (*step.argv[1:], ""), strict=True):
        if word == "-k" or word.startswith("-k="):
            return word[3:] or after
    return ""


@dataclass(frozen=True)
class Scope:
    """The commit and the tests that a run or a request is about."""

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
    """Tell whether the run is of that commit and planned all those tests."""
    own = Scope.of(run)
    if own.sha != scope.sha:
        return False
    if own.tests is None or scope.tests is None:
        return own.breadth >= scope.breadth
    return all((file, keyword) in own.tests or (file, "") in own.tests for file, keyword in scope.tests)


def is_of_plain_commit(run: Run) -> bool:
    """Tell whether the run tested the commit as it is: with no --src or --env, and not as a replay."""
    return not run.record.provenance.why_partial(
        PartialReason.FILTERED, PartialReason.PULL_REQUEST, PartialReason.UNVERIFIED
    )


def deciding_run(runs: Sequence[Run]) -> Run:
    """Choose the run that gives a job's result, from all its runs, oldest first."""
    plain = [run for run in runs if is_of_plain_commit(run)]
    if plain:
        # Whatever went wrong in the same call still counts.
        calls = {run.record.call for run in plain} - {None}
        runs = [run for run in runs if is_of_plain_commit(run) or (run.record.call in calls and not _passed(run))]
    left = [run for at, run in enumerate(runs) if not any(_replaces(later, run) for later in reversed(runs[at + 1 :]))]
    left = [run for at, run in enumerate(left) if not any(_adds_nothing(run, earlier) for earlier in left[:at])]

    def weight(run: Run) -> tuple[int, ...]:
        record = run.record
        return run.record.is_red, not record.filtered, record.scheduled, breadth(record), not _passed(run)

    answer = max(reversed(left), key=weight)

    def counts_against(run: Run) -> bool:
        """Tell whether the run went wrong on another commit, or in the same call as the success."""
        record, best = run.record, answer.record
        return not _passed(run) and (record.sha != best.sha or (record.call is not None and record.call == best.call))

    return next(filter(counts_against, reversed(left)), answer) if _passed(answer) else answer


def _passed(run: Run) -> bool:
    return run.record.conclusion == Conclusion.SUCCESS


def _has_verdict(run: Run) -> bool:
    """Tell whether the run got as far as passing or failing."""
    return run.record.conclusion in (Conclusion.SUCCESS, Conclusion.FAILURE)


def _adds_nothing(later: Run, earlier: Run) -> bool:
    """Tell whether the later run stopped short of a result that another group had reached.

    That happens after Ctrl-C, or with one shard of several.
    """
    new, old = later.record, earlier.record
    if _has_verdict(later) or not _has_verdict(earlier):
        return False
    is_other_project = bool(new.image.layer) and new.image.layer != old.image.layer
    if new.group == old.group or (new.call and new.call == old.call) or is_other_project:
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
    """Tell whether the later run skipped a test that had failed, as when the test has been disabled."""
    if not later.record.counts.skipped:
        return False
    try:
        failed = {case.key for case in earlier.listed("failed")}
        return any(case.status == "skipped" and case.key in failed for case in later.results())
    except UsageError:  # What cannot be read proves nothing.
        return True

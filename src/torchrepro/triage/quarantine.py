"""Decide for --allow-known whether known failures are all that went wrong in a run.

Like success, that has to be proved, so an entry cannot excuse anything that may hide another failure: a crash or a
timeout, even if a retry passed; a file that failed as a whole or ended early; or a distributed test that failed on one
backend, after which run_test.py tries no other.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchrepro.model.record import Case
from torchrepro.model.run import Run
from torchrepro.model.testid import is_case
from torchrepro.results.logscan import Log
from torchrepro.triage.known_failures import FILE, KnownFailure, entry_for

# run_test.py exits 1 for these as for a failed test, and one at import or at exit leaves no case to blame.
_DEAD_PROCESS = re.compile(rb"(Got exit code (?![01]\s)-?\d+|No stepcurrent file found)")


class Allowance(NamedTuple):
    """The failures of a run that known entries excuse, and what they cannot excuse."""

    allowed: Counter[KnownFailure]  # How many failures each entry covers.
    obstacles: list[str]  # Why the exit code must stay, as sentences for the user.

    @property
    def is_granted(self) -> bool:
        return bool(self.allowed) and not self.obstacles


def allowance_for(run: Run, known: Sequence[KnownFailure]) -> Allowance:
    """Check each failure of a test run that ended in failure against the known ones."""
    allowance = Allowance(Counter(), [])
    explained = set()
    # The record's own list may be cut short.
    for case in (case for case in run.results() if case.status in ("failed", "flaky")):
        obstacle = _obstacle_in_case(case, known)
        entry = entry_for(case, known) if case.status == "failed" else None
        if obstacle:
            allowance.obstacles.append(f"{case.id} {obstacle}")
            explained.add(case.step)
        elif entry:
            allowance.allowed[entry] += 1
    for index, step in enumerate(run.record.steps):
        obstacle = None if index in explained else next(_obstacles_in_step(run, index), None)
        if obstacle:
            allowance.obstacles.append(f"{step.name}: {obstacle}")
    return allowance


def _obstacle_in_case(case: Case, known: Sequence[KnownFailure]) -> str | None:
    """Say why a failed or flaky case cannot be excused, as the end of a sentence. None if it can."""
    if "crashed" in case.attempts:
        return "crashed."
    if "timed-out" in case.attempts:
        return "timed out."
    if case.status == "flaky":
        return None
    if not is_case(case.id):
        return "failed as a whole, so its tests may not have run."
    if entry_for(case, known) is None:
        for entry in known:
            if entry.covers(case):
                return f"has an entry that expired on {entry.expires}."
        for entry in known:
            if entry.names(case.id):
                return f"has an entry, but did not fail with '{entry.message}'."
        return f"is not in {FILE}."
    if case.variant:
        return f"failed on {case.variant}, and run_test.py tries no further backend after that."
    return None


def _obstacles_in_step(run: Run, index: int) -> Iterator[str]:
    """Yield the signs that more went wrong in a step than its failed cases."""
    step = run.record.steps[index]
    if step.outcome in ("passed", "empty", "retried"):
        return
    if step.outcome != "failed" or not step.counts.failed:
        yield f"it ended as {step.outcome}, with no failed test to explain that."
    if step.message:
        yield step.message
    if step.unreported:
        yield "some of its tests left no result."
    if step.exit_code not in (0, 1):
        yield f"it exited with code {step.exit_code}."
    if not run.has_log(index):
        yield "its log is gone, so a crash cannot be ruled out."
        return
    with run.log(index).open("rb") as file:
        log = Log(file)
        found = log.last_match(_DEAD_PROCESS, 0, log.size)
        if found:
            yield f"a test process crashed or did not start. The log says '{found[1]}'."

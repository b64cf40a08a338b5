"""Decide whether known failures are all that went wrong in a run. Like success, that has to be proved."""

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
    allowed: Counter[KnownFailure]  # How many failures each entry covers.
    obstacles: list[str]

    @property
    def is_granted(self) -> bool:
        return bool(self.allowed) and not self.obstacles


def allowance_for(run: Run, known: Sequence[KnownFailure]) -> Allowance:
    """For a test run that ended in failure."""
    allowance = Allowance(Counter(), [])
    explained = set()
    # The record's own list may be cut short.
    for case in (case for case in run.results() if case.status in ("failed", "flaky")):
        if obstacle := _obstacle_in_case(case, known):
            allowance.obstacles.append(f"{case.id} {obstacle}")
            explained.add(case.step)
        elif case.status == "failed" and (entry := entry_for(case, known)):
            allowance.allowed[entry] += 1
    for index, step in enumerate(run.record.steps):
        if index not in explained and (obstacle := next(_obstacles_in_step(run, index), None)):
            allowance.obstacles.append(f"{step.name}: {obstacle}")
    return allowance


def _obstacle_in_case(case: Case, known: Sequence[KnownFailure]) -> str | None:
    if "crashed" in case.attempts:
        return "crashed."
    if "timed-out" in case.attempts:
        return "timed out."
    if case.status == "flaky":
        return None
    if not is_case(case.id):
        return "failed as a whole, so its tests may not have run."
    if entry_for(case, known) is None:
        if expired := next((entry for entry in known if entry.covers(case)), None):
            return f"has an entry that expired on {expired.expires}."
        if other := next((entry for entry in known if entry.names(case.id)), None):
            return f"has an entry, but did not fail with '{other.message}'."
        return f"is not in {FILE}."
    if case.variant:
        return f"failed on {case.variant}, and run_test.py tries no further backend after that."
    return None


def _obstacles_in_step(run: Run, index: int) -> Iterator[str]:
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
        if found := log.last_match(_DEAD_PROCESS, 0, log.size):
            yield f"a test process crashed or did not start. The log says '{found[1]}'."

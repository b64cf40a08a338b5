"""Find the entries of known_failures.yml that have expired, or whose tests pass again."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date

from torchrepro.model.provenance import PartialReason
from torchrepro.model.run import Run
from torchrepro.model.testid import file_of
from torchrepro.results.status import EXECUTED
from torchrepro.triage.known_failures import FILE, KnownFailure
from torchrepro.triage.result import StaleEntry
from torchrepro.triage.timeline import Timeline
from torchrepro.util.errors import InfraError

_DAYS = 7


def stale_entries(known: Sequence[KnownFailure], run: Run, timeline: Timeline) -> list[StaleEntry]:
    """List the entries that have expired, and those whose tests have passed for a week."""
    stale = [
        StaleEntry(entry.test, "expired", entry.expires, entry.issue)
        for entry in known
        if entry.expires and entry.has_expired
    ]
    if run.record.provenance.why_partial(PartialReason.UNVERIFIED):  # Its passes say nothing of the commit.
        return stale
    current = [entry for entry in known if not entry.has_expired]
    waiting = [entry for entry, passed in _passed(current, run).items() if passed]
    with suppress(InfraError):  # A hint about old entries is not worth failing the triage for.
        for night in timeline.nights_while(waiting, depth=None):  # On a busy job, a week holds many runs.
            is_old = (_day(run) - _day(night)).days >= _DAYS
            for entry, passed in _passed(waiting, night).items():
                if passed and is_old:
                    stale.append(StaleEntry(entry.test, "passing", _day(night), entry.issue))
                if is_old or not passed:
                    waiting.remove(entry)
    return stale


def describe_stale(entry: StaleEntry, category: str) -> str:
    """Word the note that a triage has for a stale entry."""
    subject = f"{FILE}: the entry for {entry.test}{f' ({entry.issue})' if entry.issue else ''}"
    if entry.state == "expired":
        return f"{subject} expired on {entry.since}, and no longer counts. Remove it, or give it a later date."
    return f"{subject} has passed in {category} for a week or more, since {entry.since}. It may no longer be needed."


def _passed(entries: Sequence[KnownFailure], run: Run) -> dict[KnownFailure, bool]:
    """Say for each entry whose tests the run executed whether they all passed at their first attempt."""
    passed: dict[KnownFailure, bool] = {}
    of_file: dict[str, list[KnownFailure]] = {}  # Trying each pattern on each of 200,000 cases would take long.
    for case in run.results() if entries else ():
        file = file_of(case.id)
        if file not in of_file:
            starts = ((entry, file_of(entry.test.partition("*")[0])) for entry in entries)
            of_file[file] = [entry for entry, start in starts if file.startswith(start)]
        for entry in of_file[file]:
            if case.status in EXECUTED and entry.names(case.id):
                passed[entry] = passed.get(entry, True) and case.status == "passed"
    return passed


def _day(run: Run) -> date:
    """The day on which a run started. Times would not do, as a nightly does not start at the same minute each time."""
    return run.record.started.astimezone(UTC).date()

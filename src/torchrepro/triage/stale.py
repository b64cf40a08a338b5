"""Find the entries of known_failures.yml that have expired, or whose tests pass again."""

from collections.abc import Iterable, Sequence
from datetime import UTC, date

from torchrepro.model.provenance import PartialReason
from torchrepro.model.run import Run
from torchrepro.model.testid import file_of
from torchrepro.triage.compare import EXECUTED
from torchrepro.triage.known_failures import FILE, KnownFailure
from torchrepro.triage.result import StaleEntry

_DAYS = 7


def stale_entries(known: Sequence[KnownFailure], run: Run, earlier: Iterable[Run]) -> list[StaleEntry]:
    """`earlier` has the nearest first, and is read only as far as is needed."""
    stale = [StaleEntry(e.test, "expired", e.expires, e.issue) for e in known if e.expires and e.has_expired]
    current = (
        [] if run.record.provenance.why_partial(PartialReason.UNVERIFIED) else [e for e in known if not e.has_expired]
    )
    waiting = [entry for entry, passed in _passed(current, run).items() if passed]
    for past in earlier if waiting else ():
        is_old = (_day(run) - _day(past)).days >= _DAYS
        for entry, passed in _passed(waiting, past).items():
            if passed and is_old:
                stale.append(StaleEntry(entry.test, "passing", _day(past), entry.issue))
            if is_old or not passed:
                waiting.remove(entry)
        if not waiting:
            break
    return stale


def describe_stale(entry: StaleEntry, category: str) -> str:
    subject = f"{FILE}: the entry for {entry.test}{f' ({entry.issue})' if entry.issue else ''}"
    if entry.state == "expired":
        return f"{subject} expired on {entry.since}, and no longer counts. Remove it, or give it a later date."
    return f"{subject} has passed in {category} for a week or more, since {entry.since}. It may no longer be needed."


def _passed(entries: Sequence[KnownFailure], run: Run) -> dict[KnownFailure, bool]:
    """For each entry whose tests the run executed, whether all passed at their first attempt."""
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
    """Whole days, because a nightly does not start at the same minute each time."""
    return run.record.started.astimezone(UTC).date()

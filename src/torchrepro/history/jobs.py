"""Read a job's records into the index. A job is read again when it gains a shard, is run again or is still running."""

import hashlib
from contextlib import suppress
from itertools import chain, islice

from msgspec import Struct
from msgspec.structs import replace

from torchrepro.history.index import HistoryIndex
from torchrepro.history.packed import Failures, PackedResults, pack
from torchrepro.model.listing import Listing
from torchrepro.model.provenance import PartialReason
from torchrepro.model.record import Record
from torchrepro.model.run import Run
from torchrepro.report.model import cut_off_cases, tally
from torchrepro.store.merge import as_jobs
from torchrepro.store.registry import RecordGone
from torchrepro.store.runs import RunStore
from torchrepro.util.errors import Conclusion, TorchreproError
from torchrepro.util.text import first_line, printable, shorten, without_credentials

_MAX_REASON = 2000


class IndexedJob(Struct, frozen=True):
    """One job of a night, with its shards added up. Its results stay in the index until they are asked for."""

    key: str
    run: str
    category: str
    conclusion: Conclusion
    reason: str
    record: Record | None = None  # Without its lists. None if it cannot be read.
    stamp: str = ""  # It changes whenever the records do.
    is_missing: bool = False  # It was planned, and left no record.

    @property
    def is_unverified(self) -> bool:
        """Whether its image does not prove its commit."""
        return self.record is not None and self.record.provenance.sha_unverified

    @property
    def is_red(self) -> bool:
        return self.record is not None and self.record.is_red

    def results(self, index: HistoryIndex) -> PackedResults:
        if self.record is None or self.is_missing:
            return PackedResults()
        return index.require("results", self.key, PackedResults)

    def failures(self, index: HistoryIndex) -> Failures:
        if self.record is None or self.is_missing:
            return {}
        return index.require("failures", self.key, Failures)


class _JobEntry(Struct):
    stamp: str
    job: IndexedJob | None


def indexed_job(store: RunStore, index: HistoryIndex, runs: list[Listing]) -> IndexedJob | None:
    """Get the job whose shards and attempts are `runs`, and index it if need be. None if it has no full run."""
    newest, stamp = runs[0], _stamp(store, runs)
    key = f"{newest.sha}-{newest.group_key}-{newest.category}"
    entry = index.get("job", key, _JobEntry)
    # The process of a running job can die with no change to its files.
    if entry and entry.stamp == stamp and not (entry.job and entry.job.conclusion == Conclusion.RUNNING):
        return entry.job
    store.context.progress.say(f"Indexing {newest.category} at {newest.sha[:12]}")
    try:
        job = _read(store, index, runs, key, stamp)
    except TorchreproError as error:  # Not kept, so that the next call tries again.
        return IndexedJob(key, newest.id, newest.category, Conclusion.ERROR, first_line(error.cause, 500))
    index.put("job", key, _JobEntry(stamp, job))
    index.commit()
    return job


def _stamp(store: RunStore, runs: list[Listing]) -> str:
    """Hash the state of a job's records. One in the registry never changes, but one on this host gains results."""
    facts: list[object] = [run.id for run in runs]
    for folder in (run.folder for run in runs if run.folder):
        with suppress(OSError):
            status = (store.context.home.runs / folder / "run.json").stat()
            facts += [status.st_size, status.st_ctime_ns]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def open_job(store: RunStore, runs: list[Listing]) -> Run | None:
    """Open the full runs among a job's shards and attempts, and add them up. None if there are none."""
    opened = []
    for listing in runs:
        with suppress(RecordGone):  # The registry's index still names a tag that was deleted.
            opened.append(store.open(listing))
    full = [run for run in opened if not run.provenance.why_partial(PartialReason.UNVERIFIED)]
    if not full:
        return None
    (run,) = as_jobs(store.context.home, full)
    return run


def _read(store: RunStore, index: HistoryIndex, runs: list[Listing], key: str, stamp: str) -> IndexedJob | None:
    if not (run := open_job(store, runs)):
        return None
    record, known = run.record, index.names(run.record.category)
    numbers = {name: number for number, name in enumerate(known)}
    cut_off = cut_off_cases(run)
    results, failures = pack(run, chain(run.results(), cut_off), numbers)
    index.add_names(record.category, list(islice(numbers, len(known), None)))
    index.put("results", key, results, compress=False)  # The times hardly compress.
    index.put("failures", key, failures)
    brief = replace(record, steps=[], failures=[], flaky=[], notes=[], inputs={}, estimates=(), reason="")
    brief.counts += tally(cut_off)
    reason = shorten(without_credentials(printable(record.reason)).strip(), _MAX_REASON)
    return IndexedJob(key, record.id, record.category, record.conclusion, reason, brief, stamp)

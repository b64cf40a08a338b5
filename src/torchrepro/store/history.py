"""History is a query: the runs that a run can be compared with, or learn from."""

from collections.abc import Iterable, Iterator
from itertools import islice

from torchrepro.model.listing import Listing, Rank, key_of
from torchrepro.model.progress import Progress
from torchrepro.model.provenance import Doubt
from torchrepro.model.record import UNKNOWN_COMMIT, Record
from torchrepro.model.run import Run
from torchrepro.store.runs import Query, RunStore, in_groups
from torchrepro.util.errors import TorchreproError, UsageError
from torchrepro.util.units import plural
from torchrepro.workspace.context import Context

_MAX_OPENED = 40  # Each may cost a pull, and a long row of unusable runs should not cost an hour.


def history_source(context: Context) -> Context:
    """Without the registry, where the request promises to look nothing up in it."""
    options = context.options
    is_offline = options.dry_run or (options.image and not options.push)
    return context.without_registry() if is_offline else context


def runs_of_other_commits(context: Context, category: str, sha: str) -> Iterator[Run]:
    """Newest first. The commit's own are left out, so that one shard cannot change the next one's plan."""
    store = RunStore(context)
    listings = [run for run in store.find(Query.of_job(context.config, category)) if run.sha != sha]
    return _usable(store, in_groups(listings), (Doubt.FILTERED, Doubt.ASSERTED))


def runs_of_ancestors(context: Context, category: str, sha: str) -> Iterator[Run]:
    """Whole runs of the commits before `sha`, the nearest first."""
    store = RunStore(context)
    listings = [run for run in store.find(Query.of_job(context.config, category)) if run.sha != sha]
    return _usable(store, in_groups(_nearest_first(context, listings, sha)), ())


def baselines(context: Context, run: Run, with_own_commit: bool = False) -> Iterator[Run]:
    """The runs of earlier commits of the same history, the nearest first. Each is opened only when it is reached."""
    record, store = run.record, RunStore(context)
    start = record.replay_of or min(record.merged_from or [record.id])  # A replay stands in its original's place.
    if record.edited:  # Edits are compared with the commit that they were made on.
        start, with_own_commit = record.id, True
    own_group = key_of(record.group)
    listings = [
        other
        for other in store.find(Query.of_job(context.config, record.category))
        if other.sha != record.sha or (other.id < start and other.group_key != own_group)
    ]
    if unreadable := store.unreadable:
        warning = f"Passing over {plural(len(unreadable), 'run')} whose record cannot be read, such as {unreadable[0]}."
        context.workspace.once(warning, lambda: context.progress.warn(warning))
    try:
        listings, upstream = _nearest_first(context, listings, record.sha), None
    except TorchreproError:  # With no history to ask, the order of the runs of one upstream has to do.
        listings, upstream = [other for other in listings if other.id < start], record.upstream
    # A run that is narrowed or asserted itself may be compared with its like.
    allowed = [doubt for doubt in record.provenance.doubts() if doubt in (Doubt.FILTERED, Doubt.ASSERTED)]
    for job in _usable(store, in_groups(listings), allowed):
        if upstream not in (None, job.record.upstream) or not _covers(job.record, record):
            continue
        # Two runs of unknown commits are not known to be of the same one.
        is_of_own_commit = job.record.sha == record.sha != UNKNOWN_COMMIT
        if _has_whole_results(context.progress, job) and (
            with_own_commit or not is_of_own_commit or _shows_new_toolchain(job, run)
        ):
            yield job


def _shows_new_toolchain(earlier: Run, run: Run) -> bool:
    """Two nights can share a commit. But testing a commit twice never makes one of its failures old."""
    toolchains = {earlier.record.image.toolchain, run.record.image.toolchain}
    if len(toolchains - {None}) < 2:
        return False
    return {case.key for case in earlier.listed("failed")}.isdisjoint(case.key for case in run.listed("failed"))


def _nearest_first(context: Context, listings: list[Listing], sha: str) -> list[Listing]:
    """Those of `sha` and its ancestors. git is asked only if there is something to sort."""
    if all(listing.sha == sha for listing in listings):
        return listings
    if sha == UNKNOWN_COMMIT:
        raise UsageError("An unknown commit has no history.")
    distance = {commit: number for number, commit in enumerate(context.mirror.ancestors(sha))}
    return sorted((listing for listing in listings if listing.sha in distance), key=lambda run: distance[run.sha])


def _usable(store: RunStore, groups: Iterable[list[Listing]], despite: Iterable[Doubt]) -> Iterator[Run]:
    """The groups' jobs that stand for their commit and executed tests."""
    despite = tuple(despite)
    ranks = {Rank.SCHEDULED, Rank.MANUAL, *([Rank.PARTIAL] if Doubt.FILTERED in despite else [])}
    promising = (group for group in groups if any(listing.rank in ranks for listing in group))
    for group in islice(promising, _MAX_OPENED):
        try:
            (job,) = store.open_jobs(group)
        except UsageError as unreadable:
            store.context.progress.warn(f"Passing over an earlier run. {unreadable.cause}")
            continue
        if job.record.counts.executed and not job.provenance.doubts(*despite):
            yield job


def _covers(baseline: Record, record: Record) -> bool:
    """A filtered run is a baseline only for the same filter."""
    return not baseline.filtered or {step.argv for step in baseline.steps} >= {step.argv for step in record.steps}


def _has_whole_results(progress: Progress, run: Run) -> bool:
    try:
        for _ in run.results():
            pass
    except UsageError as damaged:
        progress.warn(f"Passing over an earlier run. {damaged.cause}")
        return False
    return True

"""Find the earlier runs that a run can be compared with, or that a plan can learn from.

A baseline is a full run of the same platform, suite and category that executed tests, at an earlier commit of the same
history. Of several runs of one commit, the one that gives its result comes first. A filtered run may also be compared
with a filtered one that has its tests, and an unverified or patched run with another such run.

Since a baseline is of an earlier commit, testing a commit twice leaves its failures new. An earlier run of the same
commit counts only for a run with --src, if the project has moved, or if the toolchain has and they share no failure.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from torchrepro.model.coverage import Scope, covers, deciding_run
from torchrepro.model.listing import Listing, Rank, key_of
from torchrepro.model.order import places
from torchrepro.model.progress import Progress
from torchrepro.model.provenance import PartialReason
from torchrepro.model.record import BUILD, UNKNOWN_COMMIT
from torchrepro.model.run import Run
from torchrepro.store.runs import Query, RunStore, in_groups
from torchrepro.util.errors import Conclusion, TorchreproError, UsageError
from torchrepro.util.units import plural
from torchrepro.workspace.actions import workflow_group
from torchrepro.workspace.context import Context
from torchrepro.workspace.project import commit_in, is_of_same_project

_MAX_OPENED = 40  # Each may cost a pull, and a long row of unusable runs should not cost an hour.
# A run that is partial for one of these reasons may be compared with another such run.
_ALIKE = frozenset({PartialReason.FILTERED, PartialReason.UNVERIFIED, PartialReason.PATCHED})


def history_source(context: Context) -> Context:
    """The context in which to look for earlier runs. A dry run, and --image without --push, ask no registry."""
    options = context.options
    is_offline = options.dry_run or (options.image and not options.push)
    return context.without_registry() if is_offline else context


def runs_of_other_commits(context: Context, category: str, sha: str) -> Iterator[Run]:
    """Yield a job's runs, newest first. Those of `sha` are left out, so that no shard changes the next one's plan."""
    store = RunStore(context)
    listings = [run for run in store.find(Query.of_job(context.config, category)) if run.sha != sha]
    return _usable(store, listings, (PartialReason.FILTERED, PartialReason.UNVERIFIED))


def runs_of_ancestors(context: Context, category: str, sha: str) -> Iterator[Run]:
    """Yield the full runs of the commits before `sha`, the nearest first."""
    store = RunStore(context)
    listings = [run for run in store.find(Query.of_job(context.config, category)) if run.sha != sha]
    return _usable(store, _nearest_first(context, listings, sha), ())


def baselines(context: Context, run: Run, with_own_commit: bool = False) -> Iterator[Run]:
    """Yield a run's baselines, the nearest first, opening each when it is reached. `Timeline` walks over them."""
    record, store = run.record, RunStore(context)
    start = record.replay_of or min(record.merged_from or [record.id])  # A replay counts from its original's time.
    if record.edited:  # Edits are compared with the commit that they were made on.
        start, with_own_commit = record.id, True
    own_group, place = key_of(record.group), places(context.home)
    query = Query.of_job(context.config, record.category)
    if record.counts.failed and context.registry and _may_lack_a_night(context, store.find(query), record.sha):
        context.registry.list_all()
    listings = [
        other
        for other in store.find(query)
        if other.sha != record.sha or (place(other.id) < place(start) and other.group_key != own_group)
    ]
    unreadable = store.unreadable
    if unreadable:
        warning = f"Skipping {plural(len(unreadable), 'run')} whose record cannot be read, such as {unreadable[0]}."
        context.workspace.once(warning, lambda: context.progress.warn(warning))
    upstream = None
    try:
        listings = _nearest_first(context, listings, record.sha)
    except TorchreproError:  # git cannot tell the history, so take the earlier runs of this upstream in their order.
        listings = [other for other in listings if place(other.id) < place(start)]
        upstream = record.upstream
    allowed = _ALIKE.intersection(record.provenance.why_partial())
    for job in _usable(store, listings, allowed):
        if upstream not in (None, job.record.upstream) or not _has_the_tests(job, run):
            continue
        if not is_of_same_project(context, job, run):
            continue
        # Two runs of unknown commits are not known to be of the same one.
        is_of_own_commit = job.record.sha == record.sha != UNKNOWN_COMMIT and commit_in(job) == commit_in(run)
        if _has_whole_results(context.progress, job) and (
            with_own_commit or not is_of_own_commit or _shows_new_toolchain(job, run)
        ):
            yield job


def earlier_builds(context: Context, run: Run) -> list[Listing]:
    """List the builds before a build, of its commit and of that commit's ancestors, the nearest first."""
    record, place = run.record, places(context.home)
    builds = RunStore(context).find(Query(platform=record.platform, category=BUILD))
    listings = [
        other
        for other in builds
        if other.rank != Rank.PARTIAL and (other.sha != record.sha or place(other.id) < place(record.id))
    ]
    return _nearest_first(context, listings, record.sha)


def local_baselines(context: Context, run: Run, count: int) -> list[str]:
    """List the ids of this host's runs that another machine needs to compare `run` with."""
    record = run.record
    if record.purpose != "ci" or not record.counts.executed or record.conclusion == Conclusion.CANCELLED:
        return []
    try:
        found = list(islice(baselines(context.without_registry().for_run(run), run), count))
    except TorchreproError:  # The run's own record must be sent even so.
        return []
    return [run_id for job in found for run_id in job.record.merged_from or [job.record.id]]


def _may_lack_a_night(context: Context, known: list[Listing], sha: str) -> bool:
    """Whether to ask for the registry's slow list of tags. A workflow does not, if the night before is known."""
    if not workflow_group():
        return True
    key = ("night before", context.upstream, sha)
    try:
        before = context.workspace.once(key, lambda: context.mirror.previous_source(sha))
    except TorchreproError:
        return True
    return not any(run.sha == before and run.rank in (Rank.SCHEDULED, Rank.MANUAL) for run in known)


def _shows_new_toolchain(earlier: Run, run: Run) -> bool:
    """Whether two runs of one commit differ in their toolchain, and share no failure that would then look old."""
    toolchains = {earlier.record.image.toolchain, run.record.image.toolchain}
    if len(toolchains - {None}) < 2:
        return False
    return {case.key for case in earlier.listed("failed")}.isdisjoint(case.key for case in run.listed("failed"))


def _nearest_first(context: Context, listings: list[Listing], sha: str) -> list[Listing]:
    """Keep the runs of `sha` and its ancestors, and sort them. git is asked only if there is something to sort."""
    if all(listing.sha == sha for listing in listings):
        return listings
    if sha == UNKNOWN_COMMIT:
        raise UsageError("An unknown commit has no history.")
    distance = {commit: number for number, commit in enumerate(context.mirror.ancestors(sha))}
    return sorted((listing for listing in listings if listing.sha in distance), key=lambda run: distance[run.sha])


def _usable(store: RunStore, listings: Iterable[Listing], despite: Iterable[PartialReason]) -> Iterator[Run]:
    """Yield the full runs that executed tests. Those of one commit are opened together."""
    despite = tuple(despite)
    by_commit, external = defaultdict(list), store.context.config.suite.external
    for listing in listings:
        if listing.rank != Rank.PARTIAL or {PartialReason.FILTERED, PartialReason.PATCHED} & {*despite}:
            # A project moves while PyTorch stands still, so no run of it speaks for another.
            name = listing.group_key if external and external.install else listing.sha
            by_commit[listing.id if listing.sha == UNKNOWN_COMMIT else name].append(listing)
    left = _MAX_OPENED
    for of_commit in by_commit.values():
        groups = [group for group in in_groups(of_commit) if any(run.rank != Rank.NO_IMAGE for run in group)][:left]
        left -= len(groups)
        jobs = [job for job in _opened(store, groups) if job.record.counts.executed]
        yield from _widest([job for job in jobs if not job.provenance.why_partial(*despite)])
        if not left:
            return


def _opened(store: RunStore, groups: Iterable[list[Listing]]) -> Iterator[Run]:
    for group in groups:
        try:
            yield from store.open_jobs(group)
        except UsageError as unreadable:
            store.context.progress.warn(f"Skipping an earlier run. {unreadable.cause}")


def _widest(jobs: list[Run]) -> list[Run]:
    """Put the job that gives a commit's result first, and drop the smaller green ones that it covers."""
    if len(jobs) < 2:
        return jobs
    answer = deciding_run(jobs[::-1])

    def is_smaller(job: Run) -> bool:
        return covers(answer, Scope.of(job)) and not covers(job, Scope.of(answer))

    return [answer, *(job for job in jobs if job is not answer and (job.record.is_red or not is_smaller(job)))]


def _has_the_tests(baseline: Run, run: Run) -> bool:
    """Whether the baseline can be compared with the run. A filtered one must have all the run's tests."""
    return not baseline.record.filtered or covers(baseline, replace(Scope.of(run), sha=baseline.record.sha))


def _has_whole_results(progress: Progress, run: Run) -> bool:
    """Whether all the run's results can be read. If not, it warns."""
    try:
        for _ in run.results():
            pass
    except UsageError as damaged:
        progress.warn(f"Skipping an earlier run. {damaged.cause}")
        return False
    return True

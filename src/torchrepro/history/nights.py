"""Which runs make a night, and the order of the nights."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import islice

from msgspec import Struct

from torchrepro.history.index import HistoryIndex
from torchrepro.history.jobs import IndexedJob, indexed_job
from torchrepro.model.listing import Listing, Rank, key_of
from torchrepro.model.record import BUILD, UNKNOWN_COMMIT
from torchrepro.store.runs import Query, RunStore, in_groups
from torchrepro.util.errors import Conclusion, InfraError, TorchreproError
from torchrepro.util.text import first_line
from torchrepro.util.units import plural
from torchrepro.workspace.context import Context


@dataclass(frozen=True)
class TestedNight:
    sha: str
    started: datetime
    jobs: list[IndexedJob]  # Where several are of one category, a test's result is from the first that executed it.

    @property
    def date(self) -> str:
        return f"{self.started:%Y-%m-%d}"

    @property
    def conclusions(self) -> dict[str, Conclusion]:
        """By category, that of its first job. A success gives way to a failure, whose tests it may not have run."""
        found: dict[str, Conclusion] = {}
        for job in self.jobs:
            first = found.setdefault(job.category, job.conclusion)
            if first == Conclusion.SUCCESS and job.conclusion == Conclusion.FAILURE:
                found[job.category] = job.conclusion
        return found

    def jobs_of(self, category: str) -> list[IndexedJob]:
        return [job for job in self.jobs if job.category == category]


@dataclass(frozen=True)
class _ListedNight:
    groups: list[list[Listing]]  # The scheduled one, then the others from the newest.
    is_scheduled: bool

    @property
    def sha(self) -> str:
        return self.groups[0][0].sha

    @property
    def first_run(self) -> str:
        """A job that is run again later does not move its night."""
        return min(run.id for group in self.groups[: 1 if self.is_scheduled else None] for run in group)


class _Ancestry(Struct):
    question: list[str]
    commits: list[str]


def like_the_last_run(context: Context) -> Context:
    """As for `last`, a run of this host names the platform, upstream and registry that the options leave open."""
    store, options = RunStore(context), context.options
    query = Query(platform=options.platform, suite_key=key_of(context.config.other_suite) if options.suite else "")
    runs = [run for run in store.on_this_host(query) if run.rank != Rank.PARTIAL]
    for run in sorted(runs, key=lambda run: (run.rank != Rank.SCHEDULED, run.category == BUILD)):
        try:
            opened = store.open(run)
        except TorchreproError:
            continue
        if not opened.provenance.doubts():
            return context.for_run(opened)
    return context


def read_nights(context: Context, index: HistoryIndex, count: int, notes: list[str]) -> list[TestedNight]:
    """The latest, oldest first. Only their records are opened."""
    store = RunStore(context)
    try:
        runs = store.find(Query(platform=context.config.name, suite_key=key_of(context.config.other_suite)))
    except InfraError as error:
        raise InfraError(error.cause, f"{error.fix} --registry none reads only this host's runs.".strip()) from None
    if unreadable := store.unreadable:
        notes.append(f"Left out {plural(len(unreadable), 'run')} whose record cannot be read, such as {unreadable[0]}.")
    listed = _in_order(context, index, list(_listed(runs)), notes)
    opened = (_opened(store, index, night) for night in reversed(listed))
    nights = list(islice(filter(None, opened), count))[::-1]
    if lost := [job for night in nights for job in night.jobs if job.record is None]:
        notes.append(f"The results of {plural(len(lost), 'job')} cannot be read. {lost[-1].reason}")
    return nights


def _listed(runs: list[Listing]) -> Iterator[_ListedNight]:
    """Each scheduled group is a night. Other runs of a commit join its last night, or else make one."""
    by_commit = defaultdict(list)
    for run in runs:
        if run.rank != Rank.PARTIAL and run.sha != UNKNOWN_COMMIT:
            by_commit[run.sha].append(run)
    for groups in map(in_groups, by_commit.values()):
        scheduled = [group for group in groups if any(run.rank == Rank.SCHEDULED for run in group)]
        others = [group for group in groups if group not in scheduled and not all(map(_is_lone_build, group))]
        if scheduled or others:
            yield _ListedNight([*scheduled[:1], *others], bool(scheduled))
        yield from (_ListedNight([group], True) for group in scheduled[1:])


def _is_lone_build(run: Listing) -> bool:
    """One that has no image may be a night that did not compile, which only its record can tell."""
    return run.category == BUILD and run.rank == Rank.MANUAL and not run.due


def _opened(store: RunStore, index: HistoryIndex, night: _ListedNight) -> TestedNight | None:
    jobs = [
        job
        for group in night.groups
        for category in sorted({run.category for run in group})
        if (job := indexed_job(store, index, [run for run in group if run.category == category]))
    ]
    if not any(job.category != BUILD or not job.record or job.record.scheduled or job.record.due for job in jobs):
        return None
    return TestedNight(night.sha, _time_of(night.first_run), jobs)


def _time_of(run_id: str) -> datetime:
    try:
        return datetime.strptime(f"{run_id[:15]}Z", "%Y%m%d-%H%M%S%z")
    except ValueError:  # The pattern of an id allows any digits.
        return datetime.fromisoformat("1970-01-01T00:00Z")


def _in_order(
    context: Context, index: HistoryIndex, nights: list[_ListedNight], notes: list[str]
) -> list[_ListedNight]:
    """Oldest first. The schedule follows the commits, but by hand an old commit or a branch can be tested any day."""
    nights = sorted(nights, key=lambda night: night.first_run)
    if len(nights) < 2 or all(night.is_scheduled for night in nights):
        return nights
    try:
        places = {sha: place for place, sha in enumerate(_line_of_commits(context, index, nights))}
    except TorchreproError as error:
        notes.append(f"The nights are in the order in which they ran, as git cannot tell. {first_line(error.cause)}")
        return nights
    kept = [night for night in nights if night.is_scheduled or night.sha in places]
    if aside := [night.sha for night in nights if not night.is_scheduled and night.sha not in places]:
        notes.append(f"Left out {plural(len(aside), 'commit')} of another branch, such as {aside[-1][:12]}.")
    # A scheduled night that git does not place stays right after the one that ran before it.
    place = -1
    for night in (night for night in kept if night.is_scheduled):
        place = places.setdefault(night.sha, place)
    return sorted(kept, key=lambda night: places[night.sha])


def _line_of_commits(context: Context, index: HistoryIndex, nights: list[_ListedNight]) -> list[str]:
    """Those on main, oldest first. Where the nights are of another branch, those up to the last that was tested."""
    question = [str(context.upstream), *(f"{night.sha} {night.is_scheduled}" for night in nights)]
    known = index.get("ancestry", "", _Ancestry)
    if known and known.question == question:
        return known.commits
    tested, scheduled = [night.sha for night in nights], [night.sha for night in nights if night.is_scheduled]
    line = context.mirror.ancestors("main")
    if set(line).isdisjoint(scheduled[-1:] or tested):
        line = context.mirror.ancestors((scheduled or tested)[-1])
    commits = list(filter(set(tested).__contains__, reversed(line)))
    index.put("ancestry", "", _Ancestry(question, commits))
    index.commit()
    return commits

"""Decide which runs make a night, and put the nights in order.

Only full runs count. Each scheduled group of runs is a night. A run by hand fills the gaps in its commit's night, or
makes a night if that commit has none. Once there is such a night, the order comes from the upstream's history, and
commits of other branches are left out. A job that was planned and left no record is shown as an error.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from msgspec import Struct

from torchrepro.history.index import HistoryIndex
from torchrepro.history.jobs import IndexedJob, indexed_job, open_job
from torchrepro.model.coverage import deciding_run, is_of_plain_commit
from torchrepro.model.fields import PROJECT_SUITE
from torchrepro.model.listing import Listing, Rank, key_of
from torchrepro.model.order import oldest_first
from torchrepro.model.provenance import PartialReason
from torchrepro.model.record import BUILD, UNKNOWN_COMMIT
from torchrepro.model.run import Origin, Run
from torchrepro.store.planned import with_missing
from torchrepro.store.runs import Query, RunStore, in_groups
from torchrepro.util.errors import Conclusion, InfraError, TorchreproError
from torchrepro.util.text import first_line
from torchrepro.util.units import plural
from torchrepro.workspace.actions import is_workflow_group
from torchrepro.workspace.context import Context
from torchrepro.workspace.project import commit_in, is_of_same_project


@dataclass(frozen=True)
class TestedNight:
    """One column of the history: a commit, and the jobs that tested it."""

    id: str  # That of its first run.
    sha: str
    jobs: list[IndexedJob]  # Where several are of one category, a test's result is from the first that executed it.
    answering: dict[str, IndexedJob]  # By category, the job whose conclusion and report the night shows.

    @property
    def date(self) -> str:
        return f"{self.id[:4]}-{self.id[4:6]}-{self.id[6:8]}"

    @property
    def is_unverified(self) -> bool:
        return any(job.is_unverified for job in self.jobs)

    @property
    def conclusions(self) -> dict[str, Conclusion]:
        return {category: job.conclusion for category, job in self.answering.items()}

    def jobs_of(self, category: str) -> list[IndexedJob]:
        return [job for job in self.jobs if job.category == category]


@dataclass(frozen=True)
class _ListedNight:
    """A night whose records have not been opened yet."""

    groups: list[list[Listing]]  # The scheduled one, then the others from the newest.
    is_scheduled: bool

    @property
    def sha(self) -> str:
        return self.groups[0][0].sha

    @property
    def first_run(self) -> str:
        """The id of the night's first run. A job that is run again later does not move its night."""
        groups = self.groups[:1] if self.is_scheduled else self.groups
        return min(run.id for group in groups for run in group)


class _Ancestry(Struct):
    """The order of the commits, kept in the index while `question` stays the same."""

    question: list[str]
    commits: list[str]


class _Answering(Struct):
    """The run that gives a job's result, kept in the index while `question` stays the same."""

    question: list[str]
    run: str


def like_the_last_run(context: Context) -> Context:
    """Take the platform, upstream and registry that the options leave open from this host's last full run."""
    store, options = RunStore(context), context.options
    query = Query(platform=options.platform, suite_key=key_of(context.config.other_suite) if options.suite else "")
    runs = [run for run in store.on_this_host(query) if run.rank != Rank.PARTIAL]
    for run in sorted(runs, key=lambda run: (run.rank != Rank.SCHEDULED, run.category == BUILD)):
        try:
            opened = store.open(run)
        except TorchreproError:
            continue
        if not opened.provenance.why_partial(PartialReason.UNVERIFIED):
            return context.for_run(opened)
    return context


def read_nights(context: Context, index: HistoryIndex, count: int, notes: list[str]) -> list[TestedNight]:
    """Read the latest `count` nights, oldest first, and open no others. What is left out goes into `notes`."""
    store = RunStore(context)
    query = Query(platform=context.config.name, suite_key=key_of(context.config.other_suite))
    try:
        if context.registry:  # Its index of tags may have missed a night, or an answer.
            context.registry.list_all()
        runs, plans = store.find(query), store.find(replace(query, purpose="plan"))
    except InfraError as error:
        raise InfraError(error.cause, f"{error.fix} --registry none reads only this host's runs.".strip()) from None
    if (context.config.other_suite or "").startswith(PROJECT_SUITE):
        runs = _of_one_project(store, runs)
    if unreadable := store.unreadable:
        notes.append(f"Left out {plural(len(unreadable), 'run')} whose record cannot be read, such as {unreadable[0]}.")

    def latest(listed: list[_ListedNight]) -> list[TestedNight]:
        opened = (_opened(store, index, night, plans) for night in reversed(listed))
        return list(islice(filter(None, opened), count))[::-1]

    placed, aside = _in_order(context, index, list(_listed(runs)), notes)
    nights = latest(placed)
    # Packaged releases are each on a branch of their own. They make a history, but do not belong in one of main.
    if aside and all(night.is_unverified for night in nights):
        releases = [night for night in latest(aside) if night.is_unverified]
        aside = [night for night in aside if night.sha not in {release.sha for release in releases}]
        nights = sorted([*nights, *releases], key=lambda night: night.id)[-count:] if releases else nights
    if aside:
        notes.append(f"Left out {plural(len(aside), 'commit')} of another branch, such as {aside[-1].sha[:12]}.")
    unverified = sum(night.is_unverified for night in nights)
    if unverified:
        notes.append(f"Unverified: {plural(unverified, 'night')} ran an image that does not prove its commit.")
    if not nights:
        notes += _why_none(store, runs)
    notes += _red_filtered_runs(store, runs, nights)
    lost = [job for night in nights for job in night.jobs if job.record is None]
    if lost:
        notes.append(f"The results of {plural(len(lost), 'job')} cannot be read. {lost[-1].reason}")
    return nights


def _of_one_project(store: RunStore, runs: list[Listing]) -> list[Listing]:
    """Leave out this host's runs of projects that only share the name of --project, or of the last run's."""
    opened = {}
    for listing in runs:
        if listing.folder and listing.category != BUILD:
            with suppress(TorchreproError):
                opened[listing.id] = store.open(listing)
    last = next(filter(commit_in, opened.values()), None)
    others = {name for name, run in opened.items() if last and not is_of_same_project(store.context, run, last)}
    return [listing for listing in runs if listing.id not in others]


def _red_filtered_runs(store: RunStore, runs: list[Listing], nights: list[TestedNight]) -> Iterator[str]:
    """Yield a note if a filtered run failed where a night's job is green, as `report` may call that commit red.

    Only this host's runs are looked at, since each of the registry's would cost a pull.
    """
    green = {
        (night.sha, category)
        for night in nights
        for category, conclusion in night.conclusions.items()
        if conclusion == Conclusion.SUCCESS
    }
    for listing in runs:
        if listing.folder and listing.rank == Rank.PARTIAL and (listing.sha, listing.category) in green:
            with suppress(TorchreproError):
                run = store.open(listing)
                if run.record.is_red and is_of_plain_commit(run):
                    yield (
                        f"The filtered run {listing.id} failed at {listing.sha[:12]}, where the {listing.category} "
                        "job is green. Only full runs are shown here; give that id to `torchrepro report` to see it."
                    )
                    return


def _why_none(store: RunStore, runs: list[Listing]) -> Iterator[str]:
    """Yield a note that says why the last run makes no night."""
    for listing in [run for run in runs if run.category != BUILD][:1]:
        with suppress(TorchreproError):
            reasons: list[str] = [*store.open(listing).provenance.why_partial(PartialReason.UNVERIFIED)]
            if listing.sha == UNKNOWN_COMMIT:
                reasons.append("is of an unknown commit, which --sha names")
            if reasons:
                yield f"The last run, {listing.id}, is left out, as it {' and '.join(reasons)}."


def _listed(runs: list[Listing]) -> Iterator[_ListedNight]:
    """Group runs into nights. Runs by hand join the last scheduled night of their commit, or else make one."""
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
    """Whether it is a build by hand with no tests planned. One with no image may be a night that did not compile."""
    return run.category == BUILD and run.rank == Rank.MANUAL and not run.planned_jobs


def _opened(store: RunStore, index: HistoryIndex, night: _ListedNight, plans: list[Listing]) -> TestedNight | None:
    """Index a night's jobs and add the missing ones. None if it has only builds by hand, or no full run."""
    jobs = []
    for group in night.groups:
        for category in sorted({run.category for run in group}):
            job = indexed_job(store, index, [run for run in group if run.category == category])
            if job:
                jobs.append(job)
    if any(job.category != BUILD and job.record and not job.is_unverified for job in jobs):
        jobs = [job for job in jobs if not job.is_unverified]
    if not any(
        job.category != BUILD or not job.record or job.record.scheduled or job.record.planned_jobs for job in jobs
    ):
        return None
    missing = list(_missing(store, jobs, plans))
    answering = {}
    for category in dict.fromkeys(job.category for job in (*jobs, *missing)):
        of_category = [job for job in (*jobs, *missing) if job.category == category]
        answering[category] = _answering(store, index, night, of_category)
    lost = [job for job in missing if job is answering[job.category]]
    return TestedNight(night.first_run, night.sha, [*jobs, *lost], answering)


def _answering(store: RunStore, index: HistoryIndex, night: _ListedNight, jobs: list[IndexedJob]) -> IndexedJob:
    """Choose the job that counts for one category. That needs their whole records, so the index keeps the choice."""
    unreadable = [job for job in jobs if job.record is None]
    if unreadable or len(jobs) == 1:
        return (unreadable or jobs)[0]
    home = store.context.home
    by_run = {job.run: job for job in jobs}
    key = f"{night.first_run} {jobs[0].category}"
    question = [f"{job.run} {job.stamp}" for job in jobs]
    known = index.get("answering", key, _Answering)
    if known and known.question == question:
        return by_run[known.run]

    def whole(job: IndexedJob) -> Run:
        assert job.record
        place = (key_of(job.record.group), job.category)
        runs = [run for group in night.groups for run in group if (run.group_key, run.category) == place]
        with suppress(TorchreproError):
            run = open_job(store, runs)
            if run and run.record.id == job.run:
                return run
        return Run(home.runs / job.run, job.record, Origin.OWN, is_missing=True)  # Judged by its tier alone.

    answer = deciding_run(oldest_first(home, map(whole, jobs))).record.id
    index.put("answering", key, _Answering(question, answer))
    index.commit()
    return by_run[answer]


def _missing(store: RunStore, jobs: list[IndexedJob], plans: list[Listing]) -> Iterator[IndexedJob]:
    """Yield the jobs that were planned, and of which their group has no run."""
    groups = defaultdict(list)
    for record in (job.record for job in jobs if job.record):
        groups[record.group].append(Run(store.context.home.runs / record.id, record, Origin.OWN))
    unreadable = {job.category for job in jobs if not job.record}
    for group, runs in groups.items():
        seen = {run.record.category for run in runs} | unreadable
        like, key, unrun = runs[0].record, key_of(group), []
        for plan in plans if is_workflow_group(group) else ():  # A workflow runs every plan that it makes.
            if (plan.group_key, plan.sha) == (key, like.sha) and plan.category not in seen:
                with suppress(TorchreproError):
                    unrun.append(store.open(plan))
        builds = [run.record.conclusion for run in runs if run.record.is_build]
        # With a category, those that a failed build kept from running are listed too.
        for record in (run.record for run in with_missing(runs, unrun, like.category) if run.is_missing):
            if record.platform == like.platform and record.category not in seen:
                seen.add(record.category)
                if builds in ([Conclusion.FAILURE], [Conclusion.ERROR]):
                    record.conclusion = Conclusion.SKIPPED
                    record.reason = f"It never ran: the build ended in {builds[0]}."
                record.steps = []
                yield IndexedJob(
                    "", record.id, record.category, record.conclusion, record.reason, record, is_missing=True
                )


def _in_order(
    context: Context, index: HistoryIndex, nights: list[_ListedNight], notes: list[str]
) -> tuple[list[_ListedNight], list[_ListedNight]]:
    """Sort the nights oldest first, and set aside those of other branches.

    Their dates cannot decide, as an old commit or a branch can be tested by hand on any day.
    """
    nights = sorted(nights, key=lambda night: night.first_run)
    if len(nights) < 2 or all(night.is_scheduled for night in nights):
        return nights, []
    try:
        places = {sha: place for place, sha in enumerate(_line_of_commits(context, index, nights))}
    except TorchreproError as error:
        notes.append(f"The nights are in the order in which they ran, as git cannot tell. {first_line(error.cause)}")
        return nights, []
    kept = [night for night in nights if night.is_scheduled or night.sha in places]
    aside = [night for night in nights if not night.is_scheduled and night.sha not in places]
    # A scheduled night that git does not place stays right after the one that ran before it.
    place = -1
    for night in (night for night in kept if night.is_scheduled):
        place = places.setdefault(night.sha, place)
    return sorted(kept, key=lambda night: places[night.sha]), aside


def _line_of_commits(context: Context, index: HistoryIndex, nights: list[_ListedNight]) -> list[str]:
    """List the tested commits on main, oldest first. If the nights are of another branch, use that branch."""
    question = [str(context.upstream), *(f"{night.sha} {night.is_scheduled}" for night in nights)]
    known = index.get("ancestry", "", _Ancestry)
    if known and known.question == question:
        return known.commits
    tested = [night.sha for night in nights]
    scheduled = [night.sha for night in nights if night.is_scheduled]
    line = context.mirror.ancestors("main")
    if set(line).isdisjoint(scheduled[-1:] or tested):
        line = context.mirror.ancestors((scheduled or tested)[-1])
    commits = list(filter(set(tested).__contains__, reversed(line)))
    index.put("ancestry", "", _Ancestry(question, commits))
    index.commit()
    return commits

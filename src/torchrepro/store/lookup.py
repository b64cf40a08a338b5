"""Find the runs that a RUN argument names: an id, `last`, a folder or zip, an Actions run's URL, or a commit.

A name that means a group also gives its planned jobs that left no record, so that a night is never green for lack of
one. The registry's index of tags can miss a push. So its slow list of all tags is asked for when a run or a shard is
not found, and before a commit is called green.
"""

import hashlib
import re
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from torchrepro.model import bundle
from torchrepro.model.coverage import Scope, covers, deciding_run, is_of_plain_commit
from torchrepro.model.listing import Listing, Rank, key_of
from torchrepro.model.order import oldest_first, places
from torchrepro.model.record import BUILD, GROUP_PATTERN, UNKNOWN_COMMIT
from torchrepro.model.run import Run
from torchrepro.options.revision import is_revision, parse_revision
from torchrepro.options.testing import PlanOptions, RunOptions
from torchrepro.options.workspace import WorkspaceOptions
from torchrepro.store.groups import Groups
from torchrepro.store.local import open_local
from torchrepro.store.merge import as_jobs
from torchrepro.store.pending import could_not_write, pending_calls
from torchrepro.store.planned import with_missing
from torchrepro.store.runs import Query, RunStore, by_preference
from torchrepro.store.search import NotListed, search
from torchrepro.store.unfinished import refuse_unfinished
from torchrepro.upstream.mirror import PREFIX, ambiguous
from torchrepro.util.cache import ensure_folder
from torchrepro.util.errors import Conclusion, InfraError, UsageError, suggest
from torchrepro.util.paths import user_path
from torchrepro.util.state import Home
from torchrepro.util.web import is_url
from torchrepro.workspace.actions import is_workflow_group
from torchrepro.workspace.commit import resolve
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import line_of, reproduce_line
from torchrepro.workspace.run_config import with_settings_of

_GREEN = (Conclusion.SUCCESS, Conclusion.SKIPPED)
_FORMS = (
    "RUN is a run id, last, a run's folder or zip, an Actions run's URL, or a commit. `torchrepro runs` lists runs."
)


class NoRun(NotListed):
    """The name means no run. The message lists the forms that a name can have."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, _FORMS)


class NeverStarted(NoRun):
    """The last attempt made no run. That is not the fault of whoever asks for `last`, so it is an error."""

    exit_code = InfraError.exit_code

    def __init__(self, cause: str) -> None:
        NotListed.__init__(self, cause, "Run it again, or name an earlier run: `torchrepro runs` lists them.")


def find_runs(context: Context, name: str | None, category: str | None = None, to_resume: bool = False) -> list[Run]:
    """Find one run for each job that ran or was planned, with its shards added up. A build comes first."""
    name = name or "last"
    jobs = search(context.workspace, lambda: _Lookup(Groups(context, category, to_resume)).of_the_job(name))
    cells = sorted(job.record.platform for job in jobs if job.record.category == category)
    if len(cells) > 1:
        raise UsageError(f"{name} has {category} runs of {', '.join(cells)}.", "Choose one with --platform.")
    for job in jobs:
        if job.record.merged_from or job.is_missing or not job.is_own:
            job.record.reproduce = _command_for(with_settings_of(job, context.options, context.workspace), job, name)
    return jobs


def _command_for(options: WorkspaceOptions, job: Run, name: str) -> str:
    """Build a job's reproduce line from checked fields. People paste it, and an untrusted record's may be anything."""
    record = job.record
    sha = None if record.sha == UNKNOWN_COMMIT else record.sha
    where = WorkspaceOptions(
        platform=record.platform, sha=sha, registry=options.registry, config_dir=options.config_dir
    )
    where = replace(
        where, on=options.on or (job.sent_with.on if job.sent_with else None), send_secret=options.send_secret
    )
    if record.is_build:
        return line_of("build", *where.words())
    where = replace(where, suite=record.suite)
    if any(step.started for step in record.steps):
        # A path or URL is repeated. A version is not, as it can come to mean another run.
        is_elsewhere = ("/" in name or name.endswith(".zip")) and not parse_revision(name)
        return reproduce_line(record.category, where, RunOptions(replay=name if is_elsewhere else record.id))
    if not job.is_own:
        return reproduce_line(record.category, replace(where, fresh=True))
    where = replace(where, fresh=True, upstream=record.upstream, engine=record.host.engine or None)
    return reproduce_line(record.category, where, PlanOptions(tier=record.tier or None))


def _answers(home: Home, groups: list[list[Run]]) -> list[Run]:
    """Choose the run that counts for each job of one commit's groups. The first group is preferred."""
    best, *others = groups

    def adds_something(run: Run) -> bool:
        is_whole = not run.record.filtered and run.record.conclusion != Conclusion.SKIPPED
        return not run.record.is_build and is_of_plain_commit(run) and (is_whole or run.record.is_red)

    runs = {run.record.id: run for run in (*filter(adds_something, chain(*others)), *best)}
    jobs: dict[tuple[str, str], list[Run]] = {(run.record.platform, run.record.category): [] for run in best}
    for run in oldest_first(home, runs.values()):
        jobs.setdefault((run.record.platform, run.record.category), []).append(run)
    answers = [deciding_run(job) for job in jobs.values()]
    for answer, job in zip(answers, jobs.values(), strict=True):
        answer.record.notes += _other_failures(answer, job)
    return answers


def _other_failures(answer: Run, runs: list[Run]) -> list[str]:
    """Make a note for each other red run of the job that the answer does not cover, and no later run replaced."""
    found = []
    for at, run in enumerate(runs):
        if run.record.is_red and is_of_plain_commit(run) and not covers(answer, Scope.of(run)):
            covering = [later for later in runs[at + 1 :] if covers(later, Scope.of(run))]
            if deciding_run([run, *covering]) is run:
                found.append(
                    f"Run {run.record.id} of this commit ran other tests, and failed too. Name it to see them."
                )
    return found


@dataclass(frozen=True)
class _Lookup:
    """One attempt at resolving a name, with a method for each form."""

    groups: Groups

    @property
    def context(self) -> Context:
        return self.groups.context

    def of_the_job(self, name: str) -> list[Run]:
        """Resolve the name, and keep only the platform and category that are asked for."""
        jobs, category = self._named(name), self.groups.category
        # The cells of a matrix run together.
        jobs = [job for job in jobs if job.record.platform == self.context.options.platform] or jobs
        categories = {job.record.category for job in jobs}
        if category and category not in categories:
            raise NotListed(f"{name} has no {category} run.", suggest(category, categories))
        return [job for job in jobs if category in (None, job.record.category)]

    def _named(self, name: str) -> list[Run]:
        if is_url(name):
            return self._by_commit(name) if is_revision(name) else self._from_actions(name)
        if name == "last":
            return self._last()
        if re.fullmatch(GROUP_PATTERN, name):
            return self._by_id(name)
        path = user_path(self.context.workspace.cwd, name[:4000])
        if path.exists() and not (name.endswith(".whl") and is_revision(name)):
            return self._from_path(path)
        if name.endswith((".zip", ".json")) or not is_revision(name):
            raise NoRun(f"{path} does not exist.")
        return self._by_commit(name)

    def _last(self) -> list[Run]:
        store, place = self.groups.store, places(self.context.home)
        newest = next(filter(self.groups.is_about_the_job, store.on_this_host(self.groups.query)), None)
        unrecorded = self._unrecorded_attempt(newest)
        if unrecorded:
            return with_missing([unrecorded], (), self.groups.category)
        jobs = self.groups.group_of(store, newest) if newest else []
        for folder in store.unreadable[:1]:
            if newest is None or place(folder) > place(newest.id):
                self._refuse_to_pass_over(folder, jobs)
        if not jobs:
            raise self._none_here()
        if not self.groups.to_resume:
            refuse_unfinished(self.context.home, jobs, newest=store.on_this_host(Query())[0])
        return self.groups.unless_damaged(jobs)

    def _none_here(self) -> NotListed:
        local, options, category = self.groups.store.on_this_host(Query()), self.context.options, self.groups.category
        asked = " ".join(filter(None, (options.platform, options.suite, category)))
        if not (local and asked):
            return NoRun("There is no build or test run on this host yet.")
        cause = f"There is no {asked} run on this host."
        categories = {run.category for run in local}
        if category and category not in categories:
            return NotListed(cause, suggest(category, categories))
        return NoRun(cause)

    def _unrecorded_attempt(self, newest: Listing | None) -> Run | None:
        """Find the stand-in for an attempt that came after `newest` and made no run."""
        home = self.context.home
        if could_not_write(home):
            raise NeverStarted(f"The last attempt could write nothing in {home.state}. Is its disk full?")
        local, place = self.groups.store.on_this_host(Query()), places(home)
        calls = {self.context.workspace.id, *(listing.call for listing in local)}
        for pending in pending_calls(home):
            record = pending.run.record
            if record.call in calls or (newest and place(record.id) < place(newest.id)):
                continue
            listing = Listing.of(record)
            is_about_the_job = self.groups.query.select([listing]) and self.groups.is_about_the_job(listing)
            if pending.is_refused and (is_about_the_job or not local or place(record.id) > place(local[0].id)):
                raise NeverStarted(f"The last attempt, at {record.started:%F %R} UTC, did not start. {record.reason}")
            if is_about_the_job:
                return pending.run
        return None

    def _refuse_to_pass_over(self, folder: str, older: list[Run]) -> None:
        """Raise if the last run cannot be read, as an older one must not be taken for it."""
        try:
            Run.open(self.context.home.runs / folder)
        except UsageError as error:
            if not any(job.is_missing for job in older):
                raise UsageError(
                    error.cause, "It is the last run. Name another: `torchrepro runs` lists them."
                ) from None
            self.context.progress.warn(error.cause)

    def _by_id(self, name: str) -> list[Run]:
        home = self.context.home
        if (home.runs / name).exists():
            return self._whole_job(open_local(home, home.runs / name))
        group = replace(self.groups.query, group_key=key_of(name))
        local = self.groups.store.on_this_host(group)
        # The jobs of a workflow run, and shards, may have run on other hosts too.
        if local and not is_workflow_group(name) and not any(self.groups.store.open(run).record.shard for run in local):
            return self.groups.open_group(self.groups.store, local)
        store = self.groups.store_of(local[0]) if local else self.groups.store
        store.look_for_jobs(name, self.groups.category)
        named = store.in_registry(replace(self.groups.query, id=name))
        if named:
            return self._whole_job(store.open(named[0]))
        runs = store.find(group)
        # A workflow runs every plan that it makes. Elsewhere, a plan counts only when its job is asked about.
        do_plans_count = self.groups.category or is_workflow_group(name)
        plans = self.groups.plans(store, group) if do_plans_count else []
        if not (runs or plans):
            raise NoRun(f"There is no run {name}, on this host or in the registry.")
        return self.groups.unless_damaged(self.groups.open_group(store, runs, plans))

    def _whole_job(self, run: Run) -> list[Run]:
        """Add the other shards to a shard, since its id names its whole job."""
        record = run.record
        if record.shard in (None, (1, 1)):
            return [run]
        store = RunStore(self.context.for_run(run))
        job = Query(
            platform=record.platform,
            suite_key=key_of(record.suite),
            category=record.category,
            group_key=key_of(record.group),
        )
        store.look_for_jobs(record.group, record.category)
        others = (store.open(listing) for listing in store.find(job) if listing.id != record.id)
        return as_jobs(self.context.home, [run, *(other for other in others if other.record.shard != record.shard)])

    def _by_commit(self, name: str) -> list[Run]:
        """Find for each job the run that gives the commit's result, in whichever group it is."""
        query = replace(self.groups.query, suite_key=self.groups.query.suite_key or "")

        def with_tests(listings: list[Listing]) -> list[Listing]:
            about = filter(self.groups.is_about_the_job, listings)
            return [
                listing
                for listing in about
                if self.groups.category or listing.planned_jobs or listing.category != BUILD
            ]

        on_this_host = self.groups.store.on_this_host(self.groups.query)
        local = with_tests(on_this_host)
        local += [run for run in on_this_host if run.category == BUILD and run.rank == Rank.NO_IMAGE]
        sha = self._commit(name, {listing.sha for listing in local})
        own = replace(query, sha=sha).select(local)[:1]
        store = self.groups.store_of(own[0]) if own else self.groups.store
        platform = self.context.options.platform or store.context.config.name
        found = store.find(replace(query, sha=sha))
        # A build by itself is no result, unless it failed and so left nothing to test.
        builds = [run for run in found if run.category == BUILD and self.groups.is_about_the_job(run)]
        found = with_tests(found) or [run for run in builds[:1] if run.rank == Rank.NO_IMAGE]
        groups = by_preference(run for run in found if self.context.options.platform or run.platform == platform)
        if not groups:
            raise NoRun(f"There is no {platform} run of commit {sha[:12]}.")
        opened = [self.groups.group_of(store, group[0], sha) for group in groups]
        jobs, registry = _answers(self.context.home, opened), store.context.registry
        # A commit is not called green while a later run of it may be missing from the registry's index.
        if all(job.record.conclusion in _GREEN for job in jobs) and registry and registry.list_all():
            return self._by_commit(name)
        return self.groups.unless_damaged(jobs)

    def _commit(self, name: str, tested: set[str]) -> str:
        """Resolve a name to a commit. A prefix of one that this host has tested needs no git."""
        matches = [sha for sha in tested if PREFIX.fullmatch(name.lower()) and sha.startswith(name.lower())]
        if len(matches) > 1:
            raise ambiguous(name, matches)
        return matches[0] if matches else resolve(self.context, name)

    def _from_actions(self, url: str) -> list[Run]:
        from torchrepro.github.artifacts import download

        otherwise = "Name the run by its commit instead, which needs only the registry."
        folders = download(self.context, url, "torchrepro*", otherwise)
        runs = [run for folder, shown_as in folders for run in bundle.runs_in(folder, shown_as)]
        return with_missing(as_jobs(self.context.home, runs), (), self.groups.category)

    def _from_path(self, path: Path) -> list[Run]:
        home = self.context.home
        folder = self._folder_of(path)
        runs = [
            open_local(home, run.path) if run.path.resolve().parent == home.runs.resolve() else run
            for run in bundle.runs_in(folder, str(path))
        ]
        jobs = as_jobs(home, runs)
        is_one_run = runs[0].path == folder  # Like a run's id, its own folder asks about it alone.
        return jobs if is_one_run else with_missing(jobs, (), self.groups.category)

    def _folder_of(self, path: Path) -> Path:
        """The folder that a path means. A zip is unpacked into the cache."""
        if path.is_dir() or path.name == "run.json":
            return path if path.is_dir() else path.parent
        if not path.is_file():
            raise NoRun(f"{path} is neither a folder nor a file.")
        status = path.stat()
        key = hashlib.sha256(f"{path} {status.st_size} {status.st_mtime_ns}".encode(errors="replace")).hexdigest()[:24]
        folder = self.context.home.cache / "fetched" / f"zip-{key}"
        ensure_folder(folder, lambda draft: bundle.unpack(path, draft, str(path)))
        return folder

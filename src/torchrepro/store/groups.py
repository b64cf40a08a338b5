"""Open a group of runs, such as one nightly, as its jobs. Planned jobs that left no record are added."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torchrepro.model.listing import Listing, key_of
from torchrepro.model.run import Run
from torchrepro.store.local import may_belong_with
from torchrepro.store.planned import with_missing
from torchrepro.store.runs import Query, RunStore
from torchrepro.store.unfinished import refuse_unfinished
from torchrepro.util.errors import Conclusion, UsageError
from torchrepro.workspace.actions import is_workflow_group
from torchrepro.workspace.context import Context


@dataclass(frozen=True)
class Groups:
    """Opens groups, for the job that `category` and the context's platform name, or else for all jobs."""

    context: Context
    category: str | None
    to_resume: bool = False  # A call that has not reached its end is then no error.

    @cached_property
    def store(self) -> RunStore:
        return RunStore(self.context)

    @cached_property
    def query(self) -> Query:
        """The query for all of a group. It names no job, as only the others know of one that never ran."""
        return Query(suite_key=key_of(self.context.config.other_suite) if self.context.options.suite else None)

    def _is_asked_for(self, platform: str, category: str) -> bool:
        return self.context.options.platform in (None, platform) and self.category in (None, category)

    def is_about_the_job(self, listing: Listing) -> bool:
        """Whether it is a run of the job that is asked for, or says that the job was planned."""
        jobs = [(listing.platform, listing.category)]
        if listing.call != self.context.call:  # What this very call has yet to do does not count.
            jobs += [(job.platform or listing.platform, job.category) for job in listing.planned_jobs]
        return any(self._is_asked_for(*job) for job in jobs)

    def store_of(self, listing: Listing) -> RunStore:
        """The store that has the rest of this run's group. A run of this host names its own registry."""
        if not listing.folder:
            return self.store
        return RunStore(self.context.on_platform(listing.platform).for_run(self.store.open(listing)))

    def _with_its_calls(self, group: list[Listing]) -> list[Listing]:
        """Add the other runs of the group's calls. A call is one result, though its shards may join several groups."""
        local = self.store.on_this_host(self.query)
        calls = {listing.call for listing in group} - {None}
        keys = {listing.group_key for listing in local if listing.call in calls} | {group[0].group_key}
        commits = {listing.sha for listing in group}
        linked = [run for run in local if run.call in calls or (run.group_key in keys and run.sha in commits)]
        return list({listing.id: listing for listing in (*group, *linked)}.values())

    def open_group(
        self, store: RunStore, group: list[Listing], plans: Sequence[Listing] = (), sha: str | None = None
    ) -> list[Run]:
        """Open a group's runs as jobs, with an error for each of `plans` that no run followed."""
        group = Query(sha=sha).select(self._with_its_calls(group)) if group else []
        asked = [listing for listing in group if self._is_asked_for(listing.platform, listing.category)]
        newest_plans = {(plan.platform, plan.category): plan for plan in reversed(plans)}.values()
        ran = {(listing.platform, listing.category, listing.sha) for listing in group}
        unrun = [store.open(plan) for plan in newest_plans if (plan.platform, plan.category, plan.sha) not in ran]
        return with_missing(store.open_jobs(asked or group), unrun, self.category)

    def group_of(self, store: RunStore, listing: Listing, sha: str | None = None) -> list[Run]:
        """Open the group that this run is in. The registry is asked for a workflow's group, or when `sha` is given."""
        query = replace(self.query, group_key=listing.group_key, sha=sha)
        group = store.open(listing).record.group
        if is_workflow_group(group):
            store = self.store_of(listing) if listing.folder else store
            store.look_for_jobs(group, self.category)
            return self.open_group(store, store.find(query), self.plans(store, query), sha)
        return self.open_group(store, store.find(query) if sha else store.on_this_host(query), sha=sha)

    def plans(self, store: RunStore, group: Query) -> list[Listing]:
        """List the group's stored plans for the jobs that are asked for."""
        plans = store.find(replace(group, purpose="plan"))
        return [plan for plan in plans if self._is_asked_for(plan.platform, plan.category)]

    def unless_damaged(self, jobs: list[Run]) -> list[Run]:
        """Return the jobs, or raise if all are green while one of their records may be unreadable or yet to come."""
        if not self.to_resume:
            refuse_unfinished(self.context.home, jobs)
        records = [job.record for job in jobs]
        if all(record.conclusion == Conclusion.SUCCESS for record in records):
            ids = {run_id for record in records for run_id in (record.id, *record.merged_from)}
            for folder in (self.context.home.runs / name for name in self.store.unreadable if name not in ids):
                if may_belong_with(folder, records):
                    fix = "Delete that folder, or name one run by its id."
                    raise UsageError(f"{folder} cannot be read, and may be one of these runs.", fix)
        return jobs

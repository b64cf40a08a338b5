"""Find, open and publish runs, whether they are on this host or in the registry."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from torchrepro.config.loader import Config
from torchrepro.model.listing import Listing, Rank, key_of, read_index
from torchrepro.model.order import places
from torchrepro.model.record import BUILD, Purpose
from torchrepro.model.run import Run
from torchrepro.store.local import open_local
from torchrepro.store.merge import as_jobs
from torchrepro.store.registry import fetch_record, push_record, read_job_lists, registry_listings
from torchrepro.workspace.actions import is_workflow_group
from torchrepro.workspace.context import Context


@dataclass(frozen=True, kw_only=True)
class Query:
    """A filter for listings. A field that is None matches anything."""

    purpose: Purpose = "ci"
    platform: str | None = None
    suite_key: str | None = None
    category: str | None = None
    sha: str | None = None
    id: str | None = None
    group_key: str | None = None

    @classmethod
    def of_job(cls, config: Config, category: str) -> "Query":
        return cls(platform=config.name, suite_key=key_of(config.other_suite), category=category)

    def select(self, listings: Iterable[Listing]) -> list[Listing]:
        wanted = [(name, value) for name, value in vars(self).items() if value is not None]
        return [listing for listing in listings if all(getattr(listing, name) == value for name, value in wanted)]


@dataclass(frozen=True)
class RunStore:
    """The runs of this host, as they were when first asked for, and those in the context's registry."""

    context: Context

    @cached_property
    def _index(self) -> dict[str, Listing | None]:
        return read_index(self.context.home)

    @property
    def unreadable(self) -> list[str]:
        """The folders of this host whose record is damaged or too new, newest first."""
        return [folder for folder, listing in self._index.items() if listing is None]

    def on_this_host(self, query: Query) -> list[Listing]:
        return query.select(filter(None, self._index.values()))

    def in_registry(self, query: Query) -> list[Listing]:
        registry = self.context.registry
        return self._newest_first(query.select(registry_listings(registry) if registry else ()))

    def look_for_jobs(self, group: str, category: str | None = None) -> None:
        """Ask the registry by name for a workflow run's jobs, or for one, so that `find` has their newest attempts."""
        context, registry = self.context, self.context.registry
        if registry is None or not is_workflow_group(group):
            return
        config = context.config
        own = (BUILD, *(config.platform.default_categories or config.suite.categories))
        jobs = {(config.name, key_of(config.other_suite), name) for name in ([category] if category else own)}
        asked = Query(group_key=key_of(group), platform=context.options.platform, category=category)
        known = (*self.in_registry(asked), *self.in_registry(replace(asked, purpose="plan")))
        jobs |= {(listing.platform, listing.suite_key, listing.category) for listing in known}
        for job in sorted(jobs):
            read_job_lists(registry, key_of(group), *job)

    def find(self, query: Query) -> list[Listing]:
        """List the matching runs, newest first, and open none. This host's copy of a run wins over the registry's."""
        both = (*self.in_registry(query), *self.on_this_host(query))
        return self._newest_first({listing.id: listing for listing in both}.values())

    def _newest_first(self, listings: Iterable[Listing]) -> list[Listing]:
        place = places(self.context.home)
        return sorted(listings, key=lambda listing: place(listing.id), reverse=True)

    def open(self, listing: Listing) -> Run:
        home = self.context.home
        return open_local(home, home.runs / listing.folder) if listing.folder else fetch_record(self.context, listing)

    def open_jobs(self, listings: Iterable[Listing]) -> list[Run]:
        """Open these runs, and reduce them to one for each job."""
        return as_jobs(self.context.home, map(self.open, listings))

    def publish(self, run: Run) -> None:
        push_record(self.context, run)

    def index_jobs(self, group: str) -> None:
        """Repair the registry's index of tags, in which jobs that ended at the same moment overwrite each other."""
        self.look_for_jobs(group)
        self.context.registry_to_push_to().save_index()


def in_groups(listings: Iterable[Listing]) -> list[list[Listing]]:
    """Split listings into the groups that ran together, in the order of each group's first."""
    groups = defaultdict(list)
    for listing in listings:
        groups[listing.group_key].append(listing)
    return list(groups.values())


def by_preference(listings: Iterable[Listing]) -> list[list[Listing]]:
    """Sort into groups: the scheduled ones, then other full ones, then the rest. Equals keep their order."""

    def rank(group: list[Listing]) -> int:
        tests = [listing for listing in group if listing.category != BUILD]
        return min(list(Rank).index(listing.rank) for listing in tests or group)

    return sorted(in_groups(listings), key=rank)

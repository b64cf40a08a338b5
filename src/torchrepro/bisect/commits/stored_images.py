"""Find the images of whole commits that a bisection starts from, and keep `gc` from removing them while it lasts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torchrepro.bisect.commits.commit_range import MAX_COMMITS, Sources
from torchrepro.bisect.commits.places import End
from torchrepro.bisect.commits.supply import Supply, supply_of
from torchrepro.engine.base import Image
from torchrepro.images.labels import moving_tags
from torchrepro.images.source import BuildFailed, ImageSource, first_image
from torchrepro.images.stored import NamedImage, RecordedImage, StoredCommitImage
from torchrepro.images.under_test import check_supplied
from torchrepro.model.listing import Rank, local_listings
from torchrepro.probe.journal import E, Journal
from torchrepro.runner.recorder import changed_words
from torchrepro.upkeep.holds import hold, holds
from torchrepro.util.errors import UsageError
from torchrepro.workspace.context import Context

_NIGHTS_BACK = 64
_COMMITS_BACK = 16


@dataclass
class StoredImages:
    """The images and journals of one command, each looked up once."""

    context: Context
    name: str  # Of the hold that keeps `gc` away.
    lists_tags: bool = True  # Listing the registry finds images that others pushed, but takes longer with every year.
    seen: dict[str, Image] = field(default_factory=dict)  # By id. They are all on this host.
    _local: dict[str, Image | None] = field(default_factory=dict)  # By commit.
    _ends: dict[tuple[str, ...], Image | None] = field(default_factory=dict)
    _journals: dict[str, Journal[Any]] = field(default_factory=dict)

    @cached_property
    def supply(self) -> Supply:
        return supply_of(self.context)

    def journal(self, name: str, kind: type[E]) -> Journal[E]:
        """Open a journal once, so that all searches see each other's entries and --fresh forgets only older ones."""
        if name not in self._journals:
            self._journals[name] = Journal(self.context.home, name, kind, self.context.options.fresh)
        return self._journals[name]

    @cached_property
    def _held(self) -> set[str]:
        """The ids in the hold, with those of earlier commands. A resume may be cut off before it gets back to those."""
        return set(holds(self.context.home).get(self.name, ()))

    def keep(self, image: Image | None) -> Image | None:
        """Add an image to the hold, and return it."""
        if image is None:
            return None
        self.seen[image.id] = image
        if image.id not in self._held:
            self._held.add(image.id)
            hold(self.context.home, self.name, self._held)
        return image

    def on_this_host(self, sha: str) -> Image | None:
        if sha not in self._local:
            self._local[sha] = self.keep(StoredCommitImage(self.context, sha).on_this_host())
        return self._local[sha]

    def pull(self, sha: str) -> Image | None:
        """Get a commit's image with no compile: from this host, the registry, or a published wheel."""
        if self.on_this_host(sha) is None:
            self._local[sha] = self.keep(first_image(self.supply.fetchers(sha)))
        return self._local[sha]

    @cached_property
    def _ever_built(self) -> set[str]:
        built = {run.sha for run in local_listings(self.context.home) if run.rank != Rank.NO_IMAGE}
        return built | self.supply.nightly_sources

    def stored_among(self, commits: Iterable[str]) -> set[str]:
        """Pick the commits that have an image, or a wheel to make one of."""
        context = self.context
        if context.registry and self.lists_tags:
            context.registry.list_all()
        tags = context.registry.tags if context.registry else set()
        return {
            sha
            for sha in commits
            if tags.intersection(moving_tags(context.config, sha))
            or (sha in self._ever_built and self.on_this_host(sha))
            or self.supply.is_published(sha)
        }

    def earlier_commits(self, bad: str) -> Iterator[str]:
        """Yield commits to try as a good end, at doubling distances. Nightlies are preferred, as they have images."""
        mirror, supply = self.context.mirror, self.supply
        listed = mirror.git("rev-list", "--first-parent", f"--max-count={MAX_COMMITS}", mirror.resolve(bad))
        ancestors = listed.split()[1:]
        usable = supply.nightly_sources if supply.from_source else self.stored_among(supply.nightly_sources)
        candidates, distance = [sha for sha in ancestors if sha in usable][:_NIGHTS_BACK], 1
        if not candidates and supply.from_source:
            candidates, distance = ancestors, _COMMITS_BACK
        while distance < len(candidates):
            yield candidates[distance - 1]
            distance *= 2
        yield from candidates[-1:]

    def _sources(self, end: End) -> list[ImageSource]:
        """List the ways to get an end's image, in the order in which they are tried."""
        context = self.context
        if end.ref:
            return [NamedImage(context, end.ref)]
        recorded = [RecordedImage(context, end.run)] if end.run else []
        return [*recorded, StoredCommitImage(context, end.sha, night=end.night), self.supply.maker(end)]

    def _key(self, end: End) -> tuple[str, ...]:
        if end.history:
            return end.sha, end.history.key
        if end.image:
            return end.sha, end.image.id
        return end.sha, *(source.key for source in self._sources(end))

    def has_looked_for(self, end: End) -> bool:
        """Whether `image_of` has its answer already, and so will build nothing."""
        return self._key(end) in self._ends

    def image_of(self, end: End) -> Image | None:
        """Find, pull or build the image of an end. Returns None if it has none and does not build."""
        key = self._key(end)
        if key not in self._ends:
            self._ends[key] = self.keep(self._obtain(end))
            self._local.pop(end.sha, None)  # It may have been pulled or built just now.
        return self._ends[key]

    def _obtain(self, end: End) -> Image | None:
        if end.history:
            return end.history.build(Sources.of(end.sha), True)
        try:
            image = end.image or first_image(self._sources(end))
        except BuildFailed:
            return None
        # Laying another commit over an edited file would take the edit off, and so blame that file's last commit.
        if changed := self.context.engine.changed_files():
            cause = f"This container is no longer as its image has it, in {changed_words(changed)}."
            raise UsageError(cause, "Bisect in a new container of that image.")
        if end.ref and image and not end.image:
            check_supplied(self.context, image, end.ref, end.name or end.sha, end.sha)
        return image

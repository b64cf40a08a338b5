"""The images of whole commits that a bisection starts from: supplied, recorded, stored, published or built."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torchrepro.bisect.commits.wheels import PublishedImage, published_nights
from torchrepro.engine.base import Image
from torchrepro.images.build import NewlyBuiltImage
from torchrepro.images.labels import moving_tags
from torchrepro.images.source import BuildFailed, ImageSource, first_image
from torchrepro.images.stored import NamedImage, RecordedImage, StoredCommitImage
from torchrepro.images.under_test import check_supplied
from torchrepro.model.listing import Rank, local_listings
from torchrepro.model.run import Run
from torchrepro.probe.journal import E, Journal
from torchrepro.upkeep.gc_pins import hold, holds
from torchrepro.workspace.context import Context


@dataclass(frozen=True)
class End:
    sha: str
    ref: str | None = None  # An image that the user says is of this commit.
    run: Run | None = None
    night: str | None = None  # On a wheel platform, the date of its wheel. Two nights can share a commit.
    name: str = field(default="", compare=False)  # As the user gave it, if they did.

    def sources(self, context: Context) -> list[ImageSource]:
        """In the order in which they are tried."""
        if self.ref:
            return [NamedImage(context, self.ref)]
        recorded = [RecordedImage(context, self.run)] if self.run else []
        has_wheels = context.config.platform.wheel
        made = PublishedImage(context, self.sha, self.night) if has_wheels else NewlyBuiltImage(context, self.sha)
        return [*recorded, StoredCommitImage(context, self.sha, night=self.night), made]


@dataclass
class StoredImages:
    context: Context
    name: str  # Of the hold that keeps `gc` away.
    lists_tags: bool = True  # That finds images which others pushed too, but takes longer with every year.
    seen: dict[str, Image] = field(default_factory=dict)  # By id. They are all on this host.
    _local: dict[str, Image | None] = field(default_factory=dict)
    _ends: dict[tuple[str, ...], Image | None] = field(default_factory=dict)
    _journals: dict[str, Journal[Any]] = field(default_factory=dict)

    def journal(self, name: str, kind: type[E]) -> Journal[E]:
        """Opened once, so that all searches see each other's entries and --fresh forgets only older ones."""
        if name not in self._journals:
            self._journals[name] = Journal(self.context.home, name, kind, self.context.options.fresh)
        return self._journals[name]

    @cached_property
    def _held(self) -> set[str]:
        """A resume may be interrupted before it has come back to the builds that it made."""
        return set(holds(self.context.home).get(self.name, ()))

    def keep(self, image: Image | None) -> Image | None:
        self.seen |= {image.id: image} if image else {}
        if image and image.id not in self._held:
            self._held.add(image.id)
            hold(self.context.home, self.name, self._held)
        return image

    def on_this_host(self, sha: str) -> Image | None:
        if sha not in self._local:
            self._local[sha] = self.keep(StoredCommitImage(self.context, sha).on_this_host())
        return self._local[sha]

    def pull(self, sha: str) -> Image | None:
        """From the registry, or else from a published wheel. What a commit broke shows on its first night."""
        if self.on_this_host(sha) is None:
            published = PublishedImage(self.context, sha, prefers_oldest=True)
            sources = [StoredCommitImage(self.context, sha), *([published] if self._has_wheels else [])]
            self._local[sha] = self.keep(first_image(sources))
        return self._local[sha]

    @property
    def _has_wheels(self) -> bool:
        return self.context.config.platform.wheel is not None

    @cached_property
    def _nightly_sources(self) -> set[str]:
        return {nightly.source for nightly in self.context.mirror.nightlies()}

    def _is_published(self, sha: str) -> bool:
        if not (self._has_wheels and sha in self._nightly_sources):
            return False
        return any(night.source == sha for night in published_nights(self.context))

    @cached_property
    def _ever_built(self) -> set[str]:
        built = {run.sha for run in local_listings(self.context.home) if run.rank != Rank.NO_IMAGE}
        return built | self._nightly_sources

    def stored_among(self, commits: Iterable[str]) -> set[str]:
        """Those that have an image, or a wheel to make one of."""
        context = self.context
        if context.registry and self.lists_tags:
            context.registry.list_all()
        tags = context.registry.tags if context.registry else set()
        return {
            sha
            for sha in commits
            if tags.intersection(moving_tags(context.config, sha))
            or (sha in self._ever_built and self.on_this_host(sha))
            or self._is_published(sha)
        }

    def nights_to_try(self) -> set[str]:
        """The nights' commits. Where nothing is compiled, only those that have an image or a wheel."""
        return self.stored_among(self._nightly_sources) if self._has_wheels else self._nightly_sources

    def _key(self, end: End) -> tuple[str, ...]:
        return end.sha, *(source.key for source in end.sources(self.context))

    def has_looked_for(self, end: End) -> bool:
        return self._key(end) in self._ends

    def image_of(self, end: End) -> Image | None:
        """None if it has no image and does not build."""
        key = self._key(end)
        if key not in self._ends:
            self._ends[key] = self.keep(self._obtain(end))
            self._local.pop(end.sha, None)  # It may have been pulled or built just now.
        return self._ends[key]

    def _obtain(self, end: End) -> Image | None:
        try:
            image = first_image(end.sources(self.context))
        except BuildFailed:
            return None
        if end.ref and image:
            check_supplied(self.context, image, end.ref, end.name or end.sha, end.sha)
        return image

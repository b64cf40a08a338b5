"""The images of whole commits that a bisection starts from: supplied, recorded, stored, or else built."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torchrepro.bisect.journal import E, Journal
from torchrepro.engine.base import KIND_LABEL, Image
from torchrepro.images.build import build
from torchrepro.images.labels import COMMIT_LABEL, moving_tag
from torchrepro.images.source import find_commit_image, local_commit_image, obtain_named
from torchrepro.model.listing import Rank, local_listings
from torchrepro.model.run import Run
from torchrepro.options.testing import BuildOptions
from torchrepro.testing import replay
from torchrepro.upkeep.gc_pins import hold, holds
from torchrepro.util.errors import Conclusion, InfraError, UsageError
from torchrepro.util.signals import raise_if_cancelled
from torchrepro.workspace.context import Context


@dataclass(frozen=True)
class End:
    sha: str
    ref: str | None = None  # An image that the user says is of this commit.
    run: Run | None = None

    @property
    def key(self) -> tuple[str, str | None, str]:
        return self.sha, self.ref, self.run.record.id if self.run else ""


@dataclass
class StoredImages:
    context: Context
    name: str  # Of the hold that keeps `gc` away.
    seen: dict[str, Image] = field(default_factory=dict)  # By id. They are all on this host.
    _local: dict[str, Image | None] = field(default_factory=dict)
    _ends: dict[tuple[str, str | None, str], Image | None] = field(default_factory=dict)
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
            self._local[sha] = self.keep(local_commit_image(self.context, sha))
        return self._local[sha]

    def pull(self, sha: str) -> Image | None:
        if self.on_this_host(sha) is None and (found := find_commit_image(self.context, sha)):
            self._local[sha] = self.keep(found[0])
        return self._local[sha]

    @cached_property
    def _ever_built(self) -> set[str]:
        built = {run.sha for run in local_listings(self.context.home) if run.rank != Rank.NO_IMAGE}
        return built | {nightly.source for nightly in self.context.mirror.nightlies()}

    def stored_among(self, commits: Iterable[str]) -> set[str]:
        context = self.context
        tags = set(context.registry.tags if context.registry else ())
        return {
            sha
            for sha in commits
            if moving_tag(context.config, sha) in tags or (sha in self._ever_built and self.on_this_host(sha))
        }

    def has_looked_for(self, end: End) -> bool:
        return end.key in self._ends

    def image_of(self, end: End) -> Image | None:
        """None if it has no image and does not build."""
        if end.key not in self._ends:
            self._ends[end.key] = self.keep(self._obtain(end))
        return self._ends[end.key]

    def _obtain(self, end: End) -> Image | None:
        context = self.context
        if end.ref:
            named = obtain_named(context, end.ref)
            if named.labels.get(KIND_LABEL) == "commit" and (own := named.labels[COMMIT_LABEL]) != end.sha:
                raise UsageError(f"{end.ref} holds commit {own[:12]}, not {end.sha[:12]}.", "Check --good and --bad.")
            return named
        if end.run:
            try:
                return replay.recorded_image(context, end.run)
            except replay.ImageGone as gone:
                context.progress.warn(f"{gone.cause} Another image of its commit takes its place.")
        if image := self.pull(end.sha):
            return image
        context.progress.say(f"{end.sha[:12]} has no image, so it is built first.")
        record = build(context.for_commit(end.sha), BuildOptions()).record
        raise_if_cancelled()
        if record.conclusion == Conclusion.ERROR:
            raise InfraError(f"Building {end.sha[:12]} failed. {record.reason}")
        del self._local[end.sha]
        return self.on_this_host(end.sha)

"""An image for any point of a commit range: found, pulled or compiled, with other Python laid over it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import inf

from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.commits.builder import Builder, same_environment
from torchrepro.bisect.commits.commit_range import CommitRange
from torchrepro.bisect.commits.points import Point
from torchrepro.bisect.commits.stored_images import End
from torchrepro.bisect.commits.wheels import PublishedImage, passed_over
from torchrepro.engine.base import Image
from torchrepro.images.compile import CompiledImage
from torchrepro.images.overlay import Changes, overlay
from torchrepro.images.reuse import OverlaidImage
from torchrepro.images.stored import StoredCommitImage
from torchrepro.images.suite_layer import LAYER_LABEL, layered_like
from torchrepro.images.wheel_index import Night, night_of
from torchrepro.workspace.context import Context


@dataclass
class PointImages:
    bisection: Bisection
    commit_range: CommitRange
    ends: tuple[End, End]
    needs_all_flags: bool = False  # For this search only: others keep their narrow builds.
    _gone: set[int] = field(default_factory=set)
    _undoing: dict[tuple[int, int], Changes | None] = field(default_factory=dict)

    @property
    def context(self) -> Context:
        return self.bisection.context

    @property
    def _has_wheels(self) -> bool:
        """Then nothing is compiled."""
        return self.context.config.platform.wheel is not None

    def stored(self) -> Sequence[int]:
        inner = range(1, self.commit_range.last)
        found = self.bisection.stored_images.stored_among(self.commit_range.sha(position) for position in inner)
        return [position for position in inner if self.commit_range.sha(position) in found]

    def same_toolchain(self, one: int, other: int) -> bool:
        first, second = self.whole(one), self.whole(other)
        is_one_commit = self.commit_range.sha(one) == self.commit_range.sha(other)
        # Two wheels can differ in what no list of packages shows. Here it costs nothing to put that to the test.
        if self._has_wheels and not any(self.commit_range.native[min(one, other) + 1 : max(one, other) + 1]):
            return False
        return bool(first and second and not is_one_commit and same_environment(self.context, first, second))

    def may_undo(self, commit: int, at: int) -> bool:
        if (commit, at) not in self._undoing:
            self._undoing[commit, at] = self.commit_range.undoing(commit, at)
        return self._undoing[commit, at] is not None

    def whole(self, position: int) -> Image | None:
        """The image of a commit, without pulling one from between the ends."""
        if position in (0, self.commit_range.last):
            end = self.ends[0] if position == 0 else self.ends[1]
            stored_images = self.bisection.stored_images
            if not stored_images.has_looked_for(end):  # It may have to be built.
                self.bisection.budget.check_time()
            return stored_images.image_of(end)
        return self.bisection.stored_images.on_this_host(self.commit_range.sha(position))

    def night(self, position: int) -> Night | None:
        """The nightly wheel in the image of that commit. It installs nothing, so ask after the search."""
        end = {0: self.ends[0], self.commit_range.last: self.ends[1]}.get(position)
        if end and not self.bisection.stored_images.has_looked_for(end):
            return None
        image = self.whole(position)
        return night_of(image) if image else None

    def nights_passed_over(self, low: int, high: int) -> list[str]:
        """A sentence for each night between the wheels of two commits that could not be tried."""
        before, after = self.night(low), self.night(high)
        if not (self._has_wheels and before and after):
            return []
        ends = {self.commit_range.sha(low): before.date, self.commit_range.sha(high): after.date}
        return passed_over(self.context, before.date, after.date, ends)

    def builder(self, position: int) -> Builder:
        bisection, model = self.bisection, self.whole(position)
        assert model
        may_narrow = not self.needs_all_flags
        fresh = Builder(
            bisection.recorder,
            bisection.stored_images,
            bisection.budget,
            model,
            self.commit_range.sha(position),
            may_narrow,
        )
        return bisection.builders.setdefault((model.id, may_narrow), fresh)

    def binaries(self, point: Point) -> Image | None:
        if point.built_like is None:
            return self.whole(point.binaries)
        if self._has_wheels:
            return None
        return self.builder(point.built_like).built(self.commit_range.sha(point.binaries))

    @cached_property
    def _layered(self) -> Image | None:
        """The bad end, if it has a suite's files. Every probe gets the same, so that only PyTorch varies."""
        bad = self.whole(self.commit_range.last)
        return bad if bad and LAYER_LABEL in bad.labels else None

    def key(self, point: Point, binaries: Image) -> str:
        python, base = self.commit_range.sha(point.python), self.commit_range.sha(point.binaries)
        undone = "" if point.undone is None else f"-{self.commit_range.change(point.undone).sha}"
        layer = f"@{self._layered.labels[LAYER_LABEL]}" if self._layered else ""
        return binaries.id + ("" if python == base else f"+{python}") + undone + layer

    def is_out_of_reach(self, point: Point) -> bool:
        if point.built_like is not None:
            return self.builder(point.built_like).is_broken(self.commit_range.sha(point.binaries))
        if point.binaries in self._gone:
            return True
        is_end = point.binaries in (0, self.commit_range.last)
        return is_end and self.whole(point.binaries) is None

    def cost(self, point: Point) -> float:
        if binaries := self.binaries(point):
            key = self.key(point, binaries)
            if key == binaries.id or key in self.bisection.overlays:
                return 0.0
            return OverlaidImage.cost
        if not point.is_compiled:
            return PublishedImage.cost if self._has_wheels else StoredCommitImage.cost
        if self._has_wheels:
            return inf
        if self.bisection.budget.allows_compile() or point.binaries == 0:  # The ends are not in the budget.
            return CompiledImage.cost
        return inf

    def obtain(self, point: Point) -> Image | None:
        """Its binaries, pulled or compiled if need be. None if they are gone or do not build."""
        sha = self.commit_range.sha(point.binaries)
        if point.built_like is not None:
            return self.builder(point.built_like).build(sha, is_end=point.binaries in (0, point.built_like))
        binaries = self.whole(point.binaries) or self.bisection.stored_images.pull(sha)
        if binaries is None:
            self._gone.add(point.binaries)
        return binaries

    def runnable(self, point: Point, binaries: Image) -> Image:
        key = self.key(point, binaries)
        if key not in self.bisection.overlays:
            changes = self.commit_range.python_between(point.binaries, point.python)
            if point.undone is not None:
                changes = self._undoing[point.undone, point.python] or {}
            if self._layered:
                binaries = layered_like(self.context, binaries, self._layered)
            self.bisection.overlays[key] = made = overlay(self.context, binaries, changes) if changes else binaries
            if changes:
                self.context.lease.on_release(lambda: self.context.engine.remove_image(made.id))
        return self.bisection.overlays[key]

"""Get an image for any point of another repository's range. Its `History` builds them, and no others exist."""

from collections.abc import Sequence
from functools import cached_property

from torchrepro.bisect.commits.history import History, Maker
from torchrepro.bisect.commits.points import Point
from torchrepro.bisect.point_images import PointImages
from torchrepro.engine.base import Image
from torchrepro.images.overlay import Changes
from torchrepro.images.reuse import OverlaidImage
from torchrepro.images.wheel_index import Night
from torchrepro.probe.probe import Layer


class OtherImages(PointImages):
    @property
    def history(self) -> History:
        assert self.ends[1].history
        return self.ends[1].history

    @property
    def compiles(self) -> bool:
        return True

    @cached_property
    def extra_layers(self) -> tuple[Layer, ...]:
        return self.history.layers

    def stored(self) -> Sequence[int]:
        return ()

    def same_toolchain(self, one: int, other: int) -> bool:
        return True

    def night(self, position: int) -> Night | None:
        return None

    def maker(self, position: int) -> Maker:
        return self.history

    def cost(self, point: Point) -> float:
        if image := self.at_hand(point):
            return 0.0 if self.bisection.runner.has_made(image) else OverlaidImage.cost
        return self.history.cost

    def _laid_over(self, base: Image, changes: Changes) -> Image:
        return self.history.overlay(base, changes)

"""Measure one check at any point of a commit range."""

from collections.abc import Sequence

from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.commits.point_images import PointImages
from torchrepro.bisect.commits.points import Point, commits_between
from torchrepro.bisect.commits.stored_images import End
from torchrepro.bisect.metric.meter import Meter, NoNumber
from torchrepro.bisect.view import bar, describe

_NO_IMAGE = NoNumber("has no image, because the commit does not build", "Name another end, or supply its image.")


class ImageGauge:
    def __init__(self, bisection: Bisection, ends: tuple[End, End], meter: Meter) -> None:
        self.bisection, self.meter = bisection, meter
        self.commit_range = bisection.commit_range(*ends)
        # A build for fewer GPUs has another size and start-up time.
        self.images = PointImages(bisection, self.commit_range, ends, needs_all_flags=True)
        self.troubles: dict[Point, NoNumber] = {}  # The last of each point.
        self._compared: Sequence[Point] = ()

    @property
    def native(self) -> Sequence[bool]:
        return self.commit_range.native

    def stored(self) -> Sequence[int]:
        return self.images.stored()

    def _can_build_like(self, position: int) -> bool:
        is_compiled = not self.bisection.context.config.platform.wheel and self.images.whole(position) is not None
        return is_compiled and not self.images.builder(position).differs_from_model

    def built_alike(self, one: int, other: int) -> bool:
        are_ours = self._can_build_like(one) and self._can_build_like(other)
        return are_ours and (one == other or self.images.same_toolchain(one, other))

    def cost(self, point: Point) -> float:
        return self.images.cost(point)

    def comparing(self, points: Sequence[Point]) -> None:
        if points != self._compared:
            self._compared = points
            sides = "; ".join(describe(self.commit_range, point) for point in points)
            self.bisection.context.progress.say(f"{self._bar()} Measuring in turn: {sides}")

    def _bar(self, trying: int | None = None) -> str:
        compared = commits_between(self._compared[0], self._compared[-1]) if self._compared else range(0)
        return bar(self.commit_range.last, compared, trying)

    def measure(self, point: Point) -> float | None:
        self.bisection.budget.check_time()
        self.bisection.context.progress.pin(
            f"{self._bar(point.python)}\nMeasuring {describe(self.commit_range, point)}"
        )
        binaries = None if self.images.is_out_of_reach(point) else self.images.obtain(point)
        reading = self.meter.read(self.images.runnable(point, binaries), binaries) if binaries else _NO_IMAGE
        if isinstance(reading, NoNumber):
            self.troubles[point] = reading
            return None
        return reading

"""Measure one check at any point of a commit range, for the strategy that chooses the points."""

from collections.abc import Sequence

from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.commits.places import End
from torchrepro.bisect.commits.points import Point, commits_between
from torchrepro.bisect.point_images import PointImages
from torchrepro.bisect.view import bar, describe
from torchrepro.probe.metric import NoNumber
from torchrepro.probe.probe import Check, Probe
from torchrepro.probe.runner import RunnerError

_NO_IMAGE = NoNumber("has no image, because the commit does not build", "Name another end, or supply its image.")


class ImageGauge:
    """The real `CommitGauge`: one check with a metric, between two ends. That protocol describes its methods."""

    def __init__(self, bisection: Bisection, ends: tuple[End, End], check: Check) -> None:
        self.bisection, self.check = bisection, check
        self.commit_range = bisection.commit_range(*ends)
        # A build for fewer GPUs has another size and start-up time.
        self.images = PointImages(bisection, self.commit_range, ends, needs_all_flags=True)
        if self.images.borrows_binaries:  # The ends are compared on their own binaries.
            bisection.context.engine.require("build")
        self.troubles: dict[Point, NoNumber] = {}  # For each point, the last time that it gave no number.
        self._compared: Sequence[Point] = ()

    @property
    def native(self) -> Sequence[bool]:
        return self.commit_range.native

    def stored(self) -> Sequence[int]:
        return self.images.stored()

    def _can_build_like(self, position: int) -> bool:
        is_compiled = self.images.supply.compiles and self.images.own_image(position) is not None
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
        reading = self._read(point)
        if isinstance(reading, NoNumber):
            self.troubles[point] = reading
            return None
        return reading

    def _read(self, point: Point) -> float | NoNumber | None:
        image = None if self.images.is_out_of_reach(point) else self.images.obtain(point)
        if image is None:
            return _NO_IMAGE
        try:
            result = self.bisection.runner.run(Probe(self.check, image))
        except RunnerError as error:
            return NoNumber("cannot run", "Name an end on which run_test.py and pytest work.", str(error))
        self.bisection.budget.probes += 1
        return result.number

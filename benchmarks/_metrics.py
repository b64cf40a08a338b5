"""Made-up histories with a noisy number, for the real search and for plain bisection on a threshold."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import exp, inf, sin
from random import Random

from torchrepro.bisect.commits.points import Point
from torchrepro.bisect.metric.strategy import MetricStrategy
from torchrepro.images.compile import CompiledImage
from torchrepro.images.reuse import OverlaidImage

COMMITS = 60
_DRIFT_RUNS = 50  # The host's speed swings once in about six times as many runs.


@dataclass(frozen=True)
class MetricCase:
    steps: tuple[float, ...] = ()  # Each as a share of the first level.
    gradual: float = 0.0  # Spread evenly over all commits.
    noise: float = 0.04
    outliers: float = 0.02  # The share of runs that take 1.2 to 2 times as long.
    drift: float = 0.1
    busy: float = 0.0  # The chance, at each run, that a neighbour starts or stops slowing all runs by 30%.

    def history(self, seed: int) -> "MetricHistory":
        random = Random(seed)
        native = [False, *(random.random() < 0.5 for _ in range(COMMITS))]
        steps = dict(zip(random.sample(range(1, COMMITS + 1), len(self.steps)), self.steps, strict=True))
        return MetricHistory(self, random, native, steps, phase=random.uniform(0, 6.3))


@dataclass
class MetricHistory:
    case: MetricCase
    random: Random
    native: list[bool]
    steps: dict[int, float]
    phase: float = 0.0
    images: Sequence[int] = ()
    untestable: Sequence[int] = ()
    max_compiles: float = inf
    runs: int = 0
    built: set[int] = field(default_factory=set)
    is_busy: bool = False

    def level(self, point: Point) -> float:
        def has(commit: int) -> bool:
            return commit <= (point.binaries if self.native[commit] else point.python)

        gradual = self.case.gradual * sum(map(has, range(1, COMMITS + 1))) / COMMITS if self.case.gradual else 0
        return 100 * (1 + gradual + sum(size for commit, size in self.steps.items() if has(commit)))

    def measure(self, point: Point) -> float | None:
        case, random = self.case, self.random
        self.built |= {point.binaries} if point.is_compiled else set()
        self.runs += 1
        if point.python in self.untestable:
            return None
        self.is_busy ^= random.random() < case.busy
        host = (1 + case.drift * sin(self.phase + self.runs / _DRIFT_RUNS)) * (1.3 if self.is_busy else 1)
        outlier = random.uniform(1.2, 2) if random.random() < case.outliers else 1
        return self.level(point) * host * outlier * exp(random.gauss(0, case.noise))

    def cost(self, point: Point) -> float:
        if not point.is_compiled or point.binaries in self.built:
            return OverlaidImage.cost
        return CompiledImage.cost if len(self.built) < self.max_compiles else inf

    def comparing(self, points: Sequence[Point]) -> None:
        pass

    def stored(self) -> Sequence[int]:
        return self.images

    def built_alike(self, one: int, other: int) -> bool:
        return True

    def search(self, confirms: bool = True) -> MetricStrategy:
        strategy = MetricStrategy(self, Random(self.random.random()))
        strategy.without_compiling()
        strategy.exactly(confirms)
        return strategy

    def plain_bisection(self) -> int:
        """One run and one compile for each commit tried, against the middle of one run of each end."""

        def measured(commit: int) -> float:
            return self.measure(Point(commit, commit, None if commit in (0, COMMITS) else COMMITS)) or 0.0

        low, high = 0, COMMITS
        good, bad = measured(low), measured(high)
        while high - low > 1:
            middle = (low + high) // 2
            value = measured(middle)
            low, high = (low, middle) if abs(value - bad) < abs(value - good) else (middle, high)
        return high


def named(strategy: MetricStrategy) -> list[tuple[str, list[int]]]:
    return [(strategy.verdict(shift), list(strategy.commits(shift))) for shift in strategy.shifts]

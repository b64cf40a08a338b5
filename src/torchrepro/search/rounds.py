"""Measure points in turn, and compare only what one round measured, so that a drifting host cancels out.

A round runs each of a few points once, in random order. Two numbers of one round are a pair, and the change between
two points is the trimmed mean of their pairs' differences. Nothing is taken from an earlier command.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import combinations
from math import inf, sqrt
from random import Random
from typing import Generic, Literal, Protocol, TypeVar

from torchrepro.search.estimates import Estimate, deviation, estimate, typical
from torchrepro.search.evidence import P

_Measured = TypeVar("_Measured", bound=Hashable, contravariant=True)
Comparison = Literal["differ", "alike", "too-noisy", "untestable"]

MAX_PAIRS = 60
ALIKE = 0.05  # Two points are not called alike unless a change of this share of their level is ruled out.
_CLOSELY_ALIKE = 0.03  # More pairs are not worth their time.
_PAIRS_TO_DIFFER = 4
_PAIRS_TO_BE_ALIKE = 8
_Z_TO_DIFFER = 3.5  # High, because every new pair is another look, and a false alarm costs compiles.
_REPEATS_TO_BE_EXACT = 8
_TRIES = 2


class Gauge(Protocol[_Measured]):
    """Runs one check at any point, and gives its number."""

    def measure(self, point: _Measured) -> float | None:
        """Run the check once. Returns None if it gave no number."""

    def cost(self, point: _Measured) -> float:
        """Estimate what it takes to set a point up, in runs. Infinite where that cannot be done."""
        return 0.0

    def comparing(self, points: Sequence[_Measured]) -> None:
        """Tell the gauge that these points are about to be measured in turn."""


class Rounds(Generic[P]):
    """All measurements of one search."""

    def __init__(self, gauge: Gauge[P], random: Random) -> None:
        self.gauge = gauge
        self.values: dict[P, list[float]] = {}
        self.failures: Counter[P] = Counter()
        self.proofs: dict[tuple[P, P], list[float]] = {}  # The differences that proved each of these pairs to differ.
        self.count = 0  # Of rounds.
        self.attempts = 0  # How many proofs were begun.
        self._random = random
        self._differences: dict[tuple[P, P], list[float]] = {}
        self._residuals: list[float] = []
        self._repeats = 0
        self._has_varied = False

    @property
    def is_exact(self) -> bool:
        """Whether each point has always given the same number. While that holds, one run of a point is enough."""
        return not self._has_varied and self._repeats >= _REPEATS_TO_BE_EXACT

    def noise(self) -> float:
        """Estimate the standard deviation of one pair's difference."""
        return deviation(self._residuals)

    def is_untestable(self, point: P) -> bool:
        return self.failures[point] >= _TRIES + 2 * len(self.values.get(point, ()))

    def prepare(self, point: P) -> bool:
        """Set a point up, and return whether it can be measured.

        Its first run is in no round, since it may follow a compile, or be cold.
        """
        while point not in self.values and not self.is_untestable(point):
            if self.gauge.cost(point) == inf:
                return False
            self._measure(point)
        return not self.is_untestable(point)

    def _measure(self, point: P) -> float | None:
        value = self.gauge.measure(point)
        if value is None:
            self.failures[point] += 1
            return None
        earlier = self.values.setdefault(point, [])
        self._repeats += bool(earlier)
        self._has_varied |= bool(earlier) and value != earlier[0]
        earlier.append(value)
        return value

    def run(self, points: Sequence[P]) -> dict[P, float]:
        """Run one round, in random order. The points are given in the order of their axis."""
        self.count += 1
        measured = {point: self._measure(point) for point in self._random.sample(points, len(points))}
        values = {point: value for point in points if (value := measured[point]) is not None}
        for before, after in combinations(values, 2):
            differences = self._differences.setdefault((before, after), [])
            differences.append(values[after] - values[before])
            if len(differences) > 1:
                self._residuals.append((differences[-1] - differences[-2]) / sqrt(2))
        return values

    def differences(self, before: P, after: P) -> list[float]:
        """List how the number changed from one point to the other, in each round that had both."""
        paired = self._differences.get((before, after), [])
        if not paired and self.is_exact and before in self.values and after in self.values:
            return [self.values[after][0] - self.values[before][0]]
        return paired

    def evidence(self, before: P, after: P) -> list[float]:
        """Return the differences of the proof, or else all. Earlier ones chose these points, and so are biased."""
        return self.proofs.get((before, after)) or self.differences(before, after)

    def change(self, before: P, after: P) -> Estimate | None:
        """Estimate the change from one point to the other. Returns None with too few pairs."""
        differences = self.evidence(before, after)
        return estimate(differences) if len(differences) > 2 or (differences and self.is_exact) else None

    def level(self, point: P) -> float:
        """Return a point's typical number."""
        return typical(self.values[point])

    def compare(self, before: P, after: P, negligible: float = 0.0) -> Comparison:
        """Measure until it is known whether two points differ. A change below `negligible` of the level is none."""
        self.gauge.comparing((before, after))
        while self.prepare(after) and self.prepare(before):
            if comparison := self._comparison(before, after, negligible):
                return comparison
            self.run((before, after))
        return "untestable"

    def is_within(self, before: P, after: P, expected: float, margin: float) -> bool:
        """Measure until it is known whether the change between two points lies this close to the expected one."""
        self.gauge.comparing((before, after))
        while self.prepare(before) and self.prepare(after):
            pairs = self._differences.get((before, after), [])
            if len(pairs) >= (_PAIRS_TO_DIFFER if self.is_exact else _PAIRS_TO_BE_ALIKE):
                change = estimate(pairs)
                distance = abs(change.centre - expected)
                if distance + change.margin() < margin:
                    return True
                if distance - change.margin() >= margin or len(pairs) >= MAX_PAIRS:
                    break
            self.run((before, after))
        return False

    def _comparison(self, before: P, after: P, negligible: float) -> Comparison | None:
        pairs = self.differences(before, after)
        if len(pairs) < _PAIRS_TO_DIFFER:
            return None
        change, level = estimate(pairs), abs(self.level(before))
        size, margin = abs(change.centre), change.margin()
        matters = size > negligible * level
        if matters and size > change.margin(_Z_TO_DIFFER):
            return "differ"
        may_be_none = size <= margin or not matters
        if len(pairs) >= _PAIRS_TO_BE_ALIKE and may_be_none and size + margin <= _CLOSELY_ALIKE * level:
            return "alike"
        if len(pairs) < MAX_PAIRS:
            return None
        if not may_be_none:
            return "differ"
        return "alike" if size + margin <= ALIKE * level else "too-noisy"

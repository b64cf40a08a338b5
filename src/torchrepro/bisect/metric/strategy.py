"""Choose where to measure a metric, cheapest evidence first. This does no I/O: a `CommitGauge` measures.

Stored images narrow the change to stretches between two of them. In a stretch, the old Python on the new binaries
tells the binaries' part from each Python commit's. Only then is anything compiled, with all the platform's flags. An
image that torchrepro did not compile is never compared with another build to blame a commit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf
from random import Random
from typing import Protocol

from torchrepro.answers.metric import MetricVerdict
from torchrepro.bisect.commits.points import Point, commits_between, exact, image
from torchrepro.search.evidence import Axis
from torchrepro.search.rounds import Comparison, Gauge, Rounds
from torchrepro.search.steps import Shift, StepSearch, prove

_UNLIKELY = 1e-4  # The weight of a Python commit, once the binaries are known to hold the change.


class CommitGauge(Gauge[Point], Protocol):
    """What the strategy asks of whoever measures one number on one history."""

    @property
    def native(self) -> Sequence[bool]:
        """For each commit, whether it changes a build input."""

    def stored(self) -> Sequence[int]:
        """List the commits between the ends that have an image."""

    def built_alike(self, one: int, other: int) -> bool:
        """Whether we compiled both images, with one toolchain and the same flags, and can compile more like them."""


@dataclass
class _Stretch:
    """The commits between two images, and the best account so far of how the number changes there."""

    low: int
    high: int
    shifts: list[Shift[Point]] = field(default_factory=list)


class MetricStrategy:
    """One number's search. Call `without_compiling`, then `exactly`, and read `shifts`."""

    def __init__(self, gauge: CommitGauge, random: Random, negligible: float = 0.0) -> None:
        self.gauge = gauge
        self.rounds = Rounds(gauge, random)
        self.ends = image(0), image(len(gauge.native) - 1)
        self.comparison: Comparison | None = None
        self._negligible = negligible
        self._stretches: list[_Stretch] = []
        self.not_in_sources: set[Shift[Point]] = set()  # Our own compiles of the same commits do not show these.

    @property
    def shifts(self) -> list[Shift[Point]]:
        return [shift for stretch in self._stretches for shift in stretch.shifts]

    def without_compiling(self) -> None:
        self.comparison = self.rounds.compare(*self.ends, self._negligible)
        if self.comparison != "differ":
            return
        good, bad = self.ends
        whole = _Stretch(0, bad.python, [Shift(good, bad)])
        self._stretches = [whole]
        if stored := self.gauge.stored():
            line = [good, *map(image, stored), bad]
            weights = [len(commits_between(*step)) / bad.python for step in pairwise(line)]
            self._search(whole, Axis(line, weights), proves=False)
            self._stretches = [_Stretch(shift.before.python, shift.after.python, [shift]) for shift in whole.shifts]
        for stretch in self._stretches:
            axis = None if stretch.shifts[0].is_gradual else self._swapped_axis(stretch)
            if axis:
                self._search(stretch, axis)

    def exactly(self, confirms: bool = True) -> None:
        for stretch in self._stretches:
            self._settle(stretch, confirms)
        if self.comparison == "differ" and not self.shifts:  # It did not hold, and by now there are more pairs.
            again = self.rounds.compare(*self.ends, self._negligible)
            self.comparison = "too-noisy" if again == "differ" else again

    def verdict(self, shift: Shift[Point]) -> MetricVerdict:
        before, after = shift.before, shift.after
        commits, is_exact = commits_between(before, after), self._is_exact(shift)
        if shift.is_proved and (shift in self.not_in_sources or (is_exact and not commits)):
            return "environment"
        if shift.is_proved and len(commits) == 1 and self.is_one_toolchain(shift):
            if is_exact:
                return "culprit"
            if before.binaries == after.binaries:
                return "suspect"
        return "range"

    def commits(self, shift: Shift[Point]) -> range:
        """List the commits that one side of a shift has, in its Python or its binaries, and the other lacks."""
        built = self._native_between(shift.before.binaries, shift.after.binaries)
        changed = [*commits_between(shift.before, shift.after), *built]
        return range(min(changed), max(changed) + 1) if changed else range(0)

    def images_around(self, shift: Shift[Point]) -> tuple[int, int]:
        """Return the two commits with images between which a shift was found."""
        return next((stretch.low, stretch.high) for stretch in self._stretches if shift in stretch.shifts)

    def hides_native(self, shift: Shift[Point]) -> bool:
        """Whether a shift is a range that compiles could narrow."""
        is_range = self.verdict(shift) == "range" and not shift.is_gradual
        return is_range and (not self._is_exact(shift) or any(self.gauge.native[at] for at in self.commits(shift)))

    def is_exact(self, point: Point) -> bool:
        """Whether a point's binaries have the build inputs of its own commit."""
        return not self._native_between(*sorted((point.python, point.binaries)))

    def is_one_toolchain(self, shift: Shift[Point]) -> bool:
        """Whether the binaries on both sides of a shift were built alike."""
        before, after = shift.before, shift.after
        models = [point.binaries if point.built_like is None else point.built_like for point in (before, after)]
        is_one_source = before.is_compiled == after.is_compiled and models[0] == models[1]
        return is_one_source or self.gauge.built_alike(*models)

    def _native_between(self, low: int, high: int) -> list[int]:
        return [at for at in range(low + 1, high + 1) if self.gauge.native[at]]

    def _is_exact(self, shift: Shift[Point]) -> bool:
        return self.is_exact(shift.before) and self.is_exact(shift.after)

    def _change(self, before: Point, after: Point) -> float:
        change = self.rounds.change(before, after)
        return change.centre if change else 0.0

    def _search(self, stretch: _Stretch, axis: Axis[Point], proves: bool = True) -> None:
        """Search an axis. What it finds replaces all that was known of the stretch, apart from its culprits."""
        culprits = [shift for shift in stretch.shifts if self.verdict(shift) == "culprit"]
        search = StepSearch(self.rounds, axis, self._change(*self.ends), proves)
        try:
            search.run([self._exact_pair(stretch, culprit) for culprit in culprits])
        finally:  # The time may have run out.
            stretch.shifts = sorted([*culprits, *search.shifts], key=lambda shift: shift.after.python)

    def _swapped_axis(self, stretch: _Stretch) -> Axis[Point] | None:
        """Make an axis on which the binaries change in one step, and Python commit by commit. None if no mix runs."""
        low, high = stretch.low, stretch.high
        commits = range(low, high + 1)
        python = [1 / (high - low)] * (high - low)
        is_one_build = not self._native_between(low, high) and self.gauge.built_alike(low, high)
        binaries = python[0] if is_one_build else 1.0
        if self.rounds.prepare(Point(low, high)):
            return Axis([image(low), *(Point(at, high) for at in commits)], [binaries, *python])
        if self.rounds.prepare(Point(high, low)):
            return Axis([*(Point(at, low) for at in commits), image(high)], [*python, binaries])
        return None

    def _exact(self, stretch: _Stretch, commit: int) -> Point:
        low, high = stretch.low, stretch.high
        if self.gauge.built_alike(high, high):
            return exact(commit, self.gauge.native, low, high, lambda: self.gauge.built_alike(low, high))
        # No compile of ours can be compared with that image, so all that is compared is compiled.
        return Point(commit, max(self._native_between(low, commit), default=low), built_like=high)

    def _exact_pair(self, stretch: _Stretch, shift: Shift[Point]) -> tuple[Point, Point]:
        return self._exact(stretch, shift.before.python), self._exact(stretch, shift.after.python)

    def _can_measure(self, points: Sequence[Point], may_compile: bool = True) -> bool:
        is_allowed = all(self.gauge.cost(point) < inf and (may_compile or not point.is_compiled) for point in points)
        return is_allowed and all(map(self.rounds.prepare, points))

    def _confirmed(self, stretch: _Stretch, suspect: Shift[Point], may_compile: bool) -> Shift[Point]:
        """Try a suspect on exact points. Returns a culprit, the suspect if it cannot be tried, or the range left."""
        commit, low = suspect.after.python, stretch.low
        on_old_binaries = Point(commit - 1, low), Point(commit, low)
        pair = self._exact_pair(stretch, suspect) if self._native_between(low, commit) else on_old_binaries
        if not self._can_measure(pair, may_compile):
            return suspect
        if prove(self.rounds, pair, self._change(suspect.before, suspect.after)):
            return Shift(*pair, is_proved=True)
        if suspect.after.binaries == low:
            return Shift(image(low), image(stretch.high))
        return Shift(suspect.before, image(stretch.high))  # A later native commit may have switched its change on.

    def _settle(self, stretch: _Stretch, confirms: bool) -> None:
        """Confirm the suspects, and then search exact points for all that they do not explain."""
        for at, shift in enumerate(stretch.shifts):
            if self.verdict(shift) == "suspect":
                stretch.shifts[at] = self._confirmed(stretch, shift, confirms)
        rest = [shift for shift in stretch.shifts if not self._is_final(shift)]
        if not rest or any(self.verdict(shift) == "suspect" for shift in rest):
            return
        is_native = all(shift.before.python == shift.after.python for shift in rest)
        earlier = stretch.shifts
        if axis := self._exact_axis(stretch, is_native):
            self._search(stretch, axis)
            if set(stretch.shifts) <= set(earlier):
                stretch.shifts = earlier
                is_foreign = not self.gauge.built_alike(stretch.high, stretch.high)
                if is_native and is_foreign and self._compiles_lack(axis, earlier, rest):
                    self.not_in_sources.update(rest)

    def _compiles_lack(self, axis: Axis[Point], shifts: list[Shift[Point]], rest: list[Shift[Point]]) -> bool:
        """Measure whether our compiles rule out the shifts in `rest`. Noise can hide one, so a search is not enough."""
        sizes = {shift: self._change(shift.before, shift.after) for shift in shifts}
        explained = sum(size for shift, size in sizes.items() if shift not in rest)
        margin = abs(sum(sizes[shift] for shift in rest)) / 2
        return self.rounds.is_within(axis.points[0], axis.points[-1], explained, margin)

    def _is_final(self, shift: Shift[Point]) -> bool:
        """Whether no compile would say more about a shift."""
        is_python_drift = shift.is_gradual and shift.before.binaries == shift.after.binaries
        return shift.is_proved and (is_python_drift or self._is_exact(shift))

    def _exact_axis(self, stretch: _Stretch, is_native: bool) -> Axis[Point] | None:
        """Make the axis of exact points. `is_native` says that the binaries are known to hold the change."""
        low, high = stretch.low, stretch.high
        line = [self._exact(stretch, commit) for commit in range(low, high + 1)]
        if self.gauge.built_alike(high, high):
            line = list(dict.fromkeys([image(low), *line]))
        elif not self._can_measure([line[0], line[-1]]):
            return None

        def weight(before: Point, after: Point) -> float:
            if before.python == after.python:  # Only the toolchain differs.
                return 1.0
            return (_UNLIKELY if is_native and not self.gauge.native[after.python] else 1.0) / (high - low)

        return Axis(line, [weight(*step) for step in pairwise(line)])

"""The order of a bisection, cheapest evidence first. It touches nothing itself: a `Prober` runs the probes.

Commits are numbered along first parents, from the good end, 0, to the bad end.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf
from typing import Literal, Protocol

from torchrepro.bisect.search import Belief, NoRise, Probe, Rise, Tally, believe, decide, has_changed

Verdict = Literal[
    "culprit",
    "suspect",
    "range",
    "flaky",
    "environment",
    "already-failing",
    "not-reproduced",
    "new-test",
    "inconclusive",
]
PATIENCE = 30  # Passes on the bad end before giving up. A test that fails one time in five slips by once in 800.
_FAILURES_IN_A_ROW = 12
_MAX_SIDE_RUNS = 120
_UNLIKELY = 0.003  # What steering leaves to the commits that it points away from, in all.
_NO_CHANGE = 0.02
_ENVIRONMENT = 1.0  # Against 1 for all the commits together.


@dataclass(frozen=True)
class Point:
    """One commit's Python on one commit's binaries."""

    python: int
    binaries: int
    built_like: int | None = None  # Compiled with this image's toolchain and flags. None: the commit's own image.
    undone: int | None = None  # With this commit's Python changes taken out.


def image(commit: int) -> Point:
    return Point(commit, commit)


class Prober(Protocol):
    """One test on one history."""

    @property
    def native(self) -> Sequence[bool]:
        """For each commit, whether it changes a build input."""

    @property
    def prior(self) -> Sequence[float]: ...

    def stored(self) -> Sequence[int]:
        """Commits between the ends that have an image."""

    def same_toolchain(self, one: int, other: int) -> bool: ...

    def may_undo(self, commit: int, at: int) -> bool:
        """It applies cleanly and leaves the test's file alone."""

    def related(self, commit: int) -> Sequence[int]:
        """Later commits that revert it or change its files."""

    def seen(self, point: Point) -> Tally: ...

    def cost(self, point: Point) -> float:
        """Of setting it up, in test runs."""

    def run(self, point: Point) -> None: ...

    def narrowed(self, commits: range) -> None: ...


@dataclass(frozen=True)
class Answer:
    verdict: Verdict
    commits: Sequence[int] = ()
    evidence: Sequence[Point] = ()
    certainty: float | None = None


def ever_fails(prober: Prober, point: Point, tries: int = PATIENCE) -> bool:
    while not (tally := prober.seen(point)).bad and not tally.is_untestable and tally.runs < tries:
        prober.run(point)
    return bool(tally.bad)


def ever_passes(prober: Prober, point: Point, tries: int) -> bool:
    while not (tally := prober.seen(point)).good and not tally.is_untestable and tally.runs < tries:
        prober.run(point)
    return bool(tally.good)


@dataclass
class Investigation:
    prober: Prober
    low: int = 0
    high: int = field(init=False)
    ends_differ: bool = False
    suspect: Answer | None = None
    _rates: tuple[float, float] = (0.0, 1.0)
    _steer: Callable[[int], bool] | None = None  # Which commits the mixed probes point to.

    def __post_init__(self) -> None:
        self.high = len(self.prober.native) - 1
        self._image_low = 0  # `low` moves to a test's arrival, or past a break that did not last. This has an image.

    @property
    def start(self) -> Point:
        """The good end of what is left."""
        return image(self.low) if self.low == self._image_low else self.exact(self.low)

    def without_compiling(self) -> Answer | None:
        """None if it takes a compile to say more. There may be a suspect by then."""
        if answer := self._ends():
            return answer
        self._narrow_over_images()
        if any(self.prober.native[self.low + 1 : self.high + 1]):
            self._cross()
        answer = self.exactly(may_compile=False)
        return None if answer.verdict == "range" else answer

    def _search(
        self, line: Sequence[Point], prior: Sequence[float], may_compile: bool = True
    ) -> tuple[Rise | NoRise, Belief]:
        prober = self.prober
        tallies = [prober.seen(point) for point in line]
        costs: list[float] = []
        while True:
            if not costs:
                costs = [prober.cost(point) for point in line]
                if not may_compile:
                    costs = [
                        inf if p.built_like is not None and not t.runs else c
                        for p, t, c in zip(line, tallies, costs, strict=True)
                    ]
            belief = believe(prior, tallies)
            decision = decide(belief, tallies, costs)
            if not isinstance(decision, Probe):
                return decision, belief
            at = decision.position
            if self.ends_differ and costs[at]:
                span = belief.span(0.99)
                prober.narrowed(range(line[span[0] - 1].python + 1, line[span[-1]].python + 1))
            prober.run(line[at])
            if costs[at]:  # A build that works or fails does so for all the commits that share it.
                tallies, costs = [prober.seen(point) for point in line], []
            else:
                tallies[at] = prober.seen(line[at])

    def _fails(self, point: Point) -> bool | None:
        """None if it is untestable, or will not settle."""
        while (side := has_changed(tally := self.prober.seen(point), *self._rates)) is None:
            if tally.is_untestable or tally.runs >= _MAX_SIDE_RUNS or self.prober.cost(point) == inf:
                break
            self.prober.run(point)
        return side

    def _ends(self) -> Answer | None:
        if not ever_fails(self.prober, image(self.high)):
            return Answer("not-reproduced", evidence=[image(self.high)])
        ends = good, _ = self.start, image(self.high)
        while not ((tally := self.prober.seen(good)).bad or tally.good):
            if tally.is_untestable:
                return Answer("inconclusive", evidence=ends)
            self.prober.run(good)
        decision, belief = self._search(ends, [0.3, 0.7])
        if isinstance(decision, NoRise):
            return self._unchanged(ends, belief)
        if not decision.is_proved:
            return Answer("inconclusive", evidence=ends)
        self._rates, self.ends_differ = belief.rates, True
        return None

    def _unchanged(self, line: Sequence[Point], belief: Belief) -> Answer:
        # A flaky test can fail a few times in a row.
        while not (ever_passed := any(self.prober.seen(point).good for point in line)):
            if self.prober.seen(line[0]).runs >= _FAILURES_IN_A_ROW:
                break
            self.prober.run(line[0])
        return Answer("flaky" if ever_passed else "already-failing", (), (line[0], line[-1]), belief.chance[0])

    def _weights(self, line: Sequence[Point], steer: Callable[[int], bool] | None = None) -> list[float]:
        """A step along the line is as likely as the commits in it. A step with no commit changes the toolchain."""
        steps = [range(one.python + 1, other.python + 1) for one, other in pairwise(line)]
        total = sum(self.prober.prior[commit] for step in steps for commit in step)
        weights = [
            sum(self.prober.prior[commit] for commit in step) / total if step else _ENVIRONMENT for step in steps
        ]
        if steer:
            chosen = [steer(step[-1] if step else -1) for step in steps]
            mass = sum(weight for weight, is_chosen in zip(weights, chosen, strict=True) if is_chosen) or 1.0
            weights = [w / mass if is_chosen else w * _UNLIKELY for w, is_chosen in zip(weights, chosen, strict=True)]
        return [_NO_CHANGE, *weights]

    def _narrow_over_images(self) -> None:
        if not (stored := [commit for commit in self.prober.stored() if commit > self.low]):
            return
        line = [self.start, *map(image, (*stored, self.high))]
        while True:
            decision, _ = self._search(line, self._weights(line))
            if isinstance(decision, NoRise):
                return
            # An image costs little, so each later one is checked for a fix that did not last.
            later = range(len(line) - 2, decision.candidates[-1], -1)
            if (cured := next((at for at in later if self._fails(line[at]) is False), None)) is None:
                before, after = line[decision.candidates[0] - 1], line[decision.candidates[-1]]
                self.low, self.high = before.python, after.python
                self._image_low = self.low if before == image(self.low) else self._image_low
                return
            line = line[cured:]

    def _cross(self) -> None:
        """Learn which side broke, and search the Python side, on binaries that exist. This only steers."""
        low, high = self._image_low, self.high
        old_python_fails, new_python_fails = self._fails(Point(self.low, high)), self._fails(Point(high, low))
        if old_python_fails is False or (old_python_fails is None and new_python_fails):
            found = self._search_python(high if old_python_fails is False else low)
            if found and new_python_fails is False:  # It takes the new binaries too: they switched its path on.
                self._steer = lambda commit: commit >= found[0] and (commit in found or self.prober.native[commit])
            elif found:
                self._steer = found.__contains__
        elif new_python_fails is False or (new_python_fails is None and old_python_fails):
            self._steer = lambda commit: commit < 0 or self.prober.native[commit]

    def _search_python(self, binaries: int) -> range | None:
        start = self.low
        while True:
            line = [Point(commit, binaries) for commit in range(start, self.high + 1)]
            decision, _ = self._search(line, self._weights(line))
            if isinstance(decision, NoRise):
                return None
            found = range(start + decision.candidates[0], start + decision.candidates[-1] + 1)
            if not decision.is_proved:
                return found
            commit, undone = found[0], Point(self.high, self.high, undone=found[0])
            still_fails = self._fails(undone) if self.prober.may_undo(commit, self.high) else None
            # Undoing a commit also undoes its reland, so a cure by undoing does not rule out a revert.
            later = range(commit + 1, self.high) if still_fails else self._related(commit)
            cured = next((at for at in reversed(later) if self._fails(Point(at, binaries)) is False), None)
            if cured is None:
                if still_fails is False:
                    self.suspect = Answer("suspect", found, (image(self.high), undone))
                return found
            start = cured

    def _related(self, commit: int) -> list[int]:
        return [later for later in self.prober.related(commit) if later < self.high]

    def exact(self, commit: int) -> Point:
        """On binaries with the commit's own build inputs, and the bad image's toolchain."""
        native, low, high = self.prober.native, self._image_low, self.high
        if not any(native[commit + 1 : high + 1]):
            return Point(commit, high)
        built = next((at for at in range(commit, low, -1) if native[at]), low)
        if built == low and self.prober.same_toolchain(low, high):
            return Point(commit, low)
        return Point(commit, built, built_like=high)

    def _line(self) -> list[Point]:
        line = [self.exact(commit) for commit in range(self.low, self.high + 1)]
        if self.low != self._image_low:
            return line
        return [image(self.low), *line[self.prober.same_toolchain(self.low, self.high) :]]

    def exactly(self, may_compile: bool = True) -> Answer:
        """Only exact probes count here. Steering chooses the first ones, and then the plain prior has to agree."""
        while True:
            line = self._line()
            if self._steer and may_compile:
                self._search(line, self._weights(line, self._steer))
            decision, belief = self._search(line, self._weights(line), may_compile)
            if isinstance(decision, NoRise):
                return self._unchanged(line, belief)
            before, after = line[decision.candidates[0] - 1], line[decision.candidates[-1]]
            commits = range(before.python + 1, after.python + 1)
            if not decision.is_proved:
                return Answer("range", commits, (before, after))
            certainty = belief.chance[decision.candidates[0]]
            if not commits:
                return Answer("environment", (), (before, after), certainty)
            later = self._places_of_a_cure(after.python)
            if any(
                self.prober.cost(point) == inf or (not may_compile and point.built_like is not None)
                for point in later
                if not self.prober.seen(point).runs
            ):
                return Answer("range", range(after.python, self.high + 1), (before, after))
            cured = next((point for point in reversed(later) if self._fails(point) is False), None)
            if cured is None:
                return Answer("culprit", commits, (before, after), certainty)
            self.low, self._steer = cured.python, None

    def _places_of_a_cure(self, commit: int) -> list[Point]:
        """The break must last to the bad end. These are the later commits at which it may have been mended."""
        undone = Point(self.high, self.high, undone=commit)
        is_python = not self.prober.native[commit] and self.prober.may_undo(commit, self.high)
        still_fails = self._fails(undone) if is_python else None
        if still_fails is False:  # It is there at the bad end, but it may have been reverted and relanded.
            return [self.exact(at) for at in self._related(commit) if not self._fails(Point(at, self.high))]
        free = [at for at in range(commit + 1, self.high) if still_fails and self.exact(at).built_like is None]
        return [self.exact(at) for at in sorted({*free, *self._related(commit)})]

    def so_far(self) -> Answer:
        """When the budget has run out."""
        if not self.ends_differ:
            return Answer("inconclusive", range(self.low + 1, self.high + 1))
        line = self._line()
        span = believe(self._weights(line), [self.prober.seen(point) for point in line]).span()
        before, after = line[span[0] - 1], line[span[-1]]
        return Answer("range", range(before.python + 1, after.python + 1), (before, after))

    def best(self, answer: Answer) -> Answer:
        """A suspect says more than a range that holds it."""
        suspect = self.suspect
        return suspect if suspect and answer.verdict == "range" and suspect.commits[0] in answer.commits else answer

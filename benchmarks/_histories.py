"""Made-up histories for the real bisection to search, and plain bisection to compare it with."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations

from torchrepro.bisect.commits.points import Point
from torchrepro.bisect.failure.strategy import Answer, Investigation
from torchrepro.search.posterior import Tally

COMMITS = 60
COMPILE_COST = 300.0
OVERLAY_COST = 3.0


@dataclass
class History:
    """The test fails at the later rate when Python is from `python_break` on and binaries from `native_break` on.

    Only `fails` looks at the breaks and the rates, so the search learns of them by running the test and no other way.
    """

    rng: random.Random
    native: list[bool]
    python_break: int
    native_break: int
    rates: tuple[float, float]
    swap_works: bool = True
    unbuildable: frozenset[int] = frozenset()
    overlaps: frozenset[tuple[int, int]] = frozenset()  # Pairs of commits, older first, that change the same lines.
    tallies: dict[Point, Tally] = field(default_factory=dict)
    stored_tallies: dict[Point, Tally] = field(default_factory=dict)
    recorded: tuple[Tally, Tally] = (Tally(), Tally())
    built: set[int] = field(default_factory=set)
    runs: int = 0
    lanes: int = 1

    @property
    def culprit(self) -> int:
        return max(self.python_break, self.native_break)

    @property
    def prior(self) -> Sequence[float]:
        return [1.0] * len(self.native)

    def stored(self) -> Sequence[int]:
        return ()

    def same_toolchain(self, one: int, other: int) -> bool:
        return True

    def may_undo(self, commit: int, at: int) -> bool:
        return all(later > at for later in self.related(commit))

    def may_revert(self, commit: int, at: int) -> bool:
        return all(later > at for later in self.related(commit))

    def needs_compile(self, point: Point) -> bool:
        return point.is_compiled and point.binaries not in self.built

    def run_all(self, points: Sequence[Point]) -> None:
        for point in points:
            self.run(point)

    def run_anew(self, points: Sequence[Point]) -> Sequence[Tally]:
        raise NotImplementedError

    def changes_test(self, commit: int) -> bool:
        return False

    def related(self, commit: int) -> Sequence[int]:
        return sorted(later for earlier, later in self.overlaps if earlier == commit)

    def reverts(self, commits: range) -> Sequence[int]:
        return ()

    def explain(self, reason: str) -> None:
        pass

    def narrowed(self, before: Point, after: Point) -> None:
        pass

    def seen(self, point: Point) -> Tally:
        if point.built_like is not None and point.binaries in self.built and point.binaries in self.unbuildable:
            return Tally(untestable=2)
        return self.tallies.get(point, Tally())

    def remembered(self, point: Point) -> Tally:
        return self.stored_tallies.get(point, Tally())

    def forget(self) -> None:
        self.stored_tallies = {}

    def resume(self) -> None:
        """As a new process does: the builds stay, and the runs so far become stored verdicts."""
        for point, tally in self.tallies.items():
            self.stored_tallies[point] = self.remembered(point) + tally
        self.tallies, self.runs = {}, 0

    def cost(self, point: Point) -> float:
        if point.built_like is not None and point.binaries not in self.built:
            return COMPILE_COST
        return 0.0 if point in self.tallies else OVERLAY_COST

    def fails(self, point: Point) -> bool:
        is_broken = point.python >= self.python_break and point.binaries >= self.native_break
        is_undone = point.undone == self.python_break
        return self.rng.random() < self.rates[is_broken and not is_undone]

    def run(self, point: Point) -> None:
        if point.built_like is not None:
            self.built.add(point.binaries)
        self.runs += 1
        low, high = sorted((point.python, point.binaries))
        old = self.tallies.get(point, Tally())
        if not self.swap_works and any(self.native[low + 1 : high + 1]):
            self.tallies[point] = Tally(untestable=old.untestable + 1)
        else:
            failed = self.fails(point)
            self.tallies[point] = Tally(old.bad + failed, old.good + (not failed))


@dataclass(frozen=True)
class Case:
    rates: tuple[float, float] = (0.0, 1.0)
    switched_on: bool = False
    swap_fails: float = 0.0
    overlap: float = 0.0
    recorded: tuple[Tally, Tally] = (Tally(), Tally())

    def history(self, seed: int) -> History:
        rng = random.Random(seed)
        native = [False, *rng.sample([False, True] * (COMMITS // 2), COMMITS)]
        culprit = rng.randint(1, COMMITS)
        breaks = (0, culprit) if native[culprit] else (culprit, 0)
        while self.switched_on and not (0 < breaks[0] < breaks[1] and native[breaks[1]] and not native[breaks[0]]):
            breaks = (rng.randint(1, COMMITS), rng.randint(1, COMMITS))
        history = History(rng, native, *breaks, self.rates, swap_works=rng.random() >= self.swap_fails)
        history.recorded = self.recorded
        if self.overlap:
            pairs = combinations(range(1, COMMITS + 1), 2)
            history.overlaps = frozenset(pair for pair in pairs if rng.random() < self.overlap)
        return history


@dataclass(frozen=True)
class Moment:
    """An answer, and what had been spent when it was given."""

    answer: Answer
    compiles: int
    runs: int


def investigate(history: History) -> tuple[Moment, Moment]:
    """The first answer that a user sees, right or not, and the last."""
    investigation = Investigation(history)
    answer = investigation.without_compiling()
    early = answer or investigation.suspect
    first = early and Moment(early, len(history.built), history.runs)
    last = Moment(investigation.best(answer or investigation.exactly()), len(history.built), history.runs)
    return first or last, last


def unconfirmed(history: History) -> Answer | None:
    """What `--no-confirm` says before any compile."""
    investigation = Investigation(history, may_confirm=False)
    return investigation.without_compiling() or investigation.suspect


def plain_bisection(history: History) -> tuple[int, int]:
    """The commit that `git bisect run` blames, and its builds."""
    low, high, builds = 0, len(history.native) - 1, 0
    while high - low > 1:
        middle, builds = (low + high) // 2, builds + 1
        low, high = (low, middle) if history.fails(Point(middle, middle)) else (middle, high)
    return high, builds

"""Made-up histories for the real bisection to search, and plain bisection to compare it with."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from math import ceil, inf

from torchrepro.bisect.commits.points import Point
from torchrepro.bisect.failure.strategy import Answer, Investigation
from torchrepro.search.posterior import Tally

COMMITS = 60
COMPILE_COST = 300.0
OVERLAY_COST = 3.0
_FORKS = 8


@dataclass(frozen=True)
class Moment:
    """An answer, and what had been spent when it was given."""

    answer: Answer
    compiles: int
    runs: int


def _build_of(point: Point) -> tuple[int, int | None]:
    return point.binaries, point.reverted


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
    earlier_break: range = range(0)  # Its first commit broke the test too, and the one after it fixed that elsewhere.
    bad_imports: float = 0.0  # The share of imports after which every try fails, as with an unlucky hash seed.
    outage: range = range(0)  # The runs that fail wherever they are.
    lanes: int = 1
    tallies: dict[Point, Tally] = field(default_factory=dict)
    stored_tallies: dict[Point, Tally] = field(default_factory=dict)
    recorded: tuple[Tally, Tally] = (Tally(), Tally())
    built: set[tuple[int, int | None]] = field(default_factory=set)
    runs: int = 0
    rounds: int = 0  # Runs that are side by side count once.
    first_answer: Moment | None = None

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
        has_python = commit == self.python_break or not self.native[commit]
        return has_python and self.may_revert(commit, at)

    def may_revert(self, commit: int, at: int) -> bool:
        return all(later > at for later in self.related(commit))

    def changes_test(self, commit: int) -> bool:
        return False

    def related(self, commit: int) -> Sequence[int]:
        return sorted(later for earlier, later in self.overlaps if earlier == commit)

    def forward_fixes(self, commit: int) -> Sequence[int]:
        return ()

    def reverts(self, commits: range) -> Sequence[int]:
        return ()

    def undoings(self, commit: int) -> Sequence[int]:
        return ()

    def explain(self, reason: str) -> None:
        pass

    def announce(self, commit: int) -> None:
        self.first_answer = self.first_answer or self.moment(Answer("suspect", range(commit, commit + 1)))

    def moment(self, answer: Answer) -> Moment:
        return Moment(answer, len(self.built), self.runs)

    def narrowed(self, before: Point, after: Point) -> None:
        pass

    def seen(self, point: Point) -> Tally:
        if point.is_compiled and not self.needs_compile(point) and point.binaries in self.unbuildable:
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
        self.tallies, self.runs, self.first_answer = {}, 0, None

    def needs_compile(self, point: Point) -> bool:
        return point.is_compiled and _build_of(point) not in self.built

    def set_up(self, point: Point) -> bool:
        if self.cost(point) < inf and point.is_compiled:
            self.built.add(_build_of(point))
        return self.is_at_hand(point) and not self.seen(point).is_untestable

    def is_at_hand(self, point: Point) -> bool:
        return not self.needs_compile(point)

    def cost(self, point: Point) -> float:
        if self.needs_compile(point):
            return COMPILE_COST
        return 0.0 if point in self.tallies else OVERLAY_COST

    def _has(self, point: Point, commit: int, in_binaries: bool) -> bool:
        if in_binaries:
            return point.binaries >= commit != point.reverted
        return point.python >= commit and commit not in (point.undone, point.reverted)

    def fails(self, point: Point) -> bool:
        is_broken = self._has(point, self.python_break, False) and self._has(point, self.native_break, True)
        if self.earlier_break:
            start, fix = self.earlier_break.start, self.earlier_break.stop
            is_broken |= self._has(point, start, self.native[start]) and not self._has(point, fix, self.native[fix])
        return self.rng.random() < self.rates[is_broken]

    def _import_and_try(self, point: Point, tries: int) -> Tally:
        if point.is_compiled:
            self.built.add(_build_of(point))
        low, high = sorted((point.python, point.binaries))
        if not self.swap_works and any(self.native[low + 1 : high + 1]):
            result = Tally(untestable=1)
        else:
            is_bad_import = self.bad_imports and self.rng.random() < self.bad_imports
            runs = range(self.runs, self.runs + tries)
            bad = sum(self.fails(point) or bool(is_bad_import) or run in self.outage for run in runs)
            result = Tally(bad, tries - bad)
        self.runs += result.runs
        self.tallies[point] = self.tallies.get(point, Tally()) + result
        return result

    def run(self, point: Point) -> None:
        self.run_all([point])

    def run_all(self, points: Sequence[Point]) -> None:
        """Where the import matters, a test that has been flaky runs in forks, and each of them counts as a run."""
        self.rounds += ceil(len(points) / self.lanes)
        for point in points:
            forks = self.bad_imports and any(tally.is_mixed for tally in self.tallies.values())
            self._import_and_try(point, _FORKS if forks else 1)

    def run_anew(self, points: Sequence[Point]) -> Sequence[Tally]:
        self.rounds += ceil(len(points) / self.lanes)
        return [self._import_and_try(point, 1) for point in points]


@dataclass(frozen=True)
class Case:
    rates: tuple[float, float] = (0.0, 1.0)
    switched_on: bool = False
    swap_fails: float = 0.0
    overlap: float = 0.0
    recorded: tuple[Tally, Tally] = (Tally(), Tally())
    bad_imports: float = 0.0
    outage_starts: int = 0  # An outage of 1 to 30 runs starts at one of this many first runs.
    broke_before: bool = False
    lanes: int = 1

    def history(self, seed: int) -> History:
        rng = random.Random(seed)
        native = [False, *rng.sample([False, True] * (COMMITS // 2), COMMITS)]
        culprit = rng.randint(3 if self.broke_before else 1, COMMITS)
        breaks = (0, culprit) if native[culprit] else (culprit, 0)
        while self.switched_on and not (0 < breaks[0] < breaks[1] and native[breaks[1]] and not native[breaks[0]]):
            breaks = (rng.randint(1, COMMITS), rng.randint(1, COMMITS))
        history = History(rng, native, *breaks, self.rates, swap_works=rng.random() >= self.swap_fails)
        history.recorded, history.bad_imports, history.lanes = self.recorded, self.bad_imports, self.lanes
        if self.overlap:
            pairs = combinations(range(1, COMMITS + 1), 2)
            history.overlaps = frozenset(pair for pair in pairs if rng.random() < self.overlap)
        if self.outage_starts:
            start = rng.randrange(self.outage_starts)
            history.outage = range(start, start + rng.randint(1, 30))
        if self.broke_before:
            history.earlier_break = range(*sorted(rng.sample(range(1, culprit), 2)))
        return history


def investigate(history: History) -> tuple[Moment, Moment]:
    """The first answer that a user sees, right or not, and the last."""
    investigation = Investigation(history)
    answer = investigation.without_compiling()
    if investigation.suspect and not answer:
        history.announce(investigation.suspect.commits[0])
    last = history.moment(investigation.best(answer or investigation.exactly()))
    return history.first_answer or last, last


def unconfirmed(history: History) -> Answer | None:
    """What `--no-confirm` says before any compile."""
    investigation = Investigation(history)
    return investigation.without_compiling() or investigation.suspect


def plain_bisection(history: History) -> tuple[int, int]:
    """The commit that `git bisect run` blames, and its builds."""
    low, high, builds = 0, len(history.native) - 1, 0
    while high - low > 1:
        middle, builds = (low + high) // 2, builds + 1
        low, high = (low, middle) if history.fails(Point(middle, middle)) else (middle, high)
    return high, builds

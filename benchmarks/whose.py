"""How often crossing the ends picks the side that broke a test, and what the searches of that side then blame."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from statistics import fmean

from benchmarks._harness import Bench, Measurement
from benchmarks._histories import COMMITS, Case, History, Moment, investigate
from torchrepro.bisect.commits.points import Point, image
from torchrepro.bisect.repositories.sides import Corner, Sides, cross
from torchrepro.search.evidence import Oracle
from torchrepro.search.posterior import Tally

SEEDS = range(1000)
WRONG_BLAME = 1
INSTALL_COST = 20.0
PROJECT, TORCH = "project", "pytorch"
STEADY, HALF = (0.0, 1.0), (0.0, 0.5)


class ProjectHistory(History):
    """Its native commits take an install of the project, and no compile of PyTorch."""

    def cost(self, point: Point) -> float:
        return INSTALL_COST if self.needs_compile(point) else super().cost(point)


@dataclass(frozen=True)
class Break:
    """The test fails at the later rate where each of `sides` has its culprit."""

    sides: tuple[str, ...]
    rates: tuple[float, float] = STEADY
    is_native: bool | None = None  # Of PyTorch's culprit. With None it may be any commit.


BREAKS = {
    "The project": Break((PROJECT,)),
    "PyTorch's Python": Break((TORCH,), is_native=False),
    "PyTorch's C++": Break((TORCH,), is_native=True),
    "Only together": Break((PROJECT, TORCH)),
}
CASES = {
    **{f"{name}, always": one for name, one in BREAKS.items()},
    **{f"{name}, 50%": replace(one, rates=HALF) for name, one in BREAKS.items()},
    "30% everywhere": Break((), (0.3, 0.3)),
    "50% everywhere": Break((), (0.5, 0.5)),
}


@dataclass
class Corners(Oracle[Corner]):
    """The two ends of the project on the two ends of PyTorch."""

    case: Break
    rng: random.Random
    tallies: dict[Corner, Tally] = field(default_factory=dict)

    def rate(self, corner: Corner) -> float:
        is_new = {PROJECT: corner.has_new_project, TORCH: corner.has_new_torch}
        return self.case.rates[all(is_new[side] for side in self.case.sides)]

    def seen(self, point: Corner) -> Tally:
        return self.tallies.get(point, Tally())

    def narrowed(self, before: Corner, after: Corner) -> None:
        pass

    def run(self, point: Corner) -> None:
        has_failed = self.rng.random() < self.rate(point)
        self.tallies[point] = self.seen(point) + Tally(int(has_failed), int(not has_failed))


@dataclass(frozen=True)
class Outcome:
    truth: dict[str, int]  # Each side's culprit, if it has one.
    sides: Sides
    found: dict[str, Moment]  # For each side that was searched.
    crossing_runs: int

    @property
    def has_right_side(self) -> bool:
        """Whether what the user is told before any search is true. With no culprit, nothing should be said."""
        if not self.truth:
            return not self.sides.said
        return bool(self.sides.said) and self.found.keys() == self.truth.keys()

    @property
    def is_right(self) -> bool:
        answers = {side: moment.answer for side, moment in self.found.items()}
        if not self.truth:
            return {answer.verdict for answer in answers.values()} == {"flaky"}
        named = {side: (answer.verdict, list(answer.commits)) for side, answer in answers.items() if answer.commits}
        return named == {side: ("culprit", [commit]) for side, commit in self.truth.items()}

    @property
    def blames_wrongly(self) -> bool:
        named = ((side, moment.answer.commits) for side, moment in self.found.items())
        return any(commits and self.truth.get(side) not in commits for side, commits in named)

    @property
    def compiles(self) -> int:
        return self.found[TORCH].compiles if TORCH in self.found else 0

    @property
    def runs(self) -> int:
        return self.crossing_runs + sum(moment.runs for moment in self.found.values())


def _history(rng: random.Random, is_native: bool | None = None) -> History:
    while True:
        history = Case().history(rng.getrandbits(64))
        if is_native in (None, history.native[history.culprit]):
            return history


def _between(corners: Corners, good: Corner, bad: Corner, history: History) -> Moment:
    """Search one side. The project's ends are the images of two corners, so their runs count in its search too."""
    history.rates = corners.rate(good), corners.rate(bad)
    if isinstance(history, ProjectHistory):
        ends = {image(0): corners.seen(good), image(COMMITS): corners.seen(bad)}
        history.tallies = {point: tally for point, tally in ends.items() if tally.runs}
    return investigate(history)[1]


def search(case: Break, seed: int) -> Outcome:
    """Cross the ends, and search each side that this picks with the other held at its corner, as `WhoseSearch` does."""
    rng = random.Random(seed)
    histories = {PROJECT: ProjectHistory(**vars(_history(rng))), TORCH: _history(rng, case.is_native)}
    corners = Corners(case, rng)
    sides = cross(corners, has_old_torch=True)
    ends = {}
    if sides.project_at:
        ends[PROJECT] = sides.project_at._replace(has_new_project=False), sides.project_at
    if sides.torch_at:
        ends[TORCH] = sides.torch_at._replace(has_new_torch=False), sides.torch_at
    crossing_runs = sum(tally.runs for tally in corners.tallies.values())
    found = {side: _between(corners, *pair, histories[side]) for side, pair in ends.items()}
    return Outcome({side: histories[side].culprit for side in case.sides}, sides, found, crossing_runs)


def _percent(outcomes: list[Outcome], holds: Callable[[Outcome], bool]) -> float:
    return 100 * fmean(map(holds, outcomes))


def measure(bench: Bench) -> Iterator[Measurement]:
    for name, case in CASES.items():
        outcomes = [search(case, seed) for seed in SEEDS]
        wrong_side = _percent(outcomes, lambda one: not one.has_right_side)
        basis = f"{fmean(one.crossing_runs for one in outcomes):.0f} test runs"
        yield Measurement(f"{name}: side not right", wrong_side, 0 if case.rates == STEADY else None, "%", basis)
        yield Measurement(f"{name}: wrong blame", _percent(outcomes, lambda one: one.blames_wrongly), WRONG_BLAME, "%")
        basis = f"{fmean(one.runs for one in outcomes):.0f} test runs in all"
        yield Measurement(f"{name}: not right", _percent(outcomes, lambda one: not one.is_right), None, "%", basis)
        compiles = [one.compiles for one in outcomes]
        basis = f"{sum(compiles)} in all, in {sum(map(bool, compiles))} of {len(outcomes)} histories"
        limit = 0 if case.sides == (PROJECT,) else None
        yield Measurement(f"{name}: compiles of PyTorch", fmean(compiles), limit, "compiles", basis)

"""Run a test until a question is settled: which side of the break a point is on, or where a line of them breaks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import inf

from torchrepro.bisect.points import Point, Prober, commits_between
from torchrepro.bisect.search import MAX_RUNS, Belief, NoRise, Probe, Rise, Tally, believe, decide, has_changed

TOOLCHAIN = -1  # Among commits, it stands for a step that changes the toolchain alone.
_TOOLCHAIN_WEIGHT = 1.0  # Against 1 for all the commits together.
_NO_CHANGE_WEIGHT = 0.02
_UNLIKELY = 0.003  # What steering leaves to the commits that it points away from, in all.
_MAX_SIDE_RUNS = 120


def prior_along(prober: Prober, line: Sequence[Point], favoured: Collection[int] = ()) -> list[float]:
    """The weight of "no change", and of each step along the line: a step is as likely as the commits in it."""
    steps = [commits_between(before, after) for before, after in pairwise(line)]
    total = sum(prober.prior[commit] for step in steps for commit in step)
    weights = [sum(prober.prior[commit] for commit in step) / total if step else _TOOLCHAIN_WEIGHT for step in steps]
    if favoured:
        weights = _steered(weights, [(step[-1] if step else TOOLCHAIN) in favoured for step in steps])
    return [_NO_CHANGE_WEIGHT, *weights]


def even_prior(line: Sequence[Point]) -> list[float]:
    steps = len(line) - 1
    return [_NO_CHANGE_WEIGHT, *[1 / steps] * steps]


def _steered(weights: Sequence[float], favoured: Sequence[bool]) -> list[float]:
    """The favoured steps share nearly all the weight. The rest keep a little, since steering can be wrong."""
    steps = list(zip(weights, favoured, strict=True))
    favoured_total = sum(weight for weight, is_favoured in steps if is_favoured)
    return [weight / favoured_total if is_favoured else weight * _UNLIKELY for weight, is_favoured in steps]


def points_around(line: Sequence[Point], steps: range) -> tuple[Point, Point]:
    """Step k leads from point k - 1 to point k."""
    return line[steps[0] - 1], line[steps[-1]]


@dataclass
class Evidence:
    """The runs of this bisection, and with `remembers` also those that earlier ones stored."""

    prober: Prober
    remembers: bool = False
    has_remembered: bool = False  # Then what it has found may be stale.

    def tally(self, point: Point) -> Tally:
        seen = self.prober.seen(point)
        if not self.remembers or seen.is_untestable:  # No old pass makes it worth running again.
            return seen
        remembered = self.prober.remembered(point)
        self.has_remembered |= remembered.runs > 0
        return seen + remembered

    def cost(self, point: Point, may_compile: bool) -> float:
        # A point that has been run has its binaries.
        if point.is_compiled and not may_compile and not self.tally(point).runs:
            return inf
        return self.prober.cost(point)

    def fails(self, point: Point, rates: tuple[float, float]) -> bool | None:
        """Whether it fails at the later of the two rates. None if it is untestable, or will not settle."""
        while True:
            tally = self.tally(point)
            side = has_changed(tally, *rates)
            is_hopeless = tally.is_untestable or tally.runs >= _MAX_SIDE_RUNS
            if side is not None or is_hopeless or self.prober.cost(point) == inf:
                return side
            self.prober.run(point)

    def search(
        self, line: Sequence[Point], prior: Sequence[float], may_compile: bool = True, announces: bool = True
    ) -> tuple[Rise | NoRise, Belief]:
        tallies, costs = self._survey(line, may_compile)
        # Stored runs pile up with each resume, and must not use up the patience of this one.
        stored_runs = sum(tally.runs for tally in tallies) - sum(self.prober.seen(point).runs for point in line)
        while True:
            belief = believe(prior, tallies)
            decision = decide(belief, tallies, costs, MAX_RUNS + stored_runs)
            if not isinstance(decision, Probe):
                return decision, belief
            at = decision.position
            needs_setting_up = costs[at] > 0
            if needs_setting_up and announces:
                self.prober.narrowed(commits_between(*points_around(line, belief.candidates(0.99))))
            self.prober.run(line[at])
            tally = self.tally(line[at])
            # A build that works, fails or is found unfit to be run does so for all the commits that share it.
            if needs_setting_up or tally.runs <= tallies[at].runs:
                tallies, costs = self._survey(line, may_compile)
            else:
                tallies[at] = tally

    def _survey(self, line: Sequence[Point], may_compile: bool) -> tuple[list[Tally], list[float]]:
        return [self.tally(point) for point in line], [self.cost(point, may_compile) for point in line]

"""Run a check until a question is settled: which side of the change a point is on, or where along an axis it lies.

A check is steady until it has both passed and failed at one point. While it is, a question may be settled at less than
certainty, since the runs of later questions add to its own. Once it is seen to be flaky, each one runs to certainty.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import inf
from typing import Generic, Protocol, TypeVar

from torchrepro.search.posterior import (
    CERTAIN,
    MAX_RUNS,
    RISES,
    Belief,
    Grid,
    NoRise,
    Rise,
    Tally,
    believe,
    decide,
    has_changed,
    learn,
)

P = TypeVar("P", bound=Hashable)
_Probed = TypeVar("_Probed", bound=Hashable, contravariant=True)
_MAX_SIDE_RUNS = 120
SURE_OF_A_SIDE = 0.995
_WORTH_A_LANE = 0.015  # The least chance of either result, for a run that only fills a lane.
_SHOWN = 0.5  # The confidence of a range that is only shown as progress.


@dataclass(frozen=True)
class Axis(Generic[P]):
    """Places to run a check, from the good end to the bad one. Step k leads from point k - 1 to point k."""

    points: Sequence[P]
    weights: Sequence[float] = ()  # How likely each step is to hold the change. Empty if all are alike.
    no_change: float = 0.02  # The weight of no change at all, against about 1 for all the steps together.
    closed: Collection[P] = ()  # Points that must not be set up, as when compiles are left for later.

    @property
    def prior(self) -> list[float]:
        steps = len(self.points) - 1
        return [self.no_change, *(self.weights or [1 / steps] * steps)]

    def around(self, steps: range) -> tuple[P, P]:
        """Return the point before these steps, and the point after them."""
        return self.points[steps[0] - 1], self.points[steps[-1]]


class Oracle(Protocol[_Probed]):
    """Runs one check at any point, and says how it went."""

    def seen(self, point: _Probed) -> Tally:
        """Count the runs of this search at a point. Only they are evidence."""

    def remembered(self, point: _Probed) -> Tally:
        """Count the runs that earlier searches stored. They only guide."""
        return Tally()

    def cost(self, point: _Probed) -> float:
        """Estimate what it takes to set a point up, in runs. Infinite where that cannot be done."""
        return 0.0

    def run(self, point: _Probed) -> None:
        """Run the check at a point, once or more."""

    @property
    def lanes(self) -> int:
        """How many points `run_all` can run side by side."""
        return 1

    def is_at_hand(self, point: _Probed) -> bool:
        """Whether a point is so cheap to set up that a spare lane may try it on the chance."""
        return self.cost(point) == 0

    def run_all(self, points: Sequence[_Probed]) -> None:
        """Run the check at each of these points, which may repeat."""
        for point in points:
            self.run(point)

    def narrowed(self, before: _Probed, after: _Probed) -> None:
        """Tell the oracle that the change is most likely between these two. It is called before and after each run."""


@dataclass(frozen=True)
class Boundary(Generic[P]):
    """The last point that is known to be good, and the first that is known to be bad."""

    before: P
    after: P
    is_proved: bool  # They are neighbours, and each was seen on its side.
    certainty: float


def _between_runs(steps: range, tallies: Sequence[Tally]) -> range:
    """Widen a range to the nearest points that have been run, so that only a result moves it."""
    run = [at for at, tally in enumerate(tallies) if tally.telling]
    before = max((at for at in run if at < steps[0]), default=0)
    after = min((at for at in run if at >= steps[-1]), default=len(tallies) - 1)
    return range(before + 1, after + 1)


@dataclass
class Evidence(Generic[P]):
    """Asks questions of one check. It counts the runs of this search, and with `remembers` the stored ones too.

    One check has one pair of failure rates, so each question starts with what the others have shown of them.
    """

    oracle: Oracle[P]
    remembers: bool = False
    has_remembered: bool = False  # A stored run has been counted, so it may be what misled the search.
    # Runs from elsewhere, before and after the change. They tell of the failure rates, and never of a point's side.
    recorded: tuple[Tally, Tally] = (Tally(), Tally())
    answered: list[Axis[P]] = field(default_factory=list)  # An axis of one point asked for that point's side.

    def tally(self, point: P) -> Tally:
        """Count the runs at a point, with the stored ones if it `remembers`."""
        seen = self.oracle.seen(point)
        if not self.remembers or seen.is_untestable:  # No old pass makes it worth running again.
            return seen
        remembered = self.oracle.remembered(point)
        self.has_remembered |= remembered.runs > 0
        return seen + remembered

    @property
    def is_steady(self) -> bool:
        """Whether no point has both failed and passed so far."""
        tallies = (self.tally(point) for axis in self.answered for point in axis.points)
        return not any(tally.is_mixed for tally in (*self.recorded, *tallies))

    def _rates(self, asked: Collection[P]) -> Grid:
        """Learn the failure rates from the runs at all other points. Each counts once, on its latest axis."""
        grid, counted = learn(RISES, [1.0], self.recorded), set(asked)
        for axis in sorted(self.answered, key=lambda axis: len(axis.points) > 1)[::-1]:
            tallies = [Tally() if point in counted else self.tally(point) for point in axis.points]
            counted.update(axis.points)
            if len(tallies) == 1:
                grid = learn(grid, [0.5, 0.5], [Tally(), *tallies, Tally()])
            else:
                grid = learn(grid, axis.prior[1:], tallies)
        return grid

    def belief(self, axis: Axis[P]) -> Belief:
        """Weigh the steps of an axis by the runs so far, running nothing."""
        return believe(axis.prior, [self.tally(point) for point in axis.points], self._rates(axis.points))

    def fails(self, point: P, certainty: float = SURE_OF_A_SIDE) -> bool | None:
        """Run a point until it is known whether it is on the bad side. None if it is untestable, or will not settle."""
        rates = self._rates([point])
        if not self.is_steady:
            certainty = max(certainty, SURE_OF_A_SIDE)
        self.answered.append(Axis([point]))
        while True:
            tally = self.tally(point)
            side = has_changed(tally, rates, max(certainty, SURE_OF_A_SIDE) if tally.is_mixed else certainty)
            is_hopeless = tally.is_untestable or tally.runs >= _MAX_SIDE_RUNS
            if side is not None or is_hopeless or self.oracle.cost(point) == inf:
                return side
            is_slow_to_settle = tally.runs and (tally.is_mixed or not self.is_steady)
            self.oracle.run_all([point] * (self.oracle.lanes if is_slow_to_settle else 1))

    def locate(self, axis: Axis[P], certainty: float = CERTAIN) -> Boundary[P] | None:
        """Run points until the change is placed. Returns None if the check fails equally often all along the axis.

        A `certainty` below the default holds only while the check is steady.
        """
        points, rates = axis.points, self._rates(axis.points)
        certainty = certainty if self.is_steady else CERTAIN
        tallies, costs = self._survey(axis)
        # Stored runs pile up with each resume, and must not count against this one's limit.
        stored_runs = sum(tally.runs for tally in tallies) - sum(self.oracle.seen(point).runs for point in points)
        while True:
            belief = believe(axis.prior, tallies, rates)
            certainty = CERTAIN if any(tally.is_mixed for tally in tallies) else certainty
            decision = decide(belief, tallies, costs, MAX_RUNS + stored_runs, certainty)
            if isinstance(decision, NoRise):
                return None
            if isinstance(decision, Rise):
                before, after = axis.around(decision.candidates)
                self.oracle.narrowed(before, after)
                self.answered.append(axis)
                return Boundary(before, after, decision.is_proved, belief.chance_of(decision.candidates))
            self.oracle.narrowed(*axis.around(_between_runs(belief.candidates(_SHOWN), tallies)))
            chosen = self._side_by_side(axis, decision.position, belief, tallies)
            self.oracle.run_all([points[at] for at in chosen])
            after_runs = {at: self.tally(points[at]) for at in chosen}
            # A build that works, fails or is found unfit to be run does so for all the points that share it.
            if any(costs[at] > 0 or tally.runs <= tallies[at].runs for at, tally in after_runs.items()):
                tallies, costs = self._survey(axis)
            else:
                tallies = [after_runs.get(at, tally) for at, tally in enumerate(tallies)]

    def _side_by_side(self, axis: Axis[P], best: int, belief: Belief, tallies: Sequence[Tally]) -> list[int]:
        """Fill the lanes, given the best position for one run. A steady check cuts what is left into equal shares."""
        lanes, oracle = self.oracle.lanes, self.oracle
        if lanes == 1 or not oracle.is_at_hand(axis.points[best]):
            return [best]
        if tallies[best].runs:
            return [best] * (lanes if any(tally.is_mixed for tally in tallies) else 1)
        risen = [0.0, *accumulate(belief.chance[1:])]
        spare = [
            at
            for at, point in enumerate(axis.points)
            if _WORTH_A_LANE < risen[at] / risen[-1] < 1 - _WORTH_A_LANE and not tallies[at].runs
            if point not in axis.closed and oracle.is_at_hand(point)
        ]
        cuts = (risen[-1] * lane / (lanes + 1) for lane in range(1, lanes + 1))
        return sorted({min([best, *spare], key=lambda at: abs(risen[at] - cut)) for cut in cuts})

    def _survey(self, axis: Axis[P]) -> tuple[list[Tally], list[float]]:
        """Return the tally and the cost of each point."""
        tallies = [self.tally(point) for point in axis.points]
        costs = [
            inf if point in axis.closed and not tally.runs else self.oracle.cost(point)  # One that ran is set up.
            for point, tally in zip(axis.points, tallies, strict=True)
        ]
        return tallies, costs

"""Run a check until a question is settled: which side of the change a point is on, or where an axis changes."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Generic, Protocol, TypeVar

from torchrepro.search.posterior import (
    CERTAIN,
    MAX_RUNS,
    RISES,
    Belief,
    Grid,
    NoRise,
    Probe,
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
_SHOWN = 0.5  # How sure a range is that is only shown.


@dataclass(frozen=True)
class Axis(Generic[P]):
    """Places to run a check, from the good end to the bad one. Step k leads from point k - 1 to point k."""

    points: Sequence[P]
    weights: Sequence[float] = ()  # How likely each step is to hold the change. Empty if all are alike.
    no_change: float = 0.02  # Against about 1 for all the steps together.
    closed: Collection[P] = ()  # Not to be set up now.

    @property
    def prior(self) -> list[float]:
        steps = len(self.points) - 1
        return [self.no_change, *(self.weights or [1 / steps] * steps)]

    def around(self, steps: range) -> tuple[P, P]:
        return self.points[steps[0] - 1], self.points[steps[-1]]


class Oracle(Protocol[_Probed]):
    """Runs one check at any point, and says how it went."""

    def seen(self, point: _Probed) -> Tally:
        """The runs of this search. Only they are evidence."""

    def remembered(self, point: _Probed) -> Tally:
        """The runs that earlier searches stored. They only steer."""
        return Tally()

    def cost(self, point: _Probed) -> float:
        """Of setting it up, in runs. Infinite where that cannot be done."""
        return 0.0

    def run(self, point: _Probed) -> None:
        """Once or more."""

    def narrowed(self, before: _Probed, after: _Probed) -> None:
        """Before and after each run of a search: the change is most likely between these two."""


@dataclass(frozen=True)
class Boundary(Generic[P]):
    """The last point that is known to be good, and the first that is known to be bad."""

    before: P
    after: P
    is_proved: bool  # They are neighbours, and each was seen on its side.
    certainty: float


def _between_runs(steps: range, tallies: Sequence[Tally]) -> range:
    """Widened to the nearest points that have been run, so that only a result moves the range."""
    run = [at for at, tally in enumerate(tallies) if tally.telling]
    before = max((at for at in run if at < steps[0]), default=0)
    after = min((at for at in run if at >= steps[-1]), default=len(tallies) - 1)
    return range(before + 1, after + 1)


@dataclass
class Evidence(Generic[P]):
    """The runs of this search, and with `remembers` also those in the journal of earlier ones.

    One check has one pair of failure rates, so each question starts with what the others have shown of them.
    """

    oracle: Oracle[P]
    remembers: bool = False
    has_remembered: bool = False  # Then what it has found may be stale.
    recorded: tuple[Tally, Tally] = (Tally(), Tally())  # Elsewhere, before and after the change. Only the rates use it.
    answered: list[Axis[P]] = field(default_factory=list)  # An axis of one point asked for that point's side.

    def tally(self, point: P) -> Tally:
        seen = self.oracle.seen(point)
        if not self.remembers or seen.is_untestable:  # No old pass makes it worth running again.
            return seen
        remembered = self.oracle.remembered(point)
        self.has_remembered |= remembered.runs > 0
        return seen + remembered

    @property
    def is_steady(self) -> bool:
        """No point has both failed and passed so far."""
        tallies = (self.tally(point) for axis in self.answered for point in axis.points)
        return not any(tally.is_mixed for tally in (*self.recorded, *tallies))

    def _rates(self, asked: Collection[P]) -> Grid:
        """From the runs at all other points. Each is counted once, with the latest line that holds it."""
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
        """From the runs so far."""
        return believe(axis.prior, [self.tally(point) for point in axis.points], self._rates(axis.points))

    def fails(self, point: P, certainty: float = SURE_OF_A_SIDE) -> bool | None:
        """Whether it is on the bad side. None if it is untestable, or will not settle."""
        rates, certainty = self._rates([point]), certainty if self.is_steady else max(certainty, SURE_OF_A_SIDE)
        self.answered.append(Axis([point]))
        while True:
            tally = self.tally(point)
            side = has_changed(tally, rates, max(certainty, SURE_OF_A_SIDE) if tally.is_mixed else certainty)
            is_hopeless = tally.is_untestable or tally.runs >= _MAX_SIDE_RUNS
            if side is not None or is_hopeless or self.oracle.cost(point) == inf:
                return side
            self.oracle.run(point)

    def locate(self, axis: Axis[P], certainty: float = CERTAIN) -> Boundary[P] | None:
        """None if the check fails equally often all along the axis. A lower `certainty` holds while it is steady."""
        points, rates = axis.points, self._rates(axis.points)
        certainty = certainty if self.is_steady else CERTAIN
        tallies, costs = self._survey(axis)
        # Stored runs pile up with each resume, and must not use up the patience of this one.
        stored_runs = sum(tally.runs for tally in tallies) - sum(self.oracle.seen(point).runs for point in points)
        while True:
            belief = believe(axis.prior, tallies, rates)
            certainty = CERTAIN if any(tally.is_mixed for tally in tallies) else certainty
            decision = decide(belief, tallies, costs, MAX_RUNS + stored_runs, certainty)
            if isinstance(decision, NoRise):
                return None
            likely = (
                _between_runs(belief.candidates(_SHOWN), tallies)
                if isinstance(decision, Probe)
                else decision.candidates
            )
            self.oracle.narrowed(*axis.around(likely))
            if not isinstance(decision, Probe):
                self.answered.append(axis)
                return Boundary(
                    *axis.around(decision.candidates), decision.is_proved, belief.chance_of(decision.candidates)
                )
            at = decision.position
            self.oracle.run(points[at])
            tally = self.tally(points[at])
            # A build that works, fails or is found unfit to be run does so for all the points that share it.
            if costs[at] > 0 or tally.runs <= tallies[at].runs:
                tallies, costs = self._survey(axis)
            else:
                tallies[at] = tally

    def _survey(self, axis: Axis[P]) -> tuple[list[Tally], list[float]]:
        tallies = [self.tally(point) for point in axis.points]
        costs = [
            inf if point in axis.closed and not tally.runs else self.oracle.cost(point)  # One that ran is set up.
            for point, tally in zip(axis.points, tallies, strict=True)
        ]
        return tallies, costs

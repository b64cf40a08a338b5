"""Run the part of a build that failed on the commits that a search asks for, and judge each run by its error.

A commit is bad only with the bad end's own error. With another it cannot be judged, since one error can hide the next.
Every result is stored at once, to guide the same command when it goes on. The budget counts each commit once.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Literal

from msgspec import Struct

from torchrepro.bisect.commits.builder import BisectBudget
from torchrepro.images.target import Ending, TargetBuilder
from torchrepro.probe.journal import Journal
from torchrepro.results.build_failure import BuildFailure, Part, error_line, gist
from torchrepro.search.evidence import Oracle
from torchrepro.search.posterior import Tally
from torchrepro.upstream.buildinputs import is_build_input
from torchrepro.util.text import first_line

_TALLIES = {
    "passed": Tally(good=1),
    "failed": Tally(bad=1),
    "other": Tally(untestable=2),  # A compiler would say the same again, so one run counts as the two that it takes.
}


class Tried(Struct, frozen=True):
    """One run at a commit."""

    sought: BuildFailure
    result: Literal["passed", "failed", "other"]
    error: str = ""  # Of another error, in one line.


class Unsteady(Exception):
    """One commit has both built and failed, so no comparison of two means anything."""


@dataclass
class BuildProber(Oracle[str]):
    """The oracle and the witness of one build's search. Its points are commits."""

    builder: TargetBuilder
    budget: BisectBudget
    journal: Journal[Tried]
    bad: str
    ends: set[str]  # They cost no compile of the budget.
    sought: BuildFailure | None = None
    tried: dict[str, list[Tried]] = field(default_factory=lambda: defaultdict(list))
    _spares: dict[str, list[Ending]] = field(default_factory=lambda: defaultdict(list))
    _spares_of: Part | None = None
    _paid: set[str] = field(default_factory=set)
    _pairs: dict[frozenset[str], int] = field(default_factory=lambda: defaultdict(int))

    def seen(self, point: str) -> Tally:
        return sum((_TALLIES[one.result] for one in self.tried.get(point, ())), Tally())

    def remembered(self, point: str) -> Tally:
        earlier = self.journal.earlier.get(point, [])[-1:]
        if point in self.tried or not (earlier and self.sought):
            return Tally()
        then = earlier[0].sought
        is_same = then.part == self.sought.part and gist(then.error) == gist(self.sought.error)
        return _TALLIES[earlier[0].result] if is_same else Tally()

    def _is_paid(self, point: str) -> bool:
        return point in self.ends or point in self._paid or point in self.journal.earlier

    def can_afford(self, points: Sequence[str]) -> bool:
        return self.budget.compiles + sum(not self._is_paid(point) for point in set(points)) <= self.budget.max_compiles

    def cost(self, point: str) -> float:
        if self._is_paid(point):
            return 0.0
        return 1.0 if self.can_afford([point]) else inf

    def narrowed(self, before: str, after: str) -> None:
        self.builder.context.progress.pin(f"The build probably broke after {before[:12]}, and by {after[:12]}")

    def endings(self, part: Part, points: Sequence[str], spares: Sequence[str] = ()) -> list[Ending]:
        """Run a part at each point, without judging it. `spares` are run too where idle cores can take them."""
        if part != self._spares_of:
            self._spares.clear()
            self._spares_of = part
        if all(len(self._spares[point]) >= points.count(point) for point in points):
            return [self._spares[point].pop(0) for point in points]
        self.budget.check_time()
        endings = self.builder.build(part, points, spares if self.can_afford([*points, *spares]) else ())
        ran = [*points, *spares][: len(endings)]
        for point in ran:
            self.budget.compiles += not self._is_paid(point)
            self._paid.add(point)
        self.budget.probes += len(ran)
        for point, ending in zip(spares, endings[len(points) :], strict=False):
            self._spares[point].append(ending)
        return endings[: len(points)]

    def judge(self, point: str, ending: Ending) -> Tally:
        """Count a run for or against the error that is sought."""
        assert self.sought
        if ending.is_absent and self._may_show_elsewhere(point):
            self.budget.check_time()
            (ending,) = self.builder.build(Part("build"), [point])
        if ending.failure is None:
            tried = Tried(self.sought, "passed")
        elif ending.has(self.sought.error):
            tried = Tried(self.sought, "failed")
        else:
            tried = Tried(self.sought, "other", first_line(error_line(ending.failure.error)))
        self.tried[point].append(tried)
        self.journal.add(point, tried)
        if self.seen(point).is_mixed:
            raise Unsteady(point)
        return _TALLIES[tried.result]

    def _may_show_elsewhere(self, point: str) -> bool:
        """Whether a commit that lacks the target could have the error in another, which only a whole build shows.

        It cannot if the error is in a source file that came later, and cannot have been renamed from one that it has.
        """
        assert self.sought
        diff = self.builder.context.mirror.diff(point, self.bad)
        place = BuildFailure(Part("build"), error_line(self.sought.error))
        added = place.named_among([path for path, change in diff.items() if change.before is None])
        return not added or any(change.after is None and is_build_input(path) for path, change in diff.items())

    def run(self, point: str) -> None:
        assert self.sought
        self.judge(point, *self.endings(self.sought.part, [point]))

    def run_anew(self, points: Sequence[str]) -> Sequence[Tally]:
        assert self.sought
        pair = frozenset(points)
        self._pairs[pair] += 1
        # Once the first pair has gone as expected, a steady failure needs exactly these three more.
        spares = [*points, *points[::-1]] if self._pairs[pair] == 2 == len(points) else []
        endings = self.endings(self.sought.part, points, spares)
        return [self.judge(point, ending) for point, ending in zip(points, endings, strict=True)]

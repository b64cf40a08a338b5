"""Price the compile of each commit of a range, from where the kept tree stands and what the compiler cache holds.

Many of PyTorch's native commits rebuild one object or none, and a few rebuild nearly all. So a search that knows the
prices crosses the dear commits as seldom as it can. They are estimates, and only ever choose what to compile next.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from operator import or_
from statistics import fmean

from torchrepro.images.build_graph import BuildGraph, Jobs, union

_RUN_SECONDS = 7.0  # Of one test case, nearly all of it imports.
_FIXED_SECONDS = 10.0  # To check a commit out, start ninja, and make and verify an image.
_WHOLE_BUILD_SECONDS = 150.0  # To configure, and to pack and install a wheel.
_HIT = 0.1  # What an object from the compiler cache takes, as a share of compiling it.


@dataclass(frozen=True)
class Standing:
    """Where the kept tree stands, and where it has been. A position is a commit's number in the range."""

    position: int
    edited: frozenset[str] = frozenset()  # The files in which it differs from the commit at that position.
    cached: frozenset[int] = frozenset()  # The positions whose objects are in the compiler cache.


@dataclass
class Work:
    """What a tree has to do to move between the commits of one range."""

    graph: BuildGraph
    paths: Sequence[Collection[str]]  # For each position, the build inputs that the step to it changes.
    regenerates: bool  # A code generator that runs rewrites all of its outputs, and otherwise none.
    _from: dict[int, list[Jobs]] = field(default_factory=dict)
    _edits: dict[frozenset[str], Jobs] = field(default_factory=dict)

    @cached_property
    def _steps(self) -> list[Jobs]:
        return self.graph.rebuilt(self.paths, self.regenerates)

    def _between(self, start: int, end: int, reverted: int | None) -> Jobs:
        """Find the jobs whose inputs differ between two positions. The second may have a commit taken out."""
        if reverted is not None:
            low, high = sorted((start, end))
            return union(self._steps[at] for at in {*range(low + 1, high + 1)} ^ {reverted})
        if start not in self._from:
            back, forward = accumulate(self._steps[start:0:-1], or_), accumulate(self._steps[start + 1 :], or_)
            self._from[start] = [*list(back)[::-1], 0, *forward]
        return self._from[start][end]

    def to(self, standing: Standing, position: int, reverted: int | None = None) -> tuple[Jobs, Jobs]:
        """Find the jobs that ninja runs to get to a position, and the objects among them that the cache lacks."""
        if standing.edited not in self._edits:
            (self._edits[standing.edited],) = self.graph.rebuilt([standing.edited], self.regenerates)
        jobs = self._between(standing.position, position, reverted) | self._edits[standing.edited]
        missing = jobs & self.graph.objects
        for cached in standing.cached:
            missing &= self._between(cached, position, reverted)
        return jobs, missing


class Prices:
    """The prices of one range's compiles, with `at_once` compilers side by side."""

    def __init__(
        self, graph: BuildGraph, paths: Sequence[Collection[str]], is_incremental: Sequence[bool], at_once: int
    ) -> None:
        self._graph, self._is_incremental, self._at_once = graph, is_incremental, at_once
        self._whole_builds = list(accumulate(int(not one) for one in is_incremental))
        self._works = [Work(graph, paths, regenerates) for regenerates in (False, True)]

    def of(self, standing: Standing, position: int, reverted: int | None = None) -> float:
        """Estimate a compile, in test runs. Generated code is priced halfway between the least and the most."""
        building = fmean(self._seconds(*work.to(standing, position, reverted)) for work in self._works)
        packing = 0.0 if self._has_base(standing, position, reverted) else _WHOLE_BUILD_SECONDS
        return (_FIXED_SECONDS + building + packing) / _RUN_SECONDS

    def _seconds(self, jobs: Jobs, missing: Jobs) -> float:
        graph, at_once = self._graph, self._at_once
        generating_and_linking = graph.seconds(jobs & ~graph.objects, at_once)
        fetching = _HIT * graph.seconds(jobs & graph.objects & ~missing, at_once)
        return graph.seconds(missing, at_once) + fetching + generating_and_linking

    def _has_base(self, standing: Standing, position: int, reverted: int | None) -> bool:
        """Whether an incremental build will do, laid over an end's image or over that of an earlier whole build."""
        if reverted is not None and not self._is_incremental[reverted]:
            return False
        bases = (0, -1, standing.position, *standing.cached)
        return any(self._whole_builds[base] == self._whole_builds[position] for base in bases)

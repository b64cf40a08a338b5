"""Follow a commit's break to the bad end. A break that was fixed on the way is not what the user asked about.

1. The commit is undone on the bad end: its Python first, and then all of it, with a compile. If the test passes, the
   commit is still the cause there.
2. If it still fails, something else breaks it too, and a search with the commit undone finds where that came in.
3. Unless undoing it fixed the test, the later commits that take no compile are tried.
4. The later commits that revert it or change its files are always tried, so a reland is blamed for its second landing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil, inf

from torchrepro.bisect.commits.points import Point, Prober
from torchrepro.bisect.failure.priors import axis_along
from torchrepro.search.evidence import Evidence

SURE_OF_A_FIX = 0.95
_MOST_TRIED = 64


class NeedsCompile(Exception):
    """Going on takes a compile that is not allowed."""


def spread_over(commits: Sequence[int]) -> Sequence[int]:
    """Thin out a long list of commits evenly. A range between two releases has thousands."""
    return commits[:: ceil(len(commits) / _MOST_TRIED) or 1]


def last_passing(evidence: Evidence[Point], points: Sequence[Point]) -> Point | None:
    """Find the last of these points at which the test passes, trying them from the end."""
    oracle, left = evidence.oracle, list(points)
    while left:
        untried = [point for point in left[::-1] if not evidence.tally(point).runs and oracle.is_at_hand(point)]
        if untried[:1] == left[-1:]:
            oracle.run_all(untried[: oracle.lanes])
        if evidence.fails(point := left.pop(), SURE_OF_A_FIX) is False:
            return point
    return None


@dataclass(frozen=True)
class Break:
    """The break that one commit made."""

    prober: Prober
    evidence: Evidence[Point]  # Of new runs alone.
    exact: Callable[[int], Point]  # Gives the point of any commit up to the bad end.
    commit: int
    first_bad_image: int
    may_compile: bool

    @property
    def _last(self) -> int:
        return len(self.prober.native) - 1

    @property
    def _later(self) -> range:
        return range(self.commit + 1, self._last)

    def where_fixed(self, can_be_undone: bool = True) -> Point | None:
        """Find a later commit at which the test passes. Returns None if the break lasts, and may raise NeedsCompile."""
        prober, commit, last = self.prober, self.commit, self._last
        swept = spread_over([at for at in self._later if not prober.needs_compile(self.exact(at))])
        is_complete = len(swept) == len(self._later)
        undo, still_fails = None, None
        if can_be_undone and prober.may_undo(commit, last):
            undo, still_fails = self._undone, self._fails(self._undone(last))
        if still_fails is False:  # The Python is the cause, and its reverts show on the bad end's binaries.
            return self._last_passing([at for at in self._related() if not self._fails(Point(at, last))])
        if can_be_undone and prober.native[commit] and not is_complete and prober.may_revert(commit, last):
            undo, still_fails = self._reverted, self._fails(self._reverted(last))
        fixed = self._last_passing([*self._related(), *(() if still_fails is False else swept)])
        if fixed is None and undo and still_fails and not is_complete:
            return self._last_passing(self._around_second_cause(undo))
        return fixed

    def _undone(self, at: int) -> Point:
        return replace(self.exact(at), undone=self.commit)

    def _reverted(self, at: int) -> Point:
        return Point(at, at, built_like=self._last, reverted=self.commit)

    def _related(self) -> list[int]:
        """List the later commits that revert this one or change its files.

        Past the first bad image there may be weeks of them, so only a revert is worth a compile there.
        """
        prober, reverts = self.prober, self.prober.reverts(range(self.commit, self.commit + 1))
        return [
            at
            for at in prober.related(self.commit)
            if at < self._last
            and (at < self.first_bad_image or at in reverts or not prober.needs_compile(self.exact(at)))
        ]

    def _around_second_cause(self, undo: Callable[[int], Point]) -> list[int]:
        """Search for where the test breaks with the commit undone. A fix of this break would lie just before."""
        can_undo = self.prober.may_undo if undo == self._undone else self.prober.may_revert
        line = [self.exact(self.commit - 1), *(undo(at) for at in self._later if can_undo(self.commit, at))]
        line.append(undo(self._last))
        self._require(line)
        found = self.evidence.locate(axis_along(self.prober.prior, line), SURE_OF_A_FIX)
        places = (found.before.python, found.after.python - 1, found.after.python) if found else ()
        return [at for at in places if at in self._later]

    def _require(self, points: Sequence[Point]) -> None:
        for point in filter(self.prober.needs_compile, points):
            if not self.prober.seen(point).is_untestable and (not self.may_compile or self.prober.cost(point) == inf):
                raise NeedsCompile

    def _fails(self, point: Point) -> bool | None:
        self._require([point])
        if self.prober.needs_compile(point):
            self.prober.announce(self.commit)
        return self.evidence.fails(point, SURE_OF_A_FIX)

    def _last_passing(self, commits: Sequence[int]) -> Point | None:
        """Try those that are at hand first, since a pass among them spares the compiles before it."""
        points = [self.exact(at) for at in sorted(set(commits))]
        fixed = last_passing(self.evidence, [point for point in points if not self.prober.needs_compile(point)])
        return fixed or next((point for point in points[::-1] if self._fails(point) is False), None)

"""Follow a commit's break to the bad end. A break that was fixed on the way is not what the user asked about.

The later commits that take no compile are always tried, and so are those that revert the commit, change its files or
read like a fix of it. If one passes, the break was fixed there. Otherwise it has lasted only if one of these holds:

- With the commit undone, the bad end passes. Its Python is undone first, and then all of it, with a compile.
- Nothing has reverted it, and the later commits fail in the same way, on their own builds.

If neither does, another commit may be the cause, and the answer is a range.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, inf
from typing import TypeVar

from torchrepro.bisect.commits.points import Point, Prober
from torchrepro.search.evidence import Evidence

T = TypeVar("T")

SURE_OF_A_FIX = 0.95
_MOST_TRIED = 64
_MOST_BUILT = 32


class NeedsCompile(Exception):
    """Going on takes a compile that is not allowed."""


def spread_over(commits: Sequence[T], most: int = _MOST_TRIED) -> Sequence[T]:
    """Thin out a long list of commits evenly. A range between two releases has thousands."""
    return commits[:: ceil(len(commits) / most) or 1]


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

    def follow(self, adds_test: bool = False) -> Point | range | None:
        """Return a later point at which the test passes, or the commits that may be the cause, or None if it lasts.

        Raises NeedsCompile if it cannot tell.
        """
        prober, commit, last = self.prober, self.commit, self._last
        related = [at for at in prober.related(commit) if at < last]
        is_cause = not adds_test and prober.may_undo(commit, last) and self._passes(Point(last, last, undone=commit))
        if is_cause:  # The Python is the cause, so its reverts show on the bad end's binaries.
            related = [at for at in related if not self._fails(Point(at, last))]
        else:
            related = [at for at in related if self._is_worth_trying(at)]
        if fixed := self._last_passing([*self._at_hand(), *related]):
            return fixed
        if adds_test:  # Undoing it would take the test away, and so the failure.
            return self._doubt()
        if is_cause or (len(self._at_hand()) == len(self._later) and not self._doubt()):
            return None
        without_it = Point(last, last, built_like=last, reverted=commit)
        if prober.native[commit] and prober.may_revert(commit, last) and self._passes(without_it):
            return None
        builds = spread_over([at for at in self._later if prober.native[at]], _MOST_BUILT)
        return self._last_passing(builds) or self._last_passing(self._at_hand()) or self._doubt()

    def fixed_at_hand(self) -> Point | None:
        """Find a later point at which the test passes, with no compile."""
        return self._last_passing(self._at_hand())

    def _at_hand(self) -> Sequence[int]:
        return spread_over([at for at in self._later if not self.prober.needs_compile(self.exact(at))])

    def _doubt(self) -> range | None:
        """List the commits that may be the cause, if this one was reverted or a fix may be hidden. It runs nothing."""
        seen = {at: self.prober.seen(self.exact(at)) for at in self._later}
        reverts = self.prober.undoings(self.commit)
        unclear = [*reverts, *(at for at, tally in seen.items() if tally.runs and not tally.bad)]
        if not unclear:
            return None
        end = next((at for at, tally in seen.items() if at >= max(unclear) and tally.bad), self._last)
        return range(self.commit + bool(reverts), end + 1)

    def _is_worth_trying(self, related: int) -> bool:
        """Past the first bad image there may be weeks of commits to the same files, so a compile needs more reason."""
        prober, commit = self.prober, self.commit
        if related < self.first_bad_image or not prober.needs_compile(self.exact(related)):
            return True
        # Its lines were changed there and are back on the bad end, so undoing it would also undo a second break.
        came_back = prober.may_revert(commit, self._last) and not prober.may_revert(commit, related)
        return came_back or related in (*prober.undoings(commit), *prober.forward_fixes(commit))

    def _passes(self, point: Point) -> bool:
        return self._fails(point) is False

    def _fails(self, point: Point) -> bool | None:
        if self.prober.needs_compile(point) and not self.prober.seen(point).is_untestable:
            if not self.may_compile or self.prober.cost(point) == inf:
                raise NeedsCompile
            self.prober.announce(self.commit)
        return self.evidence.fails(point, SURE_OF_A_FIX)

    def _last_passing(self, commits: Sequence[int]) -> Point | None:
        """Try those that are at hand first, since a pass among them spares the compiles before it."""
        points = [self.exact(at) for at in sorted(set(commits))]
        fixed = last_passing(self.evidence, [point for point in points if not self.prober.needs_compile(point)])
        return fixed or next((point for point in points[::-1] if self._passes(point)), None)

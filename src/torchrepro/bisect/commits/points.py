"""The points at which a test can be run, and what the strategy asks of whoever runs it there.

Commits are numbered along first parents, from the good end, 0, to the bad end.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torchrepro.search.evidence import Oracle
from torchrepro.search.posterior import Tally
from torchrepro.search.proof import Witness

PATIENCE = 30  # Passes on the bad end before giving up. A test that fails one time in five slips by once in 800.


@dataclass(frozen=True)
class Point:
    """One commit's Python on one commit's binaries."""

    python: int
    binaries: int
    built_like: int | None = None  # Compiled like this commit's image. With None, the binaries' own image is used.
    undone: int | None = None  # With this commit's Python changes taken out.
    reverted: int | None = None  # With all of this commit taken out, C++ too. Such a point is always compiled.

    @property
    def is_compiled(self) -> bool:
        return self.built_like is not None


def image(commit: int) -> Point:
    """Return the point that is a commit's own image."""
    return Point(commit, commit)


def exact(commit: int, native: Sequence[bool], low: int, high: int, same_toolchain: Callable[[], bool]) -> Point:
    """Find the cheapest point with a commit's own Python and build inputs, on the toolchain of `high`.

    `low` and `high` are commits on each side of it that have images.
    """
    if not any(native[commit + 1 : high + 1]):
        return Point(commit, high)
    last_native = next((at for at in range(commit, low, -1) if native[at]), low)
    if last_native == low and same_toolchain():
        return Point(commit, low)
    return Point(commit, last_native, built_like=high)


def commits_between(before: Point, after: Point) -> range:
    """List the commits that `after` has and `before` lacks. There are none if only the toolchain differs."""
    return range(before.python + 1, after.python + 1)


class Prober(Oracle[Point], Witness[Point], Protocol):
    """Runs one test at any point of one history."""

    @property
    def native(self) -> Sequence[bool]:
        """For each commit, whether it changes a build input."""

    @property
    def prior(self) -> Sequence[float]:
        """For each commit, how likely it is to be the culprit before any run. Only the ratios matter."""

    @property
    def recorded(self) -> tuple[Tally, Tally]:
        """How the test went in the nights before the break, and in the night that failed."""

    def stored(self) -> Sequence[int]:
        """List the commits between the ends that have an image."""

    def same_toolchain(self, one: int, other: int) -> bool: ...

    def may_undo(self, commit: int, at: int) -> bool:
        """Whether a commit has Python changes, and they can be undone at a later commit with no conflict."""

    def may_revert(self, commit: int, at: int) -> bool:
        """Whether all of a native commit can be undone at a later one with no conflict, for a compile."""

    def changes_test(self, commit: int) -> bool:
        """Whether a commit changes the test's own file."""

    def needs_compile(self, point: Point) -> bool:
        """Whether a point's binaries have yet to be compiled."""

    def set_up(self, point: Point) -> bool:
        """Get a point's binaries without running the test. False if they do not build, or the budget is spent."""

    def related(self, commit: int) -> Sequence[int]:
        """List the later commits that revert this one, change its files, or read like a fix of it."""

    def forward_fixes(self, commit: int) -> Sequence[int]:
        """List the later commits whose subject reads like a fix of this one."""

    def reverts(self, commits: range) -> Sequence[int]:
        """List the later commits whose subject quotes one of these."""

    def undoings(self, commit: int) -> Sequence[int]:
        """List the later commits that revert or reland this one, by their subject or by what they change."""

    def explain(self, reason: str) -> None:
        """Tell the user why the search takes the turn that it does."""

    def announce(self, commit: int) -> None:
        """Name a suspect that a proof has borne out, ahead of the compiles that are still to come."""

    def forget(self) -> None:
        """Drop the stored verdicts, which have proved wrong."""


def ever_fails(prober: Prober, point: Point, tries: int = PATIENCE) -> bool:
    """Run a point until it has failed, or has had this many runs."""
    while not prober.seen(point).bad and _has_tries_left(prober.seen(point), tries):
        prober.run(point)
    return prober.seen(point).bad > 0


def ever_passes(prober: Prober, point: Point, tries: int) -> bool:
    """Run a point until it has passed, or has had this many runs."""
    while not prober.seen(point).good and _has_tries_left(prober.seen(point), tries):
        prober.run(point)
    return prober.seen(point).good > 0


def _has_tries_left(tally: Tally, tries: int) -> bool:
    return tally.runs < tries and not tally.is_untestable

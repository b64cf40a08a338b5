"""Show a search as it goes: the range as a bar, what is being tried, each result, and why the range moved."""

from collections import Counter
from dataclasses import dataclass, field

from torchrepro.bisect.commits.commit_range import CommitRange
from torchrepro.bisect.commits.points import Point
from torchrepro.model.progress import Progress
from torchrepro.model.testid import TestId
from torchrepro.util.text import first_line
from torchrepro.util.units import plural

_WIDTH = 30


def describe(commit_range: CommitRange, point: Point) -> str:
    """Say in a few words which Python and which binaries a point has."""
    python, binaries = commit_range.sha(point.python)[:12], commit_range.sha(point.binaries)[:12]
    if (out := point.undone if point.reverted is None else point.reverted) is not None:
        without = f"{python} with {commit_range.change(out).sha[:12]} {commit_range.undone(out)}"
        return without if point.reverted is None else f"{without}, compiled"
    if commit_range.sha(0) == commit_range.sha(-1) and not point.is_compiled:
        return f"{python}, on the {'bad' if point.binaries else 'good'} image"
    if point.is_compiled:
        return f"{python}, compiled" if point.python == point.binaries else f"{python}, on a compile of {binaries}"
    return f"{python}, its own image" if point.python == point.binaries else f"{python}, on the image of {binaries}"


def may_not_have_lasted(commit_range: CommitRange, commit: int) -> str:
    """Say why a commit that is proved to have broken something is not its culprit."""
    reverts = commit_range.undoings(commit)
    why = f"{commit_range.change(reverts[0]).sha[:12]} undid it" if reverts else "later commits could be hiding a fix"
    return f"It first broke in {commit_range.change(commit).sha[:12]}, but {why}, so that commit is not blamed."


def bar(commits: int, left: range, trying: int | None = None) -> str:
    """Draw a range. A cell is one commit or a few: dots are cleared, hashes are left, and `?` is being tried."""
    width = min(commits, _WIDTH)

    def cell(commit: int) -> int:
        return max(commit - 1, 0) * width // commits

    cells = ["#" if left and cell(left[0]) <= at <= cell(left[-1]) else "." for at in range(width)]
    if trying is not None:
        cells[cell(trying)] = "?"
    return f"[{''.join(cells)}]"


@dataclass
class RangeView:
    """The progress of one test's search."""

    progress: Progress
    commit_range: CommitRange
    name: str
    _left: range | None = None
    _last: int | None = None  # The commit that was tried last.
    _results: dict[str, Counter[str]] = field(default_factory=dict)

    @property
    def left(self) -> range:
        return range(1, self.commit_range.last + 1) if self._left is None else self._left

    def say(self, message: str) -> None:
        self.progress.say(f"{first_line(TestId.parse(self.name).label, 60)}: {message}")

    def trying(self, commit: int, where: str) -> None:
        """Pin the range, and the point that is about to run, below the output."""
        self._last = commit
        so_far = ", ".join(f"{count} {result}" for result, count in self._results.get(where, {}).items())
        left = f"{bar(self.commit_range.last, self.left, commit)} {plural(len(self.left), 'commit')} left"
        self.progress.pin(f"{left}\nTrying {where}" + (f" ({so_far})" if so_far else ""))

    def tried(self, where: str, result: str) -> None:
        """Count a result, and print it if it is new for its place. A flaky test is run hundreds of times."""
        results = self._results.setdefault(where, Counter())
        if result not in results:
            self.say(f"{result} at {where}")
        results[result] += 1

    def narrowed(self, commits: range) -> None:
        """Print the range that is left, if it has moved."""
        left = self.left
        # Each stage starts wide again before it catches up with the one before.
        if not commits or (left[0] in commits and left[-1] in commits):
            return
        self._left = commits
        ends = dict.fromkeys(self.commit_range.change(at).sha[:12] for at in (commits[0], commits[-1]))
        shown = f"{bar(self.commit_range.last, commits)} {len(commits):,} left, {' to '.join(ends)}"
        self.say(f"{shown}: {self._reason(left, commits)}")

    def _reason(self, old: range, new: range) -> str:
        if new[0] < old[0] or new[-1] > old[-1]:
            return "that result contradicts the last guess"
        if self._last == new[0] - 1:
            return "the commit just tried is good"
        return "the commit just tried is bad" if self._last == new[-1] else "the results so far point there"

"""Guess from names alone which commits may have broken a test. It takes no index, and it only guides the search.

The change that breaks `test_diagflat` usually says "diagflat" somewhere: in a path, its subject, a changed line, or the
name of the function around that line. A word says the more, the fewer commits of the range have it.
"""

import re
from collections import Counter
from collections.abc import Sequence

from torchrepro.bisect.commits.commit_range import CommitRange
from torchrepro.selection.names import split_name

_IN_A_PATH = 3  # Against 1 for a word elsewhere in a commit.
_MAX_BLOBS = 2000
_MAX_PATCH = 100_000
_NAME = re.compile(r"[A-Za-z_]\w+")
_VARIANTS = re.compile(r"py|cpu|cuda|xpu|b?(?:float|u?int|complex)\d*|bool")  # They end the names of many tests.


def _words(text: str) -> list[str]:
    return [word for name in _NAME.findall(text) for word in split_name(name)]


def _patches(commit_range: CommitRange) -> dict[str, str]:
    """Read the commits' changed lines, unless that would download too much."""
    changes = (change for diff in commit_range.diffs for change in diff.values() if "160000" not in change.modes)
    blobs = {blob for change in changes for blob in (change.before, change.after) if blob}
    if not 0 < len(blobs) <= _MAX_BLOBS:
        return {}
    commit_range.mirror.blobs(blobs)
    return commit_range.mirror.patches([commit_range.change(at).sha for at in range(1, commit_range.last + 1)])


class Clues:
    """The words of each commit of one range."""

    def __init__(self, commit_range: CommitRange) -> None:
        self._commits: list[dict[str, int]] = [{}]
        patches = _patches(commit_range)
        for at in range(1, commit_range.last + 1):
            commit = commit_range.change(at)
            text = f"{commit.subject}\n{patches.get(commit.sha, '')[:_MAX_PATCH]}"
            in_paths = dict.fromkeys(_words(" ".join(commit_range.paths[at])), _IN_A_PATH)
            self._commits.append(dict.fromkeys(_words(text), 1) | in_paths)

    def ties(self, test: str) -> Sequence[float]:
        """Score each position by the words that its commit shares with a test's id. Only the ratios matter."""
        words = Counter(word for word in _words(test) if not _VARIANTS.fullmatch(word))
        spread = {word: sum(word in commit for commit in self._commits) for word in words}
        return [
            sum(count * commit[word] / spread[word] ** 2 for word, count in words.items() if word in commit)
            for commit in self._commits
        ]

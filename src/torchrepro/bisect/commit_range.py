"""The commits between two ends, and what git knows about them."""

import re
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torchrepro.images.overlay import Changes
from torchrepro.upstream.buildinputs import BuildInputs, is_prose
from torchrepro.upstream.mirror import CommitInfo, Diff, Mirror
from torchrepro.util.errors import UsageError
from torchrepro.workspace.context import Context

MAX_COMMITS = 5000
_REVERT = re.compile(r'(?:Revert|Back out|Reland|Reapply)\b.*?"(.*?)(?: \(#\d+\))?"', re.IGNORECASE)


@dataclass(frozen=True)
class CommitRange:
    mirror: Mirror
    commits: list[CommitInfo]  # The good end first.
    inputs: BuildInputs

    @classmethod
    def between(cls, context: Context, good: str, bad: str) -> "CommitRange":
        mirror = context.mirror
        good, bad = mirror.resolve(good), mirror.resolve(bad)
        ancestry = mirror.git("rev-list", "--first-parent", f"--max-count={MAX_COMMITS + 1}", bad).split()
        if good not in ancestry:
            raise UsageError(
                f"{good[:12]} is not among the {MAX_COMMITS:,} first-parent ancestors of {bad[:12]}.",
                "The good commit must be the older one, on the same branch.",
            )
        commits = mirror.log(f"--max-count={ancestry.index(good) + 1}", bad)[::-1]
        # Two nights can share a commit, and then only their images differ.
        return cls(mirror, commits * 2 if good == bad else commits, context.build_inputs(good, bad))

    @property
    def last(self) -> int:
        return len(self.commits) - 1

    def sha(self, position: int) -> str:
        return self.commits[position].sha

    @cached_property
    def _diffs(self) -> list[Diff]:
        changed = self.mirror.diffs(f"{self.sha(0)}..{self.sha(-1)}")
        return [{}, *(changed.get(commit.sha, {}) for commit in self.commits[1:])]

    @cached_property
    def paths(self) -> list[frozenset[str]]:
        return [frozenset(diff) for diff in self._diffs]

    @cached_property
    def native(self) -> list[bool]:
        return [bool(self.inputs.among(diff, self.sha(at - 1), self.sha(at))) for at, diff in enumerate(self._diffs)]

    def related(self, position: int) -> list[int]:
        code = {path for path in self.paths[position] if not is_prose(path)}

        def is_related(later: int) -> bool:
            quoted = _REVERT.match(self.commits[later].subject)
            return bool(
                code & self.paths[later] or (quoted and quoted[1] and quoted[1] in self.commits[position].subject)
            )

        return [later for later in range(position + 1, len(self.commits)) if is_related(later)]

    def _python_changes(self, old: int, new: int) -> Diff:
        changes = self.mirror.diff(self.sha(old), self.sha(new)).items()
        return {
            path: change
            for path, change in changes
            if not self.inputs.cannot_overlay(path, change) and not is_prose(path)
        }

    def python_between(self, old: int, new: int) -> Changes:
        """What turns the Python of `old` into that of `new`."""
        return self.mirror.contents(self._python_changes(old, new))

    def undoing(self, position: int, at: int) -> Changes | None:
        """What takes one commit's Python changes out of a later commit. None if that conflicts, or changes nothing."""
        made, since = self._python_changes(position - 1, position), self._python_changes(position, at)
        versions = {path: (one.before, one.after, since.get(path, one).after) for path, one in made.items()}
        contents = self.mirror.blobs([blob for three in versions.values() for blob in three if blob])
        changes: dict[str, bytes | None] = {}
        for path, (before, after, now) in versions.items():
            if now == after:
                changes[path] = contents[before] if before else None
            elif (
                not (before and after and now)
                or (merged := self._merge(contents[now], contents[after], contents[before])) is None
            ):
                return None
            else:
                changes[path] = merged
        return changes or None

    def _merge(self, *versions: bytes) -> bytes | None:
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, str(number)) for number in range(len(versions))]
            for file, content in zip(files, versions, strict=True):
                file.write_bytes(content)
            merged = self.mirror.git.attempt("merge-file", "--stdout", *map(str, files))
        return None if merged.code else merged.stdout

"""The commits between two ends, and what git knows about them.

The range follows first parents. If the good end is not an ancestor of the bad one, as with a release branch or a search
for a fix, the range first goes back to the commit that both have, taking one commit away at each step.
"""

import re
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from torchrepro.images.overlay import Changes
from torchrepro.upstream.buildinputs import Rules, is_native_edit, is_prose, keeps_its_mode
from torchrepro.upstream.checkout import Moved
from torchrepro.upstream.mirror import CommitInfo, Diff, Mirror
from torchrepro.upstream.patches import Patches
from torchrepro.util.errors import UsageError
from torchrepro.workspace.context import Context

MAX_COMMITS = 5000
_REVERT = re.compile(r'(?:Revert|Back out|Reland|Reapply)\b.*?"(.*?)(?: \(#\d+\))?"', re.IGNORECASE)
_FIX = re.compile(r"\b(?:hot)?fix", re.IGNORECASE)
_WORD = re.compile(r"\w{4,}")


def _quotes(revert: str, subject: str) -> bool:
    quoted = _REVERT.match(revert)
    return bool(quoted and quoted[1] and quoted[1] in subject)


@dataclass(frozen=True)
class Sources:
    """What one compile builds: a commit, or a commit with an earlier one taken out."""

    sha: str
    name: str  # For messages.
    key: str  # In the journal of builds.
    edits: Changes | None = None  # What takes the earlier commit out.
    is_incremental: bool = True  # CMake's incremental build and an overlay can take care of the edits.
    moved: Moved = ()

    @classmethod
    def of(cls, sha: str) -> "Sources":
        return cls(sha, sha[:12], sha)


@dataclass(frozen=True)
class CommitRange:
    """The path from the good end to the bad one: back to where their branches meet, and forward from there."""

    mirror: Mirror
    commits: list[CommitInfo]  # The good end first.
    inputs: Rules
    patches: Patches
    steps_back: int = 0  # Each of the first steps takes a commit away, and each of the others adds one.

    @classmethod
    def between(cls, context: Context, good: str, bad: str) -> "CommitRange":
        """Find the range between two commits of PyTorch."""
        good, bad = context.mirror.resolve(good), context.mirror.resolve(bad)
        return cls.of(context.patches, good, bad, context.build_inputs(good, bad))

    @classmethod
    def of(cls, patches: Patches, good: str, bad: str, inputs: Rules) -> "CommitRange":
        """Find the range between two commits of the repository that `patches` are for."""
        mirror = patches.mirror
        good, bad = mirror.resolve(good), mirror.resolve(bad)
        of_good, of_bad = (
            mirror.git("rev-list", "--first-parent", f"--max-count={MAX_COMMITS + 1}", end).split()
            for end in (good, bad)
        )
        shared = set(of_good)
        base = next((commit for commit in of_bad if commit in shared), None)
        if base is None or of_good.index(base) + of_bad.index(base) > MAX_COMMITS:
            raise UsageError(
                f"No path of up to {MAX_COMMITS:,} commits leads from {good[:12]} to {bad[:12]}.",
                "Name two commits of one history that are closer together.",
            )
        back = mirror.log(f"--max-count={of_good.index(base)}", good)
        commits = [*back, *mirror.log(f"--max-count={of_bad.index(base) + 1}", bad)[::-1]]
        # Two nights can share a commit, and then only their images differ.
        return cls(mirror, commits * 2 if good == bad else commits, inputs, patches, len(back))

    @property
    def last(self) -> int:
        return len(self.commits) - 1

    def sha(self, position: int) -> str:
        return self.commits[position].sha

    def can_be_patched(self, *positions: int | None) -> bool:
        """Whether --patch applies at all of these positions."""
        return all(self.patches.apply_to(self.sha(at)) for at in positions if at is not None)

    def is_taken_away(self, position: int) -> bool:
        """Whether the step to this position goes back in history, and so takes a commit away."""
        return 0 < position <= self.steps_back

    def change(self, position: int) -> CommitInfo:
        """Return the commit that the step to this position adds or takes away."""
        return self.commits[position - self.is_taken_away(position)]

    @cached_property
    def diffs(self) -> list[Diff]:
        """For each position, what the step to it changes."""
        base = self.sha(self.steps_back)
        changed = self.mirror.diffs(f"{base}..{self.sha(0)}") | self.mirror.diffs(f"{base}..{self.sha(-1)}")
        diffs: list[Diff] = [{}]
        for at in range(1, len(self.commits)):
            diff = changed.get(self.change(at).sha, {})
            if self.is_taken_away(at):
                diff = {path: replace(one, before=one.after, after=one.before) for path, one in diff.items()}
            diffs.append(diff)
        return diffs

    @cached_property
    def dates(self) -> list[int]:
        """For each position, when its commit landed."""
        commits = "\n".join(commit.sha for commit in self.commits).encode()
        listed = self.mirror.git.raw("log", "--no-walk=unsorted", "--stdin", "--format=%ct", stdin=commits)
        return list(map(int, listed.split()))

    @cached_property
    def paths(self) -> list[frozenset[str]]:
        """For each position, the files that the step to it changes."""
        return [frozenset(diff) for diff in self.diffs]

    @cached_property
    def build_inputs(self) -> list[set[str]]:
        """For each position, the build inputs that the step to it changes."""
        return [self.inputs.among(diff, self.sha(at - 1), self.sha(at)) for at, diff in enumerate(self.diffs)]

    @cached_property
    def is_incremental(self) -> list[bool]:
        """For each position, whether CMake's incremental build and an overlay can take care of the step to it."""
        steps = zip(self.diffs, self.build_inputs, strict=True)
        return [all(path in diff and is_native_edit(path, diff[path]) for path in paths) for diff, paths in steps]

    @cached_property
    def native(self) -> list[bool]:
        """For each position, whether the step to it changes a build input."""
        return list(map(bool, self.build_inputs))

    def related(self, position: int) -> list[int]:
        """List the later steps that revert this one, change any of its code, or read like a fix of it."""
        code = {path for path in self.paths[position] if not is_prose(path)}
        named = {*self.reverts(range(position, position + 1)), *self.forward_fixes(position)}
        return [at for at in range(position + 1, len(self.commits)) if code & self.paths[at] or at in named]

    @cached_property
    def _rare_words(self) -> list[set[str]]:
        """For each position, the words of its subject that just one other subject has. A PR's number is a word."""
        subjects = [self.change(at).subject.lower() for at in range(1, len(self.commits))]
        words = [set(), *(set(_WORD.findall(subject)) for subject in subjects)]
        counts = Counter(word for some in words for word in some)
        return [{word for word in some if counts[word] == 2} for some in words]

    def forward_fixes(self, position: int) -> list[int]:
        """List the later steps whose subject says "fix", with a word that only this one's subject has too."""
        return [
            at
            for at in range(position + 1, len(self.commits))
            if self._rare_words[position] & self._rare_words[at] and _FIX.search(self.change(at).subject)
        ]

    def reverts(self, positions: range) -> list[int]:
        """List the later steps that quote the subject of one of these, or are quoted by it."""
        subjects = [self.change(at).subject for at in positions]
        return [
            at
            for at in range(positions.stop, len(self.commits))
            if any(_quotes(self.change(at).subject, one) or _quotes(one, self.change(at).subject) for one in subjects)
        ]

    def undoings(self, position: int) -> list[int]:
        """List the later steps that revert or reland this one by their subject, or put all of its code back."""
        code = {path: change.before for path, change in self.diffs[position].items() if not is_prose(path)}
        reverts = self.reverts(range(position, position + 1))

        def puts_back(diff: Diff) -> bool:
            return all(path in diff and diff[path].after == blob for path, blob in code.items())

        return [at for at in self.related(position) if at in reverts or puts_back(self.diffs[at])]

    def _python_changes(self, old: int, new: int) -> Diff:
        changes = self.patches.diff(self.sha(old), self.sha(new)).items()
        return {
            path: change
            for path, change in changes
            if not self.inputs.cannot_overlay(path, change) and not self.inputs.ignores(path)
        }

    def python_between(self, old: int, new: int) -> Changes:
        """Return the files that turn the Python of `old` into that of `new`."""
        return self.mirror.contents(self._python_changes(old, new))

    def undoing(self, position: int, at: int) -> Changes | None:
        """Return the files that take one commit's Python changes out of a later commit. None if none, or a conflict."""
        if not self.can_be_patched(position - 1, position, at):
            return None
        return self._taking_out(self._python_changes(position - 1, position), self._python_changes(position, at))

    def reverting(self, position: int, at: int) -> Sources | None:
        """Take all of one commit out of a later one. None on a conflict, or if it moves a submodule, link or mode."""
        old, new, sha = self.sha(position - 1), self.sha(position), self.sha(at)
        if not self.can_be_patched(position - 1, position, at):
            return None
        made = {path: change for path, change in self.patches.diff(old, new).items() if not self.inputs.ignores(path)}
        # Edits carry only contents, which is also enough to take away a script that the commit added.
        if not all(keeps_its_mode(one) or (one.modes == {"100755"} and not one.before) for one in made.values()):
            return None
        since = self.patches.diff(new, sha)
        if not all(keeps_its_mode(since[path]) for path in made.keys() & since.keys()):
            return None
        if (edits := self._taking_out(made, since)) is None:
            return None
        name = f"{sha[:12]} with {self.change(position).sha[:12]} {self.undone(position)}"
        return Sources(sha, name, f"{sha}+{new}..{old}", edits, self.is_incremental[position])

    def undone(self, position: int) -> str:
        """Say in a word what undoing the step to this position does to its commit."""
        return "applied" if self.is_taken_away(position) else "undone"

    def _taking_out(self, made: Diff, since: Diff) -> Changes | None:
        """Undo the changes `made` by a three-way merge with those `since`. None if there are none, or a conflict."""
        versions = {path: (one.before, one.after, since.get(path, one).after) for path, one in made.items()}
        contents = self.mirror.blobs([blob for three in versions.values() for blob in three if blob])
        changes: dict[str, bytes | None] = {}
        for path, (before, after, now) in versions.items():
            if now in (after, before):
                changes[path] = contents[before] if before else None
                continue
            if not (before and after and now):  # The file was added or deleted, and has changed since.
                return None
            changes[path] = self._merge(contents[now], contents[after], contents[before])
            if changes[path] is None:
                return None
        return changes or None

    def _merge(self, *versions: bytes) -> bytes | None:
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, str(number)) for number in range(len(versions))]
            for file, content in zip(files, versions, strict=True):
                file.write_bytes(content)
            merged = self.mirror.git.attempt("merge-file", "--stdout", *map(str, files))
        return None if merged.code else merged.stdout

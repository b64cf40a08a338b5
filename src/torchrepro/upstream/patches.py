"""Carry the patches of --patch on any commit of PyTorch.

A commit with its patches is a git tree in the mirror. Whatever compares or compiles commits uses those trees in their
place, so an overlay and a compile get the same files.
"""

import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from torchrepro.upstream.buildinputs import keeps_its_mode
from torchrepro.upstream.git import Git
from torchrepro.upstream.mirror import Diff, Mirror
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import UsageError
from torchrepro.util.paths import user_path
from torchrepro.util.text import first_line

_MAX_BYTES = 2**25
_MAX_VERSIONS = 16  # Of a patch's files, in which to look for the time when it landed.
_NO_PREFIX = re.compile(rb"^diff --git (.+) \1$", re.MULTILINE)
_MAKE_ONE = (
    "Write it at the checkout's root with `git diff --binary --src-prefix=a/ --dst-prefix=b/ --output=FILE`,"
    " and do not save it from an editor."
)


class DoesNotApply(UsageError):
    """A patch cannot be carried on this commit."""


@dataclass(frozen=True)
class Patch:
    """The changes of one --patch."""

    name: str
    content: bytes = field(repr=False)
    commit: str = ""  # If it was given as one.

    @classmethod
    def of_file(cls, path: Path) -> "Patch":
        if path.stat().st_size > _MAX_BYTES:
            raise UsageError(f"{path} is larger than the limit of 32 MiB.", "Commit it, and name that commit.")
        content = path.read_bytes()
        if _NO_PREFIX.search(content):  # git would put a new file in the folder above.
            raise UsageError(f"{path} has no a/ and b/ before its paths, as with git's diff.noprefix.", _MAKE_ONE)
        if Git(path.parent).attempt("apply", "--numstat", "-", stdin=content).code:
            raise UsageError(f"{path} is not a patch that git can read.", _MAKE_ONE)
        return cls(path.name, content)

    @classmethod
    def of_commit(cls, mirror: Mirror, name: str) -> "Patch":
        if (commit := mirror.find(name)) is None:
            cause = f"'{first_line(name)}' is neither a file nor a commit of {mirror.shown}."
            raise UsageError(cause, "Check --patch. For a pull request, download its .diff.")
        content = mirror.git.raw("diff-tree", "--patch", "--binary", "--no-renames", f"{commit}^", commit)
        if not content:
            raise UsageError(f"The commit {commit[:12]} changes nothing.", "Check --patch.")
        return cls(commit[:12], content, commit)

    @property
    def stored_as(self) -> str:
        """Its name among a record's inputs."""
        return f"patch-{digest_of(self.content)}.diff"


def _apply(git: Git, content: bytes, *options: str) -> str:
    """Apply a patch to the index. Returns git's complaint, which is empty if it worked."""
    done = git.attempt("apply", "--cached", "--whitespace=nowarn", *options, "-", stdin=content)
    return (done.complaint or "It failed.") if done.code else ""


def _has(git: Git, *patches: Patch) -> bool:
    return not _apply(git, b"".join(patch.content for patch in patches), "--reverse", "--check")


def read_patches(mirror: Mirror, cwd: Path, names: Sequence[str]) -> "Patches":
    """Read the values of --patch. A file comes before a commit of the same name."""
    paths = {name: user_path(cwd, name) for name in names}
    found = (Patch.of_file(path) if path.is_file() else Patch.of_commit(mirror, name) for name, path in paths.items())
    return Patches(mirror, tuple({patch.content: patch for patch in found}.values()))


@dataclass(frozen=True)
class Patches:
    """The patches to carry, in their order. With none, each commit stands for itself."""

    mirror: Mirror
    patches: tuple[Patch, ...] = ()
    _trees: dict[str, str | DoesNotApply] = field(default_factory=dict, compare=False)

    @cached_property
    def digest(self) -> str:
        return digest_of([patch.stored_as for patch in self.patches]) if self.patches else ""

    def apply_to(self, commit: str) -> bool:
        """Tell whether the commit can have the patches, which it also can if it has them already."""
        try:
            return bool(self.tree(commit))
        except DoesNotApply:
            return False

    def tree(self, commit: str) -> str:
        """Name the commit's files with the patches on them. Raises DoesNotApply."""
        if self.patches and commit not in self._trees:
            try:
                self._trees[commit] = self._patched(self.mirror.resolve(commit))
            except DoesNotApply as error:
                self._trees[commit] = error
        if isinstance(found := self._trees.get(commit, commit), DoesNotApply):
            raise found
        return found

    def diff(self, old: str, new: str) -> Diff:
        """List the files that differ between two commits, each with the patches."""
        return self.mirror.diff(self.tree(old), self.tree(new))

    def changes(self, commit: str) -> Diff:
        """List the files that the patches change in a commit."""
        return self.mirror.diff(commit, self.tree(commit)) if self.patches else {}

    def _patched(self, commit: str) -> str:
        with tempfile.TemporaryDirectory() as folder:
            git = replace(self.mirror.git, index=Path(folder, "index"))
            git("read-tree", commit)
            # A series may have landed as one commit, which has none of its steps but the last.
            landed = next((n for n in range(len(self.patches), 1, -1) if _has(git, *self.patches[:n])), 0)
            for patch in self.patches[landed:]:
                self._carry(git, patch, commit)
            tree = git("write-tree", "--missing-ok")
        # git takes a change of mode alone for one that was applied already.
        has_mode = any(b"\nold mode " in patch.content for patch in self.patches)
        if has_mode or not all(map(keeps_its_mode, self.mirror.diff(commit, tree).values())):
            raise DoesNotApply("--patch cannot carry a changed submodule, link or file mode.", "Leave that part out.")
        return tree

    def _carry(self, git: Git, patch: Patch, commit: str) -> None:
        # First, since a patch that only adds lines may apply a second time.
        if _has(git, patch) or not (complaint := _apply(git, patch.content)):
            return
        if patch.commit and self.mirror.has_in_history(commit, patch.commit):
            return
        before = git("write-tree", "--missing-ok")
        if not _apply(git, patch.content, "--3way"):
            return
        if not self._has_landed(git, patch, commit):
            is_crlf = b"\r\n" in patch.content.partition(b"\n@@")[0]
            cause = "It has Windows line ends." if is_crlf else "Rebase it, or name another commit."
            raise DoesNotApply(
                f"The patch {patch.name} does not apply to {commit[:12]}:\n{complaint}", f"{cause} {_MAKE_ONE}"
            )
        git("read-tree", before)

    def _has_landed(self, git: Git, patch: Patch, commit: str) -> bool:
        """Tell whether the commit got the patch, and its lines were edited since.

        The latest version of the files that the patch fits, in either direction, decides. An older one would take a
        patch that reverts something for one that landed. It overwrites the index.
        """
        entries = git.raw("apply", "--numstat", "-z", "-", stdin=patch.content).split(b"\0")
        paths = [os.fsdecode(entry.split(b"\t", 2)[-1]) for entry in entries if entry]
        for version in git("rev-list", "--first-parent", f"--max-count={_MAX_VERSIONS}", commit, "--", *paths).split():
            git("read-tree", version)
            if _has(git, patch):
                return True
            if not _apply(git, patch.content, "--check"):
                break
        return False

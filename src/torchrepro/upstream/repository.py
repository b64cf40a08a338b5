"""Read a repository other than PyTorch's: a user's project, a submodule, or the target of a pin.

A folder's uncommitted edits become a commit in our own clone, on top of its HEAD. So every state of a project has an
id, which a record can pin and a search can use as an end. The folder itself is only read.
"""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from torchrepro.model.progress import Progress
from torchrepro.options.revision import split_ancestry
from torchrepro.upstream.checkout import Moved, check_out, move_submodules, write_edits
from torchrepro.upstream.git import Git
from torchrepro.upstream.mirror import Mirror
from torchrepro.util.errors import UsageError
from torchrepro.util.state import Home, locked
from torchrepro.util.text import first_line

EDITS = "Uncommitted edits"
_MAX_EDITED = 20_000
_LAST_STATE = "refs/edits/last"
# What tools leave in a folder. These count only where git tracks them.
_LITTER = ("__pycache__/", "*.egg-info/", ".pytest_cache/", ".tox/", ".nox/", "/build/", "/dist/", "*.so", "*.o")


def _is_ignored(git: Git) -> bool:
    """Tell whether a repository ignores the whole of the folder in which git runs."""
    listed = git.attempt("ls-files", "--others", "--ignored", "--exclude-standard", "--directory")
    return listed.text == "./" or bool(listed.code)


class Repository(Mirror):
    """The clone of one such repository. That of a folder has all files, since edits are checked out from it."""

    def __init__(self, url: str, home: Home, progress: Progress, named_by: str) -> None:
        self.folder = Path(url) if Path(url).is_dir() else None
        super().__init__(url, home, progress, named_by, is_whole=bool(self.folder))

    @property
    def _has_history(self) -> bool:
        """False for a folder with no git of its own, such as an unpacked release, or with no commit yet."""
        if self.folder is None:
            return True
        return not Git(self.folder, is_cache=True).attempt("rev-parse", "--verify", "--quiet", "HEAD").code

    def update(self) -> None:
        """Fetch the default branch, unless that has been done."""
        if not self._updated and self._has_history:
            if self.folder is None:
                self._progress.say(f"Fetching from {self.shown}")
            self._fetch("+HEAD:refs/heads/default")
        self._updated = True

    def find(self, name: str) -> str | None:
        if self.has(name):
            return name
        start, steps = split_ancestry(name)
        if not self._has_history or (commit := super().find(start)) is None:
            return None
        found = self.git.attempt("rev-parse", "--verify", "--quiet", f"{commit}{steps}")
        return None if found.code else found.text

    def resolve(self, name: str) -> str:
        if (commit := self.find(name)) is None:
            cause = f"'{first_line(name)}' is not a commit, tag or branch of {self.shown}."
            fix = "A shallow clone lacks older commits: `git fetch --unshallow` gets them."
            raise UsageError(cause, fix if self._has_history else "That folder is not the top of a git repository.")
        return commit

    def present(self) -> str:
        """Name the commit of a folder as it is now, or else that of the default branch."""
        head = self.resolve("HEAD") if self._has_history else None
        if self.folder is None or (head and not (self.folder / ".git").exists()):  # A bare one has no edits.
            assert head
            return head
        with locked(self.path, self._progress.say), tempfile.TemporaryDirectory() as scratch:
            self.create()
            git = Git(self.path, ("core.bare=false",), is_cache=True, index=Path(scratch, "index"), tree=self.folder)
            paths = self._edited() if head else self._without_history(git)
            if head and not paths:
                return head
            git("read-tree", head or "--empty")
            git.raw("update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=b"\0".join(paths))
            # With no git, each state that was tested follows the one before, so there is a history all the same.
            parent = head or git.attempt("rev-parse", "--verify", "--quiet", _LAST_STATE).text
            return self._commit(git, git("write-tree"), parent)

    def _without_history(self, own: Git) -> list[bytes]:
        """List the files of such a folder. If it is part of a repository, what that ignores is left out."""
        assert self.folder
        around = Git(self.folder)
        if around.attempt("rev-parse", "--show-toplevel").code or _is_ignored(around):
            return self._unless_litter(own)
        if not (self.folder / ".git").exists():
            self._progress.warn(f"{self.shown} is not the top of its repository, so that history is not searched.")
        return [*filter(None, around.raw("ls-files", "-z").split(b"\0")), *self._unless_litter(around)]

    def _edited(self) -> list[bytes]:
        assert self.folder
        git = Git(self.folder)

        def changed(submodules: str) -> set[bytes]:
            options = ("--porcelain", "-z", "--no-renames", "--untracked-files=no", f"--ignore-submodules={submodules}")
            return {entry[3:] for entry in git.raw("--no-optional-locks", "status", *options).split(b"\0") if entry}

        tracked = changed("dirty")
        if inside := changed("untracked") - tracked:
            cause = f"The submodule {first_line(os.fsdecode(min(inside)))} of {self.shown} has uncommitted edits."
            raise UsageError(cause, "Commit and push them, since a submodule is fetched from its own address.")
        # `git status` passes over a file that is marked assume-unchanged, or skip-worktree and not sparse.
        for entry in git.raw("ls-files", "-v", "-z").split(b"\0"):
            mark, path = entry[:1], entry[2:]
            if mark == b"h" or (mark in (b"S", b"s") and os.path.lexists(self.folder / os.fsdecode(path))):
                tracked.add(path)
        return [*sorted(tracked), *self._unless_litter(git)]

    def _unless_litter(self, git: Git) -> list[bytes]:
        """List the files that git neither tracks nor ignores, without environments and other repositories."""
        folder = self.folder
        assert folder
        marks = (path for mark in ("pyvenv.cfg", "conda-meta") for path in folder.glob(f"*/{mark}"))
        environments = ["/" + re.sub(r"([][*?\\])", r"\\\1", path.parent.name) for path in marks]
        excluded = [f"--exclude={pattern}" for pattern in (*_LITTER, *environments)]
        listed = git.raw("ls-files", "-z", "--others", "--exclude-standard", *excluded).split(b"\0")
        paths = [path for path in listed if path and not path.endswith(b"/")]
        if len(paths) > _MAX_EDITED:
            cause = f"{self.shown} has more than {_MAX_EDITED:,} files that git does not track."
            raise UsageError(cause, "Name the project's own folder, or list its data in .gitignore.")
        return paths

    def _commit(self, git: Git, tree: str, parent: str) -> str:
        """Make the commit of some edits. The same edits keep their id."""
        if parent and git("rev-parse", f"{parent}^{{tree}}") == tree:
            return parent
        ref = f"refs/edits/{parent}{tree}"
        if not (commit := git.attempt("rev-parse", "--verify", "--quiet", ref).text):
            who = f"you <> {int(time.time())} +0000"
            lines = [f"tree {tree}", *([f"parent {parent}"] if parent else []), f"author {who}", f"committer {who}"]
            text = "\n".join([*lines, "", EDITS, ""]).encode()
            commit = git.raw("hash-object", "-t", "commit", "-w", "--stdin", stdin=text).decode().strip()
        for name in (ref, _LAST_STATE):
            git("update-ref", name, commit)
        return commit

    def is_edits(self, commit: str) -> bool:
        """Tell whether a commit stands for uncommitted edits, and so exists only on this host."""
        return self.has(commit) and bool(self.git("for-each-ref", f"--points-at={commit}", "refs/edits"))

    @property
    def origin(self) -> str:
        """That of a folder is the one that it was cloned from."""
        remote = Git(self.folder, is_cache=True).attempt("config", "remote.origin.url").text if self.folder else ""
        return remote or self.url

    def check_out(
        self,
        folder: Path,
        commit: str,
        trusted: bool,
        edits: Mapping[str, bytes | None] | None = None,
        moved: Moved = (),
    ) -> None:
        """Check a commit out, with its submodules."""
        source = str(self.path) if self.folder and self.resolve(commit) else self.url
        check_out(folder, self.origin, commit, trusted, source=source)
        move_submodules(folder, self.origin, moved, trusted)
        write_edits(folder, edits or {})

    def write(
        self,
        folder: Path,
        commit: str,
        trusted: bool,
        edits: Mapping[str, bytes | None] | None = None,
        moved: Moved = (),
    ) -> None:
        """Do the same in a new folder, and leave none of git's own files."""
        self.check_out(folder, commit, trusted, edits, moved)
        for path in list(folder.rglob(".git")):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)


def submodule_address(mirror: Mirror, commit: str, path: str) -> str | None:
    """Find where a commit's submodule is fetched from. One on this host counts only if the repository is here too."""
    blob = f"{commit}:.gitmodules"
    listing = mirror.git.attempt("config", "-z", "--blob", blob, "--list").stdout.decode(errors="replace")
    settings = dict(entry.partition("\n")[::2] for entry in listing.split("\0"))
    key = next((key for key, value in settings.items() if key.endswith(".path") and value == path), ".path")
    url, base = settings.get(f"{key.removesuffix('.path')}.url", ""), mirror.origin.rstrip("/")
    if url.startswith(("./", "../")):
        for part in url.split("/"):
            base = re.sub(r"[^/:]+\Z", "", base).rstrip("/") if part == ".." else base
            base += "" if part in (".", "..") else part if base.endswith(":") else f"/{part}"
        return base
    is_remote = re.fullmatch(r"(https?|ssh|git)://\w.+|\w[\w.-]*@\w[\w.-]*:.+", url)
    return (
        url if is_remote or (url.startswith(("/", "file:")) and Path(base.removeprefix("file://")).exists()) else None
    )

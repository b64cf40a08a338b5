"""Read the source files of a commit or of a working tree, each known by the hash of its content."""

import hashlib
import os
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Protocol

from torchrepro.upstream.mirror import Mirror
from torchrepro.util.cache import read_packed, write_packed

FOLDERS = ("aten", "c10", "functorch", "test", "tools", "torch", "torchgen")
PYTHON = (".py", ".pyi", ".pyi.in")
NATIVE = (".cpp", ".cc", ".c", ".h", ".hpp", ".cu", ".cuh", ".hip", ".mm")
OPERATOR_LISTS = ("/native_functions.yaml", "/derivatives.yaml")
_MAX_FILE_BYTES = 2**23


def is_indexed(path: str) -> bool:
    """Tell whether the index parses this file: Python, a list of operators, or C++ outside test/."""
    return path.endswith(PYTHON + OPERATOR_LISTS) or (path.endswith(NATIVE) and not path.startswith("test/"))


class Tree(Protocol):
    """The indexed source files of a commit or a folder."""

    @property
    def ids(self) -> dict[str, str]:
        """Map each indexed path to git's id of its content."""

    def read(self, paths: Collection[str]) -> dict[str, bytes]: ...


class CommitTree:
    """A commit's files, read from the mirror."""

    def __init__(self, mirror: Mirror, commit: str) -> None:
        self.mirror, self.commit = mirror, commit

    @cached_property
    def ids(self) -> dict[str, str]:
        entries = os.fsdecode(self.mirror.git.raw("ls-tree", "-r", "-z", self.commit, "--", *FOLDERS)).split("\0")
        files = (entry.partition("\t") for entry in entries if entry.startswith("100"))
        return {path: header.split()[2] for header, _, path in files if is_indexed(path) and path.isprintable()}

    def read(self, paths: Collection[str]) -> dict[str, bytes]:
        contents = self.mirror.blobs([self.ids[path] for path in paths])
        return {path: contents[self.ids[path]][:_MAX_FILE_BYTES] for path in paths}


class WorkingTree:
    """The files of a user's checkout, which is only read."""

    def __init__(self, root: Path, cache: Path) -> None:
        self.root = root
        self._memo = cache / f"stat-{hashlib.sha256(os.fsencode(root)).hexdigest()[:16]}"

    def _stamps(self) -> dict[str, str]:
        stamps, folders = {}, [name for name in FOLDERS if (self.root / name).is_dir()]
        while folders:
            folder = folders.pop()
            with os.scandir(self.root / folder) as entries:
                for entry in entries:
                    path = f"{folder}/{entry.name}"
                    if entry.is_dir(follow_symlinks=False):
                        # A build copies every header into torch/include.
                        if entry.name != "__pycache__" and path != "torch/include":
                            folders.append(path)
                    elif is_indexed(path) and path.isprintable() and entry.is_file():
                        status = entry.stat()
                        stamps[path] = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        return stamps

    @cached_property
    def ids(self) -> dict[str, str]:
        """Hash each file as git does. One is read again only if its size or times have changed."""
        known = read_packed(self._memo, dict[str, tuple[str, str]]) or {}
        now = {}
        for path, stamp in self._stamps().items():
            is_unchanged = path in known and known[path][0] == stamp
            now[path] = known[path] if is_unchanged else (stamp, self._id_of(path))
        if now != known:
            write_packed(self._memo, now)
        return {path: content_id for path, (_, content_id) in now.items()}

    def _id_of(self, path: str) -> str:
        content = self.read([path])[path]
        return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()

    def read(self, paths: Collection[str]) -> dict[str, bytes]:
        def start_of(path: str) -> bytes:
            with (self.root / path).open("rb") as file:
                return file.read(_MAX_FILE_BYTES)

        return {path: start_of(path) for path in paths}

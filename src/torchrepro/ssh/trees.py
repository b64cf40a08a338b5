"""Send a set of files to the other host, except those whose content it already has."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torchrepro.ssh.agent import Manifest
from torchrepro.ssh.connection import Connection
from torchrepro.util.cache import file_sha256
from torchrepro.util.errors import UsageError

_LEFT_OUT = ("__pycache__", ".git")
_MAX_FILES = 20_000

Member = Path | bytes | str  # A file, its content, or the manifest's entry for a folder or a link.


@dataclass(frozen=True)
class SentTree:
    """Files for the other host, by path. Their content gives the tree its name."""

    members: Mapping[str, Member]

    @cached_property
    def manifest(self) -> Manifest:
        return {name: _entry(member) for name, member in sorted(self.members.items())}

    @cached_property
    def name(self) -> str:
        return hashlib.sha256(ascii(self.manifest).encode()).hexdigest()[:16]

    def send(self, connection: Connection, name: str | None = None) -> None:
        sources = {self.manifest[path]: member for path, member in self.members.items() if not isinstance(member, str)}
        needed = connection.call("make_tree", name or self.name, self.manifest)
        connection.send_files((entry, sources[entry]) for entry in needed)


def _entry(member: Member) -> str:
    if isinstance(member, Path):
        return "x" * bool(member.stat().st_mode & 0o100) + file_sha256(member)
    return member if isinstance(member, str) else hashlib.sha256(member).hexdigest()


def members_of(path: Path, name: str) -> dict[str, Member]:
    """Return a file, or a folder and all that is in it, as members of a tree under this name."""
    members = {}
    for inner, member in _walk(path.resolve(), name, path.resolve()):
        members[inner] = member
        if len(members) > _MAX_FILES:
            raise UsageError(f"{path} has more than {_MAX_FILES:,} files to send.", "Give only what is needed.")
    return members


def _walk(path: Path, name: str, root: Path) -> Iterator[tuple[str, Member]]:
    target = Path(os.path.realpath(path)) if path.is_symlink() else None
    if target and target.is_relative_to(root):
        yield name, ">" + Path(os.path.relpath(target, path.parent)).as_posix()
    elif path.is_file():
        yield name, path
    elif path.is_dir():
        yield name, "/"
        for entry in path.iterdir():
            if entry.name not in _LEFT_OUT:
                yield from _walk(entry, f"{name}/{entry.name}", root)

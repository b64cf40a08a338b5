"""Remembers what some folders hold, and undoes what a test then does to them."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MAX_KEPT = 2**26
_Mark = tuple[int, int, int]  # Mode, size and time of change. A folder has only its mode.


def _mark(status: os.stat_result) -> _Mark:
    return (
        (status.st_mode, 0, 0) if stat.S_ISDIR(status.st_mode) else (status.st_mode, status.st_size, status.st_mtime_ns)
    )


def _mount_points() -> set[str]:
    points = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return {os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), point)) for point in points}


class Snapshot:
    """It follows no link and enters no mount, since what lies there may be the host's."""

    def __init__(self, folders: list[str], since: float) -> None:
        """Only files written after `since` are copied. The rest are too many, and tests seldom change them."""
        self._roots = {os.path.realpath(folder, strict=True) for folder in folders}
        self._borders = _mount_points() | self._roots
        self._marks: dict[str, _Mark] = {}
        self._contents: dict[str, bytes] = {}
        room = _MAX_KEPT
        for path, status in self._walk():
            self._marks[path] = _mark(status)
            if stat.S_ISREG(status.st_mode) and status.st_mtime >= since and status.st_size <= room:
                self._contents[path] = Path(path).read_bytes()
                room -= status.st_size

    def _walk(self) -> Iterator[tuple[str, os.stat_result]]:
        """Each folder comes before what it holds."""
        folders = list(self._roots)
        while folders:
            entries = []
            with suppress(PermissionError, FileNotFoundError):
                entries = list(os.scandir(folders.pop()))
            for entry in entries:
                if entry.path not in self._borders:
                    status = entry.stat(follow_symlinks=False)
                    yield entry.path, status
                    if stat.S_ISDIR(status.st_mode):
                        folders.append(entry.path)

    def restore(self) -> str:
        """Returns a path that could not be put back, if there is one."""
        for root in self._roots:
            if os.path.realpath(root, strict=True) != root:  # A link has taken its place.
                return root
        self._borders |= _mount_points()  # A mount moves with the folder around it.
        found = dict(self._walk())
        for path, status in reversed(found.items()):
            if path not in self._marks:
                (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(path)
        for path, mark in self._marks.items():
            if not ((path in found and _mark(found[path]) == mark) or self._put_back(path, mark)):
                return path
        return ""

    def _put_back(self, path: str, mark: _Mark) -> bool:
        mode, _, changed = mark
        with suppress(FileNotFoundError):
            now = os.lstat(path)
            is_hard_link = stat.S_ISREG(now.st_mode) and now.st_nlink > 1  # Its other name may be anywhere.
            if stat.S_IFMT(now.st_mode) != stat.S_IFMT(mode) or is_hard_link or path in self._borders:
                return False
        if stat.S_ISDIR(mode):
            Path(path).mkdir(exist_ok=True)
        elif path in self._contents:
            Path(path).write_bytes(self._contents[path])
            os.utime(path, ns=(changed, changed))
        else:
            return False
        Path(path).chmod(stat.S_IMODE(mode))
        return True

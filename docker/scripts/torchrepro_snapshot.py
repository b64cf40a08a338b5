"""Remembers what some folders hold, and undoes what a test then does to them."""

import ctypes
import errno
import os
import re
import stat
import struct
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

_MAX_KEPT = 2**26
_CACHES = re.compile(r"/__pycache__/[^/]*\.pyc$|/\.pytest_cache/v/cache/(nodeids|lastfailed|stepwise)$")
_MOVED_AWAY = 0x800
_CHANGES = 0x7CE | _MOVED_AWAY  # Every event of inotify but opening, reading and closing after that.
_DONT_FOLLOW = 0x2000000
_EVENT = struct.Struct("iIII")
_Mark = tuple[int, int, int]  # Mode, size and time of change. A folder has only its mode.


def _mark(status: os.stat_result) -> _Mark:
    return (
        (status.st_mode, 0, 0) if stat.S_ISDIR(status.st_mode) else (status.st_mode, status.st_size, status.st_mtime_ns)
    )


def _mount_points() -> set[str]:
    points = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return {os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), point)) for point in points}


def _folder_of(path: str) -> str:
    return path.rpartition("/")[0] or "/"


class _Watch:
    """Has inotify tell in which folders something changed. A look at every file takes longer than a test."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._folders: dict[int, str] = {}

    def add(self, folders: Iterable[str]) -> None:
        for folder in folders:
            if self._descriptor >= 0:
                number = self._libc.inotify_add_watch(self._descriptor, os.fsencode(folder), _CHANGES | _DONT_FOLLOW)
                self._folders[number] = folder
                if number < 0 and ctypes.get_errno() != errno.EACCES:  # Most likely the user has no watches left.
                    self.close()

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def changed(self) -> set[str] | None:
        """The folders that changed since the last call, or None if that is not known."""
        if self._descriptor < 0:
            return None
        events = bytearray()
        with suppress(BlockingIOError):
            while True:
                events += os.read(self._descriptor, 2**20)
        changed, at = set(), 0
        while at < len(events):
            number, kind, _, length = _EVENT.unpack_from(events, at)
            at += _EVENT.size + length
            if number < 0 or kind & _MOVED_AWAY:  # Events were lost, or those of a whole tree name the wrong place.
                self.close()
                return None
            changed.add(self._folders[number])
        return changed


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
        self._folders = {*self._roots, *(path for path, mark in self._marks.items() if stat.S_ISDIR(mark[0]))}
        self._watch = _Watch()
        self._watch.add(self._folders)

    def leave(self) -> None:
        """For a fork, which must not have a file open that a new process would not."""
        self._watch.close()

    def _walk(self, untouched: Container[str] = ()) -> Iterator[tuple[str, os.stat_result]]:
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
                    if stat.S_ISDIR(status.st_mode) and entry.path not in untouched:
                        folders.append(entry.path)

    def restore(self) -> str:
        """Returns a path that could not be put back, if there is one."""
        for root in self._roots:
            if os.path.realpath(root, strict=True) != root:  # A link has taken its place.
                return root
        self._borders |= _mount_points()  # A mount moves with the folder around it.
        touched = self._touched()
        found = dict(self._walk(self._folders - touched))
        for path, status in reversed(found.items()):
            if path not in self._marks:
                (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(path)
        for path, mark in self._marks.items():
            is_same = _mark(found[path]) == mark if path in found else _folder_of(path) not in touched
            if not (is_same or self._put_back(path, mark)):
                return path
        self._watch.add(touched)  # Some have been made again.
        self._watch.changed()  # That was us.
        return ""

    def _touched(self) -> set[str]:
        """The folders in which something may have changed, and those that lead to them."""
        changed = self._watch.changed()
        if changed is None:
            return self._folders
        touched = set(self._roots)
        for folder in changed:
            touched.update(self._folders.intersection(map(str, (Path(folder), *Path(folder).parents))))
        return touched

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
        elif stat.S_ISREG(mode) and _CACHES.search(path):
            Path(path).unlink(missing_ok=True)  # It was out of date, and the next try makes it again too.
            return True
        else:
            return False
        Path(path).chmod(stat.S_IMODE(mode))
        return True

"""Find what has changed in the container that we are in, since its image was made.

Until our first step, every change is the user's, and shows in a time. Steps change times too, so each file's is noted
before the first, and compared with that from then on.
"""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import inf
from pathlib import Path

from msgspec import Struct

from torchrepro.engine.stamp import Stamp
from torchrepro.util.cache import read_packed, write_packed

_OUR_CODE = os.fsencode(__file__)
_CODE = re.compile(rb".*\.(py|pth|so[.\d]*)")  # Steps leave other new files, which do no harm.


class _FirstLook(Struct):
    times: dict[bytes, float]
    changed: set[bytes]


def changes(folders: Sequence[str], stamp: Stamp, notes: Path) -> list[str]:
    """List the changed, removed and added files. A folder stands for a file that it lost before the first look."""
    now = {path: status for folder in folders for path, status in _walk(os.fsencode(folder))}
    times = {path: status.st_mtime for path, status in now.items() if not path.endswith(b"/")}
    if (first := read_packed(notes, _FirstLook)) is None:
        started = _start_of_container(stamp)  # A copy may keep its file's old mtime, but not its ctime.
        newer = {x for x, of in now.items() if of.st_mtime > stamp.made or (x in times and of.st_ctime > started)}
        write_packed(notes, first := _FirstLook(times, newer - {re.sub(rb"[^/]+/?$", b"", x) for x in newer}))
    other = {path for path, then in first.times.items() if times.get(path) != then}
    added = filter(_CODE.fullmatch, times.keys() - first.times.keys())
    return sorted(map(os.fsdecode, {*first.changed, *other, *added}))


def _start_of_container(stamp: Stamp) -> float:
    with suppress(OSError):
        if stamp.text.encode() in Path("/proc/1/environ").read_bytes():  # Else the first process is another's.
            ticks = int(Path("/proc/1/stat").read_bytes().rpartition(b")")[2].split()[19])
            return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
    return inf


def _walk(folder: bytes) -> Iterator[tuple[bytes, os.stat_result]]:
    """List files and folders, without bytecode and our own clone. A folder's path ends in a slash."""
    own, is_explained = os.stat(folder), False  # noqa: PTH116
    with os.scandir(folder) as entries:
        for entry in entries:
            status = entry.stat(follow_symlinks=False)
            if entry.name == b"__pycache__" or _OUR_CODE.startswith(entry.path + b"/"):
                is_explained |= status.st_mtime >= own.st_mtime
            elif entry.is_dir(follow_symlinks=False):
                yield from _walk(entry.path)
            else:
                yield entry.path, status
    if not is_explained:
        yield folder + b"/", own

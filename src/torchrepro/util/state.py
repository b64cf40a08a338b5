"""Find the state and cache folders, and write and lock files in them safely."""

import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import msgspec
import platformdirs
from filelock import FileLock, Timeout

from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.paths import user_path
from torchrepro.util.units import show_size

T = TypeVar("T")

MARK = ".torchrepro"  # An empty file, in a folder whose name alone would not prove that we made it.


@dataclass(frozen=True)
class Home:
    """This user's state folder and cache folder. TORCHREPRO_HOME puts both in one place."""

    state: Path  # What cannot be made again.
    cache: Path

    @classmethod
    def from_environment(cls, base: Path) -> Self:
        if chosen := os.environ.get("TORCHREPRO_HOME"):
            root = user_path(base, chosen)
            home = cls(root, root / "cache")
        else:
            home = cls(platformdirs.user_state_path("torchrepro"), platformdirs.user_cache_path("torchrepro"))
        if os.name == "posix" and ":" in f"{home.state}{home.cache}":
            raise UsageError(f"No engine can mount from {home.state}.", "Set TORCHREPRO_HOME to a path with no colon.")
        return home

    @property
    def runs(self) -> Path:
        return self.state / "runs"

    def leases(self) -> list[Path]:
        """List the scratch folders of processes that are alive or were killed. Other folders in live/ are left out."""
        named = (path for path in (self.state / "live").glob("*/") if re.fullmatch("[0-9a-f]{8}", path.name))
        return [path for path in named if path.with_name(f"{path.name}.lock").exists() or any(path.glob("engine-*"))]


def make_marked(folder: Path) -> Path:
    """Make a folder that `gc` may remove whole. One that exists is left as it is, since it may be someone else's."""
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        (folder / MARK).touch()
    return folder


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file so that a reader, even after a crash, finds either the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def append_line(path: Path, line: bytes) -> None:
    """Add a line to a file, so that it outlasts a crash."""
    with path.open("ab") as file:
        file.write(b"\n" + line)  # The newline comes first, to end a line that was cut off.
        file.flush()
        os.fsync(file.fileno())


def read_lines(path: Path, kind: type[T], max_bytes: int) -> Iterator[T]:
    """Decode the JSON lines of `append_line`, but for those that a kill or a full disk cut off. A link has none."""
    decode = msgspec.json.Decoder(kind).decode
    if path.is_symlink() or not path.is_file():
        return
    with suppress(FileNotFoundError), path.open("rb") as file:  # Its writer may just have ended.
        if os.fstat(file.fileno()).st_size > max_bytes:
            raise ValueError(f"{path.name} is larger than {show_size(max_bytes)}")
        for line in file:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                yield decode(line)


def lock_for(path: Path) -> FileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f"{path.name}.lock"), thread_local=False)


def is_locked(path: Path) -> bool:
    if not path.with_name(f"{path.name}.lock").exists():
        return False
    try:
        with lock_for(path).acquire(timeout=0):
            return False
    except OSError:  # A timeout, or a lock that is not ours to try.
        return True


@contextmanager
def locked(path: Path, say: Callable[[str], None]) -> Iterator[None]:
    """Hold the lock on `path`, which other jobs on this host respect. If it has to wait, it says so."""
    lock = lock_for(path)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        say(f"Waiting for another job to finish with {path}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def free_space(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))).free


def require_space(folder: Path, needed: int, purpose: str, fix: str) -> None:
    """Raise InfraError unless the folder's disk has this many bytes free."""
    if (free := free_space(folder)) < needed:
        raise InfraError(f"{folder} has {show_size(free)} free, and {purpose} needs {show_size(needed)}.", fix)


def folder_size(folder: Path) -> int:
    return sum(Path(root, name).lstat().st_size for root, _, names in os.walk(folder) for name in names)

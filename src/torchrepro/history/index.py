"""Keep what was read from the records in a SQLite file, so that each job is read only once.

The index is only a cache. If it is missing, damaged or of another version, it is made again from the records. The first
call on a host therefore pulls every record of the nights that it shows.
"""

import sqlite3
import zlib
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import msgspec

from torchrepro.model.progress import Progress
from torchrepro.util.errors import InfraError
from torchrepro.util.state import locked

T = TypeVar("T")

_VERSION = 5
_SCHEMA = f"""
BEGIN;
CREATE TABLE entries (kind TEXT, key TEXT, value BLOB NOT NULL, PRIMARY KEY (kind, key));
CREATE TABLE names (category TEXT, first INTEGER, value BLOB NOT NULL, PRIMARY KEY (category, first));
PRAGMA user_version = {_VERSION};
COMMIT;
"""


class DamagedIndex(Exception):
    """The index is damaged or of another version, and has to be made again."""


class HistoryIndex:
    """A store of typed values by kind and key, and of each category's test names.

    Each value goes through zlib together with its key, so a checksum finds the damage that SQLite does not.
    """

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._names: dict[str, list[str]] = {}
        if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            connection.executescript(_SCHEMA)
        if connection.execute("PRAGMA user_version").fetchone() != (_VERSION,):
            raise DamagedIndex

    def get(self, kind: str, key: str, shape: type[T]) -> T | None:
        row = self._connection.execute("SELECT value FROM entries WHERE kind = ? AND key = ?", (kind, key)).fetchone()
        return _decoded(row[0], f"{kind} {key}", shape) if row else None

    def require(self, kind: str, key: str, shape: type[T]) -> T:
        """Get a value that must be there, unless the index is damaged."""
        if (value := self.get(kind, key, shape)) is None:
            raise DamagedIndex
        return value

    def put(self, kind: str, key: str, value: object, compress: bool = True) -> None:
        row = (kind, key, _encoded(value, f"{kind} {key}", compress))
        self._connection.execute("REPLACE INTO entries VALUES (?, ?, ?)", row)

    def names(self, category: str) -> list[str]:
        """List every test that the category has had. A test's number is its place here, and never changes."""
        if category not in self._names:
            names: list[str] = []
            query = "SELECT value FROM names WHERE category = ? ORDER BY first"
            for (value,) in self._connection.execute(query, (category,)):
                names += _decoded(value, f"{category} {len(names)}", list[str])
            if len(names) != (self.get("count", category, int) or 0):
                raise DamagedIndex
            self._names[category] = names
        return self._names[category]

    def add_names(self, category: str, new: list[str]) -> None:
        names = self.names(category)
        if new:
            row = (category, len(names), _encoded(new, f"{category} {len(names)}"))
            self._connection.execute("INSERT INTO names VALUES (?, ?, ?)", row)
            names += new
            self.put("count", category, len(names))

    def commit(self) -> None:
        self._connection.commit()


def _encoded(value: object, key: str, compress: bool = True) -> bytes:
    return zlib.compress(f"{key}\n".encode() + msgspec.msgpack.encode(value), int(compress))


def _decoded(value: bytes, key: str, shape: type[T]) -> T:
    try:
        content, start = zlib.decompress(value), f"{key}\n".encode()
        if content.startswith(start):
            return msgspec.msgpack.decode(memoryview(content)[len(start) :], type=shape)
    except (zlib.error, TypeError, msgspec.DecodeError):
        pass
    raise DamagedIndex


def with_index(path: Path, progress: Progress, work: Callable[[HistoryIndex], T]) -> T:
    """Call `work` with the open index, in one process at a time.

    Damage can show at any read, so `work` may be started again on an empty index.
    """

    def attempt() -> T:
        with closing(sqlite3.connect(path)) as connection:
            return work(HistoryIndex(connection))

    with locked(path, progress.say):
        try:
            return attempt()
        except (DamagedIndex, sqlite3.Error, UnicodeDecodeError) as error:  # SQLite's message may quote the damage.
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR_WRITE")):
                raise _unusable(path, error) from None
        progress.say("The index is damaged or of another version, so it is made again from the records.")
        for file in (path, path.with_name(f"{path.name}-journal")):
            file.unlink(missing_ok=True)
        try:
            return attempt()
        except sqlite3.Error as error:
            raise _unusable(path, error) from None


def _unusable(path: Path, error: Exception) -> InfraError:
    return InfraError(f"{path} cannot be written: {error}.", "Check permissions and free space.")

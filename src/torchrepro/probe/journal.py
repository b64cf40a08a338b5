"""Everything that a bisection learns, on disk at once, so that the same command resumes it."""

import os
from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Generic, Literal, TypeVar

import msgspec

from torchrepro.util.errors import UsageError
from torchrepro.util.state import Home, write_atomically

FORMAT = 1


class JournalEntry(msgspec.Struct, frozen=True, kw_only=True):
    key: str
    format: int = FORMAT


class Tried(JournalEntry, frozen=True):
    """One run of a test. The key names the image; the file names the test, its scope and the GPU model."""

    result: Literal["passed", "failed", "absent"]
    signature: str = ""
    message: str = ""
    whole_file: bool = False

    @property
    def state(self) -> tuple[str, str]:
        return self.result, self.signature


class Built(JournalEntry, frozen=True):
    """One compile. The key is the commit; the file names the toolchain and flags."""

    image: str | None  # None if the compile failed.
    is_broken: bool = False  # It failed in an empty tree. Earlier releases did not try that, so theirs are made again.


E = TypeVar("E", bound=JournalEntry)


class Journal(Generic[E]):
    def __init__(self, home: Home, name: str, kind: type[E], forget: bool = False) -> None:
        self.path: Path = home.state / "bisect" / f"{name}.jsonl"
        self.earlier: dict[str, list[E]] = {}  # What the file held when it was opened, by key.
        self.added: dict[str, list[E]] = {}
        if forget:
            self.path.unlink(missing_ok=True)
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with suppress(ValueError):  # A kill can cut a line off. That run is simply made again.
                if msgspec.json.decode(line, type=JournalEntry).format > FORMAT:
                    raise UsageError(f"{self.path} is from a newer torchrepro.", "Update torchrepro.")
                entry = msgspec.json.decode(line, type=kind)
                self.earlier.setdefault(entry.key, []).append(entry)

    @property
    def entries(self) -> Mapping[str, list[E]]:
        """The last word on each key: ours, or else the earlier one."""
        return ChainMap(self.added, self.earlier)

    def add(self, entry: E) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            file.write(_line(entry))
            file.flush()
            os.fsync(file.fileno())
        self.added.setdefault(entry.key, []).append(entry)

    def drop_earlier(self) -> None:
        self.earlier.clear()
        write_atomically(self.path, b"".join(_line(entry) for entries in self.added.values() for entry in entries))


def _line(entry: JournalEntry) -> bytes:
    return b"\n" + msgspec.json.encode(entry)  # The newline comes first, to end a line that was cut off.

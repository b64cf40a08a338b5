"""Store each trial and each compile of a bisection at once, so that the same command resumes it.

A journal is a file in the state folder's bisect/, with one line of JSON for each entry: the entry's own fields, its
`key`, and the `format`. In a journal of trials, the key names the image, and the file's name stands for the test, its
scope and the GPU model. In a journal of builds, the key is the commit, and the name stands for the toolchain and flags.
"""

from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from torchrepro.util.errors import UsageError
from torchrepro.util.state import Home, append_line, write_atomically

FORMAT = 1

E = TypeVar("E", bound=msgspec.Struct)


class Built(msgspec.Struct, frozen=True):
    """The result of one compile."""

    image: str | None  # None if the compile failed.
    is_broken: bool = False  # It failed, and not by a fault that was seen to be the host's.


class _Heading(msgspec.Struct):
    key: str
    format: int = FORMAT


class Journal(Generic[E]):
    """Entries by key, with those of earlier commands kept apart from those of this one."""

    def __init__(self, home: Home, name: str, kind: type[E], forget: bool = False) -> None:
        self.path: Path = home.state / "bisect" / f"{name}.jsonl"
        self.earlier: dict[str, list[E]] = {}  # What the file held when it was opened.
        self.added: dict[str, list[E]] = {}
        if forget:
            self.path.unlink(missing_ok=True)
        lines = self.path.read_bytes().splitlines() if self.path.exists() else []
        for line in lines:
            with suppress(ValueError):  # A kill can cut a line off. That run is simply made again.
                heading = msgspec.json.decode(line, type=_Heading)
                if heading.format > FORMAT:
                    raise UsageError(f"{self.path} is from a newer torchrepro.", "Update torchrepro.")
                entry = msgspec.json.decode(line, type=kind)
                self.earlier.setdefault(heading.key, []).append(entry)

    @property
    def entries(self) -> Mapping[str, list[E]]:
        """For each key, the entries of this command, or else the earlier ones."""
        return ChainMap(self.added, self.earlier)

    def add(self, key: str, entry: E) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        append_line(self.path, _line(key, entry))
        self.added.setdefault(key, []).append(entry)

    def drop_earlier(self) -> None:
        self.earlier.clear()
        lines = (_line(key, entry) for key, entries in self.added.items() for entry in entries)
        write_atomically(self.path, b"\n".join(lines))


def _line(key: str, entry: msgspec.Struct) -> bytes:
    fields = msgspec.structs.asdict(entry) | msgspec.structs.asdict(_Heading(key))
    return msgspec.json.encode(fields)

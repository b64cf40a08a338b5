"""Find text in a log of any size and content, in constant memory."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

from torchrepro.util.text import printable

_CHUNK = 2**22
_OVERLAP = 1024  # Longer than any marker or test id.
_MAX_HITS = 100_000  # Per marker. `--subprocess` files start one process for each test.


@dataclass(frozen=True)
class Log:
    """An open log file, addressed by byte offsets."""

    file: BinaryIO

    @property
    def size(self) -> int:
        return self.file.seek(0, 2)

    def read(self, start: int, length: int) -> bytes:
        self.file.seek(start)
        return self.file.read(length)

    def text(self, start: int, length: int) -> str:
        return printable(self.read(max(start, 0), length).decode(errors="replace"))

    def tail(self, length: int) -> str:
        """Return the whole lines in the last `length` bytes."""
        start = self.size - length
        text = self.text(start, length).strip()
        return (text.partition("\n")[2] or text) if start > 0 else text

    def _chunks(self, start: int, size: int) -> Iterator[tuple[int, bytes]]:
        while chunk := self.read(start, size + _OVERLAP):
            yield start, chunk
            start += size

    def find_all(self, markers: Iterable[bytes]) -> dict[bytes, list[int]]:
        """Find the offset just after each occurrence of each marker, in one pass."""
        hits: dict[bytes, list[int]] = {marker: [] for marker in markers}
        for start, chunk in self._chunks(0, _CHUNK):
            for marker, offsets in hits.items():
                at = chunk.find(marker)
                while 0 <= at < _CHUNK and len(offsets) < _MAX_HITS:
                    offsets.append(start + at + len(marker))
                    at = chunk.find(marker, at + 1)
        return hits

    def rest_of_line(self, offset: int, limit: int = _OVERLAP) -> str:
        return printable(self.read(offset, limit).partition(b"\n")[0].decode(errors="replace")).strip()

    def find(self, marker: bytes, offset: int, limit: int) -> int:
        """Return the offset at which the marker next starts, or the limit."""
        return self.search(re.compile(re.escape(marker)), offset, limit)

    def search(self, pattern: re.Pattern[bytes], offset: int, limit: int) -> int:
        """Return the offset at which the pattern next matches, or the limit."""
        for start, chunk in self._chunks(offset, 2**14):
            if match := pattern.search(chunk):
                return min(start + match.start(), limit)
            if start >= limit:
                break
        return limit

    def count(self, marker: bytes, start: int, end: int) -> int:
        lengths = ((at, min(_CHUNK + len(marker) - 1, end - at)) for at in range(start, end, _CHUNK))
        return sum(self.read(at, length).count(marker) for at, length in lengths)

    def last_match(self, pattern: re.Pattern[bytes], start: int, end: int) -> tuple[int, str] | None:
        """Find the last match between two offsets, and return the offset and text of its first group."""
        while end > start:
            begin = max(start, end - _CHUNK)
            if matches := list(pattern.finditer(self.read(begin, end - begin))):
                return begin + matches[-1].start(1), printable(matches[-1][1].decode(errors="replace"))
            end = begin + _OVERLAP if begin > start else start
        return None

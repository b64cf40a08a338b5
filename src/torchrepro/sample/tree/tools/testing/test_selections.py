"""Split long test files into pieces, and deal the pieces out to shards."""

import json
import math
from typing import NamedTuple

SECONDS_PER_PIECE = 600


class Piece(NamedTuple):
    name: str
    number: int
    count: int
    seconds: float | None

    def __str__(self):
        return f"{self.name} {self.number}/{self.count}"


def read_times(root):
    path = root / ".additional_ci_files" / "test-times.json"
    return json.loads(path.read_text()).get("default", {}).get("default", {}) if path.is_file() else {}


def split(name, seconds):
    if seconds is None:
        return [Piece(name, 1, 1, None)]
    count = max(1, math.ceil(seconds / SECONDS_PER_PIECE))
    return [Piece(name, number, count, seconds / count) for number in range(1, count + 1)]


def calculate_shards(names, times, count):
    """Timed pieces go, longest first, to the lightest shard. The others go round robin."""
    pieces = [piece for name in names for piece in split(name, times.get(name))]
    shards = [[] for _ in range(count)]
    for piece in sorted((piece for piece in pieces if piece.seconds is not None), key=lambda piece: -piece.seconds):
        min(shards, key=lambda shard: sum(dealt.seconds for dealt in shard)).append(piece)
    for index, piece in enumerate(piece for piece in pieces if piece.seconds is None):
        shards[index % count].append(piece)
    return shards

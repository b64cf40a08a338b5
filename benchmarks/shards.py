"""How evenly shards share a real suite."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks._harness import Bench, Measurement
from torchrepro.testing.shards import balance

SHARDS = 8


def add_options(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--test-seconds", type=Path, help="JSON of test name to seconds (needed for this benchmark)")


def measure(bench: Bench) -> Iterator[Measurement]:
    if bench.options.test_seconds is None:
        print("Skipped: it needs --test-seconds.")
        return
    seconds = list(json.loads(bench.options.test_seconds.read_text()).values())

    def longest(chosen: list[int]) -> float:
        return float(
            max(sum(s for s, at in zip(seconds, chosen, strict=True) if at == shard) for shard in range(SHARDS))
        )

    bound = max(sum(seconds) / SHARDS, *seconds)
    round_robin = longest([index % SHARDS for index in range(len(seconds))]) / bound
    basis = f"{len(seconds)} files; round robin gives {round_robin:.2f}x"
    yield Measurement(
        f"Longest of {SHARDS} shards, over the lower bound", longest(balance(seconds, SHARDS)) / bound, 1.05, "x", basis
    )

"""Spread commands over shards so that the longest shard is as short as can be."""

from collections.abc import Sequence


def balance(seconds: Sequence[float], shards: int) -> list[int]:
    """The shard, from 0, of each command: the longest first, each to the emptiest. The same on every host."""
    loads = [(0.0, 0)] * shards
    chosen = [0] * len(seconds)
    for index in sorted(range(len(seconds)), key=lambda index: -seconds[index]):
        shard = chosen[index] = loads.index(min(loads))
        loads[shard] = (loads[shard][0] + seconds[index], loads[shard][1] + 1)
    return chosen

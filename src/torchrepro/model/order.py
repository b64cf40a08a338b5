"""Sort this host's runs in the order in which they were made: by id, unless a clock was wrong."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import msgspec

from torchrepro.model.record import RUN_ID_PATTERN
from torchrepro.model.run import Run
from torchrepro.util.cache import read_json
from torchrepro.util.state import Home, write_atomically

_RUN_ID = re.compile(RUN_ID_PATTERN)


def ids_in(folder: Path) -> list[str]:
    """List the names in a folder that are run ids."""
    return list(filter(_RUN_ID.fullmatch, os.listdir(folder))) if folder.is_dir() else []  # noqa: PTH208


def _moved(home: Home) -> dict[str, str]:
    return read_json(home.state / "order.json", dict[str, str]) or {}


def places(home: Home) -> Callable[[str], str]:
    """Return a key function that sorts run ids, oldest first."""
    moved = _moved(home)
    return lambda run_id: moved.get(run_id, run_id)


def oldest_first(home: Home, runs: Iterable[Run]) -> list[Run]:
    """Sort runs, oldest first. A sum of shards is as new as its newest shard."""
    place = places(home)
    return sorted(runs, key=lambda run: max(map(place, run.record.merged_from or [run.record.id])))


def place_before(home: Home, moment: str, ids: Collection[str]) -> None:
    """Record that these runs came before the id `moment`, whatever their clock said. They keep their order."""
    place = places(home)
    # A space sorts before every digit.
    ahead = {run_id: f"{moment[:-1]} {place(run_id)}" for run_id in ids if place(run_id) > moment}
    if ahead:
        write_atomically(home.state / "order.json", msgspec.json.encode(_moved(home) | ahead))

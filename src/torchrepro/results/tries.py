"""Find the tries that docker/scripts/torchrepro_forks.py made in one command, each as if it had been the only one."""

from collections.abc import Iterator
from io import BytesIO
from itertools import count
from pathlib import Path

import msgspec

from torchrepro.results.cases import Ending
from torchrepro.results.logscan import Log
from torchrepro.results.run_test_log import Markers

_FOLDER = "torchrepro-tries"
_MAX_LOG = 2**22


def find_tries(reports: Path, log: Log) -> Iterator[tuple[Path, Markers, Ending]]:
    """Yield the folder of reports, the log and the ending of each try that finished."""
    imported = start = _start_of(1, log, 0)
    for number in count(1):
        folder = reports / _FOLDER / str(number)
        try:
            code: int | None = msgspec.json.decode(folder.with_suffix(".json").read_bytes(), type=int | None)
        except (OSError, ValueError):
            return
        end = _start_of(number + 1, log, start)
        own = _end_of(log, 0, imported) + _end_of(log, start, end)
        yield folder, Markers(Log(BytesIO(own))), Ending(code, "The try timed out." if code is None else "")
        start = end


def has_tries(reports: Path) -> bool:
    return (reports / _FOLDER / "1.json").is_file()


def _start_of(number: int, log: Log, offset: int) -> int:
    return log.find(f"\ntorchrepro: try {number} starts\n".encode(), offset, log.size)


def _end_of(log: Log, start: int, end: int) -> bytes:
    start = max(start, end - _MAX_LOG)
    return log.read(start, end - start)

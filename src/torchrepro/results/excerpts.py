"""Cut one test's parts out of a command's log."""

import re
from collections.abc import Iterator

from torchrepro.model.testid import EXTERNAL, TestId
from torchrepro.results.logscan import Log
from torchrepro.results.merging import variant_of
from torchrepro.results.run_test_log import NODE, Markers

# Another test starts, or a section of pytest's summary does. A row of "_ _ _" only divides a traceback.
_NEXT = re.compile(rf"\n(?:{NODE} |_+ [^\s_].{{0,400}} _+\r?\n|=+ .{{1,200}} =+\r?\n|-+ generated xml )".encode())


def parts_of(log: Log, test: str, variant: str) -> Iterator[tuple[int, int]]:
    """Yield the offsets of each attempt, and of each section with its traceback and captured output."""
    node = test.removeprefix(EXTERNAL if test.startswith(EXTERNAL) else "test/")
    title = re.escape(TestId.parse(test).dotted)
    own = re.compile(rf"\n(?:(?:test/)?{re.escape(node)} |_+ (?:ERROR at \w+ of )?{title} _)".encode())
    at, limit = _backend(log, variant) if variant else (0, log.size)
    start = log.search(own, at, limit)
    while start < limit:
        end = log.search(_NEXT, start + 1, limit)
        yield start + 1, end
        start = log.search(own, end, limit)


def _backend(log: Log, variant: str) -> tuple[int, int]:
    """Find one backend's part of the log. run_test.py repeats a distributed file for each backend in turn."""
    processes = [(process.offset, variant_of(process.report)) for process in Markers(log).announced.values()]
    start = next((offset for offset, own in processes if own == variant), 0)
    end = next((offset for offset, own in processes if start and offset > start and own != variant), log.size)
    return start, end

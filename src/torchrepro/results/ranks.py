"""Find the traceback of the rank that failed first, among those of the ranks that failed because of it.

Neither torchrun nor PyTorch's harness can be asked. Each blames the first process that it saw exit, and a rank that has
lost its peer often exits sooner than the peer does.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from torchrepro.results.logscan import Log
from torchrepro.results.wrappers import is_from_a_peer

# torchrun's --tee writes the first label, and torch the second, before each line of an uncaught exception.
_LABELS = re.compile(r"^(?:\[(?!rank)[a-z_]+\d+\]:)?(\[rank\d+\]: ?)?", re.MULTILINE)
_TRACEBACK = "Traceback (most recent call last):"
_CAUGHT = b"Caught exception: "
_LOG_PREFIX = re.compile(r"^(?:\[rank\d+\]: ?)?E\d{4} [^\]\n]*\] ?", re.MULTILINE)
_LOGGED = re.compile(r"\s*(Traceback .*?)\n *exiting process \d+ with exit code", re.DOTALL)
_TEST = re.compile(r"^To execute this test.*\n.* (\S+)$", re.MULTILINE)
_MAX_LOGGED = 2**16
_MAX_READ = 2000  # Of the tracebacks in one log.


def without_labels(output: str) -> str:
    return _LABELS.sub("", output)


def _first_own(tracebacks: Iterable[str]) -> str:
    return next((text for text in tracebacks if not is_from_a_peer(without_labels(text))), "")


def first_to_raise(output: str) -> str:
    """Return the lines of the first rank that ended with an error of its own, or nothing."""
    lines: dict[str, list[str]] = defaultdict(list)
    rank = ""
    for line in output.splitlines():
        labels = _LABELS.match(line)
        if labels and (text := line[labels.end() :]):  # An empty line has no label, and stays with the one before.
            rank = labels[1] or ""
            rank = rank if rank.endswith(" ") and (rank in lines or text == _TRACEBACK) else ""
        if rank:
            lines[rank].append(line)
    return _first_own("\n".join(own).strip() for own in lines.values())


def logged_by_ranks(log: Log) -> dict[str, str]:
    """Map each distributed test, as `Class.test_name`, to the logged traceback of its first rank to raise."""
    logged = defaultdict(list)
    for offset in log.find_all([_CAUGHT])[_CAUGHT][:_MAX_READ]:
        record = _LOGGED.match(_LOG_PREFIX.sub("", log.text(offset, _MAX_LOGGED)))
        if record and (test := _TEST.search(record[1])):
            logged[test[1]].append(record[1])
    return {test: _first_own(tracebacks) for test, tracebacks in logged.items()}

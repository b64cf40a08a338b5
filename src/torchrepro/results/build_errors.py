"""Find the cause in the log of a failed build. What comes after it is only each tool giving up in turn."""

import re
from collections.abc import Iterable
from itertools import takewhile

from torchrepro.results.logscan import Log

_MAX_LINES = 25
_MAX_WIDTH = 300
_WINDOW = 2**18  # A linker's command line alone can take 100 kB.
_NINJA = b"\nFAILED: "
_CMAKE = b"CMake Error"
_TRACEBACK = "Traceback (most recent call last):"
_NEXT_JOB = re.compile(r"\[\d+/\d+\] |ninja: |FAILED: ")
# gcc, clang and their linkers, nvcc, and MSVC.
_DIAGNOSTIC = re.compile(r"\S.*: (fatal )?error( \w+)?: |.*: undefined reference to ")
_LEAD_IN = re.compile(r"In file included from | +from |\S+: In |\S+:\d+:\d+: +required ")
_COMPLAINT = re.compile(r"\berror\b|Error\b|\bERROR\b|^E: |command not found")
_NETWORK = re.compile(
    r"Temporary failure in name resolution|Name or service not known|Could ?n[o']t resolve host|Network is unreachable"
    r"|Connection (refused|reset|timed out)|Read timed out|CERTIFICATE_VERIFY_FAILED|SSL certificate problem|ProxyError"
    r"|(HTTP Error|returned error:) (429|5\d\d)|too many 5\d\d error"
)


def first_error(log: Log) -> str:
    hits = log.find_all([_NINJA, _CMAKE])
    tail = log.tail(_WINDOW).splitlines()
    if hits[_NINJA]:
        lines = _failed_job(log.text(hits[_NINJA][0], _WINDOW).splitlines())
    elif hits[_CMAKE]:
        lines = _cmake_error(log.text(hits[_CMAKE][0] - len(_CMAKE), _WINDOW).splitlines())
    else:
        lines = []
    return _fitted(lines or _diagnostic(tail) or _last_words(tail))


def network_fault(cause: str, log: Log) -> str | None:
    """The line that says so. pip explains in the warnings just above its error."""
    lines = cause.splitlines()
    if any(map(_DIAGNOSTIC.match, lines)):
        return None
    return next((_fitted([line]) for line in lines + log.tail(2**13).splitlines()[-10:] if _NETWORK.search(line)), None)


def _failed_job(lines: list[str]) -> list[str]:
    """ninja prints the job's outputs, its command line, and then what it said."""
    said = list(takewhile(lambda line: not _NEXT_JOB.match(line), lines[2:]))
    return _diagnostic(said) or _cmake_error(said) or _exception(said) or said[-_MAX_LINES:] or [f"FAILED: {lines[0]}"]


def _cmake_error(lines: list[str]) -> list[str]:
    """Its text is indented under a heading that says only where."""
    for start, heading in enumerate(lines):
        if heading.startswith(_CMAKE.decode()):
            body = takewhile(lambda line: line[:1] in ("", " ") or line.startswith("Call Stack"), lines[start + 1 :])
            return [heading, *filter(None, body)]
    return []


def _diagnostic(lines: list[str]) -> list[str]:
    """The compiler's first error, with the include that led to it and the source lines and notes under it."""
    at = next((at for at, line in enumerate(lines) if _DIAGNOSTIC.match(line)), None)
    if at is None:
        return []
    lead_in = list(takewhile(_LEAD_IN.match, reversed(lines[:at])))[::-1]
    rest = takewhile(lambda line: line.startswith((" ", ">>>")) or ": note: " in line, lines[at + 1 :])
    return [*lead_in[:3], lines[at], *rest]


def _exception(lines: list[str]) -> list[str]:
    """The end of the last traceback."""
    if _TRACEBACK not in lines:
        return []
    after = lines[len(lines) - lines[::-1].index(_TRACEBACK) :]
    frames = list(takewhile(lambda line: line.startswith(" "), after))
    return [*frames[-3:], *after[len(frames) :][:5]]


def _last_words(lines: list[str]) -> list[str]:
    """Scripts print errors that they go on to ignore, so only the end of the log counts."""
    end = lines[-4 * _MAX_LINES :]
    first = next((at for at, line in enumerate(end[-_MAX_LINES:]) if _COMPLAINT.search(line)), -5)
    return _exception(end) or end[-_MAX_LINES:][first:]


def _fitted(lines: Iterable[str]) -> str:
    short = (line if len(line) <= _MAX_WIDTH else f"{line[:_MAX_WIDTH]} ..." for line in lines)
    return "\n".join(list(short)[:_MAX_LINES])

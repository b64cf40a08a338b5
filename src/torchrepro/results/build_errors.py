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
DIAGNOSTIC = re.compile(r"\S.*: (fatal )?error( \w+)?: |.*: undefined reference to ")
_LEAD_IN = re.compile(r"In file included from | +from |\S+: In |\S+:\d+:\d+: +required ")
_COMPLAINT = re.compile(r"\berror\b|Error\b|\bERROR\b|^E: |command not found")
_NETWORK = re.compile(
    r"Temporary failure in name resolution|Name or service not known|Could ?n[o']t resolve host|Network is unreachable"
    r"|Connection (refused|reset|timed out)|Read timed out|CERTIFICATE_VERIFY_FAILED|SSL certificate problem|ProxyError"
    r"|(HTTP Error|returned error:) (429|5\d\d)|too many 5\d\d error"
)
# Common words are tied to the start or the end of a line, since PyTorch's own messages hold them too.
_HOST = re.compile(
    # Memory: gcc and binutils, clang and lld, nvcc, MSVC, and the generators.
    r"^\S+: (fatal error: |error: )?(out of memory|.*: [Mm]emory exhausted$)|^(virtual memory exhausted|out of memory)"
    r"|^LLVM ERROR: out of memory|^terminate called .*'(std::|St9)bad_alloc'|[Cc]atastrophic error: out of memory$"
    r"|^\w+ fatal +: Memory allocation failure|error (C1002|C1060|C1076|C3859|LNK1102|LNK1180): |^MemoryError\b"
    # A signal from outside, as a compiler's driver, a shell, make, ninja or Python reports it.
    r"|(Killed|Terminated) signal terminated program|internal compiler error: (Killed|Terminated)"
    r"|unable to execute command: (Killed|Terminated)|(terminated with|died due to) signal (9|15)\b"
    r"|^(Killed|Terminated)$|: line \d+: +\d+ (Killed|Terminated)\b|\*\*\* \[.*\] (Killed|Terminated|Error 137)$"
    r"|^FAILED: \[code=(137|143)\]|^ninja: build stopped: interrupted|died with <Signals\.SIG(KILL|TERM)"
    r"|^s?ccache: error: "
)
_ERRNO = (
    "Cannot allocate memory|No space left on device|Disk quota exceeded|File too large|Input/output error"
    "|Stale file handle|Too many open files( in system)?|Resource temporarily unavailable"
)
_HOST_ERRNO = re.compile(rf"(: '?|^ +)({_ERRNO})['.]?$|^\S+: \[Errno \d+\] ({_ERRNO})")
_QUOTED_SOURCE = re.compile(r" *\d+ \| ")
_OBJECT = re.compile(r"\.o(bj)?\s*$")


def first_error(log: Log) -> str:
    """Return the lines that say why a build failed: from ninja, from CMake, or from the log's end."""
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
    """Return the line that blames the network, if any. pip explains in the warnings just above its error."""
    lines = cause.splitlines()
    if any(map(DIAGNOSTIC.match, lines)):
        return None
    lines += log.tail(2**13).splitlines()[-10:]
    return next((_fitted([line]) for line in lines if _NETWORK.search(line)), None)


def host_fault(log: Log) -> str | None:
    """Return the line that blames the host's memory, disk or limits, or a signal from outside, if any.

    Only the first job that failed is read, or else the log's end, since a build gets over some faults.
    """
    if hits := log.find_all([_NINJA])[_NINJA]:
        job = log.text(hits[0], _WINDOW).splitlines() or [""]
        lines = [f"FAILED: {job[0]}", *_said(job)]
        if _OBJECT.search(job[0]) and len(lines) == 1 and len(job) > 2:  # A compiler that fails by itself says why.
            return _fitted([lines[0].strip()])
    else:
        lines = log.tail(_WINDOW).splitlines()[-_MAX_LINES:]
    lines = [line for line in lines if not _QUOTED_SOURCE.match(line)]
    return next((_fitted([line.strip()]) for line in lines if _HOST.search(line) or _HOST_ERRNO.search(line)), None)


def _said(job: list[str]) -> list[str]:
    """Pick out the text of a failed ninja job, which follows its outputs and its command."""
    return list(takewhile(lambda line: not _NEXT_JOB.match(line), job[2:]))


def _failed_job(lines: list[str]) -> list[str]:
    """Pick the error out of a failed ninja job."""
    said = _said(lines)
    return _diagnostic(said) or _cmake_error(said) or _exception(said) or said[-_MAX_LINES:] or [f"FAILED: {lines[0]}"]


def _cmake_error(lines: list[str]) -> list[str]:
    """Pick out CMake's first error, whose text is indented under a heading that says only where."""
    for start, heading in enumerate(lines):
        if heading.startswith(_CMAKE.decode()):
            body = takewhile(lambda line: line[:1] in ("", " ") or line.startswith("Call Stack"), lines[start + 1 :])
            return [heading, *filter(None, body)]
    return []


def _diagnostic(lines: list[str]) -> list[str]:
    """Pick out the compiler's first error, with the includes above it and the source and notes below it."""
    at = next((at for at, line in enumerate(lines) if DIAGNOSTIC.match(line)), None)
    if at is None:
        return []
    lead_in = list(takewhile(_LEAD_IN.match, reversed(lines[:at])))[::-1]
    rest = takewhile(lambda line: line.startswith((" ", ">>>")) or ": note: " in line, lines[at + 1 :])
    return [*lead_in[:3], lines[at], *rest]


def _exception(lines: list[str]) -> list[str]:
    """Pick out the end of the last traceback."""
    if _TRACEBACK not in lines:
        return []
    after = lines[len(lines) - lines[::-1].index(_TRACEBACK) :]
    frames = list(takewhile(lambda line: line.startswith(" "), after))
    return [*frames[-3:], *after[len(frames) :][:5]]


def _last_words(lines: list[str]) -> list[str]:
    """Pick the error out of the log's last lines. Earlier, scripts print errors that they go on to ignore."""
    end = lines[-4 * _MAX_LINES :]
    first = next((at for at, line in enumerate(end[-_MAX_LINES:]) if _COMPLAINT.search(line)), -5)
    return _exception(end) or end[-_MAX_LINES:][first:]


def _fitted(lines: Iterable[str]) -> str:
    """Join the lines, cut to the most that a message holds."""
    short = (line if len(line) <= _MAX_WIDTH else f"{line[:_MAX_WIDTH]} ..." for line in lines)
    return "\n".join(list(short)[:_MAX_LINES])

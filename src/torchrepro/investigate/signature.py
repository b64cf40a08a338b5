"""Tell whether two failures are the same one."""

import re

from torchrepro.model.record import Case
from torchrepro.upstream.output.tracebacks import last_exception
from torchrepro.util.text import first_line

_VARYING = re.compile(
    r"0x[0-9a-f]+|/tmp/\S+|[-+]?\b(?:\d[\d.]*(?:e[-+]?\d+)?|nan|inf)\b"
    r"|(?:(?<=git)|\b(?=[a-f]*\d))[0-9a-f]{7,64}\b",  # A hash, as in torch's version.
    re.IGNORECASE,
)
_REPEATED = re.compile(r"#(?:[,. ]+#)+")
_INNER_EXCEPTION = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)
_WRAPPERS = (
    "Caused by",
    "exited with error code",
    "and no test case failed",
    "outside any test",
    "before any test had a result",  # In older records.
)


def headline(message: str) -> str:
    """The line that names the cause. Operator and distributed tests wrap it in a line of their own."""
    line = first_line(message, 300)
    if any(wrapper in line for wrapper in _WRAPPERS):
        inner = _INNER_EXCEPTION.findall(message.partition("\n")[2])
        return first_line(inner[-1], 300) if inner else line
    return line


def signature(case: Case) -> str:
    """How the first attempt failed, without the numbers, hashes and addresses that differ from run to run."""
    first = next((attempt for attempt in case.attempts if attempt not in ("passed", "skipped")), "failed")
    if first != "failed":
        return first
    message = case.message.partition("\n")[2] if case.disputed else case.message  # The first line is ours.
    if message == "collection failure":  # In older records.
        message = last_exception(case.details) or message
    return without_numbers(headline(message))[:160]


def without_numbers(text: str) -> str:
    return _REPEATED.sub("#", _VARYING.sub("#", text))

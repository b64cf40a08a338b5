"""Tell whether two failures of a test are the same one, by comparing the first attempts that went wrong.

They differ if only one is an exception, a crash or a timeout, if the signals of two crashes differ, or if the
exception's class or the words of its first line do. Numbers, times, sizes, addresses, hashes, temporary names and an
operator's sample are ignored. Other random text in the first line makes the failure new each time.
"""

import re

from msgspec.structs import replace

from torchrepro.model.record import Attempt, Case
from torchrepro.results.cases import BRIEF_MESSAGE, ONLY_IN_LOG, TOO_MANY
from torchrepro.results.frames import read_traceback
from torchrepro.results.junit import MAX_MESSAGE
from torchrepro.results.tracebacks import last_exception
from torchrepro.util.text import first_line, without_colours

_VARYING = re.compile(
    r"0x[0-9a-f]+|/tmp/\S+|[-+]?\b(?:\d[\d.]*(?:e[-+]?\d+)?|nan|inf)\b"
    r"|(?:(?<=git)|\b(?=[a-f]*\d))[0-9a-f]{7,64}\b",  # A hash, as in torch's version.
    re.IGNORECASE,
)
_REPEATED = re.compile(r"#(?:[,. ]+#)+")
# What else is drawn anew for each run, and is no number by itself.
_RANDOM = re.compile(
    r"0x[0-9a-f]*\.\.\.[0-9a-f]*|\[\d+ chars\]"  # Where pytest and unittest shorten a value.
    r"|(?<![a-z0-9])[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"  # A UUID.
    r"|\b\d{4}-\d\d-\d\dT[\d:.]+Z?"
    r"|\b\d[\d.]* ?(?:[mnuµ]?s|[kKMGT]i?B)\b"  # The unit follows the size of the number.
    r"|\btmp[a-z0-9_]{8}\b|/dev/shm/\S+|/torch_\d+_\d+\w*"
    r"|\b[a-z2-7]{50,}\b"  # A key of inductor's cache.
    r"|(?<=_)(?=[a-f]*\d)[0-9a-f]{8,}\b"
)
_IN_A_NAME = re.compile(r"(?:(?<=[a-z]{2})|(?<=_))(?<!complex)\d{3,}\b")  # A process id or a port, as in worker_4711.
_TENSOR = re.compile(r"(?:(?<=\[) +)?#(?:[\s,.\[\]]*#)*")  # Its padding and its rows follow its values.
_SIGNAL = re.compile(r"\((SIG[A-Z]+)\)")
_INNER_EXCEPTION = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)
_WRAPPERS = (
    "Caused by",
    "exited with error code",
    "and no test case failed",
    "outside any test",
    "before any test had a result",  # In older records.
)


def same_failure(earlier: Case, later: Case) -> bool:
    """Tell whether a test failed in the same way twice. What only one of the records knows is ignored."""
    ending = first_ending(earlier)
    if ending != first_ending(later):
        return False
    causes = {_cause(earlier), _cause(later)} - {""}
    if len(causes) > 1 or ending != "failed":
        return len(causes) <= 1
    if earlier.message == later.message or signature(earlier) == signature(later):
        return True
    starts = ((_known_start(earlier), later), (_known_start(later), earlier))
    return any(start is not None and signature(other).startswith(start) for start, other in starts)


def can_search_between(earlier: Case, later: Case) -> bool:
    """Tell whether bisect can find where one failure became the other. To it, all crashes are alike."""
    return not same_failure(earlier, later) and signature(earlier) != signature(later)


def first_ending(case: Case) -> Attempt:
    """Return how the first bad attempt ended. A retry may fail only because that one did."""
    return next((attempt for attempt in case.attempts if attempt not in ("passed", "skipped")), "failed")


def comparable(case: Case) -> Case:
    """Copy a case for `same_failure`, with its traceback only if the comparison reads it."""
    needs_details = "Caused by" in case.message or case.message == "collection failure"
    return case if needs_details else replace(case, details="")


def _cause(case: Case) -> str:
    """Return what a signature lacks: a crash's signal, or the exception beneath an operator test's own."""
    line = first_line(case.message, MAX_MESSAGE)
    if first_ending(case) == "crashed":
        found = _SIGNAL.search(line)
        return found[1] if found else ""
    return _steady(read_traceback(without_colours(case.details)).exception) if "Caused by" in line else ""


def _known_start(case: Case) -> str | None:
    """Return the certain start of the signature if the record's message is cut short, and else None."""
    message = case.message
    if not message or message.startswith((TOO_MANY, ONLY_IN_LOG)):
        return ""
    if len(message) != MAX_MESSAGE and not (len(message) == BRIEF_MESSAGE and message.endswith("...")):
        return None
    line, has_more, _ = message.partition("\n")
    if any(wrapper in line for wrapper in _WRAPPERS):  # The error comes last.
        return ""
    # The last word may be half of a number or of a path.
    return None if has_more else _steady(line.rpartition(" ")[0]).rstrip("#,.[] ")


def headline(message: str, limit: int = 300) -> str:
    """Return the line that names the cause. Operator and distributed tests wrap it in a line of their own."""
    line = first_line(message, limit)
    if any(wrapper in line for wrapper in _WRAPPERS):
        inner = _INNER_EXCEPTION.findall(message.partition("\n")[2])
        return first_line(inner[-1], limit) if inner else line
    return line


def signature(case: Case) -> str:
    """Say how the first attempt failed, without the numbers, hashes and addresses that differ by run."""
    ending = first_ending(case)
    if ending != "failed":
        return ending
    message = case.message.partition("\n")[2] if case.disputed else case.message  # The first line is ours.
    if message == "collection failure":  # In older records.
        message = last_exception(case.details) or message
    return _steady(message)


def _steady(message: str) -> str:
    """Reduce a message to its headline, with whatever differs from run to run masked."""
    line = headline(without_colours(message), MAX_MESSAGE)
    if "Caused by" in line:  # The rest describes one of an operator's samples, which may be drawn at random.
        line = line.partition(" at index ")[0]
    line = _IN_A_NAME.sub("#", without_numbers(_RANDOM.sub("#", line)))
    return _TENSOR.sub("#", line)[:160]


def without_numbers(text: str) -> str:
    """Replace numbers, hashes, addresses and temporary paths with `#`."""
    return _REPEATED.sub("#", _VARYING.sub("#", text))

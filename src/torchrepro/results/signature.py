"""Tell whether two failures of a test are the same one, by comparing the first attempts that went wrong.

They differ if only one is an exception, a crash or a timeout, or if the signals of two crashes differ. Exceptions are
compared beneath their wrappers, in two ways:

- The signature is the class and the words of the first line. Other random text there makes a failure new each time.
- The numbers are those of the first line and of the paragraph below it. Each counts only where several runs have shown
  it to be steady. Times, sizes, addresses, ids of processes and devices, line numbers and versions never count.
"""

import re
from collections.abc import Collection, Iterable
from itertools import zip_longest
from math import isclose

from msgspec.structs import replace

from torchrepro.model.record import Attempt, Case
from torchrepro.results.cases import BRIEF_MESSAGE, ONLY_IN_LOG, TOO_MANY
from torchrepro.results.junit import MAX_MESSAGE
from torchrepro.results.subtests import split_subtest
from torchrepro.results.tracebacks import last_exception
from torchrepro.results.wrappers import error_beneath, error_first, is_told, outermost
from torchrepro.util.text import first_line, without_colours

Numbers = tuple[str, ...]  # Those of one error, in order. A list or a tensor is one item, with spaces between.

_VARYING = re.compile(
    r"0x[0-9a-f]+|/tmp/\S+|[-+]?\b(?:\d[\d.]*(?:e[-+]?\d+)?|nan|inf)\b"
    r"|(?:(?<=git)|\b(?=[a-f]*\d))[0-9a-f]{7,64}\b",  # A hash, as in torch's version.
    re.IGNORECASE,
)
_REPEATED = re.compile(r"#(?:[,. ]+#)+")
# What else is drawn anew for each run or each commit, and is no number by itself.
_RANDOM = re.compile(
    r"0x[0-9a-f]*\.\.\.[0-9a-f]*|\[\d+ chars\]"  # Where pytest and unittest shorten a value.
    r"|(?<![a-z0-9])[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"  # A UUID.
    r"|\b\d{4}-\d\d-\d\dT[\d:.]+Z?"
    r"|\b\d[\d.]* ?(?:[mnuµ]?s|min|h|[kKMGT]i?B)\b"  # The unit follows the size of the number.
    r"|\btmp[a-z0-9_]{8}\b|/dev/shm/\S+|/torch_\d+_\d+\w*"
    r"|\b[a-z2-7]{50,}\b"  # A key of inductor's cache.
    r"|(?<=_)(?=[a-f]*\d)[0-9a-f]{8,}\b"
    r"|\bv?\d+\.\d+\.\d[\w.+-]*"  # A version.
)
# Numbers that can be steady for a night, and still move with the host, the date or an innocent commit.
_INCIDENTAL = re.compile(
    r"0x[0-9a-f]+|\b(?:git)?(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{7,64}\b|(?<![\d.])\d{10,}\b"
    r"|(?<![\w.])\.{0,2}/[^\s'\"]+(?:\":\d+)?|\.[a-z]{1,4}\"?(?::\d+)+|\b\d+(?::\d+)+(?:\.\d+)?|\b\d{4}-\d\d-\d\d\b"
    r"|\b(?:line|lineno|version|torch|python|pid|process|thread|worker|rank|port|localhost|device|gpu|cuda|xpu|fd)"
    r"\b[ :=#(\[]+\d[\d.]*|\b\d[\d.]* (?:milli|micro|nano)?(?:sec|minute|hour|byte)"
    r"|at index \(.*?\)|relative difference.*",  # Rounding decides these two of assert_close's.
    re.IGNORECASE,
)
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+(?:\.\d*)?(?:e[-+]?\d+)?|nan|inf)(?!\w)")
_LIST = re.compile(rf"{_NUMBER.pattern}(?:[ ,\[\]][\s,\[\]]*{_NUMBER.pattern})*")
_ROUNDING = 1e-3  # Another CPU or compiler changes the last digits.
_IN_A_NAME = re.compile(r"(?:(?<=[a-z]{2})|(?<=_))(?<!complex)\d{3,}\b")  # A process id or a port, as in worker_4711.
_TENSOR = re.compile(r"(?:(?<=\[) +)?#(?:[\s,.\[\]]*#)*")  # Its padding and its rows follow its values.
_SIGNAL = re.compile(r"\((SIG[A-Z]+)\)")
_INNER_EXCEPTION = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)
# Our own sentences about a file, below which an exception from its log may stand. The last is in older records.
_ABOUT_A_FILE = ("and no test case failed", "outside any test", "before any test had a result")
# How unittest, pytest and PyTorch's lists of expected failures say it.
_UNEXPECTED_SUCCESS = re.compile(r"(?:\w+: )?(?:Unexpected success|\[XPASS\(strict\)\])")


def same_failure(earlier: Case, later: Case) -> bool:
    """Tell whether a test failed in the same way twice. What only one of the records knows is ignored."""
    ending = first_ending(earlier)
    if ending != first_ending(later):
        return False
    if ending != "failed":
        return len({_signal(earlier), _signal(later)} - {""}) <= 1
    if not (tells_its_error(earlier) and tells_its_error(later)):
        return len({_words(outermost(_message(case)).strip()) for case in (earlier, later)}) == 1 or any(
            _known_start(case) == "" for case in (earlier, later)
        )
    if signature(earlier) == signature(later):
        return not _have_other_numbers(earlier, later)
    starts = ((_known_start(earlier), later), (_known_start(later), earlier))
    return any(start is not None and signature(other).startswith(start) for start, other in starts)


def shows_failure(message: str, case: Case) -> bool:
    """Tell whether a message, such as a finding's, is that of a case's failure."""
    other = Case(case.id, "failed", ("failed",), 0, message=message)
    return same_failure(other, replace(case, attempts=other.attempts))


def can_search_between(earlier: Case, later: Case) -> bool:
    """Tell whether bisect can find where one failure became the other. To it, all crashes are alike."""
    return not same_failure(earlier, later) and (first_ending(earlier), first_ending(later)) != ("crashed", "crashed")


def first_ending(case: Case) -> Attempt:
    """Return how the first bad attempt ended. A retry may fail only because that one did."""
    return next((attempt for attempt in case.attempts if attempt not in ("passed", "skipped")), "failed")


def tells_its_error(case: Case) -> bool:
    """Tell whether a case has more than a wrapper of its error."""
    return is_told(_message(case), without_colours(case.details))


def is_unexpected_success(message: str) -> bool:
    """Tell whether a message or a signature is that of a test which was expected to fail, and did not."""
    return bool(_UNEXPECTED_SUCCESS.match(message))


def comparable(case: Case) -> Case:
    """Copy a case for `same_failure`, without its traceback."""
    return replace(case, message=error_first(_message(case), without_colours(case.details)), details="", disputed=False)


def _signal(case: Case) -> str:
    found = _SIGNAL.search(first_line(case.message, MAX_MESSAGE)) if first_ending(case) == "crashed" else None
    return found[1] if found else ""


def _known_start(case: Case) -> str | None:
    """Return the certain start of the signature if the record's message is cut short, and else None."""
    message = case.message
    if not message or message.startswith((TOO_MANY, ONLY_IN_LOG)):
        return ""
    if len(message) != MAX_MESSAGE and not (len(message) == BRIEF_MESSAGE and message.endswith("...")):
        return None
    line, has_more, _ = message.partition("\n")
    if line.startswith("Subtest ") and not split_subtest(line)[0]:  # It is cut before the error.
        return ""
    if any(words in line for words in _ABOUT_A_FILE):  # The error comes last.
        return ""
    if has_more and len(message) == MAX_MESSAGE:
        return None
    # The last word may be half of a number or of a path.
    return _words(_error(message if has_more else line).rpartition(" ")[0]).rstrip("#,.[] ")


def _message(case: Case) -> str:
    message = case.message.partition("\n")[2] if case.disputed else case.message  # The first line is ours.
    if message == "collection failure":  # In older records.
        message = last_exception(case.details) or message
    return split_subtest(without_colours(message))[1]


def _error(message: str, details: str = "") -> str:
    line, _, rest = without_colours(message).strip().partition("\n")
    inner = _INNER_EXCEPTION.findall(rest) if any(words in line for words in _ABOUT_A_FILE) else []
    return error_beneath(inner[-1] if inner else f"{line}\n{rest}", without_colours(details))


def headline(message: str, limit: int = 300) -> str:
    """Return the first line of the error beneath any wrappers, after the name of its subtest."""
    return first_line(split_subtest(message)[0] + _error(message), limit)


def signature(case: Case) -> str:
    """Say how the first attempt failed, without the numbers, hashes and addresses that differ by run."""
    ending = first_ending(case)
    return signature_of(_message(case), case.details) if ending == "failed" else ending


def signature_of(message: str, details: str = "") -> str:
    """Return the signature of an exception's message."""
    return _words(_error(message, details))


def _words(error: str) -> str:
    line = first_line(error, MAX_MESSAGE)
    if "Caused by" in line:  # The rest describes one of an operator's samples, which may be drawn at random.
        line = line.partition(" at index ")[0]
    return steady_words(line)[:160]


def steady_words(text: str) -> str:
    """Mask all numbers, and whatever else differs from run to run or from commit to commit."""
    return _TENSOR.sub("#", _IN_A_NAME.sub("#", without_numbers(_RANDOM.sub("#", text))))


def without_numbers(text: str) -> str:
    """Replace numbers, hashes, addresses and temporary paths with `#`."""
    return _REPEATED.sub("#", _VARYING.sub("#", text))


def with_its_numbers(message: str, details: str = "") -> str:
    """Return an error's first line and the paragraph below it, which is where PyTorch's comparisons give the values."""
    line, _, rest = _error(message, details).partition("\n")
    return "\n".join([line, rest.lstrip("\n").partition("\n\n")[0]]).strip()


def numbers_in(message: str, details: str = "") -> Numbers:
    """List the numbers of an error that would count if they were steady."""
    text = _INCIDENTAL.sub("#", _RANDOM.sub("#", with_its_numbers(message, details)))
    return tuple(" ".join(_NUMBER.findall(found)) for found in _LIST.findall(text))


def varying_among(runs: Iterable[Numbers]) -> set[int]:
    """Find the positions at which the numbers of some runs of one commit differ."""
    return {position for position, seen in enumerate(zip_longest(*runs)) if len(set(seen)) > 1}


def numbers_differ(one: Numbers, other: Numbers, varying: Collection[int]) -> bool:
    """Tell whether two errors with the same words differ in a number that is steady."""
    pairs = enumerate(zip(one, other, strict=False))
    return any(position not in varying and not _are_alike(*pair) for position, pair in pairs)


def _are_alike(one: str, other: str) -> bool:
    return all(
        a == b or (a and b and "." in a + b and isclose(float(a), float(b), rel_tol=_ROUNDING))
        for a, b in zip_longest(one.split(), other.split())
    )


def _have_other_numbers(*cases: Case) -> bool:
    known = [case.varying for case in cases if case.varying is not None]
    if not known or any(_known_start(case) is not None for case in cases):
        return False
    one, other = (numbers_in(_message(case), case.details) for case in cases)
    return numbers_differ(one, other, set().union(*known))

"""Group the failures of one run by cause: the same kind of error, raised in the same place.

The kind is the exception's first line, without its numbers, dtypes and devices. The place depends on the failure:

- For an error from Python code or a crash, it is the innermost function in torch or the tests, past the harness.
- For a test under @ops, @modules or @optims, it is the operator, unless torch's Python code raised the error.
- An error from C++, a missing module, a timeout and a file that fails as a whole have none.

A cause is a guess from the traceback: a fault in a kernel that several operators share shows as one cause for each. So
causes are never compared between runs, which is the job of `results.signature.same_failure`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from torchrepro.model.record import Case
from torchrepro.model.testid import TestId, is_case, join_id
from torchrepro.model.testnames import DEVICES
from torchrepro.results.frames import Frame, Raised, read_crash, read_traceback
from torchrepro.results.signature import first_ending, headline, signature, without_numbers
from torchrepro.results.subtests import split_subtest
from torchrepro.triage.result import Cause

_DTYPE = r"b?float\d\w*|u?int\d+|complex\d+|qu?int\d\w*|bool"
_DEVICE = "|".join(DEVICES)
_NAME_SUFFIX = re.compile(rf"(?:_(?:{_DEVICE})(?:_(?:{_DTYPE}))*)?(?:\[.*)?$")
_DTYPE_DEVICE_OR_SIZE = re.compile(
    rf"(?<![a-z])(?:{_DTYPE}|{_DEVICE}|(?:complex)?(?:half|float|double)|byte|char|short|int|long)(?![a-z])(?::#)?"
    r"|\b\d+(?:x\d+)+",
    re.IGNORECASE,
)
# One wrong result reads differently for floats, integers and tensors of one element, and under numpy or gradcheck.
_WRONG_VALUES = re.compile(
    r"(?:Tensor-likes|Tensors|Scalars|Booleans|Arrays) are not (?:close|equal|almost equal)"
    r"|Not equal to tolerance|GradcheckError: .*Jacobian"
)
_WRONG_ATTRIBUTE = re.compile(r"The values for attribute '.*?' do not match")
# Frames that only run or compare: PyTorch's harness, generated code, and any package but torch.
_HARNESS = re.compile(
    r"/torch/(?:testing/|autograd/gradcheck\.py)|/torchinductor_|^<|(?:/lib/python[\d.]+t?|/Lib|-packages)/(?!(?:.*/)?torch/)"
)
# The test files' own comparers, each of which serves hundreds of unrelated tests.
_COMPARERS = re.compile(r"check_model\w*|common|run_test|standard_test")
# The decorators @ops, @modules and @optims.
_OPERATOR_TEST = re.compile(
    r'common_(?:device_type|modules|optimizers)\.py", line \d+,? in test_wrapper$', re.MULTILINE
)
_SAME_OPERATOR = re.compile(r"^_refs_|_(?:train|eval)_mode$|_executor_[a-z]+$")
# The frame of an error from C++ is only one of many callers, and so is that of a missing module or function.
_NAMES_ITS_CAUSE = re.compile(
    r"RuntimeError|NotImplementedError|torch\.|ImportError|ModuleNotFoundError|AttributeError: module"
)


class _Reading(NamedTuple):
    """What a failure's traceback says about its cause."""

    message: str
    kind: str
    where: str = ""
    line: int = 0


def group_by_cause(cases: Iterable[Case]) -> list[Cause]:
    """Group failed cases by their cause, the largest group first."""
    groups: dict[tuple[str, str, int], list[tuple[Case, str]]] = defaultdict(list)
    lines: dict[tuple[str, str, str], int] = {}
    for case in cases:
        read, test = _read(case), TestId.parse(case.id)
        # The line tells apart two classes' methods of one name. Within one class it is ignored, as dtypes may branch.
        owner = re.sub(rf"(?:{_DEVICE.upper()})$", "", join_id(test.file, test.owner))
        line = lines.setdefault((owner, read.kind, read.where), read.line)
        groups[read.kind, read.where, line].append((case, read.message))
    causes = []
    for (_, where, _), tests in groups.items():
        first, message = tests[0]
        subtest = split_subtest(first.message)[0] if len(tests) == 1 else ""  # Each of several has its own.
        causes.append(Cause(subtest + message, [case.id for case, _ in tests], where))
    return sorted(causes, key=lambda cause: -len(cause.tests))


def _read(case: Case) -> _Reading:
    """Find the kind of a failure and its place."""
    first = first_ending(case)
    if not is_case(case.id) or first == "timed-out":  # Its details are the end of the log, and may be another test's.
        return _Reading(headline(case.message), signature(case))
    raised = read_crash(case.details) if first == "crashed" else read_traceback(case.details)
    message = headline(raised.exception) or headline(split_subtest(case.message)[1])
    kind = _kind(message)
    name = TestId.parse(case.id).function
    plain_name = _NAME_SUFFIX.sub("", name, 1)
    test = next((f for f in raised.frames if _is_test(f, name)), None)
    frame = next((f for f in reversed(raised.frames) if f is test or not _is_harness(f)), None)
    if _is_from_elsewhere(raised):
        return _Reading(message, kind)
    is_for_operator = bool(_OPERATOR_TEST.search(case.details))
    is_raised_by_torch = frame is not None and frame is not test and _short(frame.file).startswith("torch/")
    if is_for_operator and not is_raised_by_torch:
        # Each generic test has its own words for a wrong result.
        kind = "values" if kind.startswith("AssertionError") else kind
        operator = plain_name[len(test.function) + 1 :] if test else ""
        if operator:
            return _Reading(message, kind, f"operator {_SAME_OPERATOR.sub('', operator)}")
    elif frame:
        where = f"{frame.function or f'line {frame.line}'} in {_short(frame.file)}"
        return _Reading(message, kind, where, frame.line)
    # The traceback was cut or not kept. Words that fit any fault must not join the tests of different ones.
    is_vague = is_for_operator or kind == "values" or "Caused by" in message
    return _Reading(message, kind, plain_name if is_vague else "")


def _kind(message: str) -> str:
    """Reduce a message to what failures of one cause have in common."""
    if _WRONG_VALUES.search(message):
        return "values"
    attribute = _WRONG_ATTRIBUTE.search(message)
    if attribute:
        return attribute[0]
    return _DTYPE_DEVICE_OR_SIZE.sub("#", without_numbers(message))[:160]


def _is_test(frame: Frame, name: str) -> bool:
    """Whether the frame is the test's own function, to whose name decorators may have added."""
    is_prefix = frame.function.startswith("test") and f"{name}_".startswith(f"{frame.function}_")
    return is_prefix and frame.function != "test_wrapper"


def _is_harness(frame: Frame) -> bool:
    return bool(_HARNESS.search(frame.file) or _COMPARERS.fullmatch(frame.function))


def _is_from_elsewhere(raised: Raised) -> bool:
    """Whether the innermost frame only called what failed, such as C++ code or an import."""
    return bool(_NAMES_ITS_CAUSE.match(raised.exception)) and not re.search(r"\braise\b", raised.frames[-1].source)


def _short(file: str) -> str:
    """Shorten a path to start at the root of a checkout."""
    inside = re.search(r".*/((?:torch|test)/.*)", file)
    return inside[1] if inside else file

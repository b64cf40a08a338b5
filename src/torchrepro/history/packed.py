"""One job's results as one byte for each test, so that a night is a few values and not 200,000 rows."""

from collections.abc import Iterable

from msgspec import Struct

from torchrepro.history.timing import code_of
from torchrepro.model.record import MAX_LISTED, Case, Record
from torchrepro.util.errors import Conclusion
from torchrepro.util.text import printable, shorten

# From the mildest. Letters, so that a test's nights can be searched as text.
STATUSES = {"-": "not-run", "s": "skipped", "p": "passed", "k": "flaky", "f": "failed"}
NOT_RUN, SKIPPED, PASSED, FLAKY, FAILED = BY_SEVERITY = "".join(STATUSES).encode()
_LETTERS = {status: ord(letter) for letter, status in STATUSES.items()}
_MAX_MESSAGE = 1000
_MAX_DETAILS = 4000

# By test number: the message, the end of the traceback, and the step that ran it.
Messages = dict[int, tuple[str, str, int]]


class PackedResults(Struct, frozen=True):
    """A test's number is its place in `statuses` and `times`. Tests that came later lie beyond their ends."""

    statuses: bytes = b""
    times: bytes = b""  # Of passes only, since a failure or a retry says nothing of speed.
    passing_files: tuple[str, ...] = ()


def name_of(test: str, variant: str) -> str:
    return f"{test}\0{variant}"


def split_name(name: str) -> tuple[str, str]:
    test, _, variant = name.rpartition("\0")
    return test, variant


def pack(record: Record, cases: Iterable[Case], numbers: dict[str, int]) -> tuple[PackedResults, Messages]:
    """Tests that `numbers` lacks are added to it."""
    statuses, times = bytearray([NOT_RUN]) * len(numbers), bytearray(len(numbers))
    messages: Messages = {}
    for case in cases:
        number, letter = numbers.setdefault(name_of(case.id, case.variant), len(numbers)), _LETTERS[case.status]
        if number == len(statuses):
            statuses.append(NOT_RUN)
            times.append(0)
        if BY_SEVERITY.index(letter) > BY_SEVERITY.index(statuses[number]):  # Two steps may run one case.
            statuses[number], times[number] = letter, code_of(case.seconds) if letter == PASSED else 0
            if letter in (FLAKY, FAILED):
                details = printable(case.details[-_MAX_DETAILS:]) if len(messages) < MAX_LISTED else ""
                messages[number] = shorten(printable(case.message), _MAX_MESSAGE), details, case.step
    return PackedResults(bytes(statuses), bytes(times), _passing_files(record)), messages


def _passing_files(record: Record) -> tuple[str, ...]:
    """A file that failed as a whole has no result when it works again. It passes if all of it ran and passed."""
    if record.merged_from and record.conclusion not in (Conclusion.SUCCESS, Conclusion.FAILURE):
        return ()  # A part of the file may be in a shard that is missing.
    steps = [step for step in record.steps if step.kind == "tests"]
    unproven = {step.file for step in steps if step.outcome != "passed" or "-k" in step.argv}
    return tuple(sorted({step.file for step in steps} - unproven))

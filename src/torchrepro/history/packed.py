"""Pack one job's results into one byte for each test, so that a night is a few values and not 200,000 rows."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from torchrepro.history.timing import code_of
from torchrepro.model.record import MAX_LISTED, Case
from torchrepro.model.run import Run
from torchrepro.results.status import BY_SEVERITY, FileStatus, TestStatus, filters_in, finished_files

# Letters, so that a test's nights can be searched as text.
STATUSES: dict[str, TestStatus] = {
    "-": "not-run",
    "s": "skipped",
    "p": "passed",
    "k": "flaky",
    "f": "failed",
    "c": "cases-failed",
}
NOT_RUN, SKIPPED, PASSED, FLAKY, FAILED = b"-spkf"
LETTERS = {status: ord(letter) for letter, status in STATUSES.items()}
_SEVERITY = bytes([NOT_RUN, *(LETTERS[status] for status in BY_SEVERITY)])
_MAX_TEXT = 4000

Failures = dict[int, Case]  # The failed and flaky cases by test number, without their ids.


class PackedResults(Struct, frozen=True):
    """One job's statuses and times, each at the place of its test's number. Newer tests lie beyond their ends."""

    statuses: bytes = b""
    times: bytes = b""  # Of passes only, since a failure or a retry says nothing of speed.
    finished_files: dict[str, FileStatus] = {}  # A file has a number only once it has failed as a whole.
    filters: dict[str, str] = {}  # The -k of each file that was narrowed.


def name_of(test: str, variant: str) -> str:
    """The name under which the index numbers a test. Each variant is a row of its own."""
    return f"{test}\0{variant}"


def split_name(name: str) -> tuple[str, str]:
    """The test's id and variant, from `name_of`."""
    test, _, variant = name.rpartition("\0")
    return test, variant


def pack(run: Run, cases: Iterable[Case], numbers: dict[str, int]) -> tuple[PackedResults, Failures]:
    """Pack a run's cases, and give each test that `numbers` lacks the next number."""
    statuses, times = bytearray([NOT_RUN]) * len(numbers), bytearray(len(numbers))
    failures: Failures = {}
    for case in cases:
        number = numbers.setdefault(name_of(case.id, case.variant), len(numbers))
        letter = LETTERS[case.status]
        if number == len(statuses):
            statuses.append(NOT_RUN)
            times.append(0)
        if _SEVERITY.index(letter) > _SEVERITY.index(statuses[number]):  # Two steps may run one case.
            statuses[number] = letter
            times[number] = code_of(case.seconds) if letter == PASSED else 0
            if letter in (FLAKY, FAILED):
                details = case.details[-_MAX_TEXT:] if len(failures) < MAX_LISTED else ""
                failures[number] = replace(case, id="", message=case.message[:_MAX_TEXT], details=details)
    return PackedResults(bytes(statuses), bytes(times), finished_files(run, failed_in=run), filters_in(run)), failures

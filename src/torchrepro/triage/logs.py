"""Collect what a run kept about each failure: its traceback, and its part of the log.

A test's part is what was printed during each attempt, and pytest's sections about it. A retry that differs only in
numbers is left out. A file that fails at import, a build or a killed step gets the end of the log instead.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec import Struct

from torchrepro.model.record import Case
from torchrepro.model.run import Run
from torchrepro.model.testid import EXTERNAL, TestId, is_case
from torchrepro.results.logscan import Log
from torchrepro.results.merging import variant_of
from torchrepro.results.run_test_log import NODE, Markers
from torchrepro.results.signature import without_numbers
from torchrepro.triage.causes import group_by_cause
from torchrepro.util.errors import Conclusion

_MAX_PARTS = 30  # Three attempts in each of three processes, and their tracebacks, are fewer.
_MAX_PART = 2**14
_TAIL = 4000
_BROKEN = ("failed", "timed-out", "killed", "error", "cancelled", "running")
# Another test starts, or a section of pytest's summary does. A row of "_ _ _" only divides a traceback.
_NEXT_PART = re.compile(rf"\n(?:{NODE} |_+ [^\s_].{{0,400}} _+\r?\n|=+ .{{1,200}} =+\r?\n|-+ generated xml )".encode())


class FailureLog(Struct, kw_only=True):
    """One failure, as `logs` shows it and `logs --json` prints it."""

    id: str  # A test's, or else the name of a step or a job.
    run: str
    category: str
    status: str
    variant: str = ""
    attempts: tuple[str, ...] = ()
    message: str = ""
    traceback: str = ""
    log: str = ""
    log_file: str | None = None
    line: int | None = None  # Where the test's first part starts. None if `log` is only the end of the file.
    note: str = ""


def one_of_each_cause_first(chosen: Sequence[tuple[Run, Case]]) -> list[tuple[Run, Case]]:
    """Sort cases for display: one failure of each cause, then the other failures, then the rest."""
    firsts = {cause.tests[0] for cause in group_by_cause(case for _, case in chosen if case.status == "failed")}
    return sorted(chosen, key=lambda pair: (pair[1].status != "failed", pair[1].id not in firsts))


def log_of_case(run: Run, case: Case) -> FailureLog:
    """Describe a case, with its part of the log."""
    status = case.status if case.attempts else run.record.steps[case.step].outcome
    found = _entry(run, case.id, status, case.message)
    found.variant = case.variant
    found.attempts = case.attempts
    found.traceback = case.details
    return _with_log(found, run, case.step, is_test=is_case(case.id))


def logs_beside_tests(run: Run) -> Iterator[FailureLog]:
    """Yield what went wrong with no test to blame, such as a build, a kill or a job that never ran."""
    record = run.record
    if record.conclusion in (Conclusion.SUCCESS, Conclusion.SKIPPED):
        return
    steps = [(index, step) for index, step in enumerate(record.steps) if step.outcome in _BROKEN]
    for index, step in steps:
        if step.outcome not in ("failed", "timed-out") or not step.counts.failed:
            yield _with_log(_entry(run, step.name, step.outcome, step.message), run, index, is_test=False)
    if record.conclusion != Conclusion.FAILURE and all(step.outcome in ("failed", "timed-out") for _, step in steps):
        yield _entry(run, record.category, record.conclusion, record.reason)


def _entry(run: Run, name: str, status: str, message: str) -> FailureLog:
    return FailureLog(id=name, run=run.record.id, category=run.record.category, status=status, message=message)


def _with_log(found: FailureLog, run: Run, index: int, is_test: bool) -> FailureLog:
    """Add the log of the step at `index`, or a note that says why there is none."""
    is_whole = run.is_own or run.sent_with
    elsewhere = "" if is_whole else " The registry keeps only the end of the log of a step that went wrong."
    if not run.has_log(index):
        found.note = f"This copy of the run has no log of that step.{elsewhere}"
        return found
    found.log_file = str(run.log(index))
    with run.log(index).open("rb") as file:
        log = Log(file)
        parts = list(islice(_parts_of(log, found.id, found.variant), _MAX_PARTS)) if is_test else []
        if parts:
            distinct: dict[str, str] = {}  # Retries repeat each other.
            for text in (_text(log, *part) for part in parts):
                title = text.partition("\n")[0] if text.startswith("_") else ""  # Numbers tell subtests apart.
                distinct.setdefault(title + without_numbers(text), text)
            found.log = "\n".join(distinct.values())
            found.line = log.count(b"\n", 0, parts[0][0]) + 1
        elif is_test:  # The end of the log would be another test's output.
            found.note = f"The log does not name this test.{elsewhere}"
        else:
            found.log = log.tail(_TAIL)
    return found


def _text(log: Log, start: int, end: int) -> str:
    """Read a part of the log. A long one keeps only its two ends."""
    if end - start <= _MAX_PART:
        return log.text(start, end - start).rstrip()
    half = _MAX_PART // 2
    gap = f"\n[{end - start - _MAX_PART:,} bytes are left out]\n"
    return log.text(start, half) + gap + log.text(end - half, half).rstrip()


def _parts_of(log: Log, test: str, variant: str) -> Iterator[tuple[int, int]]:
    """Yield the offsets of each attempt, and of each section with its or a subtest's traceback and output."""
    node = test.removeprefix(EXTERNAL if test.startswith(EXTERNAL) else "test/")
    title = re.escape(TestId.parse(test).dotted)
    own = re.compile(rf"\n(?:(?:test/)?{re.escape(node)} |_+ (?:ERROR at \w+ of )?{title} [_\[(])".encode())
    at, limit = _backend(log, variant) if variant else (0, log.size)
    start = log.search(own, at, limit)
    while start < limit:
        end = log.search(_NEXT_PART, start + 1, limit)
        yield start + 1, end
        start = log.search(own, end, limit)


def _backend(log: Log, variant: str) -> tuple[int, int]:
    """Find one backend's part of the log. run_test.py repeats a distributed file for each backend in turn."""
    processes = [(process.offset, variant_of(process.report)) for process in Markers(log).announced.values()]
    start = next((offset for offset, own in processes if own == variant), 0)
    end = next((offset for offset, own in processes if start and offset > start and own != variant), log.size)
    return start, end

"""Write several runs as one JUnit file, with a `testsuite` for each step.

A tool that reads only this file must not see a bad run as green, so whatever went wrong appears as a case:

- A failed, crashed or timed-out test, and a failed compile, are each a `failure`.
- A step that broke down or never finished is an `error`. So is one whose failed cases this copy of the record lacks.
- A conclusion other than success is an `error` named "conclusion", unless failed cases already show it.

A flaky test passes, with its attempts in `system-out`. The file has no size limit, and memory does not grow with it.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from html import escape
from itertools import groupby
from tempfile import TemporaryFile
from typing import IO

from torchrepro.model.record import Case, StepRecord
from torchrepro.model.run import Run
from torchrepro.model.testid import TestId
from torchrepro.report.model import cases, log_tail
from torchrepro.util.errors import Conclusion
from torchrepro.util.text import printable

_TAGS = {"failed": "failure", "skipped": "skipped"}
_CHUNK = 2**20


@dataclass
class _Suite:
    """A step's cases. Its counts must be written first, so the cases wait in a spool file until those are known."""

    tags: Counter[str] = field(default_factory=Counter)
    places: "array[int]" = field(default_factory=lambda: array("Q"))  # Pairs of offsets in the spool file.

    def add(self, spool: IO[bytes], elements: Iterable[tuple[str, str]]) -> None:
        self.places.append(spool.tell())
        for tag, element in elements:
            self.tags[tag] += 1
            spool.write(element.encode())
        self.places.append(spool.tell())

    def copy(self, spool: IO[bytes], output: IO[bytes]) -> None:
        for start, end in zip(self.places[::2], self.places[1::2], strict=True):
            spool.seek(start)
            output.writelines(spool.read(min(_CHUNK, end - offset)) for offset in range(start, end, _CHUNK))


def write_junit(runs: Iterable[Run], output: IO[bytes]) -> None:
    with TemporaryFile() as spool:
        suites = [suite for run in runs for suite in _suites(run, spool)]
        total = sum((suite.tags for _, _, suite in suites), Counter[str]())
        output.write(f'<?xml version="1.0" encoding="utf-8"?>\n<testsuites {_totals(total)}>\n'.encode())
        for name, seconds, suite in suites:
            output.write(f'<testsuite name={_quoted(name)} time="{seconds:.3f}" {_totals(suite.tags)}>\n'.encode())
            suite.copy(spool, output)
            output.write(b"</testsuite>\n")
        output.write(b"</testsuites>\n")


def _suites(run: Run, spool: IO[bytes]) -> list[tuple[str, float, _Suite]]:
    """Spool a run's cases, and return each suite with its name and seconds. What fits no step goes in the job's."""
    record = run.record
    job = f"{record.platform}.{record.category}"
    whole, by_step = _Suite(), defaultdict[int, _Suite](_Suite)
    for index, group in groupby(cases(run), lambda case: case.step):
        suite = by_step[index] if 0 <= index < len(record.steps) else whole
        suite.add(spool, map(_test, group))
    failed = any(suite.tags["failure"] for suite in (whole, *by_step.values()))
    if record.conclusion != Conclusion.SUCCESS and not (failed and record.conclusion == Conclusion.FAILURE):
        whole.add(spool, [_element(job, "conclusion", "error", f"{record.conclusion}: {record.reason}")])
    for index, step in enumerate(record.steps):
        suite = by_step[index]
        if own_case := _case_for_step(step, suite.tags):
            tag, message = own_case
            suite.add(spool, [_element(job, step.name, tag, message, log_tail(run, index) if tag else "")])
    named = [(f"{job}: {step.name}", step.duration, by_step[index]) for index, step in enumerate(record.steps)]
    return [*named, (job, 0.0, whole)] if whole.tags else named


def _case_for_step(step: StepRecord, seen: Counter[str]) -> tuple[str, str] | None:
    """Give the tag and message of an extra case for the step, unless its tests' cases already show how it ended."""
    message = f"{step.outcome}: {step.message}".removesuffix(": ")
    if step.outcome == "retried":
        return "skipped", message
    if step.outcome not in ("passed", "empty", "failed", "timed-out"):
        return "error", message
    missing = step.counts.failed - seen["failure"]
    if missing > 0:
        return "error", f"This copy of the record lacks {missing:,} of the step's failed cases."
    if step.outcome in ("failed", "timed-out"):
        return None if seen["failure"] else ("failure", message)
    if seen:
        return None
    return ("skipped" if step.outcome == "empty" else ""), message


def _test(case: Case) -> tuple[str, str]:
    owner, name = TestId.parse(case.id).as_junit()
    name = (name or owner) + (f" [{case.variant}]" if case.variant else "")
    details = case.details
    if case.status == "flaky":
        details = f"Flaky. Attempts: {', '.join(case.attempts)}.\n{details or case.message}"
    return _element(owner, name, _TAGS.get(case.status, ""), case.message, details, case.seconds)


def _element(owner: str, name: str, tag: str, message: str, text: str = "", seconds: float = 0.0) -> tuple[str, str]:
    """Return the tag, for counting, and the `testcase` element. The tag is empty for a pass."""
    body = escape(printable(text), quote=False) if text else ""
    if tag:
        body = f"<{tag} message={_quoted(message)}>{body}</{tag}>"
    elif body:
        body = f"<system-out>{body}</system-out>"
    return tag, f'<testcase classname={_quoted(owner)} name={_quoted(name)} time="{seconds:.3f}">{body}</testcase>\n'


def _quoted(text: str) -> str:
    return '"' + escape(printable(text)).replace("\n", "&#10;") + '"'


def _totals(tags: Counter[str]) -> str:
    return f'tests="{tags.total()}" failures="{tags["failure"]}" errors="{tags["error"]}" skipped="{tags["skipped"]}"'

"""Call plain pytest, and read the events that docker/scripts/torchrepro_pytest.py writes.

JUnit XML would not do: it garbles node ids, and is written only if the process lives to the end.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Literal

import msgspec

from torchrepro.model.record import Attempt
from torchrepro.model.testid import EXTERNAL, is_case
from torchrepro.results import runner_faults
from torchrepro.results.cases import Ending, Results
from torchrepro.results.exits import HUNG_AT_EXIT
from torchrepro.results.junit import MAX_DETAILS, MAX_MESSAGE
from torchrepro.results.run_test_log import Markers
from torchrepro.results.tracebacks import last_exception
from torchrepro.results.wrappers import error_first
from torchrepro.util.text import without_colours

DRIVER = "torchrepro_pytest.py"
RESULTS = "/torchrepro/results"
_EVENTS = "events.jsonl"
_NOTHING_COLLECTED = 5
_MAX_LINE = 2**20


class _Event(msgspec.Struct):
    kind: Literal["collected", "start", "passed", "failed", "skipped", "end", "finished"]
    test: str = ""
    count: int = 0
    seconds: float = 0.0
    message: str = ""
    details: str = ""
    xfail: bool = False


def command(path: str, *arguments: str) -> tuple[str, ...]:
    """Build the command that runs pytest on a path, through the driver that writes the events."""
    return ("python", f"/torchrepro/pytest/{DRIVER}", f"{RESULTS}/{_EVENTS}", path, *arguments)


def only(argv: tuple[str, ...], test: str) -> tuple[str, ...]:
    """Narrow such a command to one case."""
    return (*argv[:3], test.removeprefix(EXTERNAL), *argv[4:])


def _events(reports: Path) -> Iterator[_Event]:
    """Yield the events up to the first damaged line, so that a damaged file never gets to `finished`."""
    with suppress(OSError, ValueError), (reports / _EVENTS).open("rb") as file:
        while line := file.readline(_MAX_LINE):
            yield msgspec.json.decode(line, type=_Event)


def started_before(reports: Path, test: str) -> list[str]:
    """List the tests that started before this one."""
    started = (EXTERNAL + event.test for event in _events(reports) if event.kind == "start")
    return list(dict.fromkeys(takewhile(lambda other: other != test, started)))


def _settle(results: Results, test: str, phases: list[_Event]) -> None:
    """Add a test's result from its phases. A failure in set-up, a subtest or teardown outweighs a pass."""
    kinds = {phase.kind for phase in phases}
    attempt: Attempt = "skipped"
    if "failed" in kinds:
        attempt = "failed"
    elif "passed" in kinds:
        attempt = "passed"
    case = results.add(test, "", (attempt,), sum(phase.seconds for phase in phases))
    case.xfail = attempt == "skipped" and any(phase.xfail for phase in phases)
    for phase in phases:
        if phase.kind == "failed":
            # A failure to collect has no message but the last line of its traceback.
            details = without_colours(phase.details)
            message = ("" if is_case(test) else last_exception(details)) or without_colours(phase.message)
            results.describe(case, error_first(message, details)[:MAX_MESSAGE], details[-MAX_DETAILS:])


def _runner_fault(markers: Markers, code: int | None, has_begun: bool) -> str:
    if code == runner_faults.PYTEST_CRASHED and (traceback := runner_faults.internal_error(markers.log)):
        return runner_faults.crash_of_pytest(traceback)
    if code not in (1, runner_faults.PYTEST_REFUSED) or (code == 1 and has_begun):
        return ""
    output = runner_faults.end_of(markers.log)
    return runner_faults.fault_in(output) or runner_faults.refusal_in(output)


def merge(step: int, path: str, reports: Path, markers: Markers, ending: Ending) -> Results:
    """Read the results of one pytest command. A crash fails the test that was running, and ends the command."""
    results, collected, finished = Results(step), 0, False
    running: dict[str, list[_Event]] = {}
    for event in _events(reports):
        test = EXTERNAL + event.test if event.test else path
        if event.kind in ("collected", "finished"):
            collected, finished = max(collected, event.count), event.kind == "finished"
        elif event.kind == "end":
            _settle(results, test, running.pop(test, []))
        else:
            running.setdefault(test, []).append(event)
    tail = markers.log.tail(MAX_DETAILS)
    results.runner_fault = _runner_fault(markers, ending.exit_code, has_begun=bool(results.cases or running))
    is_excused = ending.interrupted or bool(results.runner_fault)
    for test, phases in running.items():
        if any(phase.kind == "failed" for phase in phases):
            _settle(results, test, phases)
        elif ending.timeout:
            results.fail(test, "", "timed-out", ending.timeout, tail)
        elif not is_excused:
            message = f"pytest ended early in this test, with exit code {ending.exit_code}."
            results.fail(test, "", "crashed", message, tail)
    results.unreported = max(0, collected - sum(map(is_case, results.cases)))
    if is_excused or results.counts().failed:
        results.also_wrong = "" if finished else "pytest ended early."
        return results
    if ending.timeout:
        results.fail(path, "", "timed-out", f"{HUNG_AT_EXIT} {ending.timeout}" if finished else ending.timeout, tail)
    elif ending.exit_code not in (0, _NOTHING_COLLECTED):
        cause = "" if results.cases else last_exception(tail)[:MAX_MESSAGE]
        message = f"{cause}\npytest exited with code {ending.exit_code}, and no test case failed."
        results.fail(path, "", "failed", message.lstrip(), tail)
    elif results.unreported or not finished:
        results.fail(path, "", "failed", "pytest ended early: not every collected test has a result.", tail)
    return results

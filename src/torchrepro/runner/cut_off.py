"""Keep the failures that a command showed before it was cut off, so that --resume cannot make them disappear.

Before the command runs again, its reports and its log are read. A case that had failed stays failed even if it then
passes, is skipped or is absent. It is flaky instead if it fails at least as often again and passes on a retry, since
the runner had not finished retrying. A failure that a full disk or a SIGKILL caused is forgotten.
"""

import errno
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from io import BytesIO
from itertools import pairwise

import msgspec
from msgspec.structs import replace

from torchrepro.model.record import Case
from torchrepro.model.run import Run
from torchrepro.model.testid import case_id
from torchrepro.results import pytest_events
from torchrepro.results.cases import ONLY_IN_LOG, Ending, Results
from torchrepro.results.logscan import Log
from torchrepro.results.merging import merge
from torchrepro.results.run_test_log import NODE, Markers
from torchrepro.runner import full_disk
from torchrepro.runner.outcomes import DISK_FULL
from torchrepro.util.errors import UsageError
from torchrepro.util.state import write_atomically

_FILE = "cut-off.json"
_FAILURES = (b"FAILED [", b"ERROR [")
_RERUNS = (b"RERUN [", b"('RERUN', {'yellow': True}) [")  # The plugin's word can come with its colour.
_TIME = re.compile(r"[\d.]+s\] *(?:\[|\Z)")  # In pytest's summary, the test's name follows.
_STARTED = re.compile(rf"\n({NODE}) ".encode())
_STILL_COUNTS = "This failed before the run was interrupted. It did not fail after the resume, but still counts."


def failures_so_far(run: Run, unfinished: Iterable[int]) -> list[Case]:
    """List the failed and flaky cases of these steps, in this attempt and in those before it."""
    earlier = defaultdict(list)
    for case in _load(run):
        earlier[case.step].append(case)
    found: list[Case] = []
    for index in unfinished:
        results = _read(run, index)
        _drop_host_faults(results, run)
        carry(earlier[index], results, is_final=False)
        found += (case for case in results.cases.values() if case.status in ("failed", "flaky"))
    return found


def _drop_host_faults(results: Results, run: Run) -> None:
    """Drop the failures that a full disk or a kill from outside caused. The next attempt decides those."""
    step = run.record.steps[results.step]
    # The disk can also stop torchrepro itself, before it has judged the step.
    is_full = step.message == DISK_FULL or (step.outcome == "error" and os.strerror(errno.ENOSPC) in run.record.reason)
    full_disk.drop_failures(results, is_full)
    for case in list(results.cases.values()):
        if case.status == "failed" and case.attempts[0] == "crashed" and "(SIGKILL)" in case.message:
            del results.cases[case.key]


def _read(run: Run, index: int) -> Results:
    step = run.record.steps[index]
    if step.kind != "tests" or not step.started:
        return Results(index)
    if step.counts.executed:  # It was read when it ended.
        return Results(index, {case.key: case for case in run.results() if case.step == index})
    with run.log(index).open("rb") if run.has_log(index) else BytesIO() as file:
        read = pytest_events.merge if step.external else merge
        results = read(index, step.file, run.reports(index), Markers(Log(file)), Ending(None, interrupted=True))
        if not step.external:
            _add_from_log(results, Log(file))
    return results


def _add_from_log(results: Results, log: Log) -> None:
    """Add the failures that only the log shows. A process writes its XML only as it ends."""
    reported = {case.id for case in results.cases.values() if case.status in ("failed", "flaky")}
    for marker, offsets in log.find_all([*_RERUNS, *_FAILURES]).items():
        verdicts = (offset for offset in offsets if _TIME.match(log.rest_of_line(offset, 40)))
        for start, end in pairwise((0, *verdicts)):  # What a test prints comes between its name and its verdict.
            line = log.last_match(_STARTED, start, end)
            if line and case_id(line[1]) not in reported:
                case = results.fail(case_id(line[1]), "", "failed", ONLY_IN_LOG)
                case.status = "flaky" if marker in _RERUNS else "failed"  # The runner had not given up on it.


def carry(earlier: Iterable[Case], results: Results, is_final: bool) -> None:
    """Add what an earlier attempt at the command saw to the results of this one."""
    failed_again = {case.id for case in results.cases.values() if case.status == "failed"}
    for old in earlier:
        new = results.cases.get(old.key)
        if new and new.status == "failed":
            continue
        if not new and not old.variant and old.id in failed_again:  # The log names no backend.
            continue
        # The runner retried past as many failures this time, so it had not finished retrying the first time.
        if new and new.status == "flaky" and (old.status == "flaky" or _failures(new) >= _failures(old)):
            continue
        if old.status == "flaky" and new and new.status == "passed":
            results.cases[old.key] = replace(old, attempts=old.attempts + new.attempts)
        elif is_final and not (old.status == "flaky" and "passed" in old.attempts):
            results.cases[old.key] = replace(old, status="failed", message=f"{old.message}\n{_STILL_COUNTS}")
        else:
            results.cases[old.key] = old


def _failures(case: Case) -> int:
    return sum(attempt not in ("passed", "skipped") for attempt in case.attempts)


def keep(run: Run, cases: list[Case]) -> None:
    """Save the cases in the new run's folder, in case this attempt is cut off too."""
    write_atomically(run.path / _FILE, msgspec.json.encode(cases))


def _load(run: Run) -> list[Case]:
    if run.record.resumed_from is None:
        return []
    with suppress(OSError, ValueError):
        return msgspec.json.decode((run.path / _FILE).read_bytes(), type=list[Case])
    raise UsageError(f"{run.path / _FILE} is missing or damaged, and may have held failures.", "Start the run again.")

"""Merge one test command's XML, exit code and processes into a result for each case.

No single output of run_test.py can be trusted alone. It exits 0 when a filter matches nothing, it writes no report when
a test crashes, and the processes of a long file cut each other's lines in the log. So only XML can pass a test. The
exit code, or a process that did not get to its end, can only add a failure.

- A case that fails and then passes on a retry is flaky. One that is skipped on its retry is failed.
- A case that crashes its process, calls pytest.exit or is running at the timeout is failed. The cases whose results
  were lost with that process count as unreported.
- A command that exits non-zero, leaves cut-off XML or stops short, with no failed case, fails as a whole file.
- A failure in the XML is disputed if the command exits 0, or a test started the process that wrote it. A pass in such a
  process is not counted.
- If run_test.py or pytest itself breaks, no test fails, unless the exception came out of torch.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from io import BytesIO
from itertools import count
from pathlib import Path, PurePosixPath

import msgspec

from torchrepro.model.record import MAX_LISTED, Attempt, Case
from torchrepro.model.testid import TestId, case_of
from torchrepro.results import junit, runner_faults
from torchrepro.results.cases import Ending, Results
from torchrepro.results.exits import HUNG_AT_EXIT, is_at_exit
from torchrepro.results.logscan import Log
from torchrepro.results.processes import Processes, Stop, find_processes
from torchrepro.results.ranks import logged_by_ranks
from torchrepro.results.run_test_log import Markers
from torchrepro.results.signature import Numbers, numbers_in, signature_of, varying_among
from torchrepro.results.tracebacks import last_exception
from torchrepro.results.wrappers import points_to_a_rank, raised_as

_FAILED: tuple[Attempt, ...] = ("failed",)
_EXIT_0 = "Exit code 0 and the XML disagree: the runner passed, and a report says that this test failed."
_NOT_OURS = "The runner and the XML disagree: this test failed in a process that the runner did not start."
_TRIES_FOLDER = "torchrepro-tries"
_MAX_TRY_LOG = 2**22
_FAULT = re.compile(
    r"Fatal Python error: (Segmentation fault|Aborted|Bus error|Illegal instruction|Floating.point \w+)"
)


def _how_it_ended(stop: Stop) -> str:
    if stop.exit_code:
        return f"with exit code {stop.exit_code}"
    fault = _FAULT.search(stop.output)
    return f'with "{fault[1]}"' if fault else "without a report"


def variant_of(report: PurePosixPath | Path) -> str:
    """Name the distributed backend of a report: `gloo-init-env` for one under dist-gloo-init-env/."""
    return next((part.removeprefix("dist-") for part in report.parts[:-1] if part.startswith("dist-")), "")


def merge(step: int, file: str, reports: Path, markers: Markers, ending: Ending) -> Results:
    """Read the results of one command of run_test.py. If it made several tries, they are added up."""
    if not _has_tries(reports):
        return _merge_processes(step, file, reports, markers, ending)
    results = Results(step)
    for folder, own_markers, own_ending in _find_tries(reports, markers.log):
        own = _merge_processes(step, file, folder, own_markers, own_ending)
        results.tries.append((own_ending.exit_code, own))
        results.runner_fault = results.runner_fault or own.runner_fault
        for case in own.cases.values():
            summed = results.add(case.id, case.variant, case.attempts, case.seconds)
            summed.xfail = case.xfail
            if case.message:
                results.describe(summed, case.message, case.details)
    if ending.exit_code != 0 and not ending.interrupted and all(code == 0 for code, _ in results.tries):
        results.fail(file, "", "failed", "The run ended early, between two tries.", markers.log.tail(junit.MAX_DETAILS))
    return results


def _merge_processes(step: int, file: str, reports: Path, markers: Markers, ending: Ending) -> Results:
    paths = sorted((path for path in reports.rglob("*.xml") if path.is_file()), key=junit.written_at)
    processes = find_processes(reports, {path.name for path in paths}, markers)
    merging = _Merge(Results(step), file, processes, ending, markers)
    for event in _in_order(paths, processes):
        if isinstance(event, Stop):
            merging.add_stop(event, has_report=False)
        else:
            merging.add_report(event, variant_of(event.relative_to(reports)))
    results = merging.results
    if processes.stops:
        results.unreported = max(0, processes.collected - len(results.cases))
    _mark_disputed(results, ending.exit_code)
    if not ending.interrupted:
        merging.settle()
    return results


def _mark_disputed(results: Results, exit_code: int | None) -> None:
    """Mark the failures on which the XML and the runner disagree, and say so in their messages."""
    for case in results.cases.values():
        if case.status == "failed":
            # A skip on the rerun explains exit code 0, and a crash is nothing that the XML claimed.
            is_inner = case.disputed and case.attempts[-1] in ("failed", "skipped")
            case.disputed = is_inner or (exit_code == 0 and case.attempts[-1] == "failed")
            if case.disputed:
                case.message = f"{_EXIT_0 if exit_code == 0 else _NOT_OURS}\n{case.message}"


def _in_order(paths: list[Path], processes: Processes) -> list[Path | Stop]:
    """Sort reports and lost processes by time. A lost one comes before all that started after it."""
    places = {path.name: place for place, path in enumerate(paths)}
    lost: list[tuple[float, Path | Stop]] = []
    earliest = len(paths)
    for name in reversed(processes.reports):
        if name in places:
            earliest = min(earliest, places[name])
        else:
            lost.append((earliest - 0.5, processes.stops[name]))
    events = sorted([*reversed(lost), *enumerate(paths)], key=lambda pair: pair[0])
    return [event for _, event in events]


@dataclass
class _Merge:
    """The state of one merge, to which reports and stopped processes are added in order."""

    results: Results
    file: str
    processes: Processes
    ending: Ending
    markers: Markers
    problems: list[str] = field(default_factory=list)  # What went wrong outside any test.
    reported: int = 0
    numbers: dict[str, list[Numbers]] = field(default_factory=dict)  # Of each failed case's attempts so far.

    def __post_init__(self) -> None:
        self._started = set(self.processes.reports)

    def add_report(self, path: Path, variant: str) -> None:
        stop = self.processes.stops.get(path.name)
        is_ours = self.processes.from_log or path.name in self._started
        failed_here = set()
        pytest_crashed = False
        try:
            for reported in junit.read_cases(path, self.file):
                if reported.id == junit.INTERNAL_ERROR:
                    pytest_crashed = is_ours and self._add_crash_of_pytest(reported.details)
                    continue
                self.reported += 1
                if reported.id in failed_here:  # A pass in the same process is no retry.
                    continue
                if reported.outcome == "failed":
                    failed_here.add(reported.id)
                if is_ours:
                    self._add_case(reported, variant, is_unfinished=stop is not None and stop.test == reported.id)
                elif reported.outcome == "failed":
                    self._add_inner_failure(reported, variant)
        except junit.DamagedReport as damage:
            self.problems.append(str(damage))
        if stop and not pytest_crashed:
            self.add_stop(stop, has_report=True)

    def _add_crash_of_pytest(self, traceback: str) -> bool:
        """Note a crash inside pytest. Returns False if it came out of torch, as a failure."""
        if fault := runner_faults.crash_of_pytest(traceback):
            self.results.runner_fault = self.results.runner_fault or fault
        else:
            self.problems.append(f"{last_exception(traceback)}\npytest crashed on that.")
        return bool(fault)

    def _add_case(self, reported: junit.ReportedCase, variant: str, is_unfinished: bool) -> None:
        reruns = _FAILED * min(reported.reruns, 100)
        # A pass is only the lack of a failure, which is also how an attempt that was cut short looks.
        last = () if is_unfinished and reported.outcome == "passed" else (reported.outcome,)
        known = self.results.get(reported.id, variant)
        is_retry = reruns or (known and known.status == "failed")
        if last == ("skipped",) and reported.failed_as_expected and is_retry:
            last = ("passed",)  # Unlike a skip, the retry ran, and did what it should.
        case = self.results.add(reported.id, variant, (*reruns, *last), reported.seconds)
        if case.status == "flaky" and last == ("passed",) and not reruns:
            case.passed_alone = True
        if reruns or reported.outcome != "skipped":  # The runner's own attempt outweighs an inner process's.
            case.disputed = False
        case.xfail = reported.failed_as_expected
        if reruns or reported.outcome == "failed":
            self._add_first_rank(reported)
            self.results.describe(case, reported.message, reported.details)
            if case.details or self.results.described <= MAX_LISTED:
                self._compare_numbers(case, [reported.message, *reported.later_messages])

    @cached_property
    def _logged_by_ranks(self) -> dict[str, str]:
        return logged_by_ranks(self.markers.log)

    def _add_first_rank(self, reported: junit.ReportedCase) -> None:
        """Take a distributed test's error from the log, if its report has only the ranks that lost their peer."""
        first = points_to_a_rank(reported.message) and self._logged_by_ranks.get(TestId.parse(reported.id).dotted)
        if first:
            reported.message = raised_as(first, reported.message)[: junit.MAX_MESSAGE]
            reported.details = first[-junit.MAX_DETAILS :]

    def _compare_numbers(self, case: Case, messages: list[str]) -> None:
        """Note which numbers of a case's error vary. It takes a second process to tell, as reruns share an import."""
        words, earlier = signature_of(case.message), self.numbers.get(case.key, [])
        now = [numbers_in(message) for message in messages if signature_of(message) == words]
        self.numbers[case.key] = earlier + now
        if earlier and any(now):
            case.varying = tuple(sorted(varying_among(earlier + now)))

    def _add_inner_failure(self, reported: junit.ReportedCase, variant: str) -> None:
        """Add a failure from a process that a test started. Such a process's passes do not count."""
        known = self.results.get(reported.id, variant)
        if known is None or known.status != "failed":
            case = self.results.fail(reported.id, variant, "failed", reported.message, reported.details)
            case.disputed = True

    def add_stop(self, stop: Stop, has_report: bool) -> None:
        """Add a process that did not get to its end, and fail the test that it was in."""
        results, ending, variant = self.results, self.ending, variant_of(stop.report)
        if not has_report:
            results.lost_reports += 1
        how = _how_it_ended(stop)
        if (ending.exit_code is None or ending.interrupted) and not stop.by_itself:
            if ending.timeout and stop.test:
                results.fail(stop.test, variant, "timed-out", ending.timeout, stop.output)
        elif self._is_crash_of_pytest(stop):
            return
        elif not stop.test:
            self.problems.append(f"A test process ended {how}, outside any test.")
        elif has_report:
            results.fail(stop.test, variant, "crashed", "The run ended early: pytest exited in this test.", stop.output)
        else:
            # Pieces share the log, so a retry is the better witness, unless a result already accounts for it.
            test = stop.retried if stop.retried and not results.get(stop.retried, variant) else stop.test
            results.fail(test, variant, "crashed", f"The process crashed in this test, {how}.", stop.output)

    def _is_crash_of_pytest(self, stop: Stop) -> bool:
        """Tell whether the process left no report because pytest itself crashed, and note that."""
        if f"{runner_faults.INTERNAL}Traceback" not in stop.output or stop.exit_code.startswith("-"):
            return False
        return self._add_crash_of_pytest(runner_faults.internal_error(self.markers.log))

    def settle(self) -> None:
        """Fail the whole file for whatever went wrong that is neither a failed case nor the runner's fault."""
        results, ending, code, markers = self.results, self.ending, self.ending.exit_code, self.markers
        if results.runner_fault:
            return
        failed = [case for case in results.cases.values() if case.status == "failed"]
        if ending.timeout:
            if not any("timed-out" in case.attempts for case in failed):
                tail = markers.log.tail(junit.MAX_DETAILS)
                is_over = (
                    self.processes.reports and not self.processes.stops and is_at_exit(markers.log.tail(_MAX_TRY_LOG))
                )
                message = f"{HUNG_AT_EXIT} {ending.timeout}" if is_over else ending.timeout
                results.fail(self.file, "", "timed-out", message, tail)
        elif all(case.disputed for case in failed):
            problems = self.problems or ([] if code else self._ended_early(markers))
            results.runner_fault = self._runner_fault(code) if code else ""
            if (code or problems) and not results.runner_fault:
                self._fail_file(problems[0] if problems else "", markers)
        else:
            results.also_wrong = next(iter(self.problems or self._ended_early(markers)), "")

    def _runner_fault(self, code: int) -> str:
        log = self.markers.log
        output = runner_faults.end_of(log)
        if (fault := runner_faults.fault_in(output)) or self.results.cases:
            return fault
        if traceback := runner_faults.internal_error(log):
            return runner_faults.crash_of_pytest(traceback)
        if code == runner_faults.PYTEST_REFUSED or f"Got exit code {runner_faults.PYTEST_REFUSED}\n" in output:
            return runner_faults.refusal_in(output)
        return runner_faults.exit_before_any_file(log, code) if self.ending.of_run_test else ""

    def _fail_file(self, problem: str, markers: Markers) -> None:
        start = markers.before_any_test()
        details = start or markers.log.tail(junit.MAX_DETAILS)
        lines = [problem or f"It exited with code {self.ending.exit_code}, and no test case failed."]
        if exception := last_exception(details)[: junit.MAX_MESSAGE]:
            # Once tests have run, an exception in the log may be one that they expected.
            is_cause = start or not (problem or self.results.cases)
            lines.insert(0 if is_cause else 1, exception)
        self.results.fail(self.file, "", "failed", "\n".join(lines), details)

    def _ended_early(self, markers: Markers) -> list[str]:
        """Describe the collected tests that the command never reached, if there are any."""
        processes = self.processes
        if not processes.from_log:
            return [f"The run ended early: it did not get to {test}." for test in processes.unreached]
        missing = processes.collected - self.reported
        if not processes.stops and missing > 0:
            return [f"The run ended early: {missing:,} of {processes.collected:,} collected cases have no result."]
        # Reports and logs may differ on the file. A line can be cut within its last name, too.
        expected = {case_of(tests.last): tests.last for tests in markers.collected if tests.last}
        for case in self.results.cases.values() if expected else ():
            expected.pop(case_of(case.id), None)
        for name, test in expected.items():
            if not any(case_of(case.id).startswith(name) for case in self.results.cases.values()):
                return [f"The run ended early: it did not get to {test}."]
        return []


def _find_tries(reports: Path, log: Log) -> Iterator[tuple[Path, Markers, Ending]]:
    """Yield the reports, log and ending of each try that docker/scripts/torchrepro_forks.py finished."""
    imported = start = _start_of(1, log, 0)
    for number in count(1):
        folder = reports / _TRIES_FOLDER / str(number)
        try:
            code: int | None = msgspec.json.decode(folder.with_suffix(".json").read_bytes(), type=int | None)
        except (OSError, ValueError):
            return
        end = _start_of(number + 1, log, start)
        own = _end_of(log, 0, imported) + _end_of(log, start, end)
        yield folder, Markers(Log(BytesIO(own))), Ending(code, "The try timed out." if code is None else "")
        start = end


def _has_tries(reports: Path) -> bool:
    return (reports / _TRIES_FOLDER / "1.json").is_file()


def _start_of(number: int, log: Log, offset: int) -> int:
    return log.find(f"\ntorchrepro: try {number} starts\n".encode(), offset, log.size)


def _end_of(log: Log, start: int, end: int) -> bytes:
    start = max(start, end - _MAX_TRY_LOG)
    return log.read(start, end - start)

"""Merge one test command's XML, exit code and log into a result for each case.

Only XML can pass a test. The log names the culprit when the exit code or a missing report shows that there is one.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath

from torchrepro.core.record import MAX_LISTED, Attempt, Case, Counts, Status, case_key
from torchrepro.core.text import shorten
from torchrepro.upstream import junit
from torchrepro.upstream.markers import Markers, Process

_BAD: frozenset[Attempt] = frozenset({"failed", "crashed", "timed-out"})
_FAILED: tuple[Attempt, ...] = ("failed",)
_BRIEF_MESSAGE = 100
_MAX_BRIEF = 100_000


@dataclass(frozen=True)
class Ending:
    """How the command as a whole ended."""

    exit_code: int | None
    timeout: str = ""  # The message, if it timed out.
    interrupted: bool = False  # By us or by the host, so the test that was running is not to blame.


@dataclass
class Results:
    step: int
    cases: dict[str, Case] = field(default_factory=dict)
    lost_reports: int = 0
    unreported: int = 0
    described: int = 0

    def counts(self) -> Counts:
        seen = Counter(case.status for case in self.cases.values())
        return Counts(seen["passed"], seen["failed"], seen["skipped"], seen["flaky"])

    def get(self, test: str, variant: str) -> Case | None:
        return self.cases.get(case_key(test, variant))

    def add(self, test: str, variant: str, attempts: tuple[Attempt, ...], seconds: float = 0.0) -> Case:
        case = self.cases.setdefault(case_key(test, variant), Case(test, "skipped", (), self.step, variant=variant))
        case.attempts, case.status = _summed_up(case.attempts + attempts)
        case.seconds += seconds
        return case

    def describe(self, case: Case, message: str, details: str) -> None:
        if case.message:
            return
        # When a whole file of 500,000 cases fails, keeping every traceback would take gigabytes.
        self.described += 1
        if self.described <= MAX_LISTED:
            case.message, case.details = message or "The test failed with no message.", details
        elif self.described <= _MAX_BRIEF:
            case.message = shorten(message, _BRIEF_MESSAGE)
        else:
            case.message = "Too many tests failed to keep each message. This one is in the JUnit XML or the log."

    def fail(self, test: str, variant: str, attempt: Attempt, message: str, details: str = "") -> None:
        self.describe(self.add(test, variant, (attempt,)), message, details)


@cache  # Also shares one tuple among the many cases with the same history.
def _summed_up(attempts: tuple[Attempt, ...]) -> tuple[tuple[Attempt, ...], Status]:
    executed = [attempt for attempt in attempts if attempt != "skipped"]
    if not executed:
        return attempts, "skipped"
    if executed[-1] in _BAD:
        return attempts, "failed"
    return attempts, "flaky" if _BAD.intersection(executed) else "passed"


def _variant(report: PurePosixPath | Path) -> str:
    """`gloo-init-env` for a report under dist-gloo-init-env/."""
    return next((part.removeprefix("dist-") for part in report.parts[:-1] if part.startswith("dist-")), "")


def merge(step: int, file: str, reports: Path, markers: Markers, ending: Ending) -> Results:
    results = Results(step)
    paths = sorted((path for path in reports.rglob("*.xml") if path.is_file()), key=junit.written_at)
    lost_before = _lost_processes(markers.processes(), {path.name for path in paths})
    problems = []
    for path in paths:
        for process in lost_before.pop(path.name, []):
            problems += _blame_crash(results, markers, process)
        try:
            _add_report(results, path, _variant(path.relative_to(reports)), file)
        except junit.DamagedReport as damage:
            problems.append(str(damage))
    for process in lost_before[""]:
        was_cut_short = ending.exit_code is None or ending.interrupted
        if was_cut_short and not markers.exit_code(process):
            _blame_timeout(results, markers, process, ending)
        else:
            problems += _blame_crash(results, markers, process)

    problems += _find_unreported(results, markers)
    if ending.interrupted:
        return results
    if ending.exit_code and not results.counts().failed:
        for test in sorted(markers.failed_consistently() - {case.id for case in results.cases.values()}):
            results.fail(test, "", "crashed", "run_test.py says that it failed each time, and it left no report.")
    if ending.timeout and not any("timed-out" in case.attempts for case in results.cases.values()):
        results.fail(file, "", "timed-out", ending.timeout, markers.log.tail(junit.MAX_DETAILS))
    if (ending.exit_code or problems) and not results.counts().failed:
        tail = markers.log.tail(junit.MAX_DETAILS)
        message = problems[0] if problems else f"It exited with code {ending.exit_code}, and no test case failed."
        results.fail(file, "", "failed", "\n".join([message, *_last_exception(tail)]), tail)
    return results


def _last_exception(log: str) -> list[str]:
    return [line for line in log.splitlines() if line.partition(": ")[0].endswith(("Error", "Exception"))][-1:]


def _lost_processes(processes: list[Process], reports: set[str]) -> dict[str, list[Process]]:
    """Processes that wrote no report, under the name of the next report that was written, else under ''."""
    lost: dict[str, list[Process]] = defaultdict(list)
    waiting: list[Process] = []
    for process in processes:
        name = PurePosixPath(process.report.replace("\\", "/")).name
        if name in reports:
            lost[name] += waiting
            waiting = []
        else:
            waiting.append(process)
    lost[""] = waiting
    return lost


def _add_report(results: Results, path: Path, variant: str, file: str) -> None:
    failed_here = set()
    for reported in junit.read_cases(path, file):
        # Subtests and teardown errors repeat a case within one report; a pass there is no retry.
        if reported.id in failed_here:
            continue
        reruns = _FAILED * min(reported.reruns, 100)
        case = results.add(reported.id, variant, (*reruns, reported.outcome), reported.seconds)
        case.passed_alone |= case.status == "flaky" and reported.outcome == "passed" and not reruns
        if reported.outcome == "failed":
            failed_here.add(case.id)
        if reruns or reported.outcome == "failed":
            results.describe(case, reported.message, reported.details)


def _blame_crash(results: Results, markers: Markers, process: Process) -> list[str]:
    """Record the crash of a process that left no report. Returns the problem if no test can be named."""
    results.lost_reports += 1
    variant = _variant(PurePosixPath(process.report))
    started = markers.last_started(process)
    code = markers.exit_code(process)
    how = f"with exit code {code}" if code else "without a report"
    if started is None:
        return [f"A test process ended {how} before any test had a result."]
    test, output = started
    # Pieces of a split file share the log, so the test that run_test.py retries is the better witness.
    retried = markers.retried_after(process)
    if retried and not code.startswith("0") and not results.get(retried, variant):
        test = retried
    results.fail(test, variant, "crashed", f"The process crashed in this test, {how}.", output)
    return []


def _blame_timeout(results: Results, markers: Markers, process: Process, ending: Ending) -> None:
    results.lost_reports += 1
    if ending.timeout and (started := markers.last_started(process)):
        results.fail(started[0], _variant(PurePosixPath(process.report)), "timed-out", ending.timeout, started[1])


def _find_unreported(results: Results, markers: Markers) -> list[str]:
    """A run that got to its end has a result for the last test that it collected, whatever crashed on the way."""
    collected = markers.collected()
    if results.lost_reports:
        results.unreported = max(0, sum(tests.count for tests in collected) - len(results.cases))
    missing = {_leaf(tests.last): tests.last for tests in collected}
    for case in results.cases.values():
        if not missing:
            break
        missing.pop(_leaf(case.id), None)
    return [f"The run ended early: {test} was collected and has no result." for test in missing.values()]


def _leaf(test: str) -> str:
    """The class and name. Reports and logs may differ on the rest, as for nested or imported classes."""
    return "::".join(test.partition("[")[0].split("::")[1:][-2:])

"""Find the processes that a test command started, and those that did not get to their end.

A small pytest plugin, docker/scripts/torchrepro_progress.py, writes a progress file for each process: how many cases it
collected, and which was running when it ended. Steps without the plugin are read from the log instead. There, a test
that prints a whole line of the runner's can turn its step red.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import msgspec

from torchrepro.model.testid import case_id
from torchrepro.results.run_test_log import Markers

_SUFFIX = ".progress"
_MAX_LINE = 2**24


@dataclass(frozen=True)
class Stop:
    """A process that ended in a test, or left no report."""

    report: PurePosixPath
    test: str  # Empty if it was in none.
    by_itself: bool  # The runner went on afterwards, so the end of the command did not stop it.
    exit_code: str = ""  # As printed, such as `-11 (SIGSEGV)`.
    output: str = ""
    retried: str | None = None  # Where `test` is a guess from the log: the next that run_test.py ran alone.


@dataclass
class Processes:
    """The processes of one command."""

    reports: list[str]  # The file name that each was to write, in the order in which they started.
    collected: int
    stops: dict[str, Stop] = field(default_factory=dict)
    from_log: bool = False
    unreached: list[str] = field(default_factory=list)  # The last test of each piece that did not get to it.


class _Progress(msgspec.Struct):
    """What docker/scripts/torchrepro_progress.py writes."""

    started: int = 0
    piece: str = ""  # Shared by a process and those that retry or resume it.
    shares_log: bool = False
    retry: bool = False
    resumed: bool = False
    collected: int = 0
    last: str | None = None
    test: str = ""
    running: bool = False


def find_processes(folder: Path, written: set[str], markers: Markers) -> Processes:
    """Read the progress files in a folder, or else the log. `written` has the names of its reports."""
    files = (path for path in folder.rglob(f"*.xml{_SUFFIX}") if path.is_file())
    kept = []
    for path in files:
        report = path.relative_to(folder).with_suffix("")
        kept.append((PurePosixPath(report.as_posix()), _read(path)))
    kept.sort(key=lambda pair: pair[1].started)
    return _from_progress(kept, written, markers) if kept else _from_log(written, markers)


def _read(path: Path) -> _Progress:
    with suppress(OSError, ValueError), path.open("rb") as file:
        return msgspec.json.decode(file.readline(_MAX_LINE), type=_Progress)
    return _Progress(piece=path.name)  # Nothing shows that it finished.


def _from_progress(kept: list[tuple[PurePosixPath, _Progress]], written: set[str], markers: Markers) -> Processes:
    """Find the processes from their progress files. The log only adds words to the messages."""
    # `--subprocess` retries a test in a process that looks like the first.
    firsts = {(path.parent, state.last): state.collected for path, state in kept if not (state.retry or state.resumed)}
    collected = sum(firsts.values())
    found = Processes([report.name for report, _ in kept], collected)
    final = {state.piece: state for _, state in kept}
    for report, state in kept:
        if state.running or report.name not in written:
            test = case_id(state.test) if state.running else ""
            went_on = final[state.piece] is not state
            code, output = markers.end_of(report.name, test, state.shares_log)
            found.stops[report.name] = Stop(report, test, went_on, code if went_on else "", output)
    for state in final.values():
        if state.retry or state.test != state.last:
            found.unreached.append(case_id(state.last) if state.last and not state.retry else "its last test")
    return found


def _from_log(written: set[str], markers: Markers) -> Processes:
    """Find the processes from the log, for upstream's own test script and the steps of older records."""
    announced = markers.announced
    # `--subprocess` lists a file's tests, and then each of them again by itself.
    collected = sum(tests.count for tests in markers.collected if tests.count > 1)
    found = Processes(list(announced), collected, from_log=True)
    for name, process in announced.items():
        if name not in written:
            test, output = markers.last_started(process) or ("", "")
            code = markers.exit_code(process)
            retried = markers.retried_after(process) if code and not code.startswith("0") else None
            found.stops[name] = Stop(process.report, test, bool(code), code, output, retried)
    return found

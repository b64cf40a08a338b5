"""Read run_test.py's log, with care: tests can print the same words, and processes cut each other's lines."""

import re
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from torchrepro.model.testid import SEPARATOR, case_id, file_of
from torchrepro.results.junit import MAX_DETAILS
from torchrepro.results.logscan import Log

_ANNOUNCED = b"Test results will be stored in "
_COLLECTED = b" items in this shard: "
_ENDED = b"Got exit code "
_RETRIED = b"already run items. Running only "
_NEVER_STARTED = b"No stepcurrent file found"
_KILLED = (b"Got exit code -9 ", b"Received signal: SIGKILL", b"non-zero exitcode -9.", b"Killed signal terminated")
NODE = r"[\w/.-]+\.py::[^\s\[]{1,400}(?:\[[^\n]{0,400}?\])?"
_STARTED = re.compile(rf"\n({NODE}) ".encode())
_REPORT = re.compile(r"\S*test-reports/\S+\.xml")

DISK_FULL = b"No space left on device"
_SHARED_MEMORY = "Shared memory ran out. Raise limits.shm in the platform's config, or set it to host."
_PROCESSES = "A process or thread could not start. Raise limits.pids in the platform's config (-1 lifts it)."
HINTS = {
    b"Error while creating shared memory segment": _SHARED_MEMORY,
    b"failed to extend /dev/shm": _SHARED_MEMORY,
    b"insufficient shared memory": _SHARED_MEMORY,
    b"unable to write to file </torch_": _SHARED_MEMORY,
    b"can't start new thread": _PROCESSES,
    b"Thread creation failed": _PROCESSES,
    b"[Errno 11] Resource temporarily unavailable": _PROCESSES,
    b"fork: retry": _PROCESSES,
    b"pthread_create failed": _PROCESSES,
    DISK_FULL: "Something ran out of space: check the disk, and limits.shm in the platform's config.",
    b"CUDA out of memory": "The GPU ran out of memory. Check that nothing else is using it.",
    b"HIP out of memory": "The GPU ran out of memory. Check that nothing else is using it.",
}


@dataclass(frozen=True)
class Announced:
    """A process, by the report that it said it would write and the place in the log where it said so."""

    report: PurePosixPath
    offset: int


@dataclass(frozen=True)
class Collected:
    """A list of tests that a process set out to run."""

    count: int
    last: str  # Empty if other output has cut the list.


@dataclass(frozen=True)
class Markers:
    """A log, with the offsets of run_test.py's own lines in it."""

    log: Log

    @cached_property
    def _hits(self) -> dict[bytes, list[int]]:
        return self.log.find_all([_ANNOUNCED, _COLLECTED, _ENDED, _RETRIED])

    @cached_property
    def _trouble(self) -> dict[bytes, list[int]]:
        """Find the lines that explain a failure. It is a second pass, which a healthy run never makes."""
        return self.log.find_all([_NEVER_STARTED, *_KILLED, *HINTS])

    def _next(self, marker: bytes, offset: int) -> int | None:
        offsets = self._hits[marker]
        index = bisect_right(offsets, offset)
        return offsets[index] if index < len(offsets) else None

    @cached_property
    def announced(self) -> dict[str, Announced]:
        """List each process, by the file name of the report that it said it would write."""
        lines = ((self.log.rest_of_line(offset).replace("\\", "/"), offset) for offset in self._hits[_ANNOUNCED])
        found = (Announced(PurePosixPath(line), offset) for line, offset in lines if _REPORT.fullmatch(line))
        return {process.report.name: process for process in found}

    @cached_property
    def collected(self) -> list[Collected]:
        """Find each list of tests that a process set out to run. One list can be megabytes long."""
        lists = []
        for offset in self._hits[_COLLECTED]:
            if count := re.search(r"Running ([0-9]{1,9}) items[^\n]*\Z", self.log.text(offset - 60, min(60, offset))):
                lists.append(Collected(int(count[1]), self._last_listed(offset, int(count[1]))))
        return lists

    def _last_listed(self, offset: int, count: int) -> str:
        end = self.log.find(b"\n", offset, self._next(_COLLECTED, offset) or self.log.size)
        start = max(offset, end - 2048)
        prefix = file_of(self.log.rest_of_line(offset)) + SEPARATOR
        last = f", {self.log.text(start, end - start).strip()}".rpartition(f", {prefix}")[2]
        is_whole = self.log.count(prefix.encode(), offset, end) == count and re.fullmatch(r"[\w:]+(\[.*\])?", last)
        return case_id(prefix + last) if is_whole and not last.endswith("%]") else ""

    def retried_after(self, process: Announced) -> str | None:
        """Name the test that run_test.py next ran alone, after this process."""
        offset = self._next(_RETRIED, process.offset)
        line = self.log.rest_of_line(offset) if offset else ""
        return case_id(line) if re.fullmatch(NODE, line) else None

    def last_started(self, process: Announced) -> tuple[str, str] | None:
        """Return the test that the process seems to have ended in, and the output from then on."""
        end = self._next(_ENDED, process.offset)
        found = self.log.last_match(_STARTED, process.offset, end or self.log.size)
        return (case_id(found[1]), self._up_to(found[0], end)) if found else None

    def exit_code(self, process: Announced) -> str:
        """Return the process's exit code as it was printed, such as `-11 (SIGSEGV)`."""
        offset = self._next(_ENDED, process.offset)
        return self.log.rest_of_line(offset, 40) if offset else ""

    def end_of(self, report: str, test: str, is_shared: bool) -> tuple[str, str]:
        """Return the exit code of a process that ended in this test, and the output in between."""
        start = self.announced[report].offset if report in self.announced else 0
        if test:
            start = self.log.find(f"{test.removeprefix('test/')} ".encode(), start, self.log.size)
        # In a shared log, an ordinary code may be that of another piece's failure.
        marker = _ENDED + b"-" if is_shared else _ENDED
        at = self.log.find(marker, start, self.log.size) + len(_ENDED)
        return self.log.rest_of_line(at, 40), self._up_to(start, at)

    def _up_to(self, start: int, end: int | None) -> str:
        return self.log.text(start, min((end or self.log.size) - start, MAX_DETAILS)).removesuffix(_ENDED.decode())

    def before_any_test(self) -> str:
        """Return the last output of the first process that, run_test.py says, reached no test."""
        offsets = self._trouble[_NEVER_STARTED]
        text = self.log.text(offsets[0] - MAX_DETAILS, min(offsets[0], MAX_DETAILS)) if offsets else ""
        return re.split(r"^Executing \[.*\n", text, flags=re.MULTILINE)[-1].removesuffix(_NEVER_STARTED.decode())

    def mentions_sigkill(self) -> bool:
        return any(self._trouble[marker] for marker in _KILLED)

    def mentions_full_disk(self) -> bool:
        return bool(self._trouble[DISK_FULL])

    def hints(self) -> tuple[str, ...]:
        """List the advice that fits the errors in the log, such as to raise a limit."""
        return tuple(dict.fromkeys(hint for marker, hint in HINTS.items() if self._trouble[marker]))

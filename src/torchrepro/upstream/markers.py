"""What run_test.py's log says about its processes. Tests can print the same words, so none of it proves a pass."""

import re
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property

from torchrepro.core.testid import case_id
from torchrepro.upstream.junit import MAX_DETAILS
from torchrepro.upstream.logscan import Log

_ANNOUNCED = b"Test results will be stored in "
_COLLECTED = b" items in this shard: "
_ENDED = b"Got exit code "
_RETRIED = b"already run items. Running only "
_CONSISTENT = b"FAILED CONSISTENTLY: "
_CONSISTENT_LIST = b"The following tests failed consistently: "
_KILLED = (b"Got exit code -9 ", b"Received signal: SIGKILL", b"non-zero exitcode -9.", b"Killed signal terminated")
_STARTED = re.compile(rb"\n([\w/.-]+\.py::[^\s]{1,800}) ")
_REPORT = re.compile(r"test-reports[/\\]\S+\.xml\Z")
_NODE_ID = re.compile(r"[\w/.-]+\.py::[^\s'\"]+")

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
class Process:
    report: str  # The XML path that it announced.
    offset: int


@dataclass(frozen=True)
class Collected:
    count: int
    last: str


@dataclass(frozen=True)
class Markers:
    log: Log

    @cached_property
    def _hits(self) -> dict[bytes, list[int]]:
        return self.log.find_all([_ANNOUNCED, _COLLECTED, _ENDED, _RETRIED])

    @cached_property
    def _trouble(self) -> dict[bytes, list[int]]:
        """A second pass, which a healthy run never pays for."""
        return self.log.find_all([_CONSISTENT, _CONSISTENT_LIST, *_KILLED, *HINTS])

    def _next(self, marker: bytes, offset: int) -> int | None:
        offsets = self._hits[marker]
        index = bisect_right(offsets, offset)
        return offsets[index] if index < len(offsets) else None

    def processes(self) -> list[Process]:
        found = (Process(self.log.rest_of_line(offset), offset) for offset in self._hits[_ANNOUNCED])
        return [process for process in found if _REPORT.search(process.report)]

    def collected(self) -> list[Collected]:
        """Each list of tests that a process set out to run. One list can be megabytes long."""
        lists = []
        for offset in self._hits[_COLLECTED]:
            count = re.search(r"Running ([0-9]{1,9}) items[^\n]*\Z", self.log.text(offset - 60, min(60, offset)))
            end = self.log.end_of_line(offset, self._next(_COLLECTED, offset) or self.log.size)
            start = max(offset, end - 2048)
            last = re.split(r", (?=[\w/.-]+\.py::)", self.log.text(start, end - start).strip())[-1]
            if count and _NODE_ID.match(last):
                lists.append(Collected(int(count[1]), case_id(last)))
        return lists

    def retried_after(self, process: Process) -> str | None:
        offset = self._next(_RETRIED, process.offset)
        return case_id(self.log.rest_of_line(offset)) if offset else None

    def last_started(self, process: Process) -> tuple[str, str] | None:
        """The test that the process was in when it ended, and what was printed from then on."""
        end = self._next(_ENDED, process.offset) or self.log.size
        if found := self.log.last_match(_STARTED, process.offset, end):
            return case_id(found[1]), self.log.text(found[0], min(end - found[0], MAX_DETAILS)).removesuffix(
                _ENDED.decode()
            )
        return None

    def exit_code(self, process: Process) -> str:
        """As printed, such as `-11 (SIGSEGV)`."""
        offset = self._next(_ENDED, process.offset)
        return self.log.rest_of_line(offset, 40) if offset else ""

    def failed_consistently(self) -> set[str]:
        offsets = self._trouble[_CONSISTENT] + self._trouble[_CONSISTENT_LIST][-20:]
        lines = (self.log.rest_of_line(offset, 2**14) for offset in offsets[-1000:])
        return {case_id(node) for line in lines for node in _NODE_ID.findall(line)}

    def mentions_sigkill(self) -> bool:
        return any(self._trouble[marker] for marker in _KILLED)

    def mentions_full_disk(self) -> bool:
        return bool(self._trouble[DISK_FULL])

    def hints(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(hint for marker, hint in HINTS.items() if self._trouble[marker]))

"""What a test said when it failed on a night."""

from dataclasses import dataclass, field

from torchrepro.history.grid import GridRow
from torchrepro.history.index import HistoryIndex
from torchrepro.history.nights import TestedNight


@dataclass(frozen=True)
class FailureMessages:
    """Each job's are read once, and kept without the tracebacks, which may be large."""

    index: HistoryIndex
    _by_job: dict[str, dict[int, str]] = field(default_factory=dict)

    def of(self, row: GridRow, night: TestedNight) -> str:
        for job in night.jobs_of(row.category):
            if job.key not in self._by_job:
                self._by_job[job.key] = {test: message for test, (message, *_) in job.messages(self.index).items()}
            if row.number in self._by_job[job.key]:
                return self._by_job[job.key][row.number]
        return ""

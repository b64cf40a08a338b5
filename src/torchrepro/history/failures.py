"""Look up how a test failed on a night."""

from dataclasses import dataclass, field

from torchrepro.history.grid import GridRow
from torchrepro.history.index import HistoryIndex
from torchrepro.history.nights import TestedNight
from torchrepro.history.packed import Failures
from torchrepro.model.record import Case
from torchrepro.results.signature import comparable
from torchrepro.util.text import printable, shorten

_MAX_MESSAGE = 1000


def shown_message(case: Case) -> str:
    return shorten(printable(case.message), _MAX_MESSAGE)


@dataclass(frozen=True)
class FailedCases:
    """The failed cases of the nights. Each job's are read once, and kept without most of their tracebacks."""

    index: HistoryIndex
    _by_job: dict[str, Failures] = field(default_factory=dict)

    def of(self, row: GridRow, night: TestedNight) -> Case:
        for job in night.jobs_of(row.category):
            if job.key not in self._by_job:
                self._by_job[job.key] = {test: comparable(case) for test, case in job.failures(self.index).items()}
            if row.number in self._by_job[job.key]:
                return self._by_job[job.key][row.number]
        return Case(row.id, "failed", ("failed",), 0)

"""Find the tests that ran before one that failed. A command can have many processes: passes, pieces and retries."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchrepro.model.testid import file_of, is_case
from torchrepro.results import junit
from torchrepro.results.merging import variant_of


@dataclass(frozen=True)
class Predecessors:
    """The tests of a file that ran before a failure, and those of them that shared its process."""

    all: Sequence[str]  # In the order in which they ran.
    in_process: Sequence[str]  # The rest can reach the test only through files.


def predecessors(reports: Path, test: str, variant: str, collected: Sequence[str]) -> Predecessors:
    """List what ran before the test's first failure. `collected` has its file's tests in their usual order."""
    file = file_of(test)
    paths = (p for p in reports.rglob("*.xml") if p.is_file() and variant_of(p.relative_to(reports)) == variant)
    reported: list[str] = []
    for path in sorted(paths, key=junit.written_at):
        start = len(reported)
        with suppress(junit.DamagedReport):
            for case in junit.read_cases(path, file):
                if case.id == test and (case.reruns or case.outcome == "failed"):
                    latest_first = dict.fromkeys(reversed(reported))  # A retry repeats a test.
                    return Predecessors([*reversed(latest_first)], reported[start:])
                if case.id != test and is_case(case.id) and file_of(case.id) == file:
                    reported.append(case.id)
    # A crash or a hang leaves no report, so the tests of its process are those that have none.
    before = collected[: collected.index(test)] if test in collected else []
    known = set(reported)
    return Predecessors(before, [other for other in before if other not in known])

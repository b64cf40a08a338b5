"""Lay out the tests by nights, and sort them into kinds with the worst first.

A row is one variant of one case in one category. Its statuses are a string with a letter for each night, oldest first.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from torchrepro.history.index import DamagedIndex, HistoryIndex
from torchrepro.history.nights import TestedNight
from torchrepro.history.packed import FAILED, FLAKY, LETTERS, NOT_RUN, PASSED, SKIPPED, PackedResults, split_name
from torchrepro.history.timing import Slowdown, slowdowns
from torchrepro.history.trend import Trend, lone_failures
from torchrepro.model.testid import is_case
from torchrepro.results.status import runs_as_much

KINDS = ("failing", "flaky", "slower", "fixed", "passing", "skipped")


class GridRow(NamedTuple):
    """One test's row. `number` is its place among the index's names for the category."""

    category: str
    number: int
    id: str
    variant: str
    trend: Trend
    slower: Slowdown | None


@dataclass(frozen=True)
class _Alike:
    """Tests of one category with one row of statuses. Most share theirs, so each row is judged once."""

    category: str
    trend: Trend
    numbers: list[int]


@dataclass
class Grid:
    """The rows of a history, filed under KINDS."""

    nights: Sequence[TestedNight]
    proved: Callable[[GridRow], Collection[int]]  # The nights on which a test's failure has a culprit.
    size: int = 0
    names: dict[str, list[str]] = field(default_factory=dict)
    slower_as_a_whole: dict[str, Slowdown] = field(default_factory=dict)
    _slower: dict[str, dict[int, Slowdown]] = field(default_factory=dict)
    _kinds: dict[str, list[_Alike]] = field(default_factory=lambda: {kind: [] for kind in KINDS})

    def add(self, index: HistoryIndex, category: str, wanted: Collection[int] | None) -> None:
        """Add a category's tests, or only those whose numbers are `wanted`."""
        names = self.names[category] = index.names(category)
        width = len(names)
        files = {number: split_name(name)[0] for number, name in enumerate(names) if not is_case(name)}
        results = [[job.results(index) for job in night.jobs_of(category)] for night in self.nights]
        if any(len(job.statuses) > width for jobs in results for job in jobs):
            raise DamagedIndex
        # Times of two jobs of a night may be of two hosts, so they are not mixed.
        times = [next((job.times for job in jobs if job.times.strip(b"\0")), b"") for jobs in results]
        failed_under: dict[int, str | None] = {}
        matrix = b"".join(_statuses(jobs, width, files, failed_under) for jobs in results)
        del results
        slower, whole = slowdowns([night.ljust(width, b"\0") for night in times])
        self._slower[category] = slower
        if whole:
            self.slower_as_a_whole[category] = whole
        by_row = defaultdict(list)
        for number in range(width) if wanted is None else wanted:
            by_row[matrix[number::width]].append(number)
        by_row.pop(bytes([NOT_RUN]) * len(self.nights), None)
        for row, numbers in by_row.items():
            alike = _Alike(category, Trend.of(row.decode()), numbers)
            if len(lone_failures(alike.trend.row)) < 2:
                self._add(alike)
            else:
                self._add_by_culprits(alike)

    def _add_by_culprits(self, alike: _Alike) -> None:
        """Add tests with several one-night failures. Those are flakes, except where a test has a culprit for one."""
        by_culprits = defaultdict(list)
        for test in self._rows_of(alike):
            by_culprits[frozenset(self.proved(test))].append(test.number)
        for proved, numbers in by_culprits.items():
            self._add(_Alike(alike.category, Trend.of(alike.trend.row, proved), numbers))

    def _add(self, alike: _Alike) -> None:
        category, trend, numbers = alike.category, alike.trend, alike.numbers
        self.size += len(numbers)
        slow = self._slower[category].keys() & numbers
        self._kinds["slower"] += [_Alike(category, trend, [number]) for number in slow]
        if trend.kind == "passing":
            numbers = [number for number in numbers if number not in slow]
        self._kinds[trend.kind].append(_Alike(category, trend, numbers))

    def rows_that_failed(self) -> Iterator[GridRow]:
        """Yield each row that has a failure on some night."""
        groups = (alike for kind in ("failing", "flaky", "fixed", "skipped") for alike in self._kinds[kind])
        return chain.from_iterable(self._rows_of(alike) for alike in groups if alike.trend.failures)

    @property
    def totals(self) -> dict[str, int]:
        """Count the tests of each kind. One that is slower may be failing, flaky or fixed as well."""
        return {kind: sum(len(alike.numbers) for alike in groups) for kind, groups in self._kinds.items()}

    def rows(self, kind: str) -> Iterator[GridRow]:
        """Yield the rows of one kind, the worst first."""
        if kind == "slower":
            rows = chain.from_iterable(map(self._rows_of, self._kinds[kind]))
            return iter(sorted(rows, key=lambda row: (-_seconds_lost(row), row.id, row.variant)))
        groups = sorted(self._kinds[kind], key=lambda alike: (-alike.trend.executed, alike.category, alike.trend.row))
        groups.sort(key=lambda alike: alike.trend.badness, reverse=True)
        return chain.from_iterable(map(self._rows_of, groups))

    def _rows_of(self, alike: _Alike) -> Iterator[GridRow]:
        names, slower = self.names[alike.category], self._slower[alike.category]
        for number in sorted(alike.numbers, key=names.__getitem__):
            yield GridRow(alike.category, number, *split_name(names[number]), alike.trend, slower.get(number))


def _seconds_lost(row: GridRow) -> float:
    return row.slower.after - row.slower.before if row.slower else 0


def _statuses(
    jobs: Sequence[PackedResults], width: int, files: dict[int, str], failed_under: dict[int, str | None]
) -> bytes:
    """Combine one night's jobs of a category into a letter for each test.

    `files` are the rows of whole files. `failed_under` carries the -k of each one's last failure from night to night.
    """
    merged = b""
    for job in jobs:
        own = bytearray(job.statuses.ljust(width, bytes([NOT_RUN])))
        for number, file in files.items():
            keyword = job.filters.get(file)
            if own[number] == FAILED:
                failed_under[number] = keyword
            elif (
                own[number] == NOT_RUN
                and file in job.finished_files
                and runs_as_much(keyword, failed_under.get(number))
            ):
                own[number] = LETTERS[job.finished_files[file]]
        merged = bytes(map(_first_executed, merged, own) if merged else own)
    return merged or bytes([NOT_RUN]) * width


def _first_executed(first: int, second: int) -> int:
    """Choose between two runs' letters for one test. The first counts, unless it did not execute the test."""
    if first == PASSED and second in (FLAKY, FAILED):  # It passed and failed on one commit.
        return FLAKY
    return second if first in (NOT_RUN, SKIPPED) and second != NOT_RUN else first

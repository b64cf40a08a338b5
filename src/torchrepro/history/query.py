"""Bring the index up to date, and read a history from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from torchrepro.history.culprits import Culprits
from torchrepro.history.failures import FailedCases, shown_message
from torchrepro.history.grid import KINDS, Grid, GridRow
from torchrepro.history.index import HistoryIndex
from torchrepro.history.nights import TestedNight, read_nights
from torchrepro.model.listing import key_of
from torchrepro.model.record import BUILD
from torchrepro.model.testid import SEPARATOR, TestId
from torchrepro.model.testnames import read_name
from torchrepro.util.errors import UsageError, suggest
from torchrepro.util.units import plural
from torchrepro.workspace.context import Context


@dataclass(frozen=True)
class History:
    """The nights, their grid of tests and their culprits. It reads the index as it goes, so keep that open."""

    context: Context
    index: HistoryIndex
    nights: list[TestedNight]
    grid: Grid
    culprits: Culprits
    notes: list[str]
    _failed: FailedCases

    def worst(self, limit: int) -> dict[str, list[GridRow]]:
        """The worst `limit` rows of each kind."""
        return {kind: list(islice(self.grid.rows(kind), limit)) for kind in KINDS}

    def of_every_test(self) -> "History":
        """The same history, as if --test had not been given."""
        grid = Grid(self.nights, self.culprits.proved)
        for category in self.grid.names:
            grid.add(self.index, category, None)
        return replace(self, grid=grid)

    def message(self, row: GridRow) -> str:
        """The message of the test's last failure, if it is still failing."""
        if row.trend.failing_since is None:
            return ""
        return shown_message(self._failed.of(row, self.nights[row.trend.row.rindex("f")]))


def index_path(context: Context) -> Path:
    suite = key_of(context.config.other_suite)
    return context.home.cache / "history" / f"{context.config.name}{suite and f'-{suite}'}.sqlite"


def read_history(
    context: Context, index: HistoryIndex, count: int, category: str | None, patterns: Sequence[str]
) -> History:
    """Read the last `count` nights, with the tests of `category` that match `patterns`, or else all."""
    notes: list[str] = []
    nights = read_nights(context, index, count, notes)
    categories = sorted({job.category for night in nights for job in night.jobs} - {BUILD})
    where = f"the last {plural(len(nights), 'night')} of {context.config.name}"
    if category and nights:
        if category not in categories:
            raise UsageError(f"There is no {category} job in {where}.", suggest(category, categories))
        categories = [category]
    names = {category: index.names(category) for category in categories}
    matches = [_matching(pattern, names) for pattern in patterns]
    failed = FailedCases(index)
    culprits = Culprits(context, index, nights, failed)
    grid = Grid(nights, culprits.proved)
    for name in categories:
        wanted = {number for match in matches for number in match[name]}
        grid.add(index, name, wanted if patterns else None)
    if patterns and nights and not grid.size:
        raise UsageError(f"--test matches no test of {where}.", "Give a shorter part of its id, or raise --nights.")
    for name, whole in grid.slower_as_a_whole.items():
        night = nights[whole.night]
        notes.append(
            f"Most {name} tests take {whole.after / whole.before:.1f} times as long since {night.date} "
            f"({night.sha[:12]}). A test is listed as slower only for what it takes beyond that."
        )
    return History(context, index, nights, grid, culprits, notes, failed)


def _matching(pattern: str, names: dict[str, list[str]]) -> dict[str, set[int]]:
    """Find the numbers of the tests that a --test means, by category. Unlike elsewhere, it may mean many.

    They are the test, class or file that it names exactly, or else all whose ids hold its words.
    """
    name = read_name(pattern)
    starts = tuple(name.id + end for end in ("\0", SEPARATOR, "[") if name.id)
    exact = {
        category: {number for number, test in enumerate(tests) if test.startswith(starts)}
        for category, tests in names.items()
    }
    if any(exact.values()):
        return exact
    test = TestId.parse(name.id)
    terms = (name.file, *name.terms) if name.terms else (test.module, *test.parts)
    words = [word for term in terms for word in term.lower().split("*")]
    return {category: _holding(words, tests) for category, tests in names.items()}


def _holding(words: Sequence[str], tests: list[str]) -> set[int]:
    numbers: Sequence[int] = range(len(tests))
    for word in filter(None, words):
        numbers = [number for number in numbers if word in tests[number].lower()]
    return set(numbers)

"""Bring the index up to date, and read a history from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from torchrepro.history.culprits import Culprits
from torchrepro.history.grid import KINDS, Grid, GridRow
from torchrepro.history.index import HistoryIndex
from torchrepro.history.messages import FailureMessages
from torchrepro.history.nights import TestedNight, read_nights
from torchrepro.history.patterns import matching
from torchrepro.model.listing import key_of
from torchrepro.model.record import BUILD
from torchrepro.util.errors import UsageError, suggest
from torchrepro.util.units import plural
from torchrepro.workspace.context import Context


@dataclass(frozen=True)
class History:
    """It reads the index as it goes, so it is of use only while that is open."""

    context: Context
    index: HistoryIndex
    nights: list[TestedNight]
    grid: Grid
    culprits: Culprits
    notes: list[str]
    _messages: FailureMessages

    def worst(self, limit: int) -> dict[str, list[GridRow]]:
        return {kind: list(islice(self.grid.rows(kind), limit)) for kind in KINDS}

    def of_every_test(self) -> "History":
        """The same, as if no test had been named."""
        grid = Grid(self.nights, self.culprits.proved)
        for category in self.grid.names:
            grid.add(self.index, category, None)
        return replace(self, grid=grid)

    def message(self, row: GridRow) -> str:
        """That of its last failure, if it is failing."""
        if row.trend.failing_since is None:
            return ""
        return self._messages.of(row, self.nights[row.trend.row.rindex("f")])


def index_path(context: Context) -> Path:
    suite = key_of(context.config.other_suite)
    return context.home.cache / "history" / f"{context.config.name}{suite and f'-{suite}'}.sqlite"


def read_history(
    context: Context, index: HistoryIndex, count: int, category: str | None, patterns: Sequence[str]
) -> History:
    notes: list[str] = []
    nights = read_nights(context, index, count, notes)
    categories = sorted({job.category for night in nights for job in night.jobs} - {BUILD})
    where = f"the last {plural(len(nights), 'night')} of {context.config.name}"
    if category and nights:
        if category not in categories:
            raise UsageError(f"There is no {category} job in {where}.", suggest(category, categories))
        categories = [category]
    names = {category: index.names(category) for category in categories}
    matches = [matching(pattern, names) for pattern in patterns]
    messages = FailureMessages(index)
    culprits = Culprits(context, index, nights, messages)
    grid = Grid(nights, culprits.proved)
    for name in categories:
        grid.add(index, name, set().union(*(match[name] for match in matches)) if matches else None)
    if patterns and nights and not grid.size:
        raise UsageError(f"--test fits no test of {where}.", "Give a shorter part of its id, or raise --nights.")
    for name, whole in grid.slower_as_a_whole.items():
        night = nights[whole.night]
        notes.append(
            f"Most {name} tests take {whole.after / whole.before:.1f} times as long since {night.date} "
            f"({night.sha[:12]}). A test is listed as slower only for what it takes beyond that."
        )
    return History(context, index, nights, grid, culprits, notes, messages)

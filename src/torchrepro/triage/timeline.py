"""Walk back over the nights before a run. Triage, streaks, last passes and tallies are all folds of this one walk."""

from collections.abc import Collection, Iterable, Iterator
from itertools import count, islice
from typing import Self

from torchrepro.model.run import Run
from torchrepro.results.status import Result, results_in
from torchrepro.store.baselines import baselines
from torchrepro.workspace.context import Context

HISTORY_DEPTH = 7  # Tiers differ from night to night, so the last night that ran a test may be several back.


class Timeline:
    """The earlier runs of a run's job, the nearest first.

    Opening one may cost a pull from the registry. So each is opened only when a walk reaches it, and then kept for
    later walks.
    """

    def __init__(self, run: Run, nights: Iterable[Run]) -> None:
        self._run = run
        self._unopened = iter(nights)
        self._opened: list[Run] = []

    @classmethod
    def before(cls, context: Context, run: Run, with_own_commit: bool = False) -> Self:
        """The timeline of the run's baselines. `with_own_commit` adds earlier runs of the same commit."""
        return cls(run, baselines(context, run, with_own_commit))

    def nights(self, depth: int | None = HISTORY_DEPTH) -> Iterator[Run]:
        """Yield up to `depth` nights, or with None all that there are."""
        for place in islice(count(), depth):
            if place == len(self._opened):
                night = next(self._unopened, None)
                if night is None:
                    return
                self._opened.append(night)
            yield self._opened[place]

    def nights_while(self, waiting: Collection[object], depth: int | None = HISTORY_DEPTH) -> Iterator[Run]:
        """Yield nights until the caller has emptied `waiting`, and open none after that."""
        for night in self.nights(depth) if waiting else ():
            yield night
            if not waiting:
                return

    def follow(self, waiting: Collection[str], depth: int = HISTORY_DEPTH) -> Iterator[tuple[Run, dict[str, Result]]]:
        """Yield each night with its results for the keys in `waiting`. The caller removes settled keys in place."""
        for night in self.nights_while(waiting, depth):
            yield night, results_in(night, waiting, failed_in=self._run)

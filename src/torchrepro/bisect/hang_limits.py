"""Decide how long a search waits for a run that may hang.

A run is cut short at a few times the slowest pass. That only guides the search. The first run of a proof on an image is
given the whole timeout, and so are its later ones until one has hung for that long. So a slow pass proves nothing, and
it raises the limit.

An exit has no timeout of its own. It is a hang after `_LONGEST_EXIT`, and is cut short in the same way.
"""

from dataclasses import dataclass, field
from math import inf

from torchrepro.model.record import Case, case_key
from torchrepro.model.run import Run
from torchrepro.probe.hangs import HangWatch, Patience
from torchrepro.probe.trials import Scope, Target
from torchrepro.results.status import results_in

_LONGEST_EXIT = 180.0
_TIMES = 3
_SPARE = 30.0  # Seconds, for a container that is slow to start.
_SPARE_AT_EXIT = {"alone": 10.0, "file": 30.0}  # In a whole file, the next process may be starting.
_SHARE_OF_TIMEOUT = 1 / 30  # Stands for a pass while there has been none.
_IMPORT = 60.0


def recorded_pass(run: Run, target: Target, scope: Scope) -> float:
    """Estimate how many seconds a test takes, from a good run's record. 0 means that it does not say."""
    seconds = sum(step.duration for step in run.record.steps if step.file == target.step.file)
    key = case_key(target.id, target.variant)
    case = results_in(run, [key]).get(key) if scope == "alone" else None
    return min(seconds, case.seconds + _IMPORT) if isinstance(case, Case) else seconds


@dataclass
class HangLimits:
    """The limits for one test in one scope, which follow its passes."""

    scope: Scope
    timeout: float
    slowest_pass: float | None = None
    _slowest_exit: float = 0.0
    _least_at_a_cut: Patience = field(default_factory=Patience)

    def full(self) -> Patience:
        """Return the limits under which a run that does not end has hung."""
        return Patience(exit=inf if self.scope == "command" else max(_LONGEST_EXIT, _TIMES * self._slowest_exit))

    def short(self, recorded: float | None = None) -> Patience:
        """Return the limits for a run that only guides. `recorded` is how long it took on a good night."""
        seconds = self.slowest_pass or recorded or self.timeout * _SHARE_OF_TIMEOUT
        return Patience(_TIMES * seconds + _SPARE, self._short_exit())

    def for_another_failure(self) -> Patience:
        """Return the limits where no hang is sought. Once a test has run alone, its exit decides nothing."""
        return Patience(exit=self._short_exit()) if self.scope == "alone" else self.full()

    def _short_exit(self) -> float:
        return _TIMES * self._slowest_exit + _SPARE_AT_EXIT.get(self.scope, inf)

    def is_cut_short(self, watch: HangWatch) -> bool:
        """Tell whether a run was stopped before it had hung for certain, and note its limits if so."""
        given, least = watch.patience, self._least_at_a_cut
        if not watch.has_given_up or (watch.gave_up_at_exit and given.exit >= _LONGEST_EXIT):
            return False
        self._least_at_a_cut = Patience(min(least.run, given.run), min(least.exit, given.exit))
        return True

    def add_pass(self, seconds: float, watch: HangWatch) -> bool:
        """Learn from a pass. Returns whether it was so slow that runs which were cut short may have been passes too."""
        least = self._least_at_a_cut
        self.slowest_pass = max(self.slowest_pass or 0.0, seconds)
        if not watch.has_given_up:
            self._slowest_exit = max(self._slowest_exit, watch.longest_exit)
        is_slow = seconds > least.run or self._slowest_exit > least.exit
        if is_slow:
            self._least_at_a_cut = Patience()
        return is_slow

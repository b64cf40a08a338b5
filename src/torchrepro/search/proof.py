"""Prove that a check fails more often at one point than at another. Whatever names a commit or a package ends here.

The proof trusts nothing that led to the two points. It counts only its own runs, which it makes in pairs, one at each
point and each in a new process. So a shared import is one run, and an outage hits both sides alike.

The score is the odds of a bet that the second point is the worse one. If the two behave alike, no way of stopping makes
that bet pay on average, whatever the failure rate and however it drifts from pair to pair. So it reaches `ODDS` at most
once in `ODDS` proofs. This is the e-value for two proportions of Turner, Ly and Grünwald (arXiv:2106.02693).

A steady failure takes 4 pairs, one that fails half the time about 20, and one in five about 60.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import product
from random import Random
from typing import Generic, Protocol, TypeVar

from torchrepro.search.posterior import Tally

P = TypeVar("P", bound=Hashable)
_Run = TypeVar("_Run", bound=Hashable, contravariant=True)

ODDS = 200
_LOST = 1e-4  # Odds from which a real difference all but never recovers.
_MAX_PAIRS = 400
_MAX_PAIRS_WITH_NO_FAILURE = 50
_STEADY_STAKE = 0.8  # Enough for four pairs to reach `ODDS`.
_FLAKY_RATES = [(good, bad) for good, bad in product((0.0, 0.04, 0.15), (0.2, 0.5, 0.9)) if bad > 3 * good]
# The failure rates at the good and the bad point, and what is staked on each pair of them.
_STAKES = {(0.0, 1.0): _STEADY_STAKE, **dict.fromkeys(_FLAKY_RATES, (1 - _STEADY_STAKE) / len(_FLAKY_RATES))}


class Witness(Protocol[_Run]):
    """Makes the runs of a proof."""

    def run_anew(self, points: Sequence[_Run]) -> Sequence[Tally]:
        """Run once at each point, each in a new process, and return how each run went.

        They start in this order, and may overlap. A point that cannot be run counts as untestable.
        """


def _chance(rate: float, failed: bool) -> float:
    return rate if failed else 1 - rate


def _bad_goes_first(pair: int) -> bool:
    """Each side goes first in one of every two pairs, in no rhythm that a check could share."""
    return pair % 2 == Random(pair // 2).getrandbits(1)


@dataclass
class _Bet:
    """The pairs of runs at two points so far."""

    good: Tally = field(default_factory=Tally)
    bad: Tally = field(default_factory=Tally)
    stakes: dict[tuple[float, float], float] = field(default_factory=_STAKES.copy)

    @property
    def odds(self) -> float:
        return sum(self.stakes.values())

    @property
    def is_lost(self) -> bool:
        if self.good.is_untestable or self.bad.is_untestable:
            return True
        return self.odds < _LOST or self.bad.runs >= (_MAX_PAIRS if self.bad.bad else _MAX_PAIRS_WITH_NO_FAILURE)

    def add(self, good: Tally, bad: Tally) -> None:
        self.good, self.bad = self.good + good, self.bad + bad
        failed = not good.good, bool(bad.bad)  # Another error counts against the bet, on either side.
        for rates in self.stakes:
            for rate, has_failed in zip(rates, failed, strict=True):
                self.stakes[rates] *= _chance(rate, has_failed) / _chance(sum(rates) / 2, has_failed)


@dataclass
class Proof(Generic[P]):
    """The proofs of one check. Asking again about two points goes on with their runs, so a retry gains nothing."""

    witness: Witness[P]
    _bets: dict[tuple[P, P], _Bet] = field(default_factory=dict)

    def shows(self, good: P, bad: P, is_doubted: Callable[[], bool] = lambda: False) -> bool:
        """Run both points in turn until it is proved that the check fails more often at `bad`, or that looks hopeless.

        `is_doubted` is asked after each pair, and can stop the proof early. Stopping blames nobody, so it is safe.
        """
        bet = self._bets.setdefault((good, bad), _Bet())
        while bet.odds < ODDS and not bet.is_lost:
            step = -1 if _bad_goes_first(bet.bad.runs) else 1
            bet.add(*self.witness.run_anew([good, bad][::step])[::step])
            if bet.odds < ODDS and is_doubted():
                break
        return self.has_shown(good, bad)

    def has_shown(self, good: P, bad: P) -> bool:
        """Tell whether the runs so far prove it, running nothing."""
        return self._bets.get((good, bad), _Bet()).odds >= ODDS

    def has_refuted(self, good: P, bad: P) -> bool:
        """Tell whether more runs would be of no use."""
        return not self.has_shown(good, bad) and self._bets.get((good, bad), _Bet()).is_lost

    def confidence(self, good: P, bad: P) -> float:
        """Return 1 less the greatest chance that two points which behave alike would score this high."""
        return 1 - 1 / max(self._bets[good, bad].odds, 1.0)

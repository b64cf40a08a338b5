"""Find where along an axis a noisy number steps up or down.

The search halves a span towards the larger part of its change, and then proves the pair that it ends at, on new runs.
Whatever change is left on either side of that pair is searched in the same way, which finds a second step and also
corrects a wrong turn. Only the proof is evidence. All the rest guides.

A change with no step in it is a drift, and is given as a range. In noise, a second step of less than about 30% of the
whole can go unnoticed. A change that is undone before the end of the axis is not looked for.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import copysign, inf, log, sqrt
from typing import Generic, NamedTuple

from torchrepro.search.estimates import log_odds, payout, typical
from torchrepro.search.evidence import Axis, P
from torchrepro.search.posterior import CERTAIN
from torchrepro.search.rounds import MAX_PAIRS, Rounds

LEAST_SHARE = 0.15  # Of the whole change. Anything smaller is part of a drift, and no step.
MAX_STEPS = 6
_MAX_MISSES = 3  # Searches that end at no step, before the rest is taken for a drift.
_MAX_UNTESTABLE = 16  # In one span, before it is given as a range.
_ODDS_OF_A_HALF = log(150)
_ROUNDS_OF_A_HALF = 16
_RUNS_OF_A_HALF = 10.0  # What a point costs on top of setting it up.
# A side is left alone once it is known to hold less than this share of the whole change. If the steps then leave
# much of the change unexplained, the sides get a closer look.
_OVERLOOKED_AT_FIRST, _UNEXPLAINED, _OVERLOOKED_AT_LAST = 0.45, 0.28, 0.25
_PAIRS_OF_A_SIDE = 5
# An exact number needs few pairs, once so many rounds have agreed that the host cannot have done it: each round's coin
# halves that chance.
_EXACT_PAIRS, _EXACT_ROUNDS = 3, 10
_PAIRS_TO_GIVE_UP = 8
_GUESS_WEIGHT = 3  # In pairs.


@dataclass(frozen=True)
class Shift(Generic[P]):
    """Two points between which the number changes."""

    before: P
    after: P
    is_proved: bool = False
    is_gradual: bool = False  # No step was found in it, though there was room to look.


class _Span(NamedTuple):
    low: int
    high: int


def _updated(guess: float, differences: Sequence[float]) -> float:
    """Move a guess of a change towards the differences that were measured."""
    if not differences:
        return guess
    return (_GUESS_WEIGHT * guess + len(differences) * typical(differences)) / (_GUESS_WEIGHT + len(differences))


class StepSearch(Generic[P]):
    """Finds the steps along one axis. Without `proves`, it only narrows them down."""

    def __init__(self, rounds: Rounds[P], axis: Axis[P], whole: float, proves: bool = True) -> None:
        # `whole` is the change to explain, of which the axis may hold only a part.
        self._rounds, self._axis, self._whole, self._proves = rounds, axis, abs(whole), proves
        self._least = LEAST_SHARE * abs(whole)
        self._cumulative = list(accumulate(axis.prior[1:], initial=0.0))
        self._overlooked = _OVERLOOKED_AT_FIRST * abs(whole)
        self._misses = 0
        self._known: list[_Span] = []
        self._steps: list[_Span] = []
        self._drifts: list[_Span] = []
        self._open = [_Span(0, len(axis.points) - 1)]  # The spans whose change is still unexplained.

    @property
    def shifts(self) -> list[Shift[P]]:
        """What was found, in the order of the axis. If `run` was cut short, the unproved spans are here too."""
        gradual = [drift for drift in self._drifts if self._misses and drift.high - drift.low > 1]
        return [
            Shift(*self._ends(span), self._ends(span) in self._rounds.proofs, span in gradual)
            for span in sorted({*self._steps, *self._drifts, *self._open})
        ]

    def run(self, known: Sequence[tuple[P, P]] = ()) -> None:
        """Search the axis. `known` are steps that are explained already, and are neither searched nor listed."""
        self._known = [_Span(*map(self._axis.points.index, step)) for step in known]
        self._open_gaps()
        self._explain()
        total = self._guess(_Span(0, len(self._axis.points) - 1))
        if self._misses or abs(total - sum(map(self._guess, self._known + self._steps))) > _UNEXPLAINED * self._whole:
            self._overlooked = _OVERLOOKED_AT_LAST * self._whole
            self._open_gaps()
            self._explain()
        if self._open or self._misses >= _MAX_MISSES:
            self._open_gaps()
            self._drifts = [drift for drift in map(self._trimmed, self._open) if self._prove(drift, self._guess(drift))]
            self._open = []

    def _open_gaps(self) -> None:
        """Open each span between the steps found so far, if it holds a change."""
        edges = [0, *(at for step in sorted(self._known + self._steps) for at in step), len(self._axis.points) - 1]
        self._open = [_Span(low, high) for low, high in zip(edges[::2], edges[1::2], strict=True) if low < high]
        self._open = list(filter(self._changes, self._open))

    def _explain(self) -> None:
        """Look for a step in each open span, and open what is left on its sides."""
        while self._open and self._misses < _MAX_MISSES and len(self._steps) < MAX_STEPS:
            outer = self._open[-1]
            span, guess = self._descend(outer)
            sides = [_Span(outer.low, span.low), _Span(span.high, outer.high)]
            if abs(guess) >= self._least and self._holds(span, guess, sides):
                self._steps.append(span)
                self._open[-1:] = filter(self._changes, sides)
            else:
                self._misses += 1
                self._open[-1] = outer
                self._open[-1:] = list(filter(self._changes, sides)) or filter(self._changes, [outer])

    def _ends(self, span: _Span) -> tuple[P, P]:
        return self._axis.points[span.low], self._axis.points[span.high]

    def _differences(self, span: _Span) -> list[float]:
        return self._rounds.differences(*self._ends(span))

    def _guess(self, span: _Span) -> float:
        return typical(self._differences(span) or [0.0])

    def _is_testable(self, *positions: int) -> bool:
        return all(self._rounds.prepare(self._axis.points[at]) for at in positions)

    def _side(self, span: _Span, noise: float) -> bool | None:
        """Whether a span holds enough of the change to be searched. None if the pairs so far do not tell."""
        if span.low == span.high:
            return False
        pairs = self._differences(span)
        if len(pairs) < (1 if self._rounds.is_exact else _PAIRS_OF_A_SIDE):
            return None
        size, error = abs(typical(pairs)), noise / sqrt(len(pairs))
        if size >= self._least and size > 3 * error:
            return True
        is_small = size + 1.5 * error < self._overlooked and size < max(2 * error, self._least)
        return False if is_small or len(pairs) >= MAX_PAIRS else None

    def _changes(self, span: _Span) -> bool:
        """Measure a span until `_side` has an answer."""
        while self._is_testable(*span):
            changes = self._side(span, self._rounds.noise())
            if changes is not None:
                return changes
            self._rounds.gauge.comparing(self._ends(span))
            self._rounds.run(self._ends(span))
        return False

    def _middle(self, span: _Span) -> int | None:
        """Find the point that tells most for its cost. Those near an untestable one are likely to be untestable too."""
        points, rounds, cumulative = self._axis.points, self._rounds, self._cumulative
        inner = range(span.low + 1, span.high)
        untestable = [at for at in inner if rounds.is_untestable(points[at])]

        def worth(at: int) -> float:
            point = points[at]
            cost = 0.0
            if point not in rounds.values:
                cost = inf if point in self._axis.closed else rounds.gauge.cost(point)
            share = (cumulative[at] - cumulative[span.low]) / (cumulative[span.high] - cumulative[span.low])
            entropy = -sum(part * log(part) for part in (share, 1 - share) if part > 0)
            distance = min((abs(at - other) for other in untestable), default=inf)
            return entropy * (1 - 0.8**distance) / (_RUNS_OF_A_HALF + cost)

        best = max(inner, key=worth, default=None)
        return best if best is not None and worth(best) > 0 and len(untestable) < _MAX_UNTESTABLE else None

    def _descend(self, span: _Span) -> tuple[_Span, float]:
        """Halve a span until no point is left inside, or too little change. Returns it, and a guess of its change."""
        guess = self._guess(span)
        while abs(guess) >= self._least and self._is_testable(*span):
            middle = self._middle(span)
            if middle is None:
                break
            self._rounds.gauge.comparing([self._axis.points[at] for at in (span.low, middle, span.high)])
            if half := self._larger_half(span, middle, guess):
                span, guess = half
                self._open[-1] = span
        return span, guess

    def _larger_half(self, span: _Span, middle: int, guess: float) -> tuple[_Span, float] | None:
        """Pick the half with the larger change, by a sequential test. Returns None if the middle is untestable."""
        left, right = _Span(span.low, middle), _Span(middle, span.high)
        points = [self._axis.points[at] for at in (span.low, middle, span.high)]
        noise = self._rounds.noise() * sqrt(3)  # Of the one half's change less the other's.
        contrasts: list[float] = []
        while self._is_testable(span.low, middle, span.high):
            if self._rounds.is_exact:
                half = max(left, right, key=lambda half: self._guess(half) * copysign(1, guess))
                return half, self._guess(half)
            values = self._rounds.run(points)
            if len(values) < 3:
                continue
            low, mid, high = values.values()
            contrasts.append((mid - low) - (high - mid))
            size = copysign(max(abs(_updated(guess, self._differences(span))), self._least), guess)
            odds = sum(log_odds(contrast, size, noise) for contrast in contrasts)
            if (abs(odds) >= _ODDS_OF_A_HALF and len(contrasts) > 1) or len(contrasts) >= _ROUNDS_OF_A_HALF:
                half = left if odds > 0 else right
                return half, _updated(size, self._differences(half))
        return None

    def _holds(self, span: _Span, guess: float, sides: Sequence[_Span]) -> bool:
        is_real = self._prove(span, guess, sides) if self._proves else self._changes(span)
        return is_real and abs(self._guess(span)) >= self._least

    def _prove(self, span: _Span, guess: float, sides: Sequence[_Span] = ()) -> bool:
        """Prove that a span changes. Its sides have to be measured too, which is cheapest in the same rounds."""
        noise = self._rounds.noise()

        def company() -> list[P]:
            unsettled = (at for side in sides if self._side(side, noise) is None for at in side)
            return [self._axis.points[at] for at in sorted({*span, *unsettled})]

        return prove(self._rounds, self._ends(span), guess, company)

    def _trimmed(self, span: _Span) -> _Span:
        """Cut off the parts at a span's ends that are already known to be flat."""

        def is_flat(part: _Span) -> bool:
            change = self._rounds.change(*self._ends(part))
            return change is not None and abs(change.centre) <= change.margin() < self._least / 2

        low = max((at for at in range(span.low + 1, span.high) if is_flat(_Span(span.low, at))), default=span.low)
        high = min((at for at in range(low + 1, span.high) if is_flat(_Span(at, span.high))), default=span.high)
        return _Span(low, high) if self._changes(_Span(low, high)) else span


def prove(rounds: Rounds[P], pair: tuple[P, P], guess: float, company: Callable[[], Sequence[P]] = tuple) -> bool:
    """Test on new runs whether the pair differs in the direction of the guess. `company` may name a larger round.

    Each round is a bet on the sign of the difference, which is fair if the two are alike: see `payout`. The nth attempt
    must win odds of n (n + 1) times the usual, so that all attempts together err no more often than 1 - `CERTAIN`.
    """
    if pair in rounds.proofs:
        return True
    rounds.attempts += 1
    odds_to_win = rounds.attempts * (rounds.attempts + 1) / (1 - CERTAIN)
    sign, size, odds = copysign(1, guess), abs(guess), 1.0
    before, after = pair
    differences: list[float] = []
    rounds.gauge.comparing(pair)
    while size and rounds.prepare(before) and rounds.prepare(after) and len(differences) < MAX_PAIRS:
        noise = rounds.noise()
        expected = sign * max(sign * _updated(guess, differences), size / 4)
        values = rounds.run(company() or pair)
        if before not in values or after not in values:
            continue
        differences.append(values[after] - values[before])
        odds *= payout(differences[-1], expected, noise)
        is_exact = rounds.is_exact and len(differences) >= _EXACT_PAIRS and rounds.count >= _EXACT_ROUNDS
        if odds >= odds_to_win or (is_exact and sign * differences[-1] > 0):
            rounds.proofs[pair] = differences
            return True
        at_most = sign * typical(differences) + 2.5 * noise / sqrt(len(differences))
        if is_exact or (len(differences) >= _PAIRS_TO_GIVE_UP and at_most < size / 2 and odds < 1):
            break
    return False

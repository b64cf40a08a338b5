"""Where along a line of probes does a test start to fail? A pure, Bayesian search.

Positions run from the good end, 0, to the bad end. Hypothesis k says that the failure rate rises between positions
k - 1 and k; one more says that it is the same everywhere. Both rates are unknown, and are summed over a grid.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import exp, inf, log

# Above the 0.99 that we promise: once both neighbours are built, more runs cost little.
CERTAIN = 0.998
MAX_RUNS = 800

_NEVER, _ALWAYS = 0.001, 0.997
_AFTER = {0.1: 1, 0.2: 1, 0.35: 1, 0.5: 1, 0.7: 1, 0.9: 1, _ALWAYS: 6}
_BEFORE = {_NEVER: 16, 0.02: 1, 0.05: 1, 0.12: 1, 0.3: 0.5}
_LEVEL = {_NEVER: 2, **dict.fromkeys((0.03, 0.07, 0.13, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9), 1), _ALWAYS: 3}


def _grid(weights: dict[tuple[float, float], float]) -> list[tuple[float, ...]]:
    total = sum(weights.values())
    return [(log(w / total), b, log(b), log(1 - b), a, log(a), log(1 - a)) for (b, a), w in weights.items()]


# A rise to less than three times the old rate would take thousands of runs to place, and counts as no change.
_RISES = _grid({(b, a): wb * wa for b, wb in _BEFORE.items() for a, wa in _AFTER.items() if a >= 2.9 * b})
_LEVELS = _grid({(rate, rate): weight for rate, weight in _LEVEL.items()})


@dataclass(frozen=True)
class Tally:
    bad: int = 0  # Failed as the original did.
    good: int = 0
    untestable: int = 0  # Did not build, was absent or skipped, or failed in another way.

    @property
    def runs(self) -> int:
        return self.bad + self.good + self.untestable

    @property
    def is_untestable(self) -> bool:
        """Once could be another flake."""
        return self.untestable > max(1, 3 * (self.bad + self.good))


@dataclass(frozen=True)
class Belief:
    chance: list[float]  # Of each hypothesis. Index 0 is "no change".
    before: list[float]  # The expected failure rate on each side, if that hypothesis holds.
    after: list[float]

    @property
    def rates(self) -> tuple[float, float]:
        """Before and after the change, if there is one."""
        likeliest = max(range(1, len(self.chance)), key=self.chance.__getitem__)
        return self.before[likeliest], self.after[likeliest]

    def span(self, certainty: float = CERTAIN) -> range:
        """The hypotheses that are left, if there is a change."""
        total = sum(self.chance[1:]) or 1.0
        tail = (1 - certainty) / 2 * total
        running = list(accumulate(self.chance[1:]))
        first = next((k for k, mass in enumerate(running, 1) if mass > tail), 1)
        return range(first, next((k for k, mass in enumerate(running, 1) if mass >= total - tail), len(running)) + 1)


def _weigh(grid: list[tuple[float, ...]], *counts: int) -> tuple[float, float, float]:
    """The log likelihood of (bad, good) counts before and after a change, and the expected rates."""
    bad_before, good_before, bad_after, good_after = counts
    logs = [
        weight + bad_before * lb + good_before * lnb + bad_after * la + good_after * lna
        for weight, _, lb, lnb, _, la, lna in grid
    ]
    top = max(logs)
    total = before = after = 0.0
    for value, row in zip(logs, grid, strict=True):
        if value > top - 30:
            share = exp(value - top)
            total, before, after = total + share, before + share * row[1], after + share * row[4]
    return top + log(total), before / total, after / total


def believe(prior: Sequence[float], tallies: Sequence[Tally]) -> Belief:
    """`prior` has a positive weight for each hypothesis, and `tallies` an entry for each position."""
    all_bad, all_good = sum(tally.bad for tally in tallies), sum(tally.good for tally in tallies)
    rows = [_weigh(_LEVELS, all_bad, all_good, 0, 0)]
    bad = good = 0
    for position, tally in enumerate(tallies[:-1]):
        bad, good = bad + tally.bad, good + tally.good
        is_new = position == 0 or tally.bad or tally.good
        rows.append(_weigh(_RISES, bad, good, all_bad - bad, all_good - good) if is_new else rows[-1])
    top = max(row[0] for row in rows)
    weights = [weight * exp(row[0] - top) for weight, row in zip(prior, rows, strict=True)]
    total = sum(weights)
    return Belief([weight / total for weight in weights], [row[1] for row in rows], [row[2] for row in rows])


@dataclass(frozen=True)
class Probe:
    position: int


@dataclass(frozen=True)
class Rise:
    """It is among these. A single one comes with a failure seen there and a pass seen just before."""

    candidates: range
    is_proved: bool


@dataclass(frozen=True)
class NoRise:
    pass


def _entropy(p: float) -> float:
    return -(p * log(p) + (1 - p) * log(1 - p)) if 0 < p < 1 else 0.0


def decide(belief: Belief, tallies: Sequence[Tally], costs: Sequence[float]) -> Probe | Rise | NoRise:
    """`costs` is what each position takes to set up, in test runs. Infinite where that cannot be done."""
    chance = belief.chance
    if chance[0] >= CERTAIN:
        return NoRise()
    usable = [cost < inf and not tally.is_untestable for cost, tally in zip(costs, tallies, strict=True)]
    # Hypotheses with no usable position between them cannot be told apart.
    borders = [0, *(at for at in range(1, len(tallies) - 1) if usable[at]), len(tallies) - 1]
    cell = max(
        (range(low + 1, high + 1) for low, high in pairwise(borders)), key=lambda c: sum(chance[c.start : c.stop])
    )
    is_exhausted = sum(tally.runs for tally in tallies) >= MAX_RUNS
    if sum(chance[cell.start : cell.stop]) >= CERTAIN:
        unseen = [
            at for at, seen in ((cell[-1], tallies[cell[-1]].bad), (cell[0] - 1, tallies[cell[0] - 1].good)) if not seen
        ]
        if unseen and usable[unseen[0]] and not is_exhausted:
            return Probe(unseen[0])
        return Rise(cell, is_proved=len(cell) == 1 and not unseen)
    if is_exhausted or not any(usable):
        return Rise(belief.span(), is_proved=False)
    return Probe(
        _most_informative(belief, [cost if ok else inf for cost, ok in zip(costs, usable, strict=True)], tallies)
    )


def _most_informative(belief: Belief, costs: Sequence[float], tallies: Sequence[Tally]) -> int:
    chance, before, after = belief.chance, belief.before, belief.after
    entropy = {rate: _entropy(rate) for rate in {*before, *after}}
    rate = sum(p * b for p, b in zip(chance, before, strict=True))
    noise = sum(p * entropy[b] for p, b in zip(chance, before, strict=True))
    broken = [at for at, tally in enumerate(tallies) if tally.is_untestable]
    passed, best, best_value = 0.0, 0, -inf
    for position, cost in enumerate(costs):
        if position:  # From here on, hypothesis `position` predicts its later rate.
            p = chance[position]
            rate += p * (after[position] - before[position])
            noise += p * (entropy[after[position]] - entropy[before[position]])
            passed += p
        if cost == inf:
            continue
        value = per_run = max(_entropy(rate) - noise, 1e-12)
        if cost:  # Once it is set up, it is run until we know which side it is on.
            split = max(_entropy(min(passed, 1.0)), per_run)
            risk = 1 + 3 / min(abs(position - at) for at in broken) if broken else 1  # Broken commits come in rows.
            value = split / (cost * risk + split / per_run)
        if value > best_value:
            best, best_value = position, value
    return best


def has_changed(tally: Tally, before: float, after: float) -> bool | None:
    """Whether one probe fails at the later rate rather than the earlier. None while that is open."""
    odds = tally.bad * log(after / before) + tally.good * log((1 - after) / (1 - before))
    return odds > 0 if abs(odds) >= log(200) else None

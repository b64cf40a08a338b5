"""Find where along a line of probes a test starts to fail, by a Bayesian search.

Positions run from the good end, 0, to the bad end. Hypothesis k says that the failure rate rises between positions
k - 1 and k; one more says that it is the same everywhere. Both rates are unknown, and are summed over a grid.

Each probe goes where it tells most for its cost. A rise is proved once its probability reaches `CERTAIN`, and the test
has been seen to fail just after it and to pass just before it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from math import exp, inf, lgamma, log
from typing import NamedTuple

# Above the 0.99 that we promise: once both neighbours are built, more runs cost little.
CERTAIN = 0.998
MAX_RUNS = 800

# Failure rates, each with its prior weight: after a rise, before one, and with no rise.
_NEVER, _ALWAYS = 0.001, 0.997
_AFTER = {0.1: 1, 0.2: 1, 0.35: 1, 0.5: 1, 0.7: 1, 0.9: 1, _ALWAYS: 8}
_BEFORE = {_NEVER: 16, 0.02: 1, 0.05: 1, 0.12: 1, 0.3: 0.5}
_LEVEL = {_NEVER: 2, **dict.fromkeys((0.03, 0.07, 0.13, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9), 1), _ALWAYS: 3}
# A rise to less than three times the old rate would take thousands of runs to place, and counts as no change.
_LEAST_RISE = 2.9
_NEGLIGIBLE = 30  # A likelihood this far below the best one, in logs, adds nothing.
# While a check is steady, a probe that would tell less than this, in nats, waits. Later runs mostly make it needless.
_LEAST_GAIN = 0.08
_ODDS_OF_A_DISAGREEMENT = 30  # Low, because a false alarm costs only test runs.
_STEADINESS = 0.1  # The Dirichlet prior of a tally. Far below 1, since most tests do the same every time.


class _Rates(NamedTuple):
    """One pair of failure rates. The logs are taken once, because weighing is most of a search's time."""

    before: float
    after: float
    log_prior: float
    log_bad_before: float
    log_good_before: float
    log_bad_after: float
    log_good_after: float


Grid = list[_Rates]


def _grid(weights: dict[tuple[float, float], float]) -> Grid:
    total = sum(weights.values())
    return [
        _Rates(before, after, log(weight / total), log(before), log(1 - before), log(after), log(1 - after))
        for (before, after), weight in weights.items()
    ]


RISES = _grid(
    {
        (before, after): _BEFORE[before] * _AFTER[after]
        for before, after in product(_BEFORE, _AFTER)
        if after >= _LEAST_RISE * before
    }
)
_LEVELS = _grid({(rate, rate): weight for rate, weight in _LEVEL.items()})


@dataclass(frozen=True)
class Tally:
    """How many runs at one point went each way."""

    bad: int = 0  # Failed as the original did.
    good: int = 0
    untestable: int = 0  # Did not build, was absent or skipped, or failed in another way.

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.bad + other.bad, self.good + other.good, self.untestable + other.untestable)

    @property
    def telling(self) -> int:
        """How many runs were either good or bad."""
        return self.bad + self.good

    @property
    def runs(self) -> int:
        return self.telling + self.untestable

    @property
    def is_mixed(self) -> bool:
        """Whether it has both failed and passed."""
        return bool(self.bad and self.good)

    @property
    def is_untestable(self) -> bool:
        """Whether the runs say that it cannot be tested. One such run could be a flake of another kind."""
        return self.untestable > max(1, 3 * self.telling)


@dataclass(frozen=True)
class Belief:
    """The probability of each hypothesis, after some runs."""

    chance: list[float]  # Of each hypothesis. Index 0 is "no change".
    before: list[float]  # The expected failure rate on each side, if that hypothesis holds.
    after: list[float]

    def chance_of(self, hypotheses: range) -> float:
        return sum(self.chance[hypotheses.start : hypotheses.stop])

    def candidates(self, certainty: float = CERTAIN) -> range:
        """Return the hypotheses that are left if there is a change: all but an unlikely tail at each end."""
        total = sum(self.chance[1:]) or 1.0
        tail = (1 - certainty) / 2 * total
        running = list(enumerate(accumulate(self.chance[1:]), start=1))
        first = next((hypothesis for hypothesis, mass in running if mass > tail), 1)
        last = next((hypothesis for hypothesis, mass in running if mass >= total - tail), len(running))
        return range(first, last + 1)


class _Fit(NamedTuple):
    """How well one hypothesis explains the runs, and the failure rates that it then expects."""

    log_likelihood: float
    before: float
    after: float


def _logs(grid: Grid, bad_before: int, good_before: int, bad_after: int, good_after: int) -> list[float]:
    return [
        rates.log_prior
        + bad_before * rates.log_bad_before
        + good_before * rates.log_good_before
        + bad_after * rates.log_bad_after
        + good_after * rates.log_good_after
        for rates in grid
    ]


def _fit(grid: Grid, bad_before: int, good_before: int, bad_after: int = 0, good_after: int = 0) -> _Fit:
    logs = _logs(grid, bad_before, good_before, bad_after, good_after)
    top = max(logs)  # Likelihoods are taken relative to it, or they would underflow.
    total = before = after = 0.0
    for value, rates in zip(logs, grid, strict=True):
        if value > top - _NEGLIGIBLE:
            share = exp(value - top)
            total += share
            before += share * rates.before
            after += share * rates.after
    return _Fit(top + log(total), before / total, after / total)


def _log_sum(logs: Sequence[float]) -> float:
    top = max(logs)
    return top + log(sum(exp(value - top) for value in logs))


def learn(grid: Grid, weights: Sequence[float], tallies: Sequence[Tally]) -> Grid:
    """Reweigh the failure rates by the runs along a line that rises somewhere. `weights` has one for each step."""
    all_bad, all_good = sum(tally.bad for tally in tallies), sum(tally.good for tally in tallies)
    if not all_bad + all_good:
        return grid
    splits: dict[tuple[int, int], float] = defaultdict(float)  # By the runs that come before the rise.
    bad = good = 0
    for weight, tally in zip(weights, tallies, strict=False):
        bad, good = bad + tally.bad, good + tally.good
        splits[bad, good] += weight
    rows = [
        [value + log(weight) for value in _logs(grid, bad, good, all_bad - bad, all_good - good)]
        for (bad, good), weight in splits.items()
    ]
    logs = [_log_sum(column) for column in zip(*rows, strict=True)]
    total = _log_sum(logs)
    return [rates._replace(log_prior=value - total) for rates, value in zip(grid, logs, strict=True)]


def believe(prior: Sequence[float], tallies: Sequence[Tally], grid: Grid = RISES) -> Belief:
    """Weigh the hypotheses by the runs. `prior` has a positive weight for each, and `tallies` is by position."""
    all_bad, all_good = sum(tally.bad for tally in tallies), sum(tally.good for tally in tallies)
    fits = [_fit(_LEVELS, all_bad, all_good)]
    bad = good = 0
    for position, tally in enumerate(tallies[:-1]):
        if position == 0 or tally.telling:
            bad, good = bad + tally.bad, good + tally.good
            fits.append(_fit(grid, bad, good, all_bad - bad, all_good - good))
        else:  # No run tells this hypothesis from the one before.
            fits.append(fits[-1])
    top = max(fit.log_likelihood for fit in fits)
    weights = [weight * exp(fit.log_likelihood - top) for weight, fit in zip(prior, fits, strict=True)]
    total = sum(weights)
    return Belief([weight / total for weight in weights], [fit.before for fit in fits], [fit.after for fit in fits])


@dataclass(frozen=True)
class Probe:
    """The decision to run the test at a position."""

    position: int


@dataclass(frozen=True)
class Rise:
    """The decision that the rise is among these. It is proved if it is one, with a failure and a pass on its sides."""

    candidates: range
    is_proved: bool


@dataclass(frozen=True)
class NoRise:
    """The decision that the failure rate is the same everywhere."""


def _entropy(p: float) -> float:
    return -(p * log(p) + (1 - p) * log(1 - p)) if 0 < p < 1 else 0.0


def decide(
    belief: Belief,
    tallies: Sequence[Tally],
    costs: Sequence[float],
    max_runs: int = MAX_RUNS,
    certainty: float = CERTAIN,
) -> Probe | Rise | NoRise:
    """Choose the next probe, or give the answer. `costs` has the set-up of each position in runs, or infinity."""
    if belief.chance[0] >= CERTAIN:
        return NoRise()
    costs = [inf if tally.is_untestable else cost for cost, tally in zip(costs, tallies, strict=True)]
    usable = [cost < inf for cost in costs]
    is_exhausted = sum(tally.runs for tally in tallies) >= max_runs
    groups = _indistinguishable(usable)
    likeliest = max(groups, key=belief.chance_of)
    if belief.chance_of(likeliest) >= certainty:
        unseen = _unseen_side(likeliest, tallies)
        if unseen is not None and usable[unseen] and not is_exhausted:
            return Probe(unseen)
        return Rise(likeliest, is_proved=len(likeliest) == 1 and unseen is None)
    # With a good end that cannot be tested, no run tells the first steps from no change at all.
    if tallies[0].is_untestable and belief.chance[0] + belief.chance_of(groups[0]) >= CERTAIN:
        return Rise(groups[0], is_proved=False)
    if is_exhausted or not any(usable):
        return Rise(belief.candidates(), is_proved=False)
    return Probe(_most_informative(belief, costs, tallies))


def _indistinguishable(usable: Sequence[bool]) -> list[range]:
    """Group the hypotheses that have no usable position between them."""
    last = len(usable) - 1
    borders = [0, *(position for position in range(1, last) if usable[position]), last]
    return [range(low + 1, high + 1) for low, high in pairwise(borders)]


def _unseen_side(hypotheses: range, tallies: Sequence[Tally]) -> int | None:
    """Find a position at which these predict a failure or a pass that has not been seen yet."""
    before, after = hypotheses[0] - 1, hypotheses[-1]
    if not tallies[after].bad:
        return after
    return None if tallies[before].good else before


def _most_informative(belief: Belief, costs: Sequence[float], tallies: Sequence[Tally]) -> int:
    """Find the position that tells most for its cost.

    A run tells as much as its result is uncertain, less what would be uncertain even if we knew the answer.
    """
    chance, before, after = belief.chance, belief.before, belief.after
    entropy = {rate: _entropy(rate) for rate in {*before, *after}}
    # At the good end, every hypothesis predicts its earlier rate.
    failure_rate = sum(share * rate for share, rate in zip(chance, before, strict=True))
    noise = sum(share * entropy[rate] for share, rate in zip(chance, before, strict=True))
    already_risen = 0.0
    untestable = [position for position, tally in enumerate(tallies) if tally.is_untestable]
    least_gain = 0.0 if any(tally.is_mixed for tally in tallies) else _LEAST_GAIN
    best, best_value = 0, (False, -inf)
    for position, cost in enumerate(costs):
        if position:  # From here on, hypothesis `position` predicts its later rate.
            share = chance[position]
            failure_rate += share * (after[position] - before[position])
            noise += share * (entropy[after[position]] - entropy[before[position]])
            already_risen += share
        if cost == inf:
            continue
        value = whole_gain = gain_per_run = max(_entropy(failure_rate) - noise, 1e-12)
        if cost:  # Once it is set up, it is run until we know which side it is on.
            whole_gain = max(_entropy(min(already_risen, 1.0)), gain_per_run)
            runs = whole_gain / gain_per_run
            value = whole_gain / (cost * _risk(position, untestable) + runs)
        if (whole_gain >= least_gain, value) > best_value:
            best, best_value = position, (whole_gain >= least_gain, value)
    return best


def _risk(position: int, untestable: Sequence[int]) -> float:
    """Return a factor for the cost of a position near an untestable one, since broken commits come in rows."""
    return 1 + 3 / min(abs(position - other) for other in untestable) if untestable else 1


def has_changed(tally: Tally, grid: Grid, certainty: float) -> bool | None:
    """Whether one probe fails at the later rate rather than the earlier. None while that is open."""
    odds = _fit(grid, 0, 0, tally.bad, tally.good).log_likelihood - _fit(grid, tally.bad, tally.good).log_likelihood
    return odds > 0 if abs(odds) >= log(certainty / (1 - certainty)) else None


def disagree(one: Tally, other: Tally) -> bool:
    """Whether two sets of runs of one probe are far likelier to come from two behaviours than from one."""
    odds = _log_chance(one) + _log_chance(other) - _log_chance(one + other)
    return odds >= log(_ODDS_OF_A_DISAGREEMENT)


def _log_chance(tally: Tally) -> float:
    """Return the log probability of these runs, if the share of each outcome is unknown."""
    counts = (tally.bad, tally.good, tally.untestable)
    weight = len(counts) * _STEADINESS
    each = sum(lgamma(_STEADINESS + count) - lgamma(_STEADINESS) for count in counts)
    return each - (lgamma(weight + tally.runs) - lgamma(weight))

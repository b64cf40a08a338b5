"""Statistics for measurements with outliers: a typical value with its interval, and the odds of a difference."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import expm1, fsum, inf, log1p, sqrt, tanh
from statistics import median

_Z = 2.576  # The normal quantile of an interval with 99% confidence.
_NORMAL_MEDIAN_SIZE = 0.6745
_TRIMMED = 0.2  # Of the values, at each end.
_TAILS = 4  # The degrees of freedom of Student's t as a model of noise. So few that an outlier is no surprise.
_TAILS_SCALE = 0.85  # With this scale, that model fits a standard normal best.


@dataclass(frozen=True)
class Estimate:
    """A typical value, and how far off it may be."""

    centre: float
    error: float  # The standard error.
    freedom: int  # The degrees of freedom.

    def margin(self, z: float = _Z) -> float:
        """Return half the width of the interval. Student's quantile is approximated, to 1% from three degrees on."""
        if not self.error or self.freedom < 2:
            return inf if self.error else 0.0
        return self.error * sqrt(self.freedom * expm1(z * z * (self.freedom - 1.5) / (self.freedom - 1) ** 2))

    @property
    def interval(self) -> tuple[float, float]:
        return self.centre - self.margin(), self.centre + self.margin()


def _middle(values: Sequence[float]) -> list[float]:
    cut = int(_TRIMMED * len(values))
    return sorted(values)[cut : len(values) - cut]


def typical(values: Sequence[float]) -> float:
    """Return the trimmed mean, or the median of too few values to trim."""
    kept = _middle(values)
    if len(kept) == len(values):
        return median(values)
    return kept[0] if kept[0] == kept[-1] else fsum(kept) / len(kept)


def estimate(values: Sequence[float]) -> Estimate:
    """Return the trimmed mean, with Tukey and McLaughlin's standard error."""
    kept, centre = _middle(values), typical(values)
    if min(values) == max(values):
        return Estimate(centre, 0.0, len(values) - 1)
    if kept[0] == kept[-1]:  # A number with few values. Trimming would hide all of its noise.
        kept = list(values)
    winsorized = kept + [min(kept), max(kept)] * ((len(values) - len(kept)) // 2)
    mean = fsum(winsorized) / len(winsorized)
    squares = fsum((value - mean) ** 2 for value in winsorized)
    return Estimate(centre, sqrt(squares / (len(kept) * (len(kept) - 1))), len(kept) - 1)


def deviation(residuals: Sequence[float]) -> float:
    """Estimate the standard deviation of noise around zero. It comes from the median size, unless that is zero."""
    if not residuals:
        return 0.0
    robust = median(map(abs, residuals)) / _NORMAL_MEDIAN_SIZE
    return robust or sqrt(fsum(residual * residual for residual in residuals) / len(residuals))


def log_odds(value: float, expected: float, noise: float) -> float:
    """Return the log odds that the value was drawn around `expected`, and not around its negative."""
    scale = max(_TAILS_SCALE * noise, abs(expected) / 20)  # No single value can settle it.
    away, near = (log1p(((value - centre) / scale) ** 2 / _TAILS) for centre in (-expected, expected))
    return (_TAILS + 1) / 2 * (away - near)


def payout(difference: float, expected: float, noise: float) -> float:
    """Return the payout of a bet of 1 that a pair's difference has the expected sign. It lies between 0 and 2.

    If the two sides are alike and a coin chose their order, either sign is as likely, whatever the host does. The bet
    is then fair, and by Ville's inequality a row of them ever grows K-fold with a chance of at most 1 / K.
    """
    return 1 + tanh(log_odds(difference, expected, noise) / 2)

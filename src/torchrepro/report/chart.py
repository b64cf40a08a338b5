"""Lay out a metric's measurements by commit. Positions are in the units of the SVG's view box.

Each commit is a column, each run a dot, and each step that the search found a band between two columns.
"""

from dataclasses import dataclass
from math import ceil, floor, log10
from statistics import quantiles

from torchrepro.answers.metric import Metric, MetricStep, Samples
from torchrepro.answers.verdicts import VERDICTS
from torchrepro.report.metrics import axis_label, unit_of

_MAX_COLUMNS = 100
_MAX_DOTS = 200  # In one column.
_MAX_BANDS = 20
_TICKS = 5
_LARGEST = 1e100
_DIGIT_WIDTH = 7.5


@dataclass(frozen=True)
class Dot:
    """One run."""

    x: float
    y: float
    is_beyond: bool  # An outlier, which is drawn at the edge so that it does not flatten the rest.


@dataclass(frozen=True)
class Column:
    """One commit's runs."""

    samples: Samples
    x: float
    typical: float | None
    dots: list[Dot]


@dataclass(frozen=True)
class Band:
    """A step, drawn between the two columns that it compares."""

    step: MetricStep
    left: float
    right: float
    before: float
    after: float

    @property
    def is_proved(self) -> bool:
        """Whether the step is proved to be one commit's."""
        info = VERDICTS[self.step.verdict]
        return info.names_commit and info.is_proved


def _usual_range(values: list[float]) -> tuple[float, float]:
    """Find the range of the values, less the outliers beyond Tukey's fences."""
    if len(values) < 4:
        return min(values), max(values)
    low, _, high = quantiles(values, n=4, method="inclusive")
    return max(min(values), low - 1.5 * (high - low)), min(max(values), high + 1.5 * (high - low))


def _margin(low: float, high: float) -> float:
    """Choose the room above and below the values. It is never zero, so the axis always has a length."""
    if high > low:
        return max(0.08 * (high - low), 1e-9 * abs(high), 1 / _LARGEST)
    return 0.1 * abs(high) + 1e-3


class Chart:
    """The plot of a metric. Columns are evenly spaced, since a search measures most where commits are closest."""

    width, height = 1000, 370
    right, top, bottom = 985, 44, 290

    def __init__(self, metric: Metric) -> None:
        self._metric = metric
        # Runs on other binaries only guided the search. They would blur the picture, unless a step rests on them.
        sides = {where for step in metric.steps for where in step.sides}
        shows_all = any(one.where in sides and not one.exact for one in metric.measurements)
        self._samples = [one for one in metric.measurements if one.exact or shows_all][:_MAX_COLUMNS]
        usual = [bound for samples in self._samples if samples.values for bound in _usual_range(samples.values)]
        shown = [value for value in (*usual, metric.before, metric.after) if abs(value) < _LARGEST] or [0.0]
        low, high = min(shown), max(shown)
        margin = _margin(low, high)
        self._low, self._high = low - margin, high + margin
        self.ticks = self._ticks()
        self.left = max([90, *(round(20 + _DIGIT_WIDTH * len(label)) for label, _ in self.ticks)])
        self.spacing = (self.right - self.left) / max(len(self._samples), 1)
        self.half_column = round(min(0.3 * self.spacing, 22), 1)

    def _x(self, column: int) -> float:
        return round(self.left + (column + 0.5) * self.spacing, 1)

    def _y(self, value: float) -> float:
        share = (min(max(value, self._low), self._high) - self._low) / (self._high - self._low)
        return round(self.bottom - share * (self.bottom - self.top), 1)

    def _ticks(self) -> list[tuple[str, float]]:
        """Label the values that are round in the metric's unit, and give the height of each."""
        _, scale = unit_of(self._metric)
        least = (self._high - self._low) / scale / _TICKS
        power = 10.0 ** floor(log10(least))
        step = scale * next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least)
        values = (number * step for number in range(ceil(self._low / step), floor(self._high / step) + 1))
        return [(axis_label(self._metric, value), self._y(value)) for value in values]

    def columns(self) -> list[Column]:
        return [self._column(samples, self._x(at)) for at, samples in enumerate(self._samples)]

    def _column(self, samples: Samples, x: float) -> Column:
        """Place a commit's runs from left to right, so that a drift shows."""
        values = samples.values[:_MAX_DOTS]
        dots = []
        for at, value in enumerate(values):
            offset = (2 * at + 1) / len(values) - 1  # From -1 to 1.
            is_beyond = not self._low <= value <= self._high
            dots.append(Dot(round(x + self.half_column * offset, 1), self._y(value), is_beyond))
        return Column(samples, x, None if samples.typical is None else self._y(samples.typical), dots)

    def bands(self) -> list[Band]:
        places = {samples.where: self._x(at) for at, samples in enumerate(self._samples)}
        return [
            Band(step, places[step.sides[0]], places[step.sides[1]], self._y(step.before), self._y(step.after))
            for step in self._metric.steps[:_MAX_BANDS]
            if set(step.sides) <= set(places) and step.before is not None and step.after is not None
        ]

"""Put a metric's measurements into words and table rows, for a bisection's Markdown and its page."""

from math import floor, isfinite, log10

from torchrepro.answers.metric import Metric, MetricChange, MetricStep, Samples
from torchrepro.util.units import plural

STEP_COLUMNS = ("Step", "Verdict", "Before", "After", "Change", "99% interval", "Share of the whole")
SAMPLE_COLUMNS = ("Commit", "Typical", "Least", "Most", "Runs", "Untestable")
_NAMES = {"time": "The time", "memory": "The peak memory"}
_DIRECTIONS = {"time": ("slower", "faster"), "memory": ("more memory", "less memory")}
_SCALES = {
    "s": {"s": 1.0, "ms": 1e-3, "µs": 1e-6},
    "B": {"GiB": 2.0**30, "MiB": 2.0**20, "KiB": 2.0**10},
}


def is_built_in(metric: Metric) -> bool:
    """Tell time and memory from a number that the user's pattern picks out of the output."""
    return metric.name in _NAMES


def unit_of(metric: Metric) -> tuple[str, float]:
    """Choose one unit for the whole finding. Return its name and its size."""
    level = max(abs(metric.before), abs(metric.after))
    units = list(_SCALES.get(metric.unit, {"": 1.0}).items())
    return next((unit for unit in units if level >= unit[1]), units[-1])


def amount(metric: Metric, value: float, sign: str = "", digits: int = 3) -> str:
    """Show a value in the metric's unit, with more digits where it takes them to show the change."""
    unit, scale = unit_of(metric)
    change = metric.change
    if change and change.size and _differs(change):
        ratio = abs(value / change.size)
        if isfinite(ratio) and ratio > 1:
            digits += floor(log10(ratio))
    is_count = not unit and value.is_integer()
    rounded = value if is_count else float(f"{value / scale:.{min(digits, 14)}g}")
    return f"{rounded:{sign},.15g} {unit}".strip()


def axis_label(metric: Metric, value: float) -> str:
    label = amount(metric, value, digits=12)
    return label if len(label) <= 24 else f"{value:.12g}"


def _differs(change: MetricChange) -> bool:
    return not change.interval[0] <= 0 <= change.interval[1]


def _size(metric: Metric, change: MetricChange, level: float) -> str:
    share = change.size / abs(level) if level else 0
    return amount(metric, change.size, "+") + (f" ({share:+.1%})" if abs(share) >= 0.0005 else "")


def _interval(metric: Metric, change: MetricChange) -> str:
    low, high = (amount(metric, bound, "+") for bound in change.interval)
    return "exact" if change.interval[0] == change.interval[1] else f"{low} to {high}"


def in_short(metric: Metric) -> str:
    """Sum up the change for a heading, as in "20% slower". It is empty if the change is within the noise."""
    change = metric.change
    if change is None or not _differs(change):
        return ""
    up, down = _DIRECTIONS.get(metric.name, ("higher", "lower"))
    share = abs(change.size / metric.before) if metric.before else 0
    size = f"{share:,.1%}".replace(".0%", "%") if 0.0005 <= share < 1000 else amount(metric, abs(change.size))
    return f"{size} {down if change.size < 0 else up}"


def overview(metric: Metric) -> str:
    """Say how the metric changed between the two ends, and how sure that is."""
    name = _NAMES.get(metric.name, "The number")
    levels = f"{name} went from {amount(metric, metric.before)} to {amount(metric, metric.after)}."
    change = metric.change
    if change is None:
        return levels
    size, pairs = _size(metric, change, metric.before), plural(change.pairs, "pair")
    if change.interval[0] == change.interval[1]:
        exactly = f"changed by exactly {size}" if change.size else "was the same"
        return f"{levels} It {exactly} in each of {pairs} of runs."
    return f"{levels} Over {pairs} of runs it changed by {size}, with a 99% interval of {_interval(metric, change)}."


def step_name(step: MetricStep) -> str:
    """Name a step by its commit, or by the first and last of its range."""
    if not step.commits:
        return "the environment" if step.verdict == "environment" else " to ".join(step.sides)
    first, last = step.commits[0].sha[:12], step.commits[-1].sha[:12]
    name = first if first == last else f"{first} to {last}"
    return f"without {name}" if step.is_taken_away else name


def _step_cells(metric: Metric, step: MetricStep) -> tuple[str, ...]:
    change = step.change
    verdict = "the other way" if step.is_contrary else step.verdict
    return (
        step_name(step),
        f"{verdict}, gradual" if step.is_gradual else verdict,
        *("" if level is None else amount(metric, level) for level in (step.before, step.after)),
        _size(metric, change, step.before or 0) if change else "",
        _interval(metric, change) if change else "",
        "" if step.share is None else f"{step.share:.0%}",
    )


def step_rows(metric: Metric) -> list[tuple[str, ...]]:
    """Make the rows for `STEP_COLUMNS`."""
    return [_step_cells(metric, step) for step in metric.steps]


def sample_rows(metric: Metric) -> list[tuple[object, ...]]:
    """Make the rows for `SAMPLE_COLUMNS`."""

    def figures(samples: Samples) -> list[str]:
        if samples.typical is None or not samples.values:
            return [""] * 3
        return [amount(metric, value) for value in (samples.typical, min(samples.values), max(samples.values))]

    return [(one.where, *figures(one), len(one.values), one.untestable) for one in metric.measurements]

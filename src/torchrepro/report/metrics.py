"""A metric's finding in words, and as Markdown."""

from collections.abc import Iterator
from math import floor, isfinite, log10

from torchrepro.answers.findings import Finding
from torchrepro.answers.metric import Metric, MetricChange, MetricStep, Samples
from torchrepro.report.markdown import code_span
from torchrepro.util.units import plural

STEP_COLUMNS = ("Step", "Verdict", "Before", "After", "Change", "99% interval", "Share of the whole")
SAMPLE_COLUMNS = ("Commit", "Typical", "Least", "Most", "Runs", "Untestable")
_NAMES = {"time": "The time", "memory": "The peak memory"}
_DIRECTIONS = {"time": ("slower", "faster"), "memory": ("more memory", "less memory")}
_SCALES = {
    "s": {"s": 1.0, "ms": 1e-3, "µs": 1e-6},
    "B": {"GiB": 2.0**30, "MiB": 2.0**20, "KiB": 2.0**10},
}
_LEADS = {
    "culprit": "It differs between {this} and its parent, each on binaries with its own build inputs:",
    "suspect": "It steps with the Python of {this} on other binaries, which no exact build has confirmed yet:",
    "range": "It changes among these commits:",
    "environment": "The same sources measure differently on the two images, so no commit of PyTorch is to blame.",
    "no-change": "No commit is to blame: a larger change between the ends is ruled out.",
    "inconclusive": "There is no answer.",
}


def unit_of(metric: Metric) -> tuple[str, float]:
    """One for the whole finding, and its size."""
    level = max(abs(metric.before), abs(metric.after))
    units = list(_SCALES.get(metric.unit, {"": 1.0}).items())
    return next((unit for unit in units if level >= unit[1]), units[-1])


def amount(metric: Metric, value: float, sign: str = "", digits: int = 3) -> str:
    """With more digits where it takes them to show the change."""
    (unit, scale), change = unit_of(metric), metric.change
    ratio = abs(value / change.size) if change and change.size and _differs(change) else 1
    digits += floor(log10(ratio)) if isfinite(ratio) and ratio > 1 else 0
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
    """For a heading, as in "20% slower". Empty unless the ends differ by more than the noise."""
    change = metric.change
    if change is None or not _differs(change):
        return ""
    words = _DIRECTIONS.get(metric.name, ("higher", "lower"))[change.size < 0]
    share = abs(change.size / metric.before) if metric.before else 0
    size = f"{share:,.1%}".replace(".0%", "%") if 0.0005 <= share < 1000 else amount(metric, abs(change.size))
    return f"{size} {words}"


def overview(metric: Metric) -> str:
    name = _NAMES.get(metric.name, "The number")
    levels = f"{name} went from {amount(metric, metric.before)} to {amount(metric, metric.after)}."
    if (change := metric.change) is None:
        return levels
    size, pairs = _size(metric, change, metric.before), plural(change.pairs, "pair")
    if change.interval[0] == change.interval[1]:
        exactly = f"changed by exactly {size}" if change.size else "was the same"
        return f"{levels} It {exactly} in each of {pairs} of runs."
    return f"{levels} Over {pairs} of runs it changed by {size}, with a 99% interval of {_interval(metric, change)}."


def step_name(step: MetricStep) -> str:
    ends = " to ".join(dict.fromkeys(commit.sha[:12] for commit in (*step.commits[:1], *step.commits[-1:])))
    return f"{'without ' * step.is_taken_away}{ends}" if ends else "the environment"


def _step_cells(metric: Metric, step: MetricStep) -> tuple[str, ...]:
    change = step.change
    return (
        step_name(step),
        ("the other way" if step.is_contrary else step.verdict) + ", gradual" * step.is_gradual,
        *("" if level is None else amount(metric, level) for level in (step.before, step.after)),
        _size(metric, change, step.before or 0) if change else "",
        _interval(metric, change) if change else "",
        "" if step.share is None else f"{step.share:.0%}",
    )


def step_rows(metric: Metric) -> list[tuple[str, ...]]:
    return [_step_cells(metric, step) for step in metric.steps]


def sample_rows(metric: Metric) -> list[tuple[object, ...]]:
    def figures(samples: Samples) -> list[str]:
        if samples.typical is None or not samples.values:
            return [""] * 3
        return [amount(metric, value) for value in (samples.typical, min(samples.values), max(samples.values))]

    return [(one.where, *figures(one), len(one.values), one.untestable) for one in metric.measurements]


def conclusion(finding: Finding) -> str:
    """It leads to the list of the finding's commits."""
    steps = finding.metric.steps if finding.metric else []
    if finding.verdict == "range" and all(step.is_gradual for step in steps if step.verdict == "range"):
        return "No one commit makes a step that can be told from the rest. The change is spread over these:"
    lead = _LEADS.get("culprit" if finding.verdict == "fix" else finding.verdict, "")
    return lead.format(this="each of these commits" if len(finding.commits) > 1 else "this commit")


def metric_blocks(finding: Finding) -> Iterator[str]:
    """They follow the heading, and lead to the list of the finding's commits."""
    if (metric := finding.metric) is None:
        return
    pattern = "" if metric.name in _NAMES else f"The metric is {code_span(metric.name)}. "
    yield pattern + overview(metric)
    if metric.steps:
        rule = ("---", "---", *["--:"] * (len(STEP_COLUMNS) - 2))
        rows = [STEP_COLUMNS, rule, *step_rows(metric)]
        yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
    yield conclusion(finding)

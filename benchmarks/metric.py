"""How often the search for a metric's step is right on made-up histories, beside plain bisection on a threshold."""

from collections.abc import Iterable, Iterator
from statistics import fmean

from benchmarks._harness import Bench, Measurement
from benchmarks._metrics import MetricCase, MetricHistory, named
from torchrepro.bisect.metric.strategy import MetricStrategy

SEEDS = range(1000)
WRONG_BLAME = 1.5
# With the percentage of answers that may be other than right.
CASES = {
    "A 10% step": (MetricCase((0.1,)), 3),
    "No step": (MetricCase(), None),
    "A 10% speed-up": (MetricCase((-0.1,)), 3),
    "Two 10% steps": (MetricCase((0.1, 0.1)), 5),
    "A 10% step, busy host": (MetricCase((0.1,), busy=0.1), None),
    "A gradual 20%": (MetricCase(gradual=0.2), None),
    "An exact 10% step": (MetricCase((0.1,), noise=0, outliers=0, drift=0), 0),
}


def _percent(outcomes: Iterable[bool]) -> float:
    return 100 * fmean(outcomes)


def _blamed(strategy: MetricStrategy) -> set[int]:
    return {commits[0] for verdict, commits in named(strategy) if verdict in ("culprit", "suspect")}


def _is_right(history: MetricHistory, strategy: MetricStrategy) -> bool:
    if history.case.gradual:
        return {verdict for verdict, _ in named(strategy)} == {"range"}
    if not history.steps:
        return strategy.comparison == "alike"
    return named(strategy) == [("culprit", [commit]) for commit in sorted(history.steps)]


def _intervals_miss(history: MetricHistory, strategy: MetricStrategy) -> Iterator[bool]:
    """The true size is taken on the host at its usual speed."""
    for shift in strategy.shifts:
        if change := strategy.rounds.change(shift.before, shift.after):
            yield abs(history.level(shift.after) - history.level(shift.before) - change.centre) > change.margin()


def measure(bench: Bench) -> Iterator[Measurement]:
    for name, (case, may_miss) in CASES.items():
        rows = [(history, history.search()) for history in map(case.history, SEEDS)]
        plain = [(history, history.plain_bisection()) for history in map(case.history, SEEDS)]

        misses = _percent(not _is_right(*row) for row in rows)
        plain_misses = _percent([commit] != list(history.steps) for history, commit in plain)
        yield Measurement(f"{name}: not right", misses, may_miss, "%", f"plain bisection {plain_misses:.1f}%")
        wrong = _percent(bool(_blamed(strategy) - set(history.steps)) for history, strategy in rows)
        plain_wrong = _percent(commit not in history.steps for history, commit in plain)
        yield Measurement(f"{name}: wrong blame", wrong, WRONG_BLAME, "%", f"plain bisection {plain_wrong:.1f}%")
        ours, theirs = (
            (fmean(len(history.built) for history, _ in table), fmean(history.runs for history, _ in table))
            for table in (rows, plain)
        )
        basis = f"{ours[1]:.0f} runs; plain bisection {theirs[0]:.2f} compiles and {theirs[1]:.0f} runs"
        yield Measurement(f"{name}: cost", ours[0], None, "compiles", basis)
        if case.steps:
            outside = _percent(miss for row in rows for miss in _intervals_miss(*row))
            yield Measurement(f"{name}: size outside its interval", outside, None, "%")

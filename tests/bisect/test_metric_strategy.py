"""The order of a metric's search, on made-up histories."""

from dataclasses import dataclass, field
from random import Random

import pytest

from benchmarks._metrics import COMMITS, MetricCase, MetricHistory, named
from torchrepro.bisect.metric.strategy import MetricStrategy

EXACT = MetricCase(noise=0, outliers=0, drift=0)
NATIVE = [at % 4 == 0 and 0 < at < COMMITS for at in range(COMMITS + 1)]
PYTHON_STEP, NATIVE_STEP = 23, 36


@dataclass
class Odd(MetricHistory):
    extra: object = lambda point: 0  # Added to the level, or None where it is untestable.
    ours: set = field(default_factory=lambda: set(range(COMMITS + 1)))
    is_one_toolchain: bool = True

    def measure(self, point):
        value = super().measure(point)
        return None if value is None or (extra := self.extra(point)) is None else value + extra

    def built_alike(self, one, other):
        return {one, other} <= self.ours and (one == other or self.is_one_toolchain)


def history(*steps, native=NATIVE, **more):
    return Odd(EXACT, Random(0), native, dict.fromkeys(steps, 0.1), **more)


def has_bad_toolchain(point):
    return point.is_compiled or point.binaries == COMMITS


def test_a_python_step_takes_no_compile_to_suspect_and_one_to_confirm():
    for confirms, verdict, compiles in ((False, "suspect", 0), (True, "culprit", 1)):
        made = history(PYTHON_STEP)
        assert (named(made.search(confirms)), len(made.built)) == ([(verdict, [PYTHON_STEP])], compiles)


def test_stored_images_come_before_compiles():
    made = history(PYTHON_STEP, NATIVE_STEP, images=[10, 21, 33, 38, 50], max_compiles=0)
    assert named(made.search()) == [("culprit", [PYTHON_STEP]), ("culprit", [NATIVE_STEP])]


def test_wheels_give_a_suspect_or_a_range_within_the_night():
    made = history(PYTHON_STEP, NATIVE_STEP, images=[10, 18, 30, 42], max_compiles=0, ours=set())
    assert named(made.search()) == [("suspect", [PYTHON_STEP]), ("range", list(range(32, 41)))]


@pytest.mark.parametrize("compiles", range(4))
def test_the_budget_leaves_a_range_that_holds_the_step(compiles):
    made = history(NATIVE_STEP, max_compiles=compiles)
    ((verdict, commits),) = named(made.search())
    assert (verdict, len(made.built)) == ("range", compiles)
    assert NATIVE_STEP in commits and len(commits) <= COMMITS // 2**compiles


def test_a_toolchain_is_not_taken_for_a_commit():
    made = history(NATIVE_STEP, extra=lambda point: 10 * has_bad_toolchain(point), is_one_toolchain=False)
    assert named(made.search()) == [("environment", []), ("culprit", [NATIVE_STEP])]


@pytest.mark.parametrize("native_at", [(), (1,), (30,), (COMMITS,), (10, 20, 30)])
def test_an_image_that_we_did_not_build_is_not_taken_for_a_commit(native_at):
    native = [at in native_at for at in range(COMMITS + 1)]

    def slow_image(point):
        return 10 * (point.binaries == COMMITS and not point.is_compiled)

    verdicts = [
        [verdict for verdict, _ in named(history(native=native, extra=slow_image, ours=set(), max_compiles=n).search())]
        for n in (9, 0)
    ]
    assert verdicts == [["environment"], ["range" if native_at else "environment"]]


def test_between_such_images_only_our_own_compiles_are_compared():
    made = history(NATIVE_STEP, extra=lambda point: 30 * point.is_compiled, ours=set())
    assert named(made.search()) == [("culprit", [NATIVE_STEP])]


def test_compiles_that_stop_giving_a_number_do_not_clear_the_commits():
    made = history(NATIVE_STEP, ours=set())
    compiled = iter([0, 0])
    made.extra = lambda point: next(compiled, None) if point.is_compiled else 0
    made.case = MetricCase(noise=0.01)
    ((verdict, commits),) = named(made.search())
    assert (verdict, NATIVE_STEP in commits) == ("range", True)


def test_the_native_commit_that_switches_a_python_change_on_is_blamed():
    made = history(extra=lambda point: 10 * (point.python >= PYTHON_STEP and point.binaries >= NATIVE_STEP))
    assert named(made.search()) == [("culprit", [NATIVE_STEP])]


@pytest.mark.parametrize(
    "breaks", [lambda point: point.binaries - point.python > 5, lambda p: abs(p.binaries - p.python) > 5]
)
@pytest.mark.parametrize("step", [PYTHON_STEP, NATIVE_STEP])
def test_mixtures_that_do_not_run_only_cost_compiles(breaks, step):
    assert named(history(step, extra=lambda point: None if breaks(point) else 0).search()) == [("culprit", [step])]


def test_untestable_commits_leave_a_range():
    assert named(history(PYTHON_STEP, untestable=[22, 23]).search()) == [("range", [22, 23, 24])]


def test_a_search_that_is_cut_short_at_any_run_blames_nobody_wrongly():
    whole = history(PYTHON_STEP, NATIVE_STEP)
    whole.search()
    for runs in range(whole.runs):
        made = history(PYTHON_STEP, NATIVE_STEP)
        made.extra = lambda _, made=made, runs=runs: 0 // (made.runs <= runs)
        strategy = MetricStrategy(made, Random(0))
        with pytest.raises(ZeroDivisionError):
            strategy.without_compiling()
            strategy.exactly()
        assert bool(strategy.shifts) == (strategy.comparison == "differ")
        assert all(
            commits in ([PYTHON_STEP], [NATIVE_STEP]) for verdict, commits in named(strategy) if verdict != "range"
        )


@pytest.mark.parametrize("steps", [(), (0.1,), (-0.1,), (0.1, 0.1)])
def test_noisy_histories(steps):
    histories = [MetricCase(steps).history(seed) for seed in range(25)]
    right = [named(made.search()) == [("culprit", [commit]) for commit in sorted(made.steps)] for made in histories]
    assert sum(right) >= 24

"""The search for a number's steps, on made-up axes."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchrepro.search.estimates import Estimate, estimate
from torchrepro.search.evidence import Axis
from torchrepro.search.rounds import Gauge, Rounds
from torchrepro.search.steps import StepSearch, prove

LAST = 40


@dataclass
class Formula(Gauge):
    value: Callable  # Of the point and the number of the run.
    closed: range = range(0)
    runs: int = 0

    def measure(self, point):
        assert point not in self.closed
        self.runs += 1
        return self.value(point, self.runs)

    def cost(self, point):
        return inf if point in self.closed else 0.0


def search(gauge, seed=0):
    """How the ends compare, and each proved shift."""
    rounds = Rounds(gauge, Random(seed))
    if (comparison := rounds.compare(0, LAST)) != "differ":
        return comparison, []
    steps = StepSearch(rounds, Axis(range(LAST + 1)), rounds.change(0, LAST).centre)
    steps.run()
    assert all(shift.is_proved for shift in steps.shifts)
    return comparison, [(shift.before, shift.after, *["gradual"] * shift.is_gradual) for shift in steps.shifts]


positions = st.integers(1, LAST)


@given(positions, st.sampled_from([(0, 1), (1, 0), (-5, -7), (-1, 1), (1e-9, 2e-9), (10**9, 10**9 + 1), (0.1, 0.3)]))
def test_an_exact_step_takes_few_runs(step, levels):
    gauge = Formula(lambda at, _: levels[at >= step])
    assert search(gauge) == ("differ", [(step - 1, step)])
    assert gauge.runs <= 28


@given(st.sets(positions, min_size=2, max_size=3), st.permutations([10, 10, -7]))
def test_several_exact_steps_are_all_found(steps, sizes):
    gauge = Formula(lambda at, _: sum(size for step, size in zip(sorted(steps), sizes, strict=False) if at >= step))
    assert search(gauge)[1] == [(step - 1, step) for step in sorted(steps)]


@given(positions, st.sets(st.integers(1, LAST - 1), max_size=12))
def test_untestable_points_are_stepped_round(step, untestable):
    testable = set(range(LAST + 1)) - untestable
    around = max(at for at in testable if at < step), min(at for at in testable if at >= step)
    assert search(Formula(lambda at, _: None if at in untestable else at >= step))[1] == [around]


def test_a_point_that_cannot_be_set_up_is_never_run():
    assert search(Formula(lambda at, _: at >= 15, closed=range(10, 20)))[1] == [(9, 20)]


def test_a_drift_is_a_range_without_its_flat_start():
    assert search(Formula(lambda at, _: max(at, 20)))[1] == [(20, LAST, "gradual")]


def test_a_step_is_told_from_the_drift_around_it():
    assert search(Formula(lambda at, _: at + 50 * (at >= 20)))[1] == [
        (0, 19, "gradual"),
        (19, 20),
        (20, LAST, "gradual"),
    ]


NOISES = {
    "around zero": lambda random, is_after, run: random.gauss(-3 * is_after, 1),
    "two values": lambda random, is_after, run: random.random() < (0.9 if is_after else 0.1),
    "a host that slows down": lambda random, is_after, run: (100 + 10 * is_after) * (1 + run / 100),
    "wild outliers": lambda random, is_after, run: random.gauss(10 + is_after, 0.3) + 1000 * (random.random() < 0.05),
    "runs that fail": lambda random, is_after, run: None if run % 17 == 0 else random.gauss(10 + is_after, 0.3),
}


@pytest.mark.parametrize("noise", NOISES)
def test_a_noisy_step_is_found_and_nothing_else(noise):
    def found(seed):
        random = Random(seed)
        step = random.randint(1, LAST)
        _, shifts = search(Formula(lambda at, run: NOISES[noise](random, at >= step, run)), seed)
        assert all(shift[1] == step for shift in shifts if shift[1] - shift[0] == 1)
        return shifts == [(step - 1, step)]

    assert sum(map(found, range(30))) >= 28


HOSTS = {
    "slows down": lambda run: run,
    "is slow every other run": lambda run: run % 2,
    "is slow in spells of two runs": lambda run: run // 2 % 2,
    "changes once": lambda run: run > 12,
}


@pytest.mark.parametrize("host", HOSTS)
def test_nothing_that_the_host_does_proves_a_difference(host):
    for seed in range(50):
        rounds = Rounds(Formula(lambda _, run: 100 + HOSTS[host](run)), Random(seed))
        assert not prove(rounds, (0, 1), guess=1)


def test_each_further_attempt_takes_more_proof():
    random = Random(0)
    rounds = Rounds(Formula(lambda at, _: random.gauss(100 * at, 1)), random)
    assert all(prove(rounds, (at, at + 1), guess=100) for at in range(8))
    assert [len(rounds.proofs[at, at + 1]) for at in (0, 7)] == [10, 16]  # 2 ** 10 > 1,000, and 2 ** 16 > 36,000.


def test_only_quiet_ends_are_alike():
    random = Random(0)
    assert search(Formula(lambda *_: 0))[0] == "alike"
    assert search(Formula(lambda *_: random.gauss(100, 2)))[0] == "alike"
    assert search(Formula(lambda *_: random.gauss(100, 30)))[0] == "too-noisy"
    assert search(Formula(lambda at, _: 1 if at else None))[0] == "untestable"


def test_a_negligible_change_is_none():
    rounds = Rounds(Formula(lambda at, _: 1000 + at), Random(0))
    assert [rounds.compare(0, 1, negligible=0.01), rounds.compare(0, 20, negligible=0.01)] == ["alike", "differ"]


@pytest.mark.parametrize(("freedom", "quantile"), [(3, 5.841), (5, 4.032), (10, 3.169), (60, 2.660)])
def test_the_margin_is_students(freedom, quantile):
    assert Estimate(0, 1, freedom).margin() == pytest.approx(quantile, rel=0.03)


def test_an_interval_holds_the_truth_despite_outliers():
    random = Random(0)
    draws = ([random.gauss(5, 1 if random.random() < 0.9 else 50) for _ in range(15)] for _ in range(1000))
    intervals = [estimate(values).interval for values in draws]
    assert sum(low <= 5 <= high for low, high in intervals) >= 980
    assert sorted(high - low for low, high in intervals)[500] < 3

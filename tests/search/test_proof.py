"""The proof by paired runs, against checks that try to fool it."""

import random
from itertools import count

import pytest

from torchrepro.search.posterior import Tally
from torchrepro.search.proof import ODDS, Proof


class Check:
    """Asks `fails(point, number of the run)`, to which None means another error."""

    def __init__(self, fails):
        self.fails, self.numbers, self.order = fails, count(), []

    def run_anew(self, points):
        self.order += points
        results = [self.fails(point, next(self.numbers)) for point in points]
        return [Tally(bad=result is True, good=result is False, untestable=result is None) for result in results]


def is_proved(fails):
    return Proof(Check(fails)).shows("parent", "commit")


def test_a_steady_failure_takes_four_pairs_in_changing_order():
    check = Check(lambda point, _: point == "commit")
    proof = Proof(check)
    assert proof.shows("parent", "commit")
    assert "".join(point[0] for point in check.order) == "pccpcppc"
    assert proof.confidence("parent", "commit") >= 1 - 1 / ODDS


def test_no_outage_is_enough():
    outages = (range(start, start + length) for start in range(12) for length in range(1, 31))
    assert not any(is_proved(lambda _, run, outage=outage: run in outage) for outage in outages)


@pytest.mark.parametrize("period", range(2, 7))
def test_no_rhythm_is_enough(period):
    assert not any(is_proved(lambda _, run, beat=beat: run % period == beat) for beat in range(period))


def test_a_level_rate_passes_at_most_once_in_the_odds():
    rng = random.Random(0)
    proved = sum(is_proved(lambda *_: rng.random() < 0.5) for _ in range(1000))
    assert proved <= 2 * 1000 / ODDS  # Twice, for the luck of the draw.


@pytest.mark.parametrize("rates", [(0.0, 0.5), (0.0, 0.2), (0.05, 0.5), (0.3, 1.0)])
def test_a_flaky_break_is_proved(rates):
    rng = random.Random(0)
    assert all(is_proved(lambda point, _: rng.random() < rates[point == "commit"]) for _ in range(20))


@pytest.mark.parametrize(("parent", "commit"), [(None, True), (False, None), (True, False)])
def test_the_commit_must_have_the_error_and_the_parent_must_pass(parent, commit):
    assert not is_proved(lambda point, _: commit if point == "commit" else parent)


def test_asking_again_does_not_forget_the_runs_that_went_badly():
    check = Check(lambda point, run: point == "commit" or run < 2)
    proof = Proof(check)
    assert not proof.shows("parent", "commit", is_doubted=lambda: True)
    assert (len(check.order), proof.has_refuted("parent", "commit")) == (2, False)
    assert proof.shows("parent", "commit")
    assert len(check.order) > 10

"""Crossing the ends."""

from collections import defaultdict
from random import Random

import pytest

from torchrepro.bisect.repositories.sides import BAD, GOOD, IN_STEP, OLD_PROJECT, OLD_TORCH, cross
from torchrepro.search.evidence import Oracle
from torchrepro.search.posterior import Tally

RUNS = {"p": Tally(good=1), "f": Tally(bad=1), "?": Tally(untestable=1)}


class Corners(Oracle):
    def __init__(self, results, seed=0):
        self.results = dict(zip((GOOD, OLD_TORCH, OLD_PROJECT, BAD), results, strict=True))
        self.tallies, self.coin = defaultdict(Tally), Random(seed)

    def seen(self, point):
        return self.tallies[point]

    def run(self, point):
        result = self.results[point]
        self.tallies[point] += RUNS[self.coin.choice("pf") if result == "~" else result]


@pytest.mark.parametrize(
    ("results", "said", "project_at", "torch_at"),
    [
        ("pfpf", "It is yours", BAD, None),
        ("pf?f", "It is yours", OLD_TORCH, None),
        ("pfff", "It is yours", OLD_TORCH, None),
        ("p?pf", "It is yours", BAD, None),
        ("ppff", "It is PyTorch's", None, BAD),
        ("?p?f", "It is PyTorch's", None, BAD),  # A new test, which passes on the old torch.
        ("p?ff", "It is PyTorch's", None, OLD_PROJECT),
        ("pppf", "It fails only together", BAD, BAD),
        ("p??f", IN_STEP.said, None, None),
    ],
)
def test_each_side_is_searched_up_to_a_corner_that_fails(results, said, project_at, torch_at):
    sides = cross(Corners(results), has_old_torch=True)
    assert sides.said.startswith(said) and (sides.project_at, sides.torch_at) == (project_at, torch_at)


@pytest.mark.parametrize("results", ["pppp", "ffff", "???f"])
def test_nothing_is_said_where_the_ends_are_not_seen_to_differ(results):
    assert cross(Corners(results), has_old_torch=True).said == ""


def test_a_test_that_is_flaky_everywhere_is_seldom_given_a_side():
    assert sum(bool(cross(Corners("~~~~", seed), has_old_torch=True).said) for seed in range(40)) <= 3


@pytest.mark.parametrize(("results", "is_yours"), [("??pf", True), ("??ff", False)])
def test_with_no_old_torch_only_the_new_one_is_run(results, is_yours):
    corners = Corners(results)
    assert bool(cross(corners, has_old_torch=False).project_at) == is_yours
    assert not corners.seen(GOOD).runs and not corners.seen(OLD_TORCH).runs

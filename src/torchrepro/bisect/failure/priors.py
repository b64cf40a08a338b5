"""Turn a line of points into an axis, on which each step is as likely as the commits in it."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise

from torchrepro.bisect.commits.points import Point, commits_between
from torchrepro.search.evidence import Axis

ENDS_ALIKE = 0.43  # The odds that the test fails equally often on both ends, before any run.
TOOLCHAIN = -1  # Among commits, it stands for a step that changes the toolchain alone.
_TOOLCHAIN_WEIGHT = 1.0  # Against 1 for all the commits together.
_STANDS_OUT = 0.35
_TIMES_THE_MEAN = 4


def axis_along(prior: Sequence[float], line: Sequence[Point], may_compile: bool = True) -> Axis[Point]:
    """Weigh each step of a line by the `prior` of its commits."""
    steps = [commits_between(before, after) for before, after in pairwise(line)]
    total = sum(prior[commit] for step in steps for commit in step)
    weights = [sum(prior[commit] for commit in step) / total if step else _TOOLCHAIN_WEIGHT for step in steps]
    return Axis(line, weights, ENDS_ALIKE, closed=() if may_compile else {point for point in line if point.is_compiled})


def standing_out(prior: Sequence[float], commits: Collection[int]) -> int | None:
    """Find the commit among these that is far likelier than the rest, if there is one."""
    best = max(commits, key=prior.__getitem__, default=0)
    least_share = max(_STANDS_OUT, _TIMES_THE_MEAN / max(len(commits), 1))
    return best if commits and prior[best] >= least_share * sum(prior[commit] for commit in commits) else None


def guided(axis: Axis[Point], favoured: Collection[int], misled: float) -> Axis[Point]:
    """Give the favoured commits all the weight but `misled`, which is the chance that they are the wrong ones."""
    steps = (commits_between(before, after) for before, after in pairwise(axis.points))
    theirs = [
        weight if (step[-1] if step else TOOLCHAIN) in favoured else 0.0
        for step, weight in zip(steps, axis.weights, strict=True)
    ]
    total = sum(theirs)
    if not total:
        return axis
    mixed = [(1 - misled) * own / total + misled * plain for own, plain in zip(theirs, axis.weights, strict=True)]
    return replace(axis, weights=mixed)

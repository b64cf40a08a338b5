"""Find the commit at which a test that does not run on the good end began to run, and whether it passed there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf

from torchrepro.bisect.commits.points import Point, ever_passes, image
from torchrepro.bisect.failure.lasting import NeedsCompile
from torchrepro.bisect.failure.strategy import Answer, Investigation
from torchrepro.bisect.prober import ImageProber
from torchrepro.search.posterior import Tally
from torchrepro.search.proof import Proof

_TRIES = 8  # A test that fails half the time is taken for a steady failure once in 256.


def images_around_arrival(prober: ImageProber) -> tuple[int, int]:
    """Find the last commit whose image lacks the test, and the first whose image has it."""
    commits = _boundary(prober, image, [0, *prober.stored(), prober.commit_range.last])
    return commits[0] - 1, commits[-1]


def passes_on_its_image(prober: ImageProber, commit: int) -> bool:
    return ever_passes(prober, image(commit), _TRIES)


def find_new_test(prober: ImageProber, investigation: Investigation) -> int | Answer:
    """Find where the test arrived. Returns a commit from there on where it passes, or else the final answer."""
    high, exact = investigation.high, investigation.exact
    # The bad binaries only guide: they may be what makes the test run, or what makes it fail.
    guess = _boundary(prober, lambda commit: Point(commit, high), range(high + 1))[-1]
    commits = _boundary(prober, exact, range(high + 1), first=(guess, guess - 1))
    before, arrival = exact(commits[0] - 1), exact(commits[-1])
    if ever_passes(prober, arrival, _TRIES):
        return commits[-1]
    if fixed := investigation.break_of(commits[-1], may_compile=False).fixed_at_hand():
        return fixed.python
    if not prober.seen(arrival).bad:  # It failed in another way there, so ours may have come with any later commit.
        commits, arrival = range(commits[0], prober.commit_range.last + 1), image(prober.commit_range.last)
    proof = Proof(_Arrival(prober))
    if not proof.shows(before, arrival, lambda: bool(prober.seen(arrival).good)):
        return arrival.python if prober.seen(arrival).good else refuted((before, arrival))
    if len(commits) > 1:
        return Answer("range", commits, (before, arrival))
    try:
        later = investigation.break_of(commits[0], may_compile=True).follow(adds_test=True)
    except NeedsCompile:
        return Answer("range", range(commits[0], prober.commit_range.last + 1), (before, arrival))
    if isinstance(later, range):
        return Answer("range", later, (before, arrival), first_break=commits[0])
    return later.python if later else Answer("new-test", commits, (before, arrival), proof.confidence(before, arrival))


def refuted(pair: tuple[Point, Point]) -> Answer:
    return Answer("inconclusive", (), pair, is_unproved=True)


@dataclass(frozen=True)
class _Arrival:
    """The witness for a new test, to whom a commit where it does not run is good."""

    prober: ImageProber

    def run_anew(self, points: Sequence[Point]) -> Sequence[Tally]:
        return [
            Tally(good=1) if trial and trial.result == "absent" else self.prober.judge.tally_of(trial)
            for trial in self.prober.trials_anew(points)
        ]


def _boundary(
    prober: ImageProber, point_of: Callable[[int], Point], among: Sequence[int], first: Sequence[int] = ()
) -> range:
    """Bisect for the commits after the last one without the test, up to the first with it. It starts at `first`."""
    absent, present, unknown = among[0], among[-1], set()
    while left := [at for at in among if absent < at < present and at not in unknown]:
        at = next((at for at in first if at in left), left[len(left) // 2])
        runs = _runs_at(prober, point_of(at))
        if runs is None:
            unknown.add(at)
        elif runs:
            present = at
        else:
            absent = at
    return range(absent + 1, present + 1)


def _runs_at(prober: ImageProber, point: Point) -> bool | None:
    """Whether the test runs at a point. None if there is no telling, as when its file is broken there."""
    while not (prober.seen(point).runs or prober.cost(point) == inf):
        prober.run(point)
    trials = prober.trials(point)
    if not trials or (trials[0].whole_file and trials[0].signature != prober.judge.expected):
        return None
    return trials[0].result != "absent"

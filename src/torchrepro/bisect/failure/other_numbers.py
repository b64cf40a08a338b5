"""Check that an answer rests on the bad end's own error, down to its steady numbers.

A search goes by an error's words, so random numbers cost it nothing. Only where the runs behind its answer all have
numbers that the bad end's do not, are more runs made to see whether both are steady.
"""

from dataclasses import dataclass

from torchrepro.answers.verdicts import VERDICTS
from torchrepro.bisect.commits.points import Point, image
from torchrepro.bisect.failure.strategy import Answer
from torchrepro.bisect.judge import SteadyNumbers
from torchrepro.bisect.prober import ImageProber
from torchrepro.probe.trials import Trial
from torchrepro.results.signature import Numbers, numbers_differ, varying_among
from torchrepro.util.text import shorten

_STEADY_AFTER = 4  # Failures on each side. A number with two values then passes for steady once in 128.
_MAX_ROUNDS = 16


@dataclass(frozen=True)
class OtherNumbers:
    """An answer that went by the error's words, and the point behind it that has other numbers than the bad end."""

    answer: Answer
    point: Point
    of_bad_end: SteadyNumbers

    def note(self, prober: ImageProber) -> str:
        error = shorten(" ".join(prober.judge.error_of(self._failure(prober)).split()), 200)
        if self.answer.verdict != "culprit" or prober.commit_range.is_taken_away(self.point.python):
            return f"It fails at {prober.commit_range.sha(self.point.python)[:12]} too, with other numbers: {error}"
        commit = prober.commit_range.change(self.point.python)
        return f"It broke before that, in {commit.sha[:12]} ({commit.subject}), with other numbers: {error}"

    def _failure(self, prober: ImageProber) -> Trial:
        return next(trial for trial in prober.trials(self.point) if trial.signature == prober.judge.expected)


def other_numbers_in(prober: ImageProber, answer: Answer) -> OtherNumbers | None:
    """Look at the failing side of an answer. Returns None if its error is the bad end's, for all that runs can tell."""
    judge, bad = prober.judge, image(prober.commit_range.last)
    if judge.sought or judge.numbers or answer.is_unproved or VERDICTS[answer.verdict].is_chance or not answer.evidence:
        return None
    point = answer.evidence[0 if answer.verdict in ("suspect", "already-failing") else -1]
    steady = _steady_if_other(prober, point, bad) if point != bad else None
    return OtherNumbers(answer, point, steady) if steady else None


def _numbers_at(prober: ImageProber, *points: Point) -> list[Numbers]:
    judge = prober.judge
    trials = (trial for point in points for trial in prober.trials(point))
    return [judge.numbers_of(trial) for trial in trials if judge.tally_of(trial).bad]


def _steady_if_other(prober: ImageProber, point: Point, bad: Point) -> SteadyNumbers | None:
    # Where a commit has been built again here, what differs from its own image comes from the build.
    model = point.built_like
    builds = [] if model is None else [image(model), Point(model, model, built_like=model)]
    steady = None
    for _ in range(_MAX_ROUNDS):
        here, there = _numbers_at(prober, point), _numbers_at(prober, bad)
        varying = varying_among(here) | varying_among(there) | varying_among(_numbers_at(prober, *builds))
        if not (here and there and numbers_differ(here[0], there[0], varying)):
            return None
        steady = SteadyNumbers(there[0], varying)
        too_few = [one for one, runs in ((point, here), (bad, there)) if len(runs) < _STEADY_AFTER]
        if not too_few:
            break
        prober.run_anew(too_few)
    return steady

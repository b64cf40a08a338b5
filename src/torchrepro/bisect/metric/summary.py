"""Turn what a metric's search has measured into the figures of its finding."""

from dataclasses import dataclass

from torchrepro.answers.metric import Metric, MetricChange, MetricStep, Samples
from torchrepro.bisect.commits.commit_range import CommitRange
from torchrepro.bisect.commits.points import Point
from torchrepro.bisect.metric.strategy import MetricStrategy
from torchrepro.bisect.view import describe
from torchrepro.probe.metric import UNITS
from torchrepro.search.evidence import P
from torchrepro.search.rounds import Rounds
from torchrepro.search.steps import Shift


def change_between(rounds: Rounds[P], before: P, after: P) -> MetricChange | None:
    change = rounds.change(before, after)
    if change is None:
        return None
    return MetricChange(size=change.centre, interval=change.interval, pairs=len(rounds.evidence(before, after)))


@dataclass(frozen=True)
class MetricSummary:
    """Reads the figures of a finding out of a strategy, running nothing."""

    strategy: MetricStrategy
    commit_range: CommitRange

    def metric(self, name: str) -> Metric | None:
        """Sum up the measurements. Returns None unless both ends gave a number."""
        rounds, (good, bad) = self.strategy.rounds, self.strategy.ends
        if good not in rounds.values or bad not in rounds.values:
            return None
        whole = self._change(good, bad)
        points = sorted({*rounds.values, *rounds.failures}, key=lambda at: (at.python, at.binaries, at.is_compiled))
        return Metric(
            before=rounds.level(good),
            after=rounds.level(bad),
            name=name,
            unit=UNITS.get(name, ""),
            change=whole,
            steps=[self._step(shift, whole) for shift in self.strategy.shifts],
            measurements=[self._samples(point) for point in points],
        )

    def _level(self, point: Point) -> float | None:
        rounds = self.strategy.rounds
        return rounds.level(point) if point in rounds.values else None

    def _change(self, before: Point, after: Point) -> MetricChange | None:
        return change_between(self.strategy.rounds, before, after)

    def _step(self, shift: Shift[Point], whole: MetricChange | None) -> MetricStep:
        strategy, change = self.strategy, self._change(shift.before, shift.after)
        verdict = strategy.verdict(shift)
        commits = strategy.commits(shift) if verdict != "environment" else range(0)
        return MetricStep(
            verdict=verdict,
            commits=[self.commit_range.change(position) for position in commits],
            sides=(describe(self.commit_range, shift.before), describe(self.commit_range, shift.after)),
            before=self._level(shift.before),
            after=self._level(shift.after),
            change=change,
            share=change.size / whole.size if change and whole and whole.size else None,
            is_gradual=shift.is_gradual,
            is_taken_away=bool(commits) and all(map(self.commit_range.is_taken_away, commits)),
        )

    def _samples(self, point: Point) -> Samples:
        rounds = self.strategy.rounds
        return Samples(
            commit=self.commit_range.sha(point.python),
            position=point.python,
            where=describe(self.commit_range, point),
            exact=self.strategy.is_exact(point),
            typical=self._level(point),
            values=rounds.values.get(point, []),
            untestable=rounds.failures[point],
        )

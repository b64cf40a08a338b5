"""Lead one metric's search, from its two ends to its finding.

A test is not followed through a rename, and an `environment` verdict does not go on to the package.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import get_args

from torchrepro.answers.findings import Finding
from torchrepro.answers.metric import Metric, MetricVerdict
from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.commits.places import End
from torchrepro.bisect.metric.gauge import ImageGauge
from torchrepro.bisect.metric.strategy import MetricStrategy
from torchrepro.bisect.metric.summary import MetricSummary
from torchrepro.bisect.questions import Question
from torchrepro.options.runs import BisectOptions
from torchrepro.probe.metric import UNITS
from torchrepro.probe.probe import Check
from torchrepro.search.rounds import ALIKE

_NEGLIGIBLE = 0.01  # A smaller change in time or memory counts as none: both shift a little with any edit.
_SHORTEST_TEST = 0.05  # In seconds. pytest reports whole milliseconds.


def negligible_for(metric: str) -> float:
    return _NEGLIGIBLE if metric in UNITS else 0.0


@dataclass
class MetricSearch:
    """One check's search. `start` does all that needs no compile, `finish` the rest, and `finding` reports."""

    bisection: Bisection
    question: Question
    options: BisectOptions
    gauge: ImageGauge | None = None
    strategy: MetricStrategy | None = None
    is_finished: bool = False

    @property
    def _metric(self) -> str:
        return self.options.metric or "time"

    def _ranges(self) -> Iterator[tuple[End, End]]:
        """Yield the ends to compare, older first. With no good end: the night before, then earlier ones with images."""
        good, bad = self.question.good, self.question.bad
        if good:
            yield (bad, good) if self.options.find_fix else (good, bad)
        else:
            earlier = list(self.bisection.stored_images.earlier_commits(bad.sha))
            stored = self.bisection.stored_images.stored_among(earlier)
            to_build = earlier[:1] if self.bisection.budget.allows_compile() else []
            yield from ((End(sha), bad) for sha in earlier if sha in to_build or sha in stored)

    def start(self) -> None:
        target = self.question.target
        check = Check(target, target.narrowest_scope, self._metric)
        for ends in self._ranges():
            self.gauge = ImageGauge(self.bisection, ends, check)
            self.strategy = MetricStrategy(self.gauge, Random(), negligible_for(self._metric))
            self.strategy.without_compiling()
            self._announce_suspects(self.gauge, self.strategy)
            if self.strategy.comparison != "alike":
                return

    def _announce_suspects(self, gauge: ImageGauge, strategy: MetricStrategy) -> None:
        for shift in strategy.shifts:
            if strategy.verdict(shift) == "suspect":
                commit = gauge.commit_range.change(shift.after.python)
                self.bisection.context.progress.announce(f"Suspect for a step: {commit.sha[:12]} {commit.subject}")

    def finish(self) -> None:
        if self.strategy:
            self.strategy.exactly(confirms=not self.options.no_confirm)
        self.is_finished = True

    def finding(self) -> Finding:
        question, gauge, strategy = self.question, self.gauge, self.strategy
        finding = Finding(
            test=question.target.id, variant=question.target.variant, verdict="inconclusive", bad=question.bad.sha
        )
        finding.scope, finding.unfinished = question.target.narrowest_scope, not self.is_finished
        if gauge is None or strategy is None:
            advice = " It takes two ends: name the other with --good." if self.is_finished else ""
            finding.notes.append(f"Nothing was measured.{advice}")
            return finding
        finding.good = gauge.images.ends[self.options.find_fix].sha
        finding.metric = metric = MetricSummary(strategy, gauge.commit_range).metric(self._metric)
        if strategy.comparison == "untestable":
            self._explain_trouble(finding, gauge, strategy)
        elif metric and not all(step.is_contrary for step in metric.steps):
            self._name_commits(finding, gauge, strategy, metric)
        elif strategy.comparison == "alike":
            finding.verdict = "no-change"
        finding.notes.extend(self._notes(gauge, strategy, metric))
        return finding

    def _name_commits(self, finding: Finding, gauge: ImageGauge, strategy: MetricStrategy, metric: Metric) -> None:
        """Take the verdict and the commits from the best-proved steps that go the same way as the whole change."""
        find_fix = self.options.find_fix
        causes = {at: step for at, step in zip(strategy.shifts, metric.steps, strict=True) if not step.is_contrary}
        blame = min((step.verdict for step in causes.values()), key=get_args(MetricVerdict).index)
        steps = [step for step in causes.values() if step.verdict == blame]
        finding.verdict = "fix" if blame == "culprit" and find_fix else blame
        finding.details = list(dict.fromkeys(commit for step in steps for commit in step.commits))
        finding.commits = [commit.sha for commit in finding.details]
        finding.backwards = bool(finding.commits) and all(step.is_taken_away != find_fix for step in steps)
        if any(strategy.verdict(shift) == "environment" for shift in strategy.shifts):
            finding.packages = gauge.images.package_changes(0, gauge.commit_range.last)
        around = [strategy.images_around(shift) for shift, step in causes.items() if step.verdict == blame]
        nights = [gauge.images.night(at) for at in (around[0][0], around[-1][1])]
        finding.notes.extend(
            note for low, high in dict.fromkeys(around) for note in gauge.images.nights_passed_over(low, high)
        )
        finding.good_night, finding.bad_night = reversed(nights) if find_fix else nights
        has_suspect = any(step.verdict == "suspect" for step in metric.steps)
        lacks_compiles = not self.bisection.budget.allows_compile() and any(map(strategy.hides_native, strategy.shifts))
        finding.unfinished |= has_suspect or lacks_compiles

    def _explain_trouble(self, finding: Finding, gauge: ImageGauge, strategy: MetricStrategy) -> None:
        for end in filter(strategy.rounds.is_untestable, strategy.ends):
            trouble, sha = gauge.troubles[end], gauge.commit_range.sha(end.python)
            finding.notes.append(f"On the end {sha[:12]}, the check {trouble.cause}. {trouble.fix}")
            finding.message = trouble.output

    def _notes(self, gauge: ImageGauge, strategy: MetricStrategy, metric: Metric | None) -> Iterator[str]:
        if strategy.comparison == "too-noisy":
            yield (
                f"The ends are too noisy to show a change, or to rule out one of {ALIKE:.0%}."
                " Let the check work for longer, or measure on a quieter host."
            )
        if not self.is_finished:
            yield "A resume keeps the images and measures afresh, so it may need a longer --max-time."
        if metric and any(step.is_contrary for step in metric.steps):
            yield "A step that goes the other way is not blamed. It may be a revert or a partial fix."
        if strategy.not_in_sources:
            yield (
                "The two images differ, but not when both commits are compiled here with the same flags."
                " A C++ change may still be involved, if it matters only with those images' build settings."
            )
        ranges = [shift for shift in strategy.shifts if strategy.verdict(shift) == "range"]
        if not all(map(strategy.is_one_toolchain, ranges)):
            yield "The images on the two sides of the range may have been built differently, which could be the cause."
        inside = {commit for shift in ranges for commit in strategy.commits(shift)}
        hidden = [point for point in gauge.troubles if strategy.rounds.is_untestable(point) and point.python in inside]
        for cause in dict.fromkeys(gauge.troubles[point].cause for point in hidden):
            yield f"Inside the range, there are commits on which the check {cause}."
        is_timed_by_pytest = self._metric == "time" and self.question.target.step.kind == "tests"
        if metric and is_timed_by_pytest and max(metric.before, metric.after) < _SHORTEST_TEST:
            yield "A test is timed in whole milliseconds, which is coarse for this one. Loop over its work in a script."
        yield from gauge.images.notes_on_ends()

"""Search a line of versions for where a number changes."""

from collections.abc import Sequence
from random import Random

from torchrepro.answers.findings import Finding
from torchrepro.answers.metric import Metric, MetricChange, MetricStep, Samples
from torchrepro.answers.verdicts import Verdict
from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.metric.search import negligible_for
from torchrepro.bisect.metric.summary import change_between
from torchrepro.bisect.versions.failure import Pair
from torchrepro.bisect.versions.shelf import Shelf, Stop
from torchrepro.probe.metric import UNITS, NoNumber
from torchrepro.probe.probe import Check, LayeredImage, Probe
from torchrepro.probe.trials import Target
from torchrepro.search.evidence import Axis
from torchrepro.search.rounds import Comparison, Gauge, Rounds
from torchrepro.search.steps import Shift, StepSearch, prove


class VersionGauge(Gauge[Stop]):
    """Measures the check on any version, and installs that if need be."""

    def __init__(self, bisection: Bisection, shelf: Shelf, check: Check) -> None:
        self.bisection, self.shelf, self.check = bisection, shelf, check
        self.troubles: dict[Stop, NoNumber] = {}
        self._compared: Sequence[Stop] = ()

    def cost(self, point: Stop) -> float:
        return self.shelf.cost(point)

    def comparing(self, points: Sequence[Stop]) -> None:
        if points != self._compared:
            self._compared = points
            self.bisection.context.progress.say(f"Measuring in turn: {'; '.join(stop.label for stop in points)}")

    def measure(self, point: Stop) -> float | None:
        self.bisection.budget.check_time()
        if self.shelf.is_skipped(point) or (image := self.shelf.image(point)) is None:
            return None
        number = self.bisection.runner.run(Probe(self.check, LayeredImage(image))).number
        self.bisection.budget.probes += 1
        if isinstance(number, NoNumber):
            self.troubles[point] = number
            return None
        return number


class MetricStages:
    """The measurements of one check, which all its stages share. Its methods are those of `FailureStages`."""

    is_reversed = False

    def __init__(self, bisection: Bisection, shelf: Shelf, target: Target, metric: str) -> None:
        self.verdict: Verdict = "inconclusive"
        self.notes: list[str] = []
        self._metric, self._gauge = metric, VersionGauge(bisection, shelf, Check(target, "command", metric))
        self._rounds = Rounds(self._gauge, Random())
        self._ends: Pair | None = None
        self._bad: Stop | None = None
        self._shifts: list[Shift[Stop]] = []

    def is_worth_a_search(self, good: Stop | None, bad: Stop) -> bool:
        self._bad = bad
        return self._can_measure(bad)

    def _can_measure(self, stop: Stop) -> bool:
        if not (can := self._rounds.prepare(stop)) and (trouble := self._gauge.troubles.get(stop)):
            self.notes.append(f"On {stop.label}, the check {trouble.cause}. {trouble.fix}")
        return can

    def _compare(self, good: Stop) -> Comparison:
        assert self._bad
        if not self._can_measure(good):
            return "untestable"
        self._ends = good, self._bad
        return self._rounds.compare(good, self._bad, negligible_for(self._metric))

    def is_good(self, stop: Stop) -> bool:
        return self._compare(stop) == "differ"

    def is_bad(self, stop: Stop) -> bool:
        """One that measures like the bad end may still differ a little, so it does not take that end's place."""
        return False

    def has_passed(self, stop: Stop) -> bool:
        return True

    def is_cured(self, other: Stop, pair: Pair) -> bool:
        """Tell whether the bad version, installed in some other way, is proved to lose most of the step."""
        step = self._size(*pair)
        is_proved = self._rounds.prepare(other) and prove(self._rounds, (other, pair[1]), step)
        return is_proved and self._size(other, pair[1]) / step > 1 / 2

    def is_still_bad(self, other: Stop, pair: Pair) -> bool:
        return self._size(pair[0], other) / self._size(*pair) > 1 / 2

    def ends_differ(self, good: Stop, bad: Stop) -> bool:
        comparison = self._compare(good)
        if comparison == "alike":
            self.verdict = "no-change"
        elif comparison == "too-noisy":
            self.notes.append("The ends are too noisy to tell apart. Let the check work for longer.")
        return comparison == "differ"

    def _size(self, before: Stop, after: Stop) -> float:
        change = self._rounds.change(before, after)
        return change.centre if change else 0.0

    def narrow(self, line: Sequence[Stop]) -> Pair | None:
        """Find the steps along a line, and return the largest proved one that goes the way of the whole change."""
        assert self._ends
        whole = self._size(*self._ends)
        search = StepSearch(self._rounds, Axis(line), whole)
        search.run()
        proved = [shift for shift in search.shifts if shift.is_proved]
        sizes = {shift: self._size(shift.before, shift.after) * whole for shift in proved}
        largest = max(proved, key=sizes.__getitem__, default=None)
        if largest is None or sizes[largest] <= 0:
            self.notes.append("New runs did not bear out a step between any two of those versions.")
            return None
        self._shifts = [one for one in self._shifts if (one.before, one.after) != (line[0], line[-1])] + proved
        return largest.before, largest.after

    def why_untested(self, stop: Stop) -> str:
        trouble = self._gauge.troubles.get(stop)
        return f"The check {trouble.cause}." if trouble else "No single step stands out around it."

    def _step(self, shift: Shift[Stop], whole: MetricChange | None) -> MetricStep:
        rounds, change = self._rounds, change_between(self._rounds, shift.before, shift.after)
        return MetricStep(
            verdict="range",
            commits=[],
            sides=(shift.before.label, shift.after.label),
            before=rounds.level(shift.before),
            after=rounds.level(shift.after),
            change=change,
            share=change.size / whole.size if change and whole and whole.size else None,
            is_gradual=shift.is_gradual,
        )

    def fill_in(self, finding: Finding, bad: Stop, pair: Pair | None) -> None:
        """Add the measurements to a finding."""
        rounds = self._rounds
        if self._ends is None:
            finding.message = next((trouble.output for trouble in self._gauge.troubles.values()), "")
            return
        good, bad = self._ends
        whole = change_between(rounds, good, bad)
        stops = sorted(rounds.values, key=lambda stop: stop.version, reverse=good.version > bad.version)
        finding.metric = Metric(
            before=rounds.level(good),
            after=rounds.level(bad),
            name=self._metric,
            unit=UNITS.get(self._metric, ""),
            change=whole,
            steps=[self._step(one, whole) for one in sorted(self._shifts, key=lambda one: stops.index(one.before))],
            measurements=[
                Samples(
                    commit=stop.night.date[5:] if stop.night else str(stop.version),  # It labels a column of the chart.
                    position=position,
                    where=stop.label,
                    exact=True,
                    typical=rounds.level(stop),
                    values=rounds.values[stop],
                    untestable=rounds.failures[stop],
                )
                for position, stop in enumerate(stops)
            ],
        )

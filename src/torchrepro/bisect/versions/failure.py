"""Search a line of versions for where a check starts to fail as it does on the bad end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torchrepro.answers.findings import Finding, Observation
from torchrepro.answers.verdicts import Verdict
from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.commits.points import PATIENCE
from torchrepro.bisect.failure.finding import observation
from torchrepro.bisect.failure.outputs import how_outputs_differ
from torchrepro.bisect.failure.priors import ENDS_ALIKE
from torchrepro.bisect.failure.unusual_ends import FEW_TRIES
from torchrepro.bisect.judge import Judge
from torchrepro.bisect.rounds import Rounds, Site
from torchrepro.bisect.runs import Runs
from torchrepro.bisect.versions.shelf import Shelf, Stop
from torchrepro.probe.probe import LayeredImage
from torchrepro.probe.trials import Target, Trial
from torchrepro.results.check_output import advice_for
from torchrepro.search.evidence import Axis, Evidence, Oracle
from torchrepro.search.posterior import Tally
from torchrepro.search.proof import Proof
from torchrepro.util.text import first_line

Pair = tuple[Stop, Stop]  # The good one, and the bad one.

_SURE_OF_THE_ENDS = 0.8  # These only guide. The proof comes after.
_SURE_OF_A_GUESS = 0.8
_FAILURES_IN_A_ROW = 12  # On the good end, before the check is called already failing and not flaky.
_DOUBTFUL = 0.3  # A proof is broken off once all runs together make its claim less likely than this.
_MOST_GUESSES = 8


class VersionOracle(Oracle[Stop]):
    """Runs the check on any version, and installs that if need be."""

    def __init__(self, bisection: Bisection, shelf: Shelf, target: Target, bad: Stop) -> None:
        self.bisection, self.shelf, self.name = bisection, shelf, target.id
        scope = target.narrowest_scope
        self.judge = Judge(bisection, target, scope, lambda: self._key(bad))
        self._rounds = Rounds(Runs(self.judge, bisection.habits(target, scope), lambda _: target), lambda: iter(()))
        self.shown: dict[Stop, set[str]] = {}  # The results that each version has had.
        self._left = ""

    def _key(self, stop: Stop) -> str | None:
        image = self.shelf.at_hand(stop)
        return image.id if image else None

    def trials(self, stop: Stop) -> list[Trial]:
        return self.judge.trials(self._key(stop))

    def seen(self, point: Stop) -> Tally:
        return Tally(untestable=2) if self.shelf.is_skipped(point) else self.judge.seen(self._key(point))

    def cost(self, point: Stop) -> float:
        return self.shelf.cost(point)

    @property
    def lanes(self) -> int:
        return len(self._rounds.lanes()) or 1

    def narrowed(self, before: Stop, after: Stop) -> None:
        self._left = f"Between {before.label} and {after.label}\n"

    def run(self, point: Stop) -> None:
        self._run([point], anew=False)

    def run_all(self, points: Sequence[Stop]) -> None:
        self._run(points, anew=False)

    def run_anew(self, points: Sequence[Stop]) -> Sequence[Tally]:
        return [self.judge.tally_of(trial) for trial in self._run(points, anew=True)]

    def _run(self, stops: Sequence[Stop], anew: bool) -> list[Trial | None]:
        self.bisection.budget.check_time()
        progress, images = self.bisection.context.progress, map(self.shelf.image, stops)
        sites = [Site(LayeredImage(image) if image else None, 0, "") for image in images]
        progress.pin(f"{self._left}Trying {' and '.join(dict.fromkeys(stop.label for stop in stops))}")
        trials = [made[0] if made else None for made in self._rounds.run(sites, anew)]
        for stop, trial in zip(stops, trials, strict=True):
            if trial and (result := self.judge.describe(trial)) not in self.shown.setdefault(stop, set()):
                self.shown[stop].add(result)
                progress.say(f"{self.name}: {result} on {stop.label}")
        return trials


@dataclass
class FailureStages:
    """The runs of one check, which all its stages share."""

    oracle: VersionOracle
    verdict: Verdict = "inconclusive"  # Where no pair is proved.
    notes: list[str] = field(default_factory=list)
    is_reversed: bool = False  # The bad end passes, and the good end fails.

    def __post_init__(self) -> None:
        self._evidence, self._proof = Evidence(self.oracle), Proof(self.oracle)

    def _run_until(self, stop: Stop, side: str, tries: int) -> bool:
        """Run a version until it has been good or bad, or has had this many runs."""
        oracle = self.oracle
        while not getattr(seen := oracle.seen(stop), side) and seen.runs < tries and not seen.is_untestable:
            oracle.run_all([stop] * (oracle.lanes if seen.runs >= FEW_TRIES else 1))
        return bool(getattr(seen, side))

    def is_worth_a_search(self, good: Stop | None, bad: Stop) -> bool:
        """Run the bad end until it fails. If it never does, say what else there is to see."""
        oracle = self.oracle
        if self._run_until(bad, "bad", FEW_TRIES):
            return True
        if not oracle.seen(bad).good:
            self.notes.append(f"The check cannot be judged on {bad.label}, which says nothing of PyTorch.")
            return False
        hint = ""
        if good and self._run_until(good, "good", FEW_TRIES):
            oracle.run(good)
            hint = how_outputs_differ(oracle.trials(good), oracle.trials(bad), oracle.judge.target)
            oracle.bisection.context.progress.warn(f"It passes on the bad end so far. {hint}".strip())
        elif good and {trial.result for trial in oracle.trials(good)} == {"failed"}:
            self.verdict, self.is_reversed = "not-reproduced", True
            self.notes.append("The bad end passes and the good end fails.")
            return False
        if self._run_until(bad, "bad", PATIENCE):
            return True
        self.verdict = "not-reproduced"
        self.notes += filter(None, [hint])
        return False

    def is_good(self, stop: Stop) -> bool:
        return self._run_until(stop, "good", FEW_TRIES)

    def is_bad(self, stop: Stop) -> bool:
        return bool(self.oracle.seen(stop).bad)

    def has_passed(self, stop: Stop) -> bool:
        return any(trial.result == "passed" for trial in self.oracle.trials(stop))

    def _fails_otherwise(self, good: Stop) -> bool:
        """Tell whether the good end always has one other error. That then counts as good."""
        states = {trial.state for trial in self.oracle.trials(good)}
        if len(states) != 1 or (state := states.pop())[0] != "failed":
            return False
        self.oracle.judge.former = state
        self.notes.append(f"{good.label} does not pass. It fails in another way: {state[1]}")
        return True

    def is_cured(self, other: Stop, pair: Pair) -> bool:
        """Tell whether the bad version, installed in some other way, is proved to be good."""
        return self.is_good(other) and self._proof.shows(other, pair[1])

    def is_still_bad(self, other: Stop, pair: Pair) -> bool:
        return self.is_bad(other)

    def ends_differ(self, good: Stop, bad: Stop) -> bool:
        if not (self.is_good(good) or self.is_bad(good) or self._fails_otherwise(good)):
            advice = "".join(advice_for(trial.message) for trial in self.oracle.trials(good)[-1:])
            self.notes.append(f"The check cannot be judged on {good.label}. {advice}".strip())
            return False
        found = self._evidence.locate(Axis([good, bad], no_change=ENDS_ALIKE), _SURE_OF_THE_ENDS)
        if found is None:
            self._call_alike(good, bad)
        return found is not None

    def _call_alike(self, good: Stop, bad: Stop) -> None:
        has_passed = self.oracle.seen(bad).good or self._run_until(good, "good", _FAILURES_IN_A_ROW)
        self.verdict = "flaky" if has_passed else "already-failing"

    def narrow(self, line: Sequence[Stop]) -> Pair | None:
        """Find the closest good and bad version on a line, and prove them. Returns None if no pair stands up."""
        axis = Axis(line)
        for _ in range(_MOST_GUESSES):
            found = self._evidence.locate(axis, _SURE_OF_A_GUESS)
            if found is None:
                self._call_alike(line[0], line[-1])
                return None
            pair = found.before, found.after

            def is_doubted(pair: Pair = pair) -> bool:
                steps = range(line.index(pair[0]) + 1, line.index(pair[1]) + 1)
                return self._evidence.belief(axis).chance_of(steps) < _DOUBTFUL

            if self._proof.shows(*pair, is_doubted):
                return pair
            if self._proof.has_refuted(*pair):
                break
        self.notes.append("The search pointed to two versions, but new runs on each in turn did not bear that out.")
        return None

    def why_untested(self, stop: Stop) -> str:
        last = self.oracle.trials(stop)[-1:]
        if last and last[0].result == "failed":
            return f"The check fails there in another way: {first_line(last[0].signature)}"
        return "The check cannot be judged there." if last else "It was not tried."

    def _observations(self) -> Iterator[Observation]:
        for stop in sorted(self.oracle.shown, key=lambda stop: stop.version):
            yield observation(self.oracle.judge, stop.label, True, self.oracle.trials(stop))

    def fill_in(self, finding: Finding, bad: Stop, pair: Pair | None) -> None:
        """Add the error and the evidence to a finding."""
        trials = [trial for trial in self.oracle.trials(bad) if trial.result != "passed"]
        trials.sort(key=lambda trial: trial.signature != self.oracle.judge.expected)
        finding.message, finding.evidence = trials[0].message if trials else "", list(self._observations())
        if pair is None:
            finding.notes += filter(None, [advice_for(finding.message)])
            return
        finding.posterior = self._proof.confidence(*pair)

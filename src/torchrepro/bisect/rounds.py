"""Run one test on several images: side by side where that cannot change a result, and with riders in its import.

Only the containers run on other threads. Trials are sorted, stored and shown here, in the order of their images.

A proof needs runs that the search has not seen, each on a new import and made in turn. So when a test rides with
another's proof, its runs wait outside its tallies until its own proof asks for the same images in the same order.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from torchrepro.bisect.habits import Habits, is_shortage
from torchrepro.bisect.judge import Judge
from torchrepro.engine.gpus import Allocation
from torchrepro.probe.probe import LayeredImage, Probe, ProbeResult
from torchrepro.probe.runner import RunnerError
from torchrepro.probe.trials import Target, Trial

_MAX_RIDERS = 15


class Site(NamedTuple):
    """An image to run the test on."""

    image: LayeredImage | None  # None if its binaries are gone, or do not build.
    commit: int  # Whose Python it has.
    where: str  # In words.

    @property
    def key(self) -> str:
        return self.image.key if self.image else ""


@dataclass(eq=False)
class Runs:
    """One test's side of a probe, whether it drives or rides."""

    judge: Judge
    habits: Habits
    target_at: Callable[[int], Target]  # The test under the name that it has at a commit.

    def is_doubtful(self, key: str, trial: Trial, anew: bool) -> bool:
        """Tell whether a run beside another must not count."""
        tally = self.judge.tally_of(trial)
        contradicts = self.habits.contradicts(tally, self.judge.seen(key))
        self.habits.keeps_to_one_lane |= contradicts and anew
        # A proof may not drop a run for being on the wrong side, which would load its bet.
        return self.habits.is_unexpected(key, trial, tally) or (contradicts and not anew)


@dataclass
class _Made:
    """A probe that has run."""

    trials: Sequence[Trial]
    ridden: dict[Runs, Trial] = field(default_factory=dict)


@dataclass
class Rounds:
    """Makes one test's runs. A round is the probes that run at the same time."""

    own: Runs
    others: Callable[[], Iterator[Runs]]  # The tests that can share its import.

    def lanes(self) -> list[Allocation]:
        """List the GPU slots in which this test's probes may run at once. Empty if it runs only alone."""
        judge = self.own.judge
        return [] if self.own.habits.keeps_to_one_lane else judge.bisection.lanes.free(judge.target.step.needs)

    def run(self, sites: Sequence[Site], anew: bool) -> Iterator[Sequence[Trial]]:
        """Run the test at each site, and yield the trials that were stored for it. There are none with no image."""
        habits, row = self.own.habits, tuple(site.key for site in sites)
        if not anew:
            yield from (made.trials for made in self._in_rounds(sites, None))
        elif habits.unseen[row]:
            for key, trial in zip(row, habits.unseen[row].popleft(), strict=True):
                self.own.judge.store(key, [trial])
                yield [trial]
        else:
            yield from self._for_a_proof(sites, row)

    def _for_a_proof(self, sites: Sequence[Site], row: tuple[str, ...]) -> Iterator[Sequence[Trial]]:
        made_before = self.own.habits.proof_runs[row]
        riders = self._riders(lambda other: other.habits.proof_runs[row] <= made_before)
        ridden: dict[Runs, list[Trial]] = {rider: [] for rider in riders}
        for made in self._in_rounds(sites, riders):
            for rider, trial in made.ridden.items():
                ridden[rider].append(trial)
            yield made.trials
        self.own.habits.proof_runs[row] += 1
        for rider, trials in ridden.items():
            if len(trials) == len(row):
                rider.habits.unseen[row].append(trials)
                rider.habits.proof_runs[row] += 1

    def _riders(self, is_behind: Callable[[Runs], bool]) -> list[Runs]:
        """Pick the tests that have had no more of such runs than this one, and that fail alone for all we know."""

        def wants_to(other: Runs) -> bool:
            on_bad_end = other.judge.seen(other.judge.bad_key())
            needs_its_file = on_bad_end.good and not on_bad_end.bad
            return other.habits.may_ride and not needs_its_file and is_behind(other)

        if not self.own.habits.takes_riders or is_shortage(self.own.judge.expected or ""):
            return []
        return list(islice(filter(wants_to, self.others()), _MAX_RIDERS))

    def _in_rounds(self, sites: Sequence[Site], of_a_proof: list[Runs] | None) -> Iterator[_Made]:
        """Run as many sites at a time as there are lanes. `of_a_proof` has a proof's riders, the same at each site."""
        bisection = self.own.judge.bisection
        while sites:
            bisection.budget.check_time()
            lanes = self.lanes()
            now, sites = sites[: len(lanes) or 1], sites[len(lanes) or 1 :]
            images = bisection.runner.make_images([site.image for site in now])
            made = self._round([site for site, image in zip(now, images, strict=True) if image], lanes, of_a_proof)
            for image in images:
                yield next(made) if image else _Made(())

    def _round(
        self, sites: Sequence[Site], lanes: Sequence[Allocation], of_a_proof: list[Runs] | None
    ) -> Iterator[_Made]:
        anew, bisection = of_a_proof is not None, self.own.judge.bisection
        if len(sites) == 1:
            yield self._alone(sites[0], of_a_proof)
            return
        planned = [self._plan(site, of_a_proof) for site in sites]
        results = bisection.runner.run_together([probe for probe, _ in planned], lanes)
        for result, (_, riders) in zip(results, planned, strict=True):
            if result:
                for test, trial in ((self.own, result.trials[0]), *_ridden(riders, result).items()):
                    test.habits.note_beside(test.judge.tally_of(trial))
        doubted = [
            result is None or any(self.own.is_doubtful(site.key, trial, anew) for trial in result.trials)
            for site, result in zip(sites, results, strict=True)
        ]
        for site, (probe, riders), result, is_doubted in zip(sites, planned, results, doubted, strict=True):
            # A proof's runs are made in turn, so that an outage hits both sides. So all of them are made again.
            if result and not (any(doubted) if anew else is_doubted):
                yield self._take(site, probe, riders, result, anew, is_beside=True)
                continue
            bisection.budget.probes += len(result.trials) + len(result.riders) if result else 1
            bisection.budget.check_time()
            made = self._alone(site, of_a_proof)
            if result is None or {trial.state for trial in result.trials} != {trial.state for trial in made.trials}:
                self.own.habits.keeps_to_one_lane = True
            yield made

    def _plan(self, site: Site, of_a_proof: list[Runs] | None) -> tuple[Probe, list[Runs]]:
        """Make a site's probe, and list the riders that it has."""
        assert site.image
        judge, target = self.own.judge, self.own.target_at(site.commit)
        probe, had = judge.probe(site.image, target, of_a_proof is not None), len(judge.trials(site.key))
        if probe.count > 1:
            return probe, []
        riders = of_a_proof
        if riders is None:
            riders = self._riders(lambda other: len(other.judge.trials(site.key)) <= had)
        # A rename may have taken a test from another file.
        riders = [one for one in riders if one.habits.may_ride and one.target_at(site.commit).step == target.step]
        return replace(probe, riders=tuple(rider.target_at(site.commit) for rider in riders)), riders

    def _alone(self, site: Site, of_a_proof: list[Runs] | None) -> _Made:
        judge, (probe, riders) = self.own.judge, self._plan(site, of_a_proof)
        try:
            result = judge.bisection.runner.run(probe)
        except RunnerError as error:
            return self._keep(site, [judge.without_runner(site.key, error)], is_beside=False)
        return self._take(site, probe, riders, result, of_a_proof is not None, is_beside=False)

    def _keep(self, site: Site, trials: Sequence[Trial], is_beside: bool) -> _Made:
        judge = self.own.judge
        judge.bisection.budget.probes += len(trials)
        judge.store(site.key, trials)
        for trial in () if is_beside else trials:
            self.own.habits.note_alone(site.key, trial, judge.tally_of(trial))
        return _Made(trials)

    def _take(
        self, site: Site, probe: Probe, riders: Sequence[Runs], result: ProbeResult, anew: bool, is_beside: bool
    ) -> _Made:
        """Store the trials of a probe that counts. Those of a proof's riders are only returned."""
        made = self._keep(site, self.own.judge.independent(probe, result), is_beside)
        self.own.judge.bisection.budget.probes += len(result.riders)
        self._learn_of_riding(riders, result)
        for rider, trial in _ridden(riders, result).items():
            if is_beside and (rider.habits.keeps_to_one_lane or rider.is_doubtful(site.key, trial, anew)):
                continue
            if anew:
                made.ridden[rider] = trial
            else:
                rider.judge.store(site.key, [trial])
            if not is_beside:
                rider.habits.note_alone(site.key, trial, rider.judge.tally_of(trial))
        return made

    def _learn_of_riding(self, riders: Sequence[Runs], result: ProbeResult) -> None:
        """Leave behind a rider that was too slow, or after which no other could run. Take none where none ran."""
        if riders and not result.riders and not result.trials[0].whole_file:
            self.own.habits.takes_riders = False
        for rider, trial in zip(riders, result.riders, strict=False):
            rider.habits.may_ride &= trial is not None
        if 0 < len(result.riders) < len(riders):
            riders[len(result.riders) - 1].habits.may_ride = False


def _ridden(riders: Sequence[Runs], result: ProbeResult) -> dict[Runs, Trial]:
    return {rider: trial for rider, trial in zip(riders, result.riders, strict=False) if trial}

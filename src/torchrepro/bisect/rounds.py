"""Run one test on several images: side by side where that cannot change a result, and with riders in its import.

Only the containers run on other threads. Trials are sorted, stored and shown here, in the order of their images.

A proof needs runs that the search has not seen, each on a new import and made in turn. So when a test rides with
another's proof, its runs wait outside its tallies until its own proof asks for the same images in the same order.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from torchrepro.bisect.habits import is_shortage
from torchrepro.bisect.runs import Runs
from torchrepro.engine.gpus import Allocation
from torchrepro.probe.probe import LayeredImage, Probe, ProbeResult
from torchrepro.probe.runner import RunnerError
from torchrepro.probe.trials import Trial

_MAX_RIDERS = 15


class Site(NamedTuple):
    """An image to run the test on."""

    image: LayeredImage | None  # None if its binaries are gone, or do not build.
    commit: int  # Whose Python it has.
    where: str  # In words.

    @property
    def key(self) -> str:
        return self.image.key if self.image else ""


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
        # The runs that win forks their trust are not for a proof, which would then get only those that went well.
        ridden: dict[Runs, list[Trial]] = {rider: [] for rider in riders if rider.habits.forks_well}
        for made in self._in_rounds(sites, riders):
            for rider in ridden.keys() & made.ridden.keys():
                ridden[rider].append(made.ridden[rider])
            yield made.trials
        self.own.habits.proof_runs[row] += 1
        for rider, trials in ridden.items():
            if len(trials) == len(row):
                rider.habits.unseen[row].append(trials)
                rider.habits.proof_runs[row] += 1

    def _riders(self, is_behind: Callable[[Runs], bool]) -> list[Runs]:
        """Pick the tests that may ride, among those that have had no more of such runs than this one."""
        if not self.own.habits.takes_riders or is_shortage(self.own.judge.expected or ""):
            return []
        return list(islice((one for one in self.others() if one.habits.may_ride and is_behind(one)), _MAX_RIDERS))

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
        for trial in (result.trials[0] for result in results if result):
            self.own.habits.note_beside(self.own.judge.tally_of(trial))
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
        probe = self.own.judge.probe(site.image, self.own.target_at(site.commit), of_a_proof is not None)
        if probe.count > 1 or not self.own.habits.forks_well:
            return probe, []
        had = self.own.made_on(site.key)
        riders = self._riders(lambda other: other.made_on(site.key) <= had) if of_a_proof is None else of_a_proof
        return _with_riders(probe, riders, site.commit)

    def _alone(self, site: Site, of_a_proof: list[Runs] | None) -> _Made:
        judge, (probe, riders) = self.own.judge, self._plan(site, of_a_proof)
        try:
            result = judge.bisection.runner.run(probe)
        except RunnerError as error:
            return self._keep(site, [judge.without_runner(site.key, error)], is_beside=False)
        made = self._take(site, probe, riders, result, of_a_proof is not None, is_beside=False)
        is_failing_end = site.key == judge.bad_key() and judge.tally_of(made.trials[0]).bad
        if is_failing_end and of_a_proof is None and not self.own.habits.forks_well:
            self._try_a_fork(site, replace(probe, count=1), made.trials[0])
        return made

    def _try_a_fork(self, site: Site, probe: Probe, in_a_process: Trial) -> None:
        """Run the bad end once more, with riders. The test takes riders from then on if it ends as it did without."""
        bisection, habits = self.own.judge.bisection, self.own.habits
        if any((key, trial.state) == (site.key, in_a_process.state) for key, trial, _ in habits.held):
            habits.forks_well = True  # It has ridden here already.
            return
        probe, riders = _with_riders(probe, self._riders(lambda other: not other.made_on(site.key)), site.commit)
        if riders:
            bisection.budget.check_time()
            result = bisection.runner.run(probe)
            bisection.budget.probes += 1
            self._take_riders(site, riders, result, anew=False, is_beside=False)
            if not result.step.results.tries:  # This import cannot be forked.
                for test in (self.own, *riders):
                    test.habits.stop_forking()
            elif result.trials[0].state == in_a_process.state:
                habits.forks_well = True
            else:
                habits.stop_forking()

    def _keep(self, site: Site, trials: Sequence[Trial], is_beside: bool) -> _Made:
        self.own.judge.bisection.budget.probes += len(trials)
        for trial in trials:
            self.own.keep(site.key, trial, is_beside)
        return _Made(trials)

    def _take(
        self, site: Site, probe: Probe, riders: Sequence[Runs], result: ProbeResult, anew: bool, is_beside: bool
    ) -> _Made:
        """Store the trials of a probe that counts."""
        made = self._keep(site, self.own.judge.independent(probe, result), is_beside)
        made.ridden = self._take_riders(site, riders, result, anew, is_beside)
        return made

    def _take_riders(
        self, site: Site, riders: Sequence[Runs], result: ProbeResult, anew: bool, is_beside: bool
    ) -> dict[Runs, Trial]:
        """Hand the riders their trials, and return those that are for a proof."""
        self.own.judge.bisection.budget.probes += len(result.riders)
        if riders and not result.riders and not result.trials[0].whole_file:
            self.own.habits.takes_riders = False
        if 0 < len(result.riders) < len(riders):  # It left something behind, so that no other could follow.
            riders[len(result.riders) - 1].habits.may_ride = False
        for_proofs = {}
        for rider, trial in zip(riders, result.riders, strict=False):
            if trial is None:  # It is too slow.
                rider.habits.may_ride = False
            elif rider.rode(site.key, trial, is_beside, anew):
                for_proofs[rider] = trial
        return for_proofs


def _with_riders(probe: Probe, riders: Sequence[Runs], commit: int) -> tuple[Probe, list[Runs]]:
    """Add to a probe those of the riders that are in the test's file at this commit, which a rename can change."""
    step = probe.check.target.step
    able = [rider for rider in riders if rider.habits.may_ride and rider.target_at(commit).step == step]
    return replace(probe, riders=tuple(rider.target_at(commit) for rider in able)), able

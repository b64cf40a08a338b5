"""Which runs count when probes run side by side or share an import. A stand-in for the runner plays each story."""

from itertools import count
from math import inf
from types import SimpleNamespace

import pytest

from torchrepro.bisect.commits.builder import BisectBudget, OutOfTime
from torchrepro.bisect.habits import Habits, must_run_alone
from torchrepro.bisect.judge import Judge
from torchrepro.bisect.rounds import Rounds, Site
from torchrepro.bisect.runs import Runs
from torchrepro.engine.base import Image
from torchrepro.engine.gpus import Allocation
from torchrepro.model.plan import Needs, Step
from torchrepro.probe.journal import Journal
from torchrepro.probe.probe import LayeredImage, ProbeResult
from torchrepro.probe.trials import Target, Trial
from torchrepro.search.posterior import Tally

STEP = Step(name="file", kind="tests", image="", argv=("python",), needs=Needs(timeout=60), test="test_x")
PASS, FAIL = Trial("passed"), Trial("failed", "AssertionError")


def steady(run):
    return FAIL if run.image.startswith("bad") else PASS


class Lab:
    """`story` gives the trial of each run, or None for one that is killed or too slow. The bad end is `bad`."""

    def __init__(self, folder, story=steady, tests="a", lanes=2):
        self.story, self.log, self.budget, self._imports = story, [], BisectBudget(), count()
        free = SimpleNamespace(free=lambda needs: [Allocation()] * lanes)
        bisection = SimpleNamespace(runner=self, budget=self.budget, lanes=free)
        self.tests = {}
        for name in tests:
            target = Target(f"test/test_x.py::T::{name}", STEP)
            judge = Judge(bisection, target, "alone", lambda: "bad")
            judge._journal = Journal(SimpleNamespace(state=folder), name, Trial)
            self.tests[name] = Runs(judge, Habits(False), lambda commit, target=target: target)

    def make_images(self, images):
        return [image and image.base for image in images]

    def _result(self, probe, lane):
        names = [target.id[-1] for target in (probe.check.target, *probe.riders)]
        how = {"image": probe.image.key, "lane": lane, "is_fork": bool(probe.riders), "number": next(self._imports)}
        own, *riders = (self.story(SimpleNamespace(test=name, **how)) for name in names)
        step = SimpleNamespace(record=SimpleNamespace(duration=1), results=SimpleNamespace(tries=riders))
        return own and ProbeResult(step, (own,), riders=tuple(riders))

    def _name(self, probe):
        return probe.image.key + "".join(f"+{rider.id[-1]}" for rider in probe.riders)

    def run(self, probe):
        self.log.append(self._name(probe))
        return self._result(probe, None)

    def run_together(self, probes, slots):
        self.log.append(" | ".join(map(self._name, probes)))
        return [self._result(probe, lane) for lane, probe in enumerate(probes)]

    def rounds(self, test="a"):
        return Rounds(self.tests[test], lambda: (runs for name, runs in self.tests.items() if name != test))

    def ask(self, *images, test="a", anew=False):
        """Return the first trial on each image, and leave in `log` what was run for it."""
        self.log.clear()
        sites = [Site(image and LayeredImage(Image(image)), 0, "") for image in images]
        return [trials[0] if trials else None for trials in self.rounds(test).run(sites, anew)]

    def seen(self, image, test="a"):
        return self.tests[test].judge.seen(image)


@pytest.fixture
def lab(tmp_path):
    def start(*arguments, **options):
        """Run the bad end, as every search does first."""
        lab = Lab(tmp_path, *arguments, **options)
        lab.ask("bad")
        return lab

    return start


def test_sites_run_in_order_as_many_at_a_time_as_there_are_lanes(lab):
    lab = lab()
    assert lab.ask("good", "bad1", None, "good2", "bad2") == [PASS, FAIL, None, PASS, FAIL]
    assert (lab.log, lab.budget.probes) == (["good | bad1", "good2", "bad2"], 5)


@pytest.mark.parametrize(
    "disturbed",
    [
        None,
        Trial("failed", "timed-out"),
        Trial("failed", "OSError: Address already in use"),
        Trial("failed", "KeyError"),
        Trial("absent", "skipped"),
    ],
)
def test_a_run_that_its_twin_disturbed_is_made_again_and_ends_the_sharing(lab, disturbed):
    lab = lab(lambda run: disturbed if run.lane == 1 else steady(run))
    assert (lab.ask("good", "good2"), lab.log) == ([PASS, PASS], ["good | good2", "good2"])
    assert (lab.seen("good2"), lab.budget.probes) == (Tally(good=1), 4)
    assert (lab.ask("good", "bad"), lab.log) == ([PASS, FAIL], ["good", "bad"])


def test_a_twin_that_causes_the_very_same_failure_is_found_out(lab):
    lab = lab(lambda run: steady(run) if run.lane is None else FAIL)
    assert lab.ask("good", "bad1") == [PASS, FAIL]
    assert (lab.seen("good"), lab.rounds().lanes()) == (Tally(good=1), [])


def test_an_untestable_commit_is_checked_alone_once(lab):
    broken = Trial("failed", "ImportError")
    lab = lab(lambda run: broken if run.image.startswith("broken") else steady(run))
    assert (lab.ask("good", "broken"), lab.log) == ([PASS, broken], ["good | broken", "broken"])
    assert (lab.ask("broken2", "bad1"), lab.log) == ([broken, FAIL], ["broken2 | bad1"])


def test_a_proof_makes_a_disturbed_pair_again_in_turn(lab):
    lab = lab(lambda run: None if run.lane == 1 else steady(run))
    assert (lab.ask("good", "bad", anew=True), lab.log) == ([PASS, FAIL], ["good | bad", "good", "bad"])
    assert lab.seen("good") == Tally(good=1)


@pytest.mark.parametrize(("anew", "counted"), [(True, FAIL), (False, PASS)])
def test_only_a_proof_keeps_a_run_that_contradicts_the_earlier_ones(lab, anew, counted):
    lab = lab(lambda run: FAIL if run.number == 3 else steady(run))
    lab.ask("good", "bad")
    assert (lab.ask("good", "bad", anew=anew), lab.rounds().lanes()) == ([counted, FAIL], [])


def test_no_round_starts_once_the_time_is_up(lab):
    def story(run):
        if run.number:
            lab.budget.deadline = -inf
        return steady(run)

    lab = lab(story)
    with pytest.raises(OutOfTime):
        lab.ask("good", "good2", "good3")
    assert (lab.log, lab.seen("good2")) == (["good | good2"], Tally(good=1))


@pytest.mark.parametrize(
    ("file", "expected", "is_alone"),
    [("test_nn", "AssertionError", False), ("distributed/test_store", None, True), ("test_nn", "timed-out", True)],
)
def test_some_tests_are_known_to_need_the_whole_host(file, expected, is_alone):
    step = Step(name=file, kind="tests", image="", argv=("python",), needs=STEP.needs, test=file)
    assert must_run_alone(Target(f"test/{file}.py::T::test", step, expected=expected)) == is_alone


def test_riders_find_their_runs_made_once_forks_have_both_failed_and_passed(lab):
    lab = lab(tests="abc")
    assert (lab.log, lab.seen("bad", "b")) == (["bad", "bad+b+c"], Tally())
    lab.ask("good", "bad1")
    assert lab.log == ["good+b+c | bad1+b+c"]
    assert [lab.seen(image, "c") for image in ("bad", "good", "bad1")] == [Tally(bad=1), Tally(good=1), Tally(bad=1)]
    assert lab.budget.probes == 1 + 3 * 3


@pytest.mark.parametrize("in_a_fork", [PASS, FAIL, Trial("failed", "RuntimeError: Cannot re-initialize CUDA"), None])
def test_nothing_counts_of_a_rider_that_a_fork_changes(lab, in_a_fork):
    lab = lab(lambda run: in_a_fork if run.test == "b" and run.is_fork else steady(run), tests="abc")
    for _ in range(4):
        lab.ask("good", "bad", anew=True)
    assert lab.log == ["good+c | bad+c"]
    assert (lab.seen("bad", "b"), lab.seen("good", "b")) == (Tally(), Tally())
    assert [*lab.ask("bad", test="b"), *lab.ask("good", "bad", test="b", anew=True)] == [FAIL, PASS, FAIL]


def test_a_test_that_a_fork_changes_takes_no_riders(lab):
    lab = lab(lambda run: PASS if run.test == "a" and run.is_fork else steady(run), tests="ab")
    assert (lab.ask("good", "bad"), lab.log, lab.seen("bad")) == ([PASS, FAIL], ["good | bad"], Tally(bad=2))


@pytest.mark.parametrize("lanes", [1, 2])
def test_a_riders_proof_gets_each_unseen_pair_once_and_in_order(lab, lanes):
    lab = lab(lambda run: Trial(*steady(run).state, message=str(run.number)), tests="ab", lanes=lanes)
    lab.ask("good")
    orders = [("good", "bad"), ("bad", "good"), ("good", "bad")]
    pairs = [lab.ask(*order, anew=True) for order in orders]
    assert (lab.seen("good", "b"), lab.seen("bad", "b")) == (Tally(good=1), Tally(bad=1))
    for order, pair in zip(orders, pairs, strict=True):
        assert (lab.ask(*order, test="b", anew=True), lab.log) == (pair, [])
    assert lab.seen("bad", "b") == Tally(bad=4)
    assert lab.ask("good", "bad", test="b", anew=True) not in pairs

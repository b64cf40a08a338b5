"""Properties of the pure search and strategy, on made-up histories."""

import random
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks._histories import Case, History, investigate
from benchmarks.blame import NO_CULPRIT
from torchrepro.bisect.failure.strategy import Investigation
from torchrepro.search.posterior import MAX_RUNS, NoRise, Probe, Rise, Tally, believe, decide, disagree

STEADY = st.just((0.0, 1.0))
ANY_RATES = st.tuples(*[st.sampled_from([0.0, 0.05, 0.3, 0.6, 1.0])] * 2)
TALLIES = st.builds(Tally, *[st.just(0) | st.integers(0, 12)] * 3)


class Interrupted(Exception):
    pass


@dataclass
class Watched(History):
    """Fails the test at the first probe that the strategy had no business making."""

    max_compiles: float = inf
    max_runs: float = inf

    def cost(self, point):
        return inf if self.needs_compile(point) and len(self.built) >= self.max_compiles else super().cost(point)

    def run_all(self, points):
        assert not any(self.seen(point).is_untestable for point in points)
        assert len(points) <= self.lanes
        super().run_all(points)

    def _import_and_try(self, point, tries):
        assert self.cost(point) < inf
        assert self.runs < 10 * MAX_RUNS, "it does not end"
        if self.runs >= self.max_runs:
            raise Interrupted
        return super()._import_and_try(point, tries)


@st.composite
def histories(draw, rates=STEADY, obstacles=False):
    """The fault is in Python, even of a native commit, or in the binaries, or it takes both."""
    native = [False, *draw(st.lists(st.booleans(), min_size=1, max_size=20))]
    commits = st.integers(1, len(native) - 1)
    native_commits = [at for at, is_native in enumerate(native) if is_native]
    native_break = draw(st.sampled_from([0, *native_commits]) | st.just(0))
    python_break = draw(st.just(0) | commits if native_break else commits)
    history = Watched(random.Random(draw(st.integers(0, 999))), native, python_break, native_break, draw(rates))
    history.swap_works, history.lanes = draw(st.booleans()), draw(st.sampled_from([1, 2, 8]))
    history.overlaps = frozenset((a, b) for a, b in draw(st.lists(st.tuples(commits, commits), max_size=8)) if a < b)
    if obstacles:
        history.unbuildable = draw(st.frozensets(commits))
        history.max_compiles = draw(st.just(inf) | st.integers(0, 3))
    return history


def search(rates, costs, untestable, seed=0):
    """Drive the search alone along a line with these failure rates."""
    rng, tallies = random.Random(seed), [Tally()] * len(rates)
    for _ in range(MAX_RUNS + 1):
        decision = decide(believe([0.02, *[1 / len(rates)] * (len(rates) - 1)], tallies), tallies, costs)
        if not isinstance(decision, Probe):
            return decision
        at = decision.position
        old, failed, costs[at] = tallies[at], rng.random() < rates[at], 0
        tallies[at] = (
            Tally(untestable=old.untestable + 1) if at in untestable else Tally(old.bad + failed, old.good + 1 - failed)
        )
    pytest.fail("it does not end")


@given(st.integers(1, 30).flatmap(lambda n: st.tuples(st.just(n), st.integers(1, n), st.sets(st.integers(1, n)))))
def test_the_search_leaves_just_the_commits_that_cannot_be_told_apart(line):
    last, culprit, untestable = line
    untestable -= {last}
    decision = search([float(at >= culprit) for at in range(last + 1)], [0, *[300] * (last - 1), 0], untestable)
    testable = set(range(last + 1)) - untestable
    left = range(max(at for at in testable if at < culprit) + 1, min(at for at in testable if at >= culprit) + 1)
    assert decision == Rise(left, is_proved=len(left) == 1)


@pytest.mark.parametrize("rate", [0.0, 0.3, 1.0])
def test_the_search_blames_nobody_for_a_level_rate(rate):
    assert search([rate] * 10, [0, *[300] * 8, 0], set()) == NoRise()


@settings(max_examples=25)
@given(st.lists(st.floats(0, 1), min_size=2, max_size=6), st.sets(st.integers(0, 5)), st.integers(0, 999))
def test_the_search_ends_whatever_the_rates(rates, untestable, seed):
    search(rates, [3] * len(rates), untestable, seed)


@settings(max_examples=300)
@given(st.lists(st.tuples(TALLIES, st.sampled_from([0, 3, 300, inf])), min_size=2, max_size=8))
def test_any_evidence_gives_a_usable_probe_or_a_supported_answer(line):
    tallies, costs = zip(*line, strict=True)
    belief = believe([1.0] * len(line), tallies)
    assert sum(belief.chance) == pytest.approx(1)
    match decide(belief, tallies, costs):
        case Probe(at):
            assert costs[at] < inf
            assert not tallies[at].is_untestable
        case Rise(candidates, is_proved=True):
            (at,) = candidates
            assert tallies[at].bad
            assert tallies[at - 1].good
            assert belief.chance[at] >= 0.99


@given(histories())
def test_a_steady_failure_is_found_exactly(history):
    answer = investigate(history)[1].answer
    assert (answer.verdict, list(answer.commits)) == ("culprit", [history.culprit])


@settings(max_examples=300)
@given(histories(obstacles=True))
def test_broken_builds_and_a_budget_only_widen_the_answer(history):
    answer = investigate(history)[1].answer
    if answer.verdict == "suspect":  # It claims only that undoing it cures the test.
        assert list(answer.commits) == [history.python_break]
    elif answer.verdict == "culprit":
        assert list(answer.commits) == [history.culprit]
    else:
        assert answer.verdict == "range"
        assert history.culprit in answer.commits


@settings(max_examples=60)
@given(histories(ANY_RATES, obstacles=True) | histories(st.just((0.05, 0.6))))
def test_it_ends_and_a_culprit_was_seen_failing_and_its_parent_passing(history):
    answer = investigate(history)[1].answer
    if answer.verdict == "culprit":
        (commit,), (before, after) = answer.commits, answer.evidence
        assert (before.python, after.python) == (commit - 1, commit)
        assert history.seen(before).good
        assert history.seen(after).bad
        assert answer.certainty >= 0.99
        for point in answer.evidence:
            low, high = sorted((point.python, point.binaries))
            assert point.undone is None
            assert not any(history.native[low + 1 : high + 1])


def test_a_commit_that_another_switches_on_is_a_suspect_and_not_the_culprit():
    history = Case(switched_on=True).history(0)
    first, last = investigate(history)
    assert (first.answer.verdict, list(first.answer.commits), first.compiles) == ("suspect", [history.python_break], 0)
    assert (last.answer.verdict, list(last.answer.commits)) == ("culprit", [history.native_break])


def interrupt(history, after_runs):
    history.max_runs = after_runs
    with suppress(Interrupted):
        investigate(history)
    history.max_runs = inf
    history.resume()


@settings(max_examples=300)
@given(histories(), st.integers(1, 60), st.data())
def test_whatever_was_stored_the_commit_that_breaks_the_test_now_is_blamed(history, after_runs, data):
    truth = history.python_break, history.native_break, history.rates, history.swap_works
    history.python_break, history.native_break = data.draw(st.tuples(*[st.integers(0, len(history.native))] * 2))
    history.rates, history.swap_works = data.draw(ANY_RATES | STEADY), data.draw(st.booleans())
    interrupt(history, after_runs)
    history.python_break, history.native_break, history.rates, history.swap_works = truth

    first, last = investigate(history)
    assert (last.answer.verdict, list(last.answer.commits)) == ("culprit", [history.culprit])
    before, after = last.answer.evidence
    assert history.seen(before).good and history.seen(after).bad
    assert list(first.answer.commits) in ([history.python_break], [history.culprit])


def test_a_stored_swap_that_no_longer_runs_does_not_use_up_the_search():
    history = Watched(random.Random(0), [False, False, False, True], 3, 0, (0.0, 1.0))
    interrupt(history, 10)
    history.python_break, history.swap_works = 1, False
    last = investigate(history)[1]
    assert (last.answer.verdict, list(last.answer.commits), last.runs < 50) == ("culprit", [1], True)


@pytest.mark.parametrize(("rate", "verdict"), [(0.0, "not-reproduced"), (0.4, "flaky"), (1.0, "already-failing")])
@pytest.mark.parametrize("seed", range(10))
def test_nobody_is_blamed_once_the_test_does_the_same_on_every_commit(rate, verdict, seed):
    history = Case().history(seed)
    investigate(history)
    history.resume()
    history.rates = (rate, rate)
    assert investigate(history)[0].answer.verdict == verdict


@settings(max_examples=200)
@given(histories(obstacles=True), st.integers(1, 20))
def test_a_range_holds_the_culprit_of_now(history, earlier_break):
    truth = history.python_break, history.native_break
    history.python_break, history.native_break = earlier_break, 0
    interrupt(history, inf)
    history.python_break, history.native_break = truth
    answer = investigate(history)[1].answer
    assert (history.python_break if answer.verdict == "suspect" else history.culprit) in answer.commits


@pytest.mark.parametrize("seed", range(20))
def test_a_resume_repeats_no_compile_and_few_runs(seed):
    history = Case().history(seed)
    _, first = investigate(history)
    history.resume()
    _, again = investigate(history)
    assert (again.answer.commits, again.compiles) == (first.answer.commits, first.compiles)
    assert again.runs <= first.runs
    assert history.stored_tallies


def test_a_range_that_time_left_unchecked_says_that_it_is_unproved():
    history = Watched(random.Random(0), [False] * 30, 12, 0, (0.0, 1.0))
    investigate(history)
    history.resume()
    history.max_runs = 10
    investigation = Investigation(history)
    with pytest.raises(Interrupted):
        investigation.without_compiling()
    answer = investigation.so_far()
    assert (answer.verdict, 12 in answer.commits, answer.is_unproved) == ("range", True, True)


@pytest.mark.parametrize(
    ("stored", "now", "expected"),
    [
        (Tally(good=30), Tally(bad=1), True),
        (Tally(bad=12), Tally(good=3), True),
        (Tally(untestable=2), Tally(good=4), True),
        (Tally(bad=6, good=24), Tally(bad=2, good=3), False),
        (Tally(good=1), Tally(bad=1), False),
        (Tally(), Tally(bad=12), False),
    ],
)
def test_runs_disagree_only_beyond_what_flakiness_explains(stored, now, expected):
    assert disagree(stored, now) == disagree(now, stored) == expected


def test_a_steady_failure_takes_few_runs_and_fewer_with_its_records():
    def mean_runs(case):
        return fmean(investigate(case.history(seed))[1].runs for seed in range(60))

    assert mean_runs(Case(recorded=(Tally(good=7), Tally(bad=3)))) < mean_runs(Case()) <= 28


def test_two_lanes_take_a_third_fewer_rounds():
    def rounds(lanes):
        searched = [Case(lanes=lanes).history(seed) for seed in range(30)]
        assert all(investigate(history)[1].answer.verdict == "culprit" for history in searched)
        return sum(history.rounds for history in searched)

    assert rounds(2) < 0.67 * rounds(1)


@pytest.mark.parametrize("case", NO_CULPRIT.values(), ids=NO_CULPRIT)
def test_neither_a_shared_import_nor_an_outage_passes_for_a_culprit(case):
    moments = [moment for seed in range(40) for moment in investigate(case.history(seed))]
    assert [moment.answer for moment in moments if moment.answer.commits] == []


@pytest.mark.parametrize("length", range(1, 16))
def test_nobody_is_blamed_for_a_test_that_fails_only_its_first_runs(length):
    history = Case((0.0, 0.0)).history(length)
    history.outage = range(length)
    assert [list(moment.answer.commits) for moment in investigate(history)] == [[], []]


@pytest.mark.parametrize("seed", range(30))
def test_a_break_that_was_fixed_in_other_files_is_not_blamed_for_the_next(seed):
    history = Case(broke_before=True).history(seed)
    answer = investigate(history)[1].answer
    assert (answer.verdict, list(answer.commits)) == ("culprit", [history.culprit])


@pytest.mark.parametrize("seed", [238, 418, 910, 915])
def test_lucky_passes_of_a_flaky_break_are_not_taken_for_a_fix(seed):
    history = Case((0.0, 0.5)).history(seed)
    said = []
    history.explain = said.append
    answer = investigate(history)[1].answer
    assert any("goes back to the earlier break" in line for line in said), "this seed has no lucky passes any more"
    assert (answer.verdict, list(answer.commits)) == ("culprit", [history.culprit])


@pytest.mark.parametrize("seed", range(10))
def test_records_of_a_steady_failure_blame_nobody_for_a_test_that_is_flaky_here(seed):
    history = Case((0.3, 0.3), recorded=(Tally(good=7), Tally(bad=30))).history(seed)
    assert investigate(history)[1].answer.verdict == "flaky"

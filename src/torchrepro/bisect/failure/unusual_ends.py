"""Work out what it means when the bad end does not fail as it should, or the good end does not pass."""

from dataclasses import dataclass

from torchrepro.bisect.commits.points import Point, ever_passes, image
from torchrepro.bisect.direction import bisect_line, with_ends_swapped
from torchrepro.bisect.failure.outputs import how_outputs_differ
from torchrepro.bisect.judge import ABSENT, State
from torchrepro.bisect.prober import ImageProber
from torchrepro.bisect.questions import Question
from torchrepro.options.runs import BisectOptions
from torchrepro.probe.trials import CANNOT_START, NO_MATCH, SKIPPED
from torchrepro.results.runner_faults import NO_RUNNER

FEW_TRIES = 3


@dataclass(frozen=True)
class EndReading:
    """What to tell the user about an unusual end, and how the search goes on."""

    note: str = ""
    is_inconclusive: bool = False
    sought: State | None = None  # Search again, with this as bad.
    former: State | None = None  # Search again, with this as good.
    is_new: bool = False  # Search for where the test arrived.
    next_command: str = ""


ALIKE = EndReading("The two ends cannot be told apart.")
_BAD_END_DOES_NOT_BUILD = (
    "The bad commit has no image, and does not build. To find what broke the build, use --build in place of --test."
)


def _steady_state(prober: ImageProber, end: int) -> State | None:
    """Return the state of all trials at an end, or None if they differ."""
    states = {trial.state for trial in prober.trials(image(end))}
    return states.pop() if len(states) == 1 else None


def _result_at(prober: ImageProber, end: int) -> str:
    return prober.judge.describe(prober.trials(image(end))[-1])


def _has_failed(prober: ImageProber, end: int) -> bool:
    return any(trial.result == "failed" for trial in prober.trials(image(end)))


def is_too_old(prober: ImageProber) -> bool:
    """Whether the good end does not have the test yet. A command's exit code 125 says only that it cannot tell."""
    return prober.scope != "command" and prober.is_absent(image(0))


def read_bad_end(prober: ImageProber, question: Question, options: BisectOptions) -> EndReading:
    """Explain a bad end on which the test never failed as expected."""
    last = prober.commit_range.last
    state = _steady_state(prober, last)
    if prober.seen(image(last)).good:
        is_reversed = (options.good or options.find_fix) and not _has_failed(prober, last) and _good_end_fails(prober)
        return _the_other_way_round(prober, question, options) if is_reversed else EndReading(_other_output(prober))
    if not prober.trials(image(last)):
        return EndReading(_BAD_END_DOES_NOT_BUILD, is_inconclusive=True)
    if not prober.is_absent(image(last)):
        return EndReading("It fails on the bad image, but not as it did in the run.")
    if prober.scope == "command":
        causes = {CANNOT_START: "cannot start", NO_MATCH: "fails with no match for --bad-if"}
        cause = causes.get(state[1] if state else "", "exits 125")
        return EndReading(f"The check {cause} on the bad end, which says nothing of any commit.", is_inconclusive=True)
    result = _result_at(prober, last)
    may_have_changed = question.good and not options.find_fix and prober.target.expected is None
    if state and may_have_changed and (state[1] == SKIPPED or _existed_before(prober)):
        return EndReading(f"On the bad end the test does not fail. It is {result}.", sought=state)
    hint = " If it came with the fix, give it as a --script." if options.find_fix else ""
    return EndReading(f"On the bad commit the test is {result}.{hint}", is_inconclusive=True)


def _other_output(prober: ImageProber) -> str:
    """Say how the output of a check that passes on both ends differs, if the good end has been run."""
    good, bad = image(0), image(prober.commit_range.last)
    has_run = prober.bisection.stored_images.has_looked_for(prober.images.ends[0]) and prober.seen(good).good
    if prober.scope != "command" or not has_run or _has_failed(prober, prober.commit_range.last):
        return ""
    prober.run(good)
    return how_outputs_differ(prober.trials(good), prober.trials(bad), prober.target)


def _existed_before(prober: ImageProber) -> bool:
    """Whether the good end has the test. Its files are tried on the bad image, so that a typo builds nothing."""
    old_tests = Point(0, prober.commit_range.last)
    return ever_passes(prober, old_tests, 1) or any(trial.state != ABSENT for trial in prober.trials(old_tests))


def _good_end_fails(prober: ImageProber) -> bool:
    bisection, good = prober.bisection, prober.images.ends[0]
    can_be_had = bisection.budget.allows_compile() or good.ref or bisection.stored_images.stored_among([good.sha])
    return bool(can_be_had) and not ever_passes(prober, image(0), FEW_TRIES) and _has_failed(prober, 0)


def _the_other_way_round(prober: ImageProber, question: Question, options: BisectOptions) -> EndReading:
    good, bad = prober.images.ends
    find_fix = good.is_earlier_night_than(bad) if good.sha == bad.sha else not prober.commit_range.steps_back
    how = "with --find-fix" if find_fix else "with the ends swapped"
    return EndReading(
        f"The bad end passes and the good end fails. To find the commit, bisect {how}.",
        next_command=bisect_line(prober.context, [question], with_ends_swapped(options, question, find_fix)),
    )


def read_good_end(prober: ImageProber) -> EndReading:
    """Explain a good end that could not be told from the bad one."""
    state, judge = _steady_state(prober, 0), prober.judge
    if not judge.sought and is_too_old(prober):
        return EndReading(is_new=True)
    if state and state[0] == "failed" and state[1] != NO_RUNNER and not (judge.former or judge.sought):
        return EndReading(f"The good end does not pass. It fails in another way: {state[1]}", former=state)
    if prober.seen(image(0)).telling:
        return ALIKE
    if prober.trials(image(0)):
        return EndReading(f"The good commit cannot be tested. Its last result was: {_result_at(prober, 0)}.")
    return EndReading("The good commit has no image, and does not build.")


def same_on_both_ends(prober: ImageProber) -> EndReading:
    """Explain a test that is skipped or absent on both ends."""
    result = _result_at(prober, prober.commit_range.last)
    return EndReading(f"The test is {result} on the good end too.", is_inconclusive=True)

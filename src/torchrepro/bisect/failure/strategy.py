"""Choose where to probe a failing test, cheapest evidence first. This does no I/O: a `Prober` runs the probes.

1. Compare the two ends on their own images.
2. Narrow the range over the stored images or wheels in between.
3. Swap the ends: the good Python on the bad binaries shows which of the two broke. If it was Python, search the Python
   commits on those binaries. Such mixed probes give a suspect and never a culprit, since a Python commit may have added
   a path that a later native commit switched on.
4. Search exact points, each on binaries with its own build inputs, compiling where need be. A native commit that stands
   out is first undone on the bad end.

All of this only guides, and so do stored verdicts. Whatever names a commit is then proved by `search/proof.py`, and
`lasting.py` follows its break to the bad end. A proof that goes badly sends the search on, with those runs. If stored
verdicts had a say, they are dropped and the search starts over, with the builds that it has.

Since a wrong guess cannot become an answer, the first pass takes the test to be steady and runs each point once. If
that proves nothing, the second weighs every run. Nothing is compiled on the word of the first.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, pairwise
from math import inf

from torchrepro.answers.verdicts import Verdict
from torchrepro.bisect.commits.points import Point, Prober, commits_between, ever_fails, exact, image
from torchrepro.bisect.failure.lasting import SURE_OF_A_FIX, Break, NeedsCompile, last_passing, spread_over
from torchrepro.bisect.failure.priors import ENDS_ALIKE, TOOLCHAIN, axis_along, guided, standing_out
from torchrepro.search.evidence import Axis, Evidence
from torchrepro.search.posterior import Belief, Tally, disagree
from torchrepro.search.proof import Proof

_FAILURES_IN_A_ROW = 12  # On the good end, before the test is called already failing and not flaky.
# Runs of the bad end before the second pass. A test that fails half the time looks steady after these once in 16.
_FAILURES_TO_START = 5
_MOST_RECORDED = 2  # How many of those may come from records. This host may be less steady.
_AS_IF_STEADY = (Tally(good=30), Tally(bad=30))
# While the test is steady, these stages stop at less than certainty, and the runs of later stages add to theirs.
_SURE_OF_THE_ENDS = 0.8
_SURE_OF_A_SWAP = 0.9
_SURE_OF_A_GUESS = 0.8
_SURE_TO_COMPILE = 0.99
_DOUBTFUL = 0.3  # A proof is broken off once all runs together make its claim less likely than this.
_MOST_DOUBTS = 8  # After so many, a proof runs to its end.
_MISLED = 0.05  # How often mixed probes are taken to point away from the culprit.
_MISLED_AT_FIRST = 0.003  # The same, where they only choose what to compile.
_CHEAP = 35.0  # In test runs. A pull costs less, and installing a wheel more.
_PYTHON_CAUSED_IT = "A Python change caused it, so the search needs no compile."


@dataclass(frozen=True)
class Answer:
    """What a search found, in positions of its range."""

    verdict: Verdict
    commits: Sequence[int] = ()
    evidence: Sequence[Point] = ()
    certainty: float | None = None
    is_unproved: bool = False  # A range that the time left as it was, or the place that a proof did not bear out.
    first_break: int | None = None  # Of a range: the commit that broke the test, and whose break may not have lasted.
    unfollowed: int | None = None  # Of a range: the same, where only the budget kept it from being checked.


class Investigation:
    """One test's search between the positions `low` and `high`. Call `without_compiling`, and then `exactly`."""

    def __init__(self, prober: Prober, low: int = 0) -> None:
        self.prober, self.proof = prober, Proof(prober)
        self.ends_differ = False
        self._first, self._last = low, len(prober.native) - 1
        self._ends: tuple[Point, ...] = ()
        self._is_first_pass = False
        self._false_fixes: set[Point] = set()
        before, after = prober.recorded
        # `_now` counts only new runs. `_guide` counts stored ones too.
        self._now = Evidence(prober, recorded=(before, replace(after, bad=min(after.bad, _MOST_RECORDED))))
        self._reset(remembers=True)

    def _reset(self, remembers: bool) -> None:
        """Forget every conclusion. The runs stay."""
        self.low, self.high = self._first, self._last
        self.suspect: Answer | None = None
        self._image_low = 0  # `low` moves to a test's arrival, or past a break that did not last. This has an image.
        self._favoured: set[int] = set()  # The commits that the mixed probes point to.
        self._fixes: list[tuple[Point, int, int]] = []  # Where a flaky break ended, and `low` and `high` until then.
        self._guide = replace(self._now, remembers=remembers)

    @property
    def start(self) -> Point:
        """The good end of what is left."""
        return image(self.low) if self.low == self._image_low else self.exact(self.low)

    @property
    def follows_binaries(self) -> bool:
        """Whether swapping the ends has cleared the Python commits."""
        return TOOLCHAIN in self._favoured

    def without_compiling(self) -> Answer | None:
        """Search as far as existing binaries allow. Returns None if a compile is needed, and may leave a `suspect`."""
        if answer := self._run_ends():
            return answer
        if self._may_guess():
            answer = self._first_pass()
            if answer or self.suspect:
                return answer
        return self._compare_ends() or self._search_at_hand()

    def _may_guess(self) -> bool:
        """Whether the test looks steady, and a wrong guess costs only runs. An image in between takes a download."""
        good, bad = map(self.prober.seen, self._ends)
        is_steady = self._now.is_steady and not (good.bad or bad.good)
        return is_steady and all(commit <= self.low for commit in self.prober.stored())

    def _first_pass(self) -> Answer | None:
        self._guide, self._is_first_pass = replace(self._guide, recorded=_AS_IF_STEADY, answered=[]), True
        try:
            answer = self._search_at_hand()
        finally:
            self._guide, self._is_first_pass = replace(self._now, remembers=True), False
        if not (answer or self.suspect):
            self._reset(remembers=True)
        return answer

    def _search_at_hand(self) -> Answer | None:
        self._narrow()
        if self._favoured and all(map(self._takes_a_compile, self._favoured)):
            return None
        return self._locate(may_compile=False)

    def _narrow(self) -> None:
        self._narrow_over_images()
        if self._native_after(self.low):
            self._swap_ends()

    def _takes_a_compile(self, commit: int) -> bool:
        return commit == TOOLCHAIN or self.exact(commit - 1).is_compiled or self.exact(commit).is_compiled

    def _native_after(self, commit: int) -> list[int]:
        return [later for later in range(commit + 1, self.high + 1) if self.prober.native[later]]

    def _run_ends(self) -> Answer | None:
        """Run the bad end until it fails, and the good end once. Returns the final answer if either cannot be used."""
        prober, bad = self.prober, image(self.high)
        self._ends = (bad,)  # Looking at the good end may build it, so that waits until the bad one has failed.
        if not ever_fails(prober, bad):
            return self._checked_against_stored(Answer("not-reproduced", evidence=[bad]))
        good = self.start
        self._ends = (good, bad)
        swap = Point(self.low, self.high)  # It is most likely needed next.
        if prober.lanes > 1 and not prober.seen(good).runs and self._native_after(self.low) and self._may_guess():
            prober.run_all([good, swap])
        while not prober.seen(good).telling:
            if prober.seen(good).is_untestable:
                return self._checked_against_stored(Answer("inconclusive", evidence=self._ends))
            prober.run(good)
        return self._checked_against_stored(None)

    def _checked_against_stored(self, answer: Answer | None) -> Answer | None:
        if any(disagree(self.prober.remembered(end), self.prober.seen(end)) for end in self._ends):
            self.prober.forget()
        return answer

    def _compare_ends(self) -> Answer | None:
        """Returns None if the test fails more often on the bad end, and else the final answer."""
        bad = image(self._last)
        while True:
            known = self.prober.seen(bad) + self._now.recorded[1]
            if known.runs >= _FAILURES_TO_START or known.good:
                break
            self.prober.run_all([bad] * min(self.prober.lanes, _FAILURES_TO_START - known.runs))
        return self._checked_against_stored(self._unless_ends_differ(_SURE_OF_THE_ENDS))

    def _unless_ends_differ(self, certainty: float) -> Answer | None:
        ends = self._ends
        axis = Axis(ends, no_change=ENDS_ALIKE)
        found = self._now.locate(axis, certainty)
        if found is None:
            return self._unchanged(ends, self._now.belief(axis))
        if not found.is_proved:
            return Answer("inconclusive", evidence=ends)
        self.ends_differ = True
        return None

    def _unchanged(self, line: Sequence[Point], belief: Belief) -> Answer:
        """Tell a flaky test from one that always fails, where the failure rate is the same all along the line."""

        def has_passed() -> bool:
            return any(self.prober.seen(point).good for point in line)

        # A flaky test can fail a few times in a row.
        while not has_passed() and self.prober.seen(line[0]).runs < _FAILURES_IN_A_ROW:
            self.prober.run_all([line[0]] * self.prober.lanes)
        return Answer("flaky" if has_passed() else "already-failing", (), (line[0], line[-1]), belief.chance[0])

    def _narrow_over_images(self) -> None:
        inner = [image(commit) for commit in self.prober.stored() if commit > self.low]
        if not inner:
            return
        self.prober.explain(f"Trying the images or wheels in between first ({len(inner)} in all).")
        line = [self.start, *inner, image(self.high)]
        while True:
            found = self._guide.locate(axis_along(self.prober.prior, line))
            if found is None:
                return
            before, after = found.before, found.after
            later = self._may_be_fixed(commits_between(before, after), line[line.index(after) :])
            fixed = last_passing(self._now, later)
            if fixed is None:
                break
            line = line[line.index(fixed) :]
        self.low, self.high = before.python, after.python
        if before == image(self.low):
            self._image_low = self.low

    def _may_be_fixed(self, commits: range, later: Sequence[Point]) -> list[Point]:
        """Pick the images to check for a fix that did not last: each that costs little, or that follows a revert."""
        reverts = self.prober.reverts(commits)
        return [
            point
            for before, point in pairwise(later[:-1])
            if self.prober.cost(point) < _CHEAP or any(at in commits_between(before, point) for at in reverts)
        ]

    def _swap_ends(self) -> None:
        """Learn whether Python or the binaries broke, and search Python on binaries that exist. This only guides."""
        old_binaries, new_binaries = self._image_low, self.high
        old_python_fails = self._guide.fails(Point(self.low, new_binaries), _SURE_OF_A_SWAP)
        new_python_fails = None
        if old_python_fails is None:  # Where one swap cannot be tested, the other has to do.
            new_python_fails = self._guide.fails(Point(self.high, old_binaries), _SURE_OF_A_SWAP)
        if old_python_fails is False or new_python_fails:
            self.prober.explain(_PYTHON_CAUSED_IT)
            self._favoured = set(self._search_python(old_binaries if new_python_fails else new_binaries))
        elif old_python_fails or new_python_fails is False:
            if not self._is_first_pass:  # The second says it, if it agrees.
                self.prober.explain("A C++ change or a dependency caused it.")
            self._favoured = {TOOLCHAIN, *self._native_after(self.low)}

    def _search_python(self, binaries: int) -> range:
        """Search each commit's Python on one commit's binaries. It sets `suspect` if undoing the result fixes it."""
        prober, first = self.prober, self.low
        while True:
            line = [Point(commit, binaries) for commit in range(first, self.high + 1)]
            boundary = self._guide.locate(axis_along(prober.prior, line), _SURE_OF_A_GUESS)
            found = commits_between(boundary.before, boundary.after) if boundary else range(0)
            if not (boundary and boundary.is_proved):
                return found
            commit, was_steady = found[0], self._guide.is_steady
            pair = self._without_and_with(commit)
            # Where the commit's own points are at hand, they are proved instead.
            if pair and was_steady and self._takes_a_compile(commit):
                self._proves(*pair)
            if self._is_first_pass and pair and any(prober.seen(point).is_mixed for point in pair):
                return range(0)
            still_fails = self._now.fails(pair[0], SURE_OF_A_FIX) if pair else None
            if was_steady and not self._guide.is_steady:  # So the guess was made on too few runs.
                continue
            if self._is_first_pass and still_fails:
                return range(0)
            # Undoing a commit also undoes its reland, so a pass without it does not rule out a revert.
            later = spread_over(range(commit + 1, self._last)) if still_fails else prober.related(commit)
            points = [Point(at, binaries if at < self.high else self._last) for at in later if at < self._last]
            fixed = last_passing(self._now, points)
            if fixed is None:
                break
            first, binaries, self.high = fixed.python, fixed.binaries, max(self.high, fixed.binaries)
        if pair and still_fails is False and self._takes_a_compile(commit) and self._proves(*pair):
            self.suspect = Answer("suspect", found, pair[::-1], self.proof.confidence(*pair))
        return found

    def _without_and_with(self, commit: int) -> tuple[Point, Point] | None:
        """Pick the bad end with a commit's Python undone, and as it is. On a conflict, the first bad image will do."""
        at = next((at for at in (self._last, self.high) if self.prober.may_undo(commit, at)), None)
        # Undoing a change to the test itself says nothing of the code.
        return None if at is None or self.prober.changes_test(commit) else (Point(at, at, undone=commit), image(at))

    def _proves(self, good: Point, bad: Point, axis: Axis[Point] | None = None, may_doubt: bool = True) -> bool:
        """Prove that the test fails more often at `bad`. It stops early if the runs along `axis` speak against that."""
        axis = axis or Axis([good, bad], no_change=ENDS_ALIKE)
        steps = range(axis.points.index(good) + 1, axis.points.index(bad) + 1)

        def is_doubted() -> bool:
            if self._is_first_pass and (self.prober.seen(good).bad or self.prober.seen(bad).good):
                return True
            return may_doubt and self._guide.belief(axis).chance_of(steps) < _DOUBTFUL

        if not self.proof.shows(good, bad, is_doubted):
            return False
        self._now.answered.append(Axis([good, bad]))
        self.ends_differ = True
        return True

    def exact(self, commit: int) -> Point:
        """Find the point that has a commit's own Python and build inputs."""
        low, high = self._image_low, self.high if commit <= self.high else self._last
        return exact(commit, self.prober.native, low, high, lambda: self.prober.same_toolchain(low, high))

    def _exact_line(self) -> list[Point]:
        line = [self.exact(commit) for commit in range(self.low, self.high + 1)]
        if self.low != self._image_low:
            return line
        if self.prober.same_toolchain(self.low, self.high):
            return [image(self.low), *line[1:]]
        return [image(self.low), *line]  # The good commit twice: the first step changes only the toolchain.

    def exactly(self) -> Answer:
        """Search exact points for the answer, compiling as far as the budget allows."""
        if not self.suspect and (alike := self._unless_ends_differ(_SURE_TO_COMPILE)):
            return alike
        is_python = self._favoured and not self.follows_binaries
        if is_python and self._guide.fails(Point(self.high, self._image_low), _SURE_OF_A_SWAP) is False:
            self._favoured.update(self._native_after(min(self._favoured)))  # One may have switched the Python on.
        self._try_likeliest_native()
        answer = self._locate(may_compile=True)
        assert answer
        return answer

    @property
    def likeliest_native(self) -> int | None:
        """The native commit that stands out, once the binaries are known to hold the break."""
        return standing_out(self.prober.prior, self._native_after(self.low)) if self.follows_binaries else None

    def _try_likeliest_native(self) -> None:
        """Undo that commit on the bad end, and if this fixes the test, go straight to its proof.

        Its break has to be followed there in any case. That rebuilds least now, while the tree is still at the bad end.
        """
        prober, commit, last = self.prober, self.likeliest_native, self._last
        if commit is None or not self._native_after(commit) or not prober.may_revert(commit, last):
            return
        without_it = Point(last, last, built_like=last, reverted=commit)
        if self._now.fails(without_it, _SURE_OF_A_SWAP) is not False:
            return
        self._favoured = {commit}
        before, after = self.exact(commit - 1), self.exact(commit)
        if self._guide.is_steady and prober.set_up(after) and prober.set_up(before):
            self._proves(before, after)

    def _locate(self, may_compile: bool) -> Answer | None:
        """Place the break with exact probes alone, and prove it. Returns None to leave that to a later pass."""
        for attempt in count():
            line = self._exact_line()
            axis = axis_along(self.prober.prior, line, may_compile)
            if self._guide.is_steady:
                axis = guided(axis, self._favoured, _MISLED)
            elif self._favoured:  # The mixed probes choose where to start, and then the plain prior has to agree.
                self._guide.locate(guided(axis, self._favoured, _MISLED_AT_FIRST))
            found = self._guide.locate(axis, _SURE_OF_A_GUESS)
            if found and not (found.is_proved or may_compile):
                return None
            pair = (found.before, found.after) if found else (line[0], line[-1])
            if inf in map(self.prober.cost, pair):
                pair = line[0], line[-1]
            commits = commits_between(*pair)
            if found and not found.is_proved and self.suspect and self.suspect.commits[0] in commits:
                return self.suspect
            if found and self._proves(*pair, axis, attempt < _MOST_DOUBTS) and self._is_still_hidden(commits):
                try:
                    answer = self._answer_at(*pair, may_compile)
                except NeedsCompile:
                    unchecked = Answer("range", range(commits[0], self._last + 1), pair, unfollowed=commits[-1])
                    return unchecked if may_compile else None
                if answer:
                    return answer
            elif self._is_first_pass:
                return None
            elif self._last_fix_was_luck():
                self.prober.explain("The test fails at that commit too, so the search goes back to the earlier break.")
                _, self.low, self.high = self._fixes.pop()
            elif self._guide.has_remembered:
                self.prober.forget()
                self._reset(remembers=False)
                self._narrow()
            elif found is None:
                return self._unchanged(line, self._guide.belief(axis))
            elif self.proof.has_refuted(*pair):
                self.suspect = None
                is_flaky = any(self.prober.seen(point).is_mixed for point in (*pair, *self._ends))
                return Answer("flaky" if is_flaky else "inconclusive", (), pair, is_unproved=True)
        raise AssertionError

    def _last_fix_was_luck(self) -> bool:
        """Whether the test has since failed where it seemed fixed. Among many points, a flaky one passes at some."""
        if not self._fixes or (fixed := self._fixes[-1][0]) in self._false_fixes:
            return False
        if self.prober.seen(fixed).bad and self._now.fails(fixed, SURE_OF_A_FIX):
            self._false_fixes.add(fixed)  # Each is taken back once, so the search ends.
        return fixed in self._false_fixes

    def _is_still_hidden(self, commits: range) -> bool:
        """Whether what stored verdicts call untestable inside a range still is."""
        untestable = [point for point in map(self.exact, commits[:-1]) if self._is_stored_as_untestable(point)]
        # One cause hides a row of commits, so its first and last stand for it.
        return all(self._now.fails(point) is None for point in (*untestable[:1], *untestable[-1:]))

    def _is_stored_as_untestable(self, point: Point) -> bool:
        return self._guide.remembers and self.prober.remembered(point).is_untestable

    def _answer_at(self, before: Point, after: Point, may_compile: bool) -> Answer | None:
        """Make the answer for a proved change. Returns None if it did not last, and then the search goes on."""
        commits, confidence = commits_between(before, after), self.proof.confidence(before, after)
        if not commits:
            return Answer("environment", (), (before, after), confidence)
        line = self._exact_line()
        made = self.break_of(after.python, may_compile)
        is_one = line.index(after) - line.index(before) == 1
        fixed = made.follow() if is_one else made.fixed_at_hand()
        if fixed is None:
            return (
                Answer("culprit", commits, (before, after), confidence)
                if is_one
                else Answer("range", commits, (before, after))
            )
        if isinstance(fixed, range):
            self.suspect = None
            return Answer("range", fixed, (before, after), first_break=after.python)
        self.prober.explain("A later commit fixed that break, so the search goes on from there.")
        # A pass after a steady break is never luck. If the test fails there later, an outage is likelier.
        is_flaky = any(self.prober.seen(point).good for point in (after, image(self._last)))
        self._fixes = [*self._fixes, (fixed, self.low, self.high)] if is_flaky else []
        self.low, self._favoured = fixed.python, set()
        if fixed.python >= self.high:
            self.high = self._last
        if self.suspect and self.suspect.commits[0] <= self.low:
            self.suspect = None
        return None

    def break_of(self, commit: int, may_compile: bool) -> Break:
        return Break(self.prober, self._now, self.exact, commit, self.high, may_compile)

    def confirm(self, other: "Investigation", answer: Answer) -> Answer | None:
        """Prove another test's culprit or suspect for this test, on the images at hand. Returns None if that fails."""
        self.low, self.high, self._image_low = other.low, other.high, other._image_low
        prober, commit, is_suspect = self.prober, answer.commits[0], answer.verdict == "suspect"
        before, after = answer.evidence[::-1] if is_suspect else answer.evidence
        if is_suspect and self._without_and_with(commit) != (before, after):
            return None
        if not all(map(prober.is_at_hand, (before, after))) or not ever_fails(prober, image(self._last), 1):
            return None
        if not self._proves(before, after):
            return None
        answer = replace(answer, certainty=self.proof.confidence(before, after))
        if is_suspect:
            self.suspect = answer
            return answer
        try:
            return None if self.break_of(commit, may_compile=False).follow() else answer
        except NeedsCompile:
            return None

    def so_far(self) -> Answer:
        """Give the range that is left, running nothing. Nothing has proved it, and the answer says so."""
        if not self.ends_differ:
            return Answer("inconclusive", range(self.low + 1, self.high + 1))
        axis = axis_along(self.prober.prior, self._exact_line())
        before, after = axis.around(self._guide.belief(axis).candidates())
        commits = commits_between(before, after)
        return Answer("range", commits, (before, after), is_unproved=True)

    def best(self, answer: Answer) -> Answer:
        """Prefer the suspect to a range that holds it."""
        if self.suspect and answer.verdict == "range" and self.suspect.commits[0] in answer.commits:
            return self.suspect
        return answer

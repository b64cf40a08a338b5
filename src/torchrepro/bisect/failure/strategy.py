"""Choose where to probe a failing test, cheapest evidence first. This does no I/O: a `Prober` runs the probes.

1. Compare the two ends on their own images.
2. Narrow the range over the stored images or wheels in between.
3. Swap the ends: the good Python on the bad binaries shows which of the two broke. If it was Python, search the Python
   commits on those binaries. Such mixed probes give a suspect and never a culprit, since a Python commit may have added
   a path that a later native commit switched on.
4. Search exact points, each on binaries with its own build inputs, compiling where need be.

The break must last to the bad end. Later commits that revert the culprit or touch its files are tried, and if one
passes, the search goes on from there. So a reland is blamed for its second landing. A native break that is fixed in
other files and then made again can be missed, and the first break is then named.

Stored verdicts only guide. The ends are compared on new runs, and so is a place that stored verdicts led to. If the new
runs disagree, the stored ones are dropped and the search starts over, with the builds that it has.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import inf

from torchrepro.answers.verdicts import VERDICTS, Verdict
from torchrepro.bisect.commits.points import Point, Prober, commits_between, ever_fails, ever_passes, exact, image
from torchrepro.bisect.failure.priors import ENDS_ALIKE, TOOLCHAIN, axis_along, guided
from torchrepro.search.evidence import Axis, Evidence
from torchrepro.search.posterior import CERTAIN, Belief, disagree

_FAILURES_IN_A_ROW = 12  # On the good end, before the test is called already failing and not flaky.
# Runs of the bad end before all else. A test that fails half the time looks steady after these once in 16.
_FAILURES_TO_START = 5
_MOST_RECORDED = 2  # How many of those may come from records. This host may be less steady.
# While the test is steady, these stages stop at less than certainty, and the runs of later stages add to theirs.
_SURE_OF_THE_ENDS = 0.8
_SURE_OF_A_SWAP = 0.9
_SURE_OF_A_GUESS = 0.8
_SURE_OF_A_FIX = 0.95
_SURE_TO_COMPILE = 0.99
_MISLED = 0.05  # How often mixed probes are taken to point away from the culprit, in a proof.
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
    rests_on_stored: bool = False


class Investigation:
    """One test's search between the positions `low` and `high`. Call `without_compiling`, and then `exactly`."""

    def __init__(self, prober: Prober, low: int = 0, may_confirm: bool = True) -> None:
        self.prober = prober
        self._sure_of_a_fix = _SURE_OF_A_FIX if may_confirm else CERTAIN  # A suspect may be the last word.
        self.ends_differ = False
        self._first = low
        self._ends: tuple[Point, ...] = ()
        before, after = prober.recorded
        # `_proof` counts only new runs. `_guide` counts stored ones too.
        self._proof = Evidence(prober, recorded=(before, replace(after, bad=min(after.bad, _MOST_RECORDED))))
        self._reset(remembers=True)

    def _reset(self, remembers: bool) -> None:
        """Forget every conclusion that stored verdicts may have influenced."""
        self.low, self.high = self._first, len(self.prober.native) - 1
        self.suspect: Answer | None = None
        self._image_low = 0  # `low` moves to a test's arrival, or past a break that did not last. This has an image.
        self._favoured: set[int] = set()  # The commits that the mixed probes point to.
        self._guide = replace(self._proof, remembers=remembers)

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
        answer = self._compare_ends()
        if any(disagree(self.prober.remembered(end), self.prober.seen(end)) for end in self._ends):
            self.prober.forget()
        if answer:
            return answer
        self._narrow()
        if self._favoured and all(map(self._takes_a_compile, self._favoured)):
            return None
        answer = self.exactly(may_compile=False)
        return None if answer.verdict == "range" else answer

    def _narrow(self) -> None:
        self._narrow_over_images()
        if self._native_after(self.low):
            self._swap_ends()

    def _takes_a_compile(self, commit: int) -> bool:
        return commit == TOOLCHAIN or self.exact(commit - 1).is_compiled or self.exact(commit).is_compiled

    def _native_after(self, commit: int) -> list[int]:
        return [later for later in range(commit + 1, self.high + 1) if self.prober.native[later]]

    def _related(self, commit: int) -> list[int]:
        return [later for later in self.prober.related(commit) if later < self.high]

    def _fails(self, point: Point) -> bool | None:
        return self._proof.fails(point)

    def _last_passing(self, points: Sequence[Point]) -> Point | None:
        return next((point for point in reversed(points) if self._fails(point) is False), None)

    def _without(self, commit: int) -> Point:
        return Point(self.high, self.high, undone=commit)

    def _fails_without(self, commit: int) -> bool | None:
        """Whether the bad end still fails with this commit undone. None if that cannot be tried."""
        if self.prober.changes_test(commit) or not self.prober.may_undo(commit, self.high):
            return None
        return self._proof.fails(self._without(commit), self._sure_of_a_fix)

    def _compare_ends(self) -> Answer | None:
        """Run both ends. Returns None if the test fails more often on the bad one, and else the final answer."""
        bad = image(self.high)
        self._ends = (bad,)  # Looking at the good end may build it, so that waits until the bad one has failed.
        if not ever_fails(self.prober, bad):
            return Answer("not-reproduced", evidence=[bad])
        while True:
            known = self.prober.seen(bad) + self._proof.recorded[1]
            if known.runs >= _FAILURES_TO_START or known.good:
                break
            self.prober.run(bad)
        good = self.start
        ends = self._ends = (good, bad)
        while not self.prober.seen(good).telling:
            if self.prober.seen(good).is_untestable:
                return Answer("inconclusive", evidence=ends)
            self.prober.run(good)
        return self._unless_ends_differ(_SURE_OF_THE_ENDS)

    def _unless_ends_differ(self, certainty: float) -> Answer | None:
        ends = self._ends
        axis = Axis(ends, no_change=ENDS_ALIKE)
        found = self._proof.locate(axis, certainty)
        if found is None:
            return self._unchanged(ends, self._proof.belief(axis))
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
            self.prober.run(line[0])
        return Answer("flaky" if has_passed() else "already-failing", (), (line[0], line[-1]), belief.chance[0])

    def _narrow_over_images(self) -> None:
        inner = [image(commit) for commit in self.prober.stored() if commit > self.low]
        if not inner:
            return
        self.prober.explain(f"Trying the images or wheels in between first, of which there are {len(inner)}.")
        line = [self.start, *inner, image(self.high)]
        while True:
            found = self._guide.locate(axis_along(self.prober.prior, line))
            if found is None:
                return
            before, after = found.before, found.after
            fixed = self._last_passing(self._may_be_fixed(commits_between(before, after), line[line.index(after) :]))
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
        if not old_python_fails:
            new_python_fails = self._guide.fails(Point(self.high, old_binaries), _SURE_OF_A_SWAP)
        # A pass clears its Python or its binaries. Where one swap cannot be tested, the other has to do.
        if old_python_fails is False:
            self.prober.explain(_PYTHON_CAUSED_IT)
            self._favour_python(new_binaries, needs_new_binaries=new_python_fails is False)
        elif old_python_fails is None and new_python_fails:
            self.prober.explain(_PYTHON_CAUSED_IT)
            self._favour_python(old_binaries, needs_new_binaries=False)
        elif old_python_fails or new_python_fails is False:
            self.prober.explain("A C++ change or a dependency caused it.")
            self._favoured = {TOOLCHAIN, *self._native_after(self.low)}

    def _favour_python(self, binaries: int, needs_new_binaries: bool) -> None:
        if found := self._search_python(binaries):
            self._favoured = set(found)
            if needs_new_binaries:  # A later native commit may have switched its path on.
                self._favoured.update(self._native_after(found[0]))

    def _search_python(self, binaries: int) -> range | None:
        """Search each commit's Python on one commit's binaries. It sets `suspect` if undoing the result fixes it."""
        line = [Point(commit, binaries) for commit in range(self.low, self.high + 1)]
        while True:
            boundary = self._guide.locate(axis_along(self.prober.prior, line), _SURE_OF_A_GUESS)
            if boundary is None:
                return None
            found = commits_between(boundary.before, boundary.after)
            if not boundary.is_proved:
                return found
            commit = found[0]
            was_steady, still_fails = self._guide.is_steady, self._fails_without(commit)
            if was_steady and not self._guide.is_steady:  # So the guess was made on too few runs.
                continue
            # Undoing a commit also undoes its reland, so a pass without it does not rule out a revert.
            later = range(commit + 1, self.high) if still_fails else self._related(commit)
            fixed = self._last_passing([Point(at, binaries) for at in later])
            if fixed is None:
                break
            line = line[line.index(fixed) :]
        # A pass without it means nothing unless that image still fails, which only stored verdicts may have said.
        if still_fails is False and (not self._guide.has_remembered or self._fails(image(self.high))):
            self.suspect = Answer("suspect", found, (image(self.high), self._without(commit)))
        return found

    def exact(self, commit: int) -> Point:
        """Find the point that has a commit's own Python and build inputs."""
        low, high = self._image_low, self.high
        return exact(commit, self.prober.native, low, high, lambda: self.prober.same_toolchain(low, high))

    def _exact_line(self) -> list[Point]:
        line = [self.exact(commit) for commit in range(self.low, self.high + 1)]
        if self.low != self._image_low:
            return line
        if self.prober.same_toolchain(self.low, self.high):
            return [image(self.low), *line[1:]]
        return [image(self.low), *line]  # The good commit twice: the first step changes only the toolchain.

    def exactly(self, may_compile: bool = True) -> Answer:
        """Search exact points for the answer, and prove it on new runs."""
        if may_compile and not self.suspect:
            alike = self._unless_ends_differ(_SURE_TO_COMPILE)
            if alike:
                return alike
        answer = self._locate(may_compile)
        if answer.verdict == "range" and not may_compile:  # The search goes on with compiles, so this is no answer yet.
            return answer
        return self._guide.verified(answer, self._proved_now, lambda: self._start_over(may_compile))

    def _start_over(self, may_compile: bool) -> Answer:
        self.prober.forget()
        self._reset(remembers=False)
        self._narrow()
        return self._locate(may_compile)

    def _proved_now(self, answer: Answer) -> Answer | None:
        """Give the same answer from new runs alone, or None if they do not bear it out."""
        before, after = answer.evidence
        if answer.verdict == "range":
            return answer if self._range_holds(before, after) else None
        if not VERDICTS[answer.verdict].is_proved:  # It found no rise, yet the ends differ now.
            return None
        good, bad = self._ends
        line = list(dict.fromkeys([good, before, after, bad]))  # The break is earlier, here or later.
        found = self._proof.locate(Axis(line))
        if not (found and found.is_proved and found.after == after):
            return None
        return replace(answer, certainty=min(found.certainty, answer.certainty or 1.0))

    def _range_holds(self, before: Point, after: Point) -> bool:
        """Whether a range's borders are on their sides, and what could not be tested between them still cannot."""
        if self.prober.remembered(before).runs and self._fails(before) is not False:
            return False
        if self.prober.remembered(after).runs and not self._fails(after):
            return False
        inner = [self.exact(commit) for commit in range(before.python + 1, after.python)]
        untestable = [point for point in inner if self.prober.remembered(point).is_untestable]
        # One cause hides a row of commits, so its first and last stand for it.
        return all(self._fails(point) is None for point in (*untestable[:1], *untestable[-1:]))

    def _locate(self, may_compile: bool) -> Answer:
        """Place the break with exact probes alone. A commit is named only when it and its parent have been run."""
        while True:
            line = self._exact_line()
            axis = axis_along(self.prober.prior, line, may_compile)
            if self._guide.is_steady:
                axis = guided(axis, self._favoured, _MISLED)
            elif self._favoured:  # The mixed probes choose where to start, and then the plain prior has to agree.
                self._guide.locate(guided(axis, self._favoured, _MISLED_AT_FIRST))
            found = self._guide.locate(axis)
            if found is None:
                return self._unchanged(line, self._guide.belief(axis))
            before, after, certainty = found.before, found.after, found.certainty
            commits = commits_between(before, after)
            if not found.is_proved:
                return Answer("range", commits, (before, after))
            if not commits:
                return Answer("environment", (), (before, after), certainty)
            beyond = self._places_beyond(after.python)
            later = [*self._places_of_a_fix(after.python), *beyond]
            untried = [point for point in later if not self._guide.tally(point).runs]
            closed = {*axis.closed, *(point for point in beyond if point.is_compiled and not may_compile)}
            if any(point in closed or self.prober.cost(point) == inf for point in untried):
                return Answer("range", range(after.python, self.high + 1), (before, after))
            fixed = self._last_passing(later)
            if fixed is None:
                return Answer("culprit", commits, (before, after), certainty)
            self.prober.explain("A later commit fixed that break, so the search goes on from there.")
            self.low, self._favoured = fixed.python, set()
            if fixed in beyond:
                self.high, self.suspect = len(self.prober.native) - 1, None

    def _places_of_a_fix(self, commit: int) -> list[Point]:
        """List the later points at which a commit's break may have been fixed."""
        still_fails = None if self.prober.native[commit] else self._fails_without(commit)
        places = set(self._related(commit))
        if still_fails is False:  # It is there at the bad end, but it may have been reverted and relanded.
            places = {at for at in sorted(places) if not self._fails(Point(at, self.high))}
        elif still_fails:  # Something else breaks the bad end, so every commit that takes no compile is tried.
            places.update(at for at in range(commit + 1, self.high) if not self.exact(at).is_compiled)
        return [self.exact(at) for at in sorted(places)]

    def _places_beyond(self, commit: int) -> list[Point]:
        """List such points past `high`. Between two images that fail, a break may have been fixed and made again."""
        prober, low, last = self.prober, self._image_low, len(self.prober.native) - 1
        later = [at for at in prober.related(commit) if self.high < at < last]
        points = [exact(at, prober.native, low, last, lambda: prober.same_toolchain(low, last)) for at in later]
        reverts = prober.reverts(range(commit, commit + 1))
        return [point for point in points if point.python in reverts or not point.is_compiled]

    def confirm(self, other: "Investigation", answer: Answer) -> Answer | None:
        """Prove another test's culprit or suspect for this test, on the images at hand. Returns None if that fails."""
        self.low, self.high, self._image_low = other.low, other.high, other._image_low
        commit, is_suspect = answer.commits[0], answer.verdict == "suspect"
        before, after = answer.evidence[::-1] if is_suspect else answer.evidence
        if (is_suspect and not self.prober.may_undo(commit, self.high)) or not self._are_at_hand(before, after):
            return None
        failing = (image(len(self.prober.native) - 1), image(self.high), after)
        if not (all(ever_fails(self.prober, point, 1) for point in failing) and ever_passes(self.prober, before, 1)):
            return None
        found = self._proof.locate(Axis([before, after], no_change=ENDS_ALIKE))
        if not (found and found.is_proved):
            return None
        if is_suspect:
            self.suspect = answer
            return answer
        later = [*self._places_of_a_fix(commit), *self._places_beyond(commit)]
        if not self._are_at_hand(*later) or self._last_passing(later):
            return None
        return replace(answer, certainty=found.certainty)

    def _are_at_hand(self, *points: Point) -> bool:
        return all(self.prober.cost(point) < _CHEAP for point in points)

    def so_far(self) -> Answer:
        """Give the range that is left, running nothing. Stored verdicts count here, and the answer says so."""
        if not self.ends_differ:
            return Answer("inconclusive", range(self.low + 1, self.high + 1))
        axis = axis_along(self.prober.prior, self._exact_line())
        before, after = axis.around(self._guide.belief(axis).candidates())
        commits = commits_between(before, after)
        return Answer("range", commits, (before, after), rests_on_stored=self._guide.has_remembered)

    def best(self, answer: Answer) -> Answer:
        """Prefer the suspect to a range that holds it."""
        if self.suspect and answer.verdict == "range" and self.suspect.commits[0] in answer.commits:
            return self.suspect
        return answer

"""The order of a bisection, cheapest evidence first. It touches nothing itself: a `Prober` runs the probes.

Stored verdicts say where to look, and nothing more. The ends are compared on runs that are made now, and a place that
stored verdicts led to is proved again on such runs. If that fails, they are dropped and the search starts over.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Literal

from torchrepro.bisect.evidence import TOOLCHAIN, Evidence, even_prior, points_around, prior_along
from torchrepro.bisect.points import Point, Prober, commits_between, ever_fails, image
from torchrepro.bisect.search import Belief, NoRise, Rise, believe, disagree

Verdict = Literal[
    "culprit",
    "suspect",
    "range",
    "flaky",
    "environment",
    "already-failing",
    "not-reproduced",
    "new-test",
    "inconclusive",
]
_FAILURES_IN_A_ROW = 12
_PRIOR_OF_THE_ENDS = (0.3, 0.7)  # That they are alike, and that they differ.


@dataclass(frozen=True)
class Answer:
    verdict: Verdict
    commits: Sequence[int] = ()
    evidence: Sequence[Point] = ()
    certainty: float | None = None
    rests_on_stored: bool = False


class Investigation:
    def __init__(self, prober: Prober, low: int = 0) -> None:
        self.prober = prober
        self.ends_differ = False
        self._first = low
        self._ends: tuple[Point, ...] = ()
        self._rates = (0.0, 1.0)  # Of failure, before and after the break.
        self._proof = Evidence(prober)
        self._reset(remembers=True)

    def _reset(self, remembers: bool) -> None:
        """All that stored verdicts may have had a say in."""
        self.low, self.high = self._first, len(self.prober.native) - 1
        self.suspect: Answer | None = None
        self._image_low = 0  # `low` moves to a test's arrival, or past a break that did not last. This has an image.
        self._favoured: set[int] = set()  # The commits that the mixed probes point to.
        self._steering = Evidence(self.prober, remembers)

    @property
    def start(self) -> Point:
        """The good end of what is left."""
        return image(self.low) if self.low == self._image_low else self.exact(self.low)

    def without_compiling(self) -> Answer | None:
        """None if it takes a compile to say more. There may be a suspect by then."""
        answer = self._compare_ends()
        if any(disagree(self.prober.remembered(end), self.prober.seen(end)) for end in self._ends):
            self.prober.forget()
        if answer:
            return answer
        self._narrow()
        answer = self.exactly(may_compile=False)
        return None if answer.verdict == "range" else answer

    def _narrow(self) -> None:
        self._narrow_over_images()
        if self._native_after(self.low):
            self._cross()

    def _native_after(self, commit: int) -> list[int]:
        return [later for later in range(commit + 1, self.high + 1) if self.prober.native[later]]

    def _related(self, commit: int) -> list[int]:
        return [later for later in self.prober.related(commit) if later < self.high]

    def _fails(self, point: Point) -> bool | None:
        return self._proof.fails(point, self._rates)

    def _last_passing(self, points: Sequence[Point]) -> Point | None:
        return next((point for point in reversed(points) if self._fails(point) is False), None)

    def _without(self, commit: int) -> Point:
        return Point(self.high, self.high, undone=commit)

    def _fails_without(self, commit: int) -> bool | None:
        return self._fails(self._without(commit)) if self.prober.may_undo(commit, self.high) else None

    def _compare_ends(self) -> Answer | None:
        """None if the test fails more often on the bad end, so that there is something to search for."""
        bad = image(self.high)
        self._ends = (bad,)  # Looking at the good end may build it, so that waits until the bad one has failed.
        if not ever_fails(self.prober, bad):
            return Answer("not-reproduced", evidence=[bad])
        good = self.start
        ends = self._ends = (good, bad)
        while not self.prober.seen(good).telling:
            if self.prober.seen(good).is_untestable:
                return Answer("inconclusive", evidence=ends)
            self.prober.run(good)
        decision, belief = self._proof.search(ends, _PRIOR_OF_THE_ENDS, announces=False)
        if isinstance(decision, NoRise):
            return self._unchanged(ends, belief)
        if not decision.is_proved:
            return Answer("inconclusive", evidence=ends)
        self._rates, self.ends_differ = belief.rates, True
        return None

    def _unchanged(self, line: Sequence[Point], belief: Belief) -> Answer:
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
        line = [self.start, *inner, image(self.high)]
        while True:
            decision, _ = self._steering.search(line, prior_along(self.prober, line))
            if isinstance(decision, NoRise):
                return
            before, after = points_around(line, decision.candidates)
            # An image costs little, so each later one is checked for a fix that did not last.
            cured = self._last_passing(line[line.index(after) + 1 : -1])
            if cured is None:
                break
            line = line[line.index(cured) :]
        self.low, self.high = before.python, after.python
        if before == image(self.low):
            self._image_low = self.low

    def _cross(self) -> None:
        """Learn which side broke, and search the Python side, on binaries that exist. This only steers."""
        old_binaries, new_binaries = self._image_low, self.high
        old_python_fails = self._steering.fails(Point(self.low, new_binaries), self._rates)
        new_python_fails = self._steering.fails(Point(self.high, old_binaries), self._rates)
        # A pass clears its Python or its binaries. Where one crossing cannot be tested, the other has to do.
        if old_python_fails is False:
            self._favour_python(new_binaries, needs_new_binaries=new_python_fails is False)
        elif old_python_fails is None and new_python_fails:
            self._favour_python(old_binaries, needs_new_binaries=False)
        elif new_python_fails is False or (new_python_fails is None and old_python_fails):
            self._favoured = {TOOLCHAIN, *self._native_after(self.low)}

    def _favour_python(self, binaries: int, needs_new_binaries: bool) -> None:
        if found := self._search_python(binaries):
            self._favoured = set(found)
            if needs_new_binaries:  # A later native commit may have switched its path on.
                self._favoured.update(self._native_after(found[0]))

    def _search_python(self, binaries: int) -> range | None:
        line = [Point(commit, binaries) for commit in range(self.low, self.high + 1)]
        while True:
            decision, _ = self._steering.search(line, prior_along(self.prober, line))
            if isinstance(decision, NoRise):
                return None
            found = commits_between(*points_around(line, decision.candidates))
            if not decision.is_proved:
                return found
            commit = found[0]
            still_fails = self._fails_without(commit)
            # Undoing a commit also undoes its reland, so a cure by undoing does not rule out a revert.
            later = range(commit + 1, self.high) if still_fails else self._related(commit)
            cured = self._last_passing([Point(at, binaries) for at in later])
            if cured is None:
                break
            line = line[line.index(cured) :]
        # A cure means nothing unless that image still fails, which so far only stored verdicts may have said.
        if still_fails is False and (not self._steering.has_remembered or self._fails(image(self.high))):
            self.suspect = Answer("suspect", found, (image(self.high), self._without(commit)))
        return found

    def exact(self, commit: int) -> Point:
        """On binaries with the commit's own build inputs, and the bad image's toolchain."""
        native, low, high = self.prober.native, self._image_low, self.high
        if not any(native[commit + 1 : high + 1]):
            return Point(commit, high)
        last_native = next((at for at in range(commit, low, -1) if native[at]), low)
        if last_native == low and self.prober.same_toolchain(low, high):
            return Point(commit, low)
        return Point(commit, last_native, built_like=high)

    def _exact_line(self) -> list[Point]:
        line = [self.exact(commit) for commit in range(self.low, self.high + 1)]
        if self.low != self._image_low:
            return line
        if self.prober.same_toolchain(self.low, self.high):
            return [image(self.low), *line[1:]]
        return [image(self.low), *line]  # The good commit twice: the first step changes only the toolchain.

    def exactly(self, may_compile: bool = True) -> Answer:
        answer = self._locate(may_compile)
        is_last_word = may_compile or answer.verdict != "range"
        if not (self._steering.has_remembered and is_last_word):
            return answer
        if proved := self._proved_now(answer):
            return proved
        self.prober.forget()
        self._reset(remembers=False)
        self._narrow()
        return self._locate(may_compile)

    def _proved_now(self, answer: Answer) -> Answer | None:
        """The same answer from runs of this bisection alone, or None if they do not bear it out."""
        before, after = answer.evidence
        if answer.verdict == "range":
            return answer if self._range_holds(before, after) else None
        if answer.verdict not in ("culprit", "environment"):  # It found no rise, yet the ends differ now.
            return None
        good, bad = self._ends
        line = list(dict.fromkeys([good, before, after, bad]))  # The break is earlier, here or later.
        step = line.index(after)
        decision, belief = self._proof.search(line, even_prior(line), announces=False)
        if decision != Rise(range(step, step + 1), is_proved=True):
            return None
        return replace(answer, certainty=min(belief.chance[step], answer.certainty or 1.0))

    def _range_holds(self, before: Point, after: Point) -> bool:
        """Its borders are on their sides, and what could not be tested between them still cannot."""
        if self.prober.remembered(before).runs and self._fails(before) is not False:
            return False
        if self.prober.remembered(after).runs and not self._fails(after):
            return False
        inner = [self.exact(commit) for commit in range(before.python + 1, after.python)]
        untestable = [point for point in inner if self.prober.remembered(point).is_untestable]
        # One cause hides a row of commits, so its first and last stand for it.
        return all(self._fails(point) is None for point in (*untestable[:1], *untestable[-1:]))

    def _locate(self, may_compile: bool) -> Answer:
        """Only exact probes count here. Steering chooses the first ones, and then the plain prior has to agree."""
        while True:
            line = self._exact_line()
            if self._favoured and may_compile:
                self._steering.search(line, prior_along(self.prober, line, self._favoured))
            decision, belief = self._steering.search(line, prior_along(self.prober, line), may_compile)
            if isinstance(decision, NoRise):
                return self._unchanged(line, belief)
            before, after = points_around(line, decision.candidates)
            commits = commits_between(before, after)
            if not decision.is_proved:
                return Answer("range", commits, (before, after))
            certainty = belief.chance[decision.candidates[0]]
            if not commits:
                return Answer("environment", (), (before, after), certainty)
            later = self._places_of_a_cure(after.python)
            untried = [point for point in later if not self._steering.tally(point).runs]
            if any(self._steering.cost(point, may_compile) == inf for point in untried):
                return Answer("range", range(after.python, self.high + 1), (before, after))
            cured = self._last_passing(later)
            if cured is None:
                return Answer("culprit", commits, (before, after), certainty)
            self.low, self._favoured = cured.python, set()

    def _places_of_a_cure(self, commit: int) -> list[Point]:
        """The break must last to the bad end. These are the later commits at which it may have been mended."""
        still_fails = None if self.prober.native[commit] else self._fails_without(commit)
        places = set(self._related(commit))
        if still_fails is False:  # It is there at the bad end, but it may have been reverted and relanded.
            places = {at for at in sorted(places) if not self._fails(Point(at, self.high))}
        elif still_fails:  # Something else breaks the bad end, so every commit that takes no compile is tried.
            places.update(at for at in range(commit + 1, self.high) if not self.exact(at).is_compiled)
        return [self.exact(at) for at in sorted(places)]

    def so_far(self) -> Answer:
        """When the budget has run out. Nothing can be run, so here stored verdicts count, and the answer says so."""
        if not self.ends_differ:
            return Answer("inconclusive", range(self.low + 1, self.high + 1))
        line = self._exact_line()
        belief = believe(prior_along(self.prober, line), [self._steering.tally(point) for point in line])
        before, after = points_around(line, belief.candidates())
        commits = commits_between(before, after)
        return Answer("range", commits, (before, after), rests_on_stored=self._steering.has_remembered)

    def best(self, answer: Answer) -> Answer:
        """A suspect says more than a range that holds it."""
        if self.suspect and answer.verdict == "range" and self.suspect.commits[0] in answer.commits:
            return self.suspect
        return answer

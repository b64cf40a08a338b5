"""Search for the commit at which a build's error begins.

1. The bad end is built, in the least part that shows its error.
2. The commits are weighed by their ties to that error. If one stands out, it and its parent are tried first.
3. Each later commit that may have fixed the build is tried. If one builds, the search starts again from there.
4. The commit and its parent go through the proof.

The good end is built only if the search comes to doubt it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import get_args

from torchrepro.answers.verdicts import Verdict
from torchrepro.bisect.builds.prober import BuildProber, Unsteady
from torchrepro.bisect.builds.suspects import Suspects
from torchrepro.bisect.commits.commit_range import CommitRange
from torchrepro.bisect.commits.stored_images import StoredImages
from torchrepro.bisect.view import may_not_have_lasted
from torchrepro.results.build_failure import BuildFailure, Part, Stage, error_line
from torchrepro.search.evidence import Axis, Evidence
from torchrepro.search.posterior import Tally
from torchrepro.search.proof import Proof
from torchrepro.util.text import first_line
from torchrepro.workspace.context import Context

_STAGES: tuple[Stage, ...] = get_args(Stage)
_STEADY = (Tally(good=10), Tally(bad=10))  # A compiler does the same each time, so one run tells a commit's side.
_WORTH_A_PROOF = 0.9
_STANDS_OUT = 0.5


@dataclass(frozen=True)
class BuildAnswer:
    """A verdict, and the steps of the range that it names."""

    verdict: Verdict
    positions: range = range(0)
    note: str = ""
    unfinished: bool = False
    confidence: float | None = None


@dataclass
class BuildSearch:
    """One search. `answer_so_far` holds at any point, as when the time runs out."""

    prober: BuildProber
    good: str | None  # With None, it looks back for one.
    recorded: BuildFailure | None  # The error that is asked about, if a run is.
    hint: BuildFailure | None  # What an earlier build of the bad end showed. It only guides.
    _suspects: dict[tuple[str, BuildFailure], Suspects] = field(default_factory=dict)

    @property
    def context(self) -> Context:
        return self.prober.builder.context

    @cached_property
    def commit_range(self) -> CommitRange:
        assert self.good
        return CommitRange.between(self.context, self.good, self.prober.bad)

    def _suspects_of(self, failure: BuildFailure) -> Suspects:
        key = (self.commit_range.sha(0), failure)
        if key not in self._suspects:
            self._suspects[key] = Suspects(self.commit_range, failure, self.prober.builder.inputs)
        return self._suspects[key]

    @property
    def suspects(self) -> Suspects:
        assert self.prober.sought
        return self._suspects_of(self.prober.sought)

    def run(self) -> BuildAnswer:
        try:
            return self._show_the_error() or self._find_a_good_end() or self._search()
        except Unsteady as commit:
            note = f"{str(commit)[:12]} has both built and failed, so the cause is not in the sources alone."
            return BuildAnswer("inconclusive", note=note)

    def _parts_to_try(self) -> Iterator[Part]:
        """Yield ever more of the build. The error that a run recorded is looked for no further than it was seen."""
        first = self.hint.part if self.hint else Part("build")
        yield first
        last = "wheel" if self.recorded else "import"
        yield from map(
            Part, _STAGES[max(_STAGES.index(first.stage) + 1, _STAGES.index("build")) : _STAGES.index(last) + 1]
        )

    def _first_pair(self, failure: BuildFailure | None) -> Sequence[str]:
        """Return the commit that stands out and its parent, if one does."""
        if failure is None or self.good in (None, self.prober.bad):
            return ()
        return _standing_out(self._suspects_of(failure).axis(0))

    def _show_the_error(self) -> BuildAnswer | None:
        """Build the bad end until it fails, and settle on the least part that does."""
        prober, bad = self.prober, self.prober.bad
        for part in self._parts_to_try():
            (ending,) = prober.endings(part, [bad], self._first_pair(self.hint))
            if ending.failure:
                break
        if ending.failure is None:
            has_packages = prober.builder.steps.settings.packages
            note = "The bad end builds here." + (" The extra packages were not tried." if has_packages else "")
            return BuildAnswer("not-reproduced", note=note)
        error = self.recorded.error if self.recorded else ending.failure.error
        if not ending.has(error):
            note = f"Here the bad end fails with another error: {first_line(error_line(ending.failure.error))}"
            return BuildAnswer("not-reproduced", note=note)
        if _STAGES.index(ending.failure.part.stage) < _STAGES.index(part.stage):
            least = BuildFailure(ending.failure.part, error)
            if prober.builder.is_ready_for(least.part, bad):  # ninja has just run that very command.
                part = least.part
            else:
                (again,) = prober.endings(least.part, [bad], self._first_pair(least))
                part, ending = (least.part, again) if again.has(error) else (part, ending)
        prober.sought = BuildFailure(part, error)
        self.context.progress.say(f"The error is: {first_line(error_line(error))}")
        prober.judge(bad, ending)
        return None

    def _find_a_good_end(self) -> BuildAnswer | None:
        prober = self.prober
        if self.good:
            return BuildAnswer("already-failing") if self.good == prober.bad else None
        for sha in StoredImages(self.context, "").earlier_commits(prober.bad):
            prober.ends.add(sha)
            if not prober.remembered(sha).bad:
                prober.run(sha)
            if prober.seen(sha).good:
                self.good = sha
                return None
        return BuildAnswer("inconclusive", note="No earlier commit that was tried builds. Name one with --good.")

    def _axis(self) -> Axis[str]:
        """Make the axis from the last commit that is known to build. What broke before that has been fixed."""
        commits, prober = self.commit_range, self.prober
        known = (at for at in range(commits.last) if (self._seen_at(at) + prober.remembered(commits.sha(at))).good)
        return self.suspects.axis(max(known, default=0))

    def _search(self) -> BuildAnswer:
        prober, proof = self.prober, Proof(self.prober)
        if (pair := _standing_out(self._axis())) and prober.can_afford(pair):
            proof.shows(*pair, is_doubted=lambda: True)
        while True:
            axis = self._axis()
            boundary = Evidence(prober, remembers=True, recorded=_STEADY).locate(axis, _WORTH_A_PROOF)
            sides = (boundary.before, boundary.after) if boundary else (axis.points[0], prober.bad)
            is_one = boundary is not None and boundary.is_proved
            # Stored results may have led here, so each side is run anew before anything rests on it.
            unseen = [point for point in sides if point not in prober.tried and prober.can_afford([point])]
            if unseen and is_one:
                proof.shows(*sides, is_doubted=lambda: True)
            elif unseen:
                prober.run(unseen[0])
            elif answer := self._conclude(proof, *sides):
                return answer

    def _conclude(self, proof: Proof[str], before: str, after: str) -> BuildAnswer | None:
        """Answer for a change between these two commits. Returns None if a later commit turns out to build."""
        prober, commits = self.prober, [commit.sha for commit in self.commit_range.commits]
        low, high = commits.index(before), commits.index(after)
        if prober.seen(before).bad:
            return BuildAnswer("already-failing")
        if not prober.seen(before).good:
            return self.answer_so_far()
        # Each run may show more files that matter.
        while waiting := [commits[at] for at in self.suspects.may_have_fixed(high) if not self._seen_at(at).runs]:
            if not prober.can_afford(waiting[-1:]):
                return self.answer_so_far()
            prober.run(waiting[-1])
            if prober.seen(waiting[-1]).good:
                break
        if fixed := [sha for sha in commits[high:] if prober.seen(sha).good]:
            self.context.progress.say(f"{fixed[-1][:12]} builds again, so the break that lasts came later.")
            return None

        def is_doubted() -> bool:
            return bool(prober.seen(before).untestable or prober.seen(after).untestable)

        if not proof.shows(before, after, is_doubted):
            note = f"New builds of {before[:12]} and {after[:12]} did not end as the first ones had."
            return BuildAnswer("inconclusive", note=note)
        reverts = self.commit_range.undoings(high)
        later = range(high + 1, len(commits))
        if unclear := [*reverts, *(at for at in later if self._seen_at(at).untestable)]:
            end = next(at for at in later if at >= max(unclear) and self._seen_at(at).bad)
            first = high + 1 if reverts and high == low + 1 else low + 1
            return BuildAnswer("range", range(first, end + 1), may_not_have_lasted(self.commit_range, high))
        if high == low + 1:
            return BuildAnswer("culprit", range(high, high + 1), confidence=proof.confidence(before, after))
        is_cut_short = any(sha not in prober.tried and not prober.can_afford([sha]) for sha in commits[low:high])
        return BuildAnswer("range", range(low + 1, high + 1), unfinished=is_cut_short)

    def _seen_at(self, position: int) -> Tally:
        return self.prober.seen(self.commit_range.sha(position))

    def answer_so_far(self) -> BuildAnswer:
        """Give the commits that the runs so far leave, for a search that cannot go on."""
        if not (self.good and self.prober.sought):
            return BuildAnswer("inconclusive", unfinished=True)
        positions = range(self.commit_range.last + 1)
        low = max((at for at in positions if self._seen_at(at).good), default=None)
        if low is None:
            if self._seen_at(0).untestable:
                return BuildAnswer("inconclusive", note="The good end fails with another error, so it says nothing.")
            return BuildAnswer("inconclusive", unfinished=True)
        high = min(at for at in positions[low:] if self._seen_at(at).bad)
        if any(not self._seen_at(at).runs for at in self.suspects.may_have_fixed(high)):
            high = positions[-1]
        return BuildAnswer("range", range(low + 1, high + 1), unfinished=True)


def _standing_out(axis: Axis[str]) -> tuple[str, str] | tuple[()]:
    step = max(range(len(axis.weights)), key=axis.weights.__getitem__)
    return (axis.points[step], axis.points[step + 1]) if axis.weights[step] >= _STANDS_OUT else ()

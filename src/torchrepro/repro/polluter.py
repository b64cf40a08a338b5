"""Find the polluters: the smallest set of earlier tests after which a test fails.

Each run is a new process, which runs some earlier tests in their real order and then the victim. The suspects are first
the polluters of other victims, then the tests of the victim's own process, and last those of the file's earlier
processes, which can leave files behind. Tests of other files are never suspects.

A set is named only if each member was seen to be needed, and if chance would explain the failures after it less than
once in 1,000 times. It takes about 28 runs for one polluter among 100 tests, and 53 for a pair among 1,000.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import ceil, comb

from torchrepro.model.testid import case_of
from torchrepro.probe.trials import Trial
from torchrepro.results.order import Predecessors
from torchrepro.search.evidence import Evidence, Oracle
from torchrepro.search.posterior import Tally
from torchrepro.search.subset import smallest_set
from torchrepro.util.units import plural

MAX_SEARCH_RUNS = 100
_MAX_GROUPS = 256  # The search holds every row of its items, so a long list is searched by groups first.
_TRIES_OF_ALL = 3
_BY_CHANCE = 0.001


@dataclass(frozen=True)
class Pollution:
    """The polluters of a test, or why none was found."""

    polluters: tuple[str, ...] = ()  # In the order in which they ran.
    why_none: str = ""
    is_flaky: bool = False


@dataclass
class _GivenUp(Exception):
    pollution: Pollution


class PolluterSearch(Oracle[frozenset[int]]):
    """The search for one victim's polluters.

    A group of tests is an int, with a bit for each. A point is a set of groups, whose tests run before the victim.
    """

    def __init__(self, run_after: Callable[[Sequence[str]], Trial], expected: str, say: Callable[[str], None]) -> None:
        self._run_after, self._expected, self._say = run_after, expected, say
        self._tests: Sequence[str] = ()
        self._tallies: dict[int, Tally] = defaultdict(Tally)
        self._evidence = Evidence(self)
        self.runs = 0

    def seen(self, point: frozenset[int]) -> Tally:
        return self._tallies[sum(point)]

    def run(self, point: frozenset[int]) -> None:
        if self.runs >= MAX_SEARCH_RUNS:
            raise _GivenUp(Pollution(why_none=f"{self.runs} runs did not settle which earlier tests make it fail."))
        self.runs += 1
        tests = self._members(sum(point))
        trial = self._run_after(tests)
        if trial.result == "passed":
            tally, how = Tally(good=1), "passes"
        elif trial.result == "failed" and trial.signature == self._expected:
            tally, how = Tally(bad=1), "fails"
        else:
            tally, how = Tally(untestable=1), "does not run" if trial.result == "absent" else "fails in another way"
        self._tallies[sum(point)] += tally
        after = case_of(tests[0]) if len(tests) == 1 else f"{len(tests):,} earlier tests"
        self._say(f"  Run {self.runs}: it {how} after {after}.")
        if self._tallies[0].bad and self._tallies[0].good:
            raise _GivenUp(Pollution(why_none="It sometimes fails with no earlier test.", is_flaky=True))

    def narrowed(self, before: frozenset[int], after: frozenset[int]) -> None:
        return  # Each run's line says enough.

    def find(self, earlier: Callable[[], Predecessors], known: Iterable[Sequence[str]]) -> Pollution:
        """Search for the polluters. `earlier` is called after the first run. `known` are those of other tests."""
        try:
            return self._without_earlier_tests() or self._among(earlier(), known)
        except _GivenUp as given_up:
            return given_up.pollution

    def _without_earlier_tests(self) -> Pollution | None:
        """Check that the victim passes with no earlier test. Returns None if it does, and else the final answer.

        These runs collect the whole file, which can make a test flaky, so its tries alone are no evidence here.
        """
        nothing: frozenset[int] = frozenset()
        self.run(nothing)
        if not self.seen(nothing).good:
            self._evidence.fails(nothing)
        if self.seen(nothing).good:
            return None
        if not self.seen(nothing).bad:
            return Pollution(why_none="It behaves differently when its file is run without run_test.py.")
        return Pollution(why_none="Importing and collecting its whole file makes it fail, with no earlier test.")

    def _among(self, earlier: Predecessors, known: Iterable[Sequence[str]]) -> Pollution:
        self._tests = earlier.all
        places = {test: place for place, test in enumerate(earlier.all)}
        suspects = [(tests, 1) for tests in known if all(test in places for test in tests)]
        suspects += [(tests, _TRIES_OF_ALL) for tests in (earlier.in_process, earlier.all) if tests]
        for tests, tries in suspects:
            # The nearest first: a test that cleans up comes after its polluter, so a longer row never hides a failure.
            order = sorted({places[test] for test in tests}, reverse=True)
            everything = frozenset({_group(order)})
            while not self.seen(everything).bad and self.seen(everything).runs < tries:
                self.run(everything)
            if self.seen(everything).bad:
                return self._narrow(order)
        ran = f"It did not fail after the {plural(len(places), 'test')} that" if places else "No test"
        return Pollution(why_none=f"{ran} ran before it. It may be flaky, or depend on what run_test.py sets up.")

    def _narrow(self, order: list[int]) -> Pollution:
        """Bisect the tests at these places for the smallest set, by ever smaller groups."""
        while True:
            size = ceil(len(order) / _MAX_GROUPS)
            groups = [_group(order[start : start + size]) for start in range(0, len(order), size)]
            found = smallest_set(self._evidence, groups)
            if found is None or not found.is_proved:
                return Pollution(why_none="The runs did not settle which earlier tests make it fail.")
            needed = sum(found.items)
            if size == 1:
                self._rule_out_chance(frozenset({needed}))
                return Pollution(tuple(self._members(needed)))
            order = [place for place in order if needed >> place & 1]

    def _rule_out_chance(self, polluters: frozenset[int]) -> None:
        """Run until Fisher's exact test passes. A flaky test would have failed with no earlier test too."""
        while True:
            after, without = self.seen(polluters), self.seen(frozenset())
            if comb(after.telling, after.bad) <= _BY_CHANCE * comb(after.telling + without.good, after.bad):
                return
            self.run(polluters if after.runs <= without.runs else frozenset())

    def _members(self, group: int) -> list[str]:
        return [test for place, test in enumerate(self._tests) if group >> place & 1]


def _group(places: Iterable[int]) -> int:
    return sum(1 << place for place in places)

"""Which of the good image's Python packages cure the test when they are laid over the bad image?"""

from bisect import bisect_left
from dataclasses import dataclass, field

from torchrepro.answers.packages import CulpritPackage, PackageAnswer
from torchrepro.bisect.commits.builder import OutOfTime
from torchrepro.bisect.commits.points import Point
from torchrepro.bisect.failure.prober import ImageProber
from torchrepro.bisect.packages.environment import PackageSet, listed
from torchrepro.bisect.packages.releases import ReleaseSearch
from torchrepro.bisect.packages.remaining import notes_on, remaining
from torchrepro.bisect.packages.swaps import GroupOracle, Swap, SwapFailed, SwapOracle, swap_of
from torchrepro.search.evidence import SURE_OF_A_SIDE, Axis, Evidence
from torchrepro.search.posterior import RISES, has_changed, learn
from torchrepro.search.subset import smallest_set
from torchrepro.triage.result import PackageChange

_MAX_SET_ASIDE = 4


def find_packages(prober: ImageProber, good: Point, bad: Point) -> PackageAnswer:
    """The test passes at `good` and fails at `bad`. Both have been run, so neither takes a compile."""
    swaps = SwapOracle(prober, good, bad)
    before, after = prober.recorded
    search = PackageSearch(swaps, Evidence(swaps, recorded=(before + prober.seen(good), after)))
    try:
        search.run()
    except OutOfTime:
        search.notes.append("The time ran out in the search for packages. The same command goes on from here.")
    except SwapFailed as error:
        prober.context.progress.warn(str(error))
        search.notes.append("The search for packages ended early, as those of these images could not be swapped.")
    return search.answer()


@dataclass
class PackageSearch:
    swaps: SwapOracle
    proof: Evidence[Swap]  # The runs of this search alone.
    cure: PackageSet = frozenset()  # Once it is the smallest.
    releases: dict[str, ReleaseSearch] = field(default_factory=dict)
    remaining: list[PackageChange] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def run(self) -> None:
        swaps = self.swaps
        swaps.prober.bisection.budget.check_time()
        if swaps.diff.swappable and not self.proof.fails(Swap()):  # Then a pass would prove no cure.
            self.notes.append("The test fails too seldom on the bad image to search for packages.")
            return
        failure = " ".join(tried.message for tried in swaps.prober.tried(swaps.bad))
        groups = self._testable(swaps.diff.groups(failure))
        if not groups or self.proof.fails(swap_of(groups)):
            self._note_no_cure(swap_of(groups).names)
            return
        self.cure = self._smallest(groups)
        if rebuilt := [name for name in self.cure if (c := swaps.diff.change(name)).before == c.after]:
            self.notes.append(f"The images have different builds of one version of {listed(rebuilt)}.")
        for name in sorted(self.cure) if swaps.index.addresses else ():
            self.releases[name] = ReleaseSearch(swaps, self.proof, self.cure, name)
            self.releases[name].run()

    def _testable(self, groups: list[PackageSet]) -> list[PackageSet]:
        """Without those that break the test in another way, as a version that is too old for the bad torch does."""
        left = list(groups)

        def breaks(last: int) -> bool:
            return self.proof.fails(swap_of(left[: last + 1])) is None

        for _ in range(_MAX_SET_ASIDE):
            if not left or not breaks(len(left)):
                return left
            first = bisect_left(range(len(left) - 1), True, key=breaks)
            self.notes.append(f"The test cannot be run with {listed(left.pop(first))} as in the good image.")
            if cure := self._smallest_so_far():  # One turned up on the way.
                return [group for group in groups if group <= cure]
        return left[:first] if left and breaks(len(left)) else left

    def _cures(self, names: PackageSet) -> bool:
        return bool(names) and self.proof.fails(Swap(names)) is False

    def _smallest(self, groups: list[PackageSet]) -> PackageSet:
        """Stored verdicts lead the way, and are left out if what they lead to is no cure now."""
        for remembers in (True, False):
            evidence = Evidence(GroupOracle(self.swaps), remembers, recorded=self.proof.recorded)
            found = smallest_set(evidence, groups, cures=True)
            self.proof.answered += [Axis(list(map(swap_of, axis.points))) for axis in evidence.answered]
            if found and self._cures(names := swap_of(found.items).names):
                is_smallest = found.is_proved and len(names) == len(found.items) and not evidence.has_remembered
                return names if is_smallest else self._pruned(names)
            if not evidence.has_remembered:
                break
        return self._pruned(self._smallest_so_far())

    def _pruned(self, names: PackageSet) -> PackageSet:
        """Packages that ask for each other's versions often work apart, and untestable mixtures hide needless ones."""
        parts = self.swaps.diff.inseparable(names)
        if alone := next(filter(self._cures, parts), None):
            return alone
        for part in parts:
            names = names - part if self._cures(names - part) else names
        if tied := [name for part in parts if part < names and self._breaks_without(names, part) for name in part]:
            self.notes.append(f"These go together, as the test fails in another way without one: {listed(tied)}.")
        return names

    def _breaks_without(self, names: PackageSet, part: PackageSet) -> bool:
        return self.swaps.seen(Swap(names - part)).is_untestable

    def _smallest_so_far(self) -> PackageSet:
        swaps = self.swaps
        rates = learn(RISES, [1.0], [swaps.prober.seen(swaps.good), swaps.seen(Swap())])
        cures = (swap.names for swap in swaps.tried if has_changed(swaps.seen(swap), rates, SURE_OF_A_SIDE) is False)
        return min(cures, key=len, default=frozenset())

    def _note_no_cure(self, swapped: PackageSet) -> None:
        diff = self.swaps.diff
        if swapped:
            self.notes.append(f"It still fails with the good image's {listed(swapped)}.")
        elif not diff.changed:
            self.notes.append("The two images have the same Python packages.")
        for obstacle in dict.fromkeys(filter(None, map(diff.obstacle, diff.changed))):
            self.notes.append(
                f"{obstacle}: {listed(name for name in diff.changed if diff.obstacle(name) == obstacle)}."
            )
        self.remaining = remaining(self.swaps, swapped)
        self.notes += notes_on(self.remaining)

    def answer(self) -> PackageAnswer:
        swaps, cure = self.swaps, self.cure or self._smallest_so_far()
        notes = [*self.notes, *(note for search in self.releases.values() for note in search.notes)]
        if len(cure) > 1 and not self.cure:
            notes.append("Some of these packages may not be needed for the cure.")
        first_bad = {name: search.first_bad for name, search in self.releases.items()}
        culprits = [
            CulpritPackage(change.name, change.before, change.after, first_bad.get(name))
            for name in sorted(cure)
            for change in [swaps.diff.change(name)]
        ]
        # The mixtures on the way to a cure say nothing about it.
        shown = [swap for swap in swaps.tried if swap.names <= cure or not cure]
        runs = {swaps.words(swap): swaps.key(swap) for swap in shown if swaps.prober.oracle.tried(swaps.key(swap))}
        return PackageAnswer(culprits=culprits, remaining=self.remaining, runs=runs, notes=notes)

"""Find which of the good image's Python packages fix the test when they are swapped into the bad image.

1. All packages that differ are swapped at once. If the test still fails, the search ends there.
2. A package that breaks the test in another way is found and left out. After four, those not yet cleared go too.
3. The rest are bisected for the smallest set that fixes the test. Those whose requirements tie them go together.
   The set is named only if `search/proof.py` shows that it fixes the test, and that each member is needed.
4. If the platform names an index, each package of that set is bisected over its releases.

No package can be left out of the resulting set, but another set may fix the test too.
"""

from bisect import bisect_left
from dataclasses import dataclass, field

from torchrepro.answers.packages import CulpritPackage, PackageAnswer
from torchrepro.bisect.commits.builder import OutOfTime
from torchrepro.bisect.commits.points import Point
from torchrepro.bisect.packages.environment import PackageSet, listed
from torchrepro.bisect.packages.releases import ReleaseSearch
from torchrepro.bisect.packages.remaining import notes_on, remaining
from torchrepro.bisect.packages.swaps import GroupOracle, Swap, SwapFailed, SwapOracle, swap_of
from torchrepro.bisect.prober import ImageProber
from torchrepro.search.evidence import SURE_OF_A_SIDE, Axis, Evidence
from torchrepro.search.posterior import RISES, has_changed, learn
from torchrepro.search.proof import Proof
from torchrepro.search.subset import Subset, smallest_set
from torchrepro.triage.result import PackageChange

_MAX_SET_ASIDE = 4


def find_packages(prober: ImageProber, good: Point, bad: Point) -> PackageAnswer:
    """Search the packages of two points. The test has passed at `good` and failed at `bad`, so nothing is compiled."""
    swaps = SwapOracle(prober, good, bad)
    before, after = prober.recorded
    search = PackageSearch(swaps, Evidence(swaps, recorded=(before + prober.seen(good), after)), Proof(swaps))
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
    """One test's search. `answer` says what is known, also if `run` was cut short."""

    swaps: SwapOracle
    now: Evidence[Swap]  # The runs of this search alone.
    proof: Proof[Swap]
    fix: PackageSet = frozenset()  # Set once it is proved.
    releases: dict[str, ReleaseSearch] = field(default_factory=dict)
    remaining: list[PackageChange] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def run(self) -> None:
        swaps = self.swaps
        swaps.prober.bisection.budget.check_time()
        if swaps.diff.swappable and not self.now.fails(Swap()):  # Then a pass would prove no fix.
            self.notes.append("The test fails too seldom on the bad image to search for packages.")
            return
        failure = " ".join(trial.message for trial in swaps.prober.trials(swaps.bad))
        groups = self._testable(swaps.diff.groups(failure))
        if not groups or self.now.fails(swap_of(groups)):
            self._note_no_fix(swap_of(groups).names)
            return
        fix = self._smallest(groups)
        if not self._is_proved(fix):
            self.notes.append("Swapping packages seemed to fix the test, but new runs did not bear that out.")
            return
        self.fix = fix
        changes = {name: swaps.diff.change(name) for name in self.fix}
        if rebuilt := [name for name, change in changes.items() if change.before == change.after]:
            self.notes.append(f"The images have different builds of one version of {listed(rebuilt)}.")
        for name in sorted(self.fix) if swaps.index.addresses else ():
            self.releases[name] = ReleaseSearch(swaps, self.now, self.proof, self.fix, name)
            self.releases[name].run()

    def _testable(self, groups: list[PackageSet]) -> list[PackageSet]:
        """Leave out the groups that break the test in another way, as a version too old for the bad torch does."""
        left = list(groups)

        def breaks(last: int) -> bool:
            return self.now.fails(swap_of(left[: last + 1])) is None

        for _ in range(_MAX_SET_ASIDE):
            if not left or not breaks(len(left)):
                return left
            first = bisect_left(range(len(left) - 1), True, key=breaks)
            self.notes.append(f"The test cannot be run with the good image's {listed(left.pop(first))}.")
            if fix := self._smallest_so_far():  # One turned up on the way.
                return [group for group in groups if group <= fix]
        return left[:first] if left and breaks(len(left)) else left

    def _fixes(self, names: PackageSet) -> bool:
        return bool(names) and self.now.fails(Swap(names)) is False

    def _smallest(self, groups: list[PackageSet]) -> PackageSet:
        """Find the smallest set of packages that fixes the test."""
        guide = Evidence(GroupOracle(self.swaps), remembers=True, recorded=self.now.recorded)
        found = self._fixing_groups(guide, groups)
        is_from_stored = guide.has_remembered
        if found is None and is_from_stored:
            found = self._fixing_groups(Evidence(guide.oracle, recorded=guide.recorded), groups)
        if found is None:
            return self._pruned(self._smallest_so_far())
        names = swap_of(found.items).names
        is_smallest = found.is_proved and len(names) == len(found.items) and not is_from_stored
        return names if is_smallest else self._pruned(names)

    def _is_proved(self, fix: PackageSet) -> bool:
        """Prove that these packages fix the test, and that it fails again without any one of them."""
        if not (fix and self.proof.shows(Swap(fix), Swap())):
            return False
        return all(
            self.proof.shows(Swap(fix), Swap(fix - part)) or self._breaks_without(fix, part)
            for part in self.swaps.diff.inseparable(fix)
        )

    def _fixing_groups(
        self, evidence: Evidence[frozenset[PackageSet]], groups: list[PackageSet]
    ) -> Subset[PackageSet] | None:
        """Bisect the groups. Returns None unless the test passes in new runs with those that were found."""
        found = smallest_set(evidence, groups, fixes=True)
        self.now.answered += [Axis(list(map(swap_of, axis.points))) for axis in evidence.answered]
        return found if found and self._fixes(swap_of(found.items).names) else None

    def _pruned(self, names: PackageSet) -> PackageSet:
        """Drop each package that the fix does not need, trying each alone and then the set without each.

        Packages that ask for each other's versions often work apart, and untestable mixtures hide needless ones.
        """
        parts = self.swaps.diff.inseparable(names)
        if alone := next(filter(self._fixes, parts), None):
            return alone
        for part in parts:
            names = names - part if self._fixes(names - part) else names
        if tied := [name for part in parts if part < names and self._breaks_without(names, part) for name in part]:
            self.notes.append(f"These must be swapped together, or the test fails in another way: {listed(tied)}.")
        return names

    def _breaks_without(self, names: PackageSet, part: PackageSet) -> bool:
        return self.swaps.seen(Swap(names - part)).is_untestable

    def _smallest_so_far(self) -> PackageSet:
        """Return the smallest set that has fixed the test so far, running nothing."""
        swaps = self.swaps
        rates = learn(RISES, [1.0], [swaps.prober.seen(swaps.good), swaps.seen(Swap())])
        fixes = (swap.names for swap in swaps.tried if has_changed(swaps.seen(swap), rates, SURE_OF_A_SIDE) is False)
        return min(fixes, key=len, default=frozenset())

    def _note_no_fix(self, swapped: PackageSet) -> None:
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
        swaps, fix = self.swaps, self.fix
        notes = [*self.notes, *(note for search in self.releases.values() for note in search.notes)]
        first_bad = {name: search.first_bad for name, search in self.releases.items()}
        culprits = []
        for name in sorted(fix):
            change = swaps.diff.change(name)
            culprits.append(CulpritPackage(change.name, change.before, change.after, first_bad.get(name)))
        # The mixtures on the way to a fix say nothing about it.
        shown = [swap for swap in swaps.tried if swap.names <= fix or not fix]
        runs = {swaps.words(swap): swaps.key(swap) for swap in shown if swaps.prober.judge.trials(swaps.key(swap))}
        return PackageAnswer(culprits=culprits, remaining=self.remaining, runs=runs, notes=notes)

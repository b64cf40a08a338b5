"""Find the first release of one package on which the test fails, between the good image's and the bad image's.

The two ends are the images' own copies. Releases that were yanked or have no wheel for the bad image's Python are
skipped, and so are pre-releases unless an end is one. An index that is down, or lacks the package, costs only this
answer. A wheel from the index may be built differently from an image's copy, which puts the answer next to an end.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from packaging.version import InvalidVersion, Version

from torchrepro.bisect.packages.environment import PackageSet, listed, plain
from torchrepro.bisect.packages.index import IndexFailed, public
from torchrepro.bisect.packages.swaps import Swap, SwapFailed, SwapOracle
from torchrepro.search.evidence import Axis, Boundary, Evidence
from torchrepro.search.proof import Proof


def between(versions: Iterable[Version], before: Version, after: Version) -> list[Version]:
    """List the versions between two, in order from `before` to `after`. That is backwards for a downgrade."""
    low, high = sorted((before, after))
    wants_all = before.is_prerelease or after.is_prerelease
    inner = (version for version in versions if low < version < high and (wants_all or not version.is_prerelease))
    return sorted(inner, reverse=after < before)


@dataclass
class ReleaseSearch:
    """Bisects the releases of `name`. The other packages of `fix` stay as in the good image."""

    swaps: SwapOracle
    now: Evidence[Swap]  # The runs of this search alone.
    proof: Proof[Swap]
    fix: PackageSet
    name: str
    first_bad: str | None = None
    notes: list[str] = field(default_factory=list)
    _versions: dict[Swap, str] = field(default_factory=dict)  # Along the axis.

    def run(self) -> None:
        change = self.swaps.diff.change(self.name)
        try:
            before, after = public(change.before or ""), public(change.after or "")
        except InvalidVersion:  # It was added or removed, or has versions with no order.
            return
        if before == after:
            return
        try:
            self._search(before, after)
        except (IndexFailed, SwapFailed) as error:
            self.swaps.context.progress.warn(str(error))
            self.notes.append(f"The releases of {self.name} could not be fetched from the index, or installed.")
        finally:  # Also when the time has run out.
            if self._versions and self.first_bad is None:
                axis = Axis(list(self._versions))
                good, bad = (plain(self._versions[end]) for end in axis.around(self.now.belief(axis).candidates()))
                self.notes.append(f"The first bad release of {self.name} is one after {good}, up to {bad}.")

    def _search(self, before: Version, after: Version) -> None:
        name, change, others = self.name, self.swaps.diff.change(self.name), self.fix - {self.name}
        if not self.now.fails(Swap(others)):
            self.notes.append(f"The releases of {name} were not searched, as it cannot be swapped on its own.")
            return
        releases = self.swaps.index.releases(name, self.swaps.diff.bad)
        inner = between(releases, before, after)
        if not inner and not {before, after} <= releases.keys():
            self.notes.append(f"The index does not list the releases of {name} that differ.")
            return
        usable = {Swap(others, release): release.version for release in map(releases.get, inner) if release}
        self._versions = {Swap(self.fix): change.before or "", **usable, Swap(others): change.after or ""}
        found = self._locate(Axis(list(self._versions)))
        if not (found and found.is_proved and self.proof.shows(found.before, found.after)):
            return
        good, bad = self._versions[found.before], self._versions[found.after]
        if unlisted := [version for version in (good, bad) if public(version) not in releases]:
            self.notes.append(f"The index does not list {name} {plain(unlisted[0])}, and may lack releases near it.")
            self._versions = {found.before: good, found.after: bad}  # The range that is left.
            return
        self.first_bad = bad
        if before < after:
            self.notes.append(f"The last good release of {name} is {plain(good)}.")
        else:
            self.notes.append(f"The bad image has the older {name}, so the search went back: {plain(good)} fixed it.")
        if skipped := between(inner, public(good), public(bad)):
            versions = listed(map(str, skipped))
            self.notes.append(
                f"These were not tried, as they were yanked or have no wheel for this Python: {name} {versions}."
            )

    def _locate(self, axis: Axis[Swap]) -> Boundary[Swap] | None:
        """Place the change among the releases, looking first where stored verdicts point."""
        guide = replace(self.now, remembers=True, answered=list(self.now.answered))
        found = guide.locate(axis)
        if not guide.has_remembered:
            return found
        for point in (found.before, found.after) if found else ():
            self.now.fails(point)
        return self.now.locate(axis)

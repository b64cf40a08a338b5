"""How the Python packages of two images differ, which of them can be swapped, and which only together."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from typing import Annotated

from msgspec import Meta, Struct
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from torchrepro.triage.result import PackageChange

PackageSet = frozenset[str]  # Of canonical names.
# The image's own Python says these, and they go into paths and notes.
_Name = Annotated[str, Meta(pattern=r"\A[a-z0-9][a-z0-9-]*\Z")]
_PythonVersion = Annotated[str, Meta(pattern=r"\A3\.[0-9]+\.")]


class Distribution(Struct, frozen=True):
    """One installed Python package."""

    name: str  # In its own spelling.
    version: str
    requires: tuple[str, ...] = ()
    requires_python: str = ""
    modules: frozenset[str] = frozenset()
    digest: str = ""  # Of its files, where its RECORD has their hashes.
    conda: str = ""  # The conda package that installed it.
    is_for_one_python: bool = False
    has_known_files: bool = True


class PythonEnvironment(Struct, frozen=True, kw_only=True):
    """An image's Python and its packages, as docker/scripts/swap.py describes them."""

    python: _PythonVersion
    abi: str
    platform: str
    glibc: str = ""
    toolkits: dict[str, str] = {}
    packages: dict[_Name, Distribution] = {}

    def suits(self, requires_python: str) -> bool:
        """Whether this Python meets a package's Requires-Python."""
        with suppress(ValueError):  # pip too ignores what it cannot read.
            return SpecifierSet(requires_python).contains(self.python, prereleases=True)
        return True

    def requirements(self, package: Distribution | None) -> Iterator[Requirement]:
        """Yield what a package requires on this Python, without its extras."""
        short = ".".join(self.python.split(".")[:2])
        markers = {"extra": "", "python_version": short, "python_full_version": self.python}
        for line in package.requires if package else ():
            with suppress(ValueError, KeyError):
                requirement = Requirement(line)
                if requirement.marker is None or requirement.marker.evaluate(markers):
                    yield requirement

    def meets(self, requirement: Requirement) -> bool:
        package = self.packages.get(canonicalize_name(requirement.name))
        with suppress(ValueError):
            return package is not None and requirement.specifier.contains(package.version, prereleases=True)
        return False


@dataclass(frozen=True)
class PackageDiff:
    """The packages of the good and the bad image, compared."""

    good: PythonEnvironment
    bad: PythonEnvironment
    can_remove: bool = True  # The host engine can only put a package in front of another.

    def copies(self, name: str) -> list[Distribution]:
        """List a package as each image has it, the bad image's first."""
        return [side.packages[name] for side in (self.bad, self.good) if name in side.packages]

    def change(self, name: str) -> PackageChange:
        before, after = self.good.packages.get(name), self.bad.packages.get(name)
        return PackageChange(
            f"pip:{self.copies(name)[0].name}", before.version if before else None, after.version if after else None
        )

    @cached_property
    def changed(self) -> list[str]:
        """The names of the packages that differ. Another build of one version counts too."""
        names = (self.good.packages.keys() | self.bad.packages.keys()) - {"torch"}
        return sorted(filter(self._differs, names))

    def _differs(self, name: str) -> bool:
        change = self.change(name)
        return change.before != change.after or len({package.digest for package in self.copies(name)} - {""}) > 1

    def obstacle(self, name: str) -> str | None:
        """Say why a package cannot be swapped, or return None if it can."""
        package = self.good.packages.get(name)
        if any("torch" in copy.modules for copy in self.copies(name)):
            return "A package with files inside torch is never swapped"
        if package is None:
            return None if self.can_remove else "The host engine cannot remove a package"
        is_for_another = package.is_for_one_python and self.good.abi != self.bad.abi
        if is_for_another or not self.bad.suits(package.requires_python):
            return "The good image's copy does not run on the bad image's Python"
        return None

    @cached_property
    def swappable(self) -> PackageSet:
        return frozenset(name for name in self.changed if not self.obstacle(name))

    def inseparable(self, names: PackageSet) -> list[PackageSet]:
        """Split packages into the smallest parts. One that replaced another, as triton did pytorch-triton, joins it."""
        return _joined(names, self._replacements())

    def groups(self, failure: str) -> list[PackageSet]:
        """Group the packages so that swapping any group breaks no declared requirement.

        The likeliest come first: those that the failure's message names, and then those that torch requires.
        """
        words = set(re.findall(r"\w+", failure))
        torch = self.bad.packages.get("torch")
        needed = {canonicalize_name(requirement.name) for requirement in self.bad.requirements(torch)}

        def rank(name: str) -> tuple[bool, bool]:
            return not any(words & package.modules for package in self.copies(name)), name not in needed

        groups = _joined(self.swappable, [*self._replacements(), *self._conflicts()])
        return sorted(groups, key=lambda group: min(map(rank, group)))

    def _replacements(self) -> Iterator[tuple[str, str]]:
        for old in self.good.packages.keys() - self.bad.packages.keys():
            for new in self.bad.packages.keys() - self.good.packages.keys():
                if self.good.packages[old].modules & self.bad.packages[new].modules:
                    yield old, new

    def _conflicts(self) -> Iterator[tuple[str, str]]:
        """Yield each package with a requirement that the other image does not meet, and that requirement's name."""
        for one, other in permutations((self.good, self.bad)):
            for name in self.swappable:
                unmet = (wanted for wanted in one.requirements(one.packages.get(name)) if not other.meets(wanted))
                yield from ((name, canonicalize_name(wanted.name)) for wanted in unmet)


def _joined(names: PackageSet, pairs: Iterable[tuple[str, str]]) -> list[PackageSet]:
    """Split the names into groups, keeping each pair together."""
    group_of = {name: frozenset([name]) for name in names}
    for one, other in pairs:
        if one in names and other in names:
            both = group_of[one] | group_of[other]
            group_of |= dict.fromkeys(both, both)
    return sorted(set(group_of.values()), key=min)


def plain(version: str | None) -> str:
    """Make a version safe for a sentence or a table. A package may put anything in its version."""
    return "absent" if version is None else re.sub(r"[^A-Za-z0-9.+!-]", "?", version)[:60]


def listed(names: Iterable[str], limit: int = 6) -> str:
    """Join the first few names for a sentence, and count the rest."""
    ordered = sorted(names)
    return ", ".join(ordered[:limit]) + (f" and {len(ordered) - limit} more" if len(ordered) > limit else "")

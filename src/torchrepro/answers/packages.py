"""What a finding says about the packages that are to blame."""

from msgspec import Struct

from torchrepro.triage.result import PackageChange


class CulpritPackage(Struct, frozen=True, omit_defaults=True):
    name: str
    before: str | None
    after: str | None
    first_bad: str | None = None  # Where an index could tell.


class PackageAnswer(Struct, frozen=True, kw_only=True):
    culprits: list[CulpritPackage] = []
    remaining: list[PackageChange] = []  # What differs and cannot be swapped, where no swap cures the test.
    runs: dict[str, str] = {}  # The words for each image that is evidence, and its key in the oracle.
    notes: list[str] = []

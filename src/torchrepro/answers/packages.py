"""What a finding holds when packages, and not PyTorch's commits, are to blame."""

from msgspec import Struct

from torchrepro.triage.result import PackageChange


class CulpritPackage(Struct, frozen=True, omit_defaults=True):
    """A package whose version in the good image fixes the test. A version of None means that it is absent."""

    name: str
    before: str | None
    after: str | None
    first_bad: str | None = None  # Its first bad release, if the package index let us search for that.


class PackageAnswer(Struct, frozen=True, kw_only=True):
    """The result of swapping packages between the good image and the bad one."""

    culprits: list[CulpritPackage] = []
    remaining: list[PackageChange] = []  # What differs and cannot be swapped, where no swap fixes the test.
    runs: dict[str, str] = {}  # For each image that is evidence, its description and the key of its runs.
    notes: list[str] = []

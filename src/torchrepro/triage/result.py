"""The types of a triage's result, which `triage --json` prints and reports show."""

from datetime import date, datetime
from typing import Literal

from msgspec import Struct

from torchrepro.results.status import TestStatus
from torchrepro.upstream.mirror import CommitInfo
from torchrepro.util.errors import Conclusion

# Each list of tests in Triage, and its heading. The most urgent comes first.
KINDS = {
    "new": "New failures",
    "still_failing": "Still failing",
    "possibly_order_dependent": "Possibly order-dependent (failed in its file, passed alone)",
    "newly_flaky": "Newly flaky",
    "fixed": "Fixed",
    "no_longer_run": "Not run this time",
}


class Earlier(Struct, frozen=True):
    """A test's status in one earlier run."""

    run: str
    sha: str
    started: datetime
    status: TestStatus


class TriagedTest(Struct, kw_only=True):
    """A test in one of a triage's lists."""

    id: str
    category: str
    variant: str = ""
    message: str = ""
    known: str | None = None  # The reason given in known_failures.yml.
    issue: str = ""  # The issue given there.
    suspects: list[str] = []  # For a new failure: the commits in between that test selection ties to it best.
    history: list[Earlier] = []  # Newest first; for failed and flaky tests.


class Cause(Struct, frozen=True):
    """A group of failures of one kind that were raised in one place."""

    message: str  # That of the first test.
    tests: list[str]
    where: str = ""  # A function or an operator. Empty where the message alone joins the tests.


class StaleEntry(Struct, frozen=True):
    """An entry of known_failures.yml that somebody should look at again."""

    test: str
    state: Literal["expired", "passing"]
    since: date  # Its last valid day, or that of a pass at least a week ago with no failure after it.
    issue: str = ""


class PackageChange(Struct, frozen=True):
    """A package whose version differs between two images. None means that it is absent."""

    name: str
    before: str | None
    after: str | None


class Triage(Struct, kw_only=True):
    """How one run differs from the nights before it. The baseline, `against`, is the nearest of them."""

    run: str
    platform: str
    category: str
    sha: str
    conclusion: Conclusion
    against: str | None = None
    against_sha: str | None = None
    since_sha: str | None = None  # Where `commits` starts: earlier than the baseline, if that left a new failure out.
    new: list[TriagedTest] = []
    still_failing: list[TriagedTest] = []
    possibly_order_dependent: list[TriagedTest] = []
    newly_flaky: list[TriagedTest] = []
    fixed: list[TriagedTest] = []
    no_longer_run: list[TriagedTest] = []
    totals: dict[str, int] = {}  # For each of KINDS. A list holds at most 1,000.
    causes: list[Cause] = []  # The largest first.
    stale_known: list[StaleEntry] = []  # Each has a note too.
    commits: list[CommitInfo] = []  # Between the two runs, newest first.
    toolchain_changed: bool | None = None  # None where an image does not name its toolchain.
    packages: list[PackageChange] = []
    notes: list[str] = []
    build_error: str = ""  # Of a failed build, which stands in the lists above as the test `build`.
    build_target: str = ""  # The target of ninja that failed, if one did.

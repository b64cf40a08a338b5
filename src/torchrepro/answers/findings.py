"""What a bisection found out about each test. `bisect --json` prints these, and `investigate` stores them."""

from msgspec import Struct

from torchrepro.answers.metric import Metric
from torchrepro.answers.packages import CulpritPackage
from torchrepro.answers.verdicts import Verdict
from torchrepro.images.wheel_index import Night
from torchrepro.triage.result import PackageChange
from torchrepro.upstream.mirror import CommitInfo

PYTORCH, PROJECT = "pytorch", "project"


class Observation(Struct, frozen=True):
    """How the runs of a test went at one commit: a row in the table of evidence."""

    where: str
    exact: bool  # It ran on the commit's own build, or on one with the same build inputs.
    failed: int
    passed: int
    untestable: int  # All other runs.
    other: str = ""  # How those other runs went, in words.


class Finding(Struct, kw_only=True):
    """The verdict on one test, with the commits that it names and the evidence for it."""

    test: str
    variant: str = ""
    verdict: Verdict
    repository: str = PYTORCH  # Of the commits and the two ends: also PROJECT, a submodule's path, or a pin's name.
    commits: list[str] = []
    details: list[CommitInfo] = []  # Of the same commits.
    good: str | None = None
    bad: str
    backwards: bool = False  # The commits are ones that the bad end lacks, as a fix is.
    good_night: Night | None = None  # The published wheels on each side of the commits.
    bad_night: Night | None = None
    # These seven are of a search between versions.
    versions: list[str] = []  # All that it installed.
    good_release: str | None = None
    bad_release: str | None = None
    good_version: str | None = None  # The closest two that were proved to differ, of any kind.
    bad_version: str | None = None
    untested: list[str] = []  # The versions between those two, or between the two releases.
    comparison: str = ""  # The address of what changed.
    together_with: "Finding | None" = None  # PyTorch's side, where it takes the changes of both to break the test.
    inside: "Finding | None" = None  # Of the search in the submodule or the pin that moved.
    scope: str = ""  # How the test was run: "alone", with its "file", or as a "command".
    posterior: float | None = None  # The confidence in the verdict, from 0 to 1.
    message: str = ""  # The error on the bad end.
    evidence: list[Observation] = []
    packages: list[PackageChange] = []  # How the two images differ.
    culprit_packages: list[CulpritPackage] = []
    remaining: list[PackageChange] = []  # The differences that could not be swapped, where no swap fixed the test.
    metric: Metric | None = None
    notes: list[str] = []
    unfinished: bool = False  # More time, or a compile, could say more.
    next_command: str = ""  # The bisect to run instead, where this one asked the wrong way round.
    by_compiling: str = ""  # The bisect that goes on where a search between versions had to stop.
    reproduce: str = ""  # The command that shows the failure in its image.
    command: str = ""  # The same, for a checkout with no torchrepro.
    environment: dict[str, str] = {}

"""What a bisection says about each test. `bisect --json` prints these."""

from msgspec import Struct

from torchrepro.answers.metric import Metric
from torchrepro.answers.packages import CulpritPackage
from torchrepro.answers.verdicts import Verdict
from torchrepro.images.wheel_index import Night
from torchrepro.triage.result import PackageChange
from torchrepro.upstream.mirror import CommitInfo


class Observation(Struct, frozen=True):
    where: str
    exact: bool  # On binaries with that commit's own build inputs.
    failed: int
    passed: int
    untestable: int  # All other runs.
    other: str = ""  # How those went.


class Finding(Struct, kw_only=True):
    test: str
    variant: str = ""
    verdict: Verdict
    commits: list[str] = []
    details: list[CommitInfo] = []
    good: str | None = None
    bad: str
    backwards: bool = False  # The commits are ones that the bad end lacks, as a fix is.
    good_night: Night | None = None  # The published wheels on each side of the commits.
    bad_night: Night | None = None
    scope: str = ""
    posterior: float | None = None
    message: str = ""
    evidence: list[Observation] = []
    packages: list[PackageChange] = []
    culprit_packages: list[CulpritPackage] = []
    remaining: list[PackageChange] = []
    metric: Metric | None = None
    notes: list[str] = []
    unfinished: bool = False  # More time, or a compile, could say more.
    next_command: str = ""  # The bisect to run instead, where this one asked the wrong way round.
    reproduce: str = ""
    command: str = ""  # The same, for a checkout with no torchrepro.
    environment: dict[str, str] = {}

"""What a finding holds when the search was for a change in a number, such as time or memory."""

from typing import Literal

from msgspec import Struct

from torchrepro.upstream.mirror import CommitInfo

MetricVerdict = Literal["culprit", "suspect", "range", "environment"]  # From the firmest answer down.


class MetricChange(Struct, frozen=True, kw_only=True):
    """How much the number differs between two commits, which are always run in pairs."""

    size: float  # The typical difference within a pair of runs.
    interval: tuple[float, float]  # With 99% confidence.
    pairs: int


class MetricStep(Struct, frozen=True, kw_only=True):
    """A place in the range where the number changes."""

    verdict: MetricVerdict
    commits: list[CommitInfo]  # One, unless it is a range.
    sides: tuple[str, str]  # The `where` of the two measurements that were compared.
    # These are None where the time ran out first.
    before: float | None
    after: float | None
    change: MetricChange | None = None
    share: float | None = None  # Of the change between the ends.
    is_gradual: bool = False
    is_taken_away: bool = False  # The range leads backwards here, so the step comes from losing the commit.

    @property
    def is_contrary(self) -> bool:
        """Whether it goes against the change between the ends, as a revert or a partial fix does."""
        return self.share is not None and self.share < 0


class Samples(Struct, frozen=True, kw_only=True):
    """All the runs of one commit on one set of binaries."""

    commit: str
    position: int  # In commits from the first end.
    where: str
    exact: bool  # It ran on the commit's own build, or on one with the same build inputs.
    typical: float | None  # The trimmed mean. None if no run gave a number.
    values: list[float]
    untestable: int = 0


class Metric(Struct, frozen=True, kw_only=True):
    """The number on the two ends, the steps between them, and every measurement."""

    before: float
    after: float
    name: str = ""  # time, memory, or the pattern.
    unit: str = ""  # s, B, or none.
    change: MetricChange | None = None
    steps: list[MetricStep] = []
    measurements: list[Samples] = []

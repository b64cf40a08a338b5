"""Why a range is no narrower than it is."""

from collections import defaultdict
from collections.abc import Sequence
from math import inf

from torchrepro.bisect.commits.points import Point
from torchrepro.bisect.failure.prober import ImageProber

_MAX_NAMED = 5


def lacks_compiles(prober: ImageProber, inside: Sequence[Point]) -> bool:
    return any(prober.cost(point) == inf and not prober.seen(point).is_untestable for point in inside)


def obstacles(prober: ImageProber, inside: Sequence[Point]) -> list[str]:
    """A sentence for each reason why points inside the range cannot be tested."""
    reasons = defaultdict(list)
    for point in inside:
        if (seen := prober.seen(point)).is_untestable or (seen.runs and not seen.telling):
            reasons[_reason(prober, point)].append(prober.commit_range.sha(point.python)[:12])
    return [f"{reason} {_some(commits)}, so the search cannot tell there." for reason, commits in reasons.items()]


def _reason(prober: ImageProber, point: Point) -> str:
    if runs := prober.tried(point):
        result = prober.oracle.describe(runs[-1])
        return f"It {result} at" if result.startswith("failed") else f"It was {result} at"
    if point.is_compiled and prober.images.is_out_of_reach(point):
        return "PyTorch does not compile at"
    return "No image can be had or trusted for"


def _some(commits: Sequence[str]) -> str:
    more = len(commits) - _MAX_NAMED
    return ", ".join(commits[:_MAX_NAMED]) + (f" and {more:,} more" if more > 0 else "")

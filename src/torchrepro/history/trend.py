"""Judge one test's row of statuses: since when it fails, how often it flakes, and how often it was fixed.

A night on which the test was skipped or not run neither starts nor ends anything.

The flake rate is the share of flakes among the nights on which it ran. A pass on a retry is a flake. A failure of one
night between two passes is a flake only if it has no proved culprit and there are at least two such nights, since a
single one is as likely a commit and its revert.
"""

import re
from collections.abc import Collection
from typing import Self

from msgspec import Struct

_ONE_NIGHT_FAILURE = re.compile("[pk][-s]*f(?=[-s]*[pk])")


def lone_failures(row: str) -> list[int]:
    """List the nights on which the test failed between two passes."""
    return [found.end() - 1 for found in _ONE_NIGHT_FAILURE.finditer(row)] if "f" in row else []


class Trend(Struct, frozen=True):
    """What a row says about its test. Nights are places in `row`, which has the oldest first."""

    row: str
    executed: int
    failures: int
    flake_rate: float
    last_failed: int | None
    last_passed: int | None
    failing_since: int | None
    times_fixed: int  # How often a pass ended a run of failures that was no flake.

    @classmethod
    def of(cls, row: str, proved: Collection[int] = ()) -> Self:
        """Judge a row. `proved` are the nights whose failure has a culprit, and so is no flake."""
        executed = re.sub("[-sc]", "", row)
        last_failed, last_passed = row.rfind("f"), max(row.rfind("p"), row.rfind("k"))
        last_clear = max(last_passed, row.rfind("c"))  # A file's own failure is over once its cases run.
        lone = [night for night in lone_failures(row) if night not in proved]
        flaky_nights = len(lone) if len(lone) > 1 else 0
        flakes = row.count("k") + flaky_nights
        return cls(
            row=row,
            executed=len(executed),
            failures=row.count("f"),
            flake_rate=round(flakes / len(executed), 4) if flakes else 0.0,
            last_failed=last_failed if last_failed >= 0 else None,
            last_passed=last_passed if last_passed >= 0 else None,
            failing_since=row.find("f", last_clear + 1) if last_failed > last_clear else None,
            times_fixed=executed.count("fp") + executed.count("fk") - flaky_nights,
        )

    @property
    def kind(self) -> str:
        if self.failing_since is not None:
            return "failing"
        # A file whose cases fail has no result of its own: their rows tell, and it is not called fixed.
        if not self.executed or self.row.rstrip("-s").endswith("c"):
            return "skipped"
        if self.flake_rate:
            return "flaky"
        return "fixed" if self.failures else "passing"

    @property
    def badness(self) -> tuple[float, int, int]:
        """A sort key among the tests of one kind, largest for the worst."""
        if self.failing_since is not None:
            return self.last_failed or 0, -self.failing_since, self.failures
        return self.flake_rate, self.last_failed or 0, self.failures

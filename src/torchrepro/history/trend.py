"""What one test's row of statuses says. A night on which it was not executed says nothing."""

import re
from collections.abc import Collection
from typing import Self

from msgspec import Struct

_ONE_NIGHT_FAILURE = re.compile("[pk][-s]*f(?=[-s]*[pk])")


def lone_failures(row: str) -> list[int]:
    """The nights on which it failed between two passes."""
    return [found.end() - 1 for found in _ONE_NIGHT_FAILURE.finditer(row)] if "f" in row else []


class Trend(Struct, frozen=True):
    """Nights are places in `row`, which has the oldest first."""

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
        """`proved` are the nights whose failure has a culprit, and so is no flake."""
        executed = row.replace("-", "").replace("s", "")
        last_failed, last_passed = row.rfind("f"), max(row.rfind("p"), row.rfind("k"))
        # Once is a commit and its revert, as likely as not.
        lone = [night for night in lone_failures(row) if night not in proved]
        flaky_nights = len(lone) if len(lone) > 1 else 0
        flakes = row.count("k") + flaky_nights
        return cls(
            row,
            len(executed),
            row.count("f"),
            round(flakes / len(executed), 4) if flakes else 0.0,
            last_failed if last_failed >= 0 else None,
            last_passed if last_passed >= 0 else None,
            row.find("f", last_passed + 1) if last_failed > last_passed else None,
            executed.count("fp") + executed.count("fk") - flaky_nights,
        )

    @property
    def kind(self) -> str:
        if self.failing_since is not None:
            return "failing"
        return "flaky" if self.flake_rate else "fixed" if self.failures else "passing" if self.executed else "skipped"

    @property
    def badness(self) -> tuple[float, int, int]:
        """Among those of one kind."""
        if self.failing_since is not None:
            return self.last_failed or 0, -self.failing_since, self.failures
        return self.flake_rate, self.last_failed or 0, self.failures

"""Where a night's pages lead when they are part of the history site. Each address is relative to the night's folder."""

from dataclasses import dataclass, field
from urllib.parse import quote, urlencode

from torchrepro.model.record import case_key
from torchrepro.model.testid import TestId
from torchrepro.util.text import printable

REPORT, BISECTION = "report.html", "bisect.html"
GENERATOR = "torchrepro history"  # Each page of the site names it, which is how we know our own files.


def anchor(category: str, test: str, variant: str) -> str:
    """The id of a test's part of a page. The site's script makes the same."""
    return printable(f"{category}/{case_key(test, variant)}")


@dataclass(frozen=True)
class SiteLinks:
    night: str
    stamp: str  # A hash of all that the pages were made from.
    older: str | None = None
    newer: str | None = None
    logs: dict[str, dict[int, str]] = field(default_factory=dict)  # By run and step.
    bisected: frozenset[str] = frozenset()  # The anchors that the bisection's page has.

    def history(self, category: str, test: str | None = None, variant: str = "") -> str:
        """The grid, with this night's cell of the test or job open."""
        wanted = {"filter": test, "test": case_key(test, variant)} if test else {}
        return "../../index.html#" + urlencode(wanted | {"job": category, "night": self.night}, errors="replace")

    def log(self, run: str, step: int | None, test: str = "") -> str | None:
        page = None if step is None else self.logs.get(run, {}).get(step)
        name = TestId.parse(test).name
        return page and page + (f"#{quote(printable(name))}" if name else "")

    def bisection(self, category: str, test: str, variant: str) -> str | None:
        place = anchor(category, test, variant)
        return f"{BISECTION}#{quote(place)}" if place in self.bisected else None

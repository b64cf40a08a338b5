"""Link a night's pages to the rest of the history site. Each address is relative to the night's folder."""

from dataclasses import dataclass, field
from urllib.parse import quote, urlencode

from torchrepro.model.record import case_key
from torchrepro.model.testid import TestId
from torchrepro.util.text import printable

REPORT, BISECTION = "report.html", "bisect.html"
GENERATOR = "torchrepro history"  # Each page of the site names it, which is how we know our own files.


def anchor(category: str, test: str, variant: str) -> str:
    """Make the HTML id of a test's part of a page. The history site's script must make the same."""
    return printable(f"{category}/{case_key(test, variant)}")


@dataclass(frozen=True)
class SiteLinks:
    """What one night's pages can link to."""

    night: str
    stamp: str  # A hash of all that the pages were made from.
    older: str | None = None
    newer: str | None = None
    logs: dict[str, dict[int, str]] = field(default_factory=dict)  # The page of each log, by run and step.
    bisected: frozenset[str] = frozenset()  # The anchors that the bisection's page has.

    def history(self, category: str, test: str | None = None, variant: str = "") -> str:
        """Link to the grid, with this night's cell of the test or the job open."""
        wanted = {"filter": test, "test": case_key(test, variant)} if test else {}
        return "../../index.html#" + urlencode(wanted | {"job": category, "night": self.night}, errors="replace")

    def log(self, run: str, step: int | None, test: str = "") -> str | None:
        """Link to a step's log, at the test if one is given. It is None if the site lacks that log."""
        page = None if step is None else self.logs.get(run, {}).get(step)
        name = TestId.parse(test).name
        return f"{page}#{quote(printable(name))}" if page and name else page

    def bisection(self, category: str, test: str, variant: str) -> str | None:
        """Link to a test's evidence on the bisection's page, if it has any."""
        place = anchor(category, test, variant)
        return f"{BISECTION}#{quote(place)}" if place in self.bisected else None

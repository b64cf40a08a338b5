"""A bisection's findings as a page."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec

from torchrepro.answers.findings import Finding
from torchrepro.model.run import MAX_RECORD_BYTES, Run
from torchrepro.report import metrics
from torchrepro.report.chart import Chart
from torchrepro.report.culprits import meaning
from torchrepro.report.html import render_page
from torchrepro.report.links import BISECTION, SiteLinks
from torchrepro.util.errors import UsageError
from torchrepro.util.state import write_atomically
from torchrepro.util.text import printable

FINDINGS_FILE = "bisect.json"


def read_findings(run: Run) -> list[Finding]:
    """Empty for any other run, and for a bisection by an earlier release."""
    path = run.path / FINDINGS_FILE
    if run.record.purpose != "bisect" or path.is_symlink() or not path.is_file():
        return []
    try:
        if path.stat().st_size > MAX_RECORD_BYTES:
            raise ValueError("it is larger than 64 MiB")
        return msgspec.json.decode(path.read_bytes(), type=list[Finding])
    except (ValueError, RecursionError) as error:
        cause = f"{path} is cut off or damaged: {printable(str(error))}."
        raise UsageError(cause, "Fetch or copy the run again.") from None


def _meaning(finding: Finding) -> str:
    return metrics.conclusion(finding) if finding.metric else meaning(finding)


def _title(findings: Sequence[Finding]) -> str:
    verdicts = Counter(finding.verdict for finding in findings)
    changes = [metrics.in_short(finding.metric) for finding in findings[:1] if finding.metric and not findings[1:]]
    counted = (f"{verdict} ({count:,})" if count > 1 else verdict for verdict, count in verdicts.items())
    return ", ".join(filter(None, [*changes, *counted]))


def render_bisection(
    run: Run, findings: Sequence[Finding], site: SiteLinks | None = None, anchors: Sequence[str] = ()
) -> str:
    """In the site, `run` is the night's, and each finding has an anchor."""
    steps = Counter(step.kind for step in run.record.steps if step.started)
    return render_page(
        "bisect.html",
        site,
        anchors=anchors,
        record=run.record,
        findings=findings,
        title=_title(findings),
        is_answered=all(finding.verdict != "inconclusive" for finding in findings),
        runs=steps["tests"] + steps["command"],
        meaning=_meaning,
        metrics=metrics,
        Chart=Chart,
    )


def write_page(run: Run, findings: Sequence[Finding]) -> Path:
    write_atomically(run.path / BISECTION, render_bisection(run, findings).encode())
    return run.path / BISECTION

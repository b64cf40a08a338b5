"""Write a bisection's findings as a page, from the `bisect.json` in its run's folder."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec

from torchrepro.answers.findings import Finding
from torchrepro.answers.verdicts import VERDICTS, Verdict
from torchrepro.model.record import BUILD
from torchrepro.model.run import MAX_RECORD_BYTES, Run
from torchrepro.report import metrics
from torchrepro.report.chart import Chart
from torchrepro.report.html import render_page
from torchrepro.report.links import BISECTION, SiteLinks
from torchrepro.util.errors import UsageError
from torchrepro.util.state import write_atomically
from torchrepro.util.text import printable

FINDINGS_FILE = "bisect.json"


def read_findings(run: Run) -> list[Finding]:
    """Read a bisection's findings. Other runs have none, nor has a bisection that was interrupted or is too old."""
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


def _title(findings: Sequence[Finding]) -> str:
    words = []
    if len(findings) == 1 and findings[0].metric:
        words.append(metrics.in_short(findings[0].metric))
    for verdict, count in Counter(finding.verdict for finding in findings).items():
        words.append(f"{verdict} ({count:,})" if count > 1 else verdict)
    return ", ".join(filter(None, words))


def _tone(verdict: Verdict) -> str:
    """Choose the CSS class that colours a verdict's badge."""
    info = VERDICTS[verdict]
    if info.names_commit or info.is_proved:
        return "answered"
    return "unanswered" if info.is_partial or not info.is_answer else ""


def render_bisection(
    run: Run, findings: Sequence[Finding], site: SiteLinks | None = None, anchors: Sequence[str] = ()
) -> str:
    """Render the page. As a part of the history site, `run` is the night's, and each finding has an anchor."""
    steps = Counter(step.kind for step in run.record.steps if step.started)
    return render_page(
        "bisect.html",
        site,
        anchors=anchors,
        record=run.record,
        findings=findings,
        title=_title(findings),
        is_answered=all(VERDICTS[finding.verdict].is_answer for finding in findings),
        runs=steps["tests"] + steps["command"],
        is_of_build=all(finding.scope == BUILD for finding in findings),
        tone=_tone,
        metrics=metrics,
        Chart=Chart,
    )


def write_page(run: Run, findings: Sequence[Finding]) -> Path:
    """Write the page into the run's folder, and return its path."""
    write_atomically(run.path / BISECTION, render_bisection(run, findings).encode())
    return run.path / BISECTION

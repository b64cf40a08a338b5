"""Put a report's three forms on disk."""

from pathlib import Path
from tempfile import TemporaryDirectory

from torchrepro.report.bisect_page import read_findings, render_bisection
from torchrepro.report.html import render_html
from torchrepro.report.junit import write_junit
from torchrepro.report.markdown import GITHUB_LIMIT, render_markdown
from torchrepro.report.model import Report

_NAMES = {"html": "report.html", "markdown": "summary.md", "junit": "junit.xml"}


def _page(report: Report) -> str:
    """A bisection's steps fail by design, so its page shows what it found instead."""
    run = report.jobs[-1][0]
    findings = read_findings(run)
    return render_bisection(run, findings) if findings else render_html(report)


def write_report(report: Report, folder: Path) -> dict[str, Path]:
    folder.mkdir(parents=True, exist_ok=True)
    # Moved in when all are whole: a damaged record leaves the last report as it was, and no link is written through.
    with TemporaryDirectory(dir=folder, prefix=".draft") as drafts:
        Path(drafts, "html").write_bytes(_page(report).encode())
        Path(drafts, "markdown").write_bytes(render_markdown(report).encode())
        with Path(drafts, "junit").open("wb") as output:
            write_junit((run for run, _ in report.jobs), output)
        return {form: Path(drafts, form).replace(folder / name) for form, name in _NAMES.items()}


def append_job_summary(report: Report, path: Path) -> None:
    """The limit is for the whole file, which the step may have written to already."""
    with path.open("ab") as file:
        gap = b"\n\n" if file.tell() else b""
        if text := render_markdown(report, GITHUB_LIMIT - file.tell() - len(gap)):
            file.write(gap + text.encode())

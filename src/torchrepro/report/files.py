"""Write a report to disk as HTML, Markdown and JUnit."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from torchrepro.report.bisect_page import read_findings, render_bisection
from torchrepro.report.html import render_html
from torchrepro.report.junit import write_junit
from torchrepro.report.markdown import GITHUB_LIMIT, render_markdown
from torchrepro.report.model import Report
from torchrepro.util.errors import UsageError

_NAMES = {"html": "report.html", "markdown": "summary.md", "junit": "junit.xml"}
# How each file begins, in every release. A file that begins otherwise is someone else's.
_STARTS = {
    "html": r"<!doctype html>.*default-src &#39;none&#39;; style-src &#39;sha256-.*x-dns-prefetch-control",
    "markdown": r"## (✅|❌|⚠️) [^\n]* at (\w{12}|unknown)\)\n",
    "junit": r'<\?xml version="1.0" encoding="utf-8"\?>\n<testsuites tests="\d+"( \w+="\d+"){3}>\n',
}


def _check_is_ours(form: str, path: Path) -> None:
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(2000).decode(errors="replace")
        if start and not re.match(_STARTS[form], start, re.DOTALL):
            raise UsageError(f"{path} was not written by `report`.", "Move it, or give --output another folder.")


def check_report_folder(folder: Path) -> None:
    """Refuse a folder where a report would replace someone else's file."""
    for form, name in _NAMES.items():
        _check_is_ours(form, folder / name)


def _page(report: Report) -> str:
    """Render the page. A bisection's steps fail by design, so its page shows what it found instead."""
    run = report.jobs[-1][0]
    findings = read_findings(run)
    return render_bisection(run, findings) if findings else render_html(report)


def write_report(report: Report, folder: Path) -> dict[str, Path]:
    """Write the three files, and return their paths by form. They replace an earlier report, and no other file."""
    check_report_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    # The files move in last, so a damaged record leaves the earlier report whole, and no link is written through.
    with TemporaryDirectory(dir=folder, prefix=".draft") as drafts:
        Path(drafts, "html").write_bytes(_page(report).encode())
        Path(drafts, "markdown").write_bytes(render_markdown(report).encode())
        with Path(drafts, "junit").open("wb") as output:
            write_junit((run for run, _ in report.jobs), output)
        return {form: Path(drafts, form).replace(folder / name) for form, name in _NAMES.items()}


def append_job_summary(report: Report, path: Path) -> None:
    """Add the report to a GitHub job summary. Its size limit counts what the step has already written there."""
    with path.open("ab") as file:
        gap = b"\n\n" if file.tell() else b""
        if text := render_markdown(report, GITHUB_LIMIT - file.tell() - len(gap)):
            file.write(gap + text.encode())

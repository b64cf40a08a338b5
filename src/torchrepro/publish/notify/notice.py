"""Write a notification, and give it the form that Slack or Teams takes.

It has the report's title, the blamed commits, the open causes, each job's counts and command, and the first new
failures. Untrusted text goes only where the service reads no markup and no mentions.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torchrepro.model.run import Run
from torchrepro.report.digest import Digest
from torchrepro.report.model import Report, command_to_show, reason_to_show
from torchrepro.results.build_failure import error_line
from torchrepro.runner.conclusion import brief_reason
from torchrepro.triage.result import Triage
from torchrepro.util.errors import Conclusion, TorchreproError
from torchrepro.util.text import first_line, printable
from torchrepro.util.units import plural
from torchrepro.workspace.actions import current_workflow_run

_MAX_FAILURES = 10
_MAX_BLAMED, _MAX_BROKEN, _MAX_OPEN = 5, 3, 3
_ROOM = 11_000  # Bytes of JSON. Slack refuses blocks of about 13,000 characters, and Teams 28 KB.
_AROUND_A_LINE = 120  # Bytes of JSON that Teams needs around each line.


@dataclass(frozen=True)
class Notice:
    """A notification, in plain text."""

    title: str  # Holds no untrusted text.
    lines: Sequence[str]
    link: str  # To the workflow run, if there is one.
    is_news: bool  # Whether `--notify-on new-failures` sends it.
    pull_requests: Sequence[tuple[str, str]] = ()  # The label and the checked address of each.

    @classmethod
    def of(cls, report: Report) -> "Notice":
        lines = [*_digest_lines(report.digest), *_job_lines(report), *_new_failure_lines(report)]
        is_news = report.digest.is_news or not all(_has_nothing_new(run, triage) for run, triage in report.jobs)
        urls = [record.workflow_run.url for record in report.records if record.workflow_run]
        links = {}
        for commit in report.digest.blamed[:_MAX_BLAMED]:
            if commit.blame.pull_request_url:
                links[f"Pull request {commit.blame.pull_request}"] = commit.blame.pull_request_url
        room = _ROOM - sum(len(url) + _AROUND_A_LINE for url in links.values())
        return cls(f"{report.title} ({report.subject})", _fitted(lines, room), _link(urls), is_news, [*links.items()])

    @classmethod
    def of_error(cls, error: TorchreproError) -> "Notice":
        """Say that no report could be made, and why."""
        lines = [first_line(text, 500) for text in (error.cause, error.fix) if text]
        own = current_workflow_run()
        return cls("No report could be made", _fitted(lines), _link([own.url] if own else []), True)


def _has_nothing_new(run: Run, triage: Triage | None) -> bool:
    """Tell whether a job passed, or its only trouble is tests that failed before. Silence needs proof of that."""
    if run.record.conclusion == Conclusion.FAILURE and triage and not run.record.is_build:  # Then no test ran.
        return bool(triage.still_failing) and not triage.new
    return run.record.conclusion == Conclusion.SUCCESS


def _command_line(command: str) -> str:
    return "  " + printable(command).replace("\n", " ")


def _job_lines(report: Report) -> Iterator[str]:
    for run, _ in report.jobs:
        record = run.record
        counts = "" if record.is_build else f" ({report.counts_of(run)})"
        yield f"{record.category}: {record.conclusion}{counts}, run {record.id}"
        if reason := reason_to_show(record):
            yield f"  {brief_reason(reason)}"
        if command := command_to_show(record):
            yield _command_line(command)


def _new_failure_lines(report: Report) -> Iterator[str]:
    for section in report.sections:
        if section.kind == "new":
            shown = [entry.test for entry in section.entries[:_MAX_FAILURES]]
            which = f", the first {len(shown)}" if section.total > len(shown) else ""
            yield f"New failures ({section.total:,}){which}:"
            for test in shown:
                yield f"  {first_line(test.id, 300)}: {first_line(test.message)}".removesuffix(": ")


def _digest_lines(digest: Digest) -> Iterator[str]:
    for commit in digest.blamed[:_MAX_BLAMED]:
        blame, tests = commit.blame, commit.tests
        unproved = "" if blame.is_proved else " (not confirmed)"
        verb = "broke" if blame.is_proved and commit.is_checked else "may have broken"
        yield f"{commit.label}{unproved}: {blame.commit[:12]} {first_line(blame.subject)}"
        if blame.pull_request_url:
            yield f"  {blame.pull_request_url}"
        for test in tests[:_MAX_BROKEN]:
            remarks = ", ".join([test.run.record.category, *test.remarks])
            yield f"  {verb} {first_line(test.answer.key, 300)} ({remarks})"
        if commit.build_error:
            yield f"  {first_line(error_line(commit.build_error), 300)}"
        if len(tests) > _MAX_BROKEN:
            yield f"  and {len(tests) - _MAX_BROKEN:,} more"
    if len(digest.blamed) > _MAX_BLAMED:
        yield f"The report names {plural(len(digest.blamed) - _MAX_BLAMED, 'more commit')}."
    for failures in digest.open[:_MAX_OPEN]:
        names = first_line(failures.tests[0], 300) + failures.others
        yield f"Still open: {names} ({failures.category}). {failures.state}"
        yield from map(_command_line, failures.commands)
    if len(digest.open) > _MAX_OPEN:
        yield f"The report has {plural(len(digest.open) - _MAX_OPEN, 'more open cause')}."


def _link(urls: list[str]) -> str:
    """Pick the first address that is safe to link to. A record could hold any text as one."""
    return next((url for url in urls if re.fullmatch(r"https?://[\w.:/-]{1,300}", url, re.ASCII)), "")


def _fitted(lines: list[str], room: int = _ROOM) -> list[str]:
    """Keep the lines that fit. None is shortened, since half a command must not be pasted."""
    kept = []
    for line in lines:
        size = len(json.dumps(line)) + _AROUND_A_LINE
        if size <= room:
            kept.append(line)
            room -= size
    if len(kept) < len(lines):
        kept.append("Some lines did not fit. The report has them.")
    return kept


def for_slack(notice: Notice) -> dict[str, Any]:
    """Give the notice as Slack's blocks."""
    parts = [{"type": "rich_text_preformatted", "elements": [{"type": "text", "text": "\n".join(notice.lines)}]}]
    for text, url in notice.pull_requests:
        parts.append({"type": "rich_text_section", "elements": [{"type": "link", "url": url, "text": text}]})
    if notice.link:
        parts.append({"type": "rich_text_section", "elements": [{"type": "link", "url": notice.link}]})
    header = {"type": "header", "text": {"type": "plain_text", "text": first_line(notice.title, 150)}}
    blocks = [header, {"type": "rich_text", "elements": parts}]
    return {"text": notice.title, "mrkdwn": False, "unfurl_links": False, "blocks": blocks}


def for_teams(notice: Notice) -> dict[str, Any]:
    """Give the notice as an Adaptive Card."""

    def paragraph(text: str, **style: str) -> dict[str, Any]:
        # A TextBlock would read Markdown.
        return {"type": "RichTextBlock", "spacing": "Small", "inlines": [{"type": "TextRun", "text": text, **style}]}

    body = [paragraph(notice.title, weight="Bolder"), *(paragraph(line, fontType="Monospace") for line in notice.lines)]
    links = list(notice.pull_requests)
    if notice.link:
        links.append(("Open the run", notice.link))
    actions = [{"type": "Action.OpenUrl", "title": title, "url": url} for title, url in links]
    card = {"type": "AdaptiveCard", "version": "1.2", "body": body, "actions": actions, "msteams": {"width": "Full"}}
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment]}

"""What a notification says, and its form for each service. Other people's text goes only where no markup is read."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torchrepro.report.digest import Digest
from torchrepro.report.model import Report
from torchrepro.runner.conclusion import brief_reason
from torchrepro.util.errors import Conclusion, TorchreproError
from torchrepro.util.text import first_line, printable
from torchrepro.util.units import plural
from torchrepro.workspace.actions import current_workflow_run

_MAX_FAILURES = 10
_MAX_BLAMED, _MAX_BROKEN, _MAX_OPEN = 5, 3, 3
_ROOM = 11_000  # Bytes of JSON. Slack refuses blocks of about 13,000 characters, and Teams 28 KB.
_AROUND_A_LINE = 120  # The JSON that Teams needs for each.


@dataclass(frozen=True)
class Notice:
    title: str  # Only our words and checked names.
    lines: Sequence[str]
    link: str
    is_news: bool
    pull_requests: Sequence[tuple[str, str]] = ()  # Our words for each, and its checked address.

    @classmethod
    def of(cls, report: Report) -> "Notice":
        lines = list(_digest_lines(report.digest))
        for run, _ in report.jobs:
            record, counts = run.record, "" if run.record.is_build else f" ({report.counts_of(run)})"
            lines.append(f"{record.category}: {record.conclusion}{counts}, run {record.id}")
            if record.reason and not (record.conclusion == Conclusion.FAILURE and record.failures):
                lines.append(f"  {brief_reason(record.reason)}")
            if record.reproduce and (record.conclusion != Conclusion.SUCCESS or not record.is_build):
                lines.append("  " + printable(record.reproduce).replace("\n", " "))
        for section in (section for section in report.sections if section.kind == "new"):
            shown = [entry.finding for entry in section.entries[:_MAX_FAILURES]]
            lines.append(
                f"New failures ({section.total:,}){f', the first {len(shown)}' * (section.total > len(shown))}:"
            )
            lines += [f"  {first_line(f.id, 300)}: {first_line(f.message)}".removesuffix(": ") for f in shown]
        # Silence needs proof that a job's only trouble is tests that failed before.
        is_news = report.digest.is_news or not all(
            run.record.conclusion == Conclusion.SUCCESS
            or (run.record.conclusion == Conclusion.FAILURE and triage and triage.still_failing and not triage.new)
            for run, triage in report.jobs
        )
        urls = [record.workflow_run.url for record in report.records if record.workflow_run]
        blames = [commit.blame for commit in report.digest.blamed[:_MAX_BLAMED]]
        links = {f"Pull request {blame.pull_request}": url for blame in blames if (url := blame.pull_request_url)}
        room = _ROOM - sum(len(url) + _AROUND_A_LINE for url in links.values())
        return cls(f"{report.verdict} ({report.subject})", _fitted(lines, room), _link(urls), is_news, [*links.items()])

    @classmethod
    def of_error(cls, error: TorchreproError) -> "Notice":
        lines = [first_line(text, 500) for text in (error.cause, error.fix) if text]
        own = current_workflow_run()
        return cls("No report could be made", _fitted(lines), _link([own.url] if own else []), True)


def _digest_lines(digest: Digest) -> Iterator[str]:
    for commit in digest.blamed[:_MAX_BLAMED]:
        blame, tests = commit.blame, commit.tests
        unproved, verb = ("", "broke") if blame.is_proved else (" (not confirmed)", "may have broken")
        yield f"{commit.label}{unproved}: {blame.commit[:12]} {first_line(blame.subject)}"
        if blame.pull_request_url:
            yield f"  {blame.pull_request_url}"
        for test in tests[:_MAX_BROKEN]:
            remarks = ", ".join([test.run.record.category, *test.remarks])
            yield f"  {verb} {first_line(test.answer.key, 300)} ({remarks})"
        if len(tests) > _MAX_BROKEN:
            yield f"  and {len(tests) - _MAX_BROKEN:,} more"
    if len(digest.blamed) > _MAX_BLAMED:
        yield f"The report names {plural(len(digest.blamed) - _MAX_BLAMED, 'more commit')}."
    for failures in digest.open[:_MAX_OPEN]:
        others = f" and {len(failures.tests) - 1:,} more" * (len(failures.tests) > 1)
        yield f"Still open: {first_line(failures.tests[0], 300)}{others} ({failures.category}). {failures.state}"
        yield from ("  " + printable(line).replace("\n", " ") for line in failures.commands)
    if len(digest.open) > _MAX_OPEN:
        yield f"The report has {plural(len(digest.open) - _MAX_OPEN, 'more open cause')}."


def _link(urls: list[str]) -> str:
    return next((url for url in urls if re.fullmatch(r"https?://[\w.:/-]{1,300}", url, re.ASCII)), "")


def _fitted(lines: list[str], room: int = _ROOM) -> list[str]:
    """Whole lines only: half a command must not be pasted."""
    kept = []
    for line in lines:
        if (size := len(json.dumps(line)) + _AROUND_A_LINE) <= room:
            kept.append(line)
            room -= size
    return kept + ["Some lines did not fit. The report has them."] * (len(kept) < len(lines))


def for_slack(notice: Notice) -> dict[str, Any]:
    parts = [{"type": "rich_text_preformatted", "elements": [{"type": "text", "text": "\n".join(notice.lines)}]}]
    for text, url in notice.pull_requests:
        parts.append({"type": "rich_text_section", "elements": [{"type": "link", "url": url, "text": text}]})
    if notice.link:
        parts.append({"type": "rich_text_section", "elements": [{"type": "link", "url": notice.link}]})
    header = {"type": "header", "text": {"type": "plain_text", "text": first_line(notice.title, 150)}}
    blocks = [header, {"type": "rich_text", "elements": parts}]
    return {"text": notice.title, "mrkdwn": False, "unfurl_links": False, "blocks": blocks}


def for_teams(notice: Notice) -> dict[str, Any]:
    def paragraph(text: str, **style: str) -> dict[str, Any]:
        # A TextBlock would read Markdown.
        return {"type": "RichTextBlock", "spacing": "Small", "inlines": [{"type": "TextRun", "text": text, **style}]}

    body = [paragraph(notice.title, weight="Bolder"), *(paragraph(line, fontType="Monospace") for line in notice.lines)]
    links = [*notice.pull_requests, *[("Open the run", notice.link)] * bool(notice.link)]
    actions = [{"type": "Action.OpenUrl", "title": title, "url": url} for title, url in links]
    card = {"type": "AdaptiveCard", "version": "1.2", "body": body, "actions": actions, "msteams": {"width": "Full"}}
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment]}

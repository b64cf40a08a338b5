"""What a notification says, and its form for each service. Other people's text goes only where no markup is read."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchrepro.report.model import Report
from torchrepro.util.errors import Conclusion, TorchreproError
from torchrepro.util.text import first_line, printable
from torchrepro.workspace.actions import current_workflow_run

_MAX_FAILURES = 10
_ROOM = 11_000  # Bytes of JSON. Slack refuses blocks of about 13,000 characters, and Teams 28 KB.
_AROUND_A_LINE = 120  # The JSON that Teams needs for each.


@dataclass(frozen=True)
class Notice:
    title: str  # Only our words and checked names.
    lines: Sequence[str]
    link: str
    is_news: bool

    @classmethod
    def of(cls, report: Report) -> "Notice":
        lines = []
        for record in report.records:
            counts = "" if record.is_build else f" ({record.counts})"
            lines.append(f"{record.category}: {record.conclusion}{counts}, run {record.id}")
            if record.reason and not (record.conclusion == Conclusion.FAILURE and record.failures):
                lines.append(f"  {first_line(record.reason, 300)}")
            if record.reproduce and (record.conclusion != Conclusion.SUCCESS or not record.is_build):
                lines.append("  " + printable(record.reproduce).replace("\n", " "))
        for section in (section for section in report.sections if section.kind == "new"):
            shown = [entry.finding for entry in section.entries[:_MAX_FAILURES]]
            lines.append(
                f"New failures ({section.total:,}){f', the first {len(shown)}' * (section.total > len(shown))}:"
            )
            lines += [f"  {first_line(f.id, 300)}: {first_line(f.message)}".removesuffix(": ") for f in shown]
        # Silence needs proof that a job's only trouble is tests that failed before.
        is_news = not all(
            run.record.conclusion == Conclusion.SUCCESS
            or (run.record.conclusion == Conclusion.FAILURE and triage and triage.still_failing and not triage.new)
            for run, triage in report.jobs
        )
        urls = [record.workflow_run.url for record in report.records if record.workflow_run]
        return cls(f"{report.verdict} ({report.subject})", _fitted(lines), _link(urls), is_news)

    @classmethod
    def of_error(cls, error: TorchreproError) -> "Notice":
        lines = [first_line(text, 500) for text in (error.cause, error.fix) if text]
        own = current_workflow_run()
        return cls("No report could be made", _fitted(lines), _link([own.url] if own else []), True)


def _link(urls: list[str]) -> str:
    return next((url for url in urls if re.fullmatch(r"https?://[\w.:/-]{1,300}", url, re.ASCII)), "")


def _fitted(lines: list[str]) -> list[str]:
    """Whole lines only: half a command must not be pasted."""
    kept, room = [], _ROOM
    for line in lines:
        if (size := len(json.dumps(line)) + _AROUND_A_LINE) <= room:
            kept.append(line)
            room -= size
    return kept + ["Some lines did not fit. The report has them."] * (len(kept) < len(lines))


def for_slack(notice: Notice) -> dict[str, Any]:
    parts = [{"type": "rich_text_preformatted", "elements": [{"type": "text", "text": "\n".join(notice.lines)}]}]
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
    actions = [{"type": "Action.OpenUrl", "title": "Open the run", "url": notice.link}] if notice.link else []
    card = {"type": "AdaptiveCard", "version": "1.2", "body": body, "actions": actions, "msteams": {"width": "Full"}}
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment]}

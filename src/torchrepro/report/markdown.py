"""A job summary. Other people's text appears only as code, where it cannot format, link or mention anyone."""

import re
from collections.abc import Iterator

from torchrepro.model.testid import TestId
from torchrepro.report.digest import BlamedCommit, BrokenTest, Digest
from torchrepro.report.model import Report, ReportedTest
from torchrepro.triage.result import Cause, Triage
from torchrepro.util.errors import Conclusion
from torchrepro.util.text import first_line, printable, shorten
from torchrepro.util.units import plural

GITHUB_LIMIT = 2**20  # GitHub drops a larger summary whole.
_ROOM_FOR_NOTICE = 600
_MAX_ITEMS = 100
_MAX_DETAILED = 10
_MAX_IN_DIGEST = 20
_ACTIVE = re.compile(r"`[^`]+`|\S*([@#<>\[\]*_`&\\]|://|www\.)\S*")
_MARKS = {Conclusion.SUCCESS: "✅", Conclusion.FAILURE: "❌"}


def render_markdown(report: Report, limit: int = GITHUB_LIMIT) -> str:
    """At most `limit` bytes. The parts come most urgent first, and one that does not fit is named instead."""
    room = limit - _ROOM_FOR_NOTICE
    kept, cut = [], []
    for name, text in _parts(report):
        if (size := len(text.encode()) + 2) <= room:
            kept.append(text)
            room -= size
        else:
            cut.append(name)
    if cut and room >= 0:
        names = ", ".join(dict.fromkeys(cut))
        kept.append(f"**Cut to fit the size limit:** {names}. See `report.html`.")
    return "".join(f"{text}\n\n" for text in kept)


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def code_span(text: str, limit: int = 300) -> str:
    # GitHub does not take a long run of backticks as the start of a span.
    line = re.sub("`{10}(?=`)", r"\g<0> ", first_line(printable(text), limit))
    return f"{_ticks(line, 1)} {line} {_ticks(line, 1)}" if line else ""


def code_block(text: str) -> str:
    # Nor does it count a fence's length past 255.
    text = re.sub("`{100}(?=`)", r"\g<0> ", printable(text))
    return f"{_ticks(text, 3)}text\n{text}\n{_ticks(text, 3)}"


def as_prose(text: str) -> str:
    """Our sentence, which can quote a test's words. What could format, link or mention anyone becomes code."""
    return _ACTIVE.sub(lambda word: code_span(word[0].strip("`")), first_line(text, 500))


def _list(heading: str, items: list[str], total: int) -> str:
    more = [f"and {total - len(items):,} more"] if total > len(items) else []
    return f"### {heading} ({total:,})\n\n" + "\n".join(f"- {item}" for item in (*items, *more))


def digest_blocks(digest: Digest) -> Iterator[str]:
    for commit in digest.blamed[:_MAX_ITEMS]:
        yield _blamed(commit)
    if digest.open:
        yield "### Still open"
    for failures in digest.open[:_MAX_IN_DIGEST]:
        others = f" and {len(failures.tests) - 1:,} more" * (len(failures.tests) > 1)
        lines = [
            f"{code_span(failures.tests[0], 500)}{others} in {failures.category}",
            code_span(failures.message),
            as_prose(failures.state),
        ]
        yield "  \n".join(filter(None, lines))
        if failures.commands:
            yield code_block("\n".join(failures.commands))
    if len(digest.open) > _MAX_IN_DIGEST:
        yield f"And {len(digest.open) - _MAX_IN_DIGEST:,} more causes."


def _blamed(commit: BlamedCommit) -> str:
    blame, tests = commit.blame, commit.tests
    by = f"[Pull request {blame.pull_request}]({blame.pull_request_url}), by" if blame.pull_request else "By"
    items = [*map(broken_test, tests[:_MAX_IN_DIGEST])]
    items += [f"and {len(tests) - len(items):,} more"] * (len(tests) > len(items))
    return "\n\n".join(
        [
            f"### {commit.label}: `{blame.commit[:12]}` {code_span(blame.subject)}",
            f"{by} {code_span(commit.author, 100)}. {commit.claim}",
            "\n".join(f"- {item}" for item in items),
            *[code_block(commit.command)] * bool(commit.command),
        ]
    )


def broken_test(test: BrokenTest) -> str:
    words = [code_span(test.finding.test, 500), code_span(test.finding.variant), f"in {test.run.record.category}"]
    return ", ".join([" ".join(filter(None, words)), *test.remarks])


def _cause(cause: Cause) -> str:
    where = f", {code_span(cause.where)}" if cause.where else ""
    return f"{plural(len(cause.tests), 'test')}{where}: {code_span(cause.message)}"


def _parts(report: Report) -> Iterator[tuple[str, str]]:
    yield "the verdict", f"## {_MARKS.get(report.conclusion, '⚠️')} {report.verdict} ({report.subject})"
    yield from (("culprits and open failures", block) for block in digest_blocks(report.digest))
    yield from [("the jobs", "### Jobs")] if report.digest.blamed or report.digest.open else ()
    rows = ["| Job | Conclusion | Test cases | Run |", "|---|---|---|---|"]
    for run, _ in report.jobs:
        record, counts = run.record, "" if run.record.is_build else report.counts_of(run)
        rows.append(f"| {record.category} | {record.conclusion} | {counts} | `{record.id}` |")
    yield "the jobs", "\n".join(rows)
    for record in report.records:
        if record.reason:
            yield "reasons", f"**{record.category}: {record.conclusion}**\n\n{code_block(shorten(record.reason, 2000))}"
        if record.reproduce and (record.conclusion != Conclusion.SUCCESS or not record.is_build):
            yield "commands", f"To run {record.category} again:\n\n{code_block(record.reproduce)}"
    for section in report.sections:
        entries = section.entries[:_MAX_ITEMS]
        yield section.heading, _list(section.heading, [_entry(entry) for entry in entries], section.total)
    if notes := report.notes:
        yield "notes", _list("Notes", [code_span(note, 500) for note in notes[:_MAX_ITEMS]], len(notes))
    for step in (step for record in report.records for step in record.steps if step.summary):
        yield "summaries", f"### Summary of {code_span(step.name)}\n\n{code_block(step.summary)}"
    if causes := [cause for triage in report.triages for cause in triage.causes]:
        yield "causes", _list("Causes", [*map(_cause, causes[:_MAX_ITEMS])], len(causes))
    for triage in report.changes:
        yield from _changes(triage)
    for entry in [e for section in report.sections for e in section.entries if e.details][:_MAX_DETAILED]:
        body = f"{code_span(entry.finding.id)}\n\n{code_block(entry.details)}"
        name = re.sub(r"[^\w.]+", " ", TestId.parse(entry.finding.id).label, flags=re.ASCII)[:100]
        yield "tracebacks", f"<details><summary>Output of <code>{name}</code></summary>\n\n{body}\n\n</details>"


def _entry(entry: ReportedTest) -> str:
    finding = entry.finding
    words = [code_span(finding.id, 500), code_span(finding.variant), f"in {finding.category}"]
    if finding.known is not None:
        words.append(f"(**known:** {code_span(f'{finding.known} {finding.issue}'.strip())})")
    return " ".join(filter(None, words)) + (f"<br>{code_span(finding.message)}" if finding.message else "")


def _changes(triage: Triage) -> Iterator[tuple[str, str]]:
    if triage.toolchain_changed:
        yield "the toolchain", "**The toolchain image changed.**"
    if triage.commits:
        items = [f"{code_span(commit.sha[:12])} {code_span(commit.subject)}" for commit in triage.commits[:_MAX_ITEMS]]
        yield (
            "commits",
            _list(f"Commits since {code_span((triage.against_sha or '')[:12])}", items, len(triage.commits)),
        )
    if triage.packages:
        items = [code_span(f"{p.name}: {p.before or 'absent'} → {p.after or 'absent'}") for p in triage.packages]
        yield "packages", _list("Package changes", items[:_MAX_ITEMS], len(items))

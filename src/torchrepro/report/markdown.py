"""Write a report as Markdown, for a GitHub job summary, with the pieces that our other Markdown is built from.

Untrusted text appears only as code, where it cannot format, link or mention anyone.
"""

import re
from collections.abc import Container, Iterable, Iterator, Sequence

from torchrepro.model.record import BUILD
from torchrepro.model.testid import TestId
from torchrepro.report.digest import BlamedCommit, BrokenTest, Digest
from torchrepro.report.model import Report, ReportedTest, command_to_show
from torchrepro.report.wording import package_change
from torchrepro.triage.result import Cause, Triage
from torchrepro.util.errors import Conclusion
from torchrepro.util.text import first_line, printable, shorten
from torchrepro.util.units import plural

GITHUB_LIMIT = 2**20  # GitHub drops a larger summary whole.
_ROOM_FOR_NOTICE = 600
_MAX_ITEMS = 100
_MAX_TRACEBACKS = 10
_MAX_IN_DIGEST = 20
_MARKUP = re.compile(r"`[^`]+`|\S*([@#<>\[\]*_`&\\]|://|www\.)\S*")
_MARKS = {Conclusion.SUCCESS: "✅", Conclusion.FAILURE: "❌"}


def _ticks(text: str, least: int) -> str:
    """Make a run of backticks that is longer than any in the text."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def code_span(text: str, limit: int = 300) -> str:
    """Show the first line of untrusted text as inline code."""
    # GitHub does not take a long run of backticks as the start of a span, so such runs are broken up.
    line = re.sub("`{10}(?=`)", r"\g<0> ", first_line(printable(text), limit))
    return f"{_ticks(line, 1)} {line} {_ticks(line, 1)}" if line else ""


def code_block(text: str) -> str:
    """Show untrusted text as a block of code."""
    # GitHub does not count a fence's length past 255, so long runs of backticks are broken up.
    text = re.sub("`{100}(?=`)", r"\g<0> ", printable(text))
    return f"{_ticks(text, 3)}text\n{text}\n{_ticks(text, 3)}"


def as_prose(text: str) -> str:
    """Show a sentence of ours that may quote a test. Any word that could format, link or mention becomes code."""
    return _MARKUP.sub(lambda word: code_span(word[0].strip("`")), first_line(text, 500))


def capped(items: Sequence[str], limit: int, total: int | None = None) -> list[str]:
    """Keep the first `limit` items, and count the rest in a last one. Give `total` if `items` lacks some already."""
    kept = list(items[:limit])
    left_out = (len(items) if total is None else total) - len(kept)
    return [*kept, f"and {left_out:,} more"] if left_out > 0 else kept


def bullets(items: Sequence[str], limit: int, total: int | None = None) -> str:
    """Make a list of the `capped` items."""
    return "\n".join(f"- {item}" for item in capped(items, limit, total))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], numbers: Container[int] = ()) -> str:
    """Make a table. The columns whose indexes are in `numbers` align to the right."""
    rule = "|".join("--:" if column in numbers else "---" for column in range(len(headings)))
    head, *body = [f"| {' | '.join(map(str, row))} |" for row in (headings, *rows)]
    return "\n".join([head, f"|{rule}|", *body])


def render_markdown(report: Report, limit: int = GITHUB_LIMIT) -> str:
    """Write the report in at most `limit` bytes, most urgent part first. A part that does not fit is only named."""
    room = limit - _ROOM_FOR_NOTICE
    kept, cut = [], []
    for name, text in _parts(report):
        size = len(text.encode()) + len("\n\n")
        if size <= room:
            kept.append(text)
            room -= size
        else:
            cut.append(name)
    if cut and room >= 0:
        names = ", ".join(dict.fromkeys(cut))
        kept.append(f"**Cut to fit the size limit:** {names}. See `report.html`.")
    return "".join(f"{text}\n\n" for text in kept)


def _parts(report: Report) -> Iterator[tuple[str, str]]:
    """Yield each block, after the name that it goes by if it has to be cut."""
    yield "the title", f"## {_MARKS.get(report.conclusion, '⚠️')} {report.title} ({report.subject})"
    for block in digest_blocks(report.digest):
        yield "culprits and open failures", block
    yield from _jobs(report)
    for section in report.sections:
        entries = [_entry(entry) for entry in section.entries[:_MAX_ITEMS]]
        yield section.heading, _headed_list(section.heading, entries, section.total)
    if notes := report.notes:
        yield "notes", _headed_list("Notes", [code_span(note, 500) for note in notes[:_MAX_ITEMS]], len(notes))
    for step in (step for record in report.records for step in record.steps if step.summary):
        yield "summaries", f"### Summary of {code_span(step.name)}\n\n{code_block(step.summary)}"
    causes = [cause for triage in report.triages for cause in triage.causes]
    if causes:
        yield "causes", _headed_list("Causes", [_cause(cause) for cause in causes[:_MAX_ITEMS]], len(causes))
    for triage in report.changes:
        yield from _changes(triage)
    detailed = [entry for section in report.sections for entry in section.entries if entry.details]
    for entry in detailed[:_MAX_TRACEBACKS]:
        yield "tracebacks", _traceback(entry)


def digest_blocks(digest: Digest) -> Iterator[str]:
    """Write the blamed commits, and then the failures that are still open."""
    for commit in digest.blamed[:_MAX_ITEMS]:
        yield _blamed(commit)
    if digest.open:
        yield "### Still open"
    for failures in digest.open[:_MAX_IN_DIGEST]:
        lines = [
            _test_in_job(failures.tests[0], "", failures.category, failures.others),
            code_span(failures.message),
            as_prose(failures.state),
        ]
        yield "  \n".join(filter(None, lines))
        if failures.commands:
            yield code_block("\n".join(failures.commands))
    if len(digest.open) > _MAX_IN_DIGEST:
        yield f"And {len(digest.open) - _MAX_IN_DIGEST:,} more causes."


def _blamed(commit: BlamedCommit) -> str:
    blame = commit.blame
    by = f"[Pull request {blame.pull_request}]({blame.pull_request_url}), by" if blame.pull_request else "By"
    blocks = [
        f"### {commit.label}{commit.where}: `{blame.commit[:12]}` {code_span(blame.subject)}",
        f"{by} {code_span(commit.author, 100)}. {commit.claim}",
    ]
    if commit.build_error:
        blocks.append(code_block(commit.build_error))
    if tests := [test for test in commit.tests if not test.run.record.is_build]:
        blocks.append(broken_tests(tests, _MAX_IN_DIGEST))
    blocks += map(as_prose, commit.further)
    if commit.command:
        blocks.append(code_block(commit.command))
    return "\n\n".join(blocks)


def broken_tests(tests: Sequence[BrokenTest], limit: int) -> str:
    """List up to `limit` of the tests that a commit broke."""
    items = []
    for test in tests[:limit]:
        name = _test_in_job(test.finding.test, test.finding.variant, test.run.record.category)
        items.append(", ".join([name, *test.remarks]))
    return bullets(items, limit, len(tests))


def _test_in_job(test: str, variant: str, category: str, others: str = "") -> str:
    if test == category == BUILD:
        return "The build"
    return " ".join(filter(None, [code_span(test, 500) + others, code_span(variant), f"in {category}"]))


def _jobs(report: Report) -> Iterator[tuple[str, str]]:
    if report.digest.blamed or report.digest.open:
        yield "the jobs", "### Jobs"
    rows = []
    for run, _ in report.jobs:
        record = run.record
        counts = "" if record.is_build else report.counts_of(run)
        rows.append((record.category, record.conclusion, counts, f"`{record.id}`"))
    yield "the jobs", table(("Job", "Conclusion", "Test cases", "Run"), rows)
    for record in report.records:
        if record.reason:
            yield "reasons", f"**{record.category}: {record.conclusion}**\n\n{code_block(shorten(record.reason, 2000))}"
        if command := command_to_show(record):
            yield "commands", f"To run {record.category} again:\n\n{code_block(command)}"


def _headed_list(heading: str, items: list[str], total: int) -> str:
    return f"### {heading} ({total:,})\n\n{bullets(items, _MAX_ITEMS, total)}"


def _entry(entry: ReportedTest) -> str:
    test = entry.test
    line = _test_in_job(test.id, test.variant, test.category)
    if test.known is not None:
        why = f"{test.known} {test.issue}".strip()
        line += f" (**known:** {code_span(why)})"
    return f"{line}<br>{code_span(test.message)}" if test.message else line


def _cause(cause: Cause) -> str:
    where = f", {code_span(cause.where)}" if cause.where else ""
    return f"{plural(len(cause.tests), 'test')}{where}: {code_span(cause.message)}"


def _changes(triage: Triage) -> Iterator[tuple[str, str]]:
    if triage.toolchain_changed:
        yield "the toolchain", "**The toolchain image changed.**"
    if triage.commits:
        heading = f"Commits since {code_span((triage.against_sha or '')[:12])}"
        items = [f"{code_span(commit.sha[:12])} {code_span(commit.subject)}" for commit in triage.commits[:_MAX_ITEMS]]
        yield "commits", _headed_list(heading, items, len(triage.commits))
    if triage.packages:
        items = [code_span(package_change(package)) for package in triage.packages[:_MAX_ITEMS]]
        yield "packages", _headed_list("Package changes", items, len(triage.packages))


def _traceback(entry: ReportedTest) -> str:
    # The summary line is HTML, where a code span protects nothing, so the name keeps only plain characters.
    name = re.sub(r"[^\w.]+", " ", TestId.parse(entry.test.id).label, flags=re.ASCII)[:100]
    body = f"{code_span(entry.test.id)}\n\n{code_block(entry.details)}"
    return f"<details><summary>Output of <code>{name}</code></summary>\n\n{body}\n\n</details>"

"""Show how a run ended: its verdict, its failures and how to run it again."""

from collections.abc import Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from torchrepro.cli.terminal import MARGIN, STYLES, Terminal, in_words
from torchrepro.model.notes import NoteKind
from torchrepro.model.progress import job_title
from torchrepro.model.record import Case, Record
from torchrepro.model.run import Run
from torchrepro.runner.conclusion import brief_reason, tests_failed
from torchrepro.triage.quarantine import Allowance
from torchrepro.util.errors import Conclusion
from torchrepro.util.text import first_line, printable
from torchrepro.util.units import plural, show_duration

_MAX_CASES = 30
_MAX_ROWS = 40


def table(*headings: str) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in headings:
        result.add_column(heading, overflow="fold")
    return result


def fitted(
    terminal: Terminal, headings: Sequence[str], rows: Sequence[Sequence[str | Text]], spare: Sequence[str] = ()
) -> Table:
    """Return a table that drops its `spare` columns, in that order, before it folds a cell."""
    columns = dict(zip(headings, zip(*rows, strict=True), strict=True))
    for heading in spare:
        if sum(max(map(len, (name, *cells))) + 3 for name, cells in columns.items()) - 3 > terminal.console.width:
            del columns[heading]
    result = table(*columns)
    for row in zip(*columns.values(), strict=True):
        result.add_row(*row)
    return result


def styled(word: str) -> Text:
    """Return a conclusion or an outcome in its colour."""
    return Text(word, STYLES.get(word, "yellow"))


def show_dry_run(terminal: Terminal, run: Run) -> None:
    for line in (*run.set_up, *(step.command for step in run.record.steps)):
        terminal.write(line + "\n")


def show_run(terminal: Terminal, run: Run, allowance: Allowance | None = None, with_steps: bool = False) -> None:
    """Show a run's summary. `with_steps` adds its table of steps, for a run whose output was not just shown."""
    record = run.record
    terminal.show()
    if with_steps and not record.is_build and record.steps:
        terminal.show(_steps(terminal, record), "")
    show_notes(terminal, record)
    for remark in _remarks(record):
        terminal.tell(remark, "yellow")
    show_cases(terminal, "Flaky", record.flaky, record.counts.flaky)
    terminal.show(f"Record: {run.path}")
    if record.is_build and record.image.id:
        pushed = f", pushed as {record.image.repository}@{record.image.digest}" if record.image.digest else ""
        terminal.show(f"Image: {record.image.ref}{pushed}")
    if cache := _compiler_cache(record):
        terminal.show(cache)
    show_verdict(terminal, record)
    show_cases(terminal, "Failed", record.failures, record.counts.failed)
    is_allowed = record.conclusion == Conclusion.FAILURE and terminal.allows_failures
    if allowance:
        _show_allowance(terminal, allowance)
    if is_allowed:
        terminal.tell("The tests completed with failures, which --allow-failures lets pass.")
    annotate(terminal, record, is_allowed or (allowance is not None and allowance.is_granted))
    if record.conclusion != Conclusion.SUCCESS or not record.is_build:
        show_commands(terminal, "To run this again:", record.reproduce)


def show_overview(terminal: Terminal, runs: Sequence[Run]) -> None:
    """List a night's jobs. A build and one category need no overview."""
    if len(runs) > 2:
        rows = table("Job", "Conclusion", "Run")
        for record in (run.record for run in runs):
            rows.add_row(record.category, styled(record.conclusion), record.id)
        terminal.show("", rows)


def _title(record: Record) -> str:
    torch = record.image.torch
    return job_title(record.platform, record.category, record.sha, torch.version if torch else "")


def annotate(terminal: Terminal, record: Record, is_allowed: bool) -> None:
    """Annotate the GitHub Actions job of a run that did not succeed."""
    if record.conclusion != Conclusion.SUCCESS:
        level = "error" if record.conclusion in (Conclusion.FAILURE, Conclusion.ERROR) and not is_allowed else "warning"
        ending = "completed with failures" if is_allowed else record.conclusion
        title = _title(record)
        terminal.workflow_command(level, f"{title}, {ending}: {brief_reason(record.reason)}")


def show_commands(terminal: Terminal, heading: str, *lines: str) -> None:
    """Show commands under a heading, ready to paste."""
    terminal.show(heading)
    terminal.show(*(f"  {terminal.spell(line)}" for line in lines), style="bold")


def show_notes(terminal: Terminal, record: Record) -> None:
    """Show a run's notes, except those that were given as warnings while it ran."""
    for note in record.notes:
        terminal.note(note)
    for line in record.differences:
        if line not in record.notes_of_kind(NoteKind.OWN_EDITS):  # The note of --src names them.
            terminal.note(f"Not an exact replay. It differs in {line}", gist=line)


def caveat(record: Record) -> str:
    """Return the warning that stands beside a verdict, since the full one may have scrolled away hours ago."""
    if record.edited:
        is_partial = record.notes_of_kind(NoteKind.EDITS_LEFT_OUT)
        return " (with --src, some of it not applied)" if is_partial else " (with --src)"
    remarks = ["with --patch"] * bool(record.patches) + ["not an exact replay"] * bool(record.differences)
    return f" ({', '.join(remarks)})" if remarks else ""


def show_verdict(terminal: Terminal, record: Record) -> None:
    """Show a run's conclusion and its counts on one line."""
    counts, reason = in_words(record.counts), record.reason
    if counts and record.counts.failed and reason == tests_failed(record):
        reason = ""
    title = _title(record)
    show_ending(terminal, record, f" {title}{caveat(record)}", ". ".join(filter(None, [counts, reason])))


def show_ending(terminal: Terminal, record: Record, title: str, reason: str) -> None:
    """Show a run's conclusion in colour, followed by this title and reason."""
    reason = terminal.spell(printable(reason)).replace("\n", f"\n  {MARGIN}")
    word = record.conclusion.upper()
    line = Text(terminal.wrapped(f"{word}{title}{f': {reason}' if reason else ''}"))
    line.stylize(f"bold {STYLES.get(record.conclusion, 'yellow')}", 0, len(word))
    terminal.show(line)


def _show_allowance(terminal: Terminal, allowance: Allowance) -> None:
    """Show what --allow-known lets pass, or why it does not."""
    if allowance.is_granted:
        total = plural(allowance.allowed.total(), "known failure")
        terminal.show(f"--allow-known lets {total} pass. The record still says failure.", style="yellow")
        for entry, count in allowance.allowed.items():
            until = f", until {entry.expires}" if entry.expires else ""
            terminal.show(f"  {entry.test} ({plural(count, 'test')}{until}): {' '.join(entry.explanation.split())}")
        return
    terminal.show("--allow-known does not let this run pass:", style="yellow")
    terminal.show(*(f"  {first_line(obstacle, 700)}" for obstacle in allowance.obstacles[:_MAX_CASES]))
    if (more := len(allowance.obstacles) - _MAX_CASES) > 0:
        terminal.show(f"  and {more:,} more")


def _compiler_cache(record: Record) -> str:
    if (cache := record.compiler_cache) and (total := cache.hits + cache.misses):
        return f"Compiler cache: {cache.hits / total:.0%} hit rate ({cache.hits:,} of {total:,})"
    if any(step.kind == "compile" and step.outcome == "passed" for step in record.steps):
        return f"Compiler cache: {'nothing needed compiling' if cache else 'not used'}"
    return ""


def _steps(terminal: Terminal, record: Record) -> Table:
    long = len(record.steps) > _MAX_ROWS
    rows: list[tuple[str | Text, ...]] = [
        (first_line(step.name), styled(step.outcome), in_words(step.counts), show_duration(step.duration))
        for step in record.steps
        if not (long and step.outcome == "passed")
    ]
    if long:
        rows.append((f"{sum(step.outcome == 'passed' for step in record.steps)} others", styled("passed"), "", ""))
    return fitted(terminal, ("Command", "Outcome", "Test cases", "Time"), rows, spare=("Time", "Test cases"))


def _remarks(record: Record) -> list[str]:
    remarks = []
    for step in record.steps:
        if step.unreported:
            remarks.append(f"{step.name}: {plural(step.unreported, 'case')} left no result.")
        if step.outcome == "empty" and record.conclusion == Conclusion.SUCCESS:
            remarks.append(f"{step.name}: no test case executed.")
        remarks += [f"{step.name}: {hint}" for hint in step.hints]
    return remarks


def show_cases(terminal: Terminal, heading: str, cases: list[Case], total: int) -> None:
    if not cases:
        return
    terminal.show(f"{heading}:", style="bold")
    for case in cases[:_MAX_CASES]:
        variant = f" [{first_line(case.variant)}]" if case.variant else ""
        attempts = f" ({', '.join(case.attempts[:9])})" if case.status == "flaky" else ""
        terminal.show(
            f"  {first_line(case.id, 500)}{variant}{attempts}", style="red" if case.status == "failed" else ""
        )
        terminal.quote(first_line(case.message), indent=4)
    if total > _MAX_CASES:
        terminal.show(f"  and {total - _MAX_CASES:,} more, in results.jsonl")

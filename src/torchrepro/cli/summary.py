"""What a run's end looks like on the terminal."""

from collections import Counter

from rich import box
from rich.table import Table
from rich.text import Text

from torchrepro.cli.terminal import MARGIN, STYLES, Terminal
from torchrepro.investigate.failures.quarantine import Allowance
from torchrepro.model.record import Case, Record
from torchrepro.model.run import Run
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


def styled(word: str) -> Text:
    return Text(word, STYLES.get(word, "yellow"))


def show_dry_run(terminal: Terminal, run: Run) -> None:
    for line in (*run.set_up, *(step.command for step in run.record.steps)):
        terminal.write(line + "\n")


def show_run(terminal: Terminal, run: Run, allowance: Allowance | None = None) -> None:
    record = run.record
    terminal.show("", _block(record), "")
    if not record.is_build and record.steps:
        terminal.show(_steps(record), "")
    for note in _remarks(record):
        terminal.show(note, style="yellow")
    show_cases(terminal, "Flaky", record.flaky, record.counts.flaky)
    terminal.show(f"Record: {run.path}")
    if record.is_build and record.image.id:
        pushed = f", pushed as {record.image.repository}@{record.image.digest}" if record.image.digest else ""
        terminal.show(f"Image: {record.image.ref}{pushed}")
    heading = f" {record.platform} {record.category} at {record.sha[:12]}"
    verdict = Text(record.conclusion.upper(), f"bold {STYLES.get(record.conclusion, 'yellow')}")
    reason = printable(record.reason).replace("\n", f"\n  {MARGIN}")
    terminal.show(Text.assemble(verdict, heading, f": {reason}" if reason else ""))
    show_cases(terminal, "Failed", record.failures, record.counts.failed)
    is_allowed = record.conclusion == Conclusion.FAILURE and terminal.allows_failures
    if allowance:
        _show_allowance(terminal, allowance)
    if is_allowed:
        terminal.show("The tests completed with failures, which --allow-failures lets pass.")
    is_allowed |= allowance is not None and allowance.is_granted
    if record.conclusion != Conclusion.SUCCESS:
        level = "error" if record.conclusion in (Conclusion.FAILURE, Conclusion.ERROR) and not is_allowed else "warning"
        ending = "completed with failures" if is_allowed else record.conclusion
        terminal.workflow_command(level, f"{heading.strip()}, {ending}: {first_line(record.reason)}")
    if record.conclusion != Conclusion.SUCCESS or not record.is_build:
        terminal.show("To run this again:", Text(printable(f"  {record.reproduce}"), "bold"))


def _show_allowance(terminal: Terminal, allowance: Allowance) -> None:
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


def _block(record: Record) -> str:
    """For scripts that read the old system's logs. Only lines without the margin are ours."""
    outcomes = ", ".join(f"{count} {outcome}" for outcome, count in Counter(s.outcome for s in record.steps).items())
    lines = [f"Conclusion: {record.conclusion}", f"Commands: {outcomes or 'none'}"]
    if not record.is_build:
        counts = record.counts
        lines += [f"Passed: {counts.passed}", f"Failed: {counts.failed}", f"Skipped: {counts.skipped}"]
        lines += [f"Flaky: {counts.flaky}", f"Unreported: {sum(step.unreported for step in record.steps)}"]
    elif (cache := record.compiler_cache) and (total := cache.hits + cache.misses):
        lines.append(f"Compiler cache: {cache.hits / total:.0%} hit rate ({cache.hits:,} of {total:,})")
    elif any(step.kind == "compile" and step.outcome == "passed" for step in record.steps):
        lines.append(f"Compiler cache: {'nothing needed compiling' if cache else 'not used'}")
    return "\n".join([":::SUMMARY:::", *lines, ":::END:::"])


def _steps(record: Record) -> Table:
    rows = table("Command", "Outcome", "Passed", "Failed", "Skipped", "Flaky", "Time")
    long = len(record.steps) > _MAX_ROWS
    for step in record.steps:
        if not (long and step.outcome == "passed"):
            counts = step.counts
            numbers = (counts.passed, counts.failed, counts.skipped, counts.flaky)
            cells = [f"{number:,}" if step.kind == "tests" else "" for number in numbers]
            rows.add_row(first_line(step.name), styled(step.outcome), *cells, show_duration(step.duration))
    if long:
        rows.add_row(f"{sum(step.outcome == 'passed' for step in record.steps)} others", styled("passed"))
    return rows


def _remarks(record: Record) -> list[str]:
    remarks = [*record.notes, *(f"Not an exact replay. It differs in {line}" for line in record.differences)]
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
        terminal.show(f"    {MARGIN}{first_line(case.message)}")
    if total > _MAX_CASES:
        terminal.show(f"  and {total - _MAX_CASES:,} more, in results.jsonl")

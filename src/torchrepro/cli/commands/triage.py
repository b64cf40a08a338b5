"""The command triage."""

from typing import Any

import msgspec
from rich.text import Text

from torchrepro.cli.results import Result
from torchrepro.cli.summary import styled
from torchrepro.cli.terminal import MARGIN, Terminal
from torchrepro.investigate.findings import KINDS, Cause, Triage, TriagedTest
from torchrepro.investigate.triage import add_suspects, triage_runs
from torchrepro.options.investigation import LookupOptions
from torchrepro.options.workspace import JobOptions
from torchrepro.store.lookup import find_runs
from torchrepro.util.errors import UsageError, worst
from torchrepro.util.text import first_line
from torchrepro.util.units import plural
from torchrepro.workspace.context import Context

_SHOWN = 20


def run(context: Context, terminal: Terminal, lookup: LookupOptions, jobs: JobOptions) -> Result:
    """Exits 0 when it could compare, whatever it found."""
    runs = find_runs(context, lookup.run, jobs.category)
    triaged = triage_runs(context, runs, lookup.against, jobs.category, with_suspects=False)
    found = [triage for _, triage in triaged if triage]
    if not found:
        record = runs[0].record
        raise UsageError(f"Run {record.id} is a build, which ended in {record.conclusion}.", "`report` shows why.")
    for number, triage in enumerate(found):
        show_triage(terminal, triage, with_changes=all(triage.against_sha != t.against_sha for t in found[:number]))
    for job, ranked in triaged:
        if ranked:
            shown = len(ranked.notes)
            add_suspects(context.for_run(job), ranked)
            for note in ranked.notes[shown:]:
                terminal.show(note, style="yellow")
            _show_suspects(terminal, ranked)
    return Result(0, _document(found))


def _document(found: list[Triage]) -> dict[str, Any]:
    """That of the one job; for several, their lists joined."""
    jobs = msgspec.to_builtins(found)
    joined = {key: [item for job in jobs for item in job[key]] for key in (*KINDS, "causes", "notes")}
    totals = {kind: sum(triage.totals[kind] for triage in found) for kind in KINDS}
    return {**jobs[0], **joined, "totals": totals, "conclusion": worst(t.conclusion for t in found), "jobs": jobs}


def show_triage(terminal: Terminal, triage: Triage, with_changes: bool = True) -> None:
    against = f", against run {triage.against} at {triage.against_sha[:12]}" if triage.against_sha else ""
    title = f"{triage.platform} {triage.category} at {triage.sha[:12]}: "
    terminal.show("", Text.assemble((title, "bold"), styled(triage.conclusion), against))
    for note in triage.notes:
        terminal.show(note, style="yellow")
    for kind, heading in KINDS.items():
        _show_list(
            terminal, heading, [_line(finding, kind) for finding in getattr(triage, kind)[:_SHOWN]], triage.totals[kind]
        )
    if triage.against and not any(triage.totals.values()):
        terminal.show("No test changed its result.")
    causes = [_cause_line(cause) for cause in triage.causes]
    _show_list(terminal, "Failures by cause", causes[:_SHOWN], len(causes))
    if with_changes:
        commits = [f"{commit.sha[:12]} {first_line(commit.subject, 100)}" for commit in triage.commits]
        _show_list(terminal, "Commits in between", commits[:60], len(commits))
        if triage.toolchain_changed:
            terminal.show("The toolchain image changed.", style="yellow")
        packages = [first_line(f"{p.name}: {p.before or 'absent'} -> {p.after or 'absent'}") for p in triage.packages]
        _show_list(terminal, "Packages that changed", packages[:60], len(packages))
    _show_suspects(terminal, triage)


def _show_suspects(terminal: Terminal, triage: Triage) -> None:
    subjects = {commit.sha: first_line(commit.subject, 100) for commit in triage.commits}
    by_file = {finding.id.partition("::")[0]: finding.suspects for finding in triage.new if finding.suspects}
    for file, suspects in list(by_file.items())[:5]:
        terminal.show(f"Commits that fit {first_line(file)} best (a guess, for bisect to check):", style="bold")
        terminal.show(*(f"  {commit[:12]} {subjects[commit]}" for commit in suspects))


def _cause_line(cause: Cause) -> str:
    where = f", {first_line(cause.where)}" if cause.where else ""
    return f"{plural(len(cause.tests), 'test')}{where} {MARGIN}{first_line(cause.message)}"


def _line(finding: TriagedTest, kind: str) -> str:
    variant = f" [{finding.variant}]" if finding.variant else ""
    known = f" (known: {' '.join([*finding.known.split(), *finding.issue.split()])})" if finding.known else ""
    is_first_run = (
        kind == "new" and finding.history and all(e.status in ("not-run", "skipped") for e in finding.history)
    )
    return first_line(f"{finding.id}{variant}{known}{' (not run before)' if is_first_run else ''}", 700)


def _show_list(terminal: Terminal, heading: str, lines: list[str], total: int) -> None:
    if lines:
        terminal.show(f"{heading}: {total:,}", style="bold")
        terminal.show(*(f"  {line}" for line in lines))
    if total > len(lines):
        terminal.show(f"  and {total - len(lines):,} more")

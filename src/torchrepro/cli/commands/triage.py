"""The `triage` command: show what is new in a run, and the commits to suspect."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import msgspec
from rich.text import Text

from torchrepro.cli.results import Result
from torchrepro.cli.summary import styled
from torchrepro.cli.terminal import Terminal
from torchrepro.model.progress import job_title
from torchrepro.model.testid import file_of
from torchrepro.options.runs import LookupOptions
from torchrepro.options.workspace import JobOptions
from torchrepro.store.lookup import find_runs
from torchrepro.triage.result import KINDS, Triage, TriagedTest
from torchrepro.triage.triage import add_suspects, triage_runs
from torchrepro.util.errors import UsageError, worst
from torchrepro.util.text import first_line
from torchrepro.util.units import plural
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import advice

_SHOWN, _FILES_SHOWN = 20, 5
T = TypeVar("T")


def run(context: Context, terminal: Terminal, lookup: LookupOptions, jobs: JobOptions) -> Result:
    """Compare the runs. It exits 0 when it could compare them, whatever it found."""
    runs = find_runs(context, lookup.run, jobs.category)
    triaged = triage_runs(context, runs, lookup.against, jobs.category, with_suspects=False)
    found = [triage for _, triage in triaged if triage]
    if not found:
        record = runs[0].record
        raise UsageError(
            f"Run {record.id} is a build, which ended in {record.conclusion}.",
            f"`{advice(context.options, 'report', lookup.run or record.id)}` shows why.",
        )
    for number, triage in enumerate(found):
        if number:
            terminal.show()
        show_triage(terminal, triage, with_changes=all(triage.against_sha != t.against_sha for t in found[:number]))
    for job, ranked in triaged:
        if ranked:
            shown = len(ranked.notes)
            with terminal.pinning():
                terminal.pin("Ranking the commits in between")
                add_suspects(context.for_run(job), ranked)
            for note in ranked.notes[shown:]:
                terminal.tell(note, "yellow")
    if found[1:] and any(triage.commits for triage in found):
        terminal.show()
    show_suspects(terminal, found)
    return Result(0, _document(found))


def _document(found: list[Triage]) -> dict[str, Any]:
    """Return the one job's JSON document. For several jobs, their lists are joined."""
    jobs = msgspec.to_builtins(found)
    joined = {key: [item for job in jobs for item in job[key]] for key in (*KINDS, "causes", "notes")}
    totals = {kind: sum(triage.totals[kind] for triage in found) for kind in KINDS}
    return {**jobs[0], **joined, "totals": totals, "conclusion": worst(t.conclusion for t in found), "jobs": jobs}


def show_triage(terminal: Terminal, triage: Triage, with_changes: bool = True) -> None:
    title = f"{job_title(triage.platform, triage.category, triage.sha)}: "
    terminal.show(Text.assemble((title, "bold"), styled(triage.conclusion)))
    if triage.against_sha:
        terminal.show(f"Compared with run {triage.against}, at {triage.against_sha[:12]}", style="dim")
    for note in triage.notes:
        terminal.tell(note, "yellow")
    if triage.build_error:
        target = f", at {first_line(triage.build_target)}" if triage.build_target else ""
        terminal.show(f"The build {'fails' if triage.new else 'still fails'}{target}:", style="bold")
        terminal.quote(triage.build_error, indent=2)
    else:
        show_tests(terminal, triage)
    if with_changes:
        if triage.toolchain_changed:
            terminal.show("The toolchain image changed.", style="yellow")
        packages = [first_line(f"{p.name}: {p.before or 'absent'} -> {p.after or 'absent'}") for p in triage.packages]
        for line in _listed(terminal, "Packages that changed", packages[:60], len(packages)):
            terminal.show(f"  {line}")


def show_tests(terminal: Terminal, triage: Triage) -> None:
    """Show the tests whose results changed. A cause that only one test has stands under that test."""
    shared = [cause for cause in triage.causes if len(cause.tests) > 1]
    own = {cause.tests[0]: cause.message for cause in triage.causes if len(cause.tests) == 1}
    for kind, heading in KINDS.items():
        for finding in _listed(terminal, heading, getattr(triage, kind)[:_SHOWN], triage.totals[kind]):
            terminal.show(f"  {_line(finding, kind)}")
            if message := first_line(own.pop(finding.id, "")):
                terminal.quote(message, indent=4)
    if triage.against and not any(triage.totals.values()):
        terminal.show("Of the tests that ran, none changed its result.")
    for cause in _listed(terminal, "Causes that tests share", shared[:_SHOWN], len(shared)):
        terminal.show(f"  {plural(len(cause.tests), 'test')}{f', {first_line(cause.where)}' if cause.where else ''}")
        terminal.quote(first_line(cause.message), indent=4)


def show_suspects(terminal: Terminal, triages: Sequence[Triage]) -> None:
    """Show the suspects of all the jobs together, since they usually have the same commits in between."""
    subjects = {commit.sha: first_line(commit.subject, 100) for triage in triages for commit in triage.commits}
    by_file = {file_of(f.id): f.suspects for t in triages for f in (*t.new, *t.still_failing) if f.suspects}
    files_of = defaultdict(list)
    for file, suspects in by_file.items():
        files_of[tuple(suspects)].append(first_line(file))
    shown = list(files_of.items())[:_FILES_SHOWN]
    for commits, (file, *others) in shown:
        more = f" and {plural(len(others), 'more file')}" if others else ""
        terminal.tell(f"Suspects for {file}{more} (a guess, for bisect to check):", "bold")
        terminal.show(*(f"  {commit[:12]} {subjects[commit]}" for commit in commits))
    if rest := len(subjects.keys() - {commit for commits, _ in shown for commit in commits}):
        terminal.show(f"{'Other commits' if shown else 'Commits'} in between: {rest:,} (--json lists them)")


def _line(finding: TriagedTest, kind: str) -> str:
    variant = f" [{finding.variant}]" if finding.variant else ""
    known = f" (known: {' '.join([*finding.known.split(), *finding.issue.split()])})" if finding.known else ""
    is_first_run = (
        kind == "new" and finding.history and all(e.status in ("not-run", "skipped") for e in finding.history)
    )
    return first_line(f"{finding.id}{variant}{known}{' (not run before)' if is_first_run else ''}", 700)


def _listed(terminal: Terminal, heading: str, items: Sequence[T], total: int) -> Iterator[T]:
    """Yield the items to show, after printing a heading. Then print how many are left out."""
    if items:
        terminal.show(f"{heading}: {total:,}", style="bold")
    yield from items
    if total > len(items):
        terminal.show(f"  and {total - len(items):,} more")

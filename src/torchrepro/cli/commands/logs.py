"""The `logs` command: show the traceback and the output of a run's failed tests."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from heapq import nlargest
from operator import eq

import msgspec
from rich.text import Text

from torchrepro.cli.results import Result
from torchrepro.cli.terminal import MARGIN, STYLES, Terminal
from torchrepro.model.record import Case
from torchrepro.model.run import Run
from torchrepro.model.testid import TestId, file_of, is_case, test_name
from torchrepro.options.runs import CaseOptions, LookupOptions
from torchrepro.options.upkeep import UpkeepOptions
from torchrepro.options.workspace import JobOptions
from torchrepro.report.model import cases
from torchrepro.repro.cases import chosen_cases, with_ids
from torchrepro.store.lookup import find_runs
from torchrepro.triage.logs import FailureLog, log_of_case, logs_beside_tests, one_of_each_cause_first
from torchrepro.util.errors import UsageError, worst
from torchrepro.util.text import first_line, printable
from torchrepro.workspace.context import Context

_DEFAULT_LIMIT = 20


def run(
    context: Context,
    terminal: Terminal,
    lookup: LookupOptions,
    jobs: JobOptions,
    wanted: CaseOptions,
    options: UpkeepOptions,
) -> Result:
    """Show the logs. It exits 0 when it could read them, whatever they hold."""
    runs, limit = find_runs(context, lookup.run, jobs.category), options.limit or _DEFAULT_LIMIT
    if wanted.test:
        others, chosen = [], _named(context, runs, wanted)
    else:
        others = [entry for job in runs for entry in logs_beside_tests(job)]
        chosen = [(job, case) for job in runs for case in cases(job) if case.status in ("failed", "flaky")]
    total = len(others) + len(chosen)
    first = one_of_each_cause_first(chosen)[: max(0, limit - len(others))]
    found = [*others[:limit], *(log_of_case(job, case) for job, case in first)]
    for entry in found:
        _show(terminal, entry)
    conclusion = worst(job.record.conclusion for job in runs)
    if not found:
        terminal.tell(f"No test failed, and the run ended in {conclusion}. --test shows the log of any test.")
    if total > len(found):
        terminal.show("", f"And {total - len(found):,} more. Name one with --test, or raise --limit.")
    return Result(0, {"conclusion": conclusion, "total": total, "logs": msgspec.to_builtins(found)})


def _named(context: Context, runs: Sequence[Run], wanted: CaseOptions) -> list[tuple[Run, Case]]:
    """Return the results of the tests that --test names. Refuse one that the run lacks."""
    if not any(step.kind == "tests" and step.outcome != "not-run" for job in runs for step in job.record.steps):
        raise UsageError(f"Run {runs[0].record.id} ran no tests.", "Leave out --test to see how it ended.")
    wanted = with_ids(wanted, runs)
    # A case with no attempts is a placeholder: for one that the run lacks, or for a file in which nothing failed.
    chosen = [(j, c) for j in runs for c in chosen_cases(context, j, wanted) if c.attempts or not is_case(c.id)]
    for test in wanted.test:
        if not any(test in (case.id, file_of(case.id)) for _, case in chosen):
            name = test if is_case(test) else test_name(test)
            nearest = "".join(f"\n  {first_line(other, 700)}" for other in _nearest(test, runs))
            raise UsageError(
                f"Run {runs[0].record.id} has no result for {name}. These come nearest:{nearest}",
                "Give --test one of its tests, or leave it out to see the failures.",
            )
    return chosen


def _nearest(test: str, runs: Sequence[Run]) -> list[str]:
    """Return the three ids of these runs that are most like a misspelt one."""
    name = _last_name(test)
    # Comparing it closely with each of 200,000 ids would take a minute.
    ids = (case.id for job in runs for case in cases(job))
    alike = nlargest(1000, ids, key=lambda other: sum(map(eq, name, _last_name(other))))
    files = (step.file for job in runs for step in job.record.steps if step.kind == "tests")
    failed = (case.id for job in runs for case in job.record.failures)
    candidates = dict.fromkeys([*failed, *alike, *files])
    return nlargest(3, candidates, key=lambda other: SequenceMatcher(None, name, _last_name(other)).ratio())


def _last_name(test: str) -> str:
    return test_name(TestId.parse(test).label)


def _show(terminal: Terminal, entry: FailureLog) -> None:
    name = first_line(f"{entry.id} [{entry.variant}]" if entry.variant else entry.id, 700)
    status = (entry.status, STYLES.get(entry.status, "yellow"))
    attempts = f"; attempts: {', '.join(entry.attempts)}" if len(set(entry.attempts) | {entry.status}) > 1 else ""
    terminal.show("", Text.assemble(status, ": ", (name, "bold"), f" ({entry.category}{attempts})"))
    shown = entry.log
    kept: list[str] = []
    for text in (printable(entry.traceback).strip(), printable(entry.message).strip()):
        if text not in shown:  # The log usually has both.
            kept.insert(0, text)
            shown += text
    _quote(terminal, "\n".join(kept))
    if entry.log:
        where = f"From line {entry.line} of" if entry.line else "The end of"
        terminal.show(f"{where} {entry.log_file}:", style="dim")
        _quote(terminal, entry.log)
    if entry.note:
        terminal.show(f"{entry.note} {entry.log_file or ''}".strip(), style="yellow")


def _quote(terminal: Terminal, text: str) -> None:
    if text:
        terminal.show(MARGIN + text.replace("\n", f"\n{MARGIN}"))

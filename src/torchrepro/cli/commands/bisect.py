"""The command bisect."""

from dataclasses import replace
from functools import reduce
from math import ceil, log2
from typing import Any

import msgspec

from torchrepro.bisect import questions
from torchrepro.bisect.commit_range import CommitRange
from torchrepro.bisect.driver import bisect
from torchrepro.bisect.questions import Question
from torchrepro.cli.results import Result, exit_code
from torchrepro.cli.terminal import MARGIN, Terminal
from torchrepro.options.investigation import BisectOptions, CaseOptions, LookupOptions
from torchrepro.options.workspace import ExitOptions, JobOptions
from torchrepro.report.culprits import render_findings
from torchrepro.store.lookup import find_runs
from torchrepro.util.errors import EXIT_CODES, Conclusion, UsageError
from torchrepro.util.state import write_atomically
from torchrepro.util.text import printable
from torchrepro.util.units import plural
from torchrepro.workspace.context import Context


def run(
    context: Context,
    terminal: Terminal,
    lookup: LookupOptions,
    jobs: JobOptions,
    wanted: CaseOptions,
    options: BisectOptions,
) -> Result:
    if wanted.test and options.command:
        raise UsageError("--test and --command both say what to run.", "Leave out one of them.")
    if lookup.run and (options.bad or options.command):
        raise UsageError("A run gives the bad commit and the tests.", "Leave out the run, or --bad and --command.")
    if not lookup.run and (options.bad or options.good or options.command):
        asked = questions.from_options(context, options, wanted.test, jobs.category)
    else:
        runs = find_runs(context, lookup.run, jobs.category)
        context = reduce(Context.inheriting, runs, context.for_run(runs[-1]))
        asked = questions.from_runs(context, runs, options, wanted)
    if not asked:
        terminal.show("That run has no new failure. --test names any test, and --flaky takes newly flaky ones.")
        return Result(EXIT_CODES[Conclusion.SKIPPED], {"results": [], "compiles": 0, "probes": 0})
    return _estimate(context, terminal, asked) if context.options.dry_run else answer(context, terminal, asked, options)


def answer(context: Context, terminal: Terminal, asked: list[Question], options: BisectOptions) -> Result:
    terminal.quiet = terminal.hides_test_steps = True
    # The builds of its ends are its own too, and must not become the `last` run that a resume starts from.
    outcome = bisect(replace(context, purpose="bisect"), asked, options)
    budget, run = outcome.budget, outcome.run
    markdown = render_findings(outcome.findings, budget.compiles, budget.probes)
    if outcome.findings:
        write_atomically(run.path / "bisect.md", markdown.encode())
        terminal.write(printable(f"\n{markdown}"))
    else:
        ending = f"{run.record.conclusion.upper()}: {run.record.reason}".replace("\n", f"\n  {MARGIN}")
        terminal.show(ending, "Every verdict so far is kept. The same command goes on from here.", style="yellow")
    terminal.say(f"Record: {run.path}")
    document = {
        "results": msgspec.to_builtins(outcome.findings),
        "compiles": budget.compiles,
        "probes": budget.probes,
        "conclusion": run.record.conclusion,
        "reason": run.record.reason,
        "out_of_budget": budget.ran_out,
        "markdown": markdown,
        "path": str(run.path),
    }
    return Result(exit_code(run, ExitOptions(), dry_run=False), document)


def _estimate(context: Context, terminal: Terminal, asked: list[Question]) -> Result:
    estimates: list[dict[str, Any]] = []
    for question in asked:
        good = question.good.sha if question.good else context.mirror.previous_source(question.bad.sha)
        commits = CommitRange.between(context, good or question.bad.sha, question.bad.sha)
        native = sum(commits.native)
        compiles = {"python": min(native, 1), "native": ceil(log2(max(native, 1)))}
        estimates.append(
            {"test": question.target.id, "commits": commits.last, "native_commits": native, "compiles": compiles}
        )
        terminal.show(
            f"{question.target.id}: {plural(commits.last, 'commit')}, of which {native} change a build input.",
            f"  A Python culprit takes no compile to suspect, and up to {compiles['python']} to confirm.",
            f"  A native one takes about {plural(compiles['native'], 'compile')}, or fewer with stored images.",
        )
    terminal.show("An end with no image is built first. A steady failure takes about 30 test runs, and a rare one 300.")
    return Result(0, {"results": [], "compiles": 0, "probes": 0, "estimates": estimates})

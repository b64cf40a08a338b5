"""The `investigate` command: find the culprits of a night's new failures, and show them."""

from collections.abc import Sequence
from typing import Any

import msgspec

from torchrepro.bisect.driver import conclusion_of
from torchrepro.cli.commands.bisect import write_findings
from torchrepro.cli.rendered import show_markdown
from torchrepro.cli.results import Result, exit_code, worst_code
from torchrepro.cli.terminal import Terminal
from torchrepro.investigate.night import UNCHECKED, NightResult, investigate
from torchrepro.model.run import Run
from torchrepro.options.runs import BisectOptions, LookupOptions
from torchrepro.options.workspace import ExitOptions, JobOptions
from torchrepro.report.digest import read_digest
from torchrepro.report.markdown import digest_blocks
from torchrepro.report.wording import cost
from torchrepro.store.lookup import find_runs
from torchrepro.triage.broken_build import is_broken_build
from torchrepro.util.errors import Conclusion, InfraError
from torchrepro.workspace.context import Context

_NOTHING = "There is no new failed test to investigate."


def run(
    context: Context, terminal: Terminal, lookup: LookupOptions, jobs: JobOptions, options: BisectOptions
) -> Result:
    return answer_night(context, terminal, find_runs(context, lookup.run, jobs.category), options, lookup.run)


def answer_night(
    context: Context, terminal: Terminal, runs: Sequence[Run], options: BisectOptions, name: str | None = None
) -> Result:
    """Investigate these runs and show the answers. It exits 0 when it did its work, whatever it found in the time."""
    before = terminal.quiet, terminal.hides_test_steps
    terminal.quiet = terminal.hides_test_steps = True
    try:
        with terminal.pinning():
            night = investigate(context, runs, options)
    finally:  # Under nox, other sessions follow.
        terminal.quiet, terminal.hides_test_steps = before
    digest = read_digest(context, [(job.run, job.triage) for job in night.jobs], name)
    blocks = list(digest_blocks(digest))
    if not (context.workspace.share and context.workspace.share.tests):  # A Slurm job has only some of the answers.
        show_markdown(terminal, blocks)
        if not blocks:
            terminal.show(_NOTHING)
    for record in (run.record for run in runs if not (run.record.counts.failed or is_broken_build(run.record))):
        if record.conclusion not in (Conclusion.SUCCESS, Conclusion.SKIPPED):
            terminal.warn(f"{record.category} ended in {record.conclusion} with no failed test, so it is left out.")
    for outcome in night.bisections:
        write_findings(context, outcome)
        took = cost(outcome.budget.compiles, outcome.budget.probes, outcome.findings)
        terminal.say(f"\n{took} The evidence is in {outcome.run.path}")
    code, problems = _trouble(night)
    for problem in problems:
        terminal.warn(problem)
        terminal.workflow_command("warning", terminal.spell(problem))
    return Result(code, _document(night, code, problems) | {"markdown": "".join(f"{block}\n\n" for block in blocks)})


def _trouble(night: NightResult) -> tuple[int, list[str]]:
    """Return an exit code, and whatever kept the investigation from doing its work."""
    codes, problems = [], []
    for run in (outcome.run for outcome in night.bisections):
        if run.record.conclusion in (Conclusion.ERROR, Conclusion.CANCELLED):
            codes.append(exit_code(run, ExitOptions(), dry_run=False))
            problems.append(f"The investigation ended early. {run.record.reason}")
    for job in night.jobs:
        record = job.run.record
        problems += [f"A search in {record.category} ended in an error. {error.cause}" for error in job.errors]
        if job.push_error:
            again = f"`torchrepro investigate {record.id} --push` tries again."
            problems.append(f"The answers of {record.category} were not pushed. {job.push_error}\n{again}")
    if problems:
        codes.append(InfraError.exit_code)
    return worst_code(codes), list(dict.fromkeys(problems))


def _document(night: NightResult, code: int, problems: list[str]) -> dict[str, Any]:
    """Return a JSON document like that of `bisect`, in which each result also names its job."""
    answers = [(job.run, answer) for job in night.jobs for answer in job.answers.values()]
    conclusion, reason = conclusion_of([answer.finding for _, answer in answers])
    if not answers:
        reason = _NOTHING
    elif any(answer.is_unchecked(run) for run, answer in answers):
        conclusion, reason = Conclusion.SKIPPED, UNCHECKED
    if problems:
        conclusion = Conclusion.ERROR if code == InfraError.exit_code else Conclusion.CANCELLED
        reason = problems[0]
    results = [
        msgspec.to_builtins(answer.finding_for(run))
        | {"platform": run.record.platform, "category": run.record.category, "since": answer.since}
        | {"checked": not answer.is_unchecked(run), "checked_in": answer.checked_in, "why_open": answer.why_open}
        for run, answer in answers
    ]
    budgets = [outcome.budget for outcome in night.bisections]
    return {
        "results": results,
        "compiles": sum(budget.compiles for budget in budgets),
        "probes": sum(budget.probes for budget in budgets),
        "conclusion": conclusion,
        "reason": reason,
        "out_of_budget": any(budget.ran_out for budget in budgets),
        "path": str(night.bisections[-1].run.path) if night.bisections else None,
    }

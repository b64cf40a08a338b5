"""The `nightly` command: build a commit, run each category, and with --investigate bisect what is new."""

from dataclasses import replace

from torchrepro.cli.jobs import show_runs
from torchrepro.cli.results import Result, several
from torchrepro.cli.resume import resumed, with_request
from torchrepro.cli.summary import show_overview
from torchrepro.cli.terminal import Terminal
from torchrepro.config.categories import requested_categories
from torchrepro.options.runs import BisectOptions, InvestigateOptions
from torchrepro.options.testing import BuildOptions, PlanOptions, RunOptions
from torchrepro.options.workspace import ExitOptions, JobOptions
from torchrepro.testing.nightly import build_then_test
from torchrepro.util.errors import TorchreproError, UsageError
from torchrepro.workspace.context import Context


def run(
    context: Context,
    terminal: Terminal,
    jobs: JobOptions,
    building: BuildOptions,
    options: PlanOptions,
    how: RunOptions,
    exits: ExitOptions,
    after: InvestigateOptions,
    budget: BisectOptions,
) -> Result:
    groups = (jobs, building, options, how, exits, after, budget)
    again = resumed(context, "nightly", how.resume, None, *groups) if how.resume else None
    if again:
        context, exits = replace(again.context, request=None), again.exits(terminal)
        after, budget = InvestigateOptions.of(again.arguments), BisectOptions.of(again.arguments)
    if budget.max_time and not after.investigate:
        raise UsageError("--max-time limits an investigation.", "Add --investigate. --timeout limits the tests.")
    if after.investigate and context.options.untrusted:
        raise UsageError("A pull request's run is not investigated.", "Leave out --investigate or --untrusted.")
    if again:
        runs = again.runs
    else:
        if not (options.tier or options.include):
            options = replace(options, tier="nightly")
        categories = requested_categories(context.config, jobs.categories)
        asked = with_request(context, "nightly", categories, *groups, options)
        runs = build_then_test(asked, categories, building, options, replace(how, build=True))
    result = show_runs(context, terminal, runs, exits)
    if not context.options.dry_run:
        show_overview(terminal, result.runs)
    night = Result(result.exit_code, several(result.runs), result.runs)
    is_cancelled = night.exit_code > 128
    if after.investigate and not (context.options.dry_run or is_cancelled):
        return _investigated(context, terminal, night, budget)
    return night


def _investigated(context: Context, terminal: Terminal, night: Result, budget: BisectOptions) -> Result:
    """Investigate the night. The exit code stays the night's, unless a signal came."""
    from torchrepro.cli.commands.investigate import answer_night

    # The records hold what these options did. Given again, they would apply to every commit that is tried.
    options = replace(context.options, image=None, timeout=None, memory=None)
    try:
        found = answer_night(context.using(options), terminal, night.runs, budget)
    except TorchreproError as error:
        terminal.warn(f"The night was not investigated. {error}")
        return night
    code = found.exit_code if found.exit_code > 128 else night.exit_code
    return Result(code, night.document | {"investigation": found.document}, night.runs)

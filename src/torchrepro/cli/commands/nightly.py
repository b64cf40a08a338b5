"""The command nightly."""

from dataclasses import replace

from torchrepro.cli.jobs import show_runs
from torchrepro.cli.results import Result, several
from torchrepro.cli.summary import styled, table
from torchrepro.cli.terminal import Terminal
from torchrepro.config.categories import requested_categories
from torchrepro.options.testing import BuildOptions, PlanOptions, RunOptions
from torchrepro.options.workspace import ExitOptions, JobOptions
from torchrepro.testing.nightly import build_then_test
from torchrepro.workspace.context import Context


def run(
    context: Context,
    terminal: Terminal,
    jobs: JobOptions,
    building: BuildOptions,
    options: PlanOptions,
    how: RunOptions,
    exits: ExitOptions,
) -> Result:
    if not (options.tier or options.include):
        options = replace(options, tier="nightly")
    categories = requested_categories(context.config, jobs.categories)
    runs = build_then_test(context, categories, building, options, replace(how, build=True))
    result = show_runs(context, terminal, runs, exits)
    if not context.options.dry_run:
        rows = table("Job", "Conclusion", "Test cases", "Run")
        for record in (ended.record for ended in result.runs):
            rows.add_row(
                record.category, styled(record.conclusion), "" if record.is_build else str(record.counts), record.id
            )
        terminal.show("", rows)
    return Result(result.exit_code, several(result.runs), result.runs)

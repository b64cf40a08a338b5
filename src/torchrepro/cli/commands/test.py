"""The `test` command: run or replay one category of tests."""

from torchrepro.cli.commands import sanity
from torchrepro.cli.jobs import run_tests
from torchrepro.cli.results import Result
from torchrepro.cli.terminal import Terminal
from torchrepro.options.testing import BuildOptions, PlanOptions, RunOptions
from torchrepro.options.workspace import ExitOptions, JobOptions
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import SANITY


def run(
    context: Context,
    terminal: Terminal,
    jobs: JobOptions,
    building: BuildOptions,
    options: PlanOptions,
    how: RunOptions,
    exits: ExitOptions,
) -> Result:
    if jobs.category == SANITY:
        return sanity.run(context, terminal, building, options.layer, how, exits)
    if jobs.category and not (how.replay or how.resume):
        context.config.category(jobs.category)
    return run_tests(context, terminal, jobs.category, building, options, how, exits)

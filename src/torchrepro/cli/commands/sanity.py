"""The `sanity` command: run the quick check for pull requests."""

from dataclasses import replace

from torchrepro.cli.jobs import run_tests
from torchrepro.cli.results import Result
from torchrepro.cli.terminal import Terminal
from torchrepro.options.testing import BuildOptions, LayerOptions, PlanOptions, RunOptions
from torchrepro.options.workspace import ExitOptions
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import SANITY


def run(
    context: Context,
    terminal: Terminal,
    building: BuildOptions,
    layer: LayerOptions,
    how: RunOptions,
    exits: ExitOptions,
) -> Result:
    """Run the whole check, whatever filters the other sessions of a nox call were given."""
    context = context.using(replace(context.options, gpus=()))
    how = RunOptions(build=how.build, replay=how.replay, resume=how.resume)
    return run_tests(context, terminal, SANITY, building, PlanOptions(layer=layer), how, exits)

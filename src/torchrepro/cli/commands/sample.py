"""The `sample` command: write a small repository shaped like PyTorch."""

from torchrepro.cli.results import Result
from torchrepro.cli.summary import show_commands
from torchrepro.cli.terminal import Terminal
from torchrepro.options.upkeep import UpkeepOptions
from torchrepro.sample import write_sample
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import line_of


def run(context: Context, terminal: Terminal, options: UpkeepOptions) -> Result:
    assert options.directory
    sample = write_sample(options.directory)
    night = line_of("nightly", "--platform", "sample", "--upstream", str(sample.path), "--categories", "cpu")
    show_commands(terminal, f"Wrote the sample upstream to {sample.path}. Its last nightly is red:", night)
    return Result(0, {"path": str(sample.path), "nights": sample.nights, "culprits": sample.culprits})

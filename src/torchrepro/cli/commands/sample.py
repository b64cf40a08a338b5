"""The command sample."""

import shlex

from torchrepro.cli.results import Result
from torchrepro.cli.terminal import Terminal
from torchrepro.options.upkeep import UpkeepOptions
from torchrepro.sample import write_sample
from torchrepro.workspace.context import Context


def run(context: Context, terminal: Terminal, options: UpkeepOptions) -> Result:
    assert options.directory
    sample = write_sample(options.directory)
    terminal.show(f"Wrote the sample upstream to {sample.path}. Its last nightly is red:")
    terminal.show(f"  torchrepro nightly --platform sample --upstream {shlex.quote(str(sample.path))} --categories cpu")
    return Result(0, {"path": str(sample.path), "nights": sample.nights, "culprits": sample.culprits})

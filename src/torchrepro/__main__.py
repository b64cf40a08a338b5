"""Run the command line as `python -m torchrepro`."""

from torchrepro.cli.main import script

script()

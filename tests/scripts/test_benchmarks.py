"""The benchmarks are too slow for CI, but a move or a rename must not break them unnoticed."""

import sys

from lab import ROOT


def test_every_benchmark_loads_and_is_explained(machine):
    names = [path.stem for path in ROOT.glob("benchmarks/[!_]*.py")]
    listing = machine.call(sys.executable, "-m", "benchmarks", "--help", cwd=ROOT).stdout
    methods = (ROOT / "benchmarks/README.md").read_text()
    assert names and [name for name in names if name not in listing or f"`{name}`" not in methods] == []

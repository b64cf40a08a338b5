"""The benchmarks and the acceptance tests are too slow for CI, but a move or a rename must not break them unnoticed."""

import sys

import pytest

from lab import ROOT


def test_every_benchmark_loads_and_is_explained(machine):
    names = [path.stem for path in ROOT.glob("benchmarks/[!_]*.py")]
    listing = machine.call(sys.executable, "-m", "benchmarks", "--help", cwd=ROOT).stdout
    methods = (ROOT / "benchmarks/README.md").read_text()
    assert names and [name for name in names if name not in listing or f"`{name}`" not in methods] == []


@pytest.mark.parametrize("folder", ["tests/acceptance", "tests/acceptance/compiled"])
def test_every_acceptance_test_loads(machine, folder):
    collect = (sys.executable, "-m", "pytest", "--all", "--collect-only", "-q", f"--override-ini=testpaths={folder}")
    listing = machine.call(*collect, cwd=ROOT).stdout
    files = [f"{folder}/{path.name}" for path in (ROOT / folder).glob("test_*.py")]
    assert files and [file for file in files if f"{file}::" not in listing] == []

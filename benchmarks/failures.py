"""What `investigate` writes, and how long it takes, as a night's failures grow tenfold."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks._harness import TORCHREPRO, Bench, BrokenBenchmark, Measurement
from torchrepro.sample import write_sample

# For each kind of night: its culprits, and whether each test has an error of its own.
NIGHTS = {"one cause": (1, False), "many causes": (10, True)}
_TESTS = """import unittest
from torch import faults
from torch.testing._internal.common_utils import run_tests

class T(unittest.TestCase):
    def check(self, fault, error):
        self.assertFalse(faults.AT[fault], error)
{cases}
if __name__ == "__main__":
    run_tests()
"""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--failures", type=int, default=400, help="for failures: how many the larger night has")


def _faults(culprits: int, broken: int) -> str:
    """Write the module that the tests read. Its lines are far apart, so that any commit can be undone."""
    return "AT = [\n" + "".join(f"    {number < broken},  # {number}\n\n\n" for number in range(culprits)) + "]\n"


def _red_night(bench: Bench, folder: Path, failures: int, culprits: int, has_own_errors: bool) -> list[str]:
    """Run a green night and a red one, and return each test's culprit."""
    sample = write_sample(folder / "upstream")
    git = ("git", "-C", str(sample.path), "-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.com")

    def commit(path: str, text: str) -> str:
        (sample.path / path).write_text(text)
        bench.output(*git, "add", path)
        bench.output(*git, "commit", "--no-gpg-sign", "--no-verify", "-m", f"Change {path}")
        return bench.output(*git, "rev-parse", "HEAD")

    def test(sha: str, code: int) -> None:
        words = ("test", "--category", "cpu", "-i", "test_many", "--build", "--sha", sha)
        bench.cost(*TORCHREPRO, *words, *_options(folder), code=code)

    names = [f"{number:04}".translate(str.maketrans("0123456789", "klmnopqrst")) for number in range(failures)]
    cases = (
        f"    def test_{name}(self): self.check({number % culprits}, '{name if has_own_errors else 'wrong'}')\n"
        for number, name in enumerate(names)
    )
    bench.output(*git, "reset", "--hard", sample.nights[-2])
    commit("torch/faults.py", _faults(culprits, 0))
    test(commit("test/test_many.py", _TESTS.format(cases="".join(cases))), code=0)
    commits = [commit("torch/faults.py", _faults(culprits, number + 1)) for number in range(culprits)]
    test(commit("torch/other.py", ""), code=1)
    return [commits[number % culprits] for number in range(failures)]


def _options(folder: Path) -> tuple[str, ...]:
    return "--platform", "sample", "--upstream", str(folder / "upstream"), "--registry", "none", "--engine", "host"


def investigate(bench: Bench, failures: int, culprits: int, has_own_errors: bool) -> tuple[float, float]:
    """Return the megabytes that the command and its children wrote, and its seconds."""
    with tempfile.TemporaryDirectory(dir=bench.scratch) as name, tempfile.TemporaryFile() as output:
        folder = Path(name)
        bench.env["TORCHREPRO_HOME"] = str(folder / "home")
        try:
            expected = _red_night(bench, folder, failures, culprits, has_own_errors)
            argv, started = (*TORCHREPRO, "investigate", "--json", *_options(folder)), time.perf_counter()
            null = subprocess.DEVNULL
            with subprocess.Popen(argv, env=bench.env, stdin=null, stdout=output, stderr=null) as child:
                os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)  # Its counts last until it is reaped.
                counts = dict(line.split(": ") for line in Path(f"/proc/{child.pid}/io").read_text().splitlines())
        finally:
            bench.env["TORCHREPRO_HOME"] = str(bench.home)
        seconds = time.perf_counter() - started
        output.seek(0)
        results = [] if child.returncode else sorted(json.load(output)["results"], key=lambda result: result["test"])
    if [(one["verdict"], one["commits"]) for one in results] != [("culprit", [commit]) for commit in expected]:
        raise BrokenBenchmark(f"`investigate` did not find the culprit of each of {failures} failures.")
    return int(counts["wchar"]) / 1e6, seconds


def measure(bench: Bench) -> Iterator[Measurement]:
    many = bench.options.failures
    for name, night in NIGHTS.items():
        small, large = (investigate(bench, failures, *night) for failures in (many // 10, many))
        # Linear is 10 and quadratic 100.
        for what, unit, before, after in zip(("bytes written", "time"), ("MB", "s"), small, large, strict=True):
            basis = f"{after:.1f} {unit}, and {before:.1f} {unit} with {many // 10}"
            yield Measurement(f"{many} failures, {name}: {what} against a tenth", after / before, 20, "x", basis)

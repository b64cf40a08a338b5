"""What benchmarks share: timing, and a built sample."""

import argparse
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torchrepro.sample import write_sample

ROOT = Path(__file__).resolve().parents[1]
TORCHREPRO = (sys.executable, "-m", "torchrepro")


class BrokenBenchmark(Exception):
    """The work was not done, so its time would mean nothing."""


@dataclass(frozen=True)
class Measurement:
    name: str
    value: float
    limit: float | None  # None: reported, with no target.
    unit: str
    basis: str = ""

    @property
    def met(self) -> bool:
        return self.limit is None or self.value <= self.limit


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float  # Peak RSS of the largest process among the command and the children that it waited for.

    def against(self, baseline: "Cost", label: str) -> str:
        return f"{self.seconds:.2f} s, {self.seconds / baseline.seconds:.2f}x {label} ({baseline.seconds:.2f} s)"


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.clean_up = ExitStack()
        # Not the temporary folder, which may be in memory.
        (ROOT / ".nox").mkdir(exist_ok=True)
        self.scratch = Path(self.clean_up.enter_context(tempfile.TemporaryDirectory(dir=ROOT / ".nox")))
        self.home = self.scratch / "home"
        self.env = os.environ | {"TORCHREPRO_HOME": str(self.home)}

    def close(self) -> None:
        self.clean_up.close()

    def output(self, *argv: str | Path) -> str:
        done = subprocess.run(argv, env=self.env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            raise _broken(argv, done.returncode, done.stderr)
        return done.stdout.strip()

    def cost(self, *argv: str | Path, code: int = 0) -> Cost:
        null = subprocess.DEVNULL
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            started = time.perf_counter()
            with subprocess.Popen(argv, env=self.env, stdin=null, stdout=null, stderr=errors) as child:
                _, status, usage = os.wait4(child.pid, 0)
                child.returncode = os.waitstatus_to_exitcode(status)
            seconds = time.perf_counter() - started
            if child.returncode != code:
                errors.seek(0)
                raise _broken(argv, child.returncode, errors.read())
        return Cost(seconds, usage.ru_maxrss * 1024 / 1e6)

    def compare(self, *contenders: Callable[[], Cost], rounds: int) -> list[Cost]:
        """The median time and highest peak of each. They take turns, so that a busy spell slows all alike."""
        turns = [[contender() for contender in contenders] for _ in range(self.options.rounds or rounds)]
        return [
            Cost(statistics.median(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))
            for costs in zip(*turns, strict=True)
        ]

    @cached_property
    def sample(self) -> tuple[str, ...]:
        """The options that name a built, green commit of the sample, with `_flood.py` as its test_flood."""
        sample = write_sample(self.scratch / "upstream")
        git = ("git", "-C", str(sample.path), "-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.com")
        self.output(*git, "checkout", "-b", "benchmark", sample.nights[-2])
        shutil.copy(Path(__file__).with_name("_flood.py"), sample.path / "test/test_flood.py")
        self.output(*git, "add", "test/test_flood.py")
        self.output(*git, "commit", "--no-gpg-sign", "--no-verify", "-m", "Add test_flood")
        sha = self.output(*git, "rev-parse", "HEAD")
        options = ("--platform", "sample", "--upstream", str(sample.path), "--registry", "none", "--sha", sha)
        image = json.loads(self.output(*TORCHREPRO, "build", *options, "--json"))["image"]["id"]
        self.clean_up.callback(subprocess.run, ["podman", "rmi", "--force", "--no-prune", image], capture_output=True)
        return options


def _broken(argv: tuple[str | Path, ...], code: int, stderr: str) -> BrokenBenchmark:
    return BrokenBenchmark(f"{shlex.join(map(str, argv))} exited {code}:\n{stderr[-2000:]}")

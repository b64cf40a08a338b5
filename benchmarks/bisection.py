"""`torchrepro bisect` against real `git bisect run` with clean builds, on the sample; and the demo's time."""

import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from benchmarks._harness import ROOT, TORCHREPRO, Bench, BrokenBenchmark, Cost, Measurement
from torchrepro.model.record import StepRecord
from torchrepro.model.run import Run
from torchrepro.model.testid import test_name
from torchrepro.sample import Sample, write_sample


def _steps(bench: Bench, kind: str) -> list[StepRecord]:
    """Newest run first."""
    runs = (Run.open(path.parent) for path in sorted(bench.home.glob("runs/*/run.json"), reverse=True))
    return [step for run in runs for step in run.record.steps if step.kind == kind]


@contextmanager
def _untouched_host(outer: Bench) -> Iterator[Bench]:
    """No turn may profit from the images, verdicts or compiler cache of an earlier one, or of the user."""
    with closing(Bench(outer.options)) as bench:
        # The demo takes no --config-dir, so its images get another name in a copy laid out as the wheel is.
        package = shutil.copytree(ROOT / "src/torchrepro", bench.scratch / "torchrepro")
        for data in ("config", "docker"):
            shutil.copytree(ROOT / data, package / "data" / data)
        platform = package / "data/config/platforms/sample.yml"
        platform.write_text(platform.read_text().replace("torchrepro-sample:", "torchrepro-benchmark:"))
        bench.env["PYTHONPATH"] = os.pathsep.join(filter(None, (str(bench.scratch), os.environ.get("PYTHONPATH"))))
        try:
            yield bench
        finally:
            built = {step.image for step in _steps(bench, "verify")}
            subprocess.run(["podman", "rmi", "--force", "--no-prune", *built], capture_output=True)


@dataclass
class _Race:
    outer: Bench
    sample: Sample
    compiles: dict[str, list[StepRecord]] = field(default_factory=dict)  # In the latest turn.

    @property
    def _options(self) -> tuple[str, ...]:
        return ("--platform", "sample", "--registry", "none", "--upstream", str(self.sample.path))

    def ours(self) -> Cost:
        good, bad = self.sample.nights[-2:]
        with _untouched_host(self.outer) as bench:
            for night in (good, bad):  # As the nightlies would have. git is told the ends, and builds neither.
                bench.output(*TORCHREPRO, "build", *self._options, "--sha", night)
            report = bench.scratch / "report.json"
            bisect = (*TORCHREPRO, "bisect", *self._options, "--good", good, "--bad", bad, "--json")
            cost = bench.cost("sh", "-c", f'{shlex.join((*bisect, "--test", *self.sample.culprits))} > "$0"', report)
            results = json.loads(report.read_text())["results"]
            self._check({found["test"]: found["commits"][0] for found in results if found["verdict"] == "culprit"})
            self.compiles["ours"] = _steps(bench, "compile")[:-2]  # Less the ends.
        return cost

    def git(self) -> Cost:
        good, bad = self.sample.nights[-2:]
        costs, blamed = [], {}
        with _untouched_host(self.outer) as bench:
            git = ("git", "-C", shutil.copytree(self.sample.path, bench.scratch / "checkout"))
            for test in self.sample.culprits:
                file, _, case = test.split("::")
                check = (*TORCHREPRO, "test", *self._options, "--category", "cpu", "--build", "--no-cache")
                script = f'{shlex.join((*check, "-i", test_name(file), "-k", case))} --sha "$(git rev-parse HEAD)"'
                bench.output(*git, "bisect", "start", bad, good)
                costs.append(bench.cost(*git, "bisect", "run", "sh", "-c", script))
                blamed[test] = bench.output(*git, "rev-parse", "refs/bisect/bad")
            self._check(blamed)
            self.compiles["git"] = _steps(bench, "compile")
        return Cost(sum(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))

    def demo(self) -> Cost:
        with _untouched_host(self.outer) as bench:
            cost = bench.cost(*TORCHREPRO, "demo", "--engine", "podman")
            self.compiles["demo"] = _steps(bench, "compile")
        return cost

    def _check(self, blamed: dict[str, str]) -> None:
        if blamed != self.sample.culprits:
            raise BrokenBenchmark(f"Blamed {blamed}, but planted {self.sample.culprits}.")


def measure(bench: Bench) -> Iterator[Measurement]:
    race = _Race(bench, write_sample(bench.scratch / "bisected"))
    # Ours goes first, and makes the toolchain image before any clock starts.
    ours, git, demo = bench.compare(race.ours, race.git, race.demo, rounds=3)
    spent = {
        name: f"{len(steps)} compiles in {sum(step.duration for step in steps):.1f} s"
        for name, steps in race.compiles.items()
    }
    basis = f"{ours.seconds:.1f} s with {spent['ours']}, against {git.seconds:.1f} s with {spent['git']}"
    yield Measurement("bisect, over git bisect run", ours.seconds / git.seconds, None, "x", basis)
    yield Measurement("The demo takes", demo.seconds, 120, "s", spent["demo"])

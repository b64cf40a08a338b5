"""Time and memory of `triage` as the stored runs grow in number."""

import json
import shutil
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

from benchmarks._harness import TORCHREPRO, Bench, BrokenBenchmark, Cost, Measurement
from torchrepro.sample import write_sample

SIZES = (2, 1_000, 10_000)
STEPS = 40  # About the critical tier of a real category.


def _fill(home: Path, green: Path, red: Path, size: int) -> None:
    """The red night, after copies of the green one, each with as many steps as a real run."""
    record = json.loads((green / "run.json").read_bytes())
    record["steps"] = (record["steps"] * STEPS)[:STEPS]
    shutil.copytree(red, home / "runs" / red.name)
    for number in range(size - 1):
        run_id = f"{datetime(2020, 1, 1) + timedelta(hours=number):%Y%m%d-%H%M%S}-{number:08x}"
        folder = home / "runs" / run_id
        folder.mkdir()
        (folder / "run.json").write_text(json.dumps(record | {"id": run_id, "group": run_id, "call": run_id}, indent=2))
        (folder / "results.jsonl").hardlink_to(green / "results.jsonl")


def _triage(bench: Bench, home: Path, is_indexed: bool) -> Cost:
    if not is_indexed:
        (home / "cache/index/runs-1").unlink(missing_ok=True)
    return bench.cost("env", f"TORCHREPRO_HOME={home}", *TORCHREPRO, "triage")


def measure(bench: Bench) -> Iterator[Measurement]:
    sample = write_sample(bench.scratch / "history-upstream")
    test = ("test", "--category=cpu", "--build", "--platform=sample", "--upstream", sample.path, "--allow-failures")
    green, red = (
        Path(json.loads(bench.output(*TORCHREPRO, *test, "--sha", sha, "--json"))["path"]) for sha in sample.nights[-2:]
    )
    homes = {size: bench.scratch / f"home-{size}" for size in SIZES}
    for size, home in homes.items():
        _fill(home, green, red, size)
        found = json.loads(bench.output("env", f"TORCHREPRO_HOME={home}", *TORCHREPRO, "triage", "--json"))
        if not (found["against"] and found["new"]):
            raise BrokenBenchmark(f"With {size:,} runs, triage found no baseline or no new failure.")
    cases = [(size, is_indexed) for size in SIZES[1:] for is_indexed in (True, False)]
    turns = [partial(_triage, bench, homes[size], is_indexed) for size, is_indexed in [(SIZES[0], True), *cases]]
    few, *costs = bench.compare(*turns, rounds=5)
    for (size, is_indexed), cost in zip(cases, costs, strict=True):
        name = f"triage, {size:,} runs{'' if is_indexed else ', no index yet'}"
        yield Measurement(f"{name}: time", cost.seconds, 2, "s", cost.against(few, "with two runs"))
        yield Measurement(f"{name}: peak memory", cost.megabytes, 100, "MB", f"{few.megabytes:.0f} MB with two runs")

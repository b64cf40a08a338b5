"""Time and memory of `history` with 90 nights of 200,000 cases, the size of its site, and what it finds."""

import argparse
import json
import resource
import shutil
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

from benchmarks._harness import TORCHREPRO, Bench, BrokenBenchmark, Cost, Measurement
from benchmarks._nights import MadeUpNights, commit_of, culprit_of

NIGHTS, CASES = 90, 200_000
_BATCH = 10
_READ = (
    "import sys, pathlib, torchrepro.model.run as m; sum(1 for _ in m.Run.open(pathlib.Path(sys.argv[1])).results())"
)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--keep-site", type=Path, metavar="DIR", help="write the site of the made-up nights here")


@cache
def _made_up() -> MadeUpNights:
    return MadeUpNights(NIGHTS, CASES)


def _write(home: Path, night: int) -> Path:
    return _made_up().write(home, night).path


def _planted() -> tuple[dict[str, int], set[str]]:
    nights = _made_up()
    return {nights.ids[test]: night for test, night in nights.broken.items()}, {nights.ids[n] for n in nights.slower}


def measure(bench: Bench) -> Iterator[Measurement]:
    home, site = bench.scratch / "nights-home", bench.options.keep_site or bench.scratch / "nights-site"
    history = ("env", f"TORCHREPRO_HOME={home}", *TORCHREPRO, "history", "--platform=sample")
    index, before = home / "cache/history/sample.sqlite", bench.scratch / "nights-before.sqlite"
    # In another process, since a command's peak memory starts from that of its parent.
    with ProcessPoolExecutor(1) as writer:
        for first in range(0, NIGHTS - 1, _BATCH):
            folders = list(writer.map(partial(_write, home), range(first, min(first + _BATCH, NIGHTS - 1))))
            bench.output(*history)
            if first + _BATCH < NIGHTS:  # The last night's report is compared with the nights before it.
                for folder in folders:  # All would take 3 GB. If `history` indexed one again, it would leave a note.
                    (folder / "results.jsonl").unlink()
        whole_site = bench.cost(*history, "--output", site)
        last = writer.submit(_write, home, NIGHTS - 1).result()
        broken, slower = writer.submit(_planted).result()
    shutil.copy(index, before)
    new_night = bench.cost(*history, "--output", site)
    cpu = defaultdict(list)

    def timed(name: str, *argv: str | Path) -> Cost:
        if name == "a new night":
            shutil.copy(before, index)
        if "--output" in argv:  # That copy knows nothing of the last night's pages.
            bench.output(*argv)
        start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        cost = bench.cost(*argv)
        cpu[name].append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start)
        return cost

    commands: dict[str, tuple[float | None, tuple[str | Path, ...]]] = {
        "a new night": (10, history),
        "indexed": (2, history),
        "indexed, --json": (2, (*history, "--json")),
        "indexed, --test": (2, (*history, "--test=conv2d")),
        "indexed, --output": (None, (*history, "--output", site)),
    }
    turns = [partial(timed, name, *argv) for name, (_, argv) in commands.items()]
    baseline, *costs = bench.compare(partial(bench.cost, sys.executable, "-c", _READ, last), *turns, rounds=5)
    for (name, (limit, _)), cost in zip(commands.items(), costs, strict=True):
        basis = f"{cost.against(baseline, 'reading one night')}; CPU {statistics.median(cpu[name]):.2f} s"
        yield Measurement(f"history, {name}: time", cost.seconds, limit, "s", basis)
    yield Measurement("history, a new night: peak memory", costs[0].megabytes, 300, "MB")
    yield Measurement("history, --output: peak memory", costs[-1].megabytes, None, "MB")
    for name, cost in {"the first --output": whole_site, "--output after a new night": new_night}.items():
        yield Measurement(f"history, {name}: time", cost.seconds, None, "s", f"one call; {cost.megabytes:.0f} MB")
    yield Measurement("history, the index", index.stat().st_size / 1e6, None, "MB")
    whole = f"the whole site has {sum(file.stat().st_size for file in site.rglob('*.*')) / 1e6:.1f} MB"
    yield Measurement("history, the site's first page", (site / "index.html").stat().st_size / 1e6, 2, "MB", whole)
    yield from _findings(bench.output(*history, "--json"), broken, slower)


def _findings(output: str, broken: dict[str, int], slower: set[str]) -> Iterator[Measurement]:
    found = json.loads(output)
    failing = {test["id"]: test for test in found["tests"] if test["failing_since"]}
    if len(found["nights"]) != NIGHTS or any("cannot be read" in note for note in found["notes"]):
        raise BrokenBenchmark(f"history did not use its index for all {NIGHTS} nights: {found['notes']}")
    if failing.keys() != broken.keys() or any(
        test["failing_since"] != commit_of(test["statuses"].index("failed", broken[name]))
        or (test["culprit"] or {}).get("commit") != culprit_of(broken[name])
        for name, test in failing.items()
    ):
        raise BrokenBenchmark("history did not find the planted failures, each with its night and culprit.")
    named = {test["id"] for test in found["tests"] if test["slower"]}
    yield Measurement("history, slower tests missed", len(slower - named), 10, "tests", f"of {len(slower)} planted")
    yield Measurement("history, tests wrongly called slower", len(named - slower), 2, "tests", f"of {CASES:,}")

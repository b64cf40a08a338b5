"""What the delta tier finds on labelled commits of real PyTorch, and how quickly."""

import argparse
import json
import random
import shutil
import statistics
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from benchmarks._harness import TORCHREPRO, Bench, Measurement
from torchrepro.config.loader import load_config
from torchrepro.model.progress import Progress
from torchrepro.selection.index import Index
from torchrepro.selection.likelihood import HEURISTIC, STRUCTURAL, Change, Ranker
from torchrepro.selection.merge import Durations, rank
from torchrepro.selection.trees import WorkingTree

Row = dict[str, Any]
TARGETS = {"5% of the time": 85, "10% of the time": 92, "the top 10": 80}
DIFF_COMMITS = 60


def add_options(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--pytorch-tree", type=Path, help="PyTorch's sources (needed, with --test-seconds)")
    group.add_argument("--cases", type=Path, help="JSON lines with commit, kind, sources and tests (needed)")
    group.add_argument("--predictions", type=Path, help="write each commit's ranking here")


def _recall(rows: list[Row], rankings: dict[str, list[str]], seconds: dict[str, float]) -> dict[str, float]:
    total, median = sum(seconds.values()), statistics.median(seconds.values())
    found = dict.fromkeys(TARGETS, 0)
    for row in rows:
        ranked = rankings[row["commit"]]
        spent = list(accumulate(seconds.get(test, median) for test in ranked))
        lengths = [*(sum(cost <= share * total for cost in spent) for share in (0.05, 0.1)), 10]
        for name, length in zip(TARGETS, lengths, strict=True):
            found[name] += len(set(row["tests"]) & set(ranked[:length]))
    return {name: 100 * count / sum(len(row["tests"]) for row in rows) for name, count in found.items()}


def _speed(bench: Bench, rows: list[Row]) -> Iterator[Measurement]:
    options = bench.options
    select = (*TORCHREPRO, "select", "--tree", options.pytorch_tree, "--durations", options.test_seconds, "--changed")
    shutil.rmtree(bench.home / "cache/index", ignore_errors=True)
    cold = bench.cost(*select, *rows[0]["sources"])
    paths = sorted({path for row in random.Random(0).sample(rows, DIFF_COMMITS) for path in row["sources"]})
    warm, night = bench.compare(
        partial(bench.cost, *select, *rows[0]["sources"]), partial(bench.cost, *select, *paths), rounds=5
    )
    yield Measurement("A cold index takes", cold.seconds, 60, "s")
    yield Measurement("A cold index needs", cold.megabytes, 1000, "MB", "the largest process")
    yield Measurement("A warm selection takes", warm.seconds, 1, "s", warm.against(cold, "a cold one"))
    yield Measurement(f"{DIFF_COMMITS} commits take", night.seconds, 5, "s", f"{len(paths)} files")


def measure(bench: Bench) -> Iterator[Measurement]:
    options = bench.options
    if not (options.pytorch_tree and options.cases and options.test_seconds):
        print("Skipped: it needs --pytorch-tree, --cases and --test-seconds.")
        return
    rows = [json.loads(line) for line in options.cases.read_text().splitlines() if line.strip()]
    seconds = json.loads(options.test_seconds.read_text())
    yield from _speed(bench, rows)

    folder = bench.home / "cache/index"
    index = Index(WorkingTree(options.pytorch_tree.resolve(), folder), folder, Progress())
    summary, rules = index.summary(), load_config("cuda").suite.selection_rules
    variants = {
        "both": Ranker(index, summary, rules),
        "heuristic": Ranker(index, summary, rules, passes=(HEURISTIC,)),
        "structural": Ranker(index, summary, rules, passes=(STRUCTURAL,)),
        "no rules": Ranker(index, summary),
    }
    durations = Durations(seconds, summary.tests)
    rankings = {
        name: {row["commit"]: rank(ranker.likelihoods(map(Change, row["sources"])).chance, durations) for row in rows}
        for name, ranker in variants.items()
    }
    if options.predictions:
        lines = (json.dumps({"commit": commit, "tests": tests}) + "\n" for commit, tests in rankings["both"].items())
        options.predictions.write_text("".join(lines))
    native = [row for row in rows if row["kind"] == "native"]
    for target, least in TARGETS.items():
        figures = {
            name: [_recall(some, ranked, seconds)[target] for some in (rows, native)]
            for name, ranked in rankings.items()
        }
        basis = "recall (native): " + ", ".join(f"{name} {a:.1f} ({n:.1f})" for name, (a, n) in figures.items())
        yield Measurement(f"Labels missed in {target}", 100 - figures["both"][0], 100 - least, "%", basis)
    print(f"The median ranking has {statistics.median(map(len, rankings['both'].values()))} tests.")

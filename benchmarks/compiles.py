"""Warm builds and bisect's compiles against bare ninja, on the real tree that `acceptance --compile` leaves."""

import argparse
import statistics
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path
from typing import Any

import platformdirs

from benchmarks._harness import Bench, BrokenBenchmark, Measurement
from benchmarks._tree import OBJECT, Tree, compile_step_of, on_the_tree

SOURCES = [f"aten/src/ATen/native/{name}.cpp" for name in ("TensorShape", "Itertools", "Fill")]
CHANGES = {"a CMake file": ["caffe2/CMakeLists.txt"], "three sources": SOURCES}


def add_options(group: argparse._ArgumentGroup) -> None:
    default = platformdirs.user_cache_path("torchrepro-acceptance") / "compiled"
    group.add_argument("--compiled", type=Path, default=default, help="the folder of `acceptance -- --compile`")


def _compiled(record: Any) -> set[str]:
    return {name for log in record["path"].glob("logs/*-compile.log") for name in OBJECT.findall(log.read_text())}


def _ended(step: Any) -> datetime:
    return datetime.fromisoformat(step["started"]) + timedelta(seconds=step["duration"])


def _compile_seconds(steps: list[Any]) -> list[float]:
    """From the end of the test run before each compile to the start of the one after: all that lies between."""
    runs = [at for at, step in enumerate(steps) if step["kind"] == "command"]
    gaps = [(steps[one], steps[other]) for one, other in pairwise(runs) if other > one + 1]
    return [(datetime.fromisoformat(after["started"]) - _ended(before)).total_seconds() for before, after in gaps]


def _measure(tree: Tree) -> Iterator[Measurement]:
    good = tree.commit([])
    step = compile_step_of(tree.run("build", "--sha", good))
    for name, paths in CHANGES.items():
        _, bare = tree.bare_ninja(step, paths)
        good = tree.commit(paths)
        ours = _compiled(tree.run("build", "--sha", good))
        basis = f"{len(ours)} objects, and {len(bare)} for bare ninja"
        yield Measurement(f"Objects that differ from ninja's: {name}", len(ours ^ bare), 0, "", basis)

    commits = [tree.commit(SOURCES) for _ in range(4)]
    tree.run("build", "--sha", commits[-1])
    marker = tree.git("show", f"{commits[1]}:{SOURCES[0]}").split()[-1]
    check = f'python -c \'exit("{marker}" in open("{SOURCES[0]}").read())\''
    bisection = tree.run("bisect", "--good", good, "--bad", commits[-1], "--command", check)
    probes = _compile_seconds(bisection["steps"])
    if not probes or len(_compiled(bisection)) != len(SOURCES):
        raise BrokenBenchmark(f"The bisect did not compile those three files. See {bisection['path']}.")
    ours_took = statistics.median(probes)
    bare_took = statistics.median(tree.bare_ninja(step, SOURCES)[0] for _ in range(tree.bench.options.rounds or 3))
    basis = f"{ours_took:.0f} s (median of {len(probes)}), against {bare_took:.0f} s"
    yield Measurement("A bisect's compile, over `ninja install`", ours_took / bare_took, 2, "x", basis)


def measure(bench: Bench) -> Iterator[Measurement]:
    return on_the_tree(bench, _measure)

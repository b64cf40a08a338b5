"""Warm builds and bisect's compiles against bare ninja, on the real tree that `acceptance --compile` leaves."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock

from benchmarks._harness import TORCHREPRO, Bench, BrokenBenchmark, Measurement

SOURCES = [f"aten/src/ATen/native/{name}.cpp" for name in ("TensorShape", "Itertools", "Fill")]
CHANGES = {"a CMake file": ["caffe2/CMakeLists.txt"], "three sources": SOURCES}
_OBJECT = re.compile(r"\] Building \w+ object (\S+)")
_IDENTITY = ("-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.com")


def add_options(group: argparse._ArgumentGroup) -> None:
    default = platformdirs.user_cache_path("torchrepro-acceptance") / "compiled"
    group.add_argument("--compiled", type=Path, default=default, help="the folder of `acceptance -- --compile`")


def _edit(root: Path, paths: Sequence[str]) -> None:
    """With words that the compiler cache has never seen."""
    for path in paths:
        with (root / path).open("a") as file:
            file.write(f"{'//' if path.endswith('.cpp') else '#'} {os.urandom(8).hex()}\n")


@dataclass
class Tree:
    bench: Bench
    folder: Path

    @property
    def builds(self) -> Path:
        return self.folder / "home/cache/builds/small-podman"

    def git(self, *arguments: str) -> str:
        return self.bench.output("git", "-C", self.folder / "upstream", *_IDENTITY, *arguments)

    def commit(self, paths: Sequence[str]) -> str:
        _edit(self.folder / "upstream", paths)
        self.git("commit", "--all", "--allow-empty", "--no-gpg-sign", "--no-verify", "-m", os.urandom(8).hex())
        return self.git("rev-parse", "HEAD")

    def run(self, *arguments: str) -> Any:
        """Returns the record."""
        options = ("--platform=small", "--registry=none", "--json")
        places = (f"--config-dir={self.folder / 'config'}", f"--upstream={self.folder / 'upstream'}")
        home = f"TORCHREPRO_HOME={self.folder / 'home'}"
        path = Path(json.loads(self.bench.output("env", home, *TORCHREPRO, *arguments, *options, *places))["path"])
        record = json.loads((path / "run.json").read_text()) | {"path": path}
        for image in [step["image"] for step in record["steps"] if step["kind"] == "verify"]:
            remove = ["podman", "rmi", "--force", "--no-prune", image]
            self.bench.clean_up.callback(subprocess.run, remove, capture_output=True)
        return record

    def bare_ninja(self, compile_step: Any, paths: Sequence[str]) -> tuple[float, set[str]]:
        """As a developer would: edit the tree, commit, and run ninja. Returns the seconds and the objects."""
        _edit(self.builds / "tree", paths)
        self.bench.output("git", "-C", self.builds / "tree", *_IDENTITY, "commit", "--no-gpg-sign", "-m.", *paths)
        env = compile_step["env"] | {"CCACHE_DIR": "/cache", "CCACHE_COMPILERCHECK": "content"}
        line = ["podman", "run", "--rm", *(f"--env={name}={value}" for name, value in env.items())]
        line += [f"--volume={self.builds / 'tree'}:/pytorch:z", f"--volume={self.builds / 'cache'}:/cache:z"]
        line += [compile_step["image"], "ninja", "-C", "/pytorch/build", "-j", env["MAX_JOBS"], "install"]
        started = time.perf_counter()
        output = self.bench.output(*line)
        return time.perf_counter() - started, set(_OBJECT.findall(output))


def _compile_step(record: Any) -> Any:
    return next(step for step in record["steps"] if step["kind"] == "compile")


def _compiled(record: Any) -> set[str]:
    return {name for log in record["path"].glob("logs/*-compile.log") for name in _OBJECT.findall(log.read_text())}


def _ended(step: Any) -> datetime:
    return datetime.fromisoformat(step["started"]) + timedelta(seconds=step["duration"])


def _compile_seconds(steps: list[Any]) -> list[float]:
    """From the end of the test run before each compile to the start of the one after: all that lies between."""
    runs = [at for at, step in enumerate(steps) if step["kind"] == "command"]
    gaps = [(steps[one], steps[other]) for one, other in pairwise(runs) if other > one + 1]
    return [(datetime.fromisoformat(after["started"]) - _ended(before)).total_seconds() for before, after in gaps]


def _measure(tree: Tree) -> Iterator[Measurement]:
    tree.git("reset", "--hard", "origin/main")
    good = tree.commit([])
    step = _compile_step(tree.run("build", "--sha", good))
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
    tree = Tree(bench, bench.options.compiled)
    if not (tree.builds / "tree/build/build.ninja").exists():
        print("Skipped: it needs the tree of `scripts/nox -s acceptance -- --compile`.", file=sys.stderr)
        return
    with FileLock(tree.folder / "lock"):
        yield from _measure(tree)

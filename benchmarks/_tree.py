"""The real PyTorch tree that `acceptance --compile` leaves, compiled and warm."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from benchmarks._harness import TORCHREPRO, Bench, Measurement

OBJECT = re.compile(r"\] Building \w+ object (\S+)")
_IDENTITY = ("-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.com")


def _edit(root: Path, paths: Sequence[str], words: str = "") -> None:
    """Add a comment to each file, by default one that the compiler cache has never seen."""
    for path in paths:
        with (root / path).open("a") as file:
            file.write(f"{'//' if path.endswith('.cpp') else '#'} {words or os.urandom(8).hex()}\n")


def in_toolchain(compile_step: Any, builds: Path, *volumes: str) -> list[str]:
    """The start of a line that runs in the tree of `builds`, with its compiler cache."""
    env = compile_step["env"] | {"CCACHE_DIR": "/cache", "CCACHE_COMPILERCHECK": "content"}
    mounted = (f"{builds / 'tree'}:/pytorch", f"{builds / 'cache'}:/cache", *volumes)
    line = ["podman", "run", "--rm", "--workdir=/pytorch", *(f"--env={name}={value}" for name, value in env.items())]
    return [*line, *(f"--volume={volume}:z" for volume in mounted), compile_step["image"]]


@dataclass
class Tree:
    bench: Bench
    folder: Path

    @property
    def builds(self) -> Path:
        return self.folder / "home/cache/builds/small-podman"

    def git(self, *arguments: str) -> str:
        return self.bench.output("git", "-C", self.folder / "upstream", *_IDENTITY, *arguments)

    def commit(self, paths: Sequence[str], words: str = "") -> str:
        _edit(self.folder / "upstream", paths, words)
        self.git("commit", "--all", "--allow-empty", "--no-gpg-sign", "--no-verify", "-m", os.urandom(8).hex())
        return self.git("rev-parse", "HEAD")

    def run(self, *arguments: str) -> Any:
        """Returns the record, with the command's own JSON as `result`."""
        options = ("--platform=small", "--registry=none", "--json")
        places = (f"--config-dir={self.folder / 'config'}", f"--upstream={self.folder / 'upstream'}")
        home = f"TORCHREPRO_HOME={self.folder / 'home'}"
        result = json.loads(self.bench.output("env", home, *TORCHREPRO, *arguments, *options, *places))
        path = Path(result["path"])
        record = json.loads((path / "run.json").read_text()) | {"path": path, "result": result}
        for image in [step["image"] for step in record["steps"] if step["kind"] == "verify"]:
            remove = ["podman", "rmi", "--force", "--no-prune", image]
            self.bench.clean_up.callback(subprocess.run, remove, capture_output=True)
        return record

    def bare_ninja(self, compile_step: Any, paths: Sequence[str]) -> tuple[float, set[str]]:
        """As a developer would: edit the tree, commit, and run ninja. Returns the seconds and the objects."""
        _edit(self.builds / "tree", paths)
        self.bench.output("git", "-C", self.builds / "tree", *_IDENTITY, "commit", "--no-gpg-sign", "-m.", *paths)
        jobs = compile_step["env"]["MAX_JOBS"]
        line = [*in_toolchain(compile_step, self.builds), "ninja", "-C", "/pytorch/build", "-j", jobs, "install"]
        started = time.perf_counter()
        output = self.bench.output(*line)
        return time.perf_counter() - started, set(OBJECT.findall(output))


def compile_step_of(record: Any) -> Any:
    return next(step for step in record["steps"] if step["kind"] == "compile")


def on_the_tree(bench: Bench, measure: Callable[[Tree], Iterator[Measurement]]) -> Iterator[Measurement]:
    tree = Tree(bench, bench.options.compiled)
    if not (tree.builds / "tree/build/build.ninja").exists():
        print("Skipped: it needs the tree of `scripts/nox -s acceptance -- --compile`.", file=sys.stderr)
        return
    with FileLock(tree.folder / "lock"):
        tree.git("reset", "--hard", "origin/main")
        yield from measure(tree)

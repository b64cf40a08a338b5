"""`bisect` against `git bisect run` with a warm in-place build, on real PyTorch with real compiles."""

import random
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks._harness import Bench, BrokenBenchmark, Measurement
from benchmarks._tree import Tree, compile_step_of, in_toolchain, on_the_tree

COMMITS = 60
FILES_IN_A_COMMIT = 3
# The tree's own repository is shallow. setup.py builds two libraries outside the tree, where `develop` would not.
_SET_UP = """
rm -rf .git && git init --quiet && git fetch --quiet /upstream "$1" "$2" && git reset --quiet "$1"
git checkout --quiet "$2"
for package in torch functorch; do cp build/lib.*/$package/_C.*.so $package/; done
sh -c "$0" >/dev/null 2>&1 || test $? = 1
"""
_BUILD = 'ninja -C build -j "$MAX_JOBS"'
_CHECK = _BUILD + " install || exit 125; cd test && PYTHONPATH=/pytorch python {file} {case}"
_BISECT = 'git bisect start "$1" "$2" >&2 && git bisect run sh -c "$0" >&2 && git rev-parse refs/bisect/bad'
_SHAPE = "aten/src/ATen/native/TensorShape.cpp"


@dataclass(frozen=True)
class Fault:
    name: str
    path: str
    old: str
    new: str
    test: str | None  # With None, the build fails.
    options: tuple[str, ...]
    limit: float

    @property
    def check(self) -> str:
        """The command for `git bisect run`."""
        if self.test is None:
            return _BUILD
        file, *case = self.test.removeprefix("test/").split("::")
        return _CHECK.format(file=file, case=".".join(case))


PYTHON = Fault(
    "A Python suspect",
    "torch/utils/dlpack.py",
    "return _from_dlpack(dlpack)",
    "return _from_dlpack(dlpack).clone()",
    "test/test_dlpack.py::TestTorchDlPackCPU::test_dlpack_shared_storage_cpu",
    ("--no-confirm",),
    0.55,
)
NATIVE = Fault(
    "A confirmed native culprit",
    _SHAPE,
    "view(-1).diag(offset);",
    "view(-1).diag(-offset);",
    "test/test_tensor_creation_ops.py::TestTensorCreationCPU::test_diagflat_cpu",
    (),
    1.2,
)
BUILD = Fault("A compile error", _SHAPE, NATIVE.old, "view(-1).diag(ofset);", None, ("--build",), 0.5)


def _history(tree: Tree, good: str, native: Fault) -> tuple[str, dict[Fault, str]]:
    """Add the commits to `good`, and return the last and the culprits.

    Each edits a few files, drawn from ATen's operators or from torch's own modules and torch.nn's. Two histories on one
    good commit differ only in their native fault.
    """
    rng = random.Random(0)
    tree.git("reset", "--hard", good)
    pools = [
        tree.git("ls-files", *patterns).split()
        for patterns in ([":(glob)torch/*.py", "torch/nn/*.py"], [":(glob)aten/src/ATen/native/*.cpp"])
    ]
    kinds = rng.sample([0, 1] * (COMMITS // 2), COMMITS)
    places = {
        rng.choice([at for at in range(COMMITS) if kinds[at] == kind]): fault
        for kind, fault in enumerate((PYTHON, native))
    }
    commits = []
    for at, kind in enumerate(kinds):
        if fault := places.get(at):
            file = tree.folder / "upstream" / fault.path
            file.write_text(file.read_text().replace(fault.old, fault.new))
        paths = rng.sample(pools[kind], FILES_IN_A_COMMIT)
        commits.append(tree.commit([fault.path, *paths[1:]] if fault else paths, words=f"{good} {at}"))
    tree.git("branch", "--force", "that-builds" if native.test else "broken")  # So that it can be fetched.
    return commits[-1], {fault: commits[at] for at, fault in places.items()}


def _copy(tree: Tree, source: Path, target: Path) -> None:
    """Replace a build tree, its checkout and its compiler cache, keeping the times that ninja goes by."""
    target.mkdir(exist_ok=True)
    for name in ("source", "tree", "cache"):
        shutil.rmtree(target / name, ignore_errors=True)
        tree.bench.output("cp", "--archive", "--reflink=auto", source / name, target)
    tree.bench.output("sync")


def _git(tree: Tree, step: Any, fault: Fault, built: str, good: str, bad: str) -> tuple[float, str]:
    """Bisect in a copy of the kept tree, which is at the commit `built`, and all in one container."""
    copy = tree.bench.scratch / "in-place"
    _copy(tree, tree.builds, copy)
    shell = [*in_toolchain(step, copy, f"{tree.folder / 'upstream'}:/upstream"), "sh", "-ec"]
    tree.bench.output(*shell, _SET_UP, fault.check, built, bad)
    started = time.perf_counter()
    blamed = tree.bench.output(*shell, _BISECT, fault.check, bad, good)
    return time.perf_counter() - started, blamed


def _ours(tree: Tree, fault: Fault, good: str, bad: str) -> tuple[float, Any]:
    test = ("--test", fault.test) if fault.test else ()
    started = time.perf_counter()
    found = tree.run("bisect", "--good", good, "--bad", bad, "--fresh", *test, *fault.options)["result"]
    return time.perf_counter() - started, found


def _measure(tree: Tree) -> Iterator[Measurement]:
    good = tree.commit([])
    broken, culprits = _history(tree, good, BUILD)
    bad, of_tests = _history(tree, good, NATIVE)
    culprits |= of_tests
    step, _ = (compile_step_of(tree.run("build", "--sha", end)) for end in (good, bad))
    as_built = tree.bench.scratch / "as-built"
    _copy(tree, tree.builds, as_built)
    for fault in (PYTHON, NATIVE, BUILD):
        end, rounds = broken if fault is BUILD else bad, []
        for _ in range(tree.bench.options.rounds or 3):
            theirs, blamed = _git(tree, step, fault, bad, good, end)
            ours, found = _ours(tree, fault, good, end)
            if [blamed] != found["results"][0]["commits"] or blamed != culprits[fault]:
                raise BrokenBenchmark(f"git blamed {blamed}, and we planted {culprits[fault]}. See {found['path']}.")
            rounds.append((ours, theirs))
            if found["compiles"]:  # No round may find the objects of the one before.
                _copy(tree, as_built, tree.builds)
        times = ", ".join(f"{ours:.0f} s against {theirs:.0f} s" for ours, theirs in rounds)
        basis = f"{times}; {found['compiles']} compiles and {found['probes']} runs"
        ratio = median(ours / theirs for ours, theirs in rounds)
        yield Measurement(f"{fault.name}, over git bisect run", ratio, fault.limit, "x", basis)


def measure(bench: Bench) -> Iterator[Measurement]:
    return on_the_tree(bench, _measure)

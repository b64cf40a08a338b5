"""`bisect` against `git bisect run` with a warm in-place build, on real PyTorch with real compiles."""

import random
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks._harness import Bench, BrokenBenchmark, Measurement
from benchmarks._tree import Tree, compile_step_of, in_toolchain, on_the_tree

COMMITS = 60
FILES_IN_A_COMMIT = 3
# The tree's own repository is shallow. setup.py builds two libraries outside the tree, where `develop` would not.
_SET_UP = """
rm -rf .git && git init --quiet && git fetch --quiet /upstream main && git reset --quiet "$1"
for package in torch functorch; do cp build/lib.*/$package/_C.*.so $package/; done
sh -c "$0" >/dev/null 2>&1 || test $? = 1
"""
_CHECK = 'ninja -C build -j "$MAX_JOBS" install || exit 125; cd test && PYTHONPATH=/pytorch python {file} {case}'
_BISECT = 'git bisect start "$1" "$2" >&2 && git bisect run sh -c "$0" >&2 && git rev-parse refs/bisect/bad'


@dataclass(frozen=True)
class Fault:
    name: str
    path: str
    old: str
    new: str
    test: str
    options: tuple[str, ...]
    limit: float


FAULTS = (
    Fault(
        "A Python suspect",
        "torch/utils/dlpack.py",
        "return _from_dlpack(dlpack)",
        "return _from_dlpack(dlpack).clone()",
        "test/test_dlpack.py::TestTorchDlPackCPU::test_dlpack_shared_storage_cpu",
        ("--no-confirm",),
        0.5,
    ),
    Fault(
        "A confirmed native culprit",
        "aten/src/ATen/native/TensorShape.cpp",
        "view(-1).diag(offset);",
        "view(-1).diag(-offset);",
        "test/test_tensor_creation_ops.py::TestTensorCreationCPU::test_diagflat_cpu",
        (),
        1.0,
    ),
)


def _history(tree: Tree) -> tuple[list[str], dict[Fault, str]]:
    """Each commit edits a few files, drawn from ATen's operators or from torch's own modules and torch.nn's."""
    rng = random.Random(0)
    pools = [
        tree.git("ls-files", *patterns).split()
        for patterns in ([":(glob)torch/*.py", "torch/nn/*.py"], [":(glob)aten/src/ATen/native/*.cpp"])
    ]
    kinds = rng.sample([0, 1] * (COMMITS // 2), COMMITS)
    places = {rng.choice([at for at in range(COMMITS) if kinds[at] == kind]): FAULTS[kind] for kind in (0, 1)}
    commits = [tree.commit([])]
    for at, kind in enumerate(kinds):
        if fault := places.get(at):
            file = tree.folder / "upstream" / fault.path
            file.write_text(file.read_text().replace(fault.old, fault.new))
        paths = rng.sample(pools[kind], FILES_IN_A_COMMIT)
        commits.append(tree.commit([fault.path, *paths[1:]] if fault else paths))
    return commits, {fault: commits[at + 1] for at, fault in places.items()}


def _git(tree: Tree, step: Any, fault: Fault, good: str, bad: str) -> tuple[float, str]:
    """In a copy of the tree and the compiler cache as the bad end's build left them, and all in one container."""
    copy = tree.bench.scratch / "in-place"
    copy.mkdir()
    tree.bench.output("cp", "--archive", tree.builds / "tree", tree.builds / "cache", copy)
    file, *case = fault.test.removeprefix("test/").split("::")
    check = _CHECK.format(file=file, case=".".join(case))
    shell = [*in_toolchain(step, copy, f"{tree.folder / 'upstream'}:/upstream"), "sh", "-ec"]
    tree.bench.output(*shell, _SET_UP, check, bad)
    started = time.perf_counter()
    blamed = tree.bench.output(*shell, _BISECT, check, bad, good)
    seconds = time.perf_counter() - started
    shutil.rmtree(copy)
    return seconds, blamed


def _measure(tree: Tree) -> Iterator[Measurement]:
    commits, culprits = _history(tree)
    good, bad = commits[0], commits[-1]
    step, _ = (compile_step_of(tree.run("build", "--sha", end)) for end in (good, bad))
    for fault in FAULTS:  # The one with no compile comes first, and leaves the tree as it is.
        theirs, blamed = _git(tree, step, fault, good, bad)
        started = time.perf_counter()
        found = tree.run("bisect", "--good", good, "--bad", bad, "--test", fault.test, *fault.options)["result"]
        ours = time.perf_counter() - started
        if [blamed] != found["results"][0]["commits"] or blamed != culprits[fault]:
            raise BrokenBenchmark(f"git blamed {blamed}, and we planted {culprits[fault]}. See {found['path']}.")
        basis = f"{ours:.0f} s with {found['compiles']} compiles and {found['probes']} runs, against {theirs:.0f} s"
        yield Measurement(f"{fault.name}, over git bisect run", ours / theirs, fault.limit, "x", basis)


def measure(bench: Bench) -> Iterator[Measurement]:
    return on_the_tree(bench, _measure)

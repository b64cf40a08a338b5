"""How many objects a bisection compiles, on histories of real commits' files and a real tree's dependency log."""

import argparse
import json
import random
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path

from benchmarks._harness import Bench, BrokenBenchmark, Measurement
from benchmarks._histories import COMMITS, OVERLAY_COST, History, Moment, investigate
from torchrepro.bisect.commits.points import Point
from torchrepro.bisect.commits.prices import Prices, Standing, Work
from torchrepro.bisect.failure.strategy import Answer
from torchrepro.images.build_graph import BuildGraph
from torchrepro.upstream.buildinputs import is_build_input, is_native_edit
from torchrepro.upstream.mirror import FileChange

SEEDS = 1000
AT_ONCE = 2
_EDIT = FileChange("before", "after", frozenset({"100644"}))


def add_options(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--build-folder", type=Path, help="one with ninja's logs (default: that of --compiled)")


@dataclass(frozen=True)
class Rule:
    """Which objects are counted, for both sides."""

    name: str
    counts_generated: bool = False
    has_cache: bool = False


RULES = (
    Rule("sources"),
    Rule("generated code too", counts_generated=True),
    Rule("generated code too, less cache hits", counts_generated=True, has_cache=True),
)


@dataclass
class Tree:
    """A build tree that counts the objects which it compiles. It starts at the bad end, having built both ends."""

    work: Work
    has_cache: bool
    objects: int = 0
    standing: Standing = field(init=False)

    def __post_init__(self) -> None:
        self.standing = Standing(COMMITS, cached=frozenset({0, COMMITS} if self.has_cache else ()))

    def build(self, commit: int, reverted: int | None = None) -> None:
        _, missing = self.work.to(self.standing, commit, reverted)
        self.objects += missing.bit_count()
        cached = self.standing.cached | ({commit} if self.has_cache and reverted is None else set())
        self.standing = Standing(commit, frozenset(() if reverted is None else self.work.paths[reverted]), cached)


@dataclass(kw_only=True)
class RealHistory(History):
    tree: Tree
    prices: Prices
    sources: Sequence[Sequence[str]]
    _builds: int = 0

    def may_undo(self, commit: int, at: int) -> bool:
        return not all(map(is_build_input, self.sources[commit])) and self.may_revert(commit, at)

    def may_revert(self, commit: int, at: int) -> bool:
        return True  # Two commits to one file seldom change the same lines.

    def cost(self, point: Point) -> float:
        if self.needs_compile(point):
            return self.prices.of(self.tree.standing, point.binaries, point.reverted)
        return 0.0 if point in self.tallies else OVERLAY_COST

    def fails(self, point: Point) -> bool:
        if point.is_compiled and len(self.built) > self._builds:
            self._builds = len(self.built)
            self.tree.build(point.binaries, point.reverted)
        return super().fails(point)

    def moment(self, answer: Answer) -> Moment:
        return replace(super().moment(answer), compiles=self.tree.objects)


def _history(seed: int, commits: Sequence[Sequence[str]], graph: BuildGraph, rule: Rule) -> RealHistory:
    rng = random.Random(seed)
    sources = [(), *rng.sample(commits, COMMITS)]
    inputs = [list(filter(is_build_input, paths)) for paths in sources]
    is_incremental = [all(is_native_edit(path, _EDIT) for path in paths) for paths in inputs]
    culprit = rng.randint(1, COMMITS)
    pairs = combinations(range(1, COMMITS + 1), 2)
    return RealHistory(
        rng,
        list(map(bool, inputs)),
        *((0, culprit) if inputs[culprit] else (culprit, 0)),
        (0.0, 1.0),
        overlaps=frozenset((one, other) for one, other in pairs if not {*sources[one]}.isdisjoint(sources[other])),
        tree=Tree(Work(graph, inputs, rule.counts_generated), rule.has_cache),
        prices=Prices(graph, inputs, is_incremental, AT_ONCE),
        sources=sources,
    )


def _git_bisect(history: RealHistory) -> int:
    tree, low, high = Tree(history.tree.work, history.tree.has_cache), 0, COMMITS
    while high - low > 1:
        tree.build(middle := (low + high) // 2)
        low, high = (low, middle) if middle >= history.culprit else (middle, high)
    return tree.objects


def _play(history: RealHistory) -> tuple[int, int, int]:
    """Count the objects up to the first answer, up to the proved one, and for `git bisect`."""
    first, last = investigate(history)
    if (last.answer.verdict, *first.answer.commits, *last.answer.commits) != ("culprit", *[history.culprit] * 2):
        raise BrokenBenchmark(f"Commit {history.culprit} is the culprit, and the search gave {first} and {last}.")
    return first.compiles, last.compiles, _git_bisect(history)


def measure(bench: Bench) -> Iterator[Measurement]:
    options = bench.options
    graph = BuildGraph.read(options.build_folder or options.compiled / "home/cache/builds/small-podman/tree/build")
    if not (graph and options.cases):
        print("Skipped: it needs --cases, and the tree of `scripts/nox -s acceptance -- --compile`.", file=sys.stderr)
        return
    commits = [json.loads(line)["sources"] for line in options.cases.read_text().splitlines() if line.strip()]
    for rule in RULES:
        histories = [_history(seed, commits, graph, rule) for seed in range(options.rounds or SEEDS)]
        played = [(history.native[history.culprit], _play(history)) for history in histories]
        for only_native in (False, True):
            counts = [objects for is_native, objects in played if is_native or not only_native]
            first, proved, git = map(statistics.fmean, zip(*counts or [(0, 0, 0)], strict=True))
            case = f"{'native culprits' if only_native else 'any culprit'}, {rule.name}"
            for name, ours, limit in (("first answer", first, 0.3), ("proved answer", proved, 0.7)):
                basis = f"{ours:.0f} objects against {git:.0f}, of {graph.objects.bit_count()}; {len(counts)} histories"
                ratio = ours / git if git else 0.0
                yield Measurement(f"Objects to a {name}: {case}", ratio, None if only_native else limit, "x", basis)

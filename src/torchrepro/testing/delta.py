"""The delta tier: find what changed, rank the tests for it, and merge."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torchrepro.model.progress import Progress
from torchrepro.options.testing import DeltaOptions, PlanOptions
from torchrepro.selection.diffs import changes_between
from torchrepro.selection.index import Index, has_native_parser
from torchrepro.selection.likelihood import HEURISTIC, STRUCTURAL, Change, Likelihoods, Ranker
from torchrepro.selection.merge import Durations, Merge, rank, touches_gpu_code
from torchrepro.selection.structure import DEFAULT_DEPTH
from torchrepro.selection.tiers import Selection
from torchrepro.selection.trees import CommitTree, Tree, WorkingTree
from torchrepro.store.baselines import history_source, runs_of_ancestors
from torchrepro.testing.durations import learned_durations, read_durations
from torchrepro.util.errors import UsageError
from torchrepro.util.paths import user_path
from torchrepro.workspace.commit import resolve
from torchrepro.workspace.context import Context

_MAX_DEPTH = 20


@dataclass
class Delta:
    base: str | None
    changed: list[str]
    ranked: list[str]
    found: Likelihoods
    merge: Merge
    on_gpu: Collection[str] | None
    notes: list[str] = field(default_factory=list)

    def selection(self, category: str) -> Selection:
        return (
            self.merge.delta(category, self.ranked, self.found, self.on_gpu)
            if self.ranked
            else self.merge.everything(category)
        )


def _depth(given: int | None) -> int:
    text = os.environ.get("STRUCTURAL_ANALYSIS_DEPTH", "").strip() or str(DEFAULT_DEPTH)
    if not (text.isascii() and text.isdigit() and len(text) < 3 and int(text) <= _MAX_DEPTH):
        raise UsageError(f"STRUCTURAL_ANALYSIS_DEPTH is '{text[:20]}'.", f"Set it to a number from 0 to {_MAX_DEPTH}.")
    return int(text) if given is None else given


def ranker_for(context: Context, tree: Tree, options: DeltaOptions, accepted: Collection[str] | None = None) -> Ranker:
    passes = options.passes or (HEURISTIC, STRUCTURAL)
    if STRUCTURAL in passes and not has_native_parser():
        context.progress.warn("tree-sitter is not installed, so there is no structural pass. The heuristic goes on.")
        passes = (HEURISTIC,)
    depth, index = _depth(options.depth), Index(tree, context.home.cache / "index", context.progress)
    return Ranker(index, index.summary(accepted), context.config.suite.selection_rules, depth, passes)


def _failed_before(source: Context, sha: str) -> dict[str, list[str]]:
    """The files with a failure in each category's run of the nearest earlier commit."""
    failed = {}
    for category in source.config.suite.categories:
        last = next(runs_of_ancestors(source, category, sha), None)
        failed[category] = [step.test for step in last.record.steps if step.counts.failed] if last else []
    return failed


def _durations(source: Context, sha: str, tests: Collection[str], file: Path | None) -> Durations:
    known = source.config.suite.known_durations
    if file:
        listed = read_durations(file)
        if not (matched := {test: seconds for test, seconds in listed.items() if test in tests}):
            raise UsageError(f"{file} names no test of this commit.", "Use names such as test_nn.")
        return Durations(matched, tests)
    learned: dict[str, float] = dict(known)
    for category in source.config.suite.categories:
        for test, seconds in learned_durations(source, category, sha).items():
            learned[test] = seconds if learned.get(test) in (None, known.get(test)) else max(seconds, learned[test])
    return Durations(learned, tests, is_complete=len(learned) > len(tests) / 2)


def _changes_in_tree(progress: Progress, root: Path, changed: Sequence[str]) -> list[Change]:
    if not all((root / name).is_dir() for name in ("torch", "test")):
        raise UsageError(f"--tree {root} lacks torch/ or test/.", "Name the top folder of a PyTorch checkout.")
    changes = []
    for given in changed:
        path = user_path(root, given.replace("\\", "/"))
        if not path.is_relative_to(root):
            raise UsageError(f"--changed {given} is outside {root}.", "Give paths from the tree's top folder.")
        if not path.exists():
            progress.say(f"{given} does not exist, so it counts as deleted.")
        files = (
            [file for file in sorted(path.rglob("*")) if file.is_file()]
            if path.is_dir() and "third_party" not in path.parts
            else []
        )
        changes += [Change(file.relative_to(root).as_posix()) for file in files or [path]]
    return changes


def find_delta(context: Context, sha: str, accepted: Collection[str] | None, plan: PlanOptions) -> Delta:
    options = plan.delta
    source = context.without_registry() if options.tree else history_source(context)
    base = None
    tree: Tree
    if options.tree:
        tree, changes = (
            WorkingTree(options.tree, context.home.cache / "index"),
            _changes_in_tree(context.progress, options.tree, options.changed),
        )
    else:
        mirror = context.mirror
        tree = CommitTree(mirror, mirror.resolve(sha))
        base = mirror.resolve(resolve(context, options.base)) if options.base else mirror.previous_source(sha)
        changes = changes_between(mirror, base, sha) if base else []
    ranker = ranker_for(context, tree, options, accepted)
    tests = accepted or ranker.summary.tests
    durations = _durations(source, sha, tests, plan.durations)
    found = ranker.likelihoods(changes)
    paths = [change.path for change in changes]
    # Where no CPU job runs, the GPU job is the only one that can take a device-generic test.
    categories = context.config.platform.default_categories
    wants_gpu = touches_gpu_code(paths) or bool(
        categories and next(iter(context.config.suite.categories)) not in categories
    )
    on_gpu = {ranker.summary.tests[test] for test in ranker.signals.device_generic} if wants_gpu else None
    delta = Delta(
        base,
        paths,
        rank(found.chance, durations),
        found,
        Merge(
            context.config.suite,
            frozenset(tests),
            durations,
            options.budget,
            {} if options.tree else _failed_before(source, sha),
        ),
        on_gpu,
    )
    if not delta.ranked:
        cause = (
            "No test is tied to the changes" if base or options.tree else "There is no earlier nightly to compare with"
        )
        delta.notes.append(f"{cause}, so the full tier runs, cut at the budget.")
    return delta


def suspicion(context: Context, sha: str, commits_paths: Sequence[Collection[str]]) -> list[Mapping[str, float]]:
    """The ranking in reverse: for each commit, how likely each test is to notice it."""
    ranker = ranker_for(context, CommitTree(context.mirror, sha), DeltaOptions())
    return [ranker.likelihoods(map(Change, sorted(paths)[:200])).chance for paths in commits_paths]

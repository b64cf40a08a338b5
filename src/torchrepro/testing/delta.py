"""The delta tier: find what changed since the last nightly, and rank the tests that are likeliest to notice.

Ranking needs no build and runs none of the commit's code. When no test is tied to the changes, or there is no earlier
nightly, the full tier runs within the budget, quickest first.
"""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torchrepro.model.progress import Progress
from torchrepro.options.testing import DeltaOptions, PlanOptions
from torchrepro.selection.index import Index, has_native_parser
from torchrepro.selection.likelihood import HEURISTIC, STRUCTURAL, Change, Likelihoods, Ranker
from torchrepro.selection.merge import Durations, Merge, rank, touches_gpu_code
from torchrepro.selection.structure import DEFAULT_DEPTH
from torchrepro.selection.tiers import Selection
from torchrepro.selection.trees import CommitTree, Tree, WorkingTree, is_indexed
from torchrepro.store.baselines import history_source, runs_of_ancestors
from torchrepro.testing.durations import learned_durations, read_durations
from torchrepro.upstream.mirror import Mirror
from torchrepro.util.errors import UsageError
from torchrepro.util.paths import user_path
from torchrepro.workspace.commit import resolve
from torchrepro.workspace.context import Context

_MAX_DEPTH = 20
_HUNK = re.compile(r"^@@ -\S+ \+(\d+)(?:,(\d+))? @@", re.MULTILINE)
_MAX_DETAILED = 1500
_MAX_TEXT = 2**16


@dataclass
class Delta:
    """The changes of one commit and the tests ranked for them, from which each category takes its list."""

    base: str | None
    changed: list[str]
    ranked: list[str]
    found: Likelihoods
    merge: Merge
    on_gpu: Collection[str] | None
    notes: list[str] = field(default_factory=list)

    def selection(self, category: str) -> Selection:
        if not self.ranked:
            return self.merge.everything(category)
        return self.merge.delta(category, self.ranked, self.found, self.on_gpu)


def _depth(given: int | None) -> int:
    text = os.environ.get("STRUCTURAL_ANALYSIS_DEPTH", "").strip() or str(DEFAULT_DEPTH)
    if not (text.isascii() and text.isdigit() and len(text) < 3 and int(text) <= _MAX_DEPTH):
        raise UsageError(f"STRUCTURAL_ANALYSIS_DEPTH is '{text[:20]}'.", f"Set it to a number from 0 to {_MAX_DEPTH}.")
    return int(text) if given is None else given


def _index_of(context: Context, tree: Tree) -> Index:
    return Index(tree, context.home.cache / "index", context.progress)


def has_index(context: Context, sha: str) -> bool:
    """Tell whether `suspicion` can answer for a commit at once. Indexing PyTorch takes as long as several tests."""
    return _index_of(context, CommitTree(context.mirror, sha)).is_ready


def ranker_for(context: Context, tree: Tree, options: DeltaOptions, accepted: Collection[str] | None = None) -> Ranker:
    """Index a source tree, and return its ranker. `accepted` is the commit's own list of tests, if known."""
    passes = options.passes or (HEURISTIC, STRUCTURAL)
    if STRUCTURAL in passes and not has_native_parser():
        context.progress.warn(
            "tree-sitter is not installed, so only the heuristic pass runs, and not the structural one."
        )
        passes = (HEURISTIC,)
    depth = _depth(options.depth)
    index = _index_of(context, tree)
    return Ranker(index, index.summary(accepted), context.config.suite.selection_rules, depth, passes)


def _failed_before(source: Context, sha: str) -> dict[str, list[str]]:
    """List, by category, the files that failed in the run of the nearest earlier commit."""
    failed = {}
    for category in source.config.suite.categories:
        last = next(runs_of_ancestors(source, category, sha), None)
        failed[category] = [step.test for step in last.record.steps if step.counts.failed] if last else []
    return failed


def _durations(source: Context, sha: str, tests: Collection[str], file: Path | None) -> Durations:
    """Read the files' durations from --durations, or else learn them from earlier runs and the suite."""
    known = source.config.suite.known_durations
    if file:
        listed = read_durations(file)
        matched = {test: seconds for test, seconds in listed.items() if test in tests}
        if not matched:
            raise UsageError(f"{file} names no test of this commit.", "Use names such as test_nn.")
        return Durations(matched, tests)
    learned: dict[str, float] = dict(known)
    for category in source.config.suite.categories:
        for test, seconds in learned_durations(source, category, sha).items():
            is_measured = learned.get(test) not in (None, known.get(test))  # By another category.
            learned[test] = max(seconds, learned[test]) if is_measured else seconds
    return Durations(learned, tests, is_complete=len(learned) > len(tests) / 2)


def _changes_between(mirror: Mirror, old: str, new: str) -> list[Change]:
    """List what changed between two commits, down to the lines of the indexed sources.

    A renamed file counts under both names, a deleted one under its old name, and a submodule as its path.
    """
    listed = mirror.diff(old, new)
    edited = [path for path, change in listed.items() if change.is_edit and _has_useful_lines(path)][:_MAX_DETAILED]
    detailed = {}
    if edited:
        sides = (blob for path in edited for blob in (listed[path].before, listed[path].after))
        mirror.blobs([blob for blob in sides if blob])  # In one request.
        patch = mirror.git.raw("diff-tree", "-r", "-p", "--unified=0", "--no-renames", old, new, "--", *edited)
        for section in f"\n{os.fsdecode(patch)}".split("\ndiff --git a/")[1:]:
            path = section.partition(" ")[0]
            hunks = []
            for start, length in _HUNK.findall(section):
                hunks.append((int(start), int(start) + max(int(length or 1) - 1, 0)))
            detailed[path] = Change(path, tuple(hunks), section.partition("\n@@")[2][:_MAX_TEXT])
    return [detailed.get(path) or Change(path) for path in listed]


def _has_useful_lines(path: str) -> bool:
    """Tell whether it is an indexed source file, with a name that a patch shows unquoted."""
    return is_indexed(path) and not path.startswith("test/") and bool(re.fullmatch(r"[\w./+-]+", path, re.ASCII))


def _changes_in_tree(progress: Progress, root: Path, changed: Sequence[str]) -> list[Change]:
    """Turn the paths of --changed into changes. A folder means all its files."""
    if not all((root / name).is_dir() for name in ("torch", "test")):
        raise UsageError(f"--tree {root} lacks torch/ or test/.", "Name the top folder of a PyTorch checkout.")
    changes = []
    for given in changed:
        path = user_path(root, given.replace("\\", "/"))
        if not path.is_relative_to(root):
            raise UsageError(f"--changed {given} is outside {root}.", "Give paths from the tree's top folder.")
        if not path.exists():
            progress.say(f"{given} does not exist, so it counts as deleted.")
        files = []
        if path.is_dir() and "third_party" not in path.parts:
            files = [file for file in sorted(path.rglob("*")) if file.is_file()]
        changes += [Change(file.relative_to(root).as_posix()) for file in files or [path]]
    return changes


def find_delta(context: Context, sha: str, accepted: Collection[str] | None, plan: PlanOptions) -> Delta:
    """Rank the tests for a commit, or for the working tree that --tree names."""
    options = plan.delta
    source = context.without_registry() if options.tree else history_source(context)
    base = None
    tree: Tree
    if options.tree:
        tree = WorkingTree(options.tree, context.home.cache / "index")
        changes = _changes_in_tree(context.progress, options.tree, options.changed)
    else:
        mirror = context.mirror
        tree = CommitTree(mirror, mirror.resolve(sha))
        base = mirror.resolve(resolve(context, options.base)) if options.base else mirror.previous_source(sha)
        changes = _changes_between(mirror, base, sha) if base else []
    ranker = ranker_for(context, tree, options, accepted)
    tests = accepted or ranker.summary.tests
    durations = _durations(source, sha, tests, plan.durations)
    found = ranker.likelihoods(changes)
    paths = [change.path for change in changes]
    # Where no CPU job runs, the GPU job is the only one that can take a device-generic test.
    categories = context.config.platform.default_categories
    lacks_cpu_job = bool(categories) and next(iter(context.config.suite.categories)) not in categories
    wants_gpu = touches_gpu_code(paths) or lacks_cpu_job
    on_gpu = {ranker.summary.tests[test] for test in ranker.signals.device_generic} if wants_gpu else None
    failed_before = {} if options.tree else _failed_before(source, sha)
    merge = Merge(context.config.suite, frozenset(tests), durations, options.budget, failed_before)
    delta = Delta(base, paths, rank(found.chance, durations), found, merge, on_gpu)
    if not delta.ranked:
        cause = (
            "No test is tied to the changes" if base or options.tree else "There is no earlier nightly to compare with"
        )
        delta.notes.append(f"{cause}, so the full tier runs, cut at the budget.")
    return delta


def suspicion(context: Context, sha: str, commits_paths: Sequence[Collection[str]]) -> list[Mapping[str, float]]:
    """Estimate, for each commit, how likely each test is to notice it. Triage and bisect guess suspects by it."""
    ranker = ranker_for(context, CommitTree(context.mirror, sha), DeltaOptions())
    return [ranker.likelihoods(map(Change, sorted(paths)[:200])).chance for paths in commits_paths]

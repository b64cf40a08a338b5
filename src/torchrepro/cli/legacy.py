"""The selection scripts of the old system, as scripts/ offers them."""

import argparse
import json
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from torchrepro.cli.main import guarded
from torchrepro.cli.terminal import Terminal
from torchrepro.options import values
from torchrepro.options.revision import parse_revision, revision, split_ancestry
from torchrepro.options.testing import DeltaOptions, PlanOptions
from torchrepro.options.workspace import OutputOptions, WorkspaceOptions
from torchrepro.selection.likelihood import HEURISTIC, STRUCTURAL
from torchrepro.selection.tiers import Selection, select_tier
from torchrepro.selection.trees import WorkingTree
from torchrepro.testing.delta import find_delta
from torchrepro.upstream.discovery import DISCOVER, likely_tests
from torchrepro.upstream.git import Git
from torchrepro.util.errors import UsageError
from torchrepro.workspace.commit import resolve
from torchrepro.workspace.context import Context
from torchrepro.workspace.workspace import Workspace

PASSES = {
    "targeted_tests": (HEURISTIC,),
    "torchtalk_tests": (STRUCTURAL,),
    "merge_test_results": (HEURISTIC, STRUCTURAL),
}


def _commands(selection: Selection) -> list[str]:
    """In double quotes, as the old scripts printed them. A filter holds only words."""
    filters = {test: f' -k "{keyword}"' for test, keyword in selection.keywords.items()}
    names = (test for test in selection.tests if re.fullmatch(r"[\w/-]+", test))
    return [f"python test/run_test.py -i {test}{filters.get(test, '')}" for test in names]


def _print(chosen: Mapping[str, Selection], commands_only: bool) -> None:
    if commands_only:
        lines = list(dict.fromkeys(line for selection in chosen.values() for line in _commands(selection)))
    else:
        lines = [line for name, own in chosen.items() for line in (f"# {name}: {len(own.tests)}", *_commands(own))]
    sys.stdout.write("".join(f"{line}\n" for line in lines))


def _only(selection: Selection, ranked: Sequence[str]) -> Selection:
    return Selection(tuple(test for test in ranked if test in selection.tests), keywords=selection.keywords)


def _context(upstream: str | None = None) -> Context:
    workspace = Workspace(Path.cwd(), Terminal(OutputOptions(json=True)))  # stdout is for the commands.
    return Context.start(workspace, WorkspaceOptions(upstream=upstream, registry="none"))


def tier_script(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("test_config.py", description="Print a tier's commands.", allow_abbrev=False)
    parser.add_argument("category", nargs="?", help="default: all")
    parser.add_argument("--all", action="store_true", help="every category")
    tiers = parser.add_mutually_exclusive_group()
    for tier in ("critical", "sanity"):
        tiers.add_argument(f"--{tier}", action="store_const", const=tier, dest="tier", default="full")
    parser.add_argument("--commands-only", action="store_true")
    parser.add_argument("--pytorch-dir", type=Path, help="for the full tier (default: this folder, or /pytorch)")
    options = parser.parse_args(argv)

    def run() -> int:
        context = _context()
        config, accepted = context.config, None
        names = list(config.suite.categories) if options.all or not options.category else [options.category]
        if options.tier == "full":
            roots = [options.pytorch_dir] if options.pytorch_dir else [Path.cwd(), Path("/pytorch")]
            if root := next((root for root in roots if (root / DISCOVER).exists()), None):
                tree = WorkingTree(root, context.home.cache / "index")
                accepted = likely_tests(tree.ids, tree.read([DISCOVER])[DISCOVER])
            elif options.pytorch_dir:
                raise UsageError(f"{options.pytorch_dir} has no {DISCOVER}.", "Name a PyTorch checkout.")
            else:
                context.progress.warn(
                    "With no checkout, only tests that the config names are listed. Pass --pytorch-dir."
                )
                lists = ((*c.critical, *c.sanity, *c.match, *c.also) for c in config.suite.categories.values())
                accepted = {test for listed in lists for test in listed if "*" not in test}
        for name in names:
            config.category(name)
        _print({name: select_tier(options.tier, name, config.suite, accepted) for name in names}, options.commands_only)
        return 0

    return guarded(run, False)


def delta_script(name: str, argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(f"{name}.py", description="Print the tests for a range.", allow_abbrev=False)
    parser.add_argument("old", type=revision)
    parser.add_argument("new", type=revision)
    parser.add_argument("--pytorch-dir", type=Path, required=True)
    parser.add_argument("--category")
    parser.add_argument("--commands-only", action="store_true")
    parser.add_argument("--json", action="store_true")
    if STRUCTURAL in PASSES[name]:
        parser.add_argument("--depth", type=values.depth)
    options = parser.parse_args(argv)

    def commit(context: Context, given: str) -> str:
        found = Git(options.pytorch_dir).attempt("rev-parse", "--verify", f"{given}^{{commit}}")
        if not found.code:
            return found.text
        if parse_revision(given) or split_ancestry(given)[0] == "nightly":
            return resolve(context, given)
        raise UsageError(f"'{given}' is not a commit in {options.pytorch_dir}.", "Fetch it, or check --pytorch-dir.")

    def run() -> int:
        top = Git(options.pytorch_dir).attempt("rev-parse", "--show-toplevel")
        if top.code:
            raise UsageError(f"{options.pytorch_dir} is not a git checkout.", "Check --pytorch-dir.")
        context = _context(top.text)
        with closing(context.workspace):
            old, new = commit(context, options.old), commit(context, options.new)
            asked = DeltaOptions(base=old, passes=PASSES[name], depth=getattr(options, "depth", None))
            names = [options.category] if options.category else list(context.config.suite.categories)
            for category in names:
                context.config.category(category)
            delta = find_delta(context, new, None, PlanOptions(delta=asked))
        # As in the old system, the caller adds the critical tests, and falls back when there is nothing.
        chosen = {category: _only(delta.selection(category), delta.ranked) for category in names}
        if options.json:
            commands = {category: _commands(selection) for category, selection in chosen.items()}
            print(json.dumps({"changed_files": delta.changed, "ranked": delta.ranked, "commands": commands}, indent=2))
        else:
            _print(chosen, options.commands_only)
        return 0

    return guarded(run, options.json)

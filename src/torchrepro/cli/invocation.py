"""Carry out commands: one for the script, or several that share a commit for nox."""

import json
import sys
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from inspect import get_annotations
from pathlib import Path
from typing import Any, Self

from torchrepro.cli.parser import Arguments
from torchrepro.cli.results import Result, several, worst_code
from torchrepro.cli.terminal import Terminal
from torchrepro.options.workspace import ExitOptions, OutputOptions, WorkspaceOptions
from torchrepro.util.errors import Conclusion
from torchrepro.util.signals import shielded
from torchrepro.workspace.context import Context
from torchrepro.workspace.workspace import Workspace

_PLANNING_COMMANDS = ("build", "select", "nightly")


class Invocation:
    def __init__(self, arguments: Arguments, cwd: Path) -> None:
        self.arguments, self.cwd = arguments, cwd
        self.results: list[Result] = []
        self._has_planned = False

    def __enter__(self) -> Self:
        self.terminal = Terminal(OutputOptions.of(self.arguments), ExitOptions.of(self.arguments).allow_failures)
        self.workspace = Workspace(self.cwd, self.terminal)
        return self

    def __exit__(self, *_error: object) -> None:
        with shielded():
            self.workspace.close()
            self.terminal.close()

    def run(self, name: str, arguments: Arguments) -> int:
        """A command's function gets the groups of options that its signature names, and no others."""
        context = replace(Context.start(self.workspace, WorkspaceOptions.of(arguments)), planned_here=self._has_planned)
        command = import_module(f"torchrepro.cli.commands.{name}").run
        groups = get_annotations(command).items()
        options = {key: group.of(arguments) for key, group in groups if key not in ("context", "terminal", "return")}
        self.results.append(command(context, self.terminal, **options))
        self._has_planned |= name in _PLANNING_COMMANDS
        return self.results[-1].exit_code

    @property
    def halted(self) -> bool:
        """Later commands have nothing to do: we were cancelled, or the build failed."""
        records = [] if WorkspaceOptions.of(self.arguments).dry_run else [run.record for run in self.results[-1].runs]
        failed_build = any(r.is_build and r.conclusion != Conclusion.SUCCESS for r in records)
        return failed_build or self.results[-1].exit_code > 128

    def finish(self) -> int:
        if OutputOptions.of(self.arguments).json:
            with suppress(OSError):
                print(json.dumps(self._document(), indent=2), file=sys.stdout, flush=True)
        return worst_code([result.exit_code for result in self.results])

    def _document(self) -> dict[str, Any]:
        if len(self.results) == 1:
            return self.results[0].document
        runs = [run for result in self.results for run in result.runs]
        others = {key: value for result in self.results if not result.runs for key, value in result.document.items()}
        return others | (several(runs) if runs else {})

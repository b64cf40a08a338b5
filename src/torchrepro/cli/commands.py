"""Carry out commands: one for the script, or several that share a commit for nox."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import Any, Self

from torchrepro.cli.results import Result, several, worst_code
from torchrepro.cli.terminal import Terminal
from torchrepro.options.request import Request
from torchrepro.util.errors import Conclusion
from torchrepro.util.signals import shielded
from torchrepro.workspace.context import Context

Handler = Callable[[Context, Terminal], Result]
# Each command is the function `<name>_command` in its module, which is imported only when it is called.
_MODULES = {
    **dict.fromkeys(("build", "test", "sanity", "nightly"), "ci"),
    **dict.fromkeys(("announce", "finish"), "finish"),
    **dict.fromkeys(("repro", "shell"), "repro"),
    **{name: name for name in ("bisect", "select", "matrix", "receive", "triage", "report", "runs", "doctor", "gc")},
    **dict.fromkeys(("sample", "demo"), "demo"),
}


class Invocation:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.results: list[Result] = []

    def __enter__(self) -> Self:
        self.terminal = Terminal(self.request)
        self.context = Context.start(self.request, self.terminal)
        return self

    def __exit__(self, *_error: object) -> None:
        with shielded():
            self.context.close()
            self.terminal.close()

    def run(self, name: str, request: Request | None = None) -> int:
        request = request or self.request
        if request.platform != self.context.request.platform:  # The next cell of a matrix, on the same commit.
            self.context = replace(self.context, request=request, memo={})
        self.context.request = request
        handler: Handler = getattr(import_module(f"torchrepro.cli.{_MODULES[name]}"), f"{name}_command")
        self.results.append(handler(self.context, self.terminal))
        return self.results[-1].exit_code

    @property
    def halted(self) -> bool:
        """Later commands have nothing to do: we were cancelled, or the build failed."""
        records = [] if self.request.dry_run else [run.record for run in self.results[-1].runs]
        failed_build = any(r.category == "build" and r.conclusion != Conclusion.SUCCESS for r in records)
        return failed_build or self.results[-1].exit_code > 128

    def finish(self) -> int:
        if self.request.json:
            with suppress(OSError):
                print(json.dumps(self._document(), indent=2), file=sys.stdout, flush=True)
        return worst_code([result.exit_code for result in self.results])

    def _document(self) -> dict[str, Any]:
        if len(self.results) == 1:
            return self.results[0].document
        runs = [run for result in self.results for run in result.runs]
        others = {key: value for result in self.results if not result.runs for key, value in result.document.items()}
        return others | (several(runs) if runs else {})

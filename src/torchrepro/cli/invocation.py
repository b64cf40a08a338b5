"""Carry out the commands of one call: one for the script, or several that share a commit for nox.

A call notes its test jobs before they start, so that one which ends early never reads as green. A command with --on
is handed to `remote/`, and no package below `cli` knows that it runs on another host. `slurm/` takes one with --slurm.
"""

import json
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from inspect import get_annotations
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

import msgspec

from torchrepro.cli.parser import Arguments
from torchrepro.cli.results import Result, several, worst_code
from torchrepro.cli.table import COMMANDS
from torchrepro.cli.terminal import Terminal
from torchrepro.config.categories import requested_categories
from torchrepro.model.record import PlannedJob
from torchrepro.options.workspace import ExitOptions, JobOptions, OutputOptions, WorkspaceOptions
from torchrepro.store.pending import ATTEMPTS, correct_the_order, drop_older_notes, settle_recorded, write_pending
from torchrepro.store.runs import Query, RunStore
from torchrepro.store.unfinished import mark_finished, mark_unfinished
from torchrepro.util.errors import Conclusion, TorchreproError, UsageError
from torchrepro.util.signals import shielded
from torchrepro.util.text import shorten
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import SANITY, scripts_from, spelled_out
from torchrepro.workspace.workspace import Workspace

_PLANNING_COMMANDS = ("build", "select", "nightly")


def _jobs_of(command: str, context: Context, options: JobOptions) -> list[PlannedJob]:
    """Return the test jobs that a command is going to run."""
    if command == "nightly":
        categories = requested_categories(context.config, options.categories)
    elif command == "test" and context.options.project and not options.category:
        categories = requested_categories(context.config, ())
    else:
        categories = {"test": [str(options.category)], "sanity": [SANITY]}.get(command, [])
    try:
        return msgspec.convert(
            [{"category": name, "platform": context.options.platform} for name in categories], list[PlannedJob]
        )
    except msgspec.ValidationError:  # No config has such a name, so the command itself refuses it.
        return []


class Invocation:
    """One call of torchrepro, with the terminal and the workspace that its commands share."""

    def __init__(self, arguments: Arguments, cwd: Path, is_remote_job: bool = False) -> None:
        self.arguments, self.cwd, self.scripts = arguments, cwd, scripts_from(cwd)
        self._is_remote_job = is_remote_job  # This process runs on the host that --on names.
        self._sent: list[tuple[str, Arguments]] = []  # The commands sent to that host.
        self._unclaimed: list[tuple[tuple[str, Arguments], Result | BaseException]] = []  # Run ahead of their turn.
        self._has_remote_record = False
        self.results: list[Result] = []
        self.has_planned = False
        self.expected: list[tuple[str, Arguments]] = []
        self._pending: Context | None = None
        self._marked: set[str] = set()  # The ids under which the call is marked as unfinished.

    def __enter__(self) -> Self:
        self.terminal = Terminal(OutputOptions.of(self.arguments), ExitOptions.of(self.arguments).allow_failures)
        self.workspace = Workspace(self.cwd, self.terminal)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        with shielded():
            with suppress(OSError):
                self._settle_pending(error)
            self.workspace.close()
            self.terminal.close()

    def switch_to(self, arguments: Arguments) -> None:
        """Take the output options of the command that a nox session is about to run."""
        self.arguments = arguments
        self.terminal.quiet, self.terminal.allows_failures = "quiet" in arguments, "allow_failures" in arguments
        self.terminal.hides_test_steps = False  # An earlier bisect leaves it set.

    def mark_unfinished(self, sessions: Collection[str]) -> None:
        """Keep this call from being green until these nox sessions have ended, if it builds, tests or plans tests."""
        if sessions and any(name in (*ATTEMPTS, *_PLANNING_COMMANDS) for name, _ in self.expected):
            mark_unfinished(self.workspace.home, self.workspace.id, sessions)
            self._marked.add(self.workspace.id)

    def mark_finished(self, sessions: Collection[str]) -> None:
        """Note that these nox sessions have ended, for this call and for any that it has resumed."""
        resumed = [run.record.call for result in self.results for run in result.runs if run.record.call]
        mark_finished(self.workspace.home, [*self._marked, *resumed], sessions)

    def expect(self, name: str, arguments: Arguments) -> None:
        """Note a command that this call is going to run, and plan its test jobs."""
        context = Context.start(self.workspace, replace(WorkspaceOptions.of(arguments), image=None))
        if (name, arguments) in self.expected or context.options.dry_run:
            return
        self.expected.append((name, arguments))
        if name not in ATTEMPTS:
            return
        if "resume" in arguments:  # The run that is resumed has its own record, and its own list.
            with suppress(OSError):
                correct_the_order(context.home, self.workspace.id)
            return
        is_first = self._pending is None
        if is_first or self._host_of(name, arguments):
            self._pending = context  # Before the config is read, which may be wrong.
        planned = self.workspace.planned_jobs
        planned += [job for job in _jobs_of(name, context, JobOptions.of(arguments)) if job not in planned]
        # For another host, the job writes the note, once it knows its id.
        if not (self._host_of(name, arguments) or self._has_local_record):
            write_pending(context)

    @property
    def _has_local_record(self) -> bool:
        """Whether this call has made a run on this host. Another host's result can come back without its record."""
        records = (run.record for result in self.results for run in result.runs if run.is_own)
        return any(record.call == self.workspace.id and record.purpose == "ci" for record in records)

    def _settle_pending(self, error: BaseException | None) -> None:
        """Drop the call's note if it has made a record. If it has not, keep the note, with the error."""
        context = self._pending
        if context is None:
            if any(name in ATTEMPTS for name, _ in self.expected) and any(result.runs for result in self.results):
                settle_recorded(Context.start(self.workspace, WorkspaceOptions()), is_remote=False)  # It resumed one.
            return
        is_remote = bool(self._sent)
        has_record = self._has_remote_record or self._has_local_record
        if has_record or any(run.call == self.workspace.id for run in RunStore(context).on_this_host(Query())):
            settle_recorded(context, is_remote)
        else:
            write_pending(context, shorten(str(error or ""), 2000), is_refused=isinstance(error, UsageError))
            drop_older_notes(context.home, self.workspace.id, self.workspace.planned_jobs)

    def run(self, name: str, arguments: Arguments) -> int:
        """Run a command, here or on the host of --on, and return its exit code."""
        self.expect(name, arguments)
        return self.carry_out(name, arguments)

    def context_for(self, arguments: Arguments) -> Context:
        return replace(Context.start(self.workspace, WorkspaceOptions.of(arguments)), planned_here=self.has_planned)

    def carry_out(self, name: str, arguments: Arguments) -> int:
        """Run a command that this call, or the one that submitted this Slurm job, has expected."""
        context = self.context_for(arguments)
        self.terminal.spell = spell = partial(spelled_out, options=context.options, scripts=self.scripts)
        is_for_slurm = "slurm" in arguments and "slurm" in COMMANDS[name].options
        carry_out = self._run_in_slurm if is_for_slurm else self._run_here
        carry_out = self._run_on_host if self._host_of(name, arguments) else carry_out
        try:
            self.results.append(carry_out(context, name, arguments))
        except TorchreproError as error:
            error.args, error.cause, error.fix = (spell(str(error)),), spell(error.cause), spell(error.fix)
            raise
        self.has_planned |= name in _PLANNING_COMMANDS
        return self.results[-1].exit_code

    def _run_here(self, context: Context, name: str, arguments: Arguments) -> Result:
        """Call the command's function, with the groups of options that its signature names and no others."""
        if "resume" in arguments and not self.workspace.node and (context.home.state / "slurm").is_dir():
            from torchrepro.cli.slurm.resume import refuse_to_resume_here

            refuse_to_resume_here(context, arguments)
        command: Callable[..., Result] = import_module(f"torchrepro.cli.commands.{name}").run
        groups = get_annotations(command).items()
        options = {key: group.of(arguments) for key, group in groups if key not in ("context", "terminal", "return")}
        return command(context, self.terminal, **options)

    def _run_in_slurm(self, context: Context, name: str, arguments: Arguments) -> Result:
        from torchrepro.cli.slurm.call import run_in_slurm

        return run_in_slurm(
            context, self.terminal, name, arguments, self.scripts, partial(self._run_here, context, name)
        )

    def _host_of(self, name: str, arguments: Arguments) -> str | None:
        return arguments.get("on") if "on" in COMMANDS[name].options and not self._is_remote_job else None

    def _run_on_host(self, context: Context, name: str, arguments: Arguments) -> Result:
        """Run a command on another host.

        The next commands for that host go in the same job, so they share its commit and outlast the connection.
        """
        from torchrepro.cli.remote.job import run_on_host

        this = (name, arguments)
        if this not in (command for command, _ in self._unclaimed):  # It has not been run ahead.
            later = self.expected[self.expected.index(this) + 1 :] if this in self.expected else []
            unsent = (other for other in later if other not in self._sent)
            commands = [this, *takewhile(lambda other: self._host_of(*other) == arguments["on"], unsent)]
            self._sent += commands
            if any(_jobs_of(other, context, JobOptions.of(given)) for other, given in commands):
                self._has_remote_record = False  # An earlier job's record knows nothing of these.
            self._unclaimed += zip(commands, run_on_host(context, self.terminal, commands), strict=False)
            self.workspace.group = self.workspace.group or self.workspace.id
        _, result = self._unclaimed.pop([command for command, _ in self._unclaimed].index(this))
        if isinstance(result, BaseException):
            raise result
        self._has_remote_record |= any((context.home.runs / run.record.id).exists() for run in result.runs)
        return result

    @property
    def halted(self) -> bool:
        """Whether later commands have nothing to do, because the call was cancelled or the build failed."""
        records = [] if WorkspaceOptions.of(self.arguments).dry_run else [run.record for run in self.results[-1].runs]
        failed_build = any(r.is_build and r.conclusion != Conclusion.SUCCESS for r in records)
        return failed_build or self.results[-1].exit_code > 128

    def finish(self, is_early: bool = False) -> int:
        """Print the JSON document if it was asked for, and return the most severe exit code."""
        if OutputOptions.of(self.arguments).json:
            document = self._document()
            if is_early and document.get("conclusion") == Conclusion.SUCCESS:
                document |= {"conclusion": Conclusion.ERROR, "reason": "The call ended before all its commands ran."}
            with suppress(OSError):
                print(json.dumps(document, indent=2), file=sys.stdout, flush=True)
        return worst_code([result.exit_code for result in self.results])

    def _document(self) -> dict[str, Any]:
        if len(self.results) == 1:
            return self.results[0].document
        runs = [run for result in self.results for run in result.runs]
        others = {key: value for result in self.results if not result.runs for key, value in result.document.items()}
        return others | (several(runs) if runs else {})

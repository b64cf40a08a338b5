"""Keep a command's options in its records, and start it again from them for --resume.

A run goes on with the options that it began with, and one that contradicts them is refused. Those that change no step,
such as --gpus and --push, may take other values. The commit is the run's, wherever a branch has moved since. No record
holds a secret, so a secret --env value or a URL's login must be given again, and so must --on.
"""

import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from torchrepro.cli.parser import Arguments, parse_options
from torchrepro.cli.table import OPTIONS
from torchrepro.cli.terminal import Terminal
from torchrepro.model.record import UNKNOWN_COMMIT, Record, Request
from torchrepro.model.run import Run, new_run_id
from torchrepro.model.variables import as_shown, by_name
from torchrepro.options.declaration import Group, flag
from torchrepro.options.testing import BuildOptions, PlanOptions, RunOptions
from torchrepro.options.workspace import ExitOptions, WorkspaceOptions
from torchrepro.store.registry import check_publishable
from torchrepro.util.errors import UsageError
from torchrepro.util.paths import user_path
from torchrepro.util.text import without_credentials
from torchrepro.util.web import is_url
from torchrepro.workspace.commit import lasting_name, named_commit, resolve
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import command_line, nightly_line

_NOT_KEPT = ("resume", "category")
_HOST = ("on", "send_secret")  # These are kept only for the line that resumes the run.
# These may differ, since they change no step. What --config-dir and --src hold is compared, wherever they are now.
_FREE = ("gpus", "jobs", "push", "registry", "config_dir", "investigate", "max_time", *_HOST, *ExitOptions.declared())


def resume_line(record: Record, options: WorkspaceOptions) -> str:
    """Return the command that resumes an interrupted run. `options` are those of whoever is going to paste it."""
    assert record.request
    request, words = record.request, ["--resume", record.id, *options.words(*_HOST)]
    if options.on:  # These leave the user's machine only for a command that names them.
        secrets = [variable for variable in request.options.get("env", ())[1::2] if "=" not in variable]
        words += [*request.options.get("src", ()), *(word for name in secrets for word in ("--env", name))]
    return nightly_line(words) if request.command == "nightly" else command_line(request.categories[0], words)


def _words(name: str, value: Any) -> tuple[str, ...]:
    """Return an option's words without secrets, since records are shared."""
    return tuple(OPTIONS[name].words(name, value))


def _values(context: Context, *groups: Group) -> dict[str, Any]:
    """Return the given options that a record keeps, by name."""
    values = {name: value for group in (context.options, *groups) for name, value in group.values().items()}
    for name in values.keys() & {"wheel", "disabled_tests"}:  # A file must be found from any folder.
        if not is_url(values[name]) and values[name] != "none":
            values[name] = str(user_path(context.workspace.cwd, values[name]))
    return {name: value for name, value in values.items() if name not in _NOT_KEPT}


def with_request(context: Context, command: str, categories: Sequence[str], *groups: Group) -> Context:
    """Return a context whose runs keep these options, so that they can be resumed."""
    if context.options.dry_run:
        return context
    values = _values(context, *groups)
    withheld = tuple(name for name, value in values.items() if isinstance(value, str) and _has_secret(value))
    words = {name: _words(name, value) for name, value in values.items()}
    request = Request(new_run_id(), command, tuple(categories), words, withheld, context.config_digest)
    return replace(context, request=request)


def _has_secret(value: str) -> bool:
    return is_url(value) and without_credentials(value) != value


@dataclass(frozen=True)
class Resumed:
    """A command that goes on from an interrupted run."""

    context: Context
    arguments: Arguments  # Those of the first call, with what may change.
    runs: Iterator[Run]  # Nothing runs until this is read.

    def exits(self, terminal: Terminal) -> ExitOptions:
        """Return the first call's exit options, and tell the terminal of them."""
        exits = ExitOptions.of(self.arguments)
        terminal.allows_failures = exits.allow_failures
        return exits


def resumed(context: Context, command: str, name: str, category: str | None, *groups: Group) -> Resumed:
    """Find the run to resume, check that this command agrees with it, and prepare the rest of its jobs."""
    from torchrepro.store.attempts import run_to_resume, take_attempts
    from torchrepro.testing.differences import changed_variables
    from torchrepro.testing.resume import resume

    run = run_to_resume(context, name, category)
    record, request = run.record, run.record.request
    if request is None:
        cause = f"Run {record.id} was not made by `test` or `nightly`, or is from a release that had no --resume."
        raise UsageError(cause, f"To start again: {record.reproduce}" if record.reproduce else "Name another run.")
    if name != record.id and category in {job.category for job in record.planned_jobs} - {*request.categories}:
        raise UsageError(f"The {category} job of that call never started.", "Run it without --resume.")
    if "on" in request.options and not context.options.on:  # Its record came back, and its images stayed there.
        there = WorkspaceOptions(on=request.options["on"][1], send_secret=request.options.get("send_secret", ())[1::2])
        raise UsageError(f"Run {record.id} ran on {there.on}.", f"To resume it there: {resume_line(record, there)}")
    if command != request.command or category not in (None, *request.categories):
        cause = f"Run {record.id} was made by `{request.command}`, for {', '.join(request.categories) or 'a build'}."
        if request.command != "nightly" and not record.is_unfinished:
            raise UsageError(f"{cause} It has finished.", "Name the run to resume: `torchrepro runs` lists them.")
        raise UsageError(cause, f"To resume that command: {resume_line(record, context.options)}")
    given = _values(context, *groups)
    arguments = _same_arguments(context, run, request, given)
    context = _same_context(context, run, arguments, given.get("sha"))
    if context.options.push:  # Before the tests, as in a first call.
        context.registry_to_push_to()
        check_publishable(record.sha, context.options.src is not None)
    moved = {name: _words(name, arguments[name]) for name in (*_FREE, "src") if name in arguments}
    context = replace(context, request=structs.replace(request, options=request.options | moved))
    how = replace(RunOptions.of(arguments), build=request.command == "nightly" or "build" in arguments)
    missing = [flag(name) for name in request.withheld if name not in given and name not in ("upstream", "sha")]
    attempts = take_attempts(context, run)
    for attempt in (one.record for one in attempts.values() if not one.record.is_build):
        if changed := changed_variables(attempt, context):
            raise UsageError(f"Run {record.id} cannot be resumed, as it differs in {changed[0]}.", "Change it back.")
    runs = resume(
        context, attempts, request.categories, BuildOptions.of(arguments), PlanOptions.of(arguments), how, missing
    )
    return Resumed(context, arguments, runs)


def _same_arguments(context: Context, run: Run, request: Request, given: dict[str, Any]) -> Arguments:
    """Return the first call's arguments, with the changes that are allowed. Refuse any other."""

    def parse(words: Sequence[str]) -> Arguments:
        # Every option, as a nox session also gets those of the sessions beside it.
        return parse_options(
            f"torchrepro {request.command}", request.command, list(OPTIONS), words, context.workspace.cwd
        )

    record, kept = run.record, dict(request.options)
    variables = by_name(kept.pop("env", ())[1::2])
    parsed = parse([word for words in kept.values() for word in words])
    arguments = {name: parsed[name] for name in kept}
    kept = {"platform": ("--platform", record.platform), "engine": ("--engine", record.host.engine)} | kept
    defaults = parse([])  # From the environment. They give way to the run's own.
    for name, value in given.items():
        if _words(name, value) == kept.get(name):
            arguments[name] = value
        elif defaults.get(name) == value or name in ("sha", "env"):
            continue
        elif name in _FREE or (name == "src" and name in kept):
            arguments[name] = value
        else:
            was = f"with {shlex.join(kept[name])}" if name in kept else f"without {flag(name)}"
            raise UsageError(f"Run {record.id} was started {was}, and a resume keeps that.", f"Leave out {flag(name)}.")
    return arguments | {"env": _same_variables(record, variables, given.get("env", ()))}


def _same_variables(record: Record, kept: dict[str, str], given: Sequence[str]) -> tuple[str, ...]:
    """Return the first call's --env. A variable that was kept as a name alone gets today's value."""
    for name, variable in by_name(given).items():
        if kept.get(name) not in (variable, as_shown(variable)):
            raise UsageError(f"Run {record.id} was not started with that --env {name}.", "Leave it out.")
    values = {name: f"{name}={os.environ[name]}" for name in kept if kept[name] == name and os.environ.get(name)}
    variables = kept | values | by_name(given)
    if unset := [name for name, variable in variables.items() if variable == name]:
        cause = f"Run {record.id} was given {unset[0]}, whose value no record keeps."
        raise UsageError(cause, f"Set it in the environment, and add --env {unset[0]}.")
    return tuple(variables.values())


def _same_context(context: Context, run: Run, arguments: Arguments, sha: str | None) -> Context:
    """Return a context for the run's commit, group and call, wherever the commit's name has moved since."""
    record, here = run.record, context.options
    options = replace(WorkspaceOptions.of(arguments), on=here.on, send_secret=here.send_secret)
    context = Context.start(context.workspace, options).for_run(run)
    if sha and not record.sha.startswith(sha.lower()) and resolve(context, sha) != record.sha:
        raise UsageError(f"Run {record.id} is of commit {record.sha[:12]}, and {sha} is not.", "Leave out --sha.")
    name = None if record.sha == UNKNOWN_COMMIT else record.sha
    if options.sha and context.config.platform.wheel and not options.image:  # Two nights can share a commit.
        night = named_commit(context, options.sha).night
        if night and night.source == record.sha:
            name = lasting_name(context.using(replace(context.options, sha=options.sha)), record.sha)
    context.workspace.planned_jobs[:] = record.planned_jobs
    return replace(
        context, options=replace(context.options, sha=name), group=record.group, call=record.call or record.id
    )

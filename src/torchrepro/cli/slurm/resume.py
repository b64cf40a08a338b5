"""Resume all the jobs of a command that Slurm or Ctrl-C cut off. Its folder is kept until then."""

import os
from pathlib import Path

from torchrepro.cli.parser import Arguments
from torchrepro.cli.remote.messages import as_texts, from_texts
from torchrepro.cli.slurm.files import Call, TaskFiles
from torchrepro.cli.slurm.secrets import secrets_in, with_secrets, without_secrets
from torchrepro.options.declaration import flag
from torchrepro.options.workspace import WorkspaceOptions
from torchrepro.store.attempts import run_to_resume
from torchrepro.util.cache import read_json
from torchrepro.util.errors import UsageError
from torchrepro.util.state import Home
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import command_line, line_of, nightly_line

_FREE = ("resume", "slurm", "sbatch", "json", "quiet", "on", "send_secret")


def call_that_made(home: Home, run_id: str) -> tuple[Path, Call] | None:
    for file in (home.state / "slurm").glob("*/call.json"):
        call = read_json(file, Call)
        if call and call.command in ("test", "nightly"):
            tasks = (TaskFiles(file.parent, job.name, at) for job in call.jobs for at in range(len(job.tasks)))
            if any(run_id in attempt.runs for task in tasks for attempt in task.attempts()):
                return file.parent, call
    return None


def slurm_resume_line(call: Call, run_id: str, options: WorkspaceOptions) -> str:
    words = ["--resume", run_id, "--slurm", *options.words("on", "send_secret")]
    if options.on:  # These leave the user's machine only for a command that names them.
        words += [word for name in call.arguments.get("env", ()) if "=" not in name for word in ("--env", name)]
    if call.command == "nightly":
        return nightly_line(words)
    category = call.arguments.get("category")
    return command_line(str(category), words) if category else line_of("test", *words)


def refuse_to_resume_here(context: Context, arguments: Arguments) -> None:
    """Refuse --resume without --slurm for a job's run. It would finish one part, and read as the whole."""
    run_id = run_to_resume(context, arguments["resume"], arguments.get("category")).record.id
    if found := call_that_made(context.home, run_id):
        line = slurm_resume_line(found[1], run_id, context.options)
        raise UsageError(f"Run {run_id} is of a Slurm job.", f"To resume it, with the other jobs: {line}")


def as_it_began(context: Context, call: Call, command: str, given: Arguments) -> tuple[Context, Arguments]:
    """Return the context and the arguments of the first command, or refuse if this one differs from it."""
    run_id = given["resume"]
    if command != call.command:
        line = slurm_resume_line(call, run_id, context.options)
        raise UsageError(f"Run {run_id} was made by `{call.command}`.", f"To resume that command: {line}")
    for name, text in without_secrets(as_texts(given)).items():
        is_same = {*text} <= {*call.arguments.get(name, ())} if name == "env" else text == call.arguments.get(name)
        if not (is_same or name in _FREE):
            raise UsageError(f"Run {run_id} was not started with that {flag(name)}.", "Leave it out.")
    secrets = {name: f"{name}={os.environ[name]}" for name in call.withheld if name in os.environ}
    secrets |= secrets_in(as_texts(given))
    if call.is_cut_off and (lacking := [name for name in call.withheld if name not in secrets]):
        raise UsageError(f"Run {run_id} was given {lacking[0]}, whose secret is not kept.", "Give that option again.")
    arguments = from_texts(with_secrets(call.arguments, secrets))
    first = Context.start(context.workspace, WorkspaceOptions.of(arguments))
    if call.is_cut_off and first.config_digest != call.config:
        raise UsageError(f"Run {run_id} cannot be resumed: the config has changed.", "Change it back, or start again.")
    return first, arguments


def reopen(folder: Path, call: Call, sbatch: tuple[str, ...]) -> None:
    """Ready the unfinished tasks for another attempt. Later options of sbatch override earlier ones."""
    call.is_cut_off, call.sbatch = False, (*call.sbatch, *sbatch)
    for job in call.jobs:
        job.id = "" if job.left else job.id
        for index in job.left:
            for stream in ("out", "err"):
                TaskFiles(folder, job.name, index).path(stream).unlink(missing_ok=True)

"""Carry out a command with --slurm: queue its jobs or attach to them, and follow them."""

import copy
import os
import shutil
from pathlib import Path

from torchrepro.answers.stored import gather_answers
from torchrepro.cli.parser import Arguments
from torchrepro.cli.remote.messages import as_texts
from torchrepro.cli.results import Result
from torchrepro.cli.slurm.ending import Ending, RunHere
from torchrepro.cli.slurm.files import Call
from torchrepro.cli.slurm.follow import Follower
from torchrepro.cli.slurm.jobs import jobs_for, pinned
from torchrepro.cli.slurm.resume import as_it_began, call_that_made, reopen
from torchrepro.cli.slurm.secrets import secrets_in, without_secrets
from torchrepro.cli.slurm.submit import earlier_call, folder_for, submit
from torchrepro.cli.terminal import Terminal
from torchrepro.engine.lease import is_alive
from torchrepro.slurm.commands import number
from torchrepro.store.lookup import find_runs
from torchrepro.store.pending import drop_pending
from torchrepro.upstream.edits import find_edits
from torchrepro.util import signals
from torchrepro.util.errors import Cancelled, UsageError
from torchrepro.util.state import locked
from torchrepro.util.units import plural
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import SANITY

_FOLLOWER = "follower."  # Several terminals may follow one call. The last to end removes its folder.


def run_in_slurm(
    context: Context, terminal: Terminal, name: str, arguments: Arguments, scripts: dict[str, str], here: RunHere
) -> Result:
    """Run a command as Slurm jobs. `here` runs it in this process instead."""
    workspace = context.workspace
    if "src" in arguments and workspace.find_edits is not find_edits:
        raise UsageError(
            "A Slurm job cannot read --src from your machine.", "Copy it to the cluster, and log in there."
        )
    if name == SANITY:
        name, arguments = "test", arguments | {"category": SANITY}
    typed, arguments = arguments, pinned(context, name, arguments)
    if context.options.dry_run:
        for job in jobs_for(context, name, arguments):
            after = f", after {' and '.join(job.after)}" if job.after else ""
            terminal.say(
                f"Slurm job {job.name}: {plural(len(job.tasks), 'task')}, {plural(job.gpus, 'GPU')} each{after}."
            )
        return here(arguments)
    resumed = call_that_made(context.home, arguments["resume"]) if "resume" in arguments else None
    folder = resumed[0] if resumed else folder_for(context, name, arguments)
    if resumed:
        context, arguments = as_it_began(context, resumed[1], name, arguments)
    with locked(folder, terminal.say):
        if call := earlier_call(folder):
            terminal.say(f"Attaching to {_named(call)}, which the same command submitted at {call.submitted}.")
            drop_pending(context)
        else:
            call = resumed[1] if resumed else _new_call(context, name, typed, arguments, scripts)
            _queue(context, terminal, folder, call, typed.get("sbatch", ()), secrets_in(as_texts(arguments)))
        if call.jobs:
            (folder / f"{_FOLLOWER}{context.lease.scratch.name}").touch()
        workspace.id, workspace.group = call.id, call.group
    follower = Follower(terminal, call, folder)
    if not follower.follow():
        raise Cancelled(signals.received() or 0)
    with signals.passed_on(), locked(folder, terminal.say):
        ending = Ending(context, terminal, call, follower.tasks)
        if name == "investigate":
            shares = [task.files.path("answers") for task in follower.tasks]
            for run in find_runs(context, arguments["run"], arguments.get("category")):
                gather_answers(context.for_run(run), run, shares)
        (folder / f"{_FOLLOWER}{context.lease.owner}").unlink(missing_ok=True)
        others = (context.lease.path.with_name(x.name.removeprefix(_FOLLOWER)) for x in folder.glob(f"{_FOLLOWER}*"))
        if call.is_cut_off:
            call.save(folder)
        elif not any(map(is_alive, others)):
            shutil.rmtree(folder, ignore_errors=True)
    return ending.of_investigation(arguments, here) if name == "investigate" else ending.result(arguments)


def _new_call(context: Context, name: str, typed: Arguments, arguments: Arguments, scripts: dict[str, str]) -> Call:
    workspace = context.workspace
    return Call(
        id=workspace.id,
        command=name,
        arguments=without_secrets(as_texts(typed)),
        withheld=list(secrets_in(as_texts(typed))),
        sbatch=typed.get("sbatch", ()),
        config=context.config_digest,
        group=workspace.group,
        cwd=os.fsencode(workspace.cwd),
        scripts=scripts,
        planned_jobs=workspace.planned_jobs,
        has_planned=context.planned_here,
        jobs=jobs_for(context, name, arguments),
    )


def _queue(
    context: Context, terminal: Terminal, folder: Path, call: Call, sbatch: tuple[str, ...], secrets: dict[str, str]
) -> None:
    """Submit a new call, or what is left of one. If sbatch refuses, the latter can still be resumed."""
    as_found = copy.deepcopy(call)
    if is_resumed := any(job.id for job in call.jobs):
        reopen(folder, call, sbatch)
    else:
        shutil.rmtree(folder, ignore_errors=True)
    if not call.jobs:
        return
    try:
        submit(context, folder, call, secrets)
    except BaseException:
        if is_resumed:
            as_found.save(folder)
        else:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    terminal.say(f"Submitted {_named(call)}. If you lose this terminal, the same command attaches again.")


def _named(call: Call) -> str:
    return f"Slurm job{'s' if call.job_ids[1:] else ''} {', '.join(map(number, call.job_ids))}"

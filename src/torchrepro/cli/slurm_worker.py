"""Run one task of a Slurm job, on its node.

An attempt that is preempted, nears its time limit or loses its node goes back into the queue. The next one resumes its
tests, and simply repeats any other command, since builds and searches keep their progress.
"""

import json
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import msgspec

from torchrepro.cli.invocation import Invocation
from torchrepro.cli.jobs import show_runs
from torchrepro.cli.main import caught
from torchrepro.cli.parser import Arguments
from torchrepro.cli.remote.messages import CommandResult, JobError, from_texts
from torchrepro.cli.results import Result, worst_code
from torchrepro.cli.slurm.files import Attempt, Call, Task, TaskFiles
from torchrepro.cli.slurm.jobs import FIRST
from torchrepro.cli.slurm.secrets import SECRETS, with_secrets
from torchrepro.engine.container import ContainerEngine
from torchrepro.engine.gpus import ALL_VISIBILITY_VARIABLES
from torchrepro.engine.lease import Lease, declare_ended
from torchrepro.images.under_test import image_under_test
from torchrepro.model.run import Run
from torchrepro.options.workspace import ExitOptions
from torchrepro.slurm.commands import requeue_own_job
from torchrepro.store.local import open_local
from torchrepro.store.pending import drop_pending
from torchrepro.util.errors import Conclusion, TorchreproError
from torchrepro.util.signals import shielded
from torchrepro.util.state import Home
from torchrepro.workspace.context import Context
from torchrepro.workspace.workspace import Share

_MOST_ATTEMPTS = 10  # For time limits. One test file may take longer than the limit.


@dataclass
class _Work:
    call: Call
    task: Task
    files: TaskFiles
    earlier: list[Attempt]
    attempt: Attempt

    def save(self) -> None:
        self.files.save(len(self.earlier), self.attempt)


class _TaskLease(Lease):
    """A lease that notes each run as it starts, for the next attempt and for whoever follows the job."""

    def __init__(self, home: Home, work: _Work) -> None:
        super().__init__(home)
        self._work, work.attempt.lease = work, self.owner

    def note_run(self, run_id: str) -> None:
        super().note_run(run_id)
        self._work.attempt.runs.append(run_id)
        self._work.save()


def main() -> None:
    folder, name = Path(sys.argv[1]), sys.argv[2]
    call = msgspec.json.decode((folder / "call.json").read_bytes(), type=Call)
    files = TaskFiles(folder, name, int(os.environ.get("SLURM_ARRAY_TASK_ID", 0)))
    task = next(job for job in call.jobs if job.name == name).tasks[files.index]
    work, restarts = _Work(call, task, files, files.attempts(), Attempt("")), os.environ.get("SLURM_RESTART_COUNT", 0)
    work.save()
    signal.signal(signal.SIGUSR1, lambda *_: requeue_own_job() if int(restarts) + 1 < _MOST_ATTEMPTS else None)
    _drop_login_session()
    ended = caught(lambda: _carry_out(work))
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1})
    if not isinstance(ended, int):
        parts = (ended.cause, ended.fix) if isinstance(ended, TorchreproError) else (str(ended),)
        work.attempt.error = JobError(ended.exit_code, *parts)
    work.attempt.has_ended = True
    work.save()
    sys.exit(ended if isinstance(ended, int) else ended.exit_code)


def _drop_login_session() -> None:
    """Forget the login node's /run/user folder if this node lacks it, since rootless podman would refuse to start."""
    if not os.access(os.environ.get("XDG_RUNTIME_DIR", "/"), os.W_OK):
        for name in ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"):
            os.environ.pop(name, None)


def _keep_to_granted_gpus(context: Context) -> None:
    """Leave only the variable by which Slurm has granted GPUs. A node need not hide the others from a job."""
    access, env = context.config.platform.gpu, os.environ
    if access is None or access.chooser is None:
        return
    # Slurm sets several to the same numbers, and AMD's would each choose among what the one before has left.
    granted = env.get(access.chooser) or env.get("CUDA_VISIBLE_DEVICES")
    for name in ALL_VISIBILITY_VARIABLES:
        env.pop(name, None)
    env[access.chooser] = granted or env.get("SLURM_JOB_GPUS", "")


def _carry_out(work: _Work) -> int:
    """Run the task's commands. The exit code is 0 if the jobs that wait for this one can start."""
    call, secrets = work.call, json.loads(os.environ.pop(SECRETS))
    commands = [(name, from_texts(with_secrets(texts, secrets))) for name, texts in work.task.commands]
    with Invocation(commands[0][1], Path(os.fsdecode(call.cwd)), is_remote_job=True) as invocation:
        workspace = invocation.workspace
        workspace.lease = _TaskLease(workspace.home, work)
        work.save()
        workspace.id, workspace.group, workspace.node = call.id, call.group, os.environ.get("SLURMD_NODENAME")
        workspace.planned_jobs[:], invocation.scripts = call.planned_jobs, call.scripts
        invocation.has_planned = call.has_planned
        if work.task.tests is not None:
            workspace.share = Share(frozenset(work.task.tests), work.files.path("answers"))
        for attempt in work.earlier:
            declare_ended(workspace.home, attempt.lease)
        for name, given in commands:
            arguments = _after_first_job(work, invocation, given)
            context = invocation.context_for(arguments)
            _keep_to_granted_gpus(context)
            result = _run(work, invocation, context, name, arguments)
            with shielded():
                documents = [run.document() for run in result.runs]
                work.attempt.results.append(CommandResult(result.exit_code, result.document, documents))
                if any(run.record.purpose == "ci" for run in result.runs):
                    drop_pending(context)
            if any(run.record.is_build and run.record.conclusion != Conclusion.SUCCESS for run in result.runs):
                return result.exit_code or 1
            if work.files.job == FIRST:
                _shelve(context, result)
    return 0 if work.files.job == FIRST else worst_code([result.exit_code for result in work.attempt.results])


def _after_first_job(work: _Work, invocation: Invocation, arguments: Arguments) -> Arguments:
    """Give a command the commit that was built, which a wheel may have named, and a shard its plan."""
    is_first = work.files.job == FIRST
    attempts = [work.attempt] if is_first else TaskFiles(work.files.folder, FIRST, 0).attempts()[-1:]
    if not work.files.job.startswith("test-") and not is_first:
        return arguments
    for result in (result for attempt in attempts for result in attempt.results):
        if result.runs:
            invocation.has_planned, arguments = True, {"sha": result.runs[0]["sha"]} | arguments
        elif work.task.follows_plan and (plan := result.document["plans"].get(arguments["category"])):
            arguments = arguments | {"plan": plan["id"]}
    return arguments


def _run(work: _Work, invocation: Invocation, context: Context, name: str, arguments: Arguments) -> Result:
    if name == "select":
        image_under_test(context)  # Without an image, `select` would only warn.
    if name in ("test", "nightly") and (cut_off := _last_run(work, context)):
        if cut_off.record.is_unfinished or name == "nightly":
            arguments = arguments | {"resume": cut_off.record.id}
        else:  # Only its push or its summary was left.
            return show_runs(context, invocation.terminal, [cut_off], ExitOptions.of(arguments))
    invocation.carry_out(name, arguments)
    return invocation.results[-1]


def _last_run(work: _Work, context: Context) -> Run | None:
    """Find the run that the earlier attempts got to, if it had started any step."""
    folders = (context.home.runs / run_id for attempt in work.earlier[::-1] for run_id in attempt.runs[::-1])
    runs = (open_local(context.home, folder) for folder in folders if (folder / "run.json").exists())
    return next((run for run in runs if run.record.request and any(step.started for step in run.record.steps)), None)


def _shelve(context: Context, result: Result) -> None:
    """Leave the images that this node has made where the other nodes find them."""
    plans = (open_local(context.home, context.home.runs / x["id"]) for x in result.document.get("plans", {}).values())
    engine = context.engine.inner
    for run in (*result.runs, *plans):
        image = run.record.image
        if isinstance(engine, ContainerEngine) and engine.shelf and image.id:
            is_pushed = bool(image.repository and context.registry)
            name = None if run.provenance.image_supplied else image.ref  # The user's own names are theirs to move.
            engine.shelf.put(engine, image.id, name, only_the_name=is_pushed)
            if image.toolchain and not is_pushed:
                engine.shelf.put(engine, image.toolchain, None)

"""Queue a command's jobs, or find those that the same command has queued before."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from torchrepro.cli.parser import Arguments
from torchrepro.cli.remote.messages import as_texts
from torchrepro.cli.slurm.files import Call, Job
from torchrepro.cli.slurm.secrets import SECRETS
from torchrepro.engine.facts import describe_tool
from torchrepro.engine.gpus import ALL_VISIBILITY_VARIABLES
from torchrepro.slurm import commands
from torchrepro.util.cache import read_json
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import InfraError, TorchreproError, UsageError
from torchrepro.util.paths import user_path
from torchrepro.util.signals import shielded
from torchrepro.util.state import Home, make_marked
from torchrepro.workspace.commit import resolve
from torchrepro.workspace.context import Context

WORKER = "torchrepro.cli.slurm_worker"
_CPUS_TO_COMPILE, _CPUS_TO_TEST = 32, 8  # Slurm's own default is one.
_WARNING_SECONDS = 60  # Before the time limit. The job then puts itself back into the queue.
_NOT_OF_THE_WORK = ("json", "quiet", "on", "send_secret")
_FILE_OPTIONS = ("wheel", "disabled_tests", "script", "file")  # Their values are text, since some may be URLs.
_NO_INPUT = (".git", "__pycache__", "build")


def folder_for(context: Context, name: str, arguments: Arguments) -> Path:
    """Name the folder of this command's jobs. With another commit, config or file, it is another command."""
    work = {option: value for option, value in arguments.items() if option not in _NOT_OF_THE_WORK}
    paths = [value for option, value in work.items() if isinstance(value, Path) and option != "output"]
    for value in (work[option] for option in _FILE_OPTIONS if option in work):
        paths += [user_path(context.workspace.cwd, x) for x in (value if isinstance(value, tuple) else [str(value)])]
    stamps = [stamp for path in paths for stamp in _stamps(path, context.home)]
    ends = []
    for option in sorted(work.keys() & {"good", "bad"}):
        with suppress(TorchreproError):  # The job says what is wrong with it.
            ends.append(resolve(context, work[option]))
    key = digest_of(name, as_texts(work), stamps, ends, context.config_digest, describe_tool())
    return context.home.state / "slurm" / key


def _stamps(path: Path, home: Home) -> Iterator[tuple[bytes, int, int]]:
    files = [path] if os.path.isfile(path) else []  # noqa: PTH113
    for root, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if name not in _NO_INPUT and Path(root, name) != home.state)
        files += [Path(root, name) for name in sorted(names)]
    for file in files:
        with suppress(OSError):
            status = file.stat()
            yield os.fsencode(file), status.st_size, status.st_mtime_ns


def earlier_call(folder: Path) -> Call | None:
    """Read the call that has this folder, if there are jobs to attach to. Those of half a call are cancelled."""
    call = read_json(folder / "call.json", Call)
    if call and all(job.id for job in call.jobs):
        return None if call.is_cut_off else call
    if call and call.job_ids:
        commands.cancel(call.job_ids)
    return None


def submit(context: Context, folder: Path, call: Call, secrets: Mapping[str, str]) -> None:
    """Queue all the jobs that are not done, or none."""
    try:
        options = [word for option in call.sbatch for word in shlex.split(option)]
    except ValueError as error:
        raise UsageError(f"--sbatch cannot be split into words: {error}.", "Quote it as for a shell.") from None
    if ours := next(filter(re.compile(r"-a.*|--(array|wrap|wait)(=.*)?").fullmatch, options), None):
        raise UsageError(f"--sbatch cannot take {ours}.", "Leave it out. --shards makes an array.")
    call.submitted = f"{datetime.now(UTC):%F %R} UTC"
    make_marked(folder).chmod(0o700)
    access = context.config.platform.gpu
    # These are of the login node. The worker finds its libraries where we did, which --on has put on sys.path.
    narrowing = {*ALL_VISIBILITY_VARIABLES, access.chooser if access else None}
    env = {name: value for name, value in os.environ.items() if name not in narrowing and not _is_of_own_job(name)}
    env[SECRETS] = json.dumps(secrets)
    cpus = commands.fewest_cpus()
    try:
        for job in (job for job in call.jobs if job.left):
            with shielded():
                call.save(folder)
                job.id = commands.submit(
                    _script(context, folder, job, cpus, options), _flags(folder, call, job, options), env
                )
                call.save(folder)
    except BaseException:
        with shielded(), suppress(InfraError):
            if call.job_ids:
                commands.cancel(call.job_ids)
        raise


def _is_of_own_job(name: str) -> bool:
    """Tell whether a variable describes the job that we are in, if any, which a new job must not take for its own."""
    return name.startswith(("SLURM_", "SLURMD_")) and name not in ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS")


def _script(context: Context, folder: Path, job: Job, most_cpus: int, options: Sequence[str]) -> str:
    """Write a job's script. What it asks for here gives way to SBATCH_ variables and to --sbatch."""
    cpus = min(most_cpus, _CPUS_TO_COMPILE if job.compiles else _CPUS_TO_TEST * max(job.gpus, 1))
    asked = [f"--job-name=torchrepro-{job.name}", "--nodes=1", "--ntasks=1", f"--cpus-per-task={cpus}", "--requeue"]
    asked += [f"--gres=gpu:{job.gpus}"] if job.gpus and not commands.asks_for_gpus(options) else []
    path = os.pathsep.join(filter(None, sys.path))
    start = f"import sys; sys.path[:] = sys.argv.pop().split({os.pathsep!r}); import {WORKER} as w; w.main()"
    line = shlex.join(["exec", sys.executable, "-I", "-c", start, str(folder), job.name, path])
    home = (
        f"export TORCHREPRO_HOME={shlex.quote(str(context.home.state))}\n" if os.environ.get("TORCHREPRO_HOME") else ""
    )
    return "#!/bin/sh\n" + "".join(f"#SBATCH {option}\n" for option in asked) + f"{home}{line}\n"


def _flags(folder: Path, call: Call, job: Job, options: Sequence[str]) -> list[str]:
    """List the user's options, and after them those on which following the job depends."""
    is_array = len(job.tasks) > 1
    log = f"{str(folder).replace('%', '%%')}/{job.name}-{'%a' if is_array else 0}"
    flags = [*options, f"--output={log}.out", f"--error={log}.err", "--open-mode=append"]
    flags += [f"--chdir={folder}", "--export=ALL"]
    flags += [f"--signal=B:USR1@{_WARNING_SECONDS}", *([f"--array={','.join(map(str, job.left))}"] if is_array else [])]
    if earlier := [commands.number(other.id) for other in call.jobs if other.name in job.after and other.left]:
        kind = "afterok" if job.needs_success else "afterany"
        flags += [f"--dependency={kind}:{':'.join(earlier)}", "--kill-on-invalid-dep=yes"]
    return flags

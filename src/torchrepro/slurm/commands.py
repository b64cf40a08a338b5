"""Submit, watch and cancel jobs with sbatch, squeue and scancel. Many clusters lack the database for sacct."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.process import Captured, capture

_TIMEOUT = 120
_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"}
_ENDED |= {"TIMEOUT", "REVOKED", "FORGOTTEN"}
_ASKS_FOR_GPUS = re.compile(r"(--gres|--gpus)(=|\s|-per-).*|-G.*")


@dataclass(frozen=True)
class Status:
    """What squeue says of a job, or of one task of an array. Its exit code says nothing: a cancelled job's can be 0."""

    state: str = "FORGOTTEN"  # Slurm forgets a job some minutes after its end.
    node: str = ""
    reason: str = ""

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED

    @property
    def ran_to_its_end(self) -> bool:
        return self.state in ("COMPLETED", "FAILED", "FORGOTTEN")


def _run(program: str, *arguments: str, env: Mapping[str, str] | None = None, stdin: bytes = b"") -> Captured:
    # A user's own defaults for these would hide jobs from us, or ask a question.
    own = {name: value for name, value in (env or os.environ).items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    result = capture([program, *arguments], timeout=_TIMEOUT, env=own, stdin=stdin)
    if result.code == 127:
        raise UsageError(
            f"--slurm needs {program}, which is not on PATH.", "Run this on a login node, or add --on HOST."
        )
    return result


def asks_for_gpus(options: Sequence[str]) -> bool:
    """Tell whether the user's own options or variables say which GPUs a job gets."""
    variables = (name for name in os.environ if re.fullmatch("SBATCH_(GRES|GPUS|GPUS_PER_.*)", name))
    return any(variables) or any(map(_ASKS_FOR_GPUS.fullmatch, options))


def fewest_cpus() -> int:
    """Count the cores of the cluster's smallest node. A job that asks for no more fits any partition."""
    return min(map(int, re.findall(r"\d+", _run("sinfo", "--noheader", "--exact", "--format=%c").text)), default=1)


def submit(script: str, options: Sequence[str], env: Mapping[str, str]) -> str:
    """Submit a script, and return the job's id. It ends in `;CLUSTER` if the options name one."""
    result = _run("sbatch", "--parsable", *options, env=env, stdin=os.fsencode(script))
    if found := re.search(r"(?m)^\d+(;\S+)?$", "" if result.code else result.text):
        return found[0]
    fix = "Give what this cluster needs with --sbatch, as in --sbatch=--partition=gpu, or in SBATCH_ variables."
    raise InfraError(f"sbatch did not take the job:\n{result.complaint}", fix)


def number(job: str) -> str:
    return job.partition(";")[0]


def _cluster(jobs: Sequence[str]) -> list[str]:
    return [f"--clusters={name}" for _, _, name in (job.partition(";") for job in jobs[:1]) if name]


def statuses(jobs: Sequence[str]) -> dict[str, Status]:
    """Ask once about all these jobs. An array's tasks are listed as ID_INDEX, and what Slurm has forgotten is not."""
    flags = ["--noheader", "--array", "--states=all", "--format=%i|%T|%N|%r", *_cluster(jobs)]
    result = _run("squeue", *flags, f"--jobs={','.join(map(number, jobs))}")
    if result.code and "Invalid job id" not in result.complaint:
        raise InfraError(f"squeue failed:\n{result.complaint}")
    return {key: Status(*rest) for key, *rest in re.findall(r"(?m)^([\d_]+)\|(\w+)\|(.*?)\|(.*)$", result.text)}


def cancel(jobs: Sequence[str]) -> None:
    """Cancel jobs, the last first, so that none starts because an earlier one has ended."""
    result = _run("scancel", "--quiet", *_cluster(jobs), *map(number, reversed(jobs)))
    if result.code:
        raise InfraError(f"scancel failed:\n{result.complaint}", f"Run `scancel {' '.join(map(number, jobs))}`.")


def requeue_own_job() -> None:
    """Put the job that we are in back into the queue. Slurm then ends it with SIGTERM."""
    array, index = (os.environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK"))
    _run("scontrol", "requeue", f"{array}_{index}" if array else os.environ["SLURM_JOB_ID"])

"""The folder through which a command and its Slurm jobs talk.

call.json has what to run. Each task writes NAME.out and NAME.err, and for each of its attempts NAME.N.json.
"""

from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct

from torchrepro.cli.remote.messages import CommandResult, JobError, Texts
from torchrepro.model.record import PlannedJob
from torchrepro.util.cache import read_json
from torchrepro.util.state import write_atomically


class Task(Struct, frozen=True):
    """What one allocation runs."""

    title: str
    commands: list[tuple[str, Texts]]
    follows_plan: bool = False  # Its command is a shard of the plan that the first job has stored.
    tests: list[str] | None = None  # Of an investigation: the failures that are this task's to search.


class Job(Struct):
    """One call of sbatch. With several tasks it is an array."""

    name: str
    tasks: list[Task]
    gpus: int = 0
    compiles: bool = False
    after: list[str] = []  # Names of the jobs that must have ended first.
    needs_success: bool = True  # Of those jobs.
    id: str = ""
    done: list[int] = []  # The tasks that had finished before the command was resumed.

    @property
    def left(self) -> list[int]:
        return [index for index in range(len(self.tasks)) if index not in self.done]

    def key(self, index: int) -> str:
        """Name a task as squeue does."""
        number = self.id.partition(";")[0]
        return f"{number}_{index}" if len(self.tasks) > 1 else number


class Call(Struct):
    """A command's jobs, with what they must all know of it."""

    id: str
    command: str
    arguments: Texts  # As they were typed, but for secrets.
    withheld: list[str]  # What is left of each value that had one.
    sbatch: tuple[str, ...]
    config: str  # Its digest.
    group: str | None
    cwd: bytes
    scripts: dict[str, str]
    planned_jobs: list[PlannedJob]
    has_planned: bool
    jobs: list[Job]
    submitted: str = ""
    is_cut_off: bool = False  # Its jobs have ended, and the user has been told how to resume them.

    @property
    def job_ids(self) -> list[str]:
        """The jobs that were last submitted."""
        return [job.id for job in self.jobs if job.id and job.left]

    def save(self, folder: Path) -> None:
        write_atomically(folder / "call.json", msgspec.json.encode(self))


class Attempt(Struct):
    """What one attempt at a task has done so far."""

    lease: str
    runs: list[str] = []
    results: list[CommandResult] = []
    error: JobError | None = None
    has_ended: bool = False


@dataclass(frozen=True)
class TaskFiles:
    folder: Path
    job: str
    index: int

    def path(self, suffix: str) -> Path:
        return self.folder / f"{self.job}-{self.index}.{suffix}"

    def attempts(self) -> list[Attempt]:
        """Read the attempts, the first one first."""
        files = sorted(self.folder.glob(f"{self.job}-{self.index}.*.json"), key=lambda file: int(file.suffixes[-2][1:]))
        return [read_json(file, Attempt) or Attempt("") for file in files]

    def save(self, number: int, attempt: Attempt) -> None:
        write_atomically(self.path(f"{number}.json"), msgspec.json.encode(attempt))

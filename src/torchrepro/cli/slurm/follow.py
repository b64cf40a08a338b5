"""Show the output of a command's Slurm jobs as it comes, until they have all ended. Ctrl-C cancels them."""

import signal
import time
from dataclasses import dataclass, field
from pathlib import Path

from torchrepro.cli.slurm.files import Call, Job, Task, TaskFiles
from torchrepro.cli.terminal import Terminal
from torchrepro.slurm import commands
from torchrepro.slurm.commands import Status
from torchrepro.util import signals
from torchrepro.util.errors import InfraError
from torchrepro.util.text import first_line, printable

_TICK = 0.2
_SOONEST, _LATEST = 1.0, 30.0  # Between two questions to Slurm's controller, which the whole cluster shares.
_MOST_AT_ONCE = 2**20
_QUIET_REASONS = ("None", "Dependency", "BeginTime", "")


@dataclass
class Followed:
    """One task, with how far its output has been shown."""

    job: Job
    task: Task
    files: TaskFiles
    status: Status = field(default_factory=lambda: Status("PENDING"))
    _shown: dict[str, int] = field(default_factory=dict)

    @property
    def key(self) -> str:
        return self.job.key(self.files.index)

    def new_lines(self, stream: str) -> list[str]:
        """Read on in a log. A line is held back until it is whole, so that those of several tasks do not mix."""
        try:
            with self.files.path(stream).open("rb") as file:
                file.seek(self._shown.get(stream, 0))
                data = file.read(_MOST_AT_ONCE)
        except FileNotFoundError:
            return []
        if not self.status.has_ended and (b"\n" in data or len(data) < _MOST_AT_ONCE):
            data = data[: data.rfind(b"\n") + 1]
        self._shown[stream] = self._shown.get(stream, 0) + len(data)
        return printable(data.decode(errors="replace")).splitlines()


@dataclass
class Follower:
    terminal: Terminal
    call: Call
    folder: Path

    def __post_init__(self) -> None:
        self.tasks = [
            Followed(job, task, TaskFiles(self.folder, job.name, index))
            for job in self.call.jobs
            for index, task in enumerate(job.tasks)
        ]
        for task in self.tasks:
            task.status = Status("COMPLETED") if task.files.index in task.job.done else task.status
        self._is_down = False

    def follow(self) -> bool:
        """Wait for the jobs. Returns False if the terminal went away first, which leaves them running."""
        pause, asked_at, progress, is_cancelled = _SOONEST, 0.0, -1, False
        with signals.passed_on():
            while not all(task.status.has_ended for task in self.tasks):
                if signals.received() == getattr(signal, "SIGHUP", object()):
                    return False
                if signals.received() and not is_cancelled:
                    self.terminal.say("Cancelling the Slurm jobs.")
                    commands.cancel(self.call.job_ids)
                    is_cancelled, pause = True, _SOONEST
                # A task writes a file as it starts and as it ends, so Slurm is worth asking again soon.
                if progress != (progress := self._last_change()):
                    pause = _SOONEST
                if time.monotonic() - asked_at >= pause:
                    self._ask()
                    pause, asked_at = min(1.5 * pause, _LATEST), time.monotonic()
                if not self._show():
                    time.sleep(_TICK)
            while self._show():
                pass
        return True

    def _last_change(self) -> int:
        return self.folder.stat().st_mtime_ns

    def _ask(self) -> None:
        try:
            found = commands.statuses(self.call.job_ids)
        except InfraError as error:
            if not self._is_down:
                self.terminal.warn(f"{error.cause}\nThe jobs may still be running, so this keeps asking.")
            self._is_down = True
            return
        self._is_down = False
        for task in (task for task in self.tasks if task.files.index not in task.job.done):
            # The tasks of an array that was cancelled before any had started are listed as one.
            status = found.get(task.key) or found.get(commands.number(task.job.id)) or Status()
            if task.status.has_ended and status == Status():
                continue
            if news := _news(task.status, status):
                self.terminal.say(f"{task.task.title}: Slurm job {task.key} {news}.")
            task.status = status

    def _show(self) -> bool:
        """Show what the tasks have written since last time, and tell whether there was anything."""
        has_shown = False
        for task in self.tasks:
            label = f"[{task.task.title}] " if len(self.tasks) > 1 else ""
            for stream in ("err", "out"):
                if lines := task.new_lines(stream):
                    text, has_shown = "\n".join(label + line for line in lines), True
                    self.terminal.show(text, aside=True) if stream == "err" else self.terminal.write(f"{text}\n")
        return has_shown


def _news(before: Status, now: Status) -> str:
    if now.state == "RUNNING" and (before.state, before.node) != (now.state, now.node):
        return f"runs on {first_line(now.node)}"
    if now.state == "PENDING" and before.state != "PENDING":
        return "was stopped, and is back in the queue"
    if now.state == "PENDING" and now.reason not in (before.reason, *_QUIET_REASONS):
        return f"waits ({first_line(now.reason)})"
    return ""

"""Start commands on another host or attach to them again, follow them to their end, and return their results.

A job outlives a lost connection or a closed terminal, and the same command attaches to it again. Ctrl-C cancels it.
If the user's files have changed meanwhile, its result would answer an old question, so the command then starts again.
"""

import os
import re
import select
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen
from typing import Any

import msgspec

from torchrepro.cli.remote.inputs import Commands
from torchrepro.cli.remote.messages import JobError, JobOutcome, translated
from torchrepro.cli.remote.notes import JobNote, claim_note
from torchrepro.cli.remote.records import fetch_runs
from torchrepro.cli.remote.request import Order
from torchrepro.cli.results import Result
from torchrepro.cli.resume import resume_line
from torchrepro.cli.terminal import Terminal
from torchrepro.model.record import Record, now
from torchrepro.model.run import Origin, Run, Settings, new_run_id
from torchrepro.options.workspace import WorkspaceOptions
from torchrepro.ssh.connection import Connection, Disconnected, connect, end_ssh, start_ssh
from torchrepro.ssh.edits import answer_question
from torchrepro.store.local import open_local
from torchrepro.store.pending import drop_pending, write_pending
from torchrepro.util import signals
from torchrepro.util.cache import read_json
from torchrepro.util.errors import Cancelled, InfraError, UsageError
from torchrepro.util.state import write_atomically
from torchrepro.util.units import show_duration, show_size
from torchrepro.workspace.context import Context

_NEVER_ATTACHED = ("doctor", "runs", "gc", "shell")  # These never attach, since an old answer would be wrong.
_MOST_REPLAYED = 2**18
_PIPE_TAKES = 512  # Bytes that a pipe with any room takes without blocking.
_SIGNAL_LAG = 0.25  # Seconds by which a signal may reach ssh before it reaches us.
_SHOW_CURSOR = "\x1b[?25h\n"


@dataclass
class RemoteJob:
    """A job on another host, as the user's machine follows it."""

    order: Order
    connection: Connection
    terminal: Terminal
    note: JobNote
    note_path: Path | None  # None if it cannot be attached to again.
    is_outdated: bool = False  # The user's files have changed since it started.

    @property
    def host(self) -> str:
        return self.connection.host

    def save_note(self) -> None:
        if self.note_path:
            write_atomically(self.note_path, msgspec.json.encode(self.note))

    def mark_outdated(self) -> None:
        if not self.is_outdated:
            self.terminal.warn(
                "Your files or runs, or torchrepro's files, have changed since this started. When it has ended, "
                "the command starts again with the new ones. Ctrl-C cancels it."
            )
        self.is_outdated = True

    def follow(self, shell: Popen[bytes] | None = None) -> None:
        """Show the job's output until it ends. For `shell`, give the ssh process that has the user's terminal."""
        answered, is_cancelled, job = 0, False, self.note.job
        while True:
            number = signals.received()
            if number and not is_cancelled:
                name = signal.Signals(number).name
                if name == "SIGHUP":  # A closed terminal is a lost connection.
                    raise Disconnected(self.host)
                self.connection.call("cancel", job, "SIGTERM" if name == "SIGTERM" else "SIGINT")
                is_cancelled = True
            news = self.connection.call("poll", job, self.note.offsets, answered, shell and shell.poll() is not None)
            for index, text in enumerate(news["output"]):
                self._show(index, text.encode("latin-1"))
                self.note.offsets[index] += len(text)
            if question := news["question"]:
                self._answer(answered, question)
                answered += 1
            if news["is_over"]:
                return

    def _show(self, index: int, data: bytes) -> None:
        stream = sys.stderr if index else self.terminal.stream
        with suppress(OSError):  # A closed screen is no reason to lose a run.
            for start in range(0, len(data), _PIPE_TAKES):
                piece = data[start : start + _PIPE_TAKES]
                while piece:
                    if sys.platform == "win32" or select.select([], [stream], [], 1)[1]:
                        piece = piece[os.write(stream.fileno(), piece) :]
                    elif signals.received():  # A reader that has stalled must not keep it from the job.
                        return

    def _answer(self, number: int, question: dict[str, Any]) -> None:
        """Answer the job's request for the edits of --src."""
        sources = [arguments["src"] for _, arguments in self.order.commands if "src" in arguments]
        with suppress(Cancelled):  # The next turn passes that on.
            answer = answer_question(self.connection, sources, question)
            if not self.connection.call("answer", self.note.job, number, answer):
                self.mark_outdated()

    def collect(self) -> list[Result | BaseException]:
        """Fetch the records of a job that has ended, and return its results."""
        home, facts = self.order.workspace.home, self.connection.facts
        left = self.connection.call("outcome", self.note.job)
        sent_paths = self.order.paths(facts, self.note.job)
        asked = WorkspaceOptions.of(self.order.commands[0][1])
        settings = Settings(str(asked.config_dir or "") or None, asked.upstream, asked.registry, asked.on)
        fetch_runs(self.connection, self.note.job, left["runs"], home, sent_paths, self.order.output, settings)
        if self.note_path:
            self.note_path.unlink(missing_ok=True)
        with suppress(Disconnected):
            self.connection.call("forget", self.note.job)
        paths = sent_paths | {re.escape(f"{facts.runs}/{run}"): str(home.runs / run) for run in left["runs"]}
        if left["outcome"] is None:
            outcome = JobOutcome(error=self._killed(list(left["runs"])))
        else:
            outcome = msgspec.convert(translated(left["outcome"], paths), JobOutcome)
        return list(self._results(outcome, settings))

    def _killed(self, runs: list[str]) -> JobError:
        """Return the error for a job that left no outcome."""
        home, fix = self.order.workspace.home, "Run the command again."
        with suppress(UsageError, ValueError):  # It may have left no record.
            record = open_local(home, home.runs / max(runs)).record
            if record.request:
                fix = f"To resume:\n  {resume_line(record, WorkspaceOptions.of(self.order.commands[0][1]))}"
        return JobError(InfraError.exit_code, "torchrepro was killed, or the host was restarted.", fix)

    def _results(self, outcome: JobOutcome, settings: Settings) -> Iterator[Result | BaseException]:
        for result in outcome.results:
            runs = (
                Run(Path(run["path"]), msgspec.convert(run, Record), Origin.REGISTRY, sent_with=settings)
                for run in result.runs
            )
            yield Result(result.exit_code, result.document, tuple(runs))
        if error := outcome.error:
            yield error.raised(self.host)


def run_on_host(context: Context, terminal: Terminal, commands: Commands) -> list[Result | BaseException]:
    """Run the commands as one job. Return a result for each that ran, and last the error that ended one, if any."""
    workspace, host = context.workspace, commands[0][1]["on"]
    order = Order.of(workspace, commands)
    can_attach = not any(name in _NEVER_ATTACHED or "dry_run" in arguments for name, arguments in commands)
    with ExitStack() as stack:
        note_path = stack.enter_context(claim_note(workspace.home, commands)) if can_attach else None
        earlier = read_json(note_path, JobNote) if note_path else None
        _become(context, earlier.job if earlier else new_run_id())
        try:
            connection = stack.enter_context(connect(host))
            sizes = connection.call("find", earlier.job) if earlier else None
        except Cancelled:
            if earlier:
                terminal.warn(f"This did not reach the command on {host}. To cancel that, attach to it first.")
            raise
        if earlier and sizes:
            job = RemoteJob(order, connection, terminal, earlier, note_path)
            _attach(job, sizes)
            results = _see_through(job)
            if not job.is_outdated:
                return results
            signals.raise_if_cancelled()  # The old result may be green, if it ended before the signal came.
            terminal.say("Starting again, with the files as they are now.")
        elif earlier:
            terminal.warn(f"{host} no longer has this command's earlier call, so it starts again.")
        if earlier:
            _become(context, new_run_id())
        if can_attach and connection.facts.ends_with_login:
            terminal.warn(f"systemd may end this run if the connection drops. On {host}, run: loginctl enable-linger")
        note = JobNote(workspace.id, now(), order.fingerprint)
        request = msgspec.to_builtins(order.send(connection, note.job))
        return _see_through(RemoteJob(order, connection, terminal, note, note_path), request)


def _become(context: Context, job: str) -> None:
    """Give the call its job's id. Until the job's records are here, an older run must not pass for `last`."""
    drop_pending(context)
    context.workspace.id = job
    if context.workspace.planned_jobs:
        write_pending(context, f"It was sent to {context.options.on}, and its record has not come back.")


def _attach(job: RemoteJob, sizes: list[int]) -> None:
    """Prepare to follow an earlier job, from where its output was last shown."""
    note, terminal = job.note, job.terminal
    age = show_duration((now() - note.started).total_seconds())
    terminal.say(f"Attaching to this command on {job.host}, where it started {age} ago.")
    offsets = [max(offset, size - _MOST_REPLAYED) for offset, size in zip(note.offsets, sizes, strict=True)]
    if skipped := sum(offsets) - sum(note.offsets):
        terminal.say(f"Skipping {show_size(skipped)} of its output. The record's logs have it.")
    note.offsets = offsets
    if note.fingerprint != job.order.fingerprint:
        job.mark_outdated()


def _see_through(job: RemoteJob, request: object = None) -> list[Result | BaseException]:
    """Follow a job to its end, after starting it if there is a request.

    A signal is passed on to the job, and does not interrupt a message halfway.
    """
    is_shell = job.order.commands[0][0] == "shell"
    with signals.passed_on(), ExitStack() as stack:
        shell = None
        with suppress(Disconnected):
            if request:
                job.save_note()
                argv = job.connection.call("start", job.note.job, request, is_shell)
                if is_shell:
                    shell = start_ssh(job.host, argv, tty=sys.stdin.isatty() and sys.stdout.isatty())
                    stack.callback(end_ssh, shell, patience=0)
            job.follow(shell)
            return job.collect()
        if connection := _connection_to_cancel(job.host, stack):
            job.connection = connection
            with suppress(Disconnected):
                if not connection.call("find", job.note.job):  # It never started.
                    signals.raise_if_cancelled()
                job.follow(shell)
                return job.collect()
        if not job.note_path:
            raise Disconnected(job.host)
        job.save_note()
        job.terminal.write(_SHOW_CURSOR * job.terminal.stream.isatty())
        raise InfraError(
            f"The connection to {job.host} was lost. The command goes on there.",
            "Run the same command to attach to it again.",
        )


def _connection_to_cancel(host: str, stack: ExitStack) -> Connection | None:
    """Connect again, if the first connection was ended by a signal that should cancel the job.

    An ssh that goes through a ControlMaster handles such a signal itself, though it was started to ignore it.
    """
    time.sleep(_SIGNAL_LAG)
    number = signals.received()
    if number and signal.Signals(number).name != "SIGHUP":
        with suppress(InfraError):
            return stack.enter_context(connect(host, is_detached=True))
    return None

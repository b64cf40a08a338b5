"""Run a job of --on on the other host, as an ordinary call whose output goes to files."""

import json
import os
import re
import shutil
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TextIO, cast

import msgspec

from torchrepro.cli.invocation import Invocation
from torchrepro.cli.main import caught
from torchrepro.cli.remote.messages import (
    CommandResult,
    JobError,
    JobOutcome,
    JobRequest,
    from_texts,
    refs_of,
    translated,
)
from torchrepro.engine.lease import Lease
from torchrepro.model.listing import local_listings
from torchrepro.options.workspace import WorkspaceOptions
from torchrepro.ssh.edits import EditsAsker
from torchrepro.store.baselines import local_baselines
from torchrepro.triage.timeline import HISTORY_DEPTH
from torchrepro.util.errors import TorchreproError, UsageError
from torchrepro.util.signals import shielded
from torchrepro.util.state import Home, write_atomically
from torchrepro.util.text import printable
from torchrepro.workspace.context import Context


class _UsersStream:
    """A stream that looks like the user's own, and puts the user's paths into our messages. Steps stay verbatim."""

    def __init__(self, stream: TextIO, is_terminal: bool, paths: Mapping[str, str]) -> None:
        self._stream, self._is_terminal, self._paths = stream, is_terminal, paths

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def isatty(self) -> bool:
        return self._is_terminal

    def write(self, text: str) -> int:
        return self._stream.write(text if printable(text).startswith("$ ") else translated(text, dict(self._paths)))


class _JobLease(Lease):
    """A lease that notes each run as it starts, so that its record goes back even if this process is killed."""

    def __init__(self, home: Home, job: Path, request: JobRequest) -> None:
        super().__init__(home)
        self._runs, self._job, self._request = home.runs, job, request

    def note_run(self, run_id: str) -> None:
        super().note_run(run_id)
        self.hand_back(run_id)

    def hand_back(self, run_id: str) -> None:
        (self._job / "runs").mkdir(exist_ok=True)
        (self._job / "runs" / run_id).touch()
        self._request.paths[re.escape(str(self._runs / run_id))] = f"{self._request.local_runs}/{run_id}"


def work(job: Path, given: dict[str, Any]) -> None:
    """Carry out the job and write its outcome.json. The agent calls this, and it ends the process."""
    request, outcome = msgspec.convert(given, JobRequest), JobOutcome()
    os.environ.update(request.env)
    streams = []
    for stream, is_terminal in zip((sys.stdout, sys.stderr), request.screen.terminals, strict=True):
        cast(Any, stream).reconfigure(encoding=request.screen.encoding, errors="replace", line_buffering=True)
        streams.append(cast(TextIO, _UsersStream(stream, is_terminal, request.paths)))
    sys.stdout, sys.stderr = streams
    error = caught(lambda: _carry_out(job, request, outcome))
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    if isinstance(error, TorchreproError):
        outcome.error = JobError(error.exit_code, error.cause, error.fix)
    elif not isinstance(error, int):
        outcome.error = JobError(error.exit_code, str(error))
    write_atomically(job / "outcome.json", json.dumps(msgspec.to_builtins(outcome)).encode())
    sys.stdout.flush()
    os._exit(0)  # The user waits for the end of this process, and nothing is left to tidy.


def _carry_out(job: Path, request: JobRequest, outcome: JobOutcome) -> int:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM})
    commands = [(name, from_texts(texts)) for name, texts in request.commands]
    _check_upstreams(request)
    with Invocation(commands[0][1], Path(request.cwd), is_remote_job=True) as invocation:
        workspace = invocation.workspace
        lease = workspace.lease = _JobLease(workspace.home, job, request)
        workspace.id, workspace.find_edits = job.name, EditsAsker(job, invocation.terminal)
        workspace.group, invocation.scripts = request.group, request.scripts
        for folder in map(Path, request.runs):
            _adopt(folder, workspace.home)
        for command in commands:
            invocation.expect(*command)
        try:
            for command in commands:
                invocation.run(*command)
                result = invocation.results[-1]
                outcome.results.append(
                    CommandResult(result.exit_code, result.document, [run.document() for run in result.runs])
                )
                if invocation.halted:
                    break
        finally:
            with shielded():
                for run_id in _runs_read(job, invocation):
                    lease.hand_back(run_id)
    return 0


def _check_upstreams(request: JobRequest) -> None:
    """Refuse an --upstream folder that is not the same repository on this host."""
    for folder, refs in request.upstreams.items():
        if not Path(folder).is_dir() or refs_of(Path(folder)) != refs:
            raise UsageError(
                f"--upstream {folder} is a folder of your machine, and is not the same repository here.",
                "Push the commits to a repository that this host can read, and give its URL, or file:///its/folder.",
            )


def _adopt(folder: Path, home: Home) -> None:
    """Add a run of the user's machine to those of this host."""
    draft = home.runs / f".trash-{folder.name}"  # If we are killed, `gc` removes it.
    shutil.copytree(folder, draft, dirs_exist_ok=True)
    try:
        draft.rename(home.runs / folder.name)
    except OSError:  # Another job brought it meanwhile.
        shutil.rmtree(draft, ignore_errors=True)


def _runs_read(job: Path, invocation: Invocation) -> list[str]:
    """Return the other runs that the user needs: those resumed or investigated, and the baselines.

    The rest of their nights come too, or those would read as broken.
    """
    home, started = invocation.workspace.home, (job / "pid").stat().st_mtime
    ids = {run.record.id for result in invocation.results for run in result.runs}
    if any(name == "investigate" for name, _ in invocation.expected):
        ids |= {path.stem for path in (home.state / "answers").glob("*.json") if path.stat().st_mtime >= started}
    for (_, arguments), result in zip(invocation.expected, invocation.results, strict=False):
        context = Context.start(invocation.workspace, WorkspaceOptions.of(arguments))
        for run in result.runs:  # Only a failure is followed further back than the last night.
            ids.update(local_baselines(context, run, HISTORY_DEPTH if run.record.counts.failed else 1))
    listings = local_listings(home) if ids else []
    groups = {listing.group_key for listing in listings if listing.id in ids}
    return [listing.folder for listing in listings if listing.group_key in groups]

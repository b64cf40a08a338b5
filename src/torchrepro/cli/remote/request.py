"""Send all that a job needs to the other host, and write its request.

No variable of the user's environment goes, except those that describe the terminal and those that --send-secret names.
Options and variables travel inside the connection, and appear on no command line.
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchrepro.cli.remote.inputs import Commands, Inputs, name_in_tree, runs_meant
from torchrepro.cli.remote.messages import JobRequest, Screen, as_texts, refs_of
from torchrepro.cli.remote.secrets import secrets_to_send
from torchrepro.cli.table import COMMANDS
from torchrepro.ssh.connection import Connection, RemoteHost
from torchrepro.ssh.installation import libraries_for, send_libraries, this_version
from torchrepro.ssh.trees import SentTree, members_of
from torchrepro.store.local import open_local
from torchrepro.upstream.edits import check_source
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import Conclusion, UsageError
from torchrepro.workspace.reproduce import scripts_from
from torchrepro.workspace.workspace import Workspace

_OF_THE_SCREEN = ("TERM", "COLORTERM", "NO_COLOR", "FORCE_COLOR")


@dataclass(frozen=True)
class Order:
    """Commands for another host, checked before any connection is made."""

    workspace: Workspace
    commands: Commands
    version: SentTree
    inputs: list[Inputs]  # For each command.
    secrets: dict[str, str]
    upstreams: dict[str, str]
    runs: list[str]  # The runs of this machine that a RUN may mean.

    @classmethod
    def of(cls, workspace: Workspace, commands: Commands) -> "Order":
        # A nox call gives each command the options of all, some of which are for this machine.
        taken = {option for name, _ in commands for option in COMMANDS[name].options}
        if all(name == "runs" for name, _ in commands):  # It reads no config, and has no --send-secret for one.
            taken.discard("config_dir")
        commands = [(name, {key: given[key] for key in sorted(given.keys() & taken)}) for name, given in commands]
        version, secrets, upstreams = this_version(), dict[str, str](), {}
        inputs = [Inputs.of(arguments, workspace.cwd) for _, arguments in commands]
        for name, arguments in commands:
            secrets |= secrets_to_send(name, arguments)
            if "src" in arguments:
                check_source(arguments["src"])
            folder = Path(arguments.get("upstream", ""))
            if folder.is_absolute() and folder.is_dir():
                upstreams[str(folder)] = refs_of(folder)
        return cls(workspace, commands, version, inputs, secrets, upstreams, runs_meant(commands, workspace.home))

    @property
    def user_trees(self) -> list[SentTree]:
        return [tree for inputs in self.inputs for tree in inputs.trees.values()]

    @property
    def fingerprint(self) -> str:
        """A hash of all that is sent, to tell whether an earlier job had the same files."""
        return digest_of([tree.name for tree in (self.version, *self.user_trees)], self.upstreams, self.runs)

    @property
    def output(self) -> Path | None:
        return next((arguments["output"] for _, arguments in self.commands if "output" in arguments), None)

    def paths(self, host: RemoteHost, job: str) -> dict[str, str]:
        """Return the paths for `translated`. They cover every tree, since a resumed run names an earlier job's."""
        output = {re.escape(f"{host.jobs}/{job}/output"): str(self.output)} if self.output else {}
        return {rf"{re.escape(host.trees)}/\w+/files": "", **output}

    def send(self, connection: Connection, job: str) -> JobRequest:
        """Send whatever the host lacks, and return the job's request."""
        facts, workspace = connection.facts, self.workspace
        libraries, pins = libraries_for(facts)
        runs = dict(self._runs_to_send(connection))
        trees = {tree.name: tree for tree in (self.version, *self.user_trees, *runs.values())}
        missing = connection.call("missing_trees", [libraries, *trees])
        if {libraries, self.version.name} & set(missing):
            workspace.progress.say(f"Putting this version of torchrepro on {connection.host}, in {facts.trees}.")
        for name in missing:
            if name == libraries:
                send_libraries(connection, name, pins)
            else:
                trees[name].send(connection)
        commands = []
        for (name, arguments), inputs in zip(self.commands, self.inputs, strict=True):
            there = inputs.there(arguments, facts.trees)
            if "output" in there:
                there["output"] = f"{facts.jobs}/{job}/output"
            commands.append((name, as_texts(there)))
        return JobRequest(
            trees=[self.version.name, libraries, *trees],
            commands=commands,
            cwd=self.inputs[0].cwd_there(facts.trees) or facts.home,
            env=_screen_variables() | self.secrets,
            screen=Screen((sys.stdout.isatty(), sys.stderr.isatty()), _is_one_stream(), sys.stdout.encoding),
            paths=self.paths(facts, job),
            scripts=scripts_from(workspace.cwd),
            local_runs=str(workspace.home.runs),
            runs=[f"{facts.trees}/{tree.name}/{name_in_tree(folder)}" for folder, tree in runs.items()],
            upstreams=self.upstreams,
            group=workspace.group,
        )

    def _runs_to_send(self, connection: Connection) -> Iterator[tuple[Path, SentTree]]:
        home, meant = self.workspace.home, self.runs
        for folder in (home.runs / name for name in (connection.call("missing_runs", meant) if meant else ())):
            with suppress(UsageError):  # A damaged one is of no use there.
                if open_local(home, folder).record.conclusion != Conclusion.RUNNING:
                    yield folder, SentTree(members_of(folder, name_in_tree(folder)))


def _screen_variables() -> dict[str, str]:
    variables = {name: os.environ[name] for name in _OF_THE_SCREEN if name in os.environ}
    for stream in (sys.stderr, sys.stdout):
        with suppress(OSError, ValueError):
            columns, lines = os.get_terminal_size(stream.fileno())
            variables |= {"COLUMNS": str(columns or 80), "LINES": str(lines or 24)}
    return variables


def _is_one_stream() -> bool:
    """Whether stdout and stderr are one file. The job then writes one too, which keeps its lines in order."""
    with suppress(OSError, ValueError):
        return os.path.samestat(os.fstat(sys.stdout.fileno()), os.fstat(sys.stderr.fileno()))
    return False

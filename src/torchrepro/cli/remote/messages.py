"""Define what a job on the other host is asked, and what it hands back."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from torchrepro.cli.parser import Arguments
from torchrepro.cli.table import OPTIONS
from torchrepro.upstream.git import Git
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import Cancelled, InfraError, UsageError

Texts = dict[str, str | list[str]]  # Arguments, as JSON holds them.


class Screen(Struct, frozen=True):
    """What the user's stdout and stderr are like, so that the job can format its output for them."""

    terminals: tuple[bool, bool]  # Of stdout and stderr.
    is_one_stream: bool
    encoding: str


class JobRequest(Struct, frozen=True):
    """All that a job needs to start."""

    trees: list[str]  # torchrepro, its libraries, and then the user's files.
    commands: list[tuple[str, Texts]]
    cwd: str
    env: dict[str, str]
    screen: Screen
    paths: dict[str, str]  # A pattern for the start of a path there, and its start on the user's machine.
    scripts: dict[str, str]  # As the user calls them.
    local_runs: str
    runs: list[str]  # Folders of the user's own runs, to add to the host's.
    upstreams: dict[str, str]  # Of each that is a folder on the user's machine: a hash of its refs.
    group: str | None = None  # That of the call's first job, if this is a later one.
    worker: str = "torchrepro.cli.worker"  # The module whose `work` the agent calls with this request.


class CommandResult(Struct, frozen=True):
    exit_code: int
    document: dict[str, Any]
    runs: list[dict[str, Any]]


class JobError(Struct, frozen=True):
    """The error that ended a command there."""

    exit_code: int
    cause: str
    fix: str = ""

    def raised(self, host: str) -> BaseException:
        """Return it as an exception to raise here."""
        if self.exit_code > 128:
            return Cancelled(self.exit_code - 128)
        kind = UsageError if self.exit_code == UsageError.exit_code else InfraError
        return kind(f"On {host}: {self.cause}", self.fix)


class JobOutcome(Struct):
    results: list[CommandResult] = []
    error: JobError | None = None  # It ended the command after the last result.


def as_texts(arguments: Arguments) -> Texts:
    """Turn arguments into strings, for JSON. `from_texts` undoes it."""
    return {
        name: list(value) if OPTIONS[name].many or OPTIONS[name].repeats else OPTIONS[name].show(value)
        for name, value in arguments.items()
    }


def from_texts(texts: Texts) -> Arguments:
    def value(name: str, text: str | list[str]) -> object:
        option = OPTIONS[name]
        if isinstance(text, list):
            return tuple(text)
        return option.parse(text) if option.metavar else True

    return {name: value(name, text) for name, text in texts.items()}


def translated(value: Any, paths: Mapping[str, str]) -> Any:
    """Put the user's own paths into a text or a JSON document."""
    if isinstance(value, dict):
        return {key: translated(inner, paths) for key, inner in value.items()}
    if isinstance(value, list):
        return [translated(inner, paths) for inner in value]
    if isinstance(value, str):
        for there, here in paths.items():
            value = re.sub(there, here.replace("\\", r"\\"), value)
    return value


def refs_of(repository: Path) -> str:
    """Return a hash of a repository's refs, to tell whether two hosts see the same one."""
    return digest_of(Git(repository).attempt("show-ref", "--head").text)

"""A command that a nox session asks for, and the arguments that it gets from the call's command line.

The sessions of a call share the words after `--`. Each takes the options that it knows, and an option that none knows
is an error. A session that is notified with words of its own gets only those. It keeps the commit, the platform and
--untrusted of the command before it, unless it names its own.
"""

import argparse
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torchrepro.cli.parser import Arguments, parse_options
from torchrepro.cli.table import COMMANDS, OPTIONS
from torchrepro.options.declaration import flag
from torchrepro.util.errors import UsageError, suggest

Words = tuple[str, ...]
_ATTRIBUTE = "torchrepro_request"


@dataclass(frozen=True)
class Request:
    """One command that a session asks for."""

    session: str
    command: str
    words: Words  # From the noxfile.
    posargs: Words = ()  # From nox's command line, or from `notify`.
    cell: str | None = None  # Unlike platforms, several cells can share a call.

    def has(self, switch: str) -> bool:
        return switch in (*self.words, *self.posargs)

    @cached_property
    def platform(self) -> str | None:
        return take_option("--platform", self.words)[0]

    @cached_property
    def fixed(self) -> dict[str, str]:
        """The options that the session's name promises, and that the command line therefore cannot change."""
        values = {"category": take_option("--category", self.words)[0], "platform": self.cell}
        return {name: value for name, value in values.items() if value}

    @property
    def options(self) -> list[str]:
        """The options that the command line may give it."""
        if self.command not in COMMANDS:
            raise UsageError(f"There is no command '{self.command}'.", suggest(self.command, COMMANDS))
        return [name for name in COMMANDS[self.command].options if name not in self.fixed]


def attach(request: Request, function: object) -> None:
    """Mark a session's function as declared. nox copies a function's attributes to the session that it makes."""
    setattr(function, _ATTRIBUTE, request)


def declared_by(function: object) -> Request | None:
    """Return the request of a declared session, or None for a session with a body of its own."""
    return getattr(function, _ATTRIBUTE, None)


def take_option(name: str, words: Sequence[str]) -> tuple[str | None, list[str]]:
    """Return the value of one option, and the other words."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(name, dest="value", nargs="?")
    taken, others = parser.parse_known_args(words)
    return taken.value, others


def parse_requests(requests: Sequence[Request], undeclared: Collection[Words], cwd: Path) -> Iterator[Arguments]:
    """Yield the checked arguments of each request.

    `undeclared` holds the posargs of the sessions with a body of their own. Those may yet run any command, so their
    posargs may have any command's options.
    """
    before: Arguments = {}
    posargs_before = None
    for request in requests:
        sharing = [other for other in requests if other.posargs == request.posargs]
        names = [name for other in (request, *sharing) for name in other.options]
        if request.posargs in undeclared:
            # A command that cannot do a dry run must not start in the hope that a later one can.
            names += [name for name in unused_options(request.posargs, sharing) if name != "dry_run"]
        required = [name for name in COMMANDS[request.command].required if name not in request.fixed]

        # The last word wins, so `build-cpu -- --platform sample` builds the sample.
        inherited = {"sha": before.get("sha"), "platform": _one_platform(sharing) or before.get("platform")}
        words = [f"--{name}={value}" for name, value in inherited.items() if value and name in names]
        if "untrusted" in before and "untrusted" in names:  # It goes with the commit.
            words.append("--untrusted")
        words += [*take_option("--category", request.words)[1], *request.posargs]

        program = f"nox -s {' '.join(dict.fromkeys(other.session for other in sharing))} --"
        arguments = dict(parse_options(program, request.command, names, words, cwd, required))
        if request.posargs == posargs_before and "platform" in before and not request.platform:
            arguments["platform"] = before["platform"]  # A session that names no cell follows the one before it.
        before, posargs_before = arguments | request.fixed, request.posargs
        yield before


def unused_options(posargs: Words, requests: Sequence[Request]) -> list[str]:
    """Return the options in `posargs` that none of the requests with those posargs takes."""
    taken = {name for request in requests if request.posargs == posargs for name in request.options}
    typed = {word.partition("=")[0] if word.startswith("--") else word[:2] for word in posargs if word}
    flags = {name: {flag(name), option.short} for name, option in OPTIONS.items() if not option.positional}
    return [name for name in flags if flags[name] & typed and name not in taken]


def _one_platform(requests: Sequence[Request]) -> str | None:
    """Return the platform that the sessions start on. One may go on to others, in its body or by its parameters."""
    first: dict[str, str] = {}
    for request in requests:
        if request.platform:
            first.setdefault(request.session.partition("(")[0], request.platform)
    platforms = sorted(set(first.values()))
    if len(platforms) > 1:
        raise UsageError(f"One call has one platform, not {' and '.join(platforms)}.", "Call nox once for each.")
    return platforms[0] if platforms else None

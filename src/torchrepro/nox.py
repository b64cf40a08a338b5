"""What a noxfile needs: `run`, and the sessions of matrix cells.

A command runs in nox's own process, because `session.run` would kill it in mid-cleanup after a signal.
"""

import argparse
import ast
import atexit
import inspect
import logging
import os
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import nox
import nox.registry
from nox.command import CommandFailed
from nox.manifest import Manifest
from nox.sessions import SessionRunner

from torchrepro.cli.main import guarded
from torchrepro.cli.parser import Arguments, parse_options
from torchrepro.cli.table import COMMANDS
from torchrepro.util.errors import UsageError, suggest
from torchrepro.util.paths import user_path

if TYPE_CHECKING:
    from torchrepro.cli.invocation import Invocation

__all__ = ["add_cell_sessions", "run"]


def run(session: nox.Session, command: str, *arguments: str | Path) -> None:
    """Run a torchrepro command with these arguments and the session's own. Raises CommandFailed if it fails."""
    words, posargs = tuple(map(str, arguments)), tuple(session.posargs)
    if posargs and words[-len(posargs) :] == posargs:  # Passing them on is a habit from `session.run`.
        words = words[: -len(posargs)]
    _call.run(session, _Request(session.name, command, words, posargs))


def add_cell_sessions(cwd: Path) -> None:
    """Add a session for each build and each test job of every platform's matrix."""
    if _names_one_plain_session(sys.argv):
        return  # A workflow's step need not pay for reading every platform.
    # nox wants the sessions before it hands over the options, so --config-dir is read from its command line.
    given, _ = _take("--config-dir", [word for word in sys.argv[1:] if word != "--"])
    folder = given or os.environ.get("TORCHREPRO_CONFIG_DIR", "").strip()
    try:
        found = list(_cell_requests(user_path(cwd, folder) if folder else None))
    except UsageError as error:
        print(f"warning: No matrix has its sessions. {error}", file=sys.stderr)
        return

    def run_cell(session: nox.Session) -> None:
        _call.run(session, replace(_CELLS[session.name], posargs=tuple(session.posargs)))

    for request, summary in found:
        if request.session not in nox.registry.get():
            _CELLS[request.session] = request
            run_cell.__doc__ = summary  # nox copies it now.
            nox.session(name=request.session, tags=["cell"], venv_backend="none", default=False)(run_cell)


@dataclass(frozen=True)
class _Request:
    """One command that a session asks for."""

    session: str
    command: str
    words: tuple[str, ...]  # From the session's body.
    posargs: tuple[str, ...] = ()  # From nox's command line, or from `notify`.
    cell: str | None = None  # Unlike platforms, several cells can share a call.
    is_certain: bool = True  # If not, only its command is known, and it may never come.

    def has(self, switch: str) -> bool:
        return switch in (*self.words, *self.posargs)

    @cached_property
    def platform(self) -> str | None:
        return _take("--platform", self.words)[0]

    @cached_property
    def fixed(self) -> dict[str, str]:
        """What the session's name promises, so that no option may change it."""
        values = {"category": _take("--category", self.words)[0], "platform": self.cell}
        return {name: value for name, value in values.items() if value}


_CELLS: dict[str, _Request] = {}


def _cell_requests(config_dir: Path | None) -> Iterator[tuple[_Request, str]]:
    from torchrepro.config.loader import config_folders, load_cells, load_config, platform_files

    for family in platform_files(config_folders(config_dir)):
        for cell in (cell for cell in load_cells(family, config_dir) if cell.name != family):
            if cell.name == cell.builder:
                yield _Request(f"build-{cell.name}", "build", (), cell=cell.name), f"Build a cell of {family}."
            if cell.is_tested:
                config = load_config(cell.name, config_dir)
                for category in config.platform.default_categories or config.suite.categories:
                    request = _Request(f"tests-{category}-{cell.name}", "test", ("--category", category))
                    yield replace(request, cell=cell.name), f"Test a cell of {family}."


def _names_one_plain_session(argv: list[str]) -> bool:
    """Whether this is `-s NAME --`, for a session that only calls `run` and so cannot lead to a cell's."""
    after = argv[argv.index("-s") + 1 :] if "-s" in argv else []
    session = nox.registry.get().get(after[0]) if after[1:2] == ["--"] else None
    return session is not None and not session.requires and inspect.unwrap(session).__code__.co_names == ("run",)


def _take(flag: str, words: Sequence[str]) -> tuple[str | None, list[str]]:
    """The value of one option, and the other words."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(flag, dest="value", nargs="?")
    taken, others = parser.parse_known_args(words)
    return taken.value, others


def _queue(session: nox.Session) -> tuple[Manifest, list[SessionRunner]]:
    """All sessions, and those still to start.

    nox has no public way to ask, and options must be checked and jobs noted as due before the first one starts.
    This is the only use of its private attributes.
    """
    manifest = session._runner.manifest
    return manifest, manifest._queue


def _foresee(runner: SessionRunner) -> Iterator[_Request]:
    """The calls to `run` in a session's source. It is read, because running it ahead would repeat its other work."""
    name, posargs = runner.friendly_name, tuple(runner.posargs)
    if name in _CELLS:
        yield replace(_CELLS[name], posargs=posargs)
        return
    function = inspect.unwrap(runner.func)
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return
    is_reached = True
    for statement in definition.body if isinstance(definition, ast.FunctionDef) else ():
        is_reached &= isinstance(statement, ast.Expr | ast.Assign)  # A block may return, skip or repeat.
        for node in ast.walk(statement):
            match node:
                case ast.Call(ast.Name(called), [_, ast.Constant(str(command)), *arguments]) if (
                    function.__globals__.get(called) is run and command in COMMANDS
                ):
                    words = tuple(str(word.value) for word in arguments if isinstance(word, ast.Constant))
                    is_whole_statement = isinstance(statement, ast.Expr) and statement.value is node
                    is_certain = is_reached and is_whole_statement and len(words) == len(arguments)
                    yield _Request(name, command, words if is_certain else (), posargs, is_certain=is_certain)
                case ast.Call():  # Any other call may skip the session.
                    is_reached = False


def _parse(requests: Sequence[_Request], cwd: Path) -> Iterator[tuple[_Request, Arguments]]:
    """The arguments of each certain request. Requests with the same posargs have them checked together."""
    before: Arguments = {}
    posargs_before = None
    for request in (request for request in requests if request.is_certain):
        sharing = [other for other in requests if other.posargs == request.posargs]
        program = f"nox -s {' '.join(dict.fromkeys(other.session for other in sharing))} --"
        names = [name for r in (request, *sharing) for name in COMMANDS[r.command].options if name not in r.fixed]
        required = [name for name in COMMANDS[request.command].required if name not in request.fixed]
        defaults = {"sha": before.get("sha"), "platform": _one_platform(sharing) or before.get("platform")}
        # The last word wins, so `build-cpu -- --platform sample` builds the sample.
        words = [f"--{name}={value}" for name, value in defaults.items() if value and name in names]
        if "untrusted" in before and "untrusted" in names:  # It goes with the commit.
            words.append("--untrusted")
        words += [*_take("--category", request.words)[1], *request.posargs]
        arguments = dict(parse_options(program, request.command, names, words, cwd, required))
        if request.posargs == posargs_before and "platform" in before and not request.platform:
            arguments["platform"] = before["platform"]  # A session that names no cell follows the one before it.
        before, posargs_before = arguments | request.fixed, request.posargs
        yield request, before


def _parse_or_note(requests: Sequence[_Request], done: int, cwd: Path) -> list[tuple[_Request, Arguments]]:
    """If the options are wrong, the requests after the first `done` are an attempt that made no run."""
    try:
        return list(_parse(requests, cwd))
    except UsageError:
        from torchrepro.store.pending import note_wrong_command_line

        words = [word for request in requests[done:] for word in (*request.words, *request.posargs)]
        note_wrong_command_line(cwd, [request.command for request in requests[done:]], words)
        raise


def _one_platform(requests: Sequence[_Request]) -> str | None:
    """Sessions must start on the same platform, though one may go on to others, in its body or by its parameters."""
    first: dict[str, str] = {}
    for request in requests:
        if request.platform:
            first.setdefault(request.session.partition("(")[0], request.platform)
    platforms = sorted(set(first.values()))
    if len(platforms) > 1:
        raise UsageError(f"One call has one platform, not {' and '.join(platforms)}.", "Call nox once for each.")
    return platforms[0] if platforms else None


@dataclass
class _Call:
    """What the sessions of one nox call share."""

    started: list[_Request] = field(default_factory=list)
    codes: list[int] = field(default_factory=list)
    failed_sessions: set[str] = field(default_factory=set)
    wants_json: bool = False
    has_more: bool = False  # Commands that were foreseen have not started.
    manifest: Manifest | None = None
    invocation: "Invocation | None" = None  # Only while further commands may run.
    stack: ExitStack = field(default_factory=ExitStack)

    def run(self, session: nox.Session, request: _Request) -> None:
        if self.started and self.invocation is None:
            self._refuse(session, request)
        self.manifest, queue = _queue(session)
        self.started.append(request)
        own = list(_foresee(self.manifest[session.name]))
        for earlier in self.started:
            with suppress(ValueError):
                own.remove(earlier)
        later = [*own, *(foreseen for runner in queue for foreseen in _foresee(runner))]
        self.wants_json |= any(known.has("--json") for known in (request, *later))
        code = self._guarded(lambda: self._carry_out(later, Path(session.invoked_from)))
        if code > 128:
            queue.clear()  # Whoever sent the signal wants no other session to start. nox still writes its report.
        if code:
            self.failed_sessions.add(session.name)
            raise CommandFailed(f"torchrepro {request.command} exited with {code}")

    def _refuse(self, session: nox.Session, request: _Request) -> None:
        last, code = self.started[-1], self.codes[-1]
        reason = f"not run, because the call ended in {last.session}"
        # nox reads a skip as success, which is right only if this session allows all that the build did.
        if not code and (request.has("--allow-failures") or not last.has("--allow-failures")):
            session.skip(reason)
        if code:
            self.failed_sessions.add(session.name)
        session.error(reason)

    def _guarded(self, action: Callable[[], int]) -> int:
        self.codes.append(guarded(action, self.wants_json))
        return self.codes[-1]

    def _carry_out(self, later: list[_Request], cwd: Path) -> int:
        # An error closes the invocation on its way out, and `guarded` then prints the one JSON document.
        invocation, self.invocation = self.invocation, None
        with self.stack as stack:
            if (command := self.started[-1].command) not in COMMANDS:
                raise UsageError(f"There is no command '{command}'.", suggest(command, COMMANDS))
            parsed = _parse_or_note([*self.started, *later], len(self.started) - 1, cwd)
            due = parsed[len(self.started) - 1 :]
            _, arguments = due[0]
            shared = {**arguments, "json": self.wants_json}
            if invocation is None:
                from torchrepro.cli.invocation import Invocation

                invocation = stack.enter_context(Invocation(shared, cwd))
            invocation.arguments, terminal = shared, invocation.terminal
            terminal.quiet, terminal.allows_failures = "quiet" in arguments, "allow_failures" in arguments
            terminal.hides_test_steps = False  # An earlier bisect leaves it set.
            for request, its_arguments in due:
                invocation.expect(request.command, its_arguments)
            self.has_more = len(due) > 1
            code = invocation.run(command, arguments)
            if invocation.halted:
                invocation.finish()
            else:
                self.invocation, self.stack = invocation, stack.pop_all()
            return code

    def _finish(self) -> int:
        with self.stack:
            return self.invocation.finish(is_early=self.has_more) if self.invocation else 0

    def end(self) -> None:
        """Runs as Python exits. Only then has nox written its report, and can no session ask for another command."""
        if self.manifest is None:
            return
        from torchrepro.cli.results import worst_code

        self._guarded(self._finish)
        if not any(self.codes):
            return  # nox's own code stands.
        results = {runner.friendly_name: runner.result for runner, _ in self.manifest.list_all_sessions()}
        failed = {name for name, result in results.items() if result is not None and not result}
        code = worst_code([*self.codes, 1 if failed - self.failed_sessions else 0])
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        os._exit(code)  # nox folds every failure into 1, and an exit handler has no other way to change that.


_call = _Call()
atexit.register(_call.end)  # Early, so that it comes after the handlers of the noxfile and its sessions.
# nox shows every library's debug lines, and urllib3's hold whole URLs, of which some are secrets.
logging.getLogger("urllib3").setLevel(logging.ERROR)

"""Run the commands of one nox call, and give the call its exit code and its one JSON document.

A command runs in nox's own process, because `session.run` would kill it in mid-cleanup after a signal.

    What happens                              Later commands                            Other sessions
    Tests fail, or find too few GPUs          Run                                       Run
    A build fails                             Abort, or skip with --allow-failures      Run
    A wrong option, or another error          Abort                                     Run
    A signal, or --stop-on-first-error        Do not start                              Do not start

A call that ends early is never green. The test jobs of declared sessions are planned before the first command starts.
Nobody can tell what the other sessions will run, so a call that has one is marked as unfinished until they have ended.
"""

import atexit
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import nox
from nox.command import CommandFailed
from nox.manifest import Manifest
from nox.sessions import SessionRunner

from torchrepro.cli.main import guarded
from torchrepro.cli.nox_request import Request, Words, declared_by, parse_requests, unused_options
from torchrepro.cli.parser import Arguments
from torchrepro.options.declaration import flag
from torchrepro.util.errors import UsageError

if TYPE_CHECKING:
    from torchrepro.cli.invocation import Invocation


@dataclass
class Call:
    """What the sessions of one nox call share."""

    started: list[Request] = field(default_factory=list)
    codes: list[int] = field(default_factory=list)
    failed_sessions: set[str] = field(default_factory=set)  # Those that failed because of a command.
    wants_json: bool = False
    manifest: Manifest | None = None
    queue: list[SessionRunner] = field(default_factory=list)  # nox's own list of the sessions still to start.
    sessions: set[SessionRunner] = field(default_factory=set)  # From the first command's session on.
    undeclared: set[Words] = field(default_factory=set)  # The posargs of those with a body of their own.
    invocation: "Invocation | None" = None
    stack: ExitStack = field(default_factory=ExitStack)  # It closes the invocation.
    is_open: bool = False  # Further commands may run.

    def run(self, session: nox.Session, request: Request) -> None:
        """Run one command of this session. Raises CommandFailed if it fails."""
        if self.started and not self.is_open:
            self._refuse(session, request)
        self.started.append(request)
        later = self._look_ahead(session)
        self.wants_json |= any(known.has("--json") for known in (request, *later))
        self.wants_json |= any("--json" in posargs for posargs in self.undeclared)
        code = self._guarded(lambda: self._carry_out(later, Path(session.invoked_from)))
        if code > 128:
            self.queue.clear()  # Whoever sent the signal wants no other session to start. nox still writes its report.
        if code:
            self.failed_sessions.add(session.name)
            raise CommandFailed(f"torchrepro {request.command} exited with {code}")

    def _look_ahead(self, session: nox.Session) -> list[Request]:
        """Take note of the sessions still to start, and return the requests of the declared ones."""
        # nox has no public way to ask for its queue. This is the only use of its private attributes.
        current = session._runner
        self.manifest, self.queue = current.manifest, current.manifest._queue
        self.sessions |= {current, *self.queue}
        self.undeclared |= {tuple(runner.posargs) for runner in self.sessions if not declared_by(runner.func)}
        declared = ((declared_by(runner.func), runner) for runner in self.queue)
        return [replace(request, posargs=tuple(runner.posargs)) for request, runner in declared if request]

    def _refuse(self, session: nox.Session, request: Request) -> None:
        """End a session that comes after a failed build or an error."""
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

    def _carry_out(self, later: list[Request], cwd: Path) -> int:
        # An error closes the invocation on its way out, and `guarded` then prints the one JSON document.
        self.is_open = False
        with self.stack as stack:
            planned = self._checked(later, cwd)
            command, arguments = planned[0]
            shared = {**arguments, "json": self.wants_json}
            if self.invocation is None:
                from torchrepro.cli.invocation import Invocation

                self.invocation = stack.enter_context(Invocation(shared, cwd))
            invocation = self.invocation
            invocation.switch_to(shared)
            for its_command, its_arguments in planned:
                invocation.expect(its_command, its_arguments)
            with_bodies = [runner.friendly_name for runner in self._unfinished() if not declared_by(runner.func)]
            invocation.mark_unfinished(with_bodies)
            try:
                code = invocation.run(command, arguments)
            finally:
                invocation.mark_unfinished(with_bodies)  # --on has given the call its job's id.
            if invocation.halted:
                invocation.finish()
            else:
                self.is_open, self.stack = True, stack.pop_all()
            return code

    def _checked(self, later: list[Request], cwd: Path) -> list[tuple[str, Arguments]]:
        """Return the command that is starting and the later ones, each with its arguments."""
        planned = [self.started[-1], *later]
        try:
            arguments = list(parse_requests([*self.started, *later], self.undeclared, cwd))[-len(planned) :]
        except UsageError:
            from torchrepro.store.pending import note_wrong_command_line

            words = [word for request in planned for word in (*request.words, *request.posargs)]
            note_wrong_command_line(cwd, [request.command for request in planned], words)
            raise
        return [(request.command, its_arguments) for request, its_arguments in zip(planned, arguments, strict=True)]

    def _unfinished(self) -> Iterator[SessionRunner]:
        """Yield the sessions that have not ended, and those whose body failed and may have left out a command."""
        with_commands = {request.session for request in self.started} | self.failed_sessions
        for runner in {*self.sessions, *self.queue}:
            name = runner.friendly_name
            if runner.result is None:
                yield runner
            elif name in with_commands and not declared_by(runner.func):
                ignored_an_error = name in self.failed_sessions and not self.is_open
                if ignored_an_error or not runner.result:
                    yield runner

    def _finish(self) -> int:
        if self.invocation is None:
            return 0
        unfinished = set(self._unfinished())
        with self.stack:
            self.invocation.mark_finished([runner.friendly_name for runner in self.sessions - unfinished])
            if not self.is_open:
                return 0
            if not unfinished:
                for name in self._unused_options():
                    self.invocation.terminal.warn(f"None of the commands that ran has the option {flag(name)}.")
            return self.invocation.finish(is_early=bool(unfinished))

    def _unused_options(self) -> Iterator[str]:
        """Yield the options that were let through for a session with a body, and that no command then took."""
        for posargs in self.undeclared.intersection(request.posargs for request in self.started):
            yield from unused_options(posargs, self.started)

    def end(self) -> None:
        """Finish the call as Python exits. Only then has nox written its report, and can no session ask for more."""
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


CALL = Call()
atexit.register(CALL.end)  # Early, so that it comes after the handlers of the noxfile and its sessions.

"""The nox sessions. Each calls its command in nox's own process, so signals and exit codes are ours."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import nox

from torchrepro.cli.main import guarded
from torchrepro.cli.options import COMMANDS, parse_options
from torchrepro.core.errors import UsageError
from torchrepro.core.request import Request

if TYPE_CHECKING:
    from torchrepro.cli.commands import Invocation


@dataclass(frozen=True)
class Session:
    command: str
    help: str = ""
    platform: str | None = None
    category: str | None = None


SESSIONS = {
    **{
        f"build-{name}": Session("build", f"Build a commit into a verified {label} image.", platform=name)
        for name, label in {"cuda": "CUDA", "rocm": "ROCm", "cpu": "CPU"}.items()
    },
    "determine-tests": Session("select"),
    **{
        f"tests-{name}": Session("test", f"Run the {label} tests.", category=name)
        for name, label in {"cpu": "CPU", "inductor": "compiler", "sgpu": "single-GPU", "mgpu": "multi-GPU"}.items()
    },
    **{
        name: Session(name)
        for name in ("build", "sanity", "nightly", "report", "announce", "finish", "receive", "demo")
    },
}


def parse_sessions(names: list[str], argv: list[str], cwd: Path) -> Request:
    """Check the options against all the sessions of this call at once."""
    sessions = [SESSIONS[name] for name in names]
    options = [
        option
        for session in sessions
        for option in COMMANDS[session.command].options
        if not (option == "category" and session.category)
    ]
    platforms = sorted({session.platform for session in sessions if session.platform})
    if len(platforms) > 1:
        raise UsageError(f"One call has one platform, not {' and '.join(platforms)}.", "Call nox once for each.")
    # An explicit --platform comes later and wins: `build-cpu -- --platform sample` builds the sample.
    defaults = ["--platform", *platforms] if platforms else []
    return parse_options(f"nox -s {' '.join(names)} --", "", options, [*defaults, *argv], cwd)


@dataclass
class _Call:
    """What the sessions of one nox call share."""

    waiting: list[str] = field(default_factory=list)
    invocation: "Invocation | None" = None
    stack: ExitStack = field(default_factory=ExitStack)

    def __call__(self, session: nox.Session) -> None:
        code = guarded(lambda: self._run(session), "--json" in session.posargs)
        if code and self.invocation is None:
            raise SystemExit(code)
        if code:
            session.error("see above")  # nox goes on to the next session, and the last one exits with the worst code.

    def _run(self, session: nox.Session) -> int:
        if self.invocation is None:
            # nox has no public way to ask which sessions are queued.
            queued = [runner.name for runner in session._runner.manifest._queue]
            self.waiting = [name for name in (session.name, *queued) if name in SESSIONS]
            request = parse_sessions(self.waiting, session.posargs, Path(session.invoked_from))
            from torchrepro.cli.commands import Invocation

            self.invocation = self.stack.enter_context(Invocation(request))
        invocation, self.invocation = self.invocation, None
        name = self.waiting.pop(0)
        own = SESSIONS[name]
        with self.stack as stack:
            code = invocation.run(
                own.command, replace(invocation.request, category=own.category) if own.category else None
            )
            stops = code and session._runner.global_config.stop_on_first_error
            if not self.waiting or stops or invocation.halted:
                final = invocation.finish()
                if (
                    self.waiting and not final
                ):  # --allow-failures let a failed build pass, but there is nothing to test.
                    raise SystemExit(0)
                return final
            self.invocation, self.stack = invocation, stack.pop_all()
        return code


def register() -> None:
    call = _Call()
    for name, session in SESSIONS.items():

        def run(nox_session: nox.Session) -> None:
            call(nox_session)

        run.__doc__ = session.help or COMMANDS[session.command].help
        nox.session(name=name, venv_backend="none", default=False)(run)

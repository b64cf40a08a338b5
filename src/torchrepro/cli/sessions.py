"""The nox sessions. Each calls its command in nox's own process, so signals and exit codes are ours."""

import logging
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import nox

from torchrepro.cli.commands import COMMANDS
from torchrepro.cli.main import guarded
from torchrepro.cli.parser import Arguments, parse_options
from torchrepro.util.errors import UsageError
from torchrepro.util.paths import user_path

if TYPE_CHECKING:
    from torchrepro.cli.invocation import Invocation


@dataclass(frozen=True)
class Session:
    command: str
    help: str = ""
    platform: str | None = None
    category: str | None = None
    cell: str | None = None  # Unlike platforms, several cells can share a call.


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
        for name in ("build", "sanity", "nightly", "matrix", "report", "announce", "finish", "receive", "demo")
    },
}


def cell_sessions(config_dir: Path | None) -> dict[str, Session]:
    from torchrepro.config.loader import config_folders, load_cells, load_config, platform_files

    sessions = {}
    for family in platform_files(config_folders(config_dir)):
        for cell in (cell for cell in load_cells(family, config_dir) if cell.name != family):
            if cell.name == cell.builder:
                sessions[f"build-{cell.name}"] = Session("build", f"Build a cell of {family}.", cell=cell.name)
            if cell.is_tested:
                config = load_config(cell.name, config_dir)
                for category in config.platform.default_categories or config.suite.categories:
                    sessions[f"tests-{category}-{cell.name}"] = Session(
                        "test", f"Test a cell of {family}.", category=category, cell=cell.name
                    )
    return sessions


def _all_sessions(argv: list[str], cwd: Path) -> dict[str, Session]:
    """nox wants the sessions before it hands over the options, so --config-dir is read from its command line."""
    if "-s" in argv and argv[argv.index("-s") :][1:3] in ([name, "--"] for name in SESSIONS):
        return SESSIONS  # A workflow's step need not pay for reading every platform.
    words = (part for word in argv for part in word.split("=", 1 if word.startswith("--config-dir=") else 0))
    given = [value for flag, value in pairwise(words) if flag == "--config-dir"]
    folder = given[-1] if given else os.environ.get("TORCHREPRO_CONFIG_DIR", "").strip()
    try:
        return cell_sessions(user_path(cwd, folder) if folder else None) | SESSIONS
    except UsageError as error:
        print(f"warning: No matrix has its sessions. {error}", file=sys.stderr)
        return SESSIONS


def parse_sessions(names: list[str], argv: list[str], cwd: Path, known: Mapping[str, Session] = SESSIONS) -> Arguments:
    """Check the options against all the sessions of this call at once."""
    sessions = [known[name] for name in names]
    options = [
        option
        for session in sessions
        for option in COMMANDS[session.command].options
        if not (option == "category" and session.category) and not (option == "platform" and session.cell)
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

    sessions: Mapping[str, Session]
    waiting: list[str] = field(default_factory=list)
    invocation: "Invocation | None" = None
    cell: str | None = None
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
            self.waiting = [name for name in (session.name, *queued) if name in self.sessions]
            arguments = parse_sessions(self.waiting, session.posargs, Path(session.invoked_from), self.sessions)
            from torchrepro.cli.invocation import Invocation

            self.invocation = self.stack.enter_context(Invocation(arguments, Path(session.invoked_from)))
        invocation, self.invocation = self.invocation, None
        name = self.waiting.pop(0)
        own, shared = self.sessions[name], invocation.arguments
        # A session that names no cell follows the one before it.
        self.cell = own.cell or self.cell
        with self.stack as stack:
            fixed = {"platform": self.cell, "category": own.category}
            code = invocation.run(own.command, {**shared, **{key: value for key, value in fixed.items() if value}})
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


def register(cwd: Path) -> None:
    # nox shows every library's debug lines, and urllib3's hold whole URLs, of which some are secrets.
    logging.getLogger("urllib3").setLevel(logging.ERROR)
    call = _Call(_all_sessions(sys.argv, cwd))
    for name, session in call.sessions.items():

        def run(nox_session: nox.Session) -> None:
            call(nox_session)

        run.__doc__ = session.help or COMMANDS[session.command].help
        nox.session(name=name, venv_backend="none", default=False)(run)

"""Put torchrepro's commands into a noxfile.

`@command` declares a session that is one command. `run` runs a command from a session that has a body of its own.
`cli/nox_call.py` says what the sessions of one call share, and how a call ends.
"""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import nox
import nox.registry

from torchrepro.cli.nox_call import CALL
from torchrepro.cli.nox_request import Request, attach, declared_by, take_option
from torchrepro.util.errors import UsageError
from torchrepro.util.paths import user_path

__all__ = ["add_cell_sessions", "command", "run"]

# nox shows every library's debug lines, and urllib3's hold whole URLs, of which some are secrets.
logging.getLogger("urllib3").setLevel(logging.ERROR)
logging.getLogger("markdown_it").setLevel(logging.ERROR)
# nox looks for uv even for sessions that make no environment, and its remark reads like a fault.
logging.getLogger("nox").addFilter(lambda record: record.msg != "uv binary not found.")

Function = Callable[[], None]


def command(
    command: str, /, *arguments: str | Path, name: str | None = None, tags: Sequence[str] = ()
) -> Callable[[Function], Function]:
    """Declare a session that runs one torchrepro command, with these arguments and those after nox's `--`.

    The function gives the session its description and its default name. It needs no body, and is called once the
    command has passed. The session's options are checked, and its tests planned, before the call's first command.
    """

    def declare(function: Function) -> Function:
        request = Request(name or function.__name__, command, tuple(map(str, arguments)))
        _add_session(request, function.__doc__, tags, afterwards=function)
        return function

    return declare


def run(session: nox.Session, command: str, *arguments: str | Path) -> None:
    """Run a torchrepro command with these arguments and the session's own. Raises CommandFailed if it fails.

    Nothing is known of the command until this is called, so its options are checked only then.
    """
    words, posargs = tuple(map(str, arguments)), tuple(session.posargs)
    if posargs and words[-len(posargs) :] == posargs:  # Passing them on is a habit from `session.run`.
        words = words[: -len(posargs)]
    CALL.run(session, Request(session.name, command, words, posargs))


def add_cell_sessions(cwd: Path) -> None:
    """Add a session for each build and each test job of every platform's matrix."""
    if _asks_only_for_declared_sessions(sys.argv):
        return  # A workflow's step need not pay for reading every platform.
    # nox wants the sessions before it hands over the options, so --config-dir is read from its command line.
    given, _ = take_option("--config-dir", [word for word in sys.argv[1:] if word != "--"])
    folder = given or os.environ.get("TORCHREPRO_CONFIG_DIR", "").strip()
    try:
        cells = list(_cell_requests(user_path(cwd, folder) if folder else None))
    except UsageError as error:
        print(f"warning: The sessions of matrix cells are left out. {error}", file=sys.stderr)
        return
    for request, description in cells:
        if request.session not in nox.registry.get():
            _add_session(request, description, ["cell"])


def _add_session(
    request: Request, description: str | None, tags: Sequence[str], afterwards: Function | None = None
) -> None:
    def body(session: nox.Session) -> None:
        CALL.run(session, replace(request, posargs=tuple(session.posargs)))
        if afterwards:
            afterwards()

    body.__doc__ = description
    attach(request, body)
    nox.session(name=request.session, tags=tags, venv_backend="none", default=False)(body)


def _cell_requests(config_dir: Path | None) -> Iterator[tuple[Request, str]]:
    from torchrepro.config.loader import config_folders, load_cells, load_config, platform_files

    for family in platform_files(config_folders(config_dir)):
        for cell in load_cells(family, config_dir):
            if cell.name == family:  # The platform has no matrix.
                continue
            if cell.name == cell.builder:
                yield Request(f"build-{cell.name}", "build", (), cell=cell.name), f"Build this variant of {family}."
            if cell.is_tested:
                config = load_config(cell.name, config_dir)
                for category in config.platform.default_categories or config.suite.categories:
                    request = Request(f"tests-{category}-{cell.name}", "test", ("--category", category), cell=cell.name)
                    yield request, f"Test this variant of {family}."


def _asks_only_for_declared_sessions(argv: list[str]) -> bool:
    """Whether the line has `-s NAME... --` for declared sessions alone, which cannot notify a cell's."""
    after = argv[argv.index("-s") + 1 :] if "-s" in argv else []
    names = after[: after.index("--")] if "--" in after else []
    sessions = nox.registry.get()
    return bool(names) and all(declared_by(sessions.get(name)) for name in names)

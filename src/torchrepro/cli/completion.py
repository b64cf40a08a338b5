"""Complete commands, options and values in bash and zsh. Only Tab and --completion import this."""

import argparse
import os
import re
import runpy
import shlex
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from argcomplete.completers import ChoicesCompleter, DirectoriesCompleter, FilesCompleter
from argcomplete.finders import CompletionFinder
from argcomplete.shell_integration import shellcode

from torchrepro.cli.nox_request import declared_by
from torchrepro.cli.parser import parser_of
from torchrepro.cli.table import COMMANDS, OPTIONS
from torchrepro.util.paths import user_path
from torchrepro.workspace.reproduce import CHECKOUT_ROOT, PROGRAM

_RUNS_OFFERED = 30
_TIERS = ("sanity", "critical", "full", "delta", "nightly")


def complete(cwd: Path) -> NoReturn:
    """Answer the shell that asks for completions. If none does, print the code that switches them on."""
    if "_ARGCOMPLETE" not in os.environ:
        print(_set_up())
        raise SystemExit(0)
    with suppress(Exception):  # A broken config file is for a command to report, and not in the middle of a line.
        finder = CompletionFinder()
        finder(_parser_for_the_line(cwd), always_complete_options=False, default_completer=ChoicesCompleter(()))
    raise SystemExit(1)


def _set_up() -> str:
    """Return the shell code. It calls this Python directly, so that Tab never waits for a script to set up a venv."""
    folders = ("scripts", "./scripts", CHECKOUT_ROOT / "scripts") if PROGRAM != "torchrepro" else ()
    programs = ["torchrepro", *(f"{folder}/{script}" for folder in folders for script in ("invoke", "nox"))]
    ask = f'_ask_torchrepro() {{ {shlex.quote(sys.executable)} -P -m torchrepro "$@"; }}'
    return f"{ask}\n{shellcode(programs, use_defaults=False, argcomplete_script='_ask_torchrepro')}"


def _parser_for_the_line(cwd: Path) -> argparse.ArgumentParser:
    line = os.environ["COMP_LINE"][: int(os.environ["COMP_POINT"])]
    top = argparse.ArgumentParser()
    if re.match(r"\s*\S*nox\s", line):
        sessions = _sessions()
        before, dashes, options = line.partition(" -- ")
        if not dashes:
            top.add_argument("-s", "--sessions", nargs="+", choices=sessions)
            return top
        # The last session takes the most options, since tests follow their build.
        named = [sessions[word] for word in before.split() if word in sessions]
        line = f"torchrepro {named[-1]} {options}"
        os.environ.update(COMP_LINE=line, COMP_POINT=str(len(line)))
    commands = top.add_subparsers()
    for name, command in COMMANDS.items():
        own = [parser_of(name, name, command.options)] if name in line.split() else []
        for action in commands.add_parser(name, help=command.help, parents=own, add_help=False)._actions:
            action.type = None  # A value that is half typed is no mistake.
            if action.dest in OPTIONS:
                action.completer = partial(_values, action.dest, cwd)  # type: ignore[attr-defined]
    return top


def _sessions() -> dict[str, str]:
    """Load the noxfile, and return the command of each session. For one with a body, `test` is a guess."""
    import nox.registry

    runpy.run_path(str(CHECKOUT_ROOT / "noxfile.py"))
    requests = {name: declared_by(session) for name, session in nox.registry.get().items()}
    return {name: request.command if request else "test" for name, request in requests.items()}


def _values(name: str, cwd: Path, prefix: str, parsed_args: argparse.Namespace, **_: Any) -> Iterable[str]:
    """Return the values to offer for one option."""
    metavar = OPTIONS[name].metavar
    if name in ("platform", "suite", "category", "categories"):
        earlier = prefix[: prefix.rfind(",") + 1] if name == "categories" else ""
        return [earlier + value for value in _from_config(name, vars(parsed_args), cwd)]
    if name == "tier":
        return _TIERS
    if "|" in metavar:
        return [word for word in metavar.split("|") if word.islower()]
    if metavar == "RUN" and not (prefix.startswith((".", "~")) or "/" in prefix):
        return ["last", *_runs(prefix, cwd)]
    if metavar == "DIR":
        return DirectoriesCompleter()(prefix)
    # -i names files of the commit, and not of this host.
    return FilesCompleter()(prefix) if re.search("FILE|PATH|RUN", metavar) and name != "include" else []


def _runs(prefix: str, cwd: Path) -> list[str]:
    from torchrepro.util.state import Home

    ids = sorted(record.parent.name for record in Home.from_environment(cwd).runs.glob("*/run.json"))
    return [run for run in ids if run.startswith(prefix)][-_RUNS_OFFERED:]


def _from_config(name: str, typed: dict[str, Any], cwd: Path) -> list[str]:
    from torchrepro.config.loader import config_folders, load_config, platform_files
    from torchrepro.workspace.context import DEFAULT_PLATFORM

    folder = typed.get("config_dir") or os.environ.get("TORCHREPRO_CONFIG_DIR")
    platform = typed.get("platform") or os.environ.get("TORCHREPRO_PLATFORM")
    config_dir = user_path(cwd, folder) if folder else None
    if name == "platform":
        return platform_files(config_folders(config_dir))
    if name == "suite":
        return [path.stem for place in config_folders(config_dir) for path in place.glob("suites/[!_]*.y*ml")]
    categories = load_config(platform or DEFAULT_PLATFORM, config_dir, typed.get("suite")).suite.categories
    return [*categories, *(("all", "build-only") if name == "categories" else ())]

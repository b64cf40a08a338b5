"""Write the command lines that people paste: to run a job again, or because a message advises them.

A stored line starts at the top of a checkout, so that it works in any. `spelled_out` fits it to this user. This file
imports little, so that --help is quick.
"""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from torchrepro.options.declaration import Group, flag
from torchrepro.options.workspace import WorkspaceOptions

SANITY = "sanity"
CHECKOUT_ROOT = Path(__file__).parents[3]
_IN_CHECKOUT = (CHECKOUT_ROOT / "noxfile.py").exists() and not (Path(__file__).parents[1] / "data").is_dir()
PROGRAM = "scripts/invoke" if _IN_CHECKOUT else "torchrepro"
_SESSIONS = {**{name: f"tests-{name}" for name in ("cpu", "inductor", "sgpu", "mgpu")}, SANITY: SANITY}

_PLACE = ("platform", "upstream", "registry", "engine", "config_dir")
_HOST = ("on", "send_secret")
# What an advised command keeps of the user's options. Those without --on read records, which come back from that host.
CARRIED = {
    **dict.fromkeys(("triage", "logs", "report", "history"), (*_PLACE, "suite")),
    **dict.fromkeys(("repro", "shell", "bisect", "investigate"), (*_PLACE, "suite", *_HOST)),
    **dict.fromkeys(("test", SANITY, "nightly"), (*_PLACE, "suite", "project", "sha", "patch", *_HOST)),
    "run": (*_PLACE, "sha", *_HOST),
    "select": (*_PLACE, "suite", "sha", "patch"),
    "build": (*_PLACE, "sha", "patch", *_HOST),
    "doctor": ("platform", "registry", "engine", "config_dir", *_HOST),
    "runs": ("on",),
    "gc": ("on",),
}
_NAMED = re.compile(rf"`torchrepro ({'|'.join(CARRIED)})((?: [\w./:@=-]+)*)`")
_SCRIPT = re.compile(r"(^ *|`|: )(scripts/(?:nox|invoke)) ", re.MULTILINE)


def line_of(command: str, *words: str) -> str:
    """Write the line for a command with exactly these words."""
    return shlex.join([PROGRAM, command, *words])


def advice(options: WorkspaceOptions, command: str, *words: str) -> str:
    """Write the line for a command, adding those of the user's options that it needs and that the words do not set."""
    carried = [word for name in CARRIED[command] if flag(name) not in words for word in options.words(name)]
    return line_of(command, *words, *carried)


def reproduce_line(category: str, *groups: Group) -> str:
    """Write the line that runs a category again, with each option that is declared as one to repeat."""
    return command_line(category, [word for group in groups for word in group.repeated()])


def command_line(category: str, words: list[str]) -> str:
    """Write the line that runs a category: through its nox session as the workflows do, if there is one."""
    if category in _SESSIONS and _IN_CHECKOUT:
        return shlex.join(["scripts/nox", "-s", _SESSIONS[category], "--", *words])
    return line_of(SANITY, *words) if category == SANITY else line_of("test", "--category", category, *words)


def nightly_line(words: list[str]) -> str:
    return shlex.join(["scripts/nox", "-s", "nightly", "--", *words]) if _IN_CHECKOUT else line_of("nightly", *words)


def how_to_compile(options: WorkspaceOptions, category: str | None) -> str:
    """Word the advice for edits of --src that only a commit can carry, such as a changed submodule."""
    first, upstream, sha = "Commit them", str(options.src), "HEAD"
    if options.on:  # That host cannot read the user's checkout.
        first = f"Commit them, push them to a repository that {options.on} reaches"
        upstream, sha = "REPOSITORY", "COMMIT"
    command = ["build"] if category is None else ["test", "--category", category, "--build"]
    return f"{first}, and run `{advice(options, *command, '--upstream', upstream, '--sha', sha)}`."


def spelled_out(message: str, options: WorkspaceOptions, scripts: Mapping[str, str]) -> str:
    """Complete each command in a message, so that it runs as printed.

    That lets a layer that knows no options advise `torchrepro gc`.
    """
    message = _NAMED.sub(lambda named: f"`{advice(options, named[1], *named[2].split())}`", message)
    return _SCRIPT.sub(lambda line: f"{line[1]}{scripts[line[2]]} ", message)


def scripts_from(cwd: Path) -> dict[str, str]:
    """Map each of our scripts to the path by which a user in that folder calls it."""
    is_at_hand = not _IN_CHECKOUT or cwd.resolve() == CHECKOUT_ROOT.resolve()
    names = ("scripts/invoke", "scripts/nox")
    return {name: name if is_at_hand else shlex.quote(str(CHECKOUT_ROOT / name)) for name in names}

"""Write the parts of --help that argparse does not: the list of commands, usage lines, headings and examples."""

import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from textwrap import TextWrapper

from torchrepro.cli.table import COMMAND_SECTIONS, COMMANDS, GROUPS, OPTIONS
from torchrepro.options.declaration import flag
from torchrepro.workspace.reproduce import CHECKOUT_ROOT, scripts_from

# The headings of --help-all, in order. Each has single options, and the options of whole groups that no other names.
_SECTIONS = {
    "Your own check": ("ScriptOptions", "script", "command", "bad_if"),
    "What to work on": ("WorkspaceOptions", "JobOptions", "LookupOptions", "HistoryOptions", "UpkeepOptions"),
    "Which tests": ("PlanOptions", "CaseOptions", "shards"),
    "The search": ("BisectOptions", "InvestigateOptions"),
    "How to build": ("BuildOptions", "build", "only_if_needed"),
    "How to run": (
        *("RunOptions", "ReproOptions", "fresh", "untrusted", "gpus", "env", "file", "timeout", "memory"),
        *("push", "dry_run"),
    ),
    "Notifications": ("ReportOptions",),
    "Where it runs": ("on", "send_secret", "upstream", "registry", "engine", "config_dir"),
    "Output and exit code": ("OutputOptions", "ExitOptions", "limit"),
}
_TITLES = {member: title for title, members in _SECTIONS.items() for member in members}
_DECLARED_BY = {name: group for group in GROUPS for name in group.declared()}


def title_of(name: str) -> str:
    """Return the heading that an option stands under."""
    group = _DECLARED_BY[name]
    return _TITLES.get(name) or _TITLES.get(group.__name__) or str(group.__doc__).removesuffix(".")


def titles(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*_SECTIONS, *map(title_of, names)]))


def as_typed(program: str, cwd: Path) -> str:
    """Return the program as this user calls it.

    In a checkout, neither torchrepro nor nox need be on PATH. Its scripts are known by the words that they add.
    """
    first, space, rest = program.partition(" ")
    if f"--search-root={CHECKOUT_ROOT}" in sys.argv:
        first = scripts_from(cwd)["scripts/invoke"]
    elif first == "nox" and sys.argv[1:3] == ["--noxfile", str(CHECKOUT_ROOT / "noxfile.py")]:
        first = scripts_from(cwd)["scripts/nox"]
    return first + space + rest


def usage(names: Sequence[str], required: Sequence[str]) -> str:
    words = ["%(prog)s"]
    for name in dict.fromkeys(names):
        option = OPTIONS[name]
        if option.positional:
            words.append(option.metavar if name in required else f"[{option.metavar}]")
        elif name in required:
            words += [flag(name), option.metavar]
    return " ".join([*words, "[OPTIONS]"])


def examples_of(command: str, program: str, names: Sequence[str]) -> str:
    lines = []
    for purpose, words in COMMANDS[command].examples.items():
        for fixed in {"category", "platform"}.difference(names):  # A nox session's name has fixed it.
            words = re.sub(rf"{flag(fixed)} \S+ ?", "", words)
        lines += [f"  # {purpose}", f"  {program} {words}".rstrip()]
    return "\n".join(["Examples:", *lines]) if lines else ""


def overview(program: str) -> str:
    """Return the top-level help."""
    fill = TextWrapper(shutil.get_terminal_size().columns, subsequent_indent=" " * 15).fill
    lines = [
        f"usage: {program} COMMAND [OPTIONS]",
        "",
        "Replay PyTorch's nightly CI on your own machine, and find the commit that broke a test.",
    ]
    for title, names in COMMAND_SECTIONS.items():
        lines += ["", f"{title}:", *(fill(f"  {name:<11}  {COMMANDS[name].help}") for name in names)]
    examples = {
        "Watch it find two bad commits, with no GPU": f"{program} demo",
        "Show a command's options and examples": f"{program} bisect --help",
        "Switch on completion, in bash or zsh": f'eval "$({program} --completion)"',
    }
    return "\n".join([*lines, "", "Examples:", *(f"  # {purpose}\n  {line}" for purpose, line in examples.items())])

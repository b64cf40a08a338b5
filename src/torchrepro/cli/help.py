"""What --help says beside the options themselves: their groups, and examples."""

import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from textwrap import TextWrapper

from torchrepro.cli.table import COMMANDS, GROUPS, OPTIONS
from torchrepro.options.declaration import flag
from torchrepro.workspace.reproduce import CHECKOUT_ROOT, scripts_from

# In the order of the page. An option stands under its own name, or else under that of the class that declares it.
_SECTIONS = {
    "What to work on": ("WorkspaceOptions", "JobOptions", "LookupOptions", "HistoryOptions", "UpkeepOptions"),
    "Which tests": ("PlanOptions", "CaseOptions", "shards"),
    "The search": ("BisectOptions", "InvestigateOptions"),
    "How to build": ("BuildOptions", "build", "only_if_needed"),
    "How to run": (
        *("RunOptions", "ReproOptions", "fresh", "untrusted", "gpus", "env", "file", "timeout", "memory"),
        *("push", "dry_run"),
    ),
    "Who is told": ("ReportOptions",),
    "Where": ("on", "send_secret", "upstream", "registry", "engine", "config_dir"),
    "Output and exit code": ("OutputOptions", "ExitOptions", "limit"),
}
_TITLES = {member: title for title, members in _SECTIONS.items() for member in members}
_DECLARED_BY = {name: group for group in GROUPS for name in group.declared()}
_COMMAND_SECTIONS = {
    "Build and test": ("build", "test", "sanity", "nightly", "select"),
    "Look into a failure": ("triage", "logs", "repro", "shell", "bisect", "investigate", "report", "history"),
    "Look after a host": ("runs", "doctor", "gc"),
    "Try it out": ("demo", "sample"),
}
EXAMPLES = {
    "build": {
        "Compile one commit": "--sha abc123",
        "Compile on another host, and push the image": "--sha abc123 --on gpubox --push",
    },
    "select": {"The tests that fit what changed, within two hours": "--sha abc123 --tier delta --budget 2h"},
    "test": {
        "Replay what CI ran on a commit": "--category sgpu --sha abc123",
        "Some cases of one file, on another host": "--category sgpu -i test_nn -k conv --on gpubox",
        "Go on with the last run, which was interrupted": "--resume",
        "With your own edits laid over the image": "--category cpu --sha abc123 --src ~/pytorch",
    },
    "sanity": {"Build a commit, and check that it works at all": "--sha abc123 --build"},
    "nightly": {
        "Two categories, and then the culprits of new failures": "--categories cpu,sgpu --investigate",
        "Print the podman lines, and run nothing": "--dry-run",
        "Go on with the last night, which was interrupted": "--resume",
    },
    "matrix": {"The jobs of the cells for Python 3.12": "--platform windows --cells py312"},
    "repro": {
        "The failures of the last run": "",
        "Try your fix on a commit's failures, on another host": "abc123 --src ~/pytorch --on gpubox",
        "How flaky is one test?": "--test test_grad_accumulates --repeat 50",
    },
    "shell": {
        "Where a test of the last run failed": "--test test_grad_accumulates",
        "In a commit's image, on another host": "--sha abc123 --on gpubox",
    },
    "triage": {"What is new in the last run": "", "One commit's run against another's": "abc123 --against def456"},
    "logs": {"Every failure of the last run": "", "One test of a commit's run": "abc123 --test test_grad_accumulates"},
    "bisect": {
        "The new failures of a commit's run, on another host": "abc123 --on gpubox",
        "A script from a bug report, between two nights": "--good 2026-09-01 --bad 2026-09-03 --script repro.py",
        "A slowdown": "--good 2026-09-01 --script bench.py --metric time",
    },
    "investigate": {"The culprits of the last run, within four hours": "--max-time 4h"},
    "report": {
        "The last run, into a folder": "--output report",
        "Send mail if something is new": "--notify-on new-failures --notify-email me@example.com",
    },
    "announce": {"In a pull request's workflow job": "--platform cuda"},
    "finish": {"As a workflow job's last step": "--category sgpu --push"},
    "receive": {"In the workflow that the relay starts": "--json"},
    "runs": {"The last five runs of one category": "--category sgpu --limit 5", "Those of another host": "--on gpubox"},
    "history": {"One test over a month": "--test test_grad_accumulates --nights 30", "A static site": "--output site"},
    "doctor": {"Can this host test ROCm?": "--platform rocm", "Check another host": "--on gpubox"},
    "gc": {
        "See what would go": "--older-than 14d --dry-run",
        "Forget results that are over a year old": "--results --older-than 365d",
        "Make room on another host": "--max-size 200g --on gpubox",
    },
    "sample": {"Write it into a new folder": "upstream"},
    "demo": {"With podman, if that works here": "", "Without podman": "--engine host"},
}


def title_of(name: str) -> str:
    group = _DECLARED_BY[name]
    return _TITLES.get(name) or _TITLES.get(group.__name__) or str(group.__doc__).removesuffix(".")


def titles(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*_SECTIONS, *map(title_of, names)]))


def as_typed(program: str, cwd: Path) -> str:
    """In a checkout, neither torchrepro nor nox need be on PATH. Its scripts are known by the words that they add."""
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
    for purpose, words in EXAMPLES.get(command, {}).items():
        for fixed in {"category", "platform"}.difference(names):  # By the name of a nox session.
            words = re.sub(rf"{flag(fixed)} \S+ ?", "", words)
        lines += [f"  # {purpose}", f"  {program} {words}".rstrip()]
    return "\n".join(["Examples:", *lines]) if lines else ""


def overview(program: str) -> str:
    fill = TextWrapper(shutil.get_terminal_size().columns, subsequent_indent=" " * 15).fill
    listed = {name for names in _COMMAND_SECTIONS.values() for name in names}
    sections = _COMMAND_SECTIONS | {"For workflows": tuple(name for name in COMMANDS if name not in listed)}
    lines = [
        f"usage: {program} COMMAND [OPTIONS]",
        "",
        "Build and test PyTorch commits exactly as the nightly CI does.",
    ]
    for title, names in sections.items():
        lines += ["", f"{title}:", *(fill(f"  {name:<11}  {COMMANDS[name].help}") for name in names)]
    examples = {
        "See it find two planted commits": f"{program} demo",
        "A command's options and examples": f"{program} bisect --help",
        "Switch on completion, in bash or zsh": f'eval "$({program} --completion)"',
    }
    return "\n".join([*lines, "", "Examples:", *(f"  # {purpose}\n  {line}" for purpose, line in examples.items())])

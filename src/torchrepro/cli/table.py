"""The table of commands: what each does, the options that it takes, and what its --help shows.

A command is the function `run` in the module of its name in commands/. This file imports little, so --help is quick.
"""

from typing import NamedTuple

from torchrepro.options.declaration import Group
from torchrepro.options.runs import (
    BisectOptions,
    CaseOptions,
    HistoryOptions,
    InvestigateOptions,
    LookupOptions,
    ReportOptions,
    ReproOptions,
    ScriptOptions,
)
from torchrepro.options.testing import BuildOptions, LayerOptions, PlanOptions, RunOptions
from torchrepro.options.upkeep import UpkeepOptions
from torchrepro.options.workspace import ExitOptions, JobOptions, OutputOptions, SlurmOptions, WorkspaceOptions

GROUPS: tuple[type[Group], ...] = (
    WorkspaceOptions,
    JobOptions,
    BuildOptions,
    PlanOptions,
    RunOptions,
    LookupOptions,
    CaseOptions,
    ReproOptions,
    ScriptOptions,
    BisectOptions,
    InvestigateOptions,
    ReportOptions,
    HistoryOptions,
    UpkeepOptions,
    SlurmOptions,
    OutputOptions,
    ExitOptions,
)
OPTIONS = {name: option for group in GROUPS for name, option in group.declared().items()}


class Command(NamedTuple):
    help: str
    takes: tuple[str | type[Group], ...]  # Single options, and whole groups.
    examples: dict[str, str]  # What each is for, and the words that follow the command.
    shows: str = ""  # The options of --help, at most a dozen, with spaces between them. Empty for all.
    without: tuple[str, ...] = ()  # Options of those groups that it does not take.
    required: tuple[str, ...] = ()

    @property
    def options(self) -> list[str]:
        names: list[str] = []
        for item in self.takes:
            names += [item] if isinstance(item, str) else item.declared()
        return [name for name in dict.fromkeys(names) if name not in self.without]

    @property
    def common(self) -> list[str]:
        """The options that people use. --help shows these, and --help-all shows all."""
        return self.shows.split() or self.options


_PLACE = ("platform", "upstream", "registry", "engine", "config_dir", "json", "quiet")
_HOST = ("on", "send_secret")
_COMMIT = (*_PLACE, "sha", "dry_run")
_BUILD = (*_COMMIT, BuildOptions, "patch", "push", "untrusted", "memory", "allow_failures", *_HOST)
_BUILD_AND_RUN = (*_BUILD, "image", "timeout", "allow_skip", "allow_known")
_SUITE = ("suite", "project")
_TEST = (*_BUILD_AND_RUN, *_SUITE, PlanOptions, "gpus")
_PLANNED = ("image", "patch", "category", "categories", "shards", "push", "timeout", "memory")
_PROBES = ("gpus", "timeout", "memory", "parallel")
_SEARCH = (*_PROBES, "fresh", "dry_run", *_HOST, SlurmOptions)
_LOOKUP = ("run", *_PLACE, *_SUITE, "category")
_TORCH = ("torch", "python", "pip")
_CHECK = ("script_file", "command", "file", "bad_if")
_RERUN = (*_LOOKUP, *_TORCH, "image", "gpus", "src", "native_edits", "build", *_HOST)

_REPRODUCE = {
    "run": Command(
        "Run your script on one version of PyTorch, and keep a record.",
        (*_CHECK, *_TORCH, "project", *_PLACE, "sha", "image", "env", "gpus", "timeout", "memory", "fresh", *_HOST),
        shows="script_file torch project command pip python file bad_if env gpus on json",
        examples={
            "Run a bug report's script on a release": "repro.py --torch 2.13.0",
            "On the latest nightly, with a package": "repro.py --torch nightly --pip torchvision",
            "On an environment of yours, which is only read": "repro.py --torch .venv",
        },
    ),
    "test": Command(
        "Run one category of tests, as CI ran it.",
        ("category", *_TEST, *_TORCH, RunOptions, "fresh", "src", "native_edits", "env", "shards", SlurmOptions),
        without=("tree", "changed"),
        required=("category",),
        shows="category sha torch project platform tier include keyword src build on resume",
        examples={
            "Replay what CI ran on a commit": "--category sgpu --sha abc123",
            "Run some cases of one file, on another host": "--category sgpu -i test_nn -k conv --on gpubox",
            "Test your own edits": "--category cpu --sha abc123 --src ~/pytorch",
            "Finish the last run, which was interrupted": "--resume",
        },
    ),
    "repro": Command(
        "Run the failed tests of a run again.",
        (*_RERUN, "env", CaseOptions, ReproOptions, "timeout", "dry_run", SlurmOptions),
        shows="run category platform test repeat full src build torch env gpus on",
        examples={
            "Run the failures of the last run": "",
            "Try your fix on a commit's failures, on another host": "abc123 --src ~/pytorch --on gpubox",
            "See how flaky one test is": "--test test_grad_accumulates --repeat 50",
        },
    ),
    "triage": Command(
        "Say which failures of a run are new.",
        (*_LOOKUP, "against"),
        shows="run against category platform json",
        examples={"See what is new in the last run": "", "Compare the runs of two commits": "abc123 --against def456"},
    ),
    "logs": Command(
        "Show the traceback and the output of each failed test.",
        (*_LOOKUP, "test", "limit"),
        shows="run test category platform limit json",
        examples={
            "Show every failure of the last run": "",
            "Show one test of a commit's run": "abc123 --test test_grad_accumulates",
        },
    ),
    "shell": Command(
        "Open a shell where a test failed, or in a commit's image.",
        (*_RERUN, "sha", "test", "env", "file"),
        shows="run test sha torch category platform src file env gpus on",
        examples={
            "Go where a test of the last run failed": "--test test_grad_accumulates",
            "Enter a commit's image, on another host": "--sha abc123 --on gpubox",
        },
    ),
}
_FIND = {
    "bisect": Command(
        "Find the commit that broke a test, a script or the build, or slowed one down.",
        (*_LOOKUP, CaseOptions, BisectOptions, "build", "python", "pip", "patch", "env", *_SEARCH),
        shows="run test script build good bad project project_good metric platform on dry_run",
        examples={
            "Bisect the new failures of a commit's run, on another host": "abc123 --on gpubox",
            "Bisect a bug report's script, between two releases": "--good 2.4.0 --bad 2.9.1 --script repro.py",
            "Is it your project's, or PyTorch's?": "--project . --project-good v1.2 --good 2.8.0 --bad 2.9.1",
            "Find a slowdown": "--good 2026-09-01 --script bench.py --metric time",
        },
    ),
    "investigate": Command(
        "Bisect a night's new failures, within a time limit.",
        (*_LOOKUP, "max_time", "max_compiles", "no_confirm", "push", *_PROBES, *_HOST, SlurmOptions),
        shows="run category platform max_time max_compiles no_confirm gpus on push json",
        examples={"Find the culprits of the last run, within four hours": "--max-time 4h"},
    ),
    "history": Command(
        "Show how each test has done, night by night.",
        (*_PLACE, *_SUITE, "category", "test", HistoryOptions, "limit", "output"),
        shows="test nights category platform limit output json",
        examples={
            "Follow one test over a month": "--test test_grad_accumulates --nights 30",
            "Write a static site": "--output site",
        },
    ),
}
_RUN_CI = {
    "build": Command(
        "Build a commit into a verified image.",
        (*_BUILD, "output", "categories", "only_if_needed", SlurmOptions),
        shows="sha platform wheel reuse no_cache output push on dry_run json",
        examples={
            "Compile one commit": "--sha abc123",
            "Compile on another host, and push the image": "--sha abc123 --on gpubox --push",
        },
    ),
    "nightly": Command(
        "Build, then run every category.",
        (*_TEST, "jobs", "resume", "categories", InvestigateOptions, "max_time", "parallel", "shards", SlurmOptions),
        without=("reuse", "tree", "changed"),
        shows="sha platform categories tier investigate max_time jobs gpus push on resume dry_run",
        examples={
            "Run two categories, and bisect their new failures": "--categories cpu,sgpu --investigate",
            "Print the engine's commands, and run nothing": "--dry-run",
            "Finish the last night, which was interrupted": "--resume",
        },
    ),
    "sanity": Command(
        "Run the quick check for pull requests.",
        (
            *_BUILD_AND_RUN,
            "suite",
            LayerOptions,
            "build",
            "replay",
            "resume",
            "fresh",
            "src",
            "native_edits",
            SlurmOptions,
        ),
        shows="sha platform build untrusted src on dry_run json",
        examples={"Build a commit, and check that it works at all": "--sha abc123 --build"},
    ),
    "select": Command(
        "List the tests of each category.",
        (*_COMMIT, *_SUITE, *_PLANNED, PlanOptions),
        without=("include", "keyword"),
        shows="sha platform category tier base budget passes depth tree changed shards json",
        examples={"List the tests for what changed, up to two hours of them": "--sha abc123 --tier delta --budget 2h"},
    ),
    "report": Command(
        "Write a run as HTML, Markdown and JUnit.",
        (*_LOOKUP, "against", "output", "push", "fail_on_error", "no_fail_on_error", "allow_failures", ReportOptions),
        shows="run against category platform output notify_email notify_webhook notify_on file_issues hud json",
        examples={
            "Write the last run into a folder": "--output report",
            "Send mail if a failure is new": "--notify-on new-failures --notify-email me@example.com",
        },
    ),
}
_SET_UP = {
    "demo": Command(
        "Break a sample repository and find the culprits, with no GPU.",
        ("engine", "json", "quiet"),
        examples={"Use podman or Docker, if that works here": "", "Do without containers": "--engine host"},
    ),
    "doctor": Command(
        "Check this host, and say how to fix it.",
        ("platform", "registry", "engine", "config_dir", "json", *_HOST),
        examples={"See if this host can test ROCm": "--platform rocm", "Check another host": "--on gpubox"},
    ),
    "runs": Command(
        "List the runs on this host.",
        ("platform", "config_dir", "category", "limit", "json", "on"),
        examples={
            "List the last five runs of one category": "--category sgpu --limit 5",
            "List those of another host": "--on gpubox",
        },
    ),
    "gc": Command(
        "Free disk space that torchrepro uses.",
        ("older_than", "max_size", "results", "dry_run", "json", "on"),
        examples={
            "See what would be removed": "--older-than 14d --dry-run",
            "Remove results that are over a year old": "--results --older-than 365d",
            "Make room on another host": "--max-size 200g --on gpubox",
        },
    ),
    "sample": Command(
        "Write a small repository shaped like PyTorch.",
        ("directory", "json"),
        required=("directory",),
        examples={"Write it into a new folder": "upstream"},
    ),
}
_FOR_WORKFLOWS = {
    "matrix": Command(
        "List the jobs of a platform's matrix, for a workflow.",
        (*_COMMIT, "cells", "categories"),
        shows="platform cells categories sha json",
        examples={"List the jobs for Python 3.12": "--platform windows --cells py312"},
    ),
    "announce": Command(
        "Tell the HUD that a pull request's job has started.",
        ("platform", "config_dir", "json"),
        examples={"In a pull request's workflow job": "--platform cuda"},
    ),
    "finish": Command(
        "End a workflow job: remove its containers and save its records.",
        (*_PLACE, "push", "category", "shard"),
        shows="platform category shard push json",
        examples={"As a workflow job's last step": "--category sgpu --push"},
    ),
    "receive": Command(
        "Show a partner's result from the results relay, and forward it.",
        ("config_dir", "json"),
        examples={"In the workflow that the relay starts": "--json"},
    ),
}

COMMAND_SECTIONS = {
    "Reproduce a failure": _REPRODUCE,
    "Find the commit that caused it": _FIND,
    "Build, test and report": _RUN_CI,
    "Get started, and look after a host": _SET_UP,
    "For the GitHub workflows": _FOR_WORKFLOWS,
}
COMMANDS = {name: command for section in COMMAND_SECTIONS.values() for name, command in section.items()}

"""Every command, and the options that it takes. Each is the function `run` in the module of its name.

This file imports little, so that --help is quick.
"""

from typing import NamedTuple

from torchrepro.options.declaration import Group
from torchrepro.options.history import HistoryOptions
from torchrepro.options.investigate import InvestigateOptions
from torchrepro.options.runs import BisectOptions, CaseOptions, LookupOptions, ReportOptions, ReproOptions
from torchrepro.options.testing import BuildOptions, LayerOptions, PlanOptions, RunOptions
from torchrepro.options.upkeep import UpkeepOptions
from torchrepro.options.workspace import ExitOptions, JobOptions, OutputOptions, WorkspaceOptions

GROUPS: tuple[type[Group], ...] = (
    WorkspaceOptions,
    JobOptions,
    BuildOptions,
    PlanOptions,
    RunOptions,
    LookupOptions,
    CaseOptions,
    ReproOptions,
    BisectOptions,
    InvestigateOptions,
    ReportOptions,
    HistoryOptions,
    UpkeepOptions,
    OutputOptions,
    ExitOptions,
)
OPTIONS = {name: option for group in GROUPS for name, option in group.declared().items()}


class Command(NamedTuple):
    help: str
    takes: tuple[str | type[Group], ...]  # Single options, and whole groups.
    without: tuple[str, ...] = ()
    required: tuple[str, ...] = ()

    @property
    def options(self) -> list[str]:
        names = (name for item in self.takes for name in ([item] if isinstance(item, str) else item.declared()))
        return [name for name in dict.fromkeys(names) if name not in self.without]


_PLACE = ("platform", "upstream", "registry", "engine", "config_dir", "json", "quiet")
_HOST = ("on", "send_secret")
_COMMIT = (*_PLACE, "sha", "dry_run")
_BUILD = (*_COMMIT, BuildOptions, "push", "untrusted", "memory", "allow_failures", *_HOST)
_BUILD_AND_RUN = (*_BUILD, "image", "timeout", "allow_skip", "allow_known")
_TEST = (*_BUILD_AND_RUN, "suite", PlanOptions, "gpus")
_LOOKUP = ("run", *_PLACE, "suite", "category")
_RERUN = (*_LOOKUP, "image", "gpus", "src", "native_edits", "build", *_HOST)

COMMANDS = {
    "build": Command("Build a commit into a verified image.", (*_BUILD, "output", "categories", "only_if_needed")),
    "select": Command(
        "List the tests of each category.",
        (*_COMMIT, "image", "suite", "category", "categories", "shards", "push", "timeout", "memory", PlanOptions),
        without=("include", "keyword"),
    ),
    "test": Command(
        "Run one category of tests.",
        ("category", *_TEST, RunOptions, "fresh", "src", "native_edits", "env"),
        without=("tree", "changed"),
        required=("category",),
    ),
    "sanity": Command(
        "Run the quick gate that pull requests get.",
        (*_BUILD_AND_RUN, "suite", LayerOptions, "build", "replay", "resume", "fresh", "src", "native_edits"),
    ),
    "nightly": Command(
        "Build, then run every category.",
        (*_TEST, "jobs", "resume", "categories", InvestigateOptions, "max_time"),
        without=("reuse", "tree", "changed"),
    ),
    "matrix": Command("List the jobs of a platform's matrix, for a workflow.", (*_COMMIT, "cells", "categories")),
    "repro": Command("Run a run's failures again.", (*_RERUN, "env", CaseOptions, ReproOptions, "timeout", "dry_run")),
    "shell": Command(
        "Open a shell where a run's test failed, or in a commit's image.", (*_RERUN, "sha", "test", "env", "file")
    ),
    "triage": Command("Say what is new in a run, against an earlier commit's.", (*_LOOKUP, "against")),
    "logs": Command(
        "Show the tracebacks of a run's failures, and their parts of the log.", (*_LOOKUP, "test", "limit")
    ),
    "bisect": Command(
        "Find the commits that broke a run's tests.",
        (*_LOOKUP, CaseOptions, BisectOptions, "env", "gpus", "timeout", "memory", "fresh", "dry_run", *_HOST),
    ),
    "investigate": Command(
        "Triage a night, and bisect what is new within a time budget.",
        (*_LOOKUP, "max_time", "max_compiles", "no_confirm", "push", "gpus", "timeout", "memory", *_HOST),
    ),
    "report": Command(
        "Write a run as HTML, Markdown and JUnit.",
        (*_LOOKUP, "against", "output", "push", "fail_on_error", "no_fail_on_error", "allow_failures", ReportOptions),
    ),
    "announce": Command("Tell the HUD that a pull request's job has started.", ("platform", "config_dir", "json")),
    "finish": Command("End a workflow job: remove containers, keep records.", (*_PLACE, "push", "category", "shard")),
    "receive": Command("Show a partner's result from the relay, and forward it.", ("config_dir", "json")),
    "runs": Command("List the runs on this host.", ("platform", "config_dir", "category", "limit", "json", "on")),
    "history": Command(
        "Show how each test has done, night by night.",
        (*_PLACE, "suite", "category", "test", HistoryOptions, "limit", "output"),
    ),
    "doctor": Command(
        "Check this host, and say how to mend it.", ("platform", "registry", "engine", "config_dir", "json", *_HOST)
    ),
    "gc": Command(
        "Free disk space that torchrepro uses.", ("older_than", "max_size", "results", "dry_run", "json", "on")
    ),
    "sample": Command("Write a small repository shaped like PyTorch.", ("directory", "json"), required=("directory",)),
    "demo": Command("Show the whole story on the sample, with no GPU.", ("engine", "json", "quiet")),
}

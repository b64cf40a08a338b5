"""Every command and option, declared once for the script, invoke and nox. Imports little, so that --help is quick."""

import argparse
import difflib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from torchrepro import __version__
from torchrepro.model.testid import parse_test_id
from torchrepro.options import values
from torchrepro.options.request import Request
from torchrepro.util.errors import UsageError, suggest
from torchrepro.util.paths import user_path
from torchrepro.util.text import EMAIL_PATTERN
from torchrepro.util.units import parse_budget, parse_duration, parse_size


@dataclass(frozen=True)
class Option:
    """Its key in OPTIONS is the Request field that it sets, and its flag."""

    help: str
    metavar: str = ""  # Empty for a switch.
    parse: values.Parse = str
    short: str = ""
    many: bool = False
    positional: bool = False
    secret: bool = False  # Its value is never quoted, and may be left to the environment.


_RUN_FORMS = "a run id, last (the default), a run's folder or zip, an Actions run's URL, or a commit"
OPTIONS = {
    "platform": Option("a file in config/platforms (default: cuda)", "NAME", values.name),
    "sha": Option("commit, prefix, tag or branch (default: the latest nightly's source)", "COMMIT", values.revision),
    "upstream": Option("PyTorch's git repository", "URL-OR-PATH", values.location),
    "image": Option("use this image as it is, and look nothing up in the registry", "REF", values.image),
    "registry": Option("where images and records are kept; none turns it off", "REPOSITORY", values.registry),
    "engine": Option("what runs the steps (default: the platform's)", "podman|host", values.one_of("podman", "host")),
    "config_dir": Option("a folder whose files come before those of config/", "DIR", Path),
    "dry_run": Option("print what would be done, and do nothing"),
    "json": Option("print one JSON document on stdout, and all else on stderr"),
    "quiet": Option("keep the commands' output in the logs, off the screen", short="-q"),
    "push": Option("push images and records to the registry"),
    "build": Option("build the commit first"),
    "reuse": Option("if only Python differs from an earlier image, lay it over that; the default with --untrusted"),
    "wheel": Option("install this wheel of torch, and take the tests from its commit", "FILE-OR-URL", values.location),
    "only_if_needed": Option("skip the build if the platform runs none of --categories"),
    "no_cache": Option("compile from scratch, with no kept tree and no compiler cache"),
    "rebuild_toolchain": Option("build the toolchain image again, though its recipe is the same"),
    "suite": Option("a file in config/suites (default: the platform's own)", "NAME", values.name),
    "packages": Option("for --suite: install the wheels in this folder", "DIR", Path),
    "libraries": Option("for --suite: test the libraries in this folder", "DIR", Path),
    "artifact_run": Option("for --suite: take both from this Actions run's artifacts", "URL-OR-ID", values.location),
    "category": Option("cpu, inductor, sgpu or mgpu", "NAME", values.name),
    "categories": Option("names with commas, all, or build-only", "NAMES", values.separated_by_commas(values.name)),
    "tier": Option(
        "sanity (or smoke), critical (the default), full (or all), delta, or nightly: the platform's own",
        "TIER",
        values.one_of("sanity", "critical", "full", "delta", "nightly", "smoke", "all"),
    ),
    "include": Option("run these test files, not a tier", "FILE", values.test_file, short="-i", many=True),
    "keyword": Option("run only cases that match this pytest expression", "EXPR", values.keyword, short="-k"),
    "timeout": Option("for each test command, such as 900 or 15m", "SECONDS", parse_duration),
    "memory": Option("for each container, such as 64g", "SIZE", values.memory),
    "gpus": Option("use only these of the host's GPUs", "0,1", values.separated_by_commas(values.gpu)),
    "disabled_tests": Option("skip the tests on this list, and pin it in the record", "FILE-OR-URL", values.location),
    "allow_failures": Option("exit 0, not 1, when PyTorch is at fault; the record still says failure"),
    "allow_skip": Option("exit 0, not 4, when there are too few GPUs; the record still says skipped"),
    "base": Option(
        "for delta: the commit to compare with (default: the previous nightly's source)", "COMMIT", values.revision
    ),
    "tree": Option("for delta: a working tree, in place of a commit", "DIR", Path),
    "changed": Option("the changed files of --tree", "PATH", values.location, many=True),
    "budget": Option(
        "for delta: what each category may add to its critical tests, such as 2h or 5%%", "BUDGET", parse_budget
    ),
    "durations": Option("JSON of test name to seconds (default: learned from records)", "FILE", Path),
    "depth": Option("levels of C++ callers to follow (default: STRUCTURAL_ANALYSIS_DEPTH, or 3)", "N", values.depth),
    "passes": Option(
        "heuristic, structural, or both (the default)",
        "NAMES",
        values.separated_by_commas(values.one_of("heuristic", "structural")),
    ),
    "cells": Option(
        "only cells with one of these in their name, such as sm89,py312",
        "NAMES",
        values.separated_by_commas(values.matching(r"[\w.*-]+", "a cell's name or a part of it")),
    ),
    "untrusted": Option("for a pull request: no secrets, and none of the nightly's caches or tags"),
    "shard": Option("run one of N parts, balanced by duration", "I/N", values.shard),
    "shards": Option("how many parts to plan for (default: the category's)", "N", lambda n: values.shard(f"1/{n}")[1]),
    "plan": Option("run the plan that `select` stored under this id", "ID", values.name),
    "jobs": Option("run this many commands at once, each on GPUs of its own", "N", values.count),
    "fail_on_error": Option("exit 3 if the run adds up to an error, as when a shard is missing"),
    "hud": Option("send the result to PyTorch's HUD"),
    "fresh": Option("use no stored record or verdict: start from today's config"),
    "replay": Option("run the steps of this record", "RUN", values.location),
    "src": Option("lay this checkout's Python and tests over the image", "DIR", Path),
    "run": Option(_RUN_FORMS, "RUN", values.location, positional=True),
    "against": Option("the run to compare with (default: the last comparable one)", "RUN", values.location),
    "test": Option("only these, as test/test_nn.py::Class::test_name", "ID", parse_test_id, many=True),
    "full": Option("run all the recorded commands, not only the failed cases"),
    "repeat": Option("how often to try each test", "N", values.count),
    "flaky": Option("take newly flaky tests too"),
    "output": Option(
        "where to write a build's wheels, or a report (default: report/ in the run's folder)", "DIR", Path
    ),
    "notify_email": Option(
        "send the verdict to these people", "ADDRESS", values.matching(EMAIL_PATTERN, "an e-mail address"), many=True
    ),
    "notify_webhook": Option(
        "send the verdict to Teams or Slack (default, and safer: TORCHREPRO_WEBHOOK_URL)",
        "URL",
        values.matching(r"(https?://\S+)?", "an https:// URL, or no value; put RUN before this option"),
        secret=True,
    ),
    "webhook_format": Option("for an address that does not tell", "teams|slack", values.one_of("teams", "slack")),
    "notify_on": Option(
        "when to notify (default: always)", "always|new-failures", values.one_of("always", "new-failures")
    ),
    "good": Option(
        "a commit on which the tests pass (default: the last known, else searched for)", "COMMIT", values.revision
    ),
    "bad": Option(
        "a later commit on which they fail (default: the latest nightly's source)", "COMMIT", values.revision
    ),
    "good_image": Option("an image of the good commit", "REF", values.image),
    "bad_image": Option("an image of the bad commit", "REF", values.image),
    "command": Option("your own check, run in /pytorch: 0 is good, 125 untestable, else bad", "CMD", values.command),
    "no_confirm": Option("stop at a suspect, with no compile to prove it"),
    "native_arch": Option("compile for this host's GPU only, even with a warm build tree"),
    "max_compiles": Option(
        "end with the remaining range after this many", "N", lambda n: 0 if n == "0" else values.count(n)
    ),
    "max_time": Option("start no probe after this long, such as 4h", "DURATION", parse_duration),
    "limit": Option("how many runs to list (default: 20)", "N", values.count),
    "older_than": Option("remove what is older than this, such as 14d", "AGE", parse_duration),
    "max_size": Option("remove the oldest until the rest fits in this, such as 200g", "SIZE", parse_size),
    "directory": Option("a new or empty folder", "DIR", Path, positional=True),
}

FROM_ENVIRONMENT = ("platform", "upstream", "registry", "config_dir")
_PLACE = ("platform", "upstream", "registry", "engine", "config_dir", "json", "quiet")
_COMMIT = (*_PLACE, "sha", "dry_run")
_BUILD = ("push", "wheel", "untrusted", "no_cache", "rebuild_toolchain", "memory", "allow_failures")
_RUN = (*_COMMIT, *_BUILD, "image", "timeout", "allow_skip")
_DELTA = ("base", "budget", "durations", "depth", "passes")
_SUITE = ("suite", "packages", "libraries", "artifact_run")
_TEST = (*_RUN, *_SUITE, "tier", "include", "keyword", "gpus", "disabled_tests", "jobs", *_DELTA)
_REPLAY = ("build", "reuse", "fresh", "replay", "src")
_INSPECT = ("run", *_PLACE, "suite", "category")
_RERUN = (*_INSPECT, "image", "gpus", "src", "test")
_NOTIFY = ("notify_email", "notify_webhook", "webhook_format", "notify_on")
_BISECT = (
    *(*_INSPECT, "test", "command", "flaky", "good", "bad", "good_image", "bad_image", "gpus", "timeout", "memory"),
    *("no_confirm", "native_arch", "max_compiles", "max_time", "fresh", "dry_run"),
)


@dataclass(frozen=True)
class Command:
    help: str
    options: tuple[str, ...]
    required: tuple[str, ...] = ()


COMMANDS = {
    "build": Command(
        "Build a commit into a verified image.", (*_COMMIT, *_BUILD, "reuse", "output", "categories", "only_if_needed")
    ),
    "select": Command(
        "List the tests of each category.",
        (
            *_COMMIT,
            "image",
            "tier",
            "category",
            "categories",
            "shards",
            "push",
            "timeout",
            "memory",
            "disabled_tests",
            *_DELTA,
            *_SUITE,
            "tree",
            "changed",
        ),
    ),
    "test": Command(
        "Run one category of tests.", ("category", *_TEST, *_REPLAY, "shard", "plan"), required=("category",)
    ),
    "sanity": Command("Run the quick gate that pull requests get.", (*_RUN, *_REPLAY)),
    "nightly": Command("Build, then run every category.", (*_TEST, "categories")),
    "matrix": Command("List the jobs of a platform's matrix, for a workflow.", (*_COMMIT, "cells", "categories")),
    "repro": Command("Run a run's failures again.", (*_RERUN, "full", "repeat", "flaky", "timeout", "dry_run")),
    "shell": Command("Open a shell where a run's test failed.", _RERUN),
    "triage": Command("Say what is new in a run, against the run before.", (*_INSPECT, "against")),
    "bisect": Command("Find the commits that broke a run's tests.", _BISECT),
    "report": Command(
        "Write a run as HTML, Markdown and JUnit.",
        (*_INSPECT, "against", "output", "push", "hud", "fail_on_error", "allow_failures", *_NOTIFY),
    ),
    "announce": Command("Tell the HUD that a pull request's job has started.", ("platform", "config_dir", "json")),
    "finish": Command("End a workflow job: remove containers, keep records.", (*_PLACE, "push", "category", "shard")),
    "receive": Command("Show a partner's result from the relay, and forward it.", ("config_dir", "json")),
    "runs": Command("List the runs on this host.", ("platform", "config_dir", "category", "limit", "json")),
    "doctor": Command("Check this host, and say how to mend it.", ("platform", "registry", "config_dir", "json")),
    "gc": Command("Free disk space that torchrepro uses.", ("older_than", "max_size", "dry_run", "json")),
    "sample": Command("Write a small repository shaped like PyTorch.", ("directory", "json"), required=("directory",)),
    "demo": Command("Show the whole story on the sample, with no GPU.", ("engine", "json", "quiet")),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}.", f"`{self.prog} --help` lists the options.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _checked(option: Option) -> values.Parse:
    def check(text: str) -> object:
        try:
            return option.parse(text)
        except ValueError as error:
            shown = "the value" if option.secret else repr(text[:80])
            raise argparse.ArgumentTypeError(f"{shown} is not valid: {error}") from None

    return check


def _parser(program: str, description: str, names: Iterable[str], required: Sequence[str]) -> _Parser:
    parser = _Parser(program, description=description, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name in dict.fromkeys(names):
        option = OPTIONS[name]
        settings: dict[str, Any] = {"action": "store_true"}
        if option.metavar:
            settings = {"metavar": option.metavar, "type": _checked(option)}
        if option.secret:
            settings |= {"nargs": "?", "const": ""}
        if option.many:
            settings |= {"nargs": "+", "action": "extend"}
        if option.positional:
            parser.add_argument(
                name, help=option.help, nargs=None if name in required else "?", default=None, **settings
            )
        else:
            flags = [*filter(None, [option.short]), flag(name)]
            parser.add_argument(*flags, help=option.help, required=name in required, **settings)
    return parser


def parse_options(
    program: str, description: str, names: Sequence[str], argv: Sequence[str], cwd: Path, required: Sequence[str] = ()
) -> Request:
    given, extra = _parser(program, description, names, required).parse_known_args(argv)
    if extra:
        word = extra[0].partition("=")[0]
        nearest = difflib.get_close_matches(word, [flag(n) for n in names if not OPTIONS[n].positional], n=1)
        guess = f"Did you mean {nearest[0]}? " if nearest else ""
        raise UsageError(f"'{word}' is not an option of `{program}`.", f"{guess}`{program} --help` lists them.")
    chosen = {name: value for name, value in vars(given).items() if value is not None}
    defaults = {name: _from_environment(name) for name in FROM_ENVIRONMENT if name in names and name not in chosen}
    fields = {name: _settled(value, cwd) for name, value in (defaults | chosen).items() if value is not None}
    if "include" in fields and "tier" in fields:
        raise UsageError("-i and --tier both say which files to run.", "Leave out one of them.")
    if ("tree" in fields) != ("changed" in fields) or ("tree" in fields and fields.keys() & {"base", "sha", "push"}):
        raise UsageError("--tree and --changed go together, in place of --sha and --base.", "Give both, or neither.")
    for_delta = [name for name in (*_DELTA, "tree") if name in fields and name != "durations"]
    if for_delta and ("include" in fields or fields.setdefault("tier", "delta") not in ("delta", "nightly")):
        raise UsageError(f"{flag(for_delta[0])} applies to the delta tier.", "Leave it out, or use --tier delta.")
    if "webhook_format" in fields and "notify_webhook" not in fields:
        raise UsageError("--webhook-format sends nothing by itself.", "Add --notify-webhook.")
    if "notify_on" in fields and not fields.keys() & {"notify_email", "notify_webhook"}:
        raise UsageError("--notify-on sends nothing by itself.", "Add --notify-email or --notify-webhook.")
    if "untrusted" in fields and ("push" in fields or fields.get("engine") == "host"):
        raise UsageError("Untrusted code is never pushed, and never runs on the host.", "Leave out one of the options.")
    if "upstream" in fields and user_path(cwd, fields["upstream"]).is_dir():  # So that printed commands work anywhere.
        fields["upstream"] = str(user_path(cwd, fields["upstream"]))
    return Request(cwd=cwd, **fields)


def _from_environment(name: str) -> object:
    variable = f"TORCHREPRO_{name.upper()}"
    try:
        return OPTIONS[name].parse(text) if (text := os.environ.get(variable, "").strip()) else None
    except ValueError as error:
        raise UsageError(f"{variable} is not valid: {error}.", f"Unset it, or pass {flag(name)}.") from None


def _settled(value: Any, cwd: Path) -> Any:
    if isinstance(value, Path):
        return user_path(cwd, value)
    return tuple(dict.fromkeys(value)) if isinstance(value, list) else value


def parse_command(argv: Sequence[str], cwd: Path) -> tuple[str, Request]:
    if not argv or argv[0] in ("-h", "--help", "--version"):
        print(f"torchrepro {__version__}" if "--version" in argv else _overview())
        raise SystemExit(0 if argv else UsageError.exit_code)
    name, *rest = argv
    if name not in COMMANDS:
        raise UsageError(f"There is no command '{name}'.", suggest(name, COMMANDS))
    command = COMMANDS[name]
    return name, parse_options(f"torchrepro {name}", command.help, command.options, rest, cwd, command.required)


def _overview() -> str:
    commands = "\n".join(f"  {name:<9} {command.help}" for name, command in COMMANDS.items())
    return (
        "usage: torchrepro COMMAND [OPTIONS]\n\n"
        "Build and test PyTorch commits exactly as the nightly CI does.\n\n"
        f"{commands}\n\n`torchrepro COMMAND --help` lists a command's options."
    )

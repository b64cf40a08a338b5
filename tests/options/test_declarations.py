"""An option is declared once, and everything else follows from that."""

import shlex
import shutil
from dataclasses import FrozenInstanceError, replace
from importlib import import_module
from inspect import get_annotations
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lab import ROOT, TORCHREPRO
from torchrepro.cli.parser import parse_command
from torchrepro.cli.table import COMMANDS, GROUPS, OPTIONS
from torchrepro.options.declaration import Effect
from torchrepro.options.testing import PlanOptions, RunOptions
from torchrepro.options.workspace import OutputOptions, WorkspaceOptions
from torchrepro.util.errors import UsageError
from torchrepro.workspace.reproduce import reproduce_line

SHA = "ab" * 20
# The first that an option accepts is its example. Zero comes first, because it is the easiest to lose.
TEXTS = ["0", "2/3", "2.5%", "64g", "1,2", "host", "structural", "delta", "none", "slack", "always", "a@b.c", "2", "x"]
TEXTS += ["time", "A=b", "skip", "14d", "3.12"]


def example(name):
    option = OPTIONS[name]
    if not option.metavar or option.secret:
        return option.words(name, None)
    for text in ["tmp"] if name == "project" else TEXTS:
        try:
            value = option.parse(text)
        except ValueError:
            continue
        return option.words(name, (value,) if option.many or option.repeats else value)
    raise AssertionError(f"Add a text that --{name} accepts.")


def groups_of(command, words):
    arguments = parse_command([command, *words], Path("/"))[1]
    return [group.of(arguments) for group in GROUPS]


def test_each_option_is_declared_once_and_belongs_to_a_command():
    assert sum(len(group.declared()) for group in GROUPS) == len(OPTIONS)
    assert set(OPTIONS) == {name for command in COMMANDS.values() for name in command.options}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_receives_every_option_that_it_accepts(command):
    own = get_annotations(import_module(f"torchrepro.cli.commands.{command}").run).values()
    groups = [WorkspaceOptions, OutputOptions, *(group for group in own if hasattr(group, "declared"))]
    received = {name for group in groups for name in group.declared()}
    if "src" in COMMANDS[command].options:  # Its --build arrives as this.
        assert WorkspaceOptions.of({"src": Path(), "build": True}).native_edits == "compile"
        received.add("build")
    if "slurm" in COMMANDS[command].options:  # These divide it into jobs, and each job gets the others.
        received |= {"slurm", "sbatch", "shards"}
    assert set(COMMANDS[command].options) <= received


@pytest.mark.parametrize("name", OPTIONS)
def test_every_option_round_trips(name):
    command = next(command for command, about in COMMANDS.items() if name in about.options)
    company = {
        "tree": ["changed"],
        "changed": ["tree"],
        "webhook_format": ["notify_webhook"],
        "notify_on": ["notify_email"],
        "native_edits": ["src"],
        "sbatch": ["slurm"],
        "shards": ["slurm"],
        "python": ["torch"] * (command != "bisect"),
        "pip": ["torch"] * (command != "bisect"),
        "bad_if": ["command"],
    }
    names = dict.fromkeys([name, *COMMANDS[command].required, *company.get(name, ())])
    groups = groups_of(command, [word for own in names for word in example(own)])
    assert any(group.words(name) for group in groups)
    assert groups_of(command, [word for group in groups for word in group.words()]) == groups


@given(st.from_regex(r"(not )?[-:./\\\[a-c]+ or _", fullmatch=True), st.integers(1, 10**6))
def test_awkward_text_survives_the_reproduce_line(keyword, timeout):
    groups = WorkspaceOptions(timeout=timeout), PlanOptions(keyword=keyword, include=("a", "b/c")), RunOptions(jobs=2)
    _, *words = shlex.split(reproduce_line("mine", *groups))
    arguments = parse_command(words, Path("/"))[1]
    assert tuple(type(group).of(arguments) for group in groups) == groups


def test_a_group_is_a_frozen_value():
    options = replace(PlanOptions(tier="full"), keyword="a")
    assert {options, PlanOptions(keyword="a", tier="full")} == {options} != {PlanOptions()}
    with pytest.raises(FrozenInstanceError):
        options.tier = "sanity"
    with pytest.raises(TypeError, match="no option teir"):
        PlanOptions(teir="full")


def test_whatever_changes_a_plan_stops_a_replay_and_is_repeated():
    assert all(Effect.PLANS in option.effect for option in PlanOptions.declared().values())


@pytest.mark.parametrize("name", [name for name in COMMANDS["test"].options if Effect.REPEATED in OPTIONS[name].effect])
def test_the_reproduce_line_has_each_option_that_shapes_a_run(name):
    company = {"native_edits": example("src"), "python": example("torch"), "pip": example("torch")}
    groups = groups_of("test", ["--category", "cpu", *example(name), *company.get(name, ())])
    assert f"--{name.replace('_', '-')}" in shlex.split(reproduce_line("cpu", *groups))


def test_options_that_cannot_go_together_are_refused():
    with pytest.raises(UsageError, match="--depth applies to the delta tier"):
        groups_of("select", ["--depth", "0", "--tier", "full"])


def test_a_new_test_option_takes_one_declaration_and_its_reader(new_machine, tmp_path):
    copy = tmp_path / "copy"
    for folder in ("src", "config", "docker"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", copy)

    def insert(file, before, line):
        path = copy / "src/torchrepro" / file
        assert path.read_text().count(before) == 1
        path.write_text(path.read_text().replace(before, line + before))

    declaration = 'declare(None, Option("leave out this file", "FILE", values.test_file, Effect.NARROWS))'
    insert("options/testing.py", "    delta: DeltaOptions", f"    exclude: str | None = {declaration}\n")
    reader = "    selection = Selection(tuple(test for test in selection.tests if test != options.exclude))\n"
    insert("testing/select.py", "    for test in selection.unknown:", reader)
    machine = new_machine(PYTHONPATH=str(copy / "src"))
    test = (*TORCHREPRO, "test", "--category", "cpu", "--sha", SHA, "--exclude", "test_nn")

    assert "leave out this file" in machine.call(*test, "--help-all").stdout
    done = machine.call(*test, "--dry-run", "--json")
    files = [step["test"] for step in done.json["steps"]]
    assert "test_torch" in files
    assert "test_nn" not in files
    assert done.json["reproduce"].endswith("--exclude test_nn")
    assert done.json["filtered"]
    assert "This is not a replay, because of --exclude" in done.stderr
    assert "--exclude cannot apply" in machine.call(*test, "--replay", "last", code=2).stderr


@pytest.mark.parametrize("word", ["--older-than=14", "--max-size=200"])
def test_gc_refuses_a_number_with_no_unit(word):
    with pytest.raises(UsageError, match="with its unit"):
        parse_command(["gc", word], Path("/"))


@pytest.mark.parametrize(("name", "value"), [("older_than", 14 * 86400), ("max_size", 200 * 2**30), ("max_size", 1)])
def test_gcs_limits_keep_their_unit_for_another_host(name, value):
    assert parse_command(["gc", *OPTIONS[name].words(name, value)], Path("/"))[1][name] == value


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["test", "--category=cpu", "test_nn"], "Test files go after -i."),
        (
            ["test", "--category=cpu", "--sha=main", "--test", "test_a"],
            "Choose files with -i, and their tests with -k.",
        ),
    ],
)
def test_a_test_named_in_the_wrong_way_is_shown_the_right_one(words, advice):
    with pytest.raises(UsageError, match=advice):
        parse_command(words, Path("/"))

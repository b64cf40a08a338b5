"""Every example of --help, and every command that a message advises, can be pasted."""

import ast
import re
import shlex
from functools import cache
from pathlib import Path

import pytest

from lab import INVOKE, NOX, ROOT, TORCHREPRO, Upstream
from screen import left_on_the_screen, sent_to_a_terminal
from torchrepro.cli.parser import parse_command
from torchrepro.cli.table import COMMANDS, OPTIONS
from torchrepro.options.workspace import WorkspaceOptions
from torchrepro.workspace.reproduce import CARRIED, how_to_compile, scripts_from, spelled_out

PLACE = {"platform": "rocm", "upstream": "/my repo", "registry": "none", "engine": "host", "config_dir": Path("/c")}
HOST = {"on": "gpubox", "send_secret": ("HF_TOKEN",)}


def parsed(line):
    return parse_command(shlex.split(line)[1:], ROOT)


def examples(page):
    return re.findall(r"^  (?!#)(.*)", page.partition("\nExamples:\n")[2], re.MULTILINE)


def page_of(capsys, *words):
    with pytest.raises(SystemExit, match="0"):
        parse_command(words, ROOT)
    return capsys.readouterr().out


def options_on(page):
    return {name.replace("-", "_") for name in re.findall(r"^  (?:-\w.*?, )?--([\w-]+)", page, re.MULTILINE)}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_all_has_each_option_in_a_group_and_ends_with_examples_that_parse(command, capsys):
    page = page_of(capsys, command, "--help-all")
    assert "options:" not in page
    assert options_on(page) - {"help", "help_all"} == {*COMMANDS[command].options} - {"run", "directory", "script_file"}
    assert {parsed(line)[0] for line in examples(page)} == {command}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_a_dozen_options_at_most_and_says_where_the_rest_are(command, capsys):
    page, about = page_of(capsys, command, "--help"), COMMANDS[command]
    assert len(about.common) <= 12
    assert options_on(page) == {*about.common} - {"run", "directory", "script_file"}
    assert (f"`torchrepro {command} --help-all`" in page) == ({*about.common} < {*about.options})
    in_examples = {
        name for line in examples(page) for name in parsed(line)[1] if OPTIONS[name].short or f"--{name}" in line
    }
    assert {*about.required, *in_examples} <= {*about.common}


def test_the_top_level_help_opens_with_running_and_ends_with_the_workflows_commands(capsys):
    listed = re.findall(r"^  ([a-z]+)  ", page_of(capsys, "--help"), re.MULTILINE)
    assert sorted(listed) == sorted(COMMANDS)
    assert (listed[:2], listed[-4:]) == (["run", "test"], ["matrix", "announce", "finish", "receive"])


@pytest.mark.parametrize(
    "face", [(*NOX, "-s", "tests-sgpu", "--"), (*INVOKE, f"--search-root={ROOT}", "test")], ids=["nox", "invoke"]
)
def test_nox_and_invoke_have_both_pages(machine, face):
    short, long = (options_on(machine.call(*face, switch).stdout) for switch in ("--help", "--help-all"))
    assert short | {"category"} == {*COMMANDS["test"].common}
    assert {*COMMANDS["test"].options} <= long | {"category"}


def test_a_sessions_examples_are_its_own(machine):
    lines = examples(machine.call(*NOX, "-s", "tests-sgpu", "--", "--help").stdout)
    start = "nox -s tests-sgpu --"
    assert {(line.startswith(start), "--category" in line) for line in lines} == {(True, False)}
    assert "gpubox" in [parsed(line.replace(start, "torchrepro test --category sgpu"))[1].get("on") for line in lines]


@pytest.mark.parametrize("words", [("invoke", "gc"), ("nox", "-s", "gc", "--")])
def test_a_script_names_itself_as_it_can_be_called_from_here(machine, words):
    script = ROOT / "scripts" / words[0]
    advised = re.search(r"`([^`]*)` lists the options", machine.call(script, *words[1:], "--nope", code=2).stderr)[1]
    assert {line.split()[0] for line in examples(machine.call("sh", "-c", advised).stdout)} == {str(script)}


def test_help_imports_nothing_heavy(machine):
    imports = machine.call(TORCHREPRO[0], "-X", "importtime", *TORCHREPRO[1:], "test", "--help").stderr
    assert re.findall(r" (argcomplete|rich|yaml|requests|torchrepro.cli.completion)$", imports, re.MULTILINE) == []


@cache
def named_in_messages():
    """A value that a message fills in becomes 1."""
    named = []
    for path in (ROOT / "src/torchrepro").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant | ast.JoinedStr):
                parts = getattr(node, "values", [node])
                text = "".join(str(part.value) if isinstance(part, ast.Constant) else "1" for part in parts)
                named += re.findall(r"`torchrepro [a-z][^`]*`", text)
    return named


@pytest.mark.parametrize("given", [PLACE, PLACE | HOST])
def test_a_command_in_a_message_gets_the_options_that_it_takes(given):
    named = {*named_in_messages(), *(f"`torchrepro {command}`" for command in CARRIED.keys() - {"test"})}
    assert "`torchrepro report 1 --push`" in named
    for message in named:
        line = spelled_out(message, WorkspaceOptions(**given), scripts_from(ROOT)).strip("`")
        command, arguments = parsed(line)
        taken = ["on"] if command == "runs" else COMMANDS[command].options  # It is advised for a list of all runs.
        wanted = given.keys() & taken
        assert line.startswith("scripts/invoke "), message
        assert {name: arguments.get(name) for name in wanted} == {name: given[name] for name in wanted}


@pytest.mark.parametrize("lead", ["", "Run:\n  ", "Run `", "To start again: "])
def test_an_advised_script_is_found_from_another_folder(lead, tmp_path):
    spelled = spelled_out(f"{lead}scripts/nox -s build", WorkspaceOptions(**HOST), scripts_from(tmp_path))
    assert spelled == f"{lead}{ROOT}/scripts/nox -s build"


def test_another_host_is_not_told_to_read_the_users_checkout():
    advice = how_to_compile(WorkspaceOptions(**PLACE, **HOST, src=Path("/my/pytorch")), "sgpu")
    command, arguments = parsed(advice.split("`")[1])
    assert ("push them to a repository that gpubox reaches" in advice, "/my" in advice) == (True, False)
    assert (command, arguments["on"], arguments["send_secret"]) == ("test", "gpubox", ("HF_TOKEN",))


@pytest.mark.slow
def test_from_no_image_to_a_native_fix_by_pasting_what_is_advised(new_machine, upstream, tmp_path):
    source = "aten/src/ATen/native/SoftMax.cpp"
    sha = upstream.commit({source: (" - largest", "")})
    machine = new_machine(upstream.path)
    machine.configure(categories={"cpu": {"critical": ["test_nn"]}})
    test = ("test", "--category=cpu", "--engine=host", "--sha", sha)
    machine.call("sh", "-c", machine.run(*test, code=2).stderr.splitlines()[-1])
    machine.run(*test, code=1)

    mine = Upstream(tmp_path / "my pytorch")
    upstream.git("clone", "--quiet", ".", mine.path)
    mine.git("revert", "--no-commit", sha)
    (mine.path / "torch/extra.py").touch()
    repro = [*TORCHREPRO, "repro", "-q", "--config-dir", machine.config, "--src", mine.path]
    skipping = [*repro, "--native-edits=skip"]
    shown = "\n".join(left_on_the_screen(sent_to_a_terminal(machine, skipping, columns=200, code=1)))
    assert (shown.count("edited file"), shown.count("need a compile"), shown.count("edits:")) == (1, 1, 0)
    assert "with --src, some of it not applied" in shown
    (mine.path / "test/test_nn.py").chmod(0o755)  # No compile of --src can carry that.
    refused = machine.call(*repro, "--build", code=2).stderr
    mine.commit()
    assert "SUCCESS cpu on sample" in machine.call("sh", "-c", re.search("`(.*)`", refused)[1]).stdout

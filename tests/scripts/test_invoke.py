"""tasks.py, as an invoke user meets and extends it."""

import re

import pytest

from lab import INVOKE, ROOT
from torchrepro.cli.table import COMMANDS

DRY = ("--dry-run", "--registry=none", "--sha", "ab" * 20)


@pytest.fixture
def invoke(machine):
    """invoke on a tasks.py that has the documented task, and some more, after ours."""
    (documented,) = re.findall(r"```python\n(from invoke .*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    more = """
@task(pre=[runs])
def wrong(c):
    build(c, "--no-such")
    print("went on")

@task
def write(c):
    sample(c, "written")
"""
    (machine.path / "scripts").symlink_to(ROOT / "scripts")
    (machine.path / "tasks.py").write_text(f"{(ROOT / 'tasks.py').read_text()}\n{documented}{more}")
    return lambda *words, **options: machine.call(*INVOKE, *words, **options)


@pytest.mark.parametrize("words", [["--help", "bisect"], ["-e", "-h", "bisect"], ["bisect", "--help"]])
def test_help_shows_a_commands_options(invoke, words):
    shown = invoke(*words).stdout
    assert all(word in shown for word in ("--good", "--dry-run", "[RUN]", "bisect --help-all"))
    assert "--native-arch" not in shown


def test_a_users_task_is_listed_with_every_command(invoke):
    assert {*COMMANDS, "lines", "wrong", "write"} == set(re.findall(r"^  (\S+)", invoke("--list").stdout, re.MULTILINE))


def test_the_documented_task_runs(invoke):
    assert "ab" * 20 in invoke("lines", "--sha", "ab" * 20).stdout


def test_a_failed_command_ends_a_users_task_with_its_code(invoke):
    done = invoke("wrong", code=2)
    assert "no runs" in done.output
    assert "went on" not in done.stdout


def test_invokes_dry_mode_runs_no_command(machine, invoke):
    assert "torchrepro sample written" in invoke("--dry", "write").stdout
    assert not (machine.path / "written").exists()


def test_a_command_after_invokes_own_options_is_refused(invoke):
    assert "invoke build [OPTIONS]" in invoke("-e", "build", *DRY, code=2).stderr


@pytest.mark.parametrize("words", [[], ["--help"], ["--help-all"]])
def test_the_scripts_own_help_lists_the_commands(machine, words):
    shown = machine.call(ROOT / "scripts/invoke", *words).stdout
    assert {*re.findall(r"^  ([a-z]+)  ", shown, re.MULTILINE)} == {*COMMANDS}

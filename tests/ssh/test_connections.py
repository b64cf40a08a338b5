"""A lost connection loses nothing, and Ctrl-C reaches the box."""

import json
import os
import shlex
import shutil
import signal
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from knobs import other_python, python
from lab import NOX, TORCHREPRO, case_file, wait_for
from records import write_run
from ssh_server import HOST
from torchrepro.cli.parser import parse_command
from torchrepro.cli.remote.job import RemoteJob
from torchrepro.cli.remote.notes import claim_note
from torchrepro.cli.remote.request import Order
from torchrepro.model.progress import Progress
from torchrepro.ssh.connection import connect
from torchrepro.util.state import Home
from torchrepro.workspace.workspace import Workspace

_WAITS = """
def test_it(self):
    open(os.environ["GATE"] + ".reached", "a").write("x")
    print("at the gate", flush=True)
    while not os.path.exists(os.environ["GATE"]):
        time.sleep(0.05)
"""
_CHECK = """
import importlib.util, os, pathlib, time
gate = pathlib.Path(os.environ["GATE"])
with open(f"{gate}.reached", "a") as runs:
    runs.write("x")
    count = runs.tell()
while count == 3 and not gate.exists():
    time.sleep(0.05)
raise SystemExit(bool(importlib.util.find_spec(open("my data.txt").read())))
"""
_SIGNAL_AT_THE_END = """
import signal, sys
from torchrepro.cli.main import main
from torchrepro.cli.remote.job import RemoteJob
collect = RemoteJob.collect
RemoteJob.collect = lambda job: signal.raise_signal(signal.SIGINT) or collect(job)
raise SystemExit(main(sys.argv[1:]))
"""


@dataclass
class Gate:
    path: Path

    @property
    def option(self):
        return f"--env=GATE={self.path}"

    @property
    def arrivals(self):
        reached = self.path.with_suffix(".reached")
        return len(reached.read_text()) if reached.exists() else 0


@pytest.fixture
def gate(tmp_path):
    yield Gate(tmp_path / "gate")
    (tmp_path / "gate").touch()


@pytest.fixture
def waiting(pair, upstream, gate):
    """The words of a test that waits at the gate."""
    sha = upstream.commit({"test/test_waits.py": case_file(_WAITS)})
    pair.run("build", "--sha", sha, "--engine=host")
    return ["test", "--category=cpu", "--sha", sha, "--engine=host", "-i", "test_waits", gate.option]


def conclusions(machine):
    return [record["conclusion"] for record in machine.records() if record["category"] == "cpu"]


def test_a_bisect_goes_on_when_its_connection_is_cut_and_is_attached_again(pair, upstream, gate):
    commits = [upstream.commit(files) for files in ({}, other_python(), python("a"), other_python())]
    (pair.laptop.path / "the check's.py").write_text(_CHECK)
    (pair.laptop.path / "my data.txt").write_text("torch.knob_a")
    ends = ("--good", commits[0], "--bad", commits[-1], "--engine=host")
    words = ("bisect", *ends, "--script", "the check's.py", "--file", "my data.txt", gate.option, "--json")
    with pair.started(*words) as first:
        wait_for(lambda: gate.arrivals == 3, 180)
        pair.server.cut()
        assert first.wait(60) == 3
    assert "Run the same command to attach to it again." in pair.output

    gate.path.touch()
    wait_for(lambda: gate.arrivals > 3)  # With no connection.
    done = pair.run(*words)
    assert "Attaching to this command" in done.stderr
    assert [(result["verdict"], result["commits"]) for result in done.json["results"]] == [("culprit", [commits[2]])]
    assert [record["category"] for record in pair.box.records()].count("bisect") == 1
    page = Path(done.json["path"], "bisect.md")
    assert page.is_relative_to(pair.laptop.home)
    assert commits[2][:10] in page.read_text()
    assert "cache/remote" not in done.output + page.read_text()
    assert not pair.jobs


@pytest.mark.parametrize("is_shared", [False, True], ids=["plain ssh", "ControlMaster"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_the_run_there_and_its_record_comes_back(pair, waiting, gate, number, is_shared):
    with pair.server.control_master() if is_shared else nullcontext(), pair.started(*waiting) as command:
        wait_for(lambda: gate.arrivals)
        # A terminal signals ssh too. That comes first, since it ends with the command.
        for process in (*psutil.Process(command.pid).children(recursive=True), psutil.Process(command.pid)):
            process.send_signal(number)
        assert command.wait(60) == 128 + number
    assert conclusions(pair.box) == conclusions(pair.laptop) == ["cancelled"]
    assert not pair.jobs
    assert not list(pair.box.home.glob("live/*/"))


def test_a_signal_that_cannot_reach_the_box_says_that_the_run_goes_on(pair, waiting, gate):
    with pair.server.control_master(), pair.started(*waiting) as command:
        wait_for(lambda: gate.arrivals)
        (pair.server.folder / "ssh_config").write_text("NoSuchOption yes\n")
        for process in (*psutil.Process(command.pid).children(recursive=True), psutil.Process(command.pid)):
            process.send_signal(signal.SIGINT)
        assert command.wait(60) == 3
    assert "The command goes on there" in pair.output
    assert [job for job in pair.jobs if not (job / "outcome.json").exists()]


def test_output_is_live_and_a_closed_terminal_or_a_killed_laptop_only_detaches(pair, waiting, gate):
    with pair.started(*waiting) as command:
        wait_for(lambda: gate.arrivals and "[1/1] test_waits\n" in pair.output)
        command.send_signal(signal.SIGHUP)
        assert command.wait(60) == 3
    assert pair.laptop.inspect("report", "--category=cpu", code=None)["conclusion"] == "error"
    with pair.started(*waiting) as command:
        wait_for(lambda: "Attaching" in pair.output)
        command.kill()
    assert pair.output.count("[1/1] test_waits\n") == 1
    gate.path.touch()
    assert pair.run(*waiting, "--json").json["conclusion"] == "success"
    assert (gate.arrivals, conclusions(pair.laptop)) == (1, ["success"])
    assert pair.laptop.inspect("report")["conclusion"] == "success"
    assert "Attaching" not in pair.run(*waiting).stderr


def test_the_same_command_in_a_second_terminal_is_a_second_run(pair, waiting, gate):
    with pair.started(*waiting) as first, pair.started(*waiting) as second:
        wait_for(lambda: gate.arrivals == 2)
        gate.path.touch()
        assert (first.wait(60), second.wait(60)) == (0, 0)
    assert conclusions(pair.laptop) == ["success", "success"]


@pytest.mark.parametrize("edited", ["source", "config"])
def test_the_result_of_older_files_never_answers_for_newer_ones(pair, waiting, gate, edited):
    test = pair.laptop.path / "source/test/test_waits.py"
    test.parent.mkdir(parents=True)
    test.write_text(case_file(_WAITS) + "# edited\n")
    words = [*waiting, "--src=source", "--json"]
    with pair.started(*words) as command:
        wait_for(lambda: gate.arrivals)
        pair.server.cut()
        command.wait(60)
    gate.path.touch()
    if edited == "source":
        test.write_text(case_file("def test_it(self): self.fail()"))
    else:
        pair.laptop.configure(env={"NEW": "1"})
    done = pair.run(*words, code=1 if edited == "source" else 0)
    assert "have changed since this started" in done.stderr
    assert conclusions(pair.laptop) == ["success", done.json["conclusion"]]


def test_an_answer_about_an_older_last_run_is_outdated(machine, monkeypatch):
    monkeypatch.setenv("TORCHREPRO_HOME", str(machine.home))
    command, fingerprints = parse_command(["repro", "--on", HOST], machine.path), set()
    for _ in range(2):
        fingerprints.add(Order.of(Workspace(machine.path, Progress()), [command]).fingerprint)
        write_run(machine.home / "runs", {"a": "failed"})
    assert len(fingerprints) == 2


def test_another_value_of_a_variable_is_another_command_unless_it_is_a_secret(machine):
    def note(*variables):
        command = parse_command(["repro", "--on", HOST, *(f"--env={one}" for one in variables)], machine.path)
        with claim_note(Home(machine.home, machine.home / "cache"), [command]) as path:
            return path

    assert note("MODE=fast", "HF_TOKEN=one") == note("MODE=fast", "HF_TOKEN=two") != note("MODE=slow", "HF_TOKEN=one")


def test_a_result_that_waits_on_the_box_never_answers_wrongly(pair, waiting, gate):
    laptop = pair.laptop

    def leave_it_to_pass():
        gate.path.unlink(missing_ok=True)
        before = gate.arrivals
        with pair.started(*waiting) as command:
            wait_for(lambda: gate.arrivals > before)
            pair.server.cut()
            assert command.wait(60) == 3
        gate.path.touch()
        (job,) = pair.jobs
        wait_for((job / "outcome.json").exists)
        return job

    job = leave_it_to_pass()
    (run,) = (job / "runs").iterdir()
    shutil.rmtree(pair.box.home / "runs" / run.name)  # As gc may.
    pair.run(*waiting)
    assert laptop.inspect("report", code=None)["conclusion"] == "error"

    shutil.rmtree(leave_it_to_pass())
    leave_it_to_pass()
    assert "no longer has" in pair.output

    laptop.env["TORCHREPRO_SSH"] = "read _; kill -INT $PPID; cat >/dev/null; :"
    assert "did not reach the command" in pair.run(*waiting, code=130).stderr
    laptop.env["TORCHREPRO_SSH"] = pair.server.command
    laptop.configure(env={"NEW": "1"})
    laptop.call(sys.executable, "-c", _SIGNAL_AT_THE_END, *pair.words(*waiting), code=130)
    assert conclusions(laptop) == ["success"]


def test_a_job_that_is_killed_there_is_an_error_and_is_resumed_from_here(pair, waiting, gate):
    laptop, source = pair.laptop, pair.laptop.path / "my source"
    (source / "test").mkdir(parents=True)
    (source / "test/test_waits.py").write_text(case_file(_WAITS) + "# edited\n")
    laptop.env["HF_TOKEN"] = "a-secret-value"
    with pair.started(*waiting, "--src", source, "--env=HF_TOKEN") as command:
        wait_for(lambda: gate.arrivals)
        (job,) = pair.jobs
        os.kill(json.loads((job / "pid").read_text()), signal.SIGKILL)
        assert command.wait(60) == 3
    assert "torchrepro was killed" in pair.output
    assert laptop.inspect("triage", code=None)["conclusion"] == "cancelled"

    bare = (*TORCHREPRO, "test", "--resume", "--on", HOST)
    assert "add --env HF_TOKEN" in laptop.call(*bare, code=2).stderr
    assert f"Add --src '{source}'" in laptop.call(*bare, "--env=HF_TOKEN", code=2).stderr
    gate.path.touch()
    _, *words = shlex.split(pair.output.partition("To resume:\n")[2])
    done = laptop.call(*NOX, *words, "--json")
    assert (done.json["conclusion"], done.json["edited"]) == ("success", ["test/test_waits.py"])
    assert f"--config-dir {laptop.config}" in done.json["reproduce"]
    assert laptop.inspect("report", code=None)["conclusion"] == "success"


def test_a_full_pipe_holds_output_up_and_does_not_drop_it(installed, monkeypatch, capfd):
    monkeypatch.setenv("TORCHREPRO_SSH", installed.server.command)
    with connect(HOST):
        assert os.get_blocking(2)


def test_a_stalled_reader_does_not_keep_a_signal_from_the_job(monkeypatch):
    calls, received, (reader, writer) = [], [], os.pipe()

    def call(name, *_):
        calls.append(name)
        received.append(signal.SIGINT)
        return {"output": ["x" * 2**21 * (len(calls) == 1), ""], "question": None, "is_over": "cancel" in calls}

    monkeypatch.setattr("torchrepro.util.signals.received", lambda: next(iter(received), None))
    with os.fdopen(reader), os.fdopen(writer, "w") as stream:
        note = SimpleNamespace(job="job", offsets=[0, 0])
        RemoteJob(None, SimpleNamespace(call=call), SimpleNamespace(stream=stream), note, None).follow()
    assert calls == ["poll", "cancel", "poll"]

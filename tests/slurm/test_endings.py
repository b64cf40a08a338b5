"""The ways in which Slurm ends a job early. Each of them can come with exit code 0."""

import json
import re
import signal
import socket
import subprocess
from contextlib import ExitStack

import pytest

from lab import failed_ids, wait_for


class Held:
    """A `test --slurm` that passes test_nn, and then waits in test_turnstile until we let it through."""

    def __init__(self, login, sha, stack, node, *sbatch):
        self.login, self.stack = login, stack
        self.server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.server.settimeout(150)
        self.name = f"held-{self.server.getsockname()[1]}"
        asked = " ".join([f"--job-name={self.name}", f"--nodelist={node}", "--cpus-per-task=1", *sbatch])
        words = ["--category=cpu", "--sha", sha, "--json", "-i", "test_nn", "test_turnstile", "--slurm"]
        words += [f"--env=TURNSTILE={self.server.getsockname()[1]}", f"--sbatch={asked}"]
        words += ["--env=MY_TOKEN=never-on-the-disk"]
        self.argv, self.log = [*login.launcher, "test", *login.options, *words], login.path / self.name
        self.start()

    def start(self):
        with self.log.open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": log}
            self.process = subprocess.Popen(self.argv, env=self.login.env, cwd=self.login.path, **streams)
        self.stack.enter_context(self.process)
        self.stack.callback(self.process.kill)

    def arrives(self):
        self.connection = self.stack.enter_context(self.server.accept()[0])

    def ends(self, code):
        document = self.process.communicate(timeout=150)[0]
        assert self.process.returncode == code, self.log.read_text()
        return json.loads(document)

    def passes(self):
        self.connection.close()
        record = self.ends(0)
        assert record["conclusion"] == "success"
        return record


@pytest.fixture
def hold(login, pushed):
    with ExitStack() as stack:
        yield lambda *where: Held(login, pushed.record["sha"], stack, *where)


def job_of(cluster, held):
    (job,) = cluster.jobs(f"--name={held.name}")
    return job


def test_a_job_that_is_cut_off_resumes_or_is_an_error_and_leaves_no_container(hold, cluster, login):
    resuming = (hold("n1"), hold("n2"), timed_out := hold("n3", "--time=10"))
    errors = {"CANCELLED": hold("n3"), "TIMEOUT": hold("n3", "--time=10", "--no-requeue")}
    errors |= {"PREEMPTED": hold("n1", "--no-requeue"), "NODE_FAIL": hold("n2", "--no-requeue")}
    for held in (*resuming, *errors.values()):
        held.arrives()
    assert len(cluster.containers()) == 7  # No node has cleared up after another.

    cluster("scontrol", "update", f"JobId={job_of(cluster, timed_out)}", "EndTime=now+80")
    cluster("scontrol", "update", f"JobId={job_of(cluster, errors['TIMEOUT'])}", "EndTime=now+1")
    cluster("scancel", job_of(cluster, errors["CANCELLED"]))
    cluster("sbatch", "--partition=urgent", "--nodelist=n1", "--exclusive", "--wrap=true")
    cluster("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    cluster("scontrol", "update", "NodeName=n2", "State=RESUME")

    for held in resuming:
        held.arrives()
        cluster("scontrol", "update", f"JobId={job_of(cluster, held)}", "TimeLimit=10")
        record = held.passes()
        log = held.log.read_text()
        assert record["resumed_from"] and "back in the queue" in log
    for state, held in errors.items():
        assert held.ends(3)["conclusion"] == "error"
        assert f"ended as {state}, before it had finished" in held.log.read_text()
        assert "--resume" in held.log.read_text()
    assert cluster.containers() == []
    assert [record["conclusion"] for record in login.records()].count("success") == len(resuming)


def test_a_night_that_lost_jobs_is_an_error_and_one_line_resumes_them_all(login, cluster, pushed):
    login.configure(categories={"cpu": {"critical": ["test_knobs", "test_nn"]}, "sgpu": {"critical": ["test_cuda"]}})
    night = ("--slurm", "--sha", pushed.record["sha"], "--categories=cpu,sgpu", "--shards=2", "--allow-failures")
    with login.started(*login.launcher, "nightly", *login.options, *night, "--sbatch=--hold") as process:
        wait_for(lambda: len(cluster.jobs()) == 5)
        build, first, second, *sgpu = sorted(cluster.jobs(), key=lambda job: list(map(int, job.split("_"))))
        cluster("scancel", second, *sgpu)
        cluster("scontrol", "release", f"{build},{first}")
        assert process.wait(150) == 3
    run = re.findall(r"--resume (\S+) --slurm", (login.path / "output.txt").read_text())[-1]
    assert "is of a Slurm job" in login.run("test", "--resume", run, code=2).stderr
    assert "made by `nightly`" in login.run("test", "--resume", run, "--slurm", code=2).stderr
    assert "with that --tier" in login.run("nightly", "--resume", run, "--slurm", "--tier=critical", code=2).stderr
    login.run("nightly", "--resume", run, "--slurm", "--sbatch=--partition=none", code=3)

    with login.started(*login.launcher, "nightly", *login.options, "--resume", "--slurm") as process:
        wait_for(lambda: len(cluster.jobs()) == 3)
        cluster("scontrol", "release", ",".join(cluster.jobs()))
        assert process.wait(150) == 0
    shards = [record for record in login.records() if record["shard"]]
    assert (len(shards), len({record["group"] for record in shards})) == (4, 1)
    assert [test for record in shards for test in failed_ids(record)] == failed_ids(pushed.record)
    assert list((login.home / "slurm").glob("*/")) == []


def test_output_is_live_the_same_command_attaches_and_ctrl_c_cancels(hold, cluster, login):
    held = hold("n1")
    held.arrives()
    job = job_of(cluster, held)
    wait_for(lambda: "test_turnstile" in held.log.read_text())
    for number in (signal.SIGHUP, signal.SIGKILL):
        held.process.send_signal(number)
        held.process.wait()
        held.log.write_text("")
        held.start()
        wait_for(lambda: f"Attaching to Slurm job {job}" in held.log.read_text())
    assert cluster.jobs() == {job: "RUNNING"}
    held.process.send_signal(signal.SIGINT)
    assert held.ends(130)["conclusion"] == "cancelled"
    assert (cluster.jobs(), cluster.containers()) == ({}, [])

    assert "MY_TOKEN, whose secret" in login.run("test", "--resume", "--slurm", code=2).stderr
    assert subprocess.run(["grep", "-r", "never-on-the-disk", login.home]).returncode == 1
    login.env["MY_TOKEN"] = "never-on-the-disk"
    held.argv = [*login.launcher, "test", *login.options, "--resume", "--slurm", "--json"]
    held.start()
    held.arrives()
    with login.started(*held.argv) as second:
        wait_for(lambda: "Attaching" in (login.path / "output.txt").read_text())
        assert held.passes()["resumed_from"]
        assert second.wait(60) == 0
    assert list((login.home / "slurm").glob("*/")) == []

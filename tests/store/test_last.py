"""`last` is the last attempt or an error, and never an older run."""

import resource
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest

from lab import NOX, TORCHREPRO
from records import write_run
from torchrepro.model.record import PlannedJob, now


@pytest.fixture
def add(machine):
    machine.program("podman", "echo 'cannot clone' >&2; exit 125")
    add = partial(write_run, machine.home / "runs")
    add({"a": "passed"})
    return add


@pytest.mark.parametrize(
    ("words", "code"),
    [
        (("nightly", "--sha=0000"), 2),
        (("nightly", "--no-such-option"), 2),
        (("nightly", "--categories=gpu"), 2),
        (("nightly", "--platform=smaple"), 2),
        (("nightly", "--config-dir=absent"), 2),
        (("nightly", "--categories=build-only"), 3),
        (("build", "--sha=0000"), 2),
        (("test", "--category=cpu"), 3),
        (("test", "--category=cpus"), 2),
        (("sanity", "--timeout=soon"), 2),
    ],
    ids=str,
)
def test_a_command_that_never_started_is_the_last_until_the_next(add, machine, words, code):
    machine.run(*words, code=code)
    assert machine.inspect("report", code=3)["conclusion"] == "error"
    assert machine.call(*TORCHREPRO, "report", "--json", code=3).json["conclusion"] == "error"
    add({"a": "failed"})
    assert machine.inspect("report")["conclusion"] == "failure"


def test_a_nox_call_with_a_wrong_option_is_the_last_and_its_words_are_not_kept(add, machine):
    machine.call(*NOX, "-s", "tests-cpu", "--", *machine.options, "--env", "hunter2 x", code=2)
    assert "hunter2" not in machine.run("report", code=3).output


@pytest.mark.parametrize(
    "words",
    [("nightly", "--dry-run", "--sha=0"), ("nightly", "--resume", "--bad"), ("triage", "--bad"), ("test", "-h")],
)
def test_what_would_have_made_no_run_is_no_attempt(add, machine, words):
    machine.run(*words, code=None)
    assert machine.inspect("report")["conclusion"] == "success"


def test_an_attempt_counts_for_its_jobs_until_each_has_run(add, machine):
    add({"a": "passed"}, category="inductor")
    machine.run("nightly", "--categories=cpu,inductor", "--sha=0000", code=2)
    add({"a": "passed"})
    assert machine.inspect("report", "--category=cpu")["conclusion"] == "success"
    assert "0000" in machine.run("report", "--category=inductor", code=3).stderr


def test_a_job_that_never_ran_here_is_named_with_those_that_did(add, machine):
    assert "cpuu run on this host.\nDid you mean 'cpu'?" in machine.run("report", "--category=cpuu", code=2).stderr
    assert "no rocm run on this host" in machine.run("report", "--platform=rocm", code=2).stderr


def test_a_night_that_could_write_nothing_is_the_last(add, machine, sample):
    no_bytes = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (0, 0))
    machine.run("nightly", "--image=torch", code=3, preexec_fn=no_bytes)
    assert "disk" in machine.run("report", code=3).stderr
    machine.test(sample.nights[-2], "--engine=host", "--build", "-i", "test_torch")
    assert machine.inspect("report")["conclusion"] == "success"
    assert not list(machine.home.glob("pending/*"))


def test_a_run_from_a_clock_that_was_ahead_is_not_the_last_and_replaces_nothing(add, machine, sample):
    sha = sample.nights[-1]
    with mock.patch("torchrepro.model.run.now", lambda: now() + timedelta(days=400)):
        add({"a": "passed"}, sha=sha, files=("test_nn",))
    machine.run("nightly", "--sha=0000", code=2)
    machine.run("report", code=3)
    machine.configure(categories={"cpu": {"critical": ["test_nn"]}})
    machine.test(sha, "--engine=host", "--build", code=1)
    assert machine.inspect("report")["conclusion"] == machine.inspect("report", sha)["conclusion"] == "failure"


def test_a_report_that_is_incomplete_or_unsent_exits_3(add, machine, webhook):
    webhook.statuses += [404, 404]
    notify = ("report", "--notify-webhook", "--notify-on=always")
    assert machine.inspect(*notify, code=3)["notifications"] == {"webhook": "failed"}
    machine.run(*notify, "--no-fail-on-error")
    for fields in ({"shard": (1, 2)}, {"planned_jobs": (PlannedJob("inductor"),)}):
        add({"a": "passed"}, **fields)
        assert machine.inspect("report", code=3)["conclusion"] == "error"
        assert machine.inspect("report", "--no-fail-on-error")["conclusion"] == "error"

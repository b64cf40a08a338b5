"""How a call ends: which sessions still run, what nox reports, and the exit code. These use the host engine."""

import json
import signal

import pytest

from lab import case_file
from records import write_run

OTHERS = """
    @nox.session(python=False)
    def passes(session): ...

    @nox.session(python=False)
    def fails(session): session.error("no")

    @nox.session(python=False)
    def dies(session):
        import os
        os.kill(os.getpid(), 9)
"""


@pytest.fixture
def call(machine, nox_with):
    """Runs sessions, and gives the output with what nox's own report says of each."""
    machine.configure(engine="host")

    def call(sessions, *options, code, source=OTHERS):
        done = machine.call(*nox_with(source), "--report=nox.json", *sessions.split(), "--", *options, code=code)
        return done, reported(machine)

    return call


def reported(machine):
    return {entry["name"]: entry["result"] for entry in json.loads((machine.path / "nox.json").read_text())["sessions"]}


@pytest.fixture
def green(machine, sample):
    return [*map(str, machine.options), "--sha", sample.nights[-2]]


@pytest.fixture
def broken(machine, upstream):
    machine.upstream = upstream.path
    return [*map(str, machine.options), "--sha", upstream.commit({"aten/src/ATen/native/Broken.cpp": "int x = y;\n"})]


def test_our_last_session_leaves_nox_to_report_and_go_on_and_the_code_is_ours(call, green):
    done, results = call("-s tests-sgpu passes", *green, "--json", code=4)
    assert results == {"tests-sgpu": "failed", "passes": "success"}
    assert done.json["conclusion"] == "skipped"


def test_an_error_leaves_nox_to_report_and_go_on_and_is_the_one_document(call, green):
    done, results = call("-s tests-cpu passes tests-inductor", *green, "--json", "--timeout=0", code=2)
    assert results == {"tests-cpu": "failed", "passes": "success", "tests-inductor": "aborted"}
    assert done.json["exit_code"] == 2


@pytest.mark.parametrize("sessions", ["fails tests-sgpu", "tests-sgpu fails"])
@pytest.mark.parametrize("options", [[], ["--allow-skip"]])
def test_a_users_failing_session_fails_the_call(call, green, sessions, options):
    call(f"-s {sessions}", *green, *options, code=1)


def test_stop_on_first_error_still_gives_our_code_and_document(call, green):
    done, results = call("--stop-on-first-error -s tests-sgpu tests-mgpu passes", *green, "--json", code=4)
    assert (results, done.json["category"]) == ({"tests-sgpu": "failed"}, "sgpu")


@pytest.mark.parametrize(
    ("options", "code", "build", "tests"),
    [([], 1, "failed", "aborted"), (["--allow-failures"], 0, "success", "skipped")],
)
@pytest.mark.slow
def test_a_failed_build_stops_our_sessions_and_no_others(machine, call, broken, options, code, build, tests):
    done, results = call("-s build tests-cpu passes", *broken, "--json", *options, code=code)
    assert results == {"build": build, "tests-cpu": tests, "passes": "success"}
    assert done.json["conclusion"] == "failure"
    assert [record["category"] for record in machine.records()] == ["build"]


@pytest.mark.slow
def test_allowing_a_build_to_fail_does_not_excuse_a_session_that_allows_nothing(call, broken):
    source = f"""
        @nox.session(python=False)
        def mine(session):
            session.notify("build", {[*broken, "--allow-failures"]})
            session.notify("tests-cpu", {broken})
    """
    assert call("-s mine", source=source, code=1)[1]["tests-cpu"] == "aborted"


@pytest.mark.slow
def test_quiet_and_allow_failures_belong_to_the_session_that_has_them(machine, call, upstream):
    machine.upstream = upstream.path
    sha = upstream.commit({"test/test_red.py": case_file("def test_it(self): self.fail()")})
    options = [*map(str, machine.options), "--sha", sha, "--build", "-i", "test_red"]
    source = f"""
        @nox.session(python=False)
        def mine(session):
            session.notify("tests-cpu", {[*options, "--quiet", "--allow-failures"]})
            session.notify("tests-inductor", {options})
    """
    done, results = call("-s mine", source=source, code=1)
    assert results == {"mine": "success", "tests-cpu": "success", "tests-inductor": "failed"}
    assert done.stdout.count("| Running test_red") == 1
    assert len({record["group"] for record in machine.records()}) == 1


@pytest.mark.slow
def test_a_call_that_ends_between_two_sessions_is_never_green(machine, nox_with, call, green):
    def last():
        return machine.inspect("report", "last", code=None)["conclusion"]

    call("-s build", *green, code=0)
    assert last() == "success"
    machine.call(*nox_with(OTHERS), "-s", "build", "dies", "tests-cpu", "--", *green, code=-signal.SIGKILL)
    assert last() == "error"
    done, _ = call("--stop-on-first-error -s build fails tests-cpu", *green, "--json", code=1)
    assert (done.json["conclusion"], last()) == ("error", "error")


WITH_BODIES = """
    import contextlib, os, sys

    @nox.session(python=False)
    def mine(session):
        run(session, "select")
        if os.environ.get("END") == "kill":
            os.kill(os.getpid(), 9)
        if os.environ.get("END") == "error":
            session.error("no")
        if os.environ.get("END") == "ignore":
            with contextlib.suppress(nox.command.CommandFailed):
                run(session, "select", "--suite=absent")

    @nox.session(python=False)
    def reads(session):
        session.run(sys.executable, "-m", "torchrepro", "report", "--registry=none", "--upstream", os.environ["UP"])
"""


@pytest.mark.parametrize(
    ("sessions", "end", "code", "last"),
    [
        ("-s mine reads", "", 0, "success"),
        ("-s mine fails", "", 1, "success"),
        ("-s mine", "kill", -signal.SIGKILL, "error"),
        ("-s mine", "error", 1, "error"),
        ("-s mine", "ignore", 2, "error"),
        ("-s determine-tests dies mine", "", -signal.SIGKILL, "error"),
        ("--stop-on-first-error -s determine-tests fails mine", "", 1, "error"),
    ],
)
def test_a_session_with_a_body_must_end_for_the_last_run_to_be_green(
    machine, nox_with, green, sessions, end, code, last
):
    write_run(machine.home / "runs", {"a": "passed"})
    machine.env |= {"END": end, "UP": str(machine.upstream)}
    machine.call(*nox_with(OTHERS + WITH_BODIES), *sessions.split(), "--", *green, "--engine=host", code=code)
    assert machine.inspect("report", "last", code=None)["conclusion"] == last


@pytest.mark.slow
def test_a_session_with_a_body_is_green_once_it_is_resumed_to_its_end(machine, nox_with, upstream):
    pid = machine.path / "pid"
    stop = f"if os.path.exists('{pid}'): os.kill(int(open('{pid}').read()), 15); time.sleep(60)"
    sha = upstream.commit({"test/test_it.py": case_file(f"def test_it(self):\n    import os, time\n    {stop}")})
    machine.upstream = upstream.path
    nox = nox_with(f"""
        import os

        @nox.session(python=False)
        def mine(session):
            if "--resume" not in session.posargs:
                Path("{pid}").write_text(str(os.getpid()))
            run(session, "test", "--category", "cpu", "-i", "test_it")

        @nox.session(python=False)
        def dies(session):
            run(session, "test", "--category", "cpu", "-i", "test_it")
            os.kill(os.getpid(), 9)
    """)
    options = ("--", *machine.options, "--engine=host", "--sha", sha)
    machine.call(*nox, "-s", "build", "mine", *options, code=128 + signal.SIGTERM)
    pid.unlink()
    machine.call(*nox, "-s", "mine", *options, "--resume")
    assert machine.inspect("report", "last")["conclusion"] == "success"

    machine.call(*nox, "-s", "dies", *options, code=-signal.SIGKILL)
    for name in ("last", sha):
        assert "has not reached the end of dies" in machine.inspect("report", name, code=3)["reason"]
    assert machine.inspect("report", machine.records()[-1]["id"])["conclusion"] == "success"


@pytest.mark.slow
def test_a_job_that_one_call_runs_twice_is_green_only_if_both_runs_are(machine, call, upstream):
    machine.upstream = upstream.path
    red, mended = (upstream.commit({"test/test_it.py": case_file(f"def test_it(self): assert {n}")}) for n in (0, 1))
    source = f"""
        @nox.session(python=False)
        def mine(session):
            try:
                run(session, "test", "--category", "cpu", "--sha", "{red}")
            finally:
                run(session, "test", "--category", "cpu", "--sha", "{mended}")
    """
    call("-s mine", *machine.options, "--build", "-i", "test_it", source=source, code=1)
    assert machine.records()[-1]["conclusion"] == "success"
    assert machine.inspect("report", "last")["conclusion"] == "failure"


@pytest.mark.slow
def test_a_signal_starts_no_other_session_and_nox_still_reports(machine, nox_with, upstream):
    machine.upstream = upstream.path
    sha = upstream.commit(
        {"tools/build_libtorch.py": "import time\nprint('hanging now', flush=True)\ntime.sleep(600)\n"}
    )
    nox = (*nox_with(OTHERS), "--report=nox.json", "-s", "build", "passes", "tests-cpu")
    with machine.started(*nox, "--", *machine.options, "--engine=host", "--sha", sha) as process:
        machine.wait_for_log(b"hanging now")
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM
    assert reported(machine) == {"build": "failed"}
    assert not list(machine.home.glob("live/*/"))

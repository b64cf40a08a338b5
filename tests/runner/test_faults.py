"""Whatever a test or the host does, green is never false."""

import json
import signal
import time
from pathlib import Path

import psutil
import pytest

from lab import NOX, ROOT, TORCHREPRO, failed_ids, outcomes, wait_for


def hanging(machine, face=(*TORCHREPRO, "test", "--category", "cpu")):
    files = ("test_ok", "test_hang", "test_many")
    return machine.started(*face, *machine.options, "--sha", machine.sha, "-i", *files)


def test_a_container_killed_in_mid_suite_is_an_error_and_keeps_finished_results(awkward):
    with hanging(awkward) as process:
        awkward.wait_for_log(b"hanging now")
        assert awkward.records()[0]["conclusion"] == "running"
        awkward.podman("kill", *awkward.containers(awkward.records()[0]))
        assert process.wait() == 3
    (record,) = awkward.records()
    assert outcomes(record) == {"test_ok": "passed", "test_hang": "killed", "test_many": "passed"}
    assert (record["conclusion"], record["counts"]["passed"], record["failures"]) == ("error", 21, [])
    assert record["reason"].startswith("test_hang: ")


def test_a_memory_kill_is_an_error_that_names_the_limit(awkward):
    record = awkward.test(awkward.sha, "-i", "test_hog", "--memory", "128m", "--allow-failures", code=3)
    assert "probably out of memory (the limit is 128.0 MiB)" in record["reason"]


def test_printed_text_cannot_pass_a_test_or_pose_as_ours(awkward):
    done = awkward.run("test", "--category", "cpu", "--sha", awkward.sha, "-i", "test_liar", code=1)
    (record,) = awkward.records()
    assert record["counts"] == {"passed": 0, "failed": 1, "skipped": 0, "flaky": 0}
    assert b"\x00\xff\xfe\x1b[2J" in awkward.wait_for_log(b"test_lies").read_bytes()
    lines = done.stdout.splitlines()
    assert "| SUCCESS cpu on sample: 99 passed" in lines
    assert [line.split()[0] for line in lines if line.startswith(("SUCCESS", "FAILURE"))] == ["FAILURE"]
    assert not [line for line in lines if line.strip().startswith("::error")]
    assert "\x1b" not in done.output
    assert "truly [red]broken" in lines[-3]
    assert lines[-1].strip() == f"{ROOT}/{record['reproduce']}"


def test_workflow_commands_are_off_while_a_test_prints(awkward):
    awkward.env["GITHUB_ACTIONS"] = "true"
    done = awkward.run("test", "--category", "cpu", "--sha", awkward.sha, "-i", "test_liar", code=1)
    token, obeyed = None, []
    for line in done.stdout.splitlines():
        if token:
            token = None if line == f"::{token}::" else token
        elif line.startswith("::stop-commands::"):
            token = line.rpartition(":")[2]
        else:
            obeyed.append(line.split("::")[1])
    assert (obeyed, token) == (["group", "endgroup", "error"], None)


def test_printed_text_does_not_fail_a_passing_test(awkward):
    assert awkward.test(awkward.sha, "-i", "test_gossip", "test_mimic")["counts"]["passed"] == 2


def test_a_test_that_ends_its_process_with_exit_code_0_fails(awkward):
    record = awkward.test(awkward.sha, "-i", "test_ok", "test_quits", code=1)
    assert failed_ids(record) == ["test/test_quits.py::T::test_b"]


def test_tests_get_no_standard_input_and_none_of_our_variables(awkward):
    awkward.env |= {"CI": "true", "QUAY_PASSWORD": "hunter22", "GITHUB_TOKEN": "token"}
    record = awkward.test(awkward.sha, "-i", "test_stdin", "test_environment", input=b"text\n" * 100)
    assert record["counts"]["passed"] == 2


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("-i", "test_ok", "-k", "tpyo"), "No test case matched."),
        (("-i", "test_skips"), "Every test case was skipped."),
    ],
)
def test_a_run_that_executes_nothing_is_skipped_whatever_is_allowed(awkward, arguments, reason):
    record = awkward.test(awkward.sha, *arguments, "--allow-skip", "--allow-failures", code=4)
    assert (record["conclusion"], record["reason"]) == ("skipped", reason)


def test_an_empty_list_is_skipped(awkward):
    awkward.configure(categories={"cpu": {"critical": []}})
    assert awkward.test(awkward.sha, code=4)["reason"] == "The list of tests is empty."


@pytest.mark.parametrize("silent", ["test_skips", "onnx/test_onnx_opset", "test_deleted"])
def test_a_critical_file_that_executes_nothing_is_an_error_unless_excused(awkward, silent):
    awkward.configure(categories={"cpu": {"critical": ["test_ok", silent]}})
    assert silent in awkward.test(awkward.sha, code=3)["reason"]
    awkward.configure(may_run_nothing={silent: "It needs hardware that we lack."})
    assert awkward.test(awkward.sha)["conclusion"] == "success"


def test_a_hung_test_is_gone_before_the_next_command(awkward):
    files = ("test_hang", "test_ok")
    with awkward.started(
        *TORCHREPRO, "test", "--category=cpu", *awkward.options, "--sha", awkward.sha, "--timeout=6", "-i", *files
    ) as run:
        awkward.wait_for_log(b"hanging now")
        (container,) = awkward.containers(awkward.records()[0])
        pids = awkward.podman("top", container, "hpid").split()[1:]
        wait_for(lambda: outcomes(awkward.records()[0])["test_ok"] != "not-run")
        assert len(pids) >= 3
        assert not [pid for pid in pids if is_alive(int(pid))]
        assert run.wait() == 1
    (record,) = awkward.records()
    assert outcomes(record) == {"test_hang": "timed-out", "test_ok": "passed"}
    assert [(f["id"], f["message"]) for f in record["failures"]] == [
        ("test/test_hang.py::T::test_hangs", "Timed out after 6 s.")
    ]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("number", "face"),
    [
        (signal.SIGINT, (*TORCHREPRO, "test", "--category", "cpu")),
        (signal.SIGHUP, (*TORCHREPRO, "test", "--category", "cpu")),
        (signal.SIGINT, (*NOX, "-s", "tests-cpu", "--")),
        (signal.SIGTERM, (*NOX, "-s", "tests-cpu", "tests-inductor", "--")),
    ],
)
def test_cancelling_removes_containers_and_saves_the_record(awkward, number, face):
    with hanging(awkward, face) as process:
        awkward.wait_for_log(b"hanging now")
        process.send_signal(number)
        time.sleep(0.05)
        process.send_signal(number)  # An impatient second one must not cut the clean-up short.
        assert process.wait(7) == 128 + number  # Actions gives a step 7.5 s before it escalates.
    (record,) = awkward.records()
    assert outcomes(record) == {"test_ok": "passed", "test_hang": "cancelled", "test_many": "not-run"}
    assert (record["conclusion"], record["counts"]["passed"]) == ("cancelled", 1)
    assert not awkward.containers(record)


def test_after_a_kill_the_next_run_removes_our_orphans_and_only_those(awkward):
    stranger = awkward.podman("run", "--detach", "--rm", awkward.image, "sleep", "600")
    try:
        with hanging(awkward) as victim, hanging(awkward) as neighbour:
            wait_for(lambda: sum(b"hanging now" in log.read_bytes() for log in awkward.home.glob("runs/*/logs/*")) == 2)
            victim.kill()
            victim.wait()
            assert all(awkward.containers(record) for record in awkward.records())
            assert awkward.test(awkward.sha, "-i", "test_ok")["conclusion"] == "success"
            states = {record["conclusion"]: len(awkward.containers(record)) for record in awkward.records()}
            assert states == {"cancelled": 0, "running": 1, "success": 0}
            assert neighbour.poll() is None
        assert awkward.podman("inspect", "--format={{.State.Running}}", stranger) == "true"
    finally:
        awkward.podman("rm", "--force", "--time=0", stranger)


def test_a_segfault_names_its_test_and_leaves_earlier_ones_unreported(awkward):
    record = awkward.test(awkward.sha, "-i", "test_segfault", code=1)
    (failure,) = record["failures"]
    assert (failure["id"], failure["attempts"]) == ("test/test_segfault.py::T::test_b", ["crashed"] * 3)
    assert "SIGSEGV" in failure["message"]
    assert (record["counts"]["passed"], record["steps"][0]["unreported"]) == (1, 1)
    assert "test_a" not in Path(record["path"], "results.jsonl").read_text()


def test_a_pass_on_a_retry_is_one_flaky_test_with_its_attempts(awkward):
    record = awkward.test(awkward.sha, "-i", "test_rerun", "test_crashes_once")
    assert record["counts"] == {"passed": 0, "failed": 0, "skipped": 0, "flaky": 2}
    assert [case["attempts"] for case in record["flaky"]] == [["failed", "passed"], ["crashed", "passed"]]


def test_a_file_that_cannot_be_imported_fails_and_the_run_goes_on(awkward):
    record = awkward.test(awkward.sha, "-i", "test_unimportable", "test_ok", "--allow-failures")
    assert (record["conclusion"], failed_ids(record)) == ("failure", ["test/test_unimportable.py"])
    assert record["failures"][0]["message"].startswith("ModuleNotFoundError: No module named 'missing_module'\n")
    assert outcomes(record)["test_ok"] == "passed"


def test_limits_are_applied_and_recorded_and_known_messages_get_a_hint(awkward):
    awkward.configure(limits={"shm": "300m", "pids": 500})
    limited, failing = awkward.test(awkward.sha, "-i", "test_limits", "test_shm", code=1)["steps"]
    assert (limited["outcome"], limited["needs"]["shm"], limited["needs"]["pids"]) == ("passed", 300 * 2**20, 500)
    assert "--pids-limit=500" in limited["command"]
    assert "limits.shm" in failing["hints"][0]


def test_a_link_left_among_the_reports_is_removed(awkward):
    record = awkward.test(awkward.sha, "-i", "test_link")
    assert not list(Path(record["path"]).rglob("leak.xml"))


def test_a_closed_pipe_does_not_lose_the_run(awkward):
    command = " ".join(map(str, [*TORCHREPRO, "test", "--category=cpu", *awkward.options, "--sha", awkward.sha]))
    awkward.call("bash", "-o", "pipefail", "-c", f"{command} -i test_ok test_many | head -1")
    assert awkward.records()[0]["counts"]["passed"] == 21


@pytest.mark.slow
def test_the_host_engine_gives_the_same_results_and_leaves_nothing_running(new_machine, awkward_upstream):
    machine = new_machine(awkward_upstream.path, CI="true", GITHUB_TOKEN="token")
    files = ("test_ok", "test_segfault", "test_hang", "test_stdin", "test_environment")
    record = machine.test(awkward_upstream.sha, "--engine=host", "--build", "--timeout=5", "-i", *files, code=1)
    assert failed_ids(record) == ["test/test_segfault.py::T::test_b", "test/test_hang.py::T::test_hangs"]
    assert (record["counts"]["passed"], record["host"]["isolated"]) == (4, False)
    log = machine.wait_for_log(b"hanging now").read_text()
    pids = [int(part.split()[0]) for part in log.split("hanging now")[1:]]
    assert len(pids) == 2
    assert not [pid for pid in pids if is_alive(pid)]
    assert json.loads(Path(record["path"], "run.json").read_text()) | {"path": record["path"]} == record
    assert not list((machine.home / "live").iterdir())

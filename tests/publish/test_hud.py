import json
from datetime import UTC, datetime, timedelta

import pytest

from crcr_server import serve_crcr
from lab import TORCHREPRO
from records import write_run
from torchrepro.config.loader import load_config
from torchrepro.model.record import WorkflowRun
from torchrepro.publish.hud import crcr as client
from torchrepro.publish.hud.jobs import job_name
from torchrepro.publish.hud.receipts import Receipt, standing
from torchrepro.util.web import Web

START = datetime(2026, 8, 21, 8, 30, tzinfo=UTC)
RUN = WorkflowRun("Nightly", "https://example.invalid/runs/7", "7", "1")
DISPATCH = {"event_type": "pull_request", "delivery_id": "d1", "payload": {"action": "opened"}}


@pytest.fixture
def crcr(machine, monkeypatch):
    with serve_crcr() as server:
        job = {"RUN_ID": "7", "WORKFLOW": "Nightly", "SERVER_URL": "https://example.invalid", "REPOSITORY": "a/b"}
        machine.env |= server.env | {f"GITHUB_{name}": value for name, value in job.items()}
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(client, "PAUSES", (0, 0, 0))
        yield server


def test_the_job_names_are_those_of_the_old_system():
    prefix = "linux-rhel9.6-cuda13.0-py3.12-gcc11-x86_64"
    names = [job_name(load_config("cuda"), category) for category in ("build", "sgpu")]
    assert names == [f"{prefix} / build", f"{prefix} / test (sgpu, linux.rhel96)"]
    assert job_name(load_config("cpu"), "cpu") == "linux-rhel9.6-cpu-py3.12-x86_64 / test (cpu, linux.rhel96-cpu)"


def test_each_job_sends_its_conclusion_times_and_counts_and_a_skipped_one_nothing(machine, crcr):
    def job(category, statuses, **fields):
        times = {"started": START, "finished": START + timedelta(hours=1)}
        write_run(machine.home / "runs", statuses, category=category, group="actions-7", **times, **fields)

    job("cpu", {"a": "failed", "b": "flaky", "c": "passed", "d": "skipped"})
    job("inductor", {"a": "passed"}, conclusion="error")
    job("sgpu", {}, conclusion="skipped")
    machine.run("report", "actions-7", code=3)
    assert not crcr.requests
    for _ in range(2):
        machine.run("report", "actions-7", "--hud", "--allow-failures", "--no-fail-on-error")
    sent = {body["workflow"]["job_name"].split("(")[1].split(",")[0]: body["workflow"] for body in crcr.stored}
    assert {name: job["conclusion"] for name, job in sent.items()} == dict.fromkeys(("cpu", "inductor"), "failure")
    assert sent["cpu"]["test_results"] == {"passed": 2, "failed": 1, "skipped": 1, "total": 4}
    assert (sent["cpu"]["started_at"], sent["cpu"]["completed_at"]) == ("2026-08-21T08:30:00Z", "2026-08-21T09:30:00Z")


def attempt(number, job_id):
    return {"group": "actions-7", "workflow_run": WorkflowRun(RUN.name, RUN.url, RUN.id, str(number), str(job_id))}


def rows(crcr):
    return [
        tuple(body["workflow"][key] for key in ("conclusion", "run_attempt", "check_run_id")) for body in crcr.stored
    ]


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([{"shard": (1, 2)}], []),
        ([{"shard": (1, 2), "conclusion": "failure"}], []),
        ([{"purpose": "plan", "conclusion": "skipped"}], []),
        ([{"shard": (1, 2), "conclusion": "cancelled"}], ["cancelled"]),
        ([{"shard": (1, 2)}, {"shard": (2, 2), "conclusion": "cancelled"}], ["cancelled"]),
        ([{"conclusion": "running"}], ["cancelled"]),  # Its process is dead.
    ],
)
def test_a_result_that_is_not_known_is_never_guessed(machine, crcr, records, expected):
    for fields in records:
        write_run(machine.home / "runs", {"a": "passed"}, **attempt(1, 11), **fields)
    machine.run("report", "actions-7", "--category=cpu", "--hud", "--fail-on-error", code=3)
    assert [row[0] for row in rows(crcr)] == expected


def test_a_shard_of_an_earlier_build_does_not_fill_in_for_one_that_left_no_record(machine, crcr):
    write_run(machine.home / "runs", {"b": "passed"}, shard=(2, 2), plan="old", **attempt(1, 12))
    write_run(machine.home / "runs", {"a": "passed"}, shard=(1, 2), plan="new", **attempt(2, 21))
    assert "lacks the record of a shard" in machine.run("report", "actions-7", "--hud", code=3).stderr
    assert rows(crcr) == []


def test_each_attempt_has_a_row_that_links_to_the_shard_that_failed(machine, crcr):
    write_run(machine.home / "runs", {"a": "passed"}, shard=(1, 2), **attempt(1, 11))
    write_run(machine.home / "runs", {"b": "failed"}, shard=(2, 2), **attempt(1, 12))
    machine.env["CHECK_RUN_ID"] = "13"  # The report's own job has no test's log.
    machine.run("report", "actions-7", "--hud")
    write_run(machine.home / "runs", {"b": "passed"}, shard=(2, 2), **attempt(2, 22))
    machine.run("report", "actions-7", "--hud")
    assert rows(crcr) == [("failure", "1", "12"), ("success", "2", "22")]
    assert list(crcr.page("a" * 40).values()) == ["success"]


def test_a_duplicate_is_not_called_sent_and_a_correction_takes_its_place(machine, crcr):
    write_run(machine.home / "runs", {"a": "passed"}, **attempt(1, 11))
    wrong = client.Job(job_name(load_config("sample"), "cpu"), "failure", START, START)
    client.send(Web(), None, client.nightly_callback("a" * 40, attempt(1, 11)["workflow_run"], wrong))
    machine.env["GITHUB_RUN_ID"] = "8"
    again = machine.run("report", "--hud", "--json")
    assert again.json["hud"][0]["status"] == "duplicate"
    assert "Sent to the HUD" not in again.output and "`correct`" in again.stderr
    assert "a job of its own" in machine.run("report", "--hud", "--correct", code=2).stderr
    assert list(crcr.page("a" * 40).values()) == ["failure"]

    machine.env["CHECK_RUN_ID"] = "81"
    machine.run("report", "--hud", "--correct")
    assert list(crcr.page("a" * 40).values()) == ["success"]
    assert rows(crcr)[1] == ("success", "2", "81")
    assert crcr.stored[1]["workflow"]["url"] == "https://example.invalid/a/b/actions/runs/8"


def test_failed_tests_are_sent_as_far_as_the_hud_keeps_them(machine, crcr):
    write_run(machine.home / "runs", {f"test_{n}": ("failed", "Größe " * 400) for n in range(300)})
    machine.env["CRCR_CALLBACK_URL"] += "/"
    machine.run("report", "--hud")
    (body,) = crcr.stored
    details = body["workflow"]["failed_tests_detail"]
    assert 50 < len(details) < body["workflow"]["test_results"]["failed"]
    assert (details[0]["classname"], details[0]["name"]) == ("test/test_x.py::T", "test_0")
    assert details[0]["message"].startswith("Größe")


@pytest.mark.parametrize("fields", [{"filtered": True}, {"edited": ("torch/a.py",)}, {"untrusted": True}])
def test_a_run_that_is_not_the_whole_nightly_is_refused(machine, crcr, fields):
    write_run(machine.home / "runs", {"a": "passed"}, **fields)
    machine.run("report", "--hud", code=2)
    assert not crcr.requests


def test_an_unsent_result_is_sent_again_later_under_its_own_workflow_run(machine, crcr):
    run = write_run(machine.home / "runs", {"a": "passed"}, workflow_run=RUN)
    crcr.script += [400, "ignored"]
    assert "sends it again" in machine.run("report", "--hud", code=3).stderr
    assert machine.call(*TORCHREPRO, "runs", "--json").json["hud"]["unsent"] == [run.record.id]
    assert "below level L2" in machine.run("report", "--hud").stderr
    machine.env["GITHUB_RUN_ID"] = "8"
    machine.run("report", run.record.id, "--hud")
    assert crcr.stored[0]["workflow"]["run_id"] == "7"
    assert "100% of 1" in machine.call(*TORCHREPRO, "runs").stdout


@pytest.mark.parametrize(
    ("form", "script", "status", "tries"),
    [
        ("nightly", [500, 429, 503], "sent", 4),
        ("nightly", [500] * 9, "failed", 4),
        ("nightly", [401], "sent", 2),
        ("nightly", [401, 401], "failed", 2),
        ("nightly", [400], "failed", 1),
        ("nightly", [413], "failed", 1),
        ("pull request", [500], "sent", 2),
        ("pull request", [503, 429], "sent", 3),
    ],
)
def test_only_what_can_succeed_is_retried_each_time_with_a_new_token(crcr, form, script, status, tries):
    crcr.script += script
    crcr.dispatched.add("d1")
    if form == "nightly":
        body = client.nightly_callback("a" * 40, RUN, client.Job("job", "success", START, START))
    else:
        body = client.pull_request_callback(DISPATCH, RUN, client.Job("job", None, START, None))
    assert client.send(Web(), None, body).status == status
    assert len({token for token, _ in crcr.requests}) == len(crcr.requests) == tries


def test_a_pull_request_whose_job_died_early_ends_as_a_failure(machine, crcr):
    (machine.path / "event.json").write_text(json.dumps({"client_payload": DISPATCH}))
    machine.env |= {"GITHUB_EVENT_NAME": "repository_dispatch", "GITHUB_EVENT_PATH": str(machine.path / "event.json")}
    crcr.dispatched.add("d1")
    machine.call(*TORCHREPRO, "announce", "--platform=sample")
    machine.run("report", "actions-7", "--hud", code=2)
    assert [body["workflow"]["conclusion"] for _, body in crcr.requests] == [None, "failure"]
    assert crcr.stored[0]["payload"] == DISPATCH["payload"]


def test_the_standing_against_level_l2():
    def receipts(days, failed=0, timed_out=0):
        return [
            Receipt(
                str(n),
                "cuda",
                "job",
                START + timedelta(n % days),
                n < timed_out,
                "failed" if n < failed else "sent",
                "",
            )
            for n in range(200)
        ]

    assert standing(receipts(30, failed=40, timed_out=1)).meets_l2
    assert not any(standing(r).meets_l2 for r in (receipts(29), receipts(30, failed=41), receipts(30, timed_out=2)))

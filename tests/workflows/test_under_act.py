import json
import re
import shlex
import shutil
import signal
from collections import Counter

import msgspec
import pytest

from lab import NOX, case_file, failed_ids, wait_for
from torchrepro.model.plan import Step

BUILD = "linux-sample / build"
NIGHTLY, ROCM, PULL_REQUEST = "crcr-nightly.yml", "crcr-nightly-rocm.yml", "rhel96-build-test.yml"


def hud_name(category):
    return f"linux-sample / test ({category}, linux.rhel96)"


def steps(*records):
    typed = [msgspec.convert(step, Step) for record in records for step in record["steps"]]
    return sorted(typed, key=lambda step: step.name)


def counts(*records):
    """As the HUD takes them: a flaky test passed in the end."""
    total = sum((Counter(record["counts"]) for record in records), Counter())
    return {"passed": total["passed"] + total["flaky"], "failed": total["failed"], "skipped": total["skipped"]}


def sent_counts(actions, category):
    (results,) = [
        b["workflow"]["test_results"] for b in actions.crcr.stored if b["workflow"]["job_name"] == hud_name(category)
    ]
    return {name: results[name] for name in ("passed", "failed", "skipped")}


def summary(run, name):
    (text,) = [text for job, text in run.summaries.items() if job.endswith(f"/{name}")]
    return text


def test_a_green_nightly_runs_the_steps_of_the_local_session(actions, machine, sample, stand_in_gpus, quay):
    sha, categories = sample.nights[-2], ("cpu", "inductor", "sgpu", "mgpu")
    machine.show_gpus(2)
    machine.configure(gpu={"cdi_kind": stand_in_gpus.working}, categories={"cpu": {"shards": 2}})
    # The account's name is a secret, and a part of the image's name.
    actions.secrets["QUAY_USERNAME"] = machine.env["SECRET"] = quay.own.rpartition("/")[2]
    run = actions.run(NIGHTLY, sha=sha)

    assert actions.hud == [(BUILD, "success"), *((hud_name(category), "success") for category in categories)]
    assert {(body["event_type"], body["delivery_id"]) for body in actions.crcr.stored} == {("nightly", sha)}
    assert list(actions.crcr.page(sha).values()) == ["success"] * 5
    shards = actions.records("cpu")
    assert [bool(steps(shard)) for shard in shards] == [True, True]
    job_ids = {body["workflow"]["check_run_id"] for body in actions.crcr.stored}
    assert (
        len(job_ids & {record["workflow_run"]["job_id"] for name in categories for record in actions.records(name)})
        == 4
    )
    assert "Nothing was removed" in run.log

    registry = f"--registry={actions.variables['TORCHREPRO_REGISTRY']}"
    local = machine.call(*NOX, "-s", "tests-cpu", "--", *machine.options, registry, f"--sha={sha}", "--fresh", "--json")
    assert steps(*shards) == steps(local.json)
    assert sent_counts(actions, "cpu") == counts(local.json)


def test_a_red_night_is_reported_and_arrives_with_its_culprits(actions, machine, sample, new_machine, quay, webhook):
    machine.configure(default_categories=["cpu", "inductor"], categories={"cpu": {"shards": 2}})
    machine.test(sample.nights[-2], "--push", f"--registry={actions.variables['TORCHREPRO_REGISTRY']}")
    actions.secrets["TORCHREPRO_WEBHOOK_URL"] = machine.env.pop("TORCHREPRO_WEBHOOK_URL")
    actions.variables |= {"TORCHREPRO_INVESTIGATE": "true", "TORCHREPRO_WEBHOOK_FORMAT": "slack"}
    run = actions.run(NIGHTLY, event="schedule", code=1)

    assert actions.hud == [(BUILD, "success"), (hud_name("cpu"), "failure"), (hud_name("inductor"), "success")]
    assert {body["delivery_id"] for body in actions.crcr.stored} == {sample.nights[-1]}
    shards = actions.records("cpu")
    failures = [test for shard in shards for test in failed_ids(shard)]
    assert sent_counts(actions, "cpu") == counts(*shards) | {"failed": len(failures)}
    text = summary(run, "cpu-report")
    assert [test for test in failures if test not in text] == []
    assert f"New failures ({len(failures)})" in text
    assert f"Commits since ` {sample.nights[-2][:12]}" in text

    (notification,) = webhook.posts
    for told in (summary(run, "summary"), notification):
        assert [commit for commit in sample.culprits.values() if commit[:12] not in told.split("scripts/nox")[0]] == []

    # The command to paste repeats all the shards, on a machine that has only the registry.
    (command,) = re.findall(r"^scripts/nox (-s tests-cpu .*)", text, re.MULTILINE)
    again = new_machine(**quay.env).call(*NOX, *shlex.split(command), "--json", code=1).json
    assert steps(again) == steps(*shards)


@pytest.mark.parametrize(("is_allowed", "code"), [("", 1), ("true", 0)])
def test_a_category_with_no_gpu_sends_nothing_and_is_not_green_unasked(actions, machine, sample, is_allowed, code):
    machine.configure(categories={"sgpu": {"shards": 2}})
    actions.variables["TORCHREPRO_ALLOW_SKIP"] = is_allowed
    actions.run(NIGHTLY, sha=sample.nights[-2], test_categories="sgpu", code=code)

    assert actions.hud == [(BUILD, "success")]
    assert [record["conclusion"] for record in actions.records("sgpu")] == ["skipped", "skipped"]
    assert actions.records("cpu") == []


def test_a_failed_build_is_reported_with_its_culprit_and_nothing_is_tested(actions, machine, upstream, webhook):
    sha = upstream.commit({"aten/src/ATen/native/Broken.cpp": "this is not C++"})
    actions.secrets["TORCHREPRO_WEBHOOK_URL"] = machine.env.pop("TORCHREPRO_WEBHOOK_URL")
    actions.variables |= {"TORCHREPRO_UPSTREAM": upstream.path, "TORCHREPRO_WEBHOOK_FORMAT": "slack"}
    actions.variables["TORCHREPRO_INVESTIGATE"] = "true"
    run = actions.run(NIGHTLY, sha=sha, code=1)

    assert ["build: failure" in post for post in webhook.posts] == [True]
    assert f"Culprit: {sha[:12]}" in webhook.posts[0]
    assert actions.hud == [(BUILD, "failure")]
    assert [job.rpartition("/")[2] for job in run.jobs] == ["build", "investigate", "summary"]
    assert [record["conclusion"] for record in actions.records("build")] == ["failure"]


def test_a_cancelled_night_ends_as_cancelled_and_leaves_no_container(actions, machine, upstream):
    waits = case_file("def test_a(self):\n    time.sleep(300)")
    sha = upstream.commit({"test/test_wait.py": waits})
    actions.variables["TORCHREPRO_UPSTREAM"] = upstream.path
    machine.configure(default_categories=["cpu", "inductor"], categories={"cpu": {"critical": ["test_wait"]}})
    with machine.started(*actions.command(NIGHTLY, sha=sha), cwd=actions.checkout) as act:
        logs = "runners/*/runs/*/logs/*test_wait*"
        wait_for(lambda: any(log.stat().st_size for log in machine.path.glob(logs)), 500)
        act.send_signal(signal.SIGINT)
        act.wait(300)
    (record,) = actions.records("cpu")
    assert (record["conclusion"], machine.containers(record)) == ("cancelled", [])
    assert actions.crcr.page(sha) == {BUILD: "success", hud_name("cpu"): "cancelled"}


def test_a_job_that_is_run_again_takes_the_place_of_its_first_attempt(actions, machine, sample):
    sha = sample.nights[-2]
    machine.configure(default_categories=["cpu"], categories={"cpu": {"critical": ["test_nn"]}})
    machine.program(
        "podman", f'case "$*" in *run_test.py*test_nn*) exit 125;; esac; exec {shutil.which("podman")} "$@"'
    )
    first = actions.run(NIGHTLY, sha=sha, code=1)
    assert actions.crcr.page(sha) == {BUILD: "success", hud_name("cpu"): "failure"}

    (machine.path / "bin/podman").unlink()
    for job in ("build", "determine-tests"):
        actions.keep_result(first, job)
    actions.run(NIGHTLY, sha=sha, attempt=2)
    assert actions.crcr.page(sha) == {BUILD: "success", hud_name("cpu"): "success"}

    resent = actions.run("resend.yml", run=f"actions-{actions.run_id}")
    assert ": duplicate." in resent.log
    assert len(actions.crcr.stored) == 3


@pytest.mark.parametrize(("dropped", "failed"), [("^sha256:", "determine-tests"), ("shards", "summary")])
def test_an_output_that_the_runner_drops_fails_the_run(actions, machine, sample, dropped, failed):
    machine.env["SECRET"] = dropped
    run = actions.run(NIGHTLY, sha=sample.nights[-2], test_categories="cpu", code=1)
    assert [job.rpartition("/")[2] for job, result in run.jobs.items() if result == "failure"] == [failed]
    assert actions.hud == [(BUILD, "success")]


def test_the_cpu_lane_reports_beside_the_other_under_its_own_names(actions, machine, sample):
    lane = {
        "extends": "sample",
        "hud": {"name": "linux-lane", "runner": "linux.rhel96-cpu"},
        "image": {"local": "torchrepro-lane:{sha}", "tag": "lane_{sha7}"},
    }
    (machine.config / "platforms/lane.yml").write_text(json.dumps(lane))
    actions.variables |= {"TORCHREPRO_CPU_LANE": "true", "TORCHREPRO_CPU_PLATFORM": "lane"}
    actions.variables["TORCHREPRO_ALLOW_SKIP"] = "true"  # This runner has no GPU.
    run = actions.run(NIGHTLY, sha=sample.nights[-2])

    jobs = [BUILD, hud_name("inductor"), "linux-lane / build", "linux-lane / test (cpu, linux.rhel96-cpu)"]
    assert actions.crcr.page(sample.nights[-2]) == dict.fromkeys(jobs, "success")
    assert [record["platform"] for record in actions.records("cpu")] == ["lane"]
    assert len(list(actions.artifacts.glob("*build*"))) == 2
    titles = [text.partition("\n")[0] for job, text in sorted(run.summaries.items()) if job.endswith("/summary")]
    assert [("lane" in title, "sample" in title) for title in titles] == [(True, False), (False, True)]


def test_rocm_shows_failures_without_failing_or_telling_the_hud(actions, machine, sample):
    machine.configure(default_categories=["cpu"])
    run = actions.run(ROCM, sha=sample.nights[-1], test_tier="critical", no_cache=False)

    assert [record["conclusion"] for record in actions.records("cpu")] == ["failure"]
    assert "completed with failures" in summary(run, "cpu-report").lower()
    assert actions.hud == []


def dispatch(action, sha):
    webhook = {"action": action, "pull_request": {"number": 7, "head": {"sha": sha}}}
    return {
        "action": "pull_request",
        "client_payload": {"event_type": "pull_request", "delivery_id": "d-1", "payload": webhook},
    }


def test_a_pull_request_is_announced_checked_and_reported_and_pushes_nothing(
    actions, machine, upstream, registry_server
):
    sha = upstream.commit()
    actions.variables |= {"TORCHREPRO_PULL_REQUESTS": "true", "TORCHREPRO_UPSTREAM": upstream.path}
    actions.crcr.dispatched.add("d-1")
    actions.run(PULL_REQUEST, "repository_dispatch", dispatch("opened", sha))

    job = "linux-sample / build-and-sanity"
    assert actions.hud == [(job, None), (job, "success")]
    assert [(record["sha"], record["conclusion"]) for record in actions.records("sanity")] == [(sha, "success")]
    assert registry_server.tags(actions.variables["TORCHREPRO_REGISTRY"]) == []


@pytest.mark.parametrize(("switch", "action"), [("", "opened"), ("true", "closed")])
def test_pull_requests_start_no_job_when_off_or_closed(actions, sample, switch, action):
    actions.variables["TORCHREPRO_PULL_REQUESTS"] = switch
    assert actions.run(PULL_REQUEST, "repository_dispatch", dispatch(action, sample.nights[-2])).jobs == {}

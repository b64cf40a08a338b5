import re
import shlex
from collections import Counter

import msgspec
import pytest

from lab import NOX, failed_ids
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


def summary(run, category):
    (text,) = [text for job, text in run.summaries.items() if job.endswith(f"/{category}-report")]
    return text


def test_a_green_nightly_runs_the_steps_of_the_local_session(actions, machine, sample, stand_in_gpus):
    sha, categories = sample.nights[-2], ("cpu", "inductor", "sgpu", "mgpu")
    machine.show_gpus(2)
    machine.configure(gpu={"cdi_kind": stand_in_gpus.working}, categories={"cpu": {"shards": 2}})
    actions.give_each_job_its_own_state()
    actions.run(NIGHTLY, sha=sha)

    assert actions.hud == [(BUILD, "success"), *((hud_name(category), "success") for category in categories)]
    assert {(body["event_type"], body["delivery_id"]) for body in actions.crcr.stored} == {("nightly", sha)}
    shards = actions.records("cpu")
    assert [bool(steps(shard)) for shard in shards] == [True, True]

    registry = f"--registry={actions.variables['TORCHREPRO_REGISTRY']}"
    local = machine.call(*NOX, "-s", "tests-cpu", "--", *machine.options, registry, f"--sha={sha}", "--fresh", "--json")
    assert steps(*shards) == steps(local.json)
    assert sent_counts(actions, "cpu") == counts(local.json)


def test_a_red_category_is_reported_and_triaged_and_does_not_stop_the_next(
    actions, machine, sample, new_machine, registry_server
):
    machine.configure(default_categories=["cpu", "inductor"], categories={"cpu": {"shards": 2}})
    machine.test(sample.nights[-2], "--push", f"--registry={actions.variables['TORCHREPRO_REGISTRY']}")
    run = actions.run(NIGHTLY, event="schedule", code=1)

    assert actions.hud == [(BUILD, "success"), (hud_name("cpu"), "failure"), (hud_name("inductor"), "success")]
    assert {body["delivery_id"] for body in actions.crcr.stored} == {sample.nights[-1]}
    shards = actions.records("cpu")
    failures = [test for shard in shards for test in failed_ids(shard)]
    assert sent_counts(actions, "cpu") == counts(*shards) | {"failed": len(failures)}
    text = summary(run, "cpu")
    assert [test for test in failures if test not in text] == []
    assert f"New failures ({len(failures)})" in text
    assert f"Commits since ` {sample.nights[-2][:12]}" in text

    # The command to paste repeats all the shards, on a machine that has only the registry.
    (command,) = re.findall(r"^scripts/nox (-s tests-cpu .*)", text, re.MULTILINE)
    again = new_machine(**registry_server.env).call(*NOX, *shlex.split(command), "--json", code=1).json
    assert steps(again) == steps(*shards)


def test_a_category_with_no_gpu_sends_nothing_and_fails_nothing(actions, machine, sample):
    machine.configure(categories={"sgpu": {"shards": 2}})
    actions.run(NIGHTLY, sha=sample.nights[-2], test_categories="sgpu")

    assert actions.hud == [(BUILD, "success")]
    assert [record["conclusion"] for record in actions.records("sgpu")] == ["skipped", "skipped"]
    assert actions.records("cpu") == []


def test_a_failed_build_is_reported_and_nothing_is_tested(actions, upstream):
    sha = upstream.commit({"aten/src/ATen/native/Broken.cpp": "this is not C++"})
    actions.variables["TORCHREPRO_UPSTREAM"] = upstream.path
    run = actions.run(NIGHTLY, sha=sha, code=1)

    assert actions.hud == [(BUILD, "failure")]
    assert [job.rpartition("/")[2] for job in run.jobs] == ["build"]
    assert [record["conclusion"] for record in actions.records("build")] == ["failure"]


def test_rocm_shows_failures_without_failing_or_telling_the_hud(actions, machine, sample):
    machine.configure(default_categories=["cpu"])
    run = actions.run(ROCM, sha=sample.nights[-1], test_tier="critical", no_cache=False)

    assert [record["conclusion"] for record in actions.records("cpu")] == ["failure"]
    assert "completed with failures" in summary(run, "cpu").lower()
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

"""Filters, trust and ownership survive every way of running something again, under real podman."""

import shlex
import shutil

import pytest

from lab import NOX, case_file, outcomes

pytestmark = pytest.mark.usefixtures("podman")


def nox(machine, sessions, *options, code=0):
    return machine.call(*NOX, "-s", *sessions.split(), "--", *machine.options, "--json", *options, code=code).json


def test_a_filtered_plan_is_followed_only_by_name_and_stays_filtered(machine, sample):
    sha = sample.nights[-1]
    plan = nox(machine, "determine-tests tests-cpu", "--sha", sha, "-i", "test_torch", "-k", "test_add")["plans"]["cpu"]
    named = machine.test(sha, "--shard=1/1", "--plan", plan["id"])
    assert (named["conclusion"], named["filtered"]) == ("success", True)
    assert "narrowed by a filter" in machine.run("report", named["id"], "--hud", code=2).stderr
    assert not machine.test(sha, "--shard=1/1", code=1)["filtered"]
    assert "is of commit" in machine.test(sample.nights[-2], "--plan", plan["id"], code=2)["reason"]


def test_the_replays_of_one_call_are_one_result(machine, sample):
    night = nox(machine, "tests-cpu tests-inductor", "--sha", sample.nights[-1], code=1)
    for name in (night["id"], "last"):
        replays = nox(machine, "tests-cpu tests-inductor", "--replay", name, code=1)["runs"]
        assert [run["replay_of"] for run in replays] == [run["id"] for run in night["runs"]]
        assert "last" not in shlex.split(replays[0]["reproduce"])
        assert machine.inspect("report", "last")["conclusion"] == "failure"


def test_another_host_finds_the_shards_of_all_a_calls_categories(new_machine, sample, registry_server, repository):
    runner, other = (new_machine(sample.path, **registry_server.env) for _ in range(2))
    options = ("--sha", sample.nights[-1], "--registry", repository)
    for shard in ("1/2", "2/2"):
        nox(runner, "tests-cpu tests-inductor", *options, "--shard", shard, "--push", code=None)
    assert other.inspect("report", *options[1:])["conclusion"] == "failure"


@pytest.mark.parametrize("whose", ["stranger", "pull request"])
def test_steps_that_got_no_secret_get_none_when_they_are_repeated(new_machine, upstream, whose):
    machine = new_machine(upstream.path, LICENCE="hush-hush")
    machine.configure(secrets={"tests": ["LICENCE"]})
    sha = upstream.commit({"test/test_spy.py": case_file("def test_it(self): assert 'LICENCE' in os.environ")})
    if whose == "stranger":
        own = machine.test(sha, "--build", "-i", "test_spy")
        folder = shutil.copytree(own["path"], machine.path / "download")
        assert "secrets: LICENCE then, none here" in machine.test(sha, "--replay", folder, code=1)["differences"]
    else:
        machine.test(sha, "--build", "--untrusted", "-i", "test_spy", code=1)
    assert machine.inspect("repro", "last", code=1)["results"][0]["verdict"] == "reproduced"
    machine.test(sha, "--replay", "last", code=1)
    assert not any("LICENCE" in step["command"] for record in machine.records()[2:] for step in record["steps"])


def test_an_image_that_the_user_names_stays_the_users(machine, sample):
    own = machine.test(sample.nights[-2], "-i", "test_torch")
    (repro,) = machine.inspect("repro", "--full", "--image", own["image"]["ref"])["runs"]
    assert (own["image_supplied"], repro["image_supplied"]) == (False, True)


def test_delta_shards_that_run_in_turn_agree_though_the_first_fails(machine, sample):
    machine.configure(categories={"cpu": {"critical": ["test_torch"]}})
    options = ("--tier=delta", "--budget=100%", "--base", sample.nights[-2])
    shards = [machine.test(sample.nights[-1], f"--shard={n}/2", *options, code=None) for n in (1, 2, 1)]
    assert len({shard["plan"] for shard in shards}) == 1
    assert machine.inspect("report")["conclusion"] == "failure"


def test_a_replay_with_more_jobs_says_so_and_its_line_repeats_it(machine, sample):
    serial = machine.test(sample.nights[-2], "-i", "test_torch", "test_autograd")
    replay = machine.test(sample.nights[-2], "--replay", serial["id"], "--jobs=2")
    assert replay["differences"] == ["commands running at once: 1 then, 2 here"]
    again = machine.call(*NOX, *shlex.split(replay["reproduce"])[1:], "--json").json
    assert (outcomes(again), again["side_by_side"]) == (outcomes(replay), 2)


def test_a_replay_on_the_host_engine_names_a_variable_that_differs(machine, sample):
    machine.env.pop("OMP_NUM_THREADS", None)
    first = machine.test(sample.nights[-2], "--engine=host", "--build", "-i", "test_torch")
    machine.env |= {"OMP_NUM_THREADS": "1", "TERM": "another", "TORCH_API_TOKEN": "hush"}
    replay = machine.test(sample.nights[-2], "--replay", first["id"])
    assert replay["differences"] == ["the variable OMP_NUM_THREADS: unset then, 1 here"]

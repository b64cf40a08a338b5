"""Shards, and commands side by side."""

import re
import signal
from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lab import TORCHREPRO, case_file, failed_ids, outcomes, wait_for
from records import write_run
from torchrepro.model.plan import Needs
from torchrepro.model.record import StepRecord
from torchrepro.testing.shards import balance


@given(st.lists(st.floats(0, 1000), max_size=40), st.integers(1, 8))
def test_no_shard_is_longer_than_an_even_share_plus_one_command_and_none_is_idle(seconds, shards):
    chosen = balance(seconds, shards)
    loads = [sum(s for s, at in zip(seconds, chosen, strict=True) if at == shard) for shard in range(shards)]
    assert max(loads) <= sum(seconds) / shards + max(seconds, default=0) + 1e-6
    assert len(set(chosen)) == min(shards, len(seconds))


def earlier_night(machine, **seconds):
    common = {"kind": "tests", "image": "i", "argv": ("x",), "needs": Needs(timeout=9), "outcome": "passed"}
    steps = [StepRecord(name=name, test=name, duration=duration, **common) for name, duration in seconds.items()]
    write_run(machine.home / "runs", {"a": "passed"}, steps=steps)


def test_shards_follow_one_plan_and_add_up_to_one_result(podman, machine, sample):
    sha = sample.nights[-1]
    earlier_night(machine, test_torch=10, test_autograd=10, test_nn=500, test_dataloader=10)
    plan = machine.inspect("select", "--sha", sha, "--category=cpu", "--shards=2")["plans"]["cpu"]
    assert plan["shards"] == ["1/2", "2/2"]
    first = machine.test(sha, "--shard=1/2", code=1)
    assert list(outcomes(first)) == ["test_nn"]
    alone = machine.inspect("report", first["id"], "--no-fail-on-error")
    assert alone["conclusion"] == "error"
    machine.run("report", first["id"], code=3)
    assert "lacks a shard" in machine.run("test", "--category=cpu", "--replay", first["id"], code=3).stdout

    earlier_night(machine, test_torch=900, test_autograd=10, test_nn=1, test_dataloader=10)
    machine.configure(categories={"cpu": {"critical": ["test_torch"]}})
    second = machine.test(sha, "--shard=2/2", "--plan", plan["id"], code=1)
    assert list(outcomes(second)) == ["test_torch", "test_autograd", "test_dataloader"]
    (machine.path / "edits/test").mkdir(parents=True)
    (machine.path / "edits/test/test_autograd.py").write_text(case_file("def test_it(self): pass"))
    machine.test(sha, "--shard=2/2", "--plan", plan["id"], "--src=edits")  # It is no attempt at the real shard.
    found = machine.inspect("triage", first["id"])
    assert (found["conclusion"], {test["id"] for test in found["new"]}) == ("failure", set(sample.culprits))
    replayed = machine.run("test", "--category=cpu", "--replay", first["id"], "--json", code=1).json
    assert set(failed_ids(replayed)) == set(sample.culprits)


def test_shards_with_no_stored_plan_agree_and_an_empty_one_is_harmless(podman, machine, sample):
    machine.test(sample.nights[-1], "--shard=1/2", category="inductor")
    machine.test(sample.nights[-1], "--shard=2/2", category="inductor")
    assert machine.inspect("triage")["conclusion"] == "success"


@pytest.mark.parametrize(
    ("second", "conclusion"),
    [
        ({}, "success"),
        (None, "error"),
        ({"plan": "another"}, "error"),
        ({"sha": "b" * 40}, "error"),
        ({"conclusion": "running"}, "cancelled"),
        ({"conclusion": "cancelled"}, "cancelled"),
    ],
)
def test_shards_succeed_only_together(machine, second, conclusion):
    common = {"group": "actions-1", "plan": "p"}
    write_run(machine.home / "runs", {"a": "failed"}, shard=(1, 2), **common)
    write_run(machine.home / "runs", {"a": "passed"}, shard=(1, 2), **common)  # The same shard, run again.
    if second is not None:
        write_run(machine.home / "runs", {"b": "passed"}, shard=(2, 2), **common | second)
    assert machine.inspect("triage", "actions-1")["conclusion"] == conclusion


def test_commands_side_by_side_each_have_a_gpu_of_their_own(awkward, stand_in_gpus):
    awkward.show_gpus(2)
    awkward.configure(gpu={"cdi_kind": stand_in_gpus.working})
    done = awkward.run("test", "--category=sgpu", "--sha", awkward.sha, "--jobs=3", "-i", "test_gpu_a", "test_gpu_b")
    before, one, other, _ = awkward.records()[0]["steps"]
    given = [re.findall(r"--device \S+=(\S+)", step["command"]) for step in (before, one, other)]
    assert given[0] == sorted(given[1] + given[2]) == ["GPU-0abc", "GPU-1abc"]
    started = [datetime.fromisoformat(step["started"]) for step in (one, other)]
    assert abs(started[0] - started[1]) < timedelta(seconds=min(one["duration"], other["duration"]))
    assert "\n2 | test_gpu_a.py::T::test_it PASSED" in done.stdout


def test_cancelling_stops_every_command(awkward):
    files = ("test_hang", "test_hang_too", "test_ok")
    with awkward.started(
        *TORCHREPRO, "test", "--category=cpu", *awkward.options, "--sha", awkward.sha, "--jobs=2", "-i", *files
    ) as run:
        wait_for(lambda: sum(b"hanging now" in log.read_bytes() for log in awkward.home.glob("runs/*/logs/*")) == 2)
        run.send_signal(signal.SIGTERM)
        assert run.wait(7) == 143
    (record,) = awkward.records()
    assert list(outcomes(record).values()) == ["cancelled", "cancelled", "not-run"]
    assert not awkward.containers(record)


def test_untrusted_code_touches_none_of_the_nightlys_caches_tags_or_toolchain(podman, new_machine, upstream):
    machine = new_machine(upstream.path)
    sha = upstream.commit({".ci/docker/requirements-ci.txt": "something-else\n"})
    assert machine.run("sanity", "--build", "--untrusted", "--sha", sha, "--json").json["untrusted"]
    assert "toolchain" not in outcomes(machine.records()[0])
    assert not list(machine.home.glob("cache/builds/*/"))
    assert "no sample image" in machine.run("sanity", "--sha", sha, code=2).stderr
    assert "never pushed" in machine.run("build", "--untrusted", "--push", code=2).stderr

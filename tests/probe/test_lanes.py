"""How many probes run at once, and a whole search that runs them so in real containers."""

import signal
from collections import Counter
from types import SimpleNamespace

import pytest

from knobs import answers, knob, other_native, other_python, python
from lab import TORCHREPRO, wait_for
from torchrepro.engine import facts
from torchrepro.engine.gpus import Gpu, Inventory
from torchrepro.model.plan import Needs
from torchrepro.probe import lanes

GB = 2**30
GPUS = tuple(Gpu(number, model) for number, model in enumerate(("H100", "A100", "H100", "H100")))


@pytest.mark.parametrize(
    ("host", "needs", "expected"),
    [
        ({}, {}, [(), (), (), ()]),
        ({"idle": 0}, {}, [()]),
        ({"idle": 0, "asked": 2}, {}, [(), ()]),
        ({"isolated": False, "asked": 2}, {}, [()]),
        ({}, {"memory": 30 * GB}, [(), ()]),
        ({}, {"max_gpus": 1}, [(0,), (2,), (3,)]),
        ({"unclaimed": 2}, {"max_gpus": 1}, [(0,), (2,)]),
        ({}, {"max_gpus": "all"}, [(0, 1, 2, 3)]),
    ],
)
def test_a_lane_takes_an_idle_core_memory_and_free_gpus_of_one_model(monkeypatch, host, needs, expected):
    host = SimpleNamespace(**{"idle": 4, "asked": None, "isolated": True, "unclaimed": 4} | host)
    monkeypatch.setattr(facts, "idle_cpus", lambda most: host.idle)
    monkeypatch.setattr(facts, "free_memory", lambda: 64 * GB)
    monkeypatch.setattr(lanes, "host_gpus", lambda context: Inventory(GPUS, GPUS))
    recorder = SimpleNamespace(
        record=SimpleNamespace(host=host),
        context=SimpleNamespace(options=SimpleNamespace(parallel=host.asked)),
        claim=lambda slots: slots[: host.unclaimed],
    )
    free = lanes.Lanes(recorder).free(Needs(timeout=1, **needs))
    assert [tuple(gpu.index for gpu in slot.gpus) for slot in free] == expected


@pytest.mark.parametrize(("idle_seconds", "expected"), [((0.1, 0.1), 2), ((0.0, 0.09), 1), ((0.01, 0.02), 0)])
def test_idle_cores_are_counted_as_they_are_now(monkeypatch, idle_seconds, expected):
    cores = [0.0, 0.0]

    def pass_time(seconds):
        cores[:] = map(sum, zip(cores, idle_seconds, strict=True))

    monkeypatch.setattr(facts, "time", SimpleNamespace(sleep=pass_time))
    monkeypatch.setattr(facts, "usable_cpus", lambda: 2)
    monkeypatch.setattr(facts.os, "sched_getaffinity", lambda pid: {0, 1}, raising=False)
    monkeypatch.setattr(facts.psutil, "cpu_times", lambda percpu: [SimpleNamespace(idle=idle) for idle in cores])
    assert facts.idle_cpus(4) == expected


def test_tests_share_imports_on_two_gpus_and_ctrl_c_stops_both_lanes(contained, stand_in_gpus):
    machine = contained.machine
    machine.show_gpus(2)
    machine.configure(gpu={"cdi_kind": stand_in_gpus.working})
    commits = contained.history(other_native(), python("a") | python("b") | python("c"), other_python())
    done = contained.bisect(commits, *map(knob, "abc"), "--category=sgpu", "--no-confirm")
    assert [found for _, found in answers(done, commits)] == [[2]] * 3
    (record,) = (record for record in machine.records() if record["category"] == "bisect")
    probes = [step for step in record["steps"] if step["kind"] == "tests"]
    assert Counter(step["name"] for step in probes).keys() == {knob("a")}
    assert (done.json["probes"], record["side_by_side"]) == (3 * len(probes) - 2, 2)
    for kind in ("gpu-count", "tests"):
        assert {gpu for step in record["steps"] if step["kind"] == kind for gpu in step["gpus"]} == {
            "GPU-0abc",
            "GPU-1abc",
        }

    check = "sh -c 'test ! -e torch/knob_a.py && echo sleeping && sleep 600'"
    with machine.started(
        *TORCHREPRO, "bisect", *machine.options, *contained.arguments(commits), "--command", check
    ) as it:
        wait_for(lambda: sum(log.read_bytes() == b"sleeping\n" for log in machine.home.glob("runs/*/logs/*")) == 2)
        it.send_signal(signal.SIGINT)
        it.wait(60)
    record = machine.records()[-1]
    outcomes = [step["outcome"] for step in record["steps"]]
    assert (record["conclusion"], outcomes) == ("cancelled", ["failed", "cancelled", "cancelled"])
    assert not machine.containers(record)

"""Answers reach the history whenever they arrive, and blame only what they were found for."""

from dataclasses import replace

import pytest

from direct import context_of
from lab import failed_ids
from torchrepro.answers.stored import push_answers, save_answers
from torchrepro.model.record import ImageIdentity
from torchrepro.model.run import Origin, Run
from torchrepro.registry.tag_index import INDEX_TAG
from torchrepro.store.runs import RunStore

ONE, TWO = "c1" * 20, "c2" * 20


def blamed(tests):
    return {name: (one["commit"], one["is_proved"]) for name, test in tests.items() if (one := test["culprit"])}


def test_an_answer_lasts_for_its_streak_until_the_next_answer(past):
    runs = past.write(lasting="pf-f", anew="pfpf", changed="pfff", withdrawn="pfff", unknown="pfff")
    assert blamed(past.read()) == {}
    past.answer(runs[1], dict.fromkeys(("lasting", "anew", "changed", "withdrawn"), ("culprit", ONE)))
    past.answer(runs[3], {"changed": ("suspect", TWO), "withdrawn": ("range", TWO)})
    assert blamed(past.read()) == {"lasting": (ONE, True), "changed": (TWO, False)}
    assert past.indexed == 0
    assert f"suspect {TWO[:12]} Break it http://127.0.0.1:9/pull/7" in past.done.stderr


def test_an_answer_is_unchecked_after_its_night_and_ends_where_a_rewrite_drops_its_commit(past, upstream, new_machine):
    past = replace(past, machine=new_machine(upstream.path))
    kept, dropped = upstream.commit(), upstream.commit()
    first = past.run(0, dict.fromkeys("ab", "failed"), sha=dropped)
    past.answer(first, {"a": ("culprit", kept), "b": ("culprit", dropped)})
    assert [test["culprit"]["checked"] for test in past.read().values()] == [True, True]
    upstream.git("reset", "--quiet", "--hard", kept)
    past.run(1, dict.fromkeys("ab", "failed"), sha=upstream.commit())
    tests = past.read()
    assert (blamed(tests), tests["a"]["culprit"]["checked"]) == ({"a": (kept, True)}, False)
    assert f"(proved on {first.record.started:%Y-%m-%d} and unchecked since)" in " ".join(past.done.stderr.split())


def test_an_answer_ends_at_another_error_and_at_a_skip(past):
    first = past.run(0, dict.fromkeys(("same", "other", "skipped"), ("failed", "Error: 1")))
    past.run(1, {"skipped": "skipped"})
    past.run(2, dict.fromkeys(("same", "skipped"), ("failed", "Error: 2")) | {"other": ("failed", "MemoryError")})
    past.answer(first, dict.fromkeys(("same", "other", "skipped"), ("culprit", ONE)))
    assert blamed(past.read()) == {"same": (ONE, True)}


def test_an_answer_ends_where_only_the_traceback_shows_another_error(past):
    def raising(error):
        return lambda _: {"details": f'Traceback (most recent call last):\n  File "x.py", line 1, in f\n{error}: no\n'}

    failed = {"a": ("failed", "Exception: Caused by sample input at index 0")}
    past.answer(past.run(0, failed, raising("KeyError")), {"a": ("culprit", ONE)})
    past.run(1, failed, raising("KeyError"))
    assert blamed(past.read()) == {"a": (ONE, True)}
    past.run(2, failed, raising("ValueError"))
    assert blamed(past.read()) == {}


def test_one_variants_culprit_is_not_anothers(past):
    run = past.run(
        0, {"gloo": "failed", "nccl": "failed"}, lambda name: {"id": "test/test_x.py::T::a", "variant": name}
    )
    past.answer(run, {"a nccl": ("culprit", ONE)})
    assert blamed(past.read()) == {"a nccl": (ONE, True)}


def test_failures_of_one_night_are_no_flakes_once_they_have_culprits(past):
    runs = past.write(proved="pfpfpp", half="pfpfpp", suspected="pfpfpp", unknown="pfpfpp")
    past.answer(runs[1], {"proved": ("culprit", ONE), "half": ("culprit", ONE), "suspected": ("suspect", ONE)})
    past.answer(runs[3], {"proved": ("culprit", TWO), "suspected": ("suspect", TWO)})
    found = {name: (test["flake_rate"], test["times_fixed"]) for name, test in past.read().items()}
    assert found == {"proved": (0, 2), "half": (0, 2), "suspected": (0.3333, 0), "unknown": (0.3333, 0)}
    assert "fixed twice" in past.done.stderr
    assert f"culprit {TWO[:12]}" in past.done.stderr


@pytest.mark.usefixtures("podman")
def test_real_nights_and_a_real_investigation(past, sample):
    machine = past.machine
    machine.env["GITHUB_EVENT_NAME"] = "schedule"
    machine.configure(categories={"cpu": {"critical": ["test_autograd"]}})
    machine.test(sample.nights[-2])
    (failure,) = failed_ids(machine.test(sample.nights[-1], code=1))
    machine.run("investigate", code=None)
    test = past.read()[failure.rpartition("::")[2]]
    assert (test["row"], test["failing_since"]) == ("pf", sample.nights[-1])
    assert blamed({failure: test}) == {failure: (sample.culprits[failure], True)}


def test_nights_and_late_answers_reach_another_host_through_the_registry(past, new_machine, quay):
    runner = replace(past, machine=new_machine(**quay.env))
    past.machine.env |= quay.env | {"TORCHREPRO_REGISTRY": quay.own}
    quay.cache_seconds = 0
    nights = enumerate(("passed", "failed", "flaky"))
    paths = [runner.run(night, {"a": status}, image=ImageIdentity(ref="")).path for night, status in nights]
    _, red, _ = runs = [Run.open(path, Origin.OWN) for path in paths]
    with context_of(runner.machine, registry=quay.own) as context:
        for run in runs:
            RunStore(context).publish(run)
        (deleted,) = [tag for tag in context.registry.tags if past.sha(2) in tag]
    quay.delete(quay.own, deleted)  # The index of tags still names it.
    quay.requests.clear()

    tests = past.read()
    assert (tests["a"]["row"], blamed(tests)) == ("pf", {})

    for night in (3, 4):  # The red night is no longer the last.
        past.run(night, {"a": "skipped"})
    assert blamed(past.read()) == {}
    with context_of(runner.machine, registry=quay.own) as context:
        save_answers(context, red, past.answers(red, {"a": ("culprit", ONE)}))
        push_answers(context, red)
    assert blamed(past.read()) == {"a": (ONE, True)}

    # Every failure has its culprit, so no answer is pulled again.
    quay.requests.clear()
    assert blamed(past.read()) == {"a": (ONE, True)}
    assert {path.rpartition("/")[2] for _, path in quay.requests if "/manifests/" in path} <= {INDEX_TAG}


@pytest.mark.usefixtures("podman")
def test_a_registry_that_does_not_answer_is_an_error_and_not_a_shorter_history(past):
    past.write(a="p")
    assert "--registry none" in past.machine.run("history", "--registry=127.0.0.1:9/test/x", code=3).stderr

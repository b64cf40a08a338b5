"""Answers reach the history whenever they arrive, and blame only what they were found for."""

import pytest

from direct import context_of
from lab import TORCHREPRO
from torchrepro.bisect.nights.stored import push_answers, save_answers
from torchrepro.model.run import Origin, Run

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


def test_one_variants_culprit_is_not_anothers(past):
    run = past.run(
        0, {"gloo": "failed", "nccl": "failed"}, lambda name: {"id": "test/test_x.py::T::a", "variant": name}
    )
    past.answer(run, {"a nccl": ("culprit", ONE)})
    assert blamed(past.read()) == {"a nccl": (ONE, True)}


def test_real_nights_and_late_answers_reach_another_host_through_the_registry(
    past, new_machine, sample, registry_server, repository
):
    runner = new_machine(sample.path, **registry_server.env, GITHUB_EVENT_NAME="schedule")
    nightly = ("nightly", "--categories=cpu", "--registry", repository, "--push")
    runner.run(*nightly, "--sha", sample.nights[-2])
    red = runner.run(*nightly, "--sha", sample.nights[-1], "--json", code=1).json["runs"][-1]
    past.machine.env |= registry_server.env
    failures = [failure["id"] for failure in red["failures"]]

    def tests():
        return {test["id"]: test for test in past.read("--registry", repository).values()}

    found = tests()
    assert [night["sha"] for night in past.found["nights"]] == list(sample.nights[-2:])
    failing = {name: (test["row"], test["failing_since"]) for name, test in found.items() if test["failing_since"]}
    assert failing == dict.fromkeys(sample.culprits, ("pf", sample.nights[-1]))
    assert found[sample.flaky_test]["flake_rate"] > 0
    assert runner.call(*TORCHREPRO, "history", "--json").json == past.found

    run = Run.open(runner.home / "runs" / red["id"], Origin.OWN)
    with context_of(runner, registry=repository) as context:
        save_answers(context, run, past.answers(run, {test: ("culprit", sample.culprits[test]) for test in failures}))
        push_answers(context, run)
    expected = {test: (commit, True) for test, commit in sample.culprits.items()}
    assert blamed(tests()) == expected

    # Every failure has its culprit, so nothing is pulled again.
    podman = past.machine.call("sh", "-c", "command -v podman").stdout.strip()
    past.machine.program("podman", f'echo "$@" >> {past.machine.path}/calls; exec {podman} "$@"')
    (past.machine.path / "calls").touch()
    assert (blamed(tests()), past.indexed) == (expected, 0)
    assert not any(f":{form}-" in (past.machine.path / "calls").read_text() for form in ("answers", "run"))


@pytest.mark.usefixtures("podman")
def test_a_registry_that_does_not_answer_is_an_error_and_not_a_shorter_history(past):
    past.write(a="p")
    assert "--registry none" in past.machine.run("history", "--registry=127.0.0.1:9/test/x", code=3).stderr

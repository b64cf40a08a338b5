"""What `investigate` makes of stored runs and answers, before it runs anything."""

import dataclasses
import json
import shutil
from functools import partial
from pathlib import Path

import pytest
from msgspec.structs import replace

from answers import CULPRIT, SUSPECT, answers_file, write_answers
from direct import context_of
from lab import ROOT
from records import write_run
from torchrepro.answers.stored import Blame, load_answers, push_answers
from torchrepro.model.plan import Needs
from torchrepro.model.run import Origin


@pytest.fixture
def add(machine, sample):
    def add(night, statuses, **fields):
        return write_run(machine.home / "runs", statuses, sample.nights[night], **fields)

    return add


def on_gpus(run):
    run.record.steps = [replace(step, needs=Needs(timeout=5, min_gpus=1, max_gpus=1)) for step in run.record.steps]
    run.save()
    return run


def blames_of(machine, run):
    with context_of(machine) as context:
        return [
            Blame.of(answer.finding)
            for answer in load_answers(context, dataclasses.replace(run, origin=Origin.OWN)).answers
        ]


def test_only_one_named_commit_is_a_blame(machine, add):
    verdicts = {"a": ("culprit", CULPRIT), "b": ("suspect", SUSPECT), "c": ("range", CULPRIT), "d": ("flaky",)}
    run = add(-1, dict.fromkeys(verdicts, "failed"))
    write_answers(machine, run, verdicts)
    assert blames_of(machine, run) == [
        Blame(CULPRIT.sha, CULPRIT.subject, 1234, CULPRIT.pull_request, is_proved=True),
        Blame(SUSPECT.sha, SUSPECT.subject, 77, SUSPECT.pull_request, is_proved=False),
        None,
        None,
    ]


def test_answers_of_format_1_stay_readable(machine, add):
    fixture = ROOT / "tests/fixtures/answers-format-1/answers.json"
    run = add(-1, {"a": "failed"})
    run.record.id = json.loads(fixture.read_bytes())["run"]
    answers_file(machine, run).parent.mkdir()
    shutil.copy(fixture, answers_file(machine, run))
    blames = blames_of(machine, run)
    assert [(blame.pull_request, blame.is_proved) for blame in blames] == [(1213, True), (1223, True)]


@pytest.mark.parametrize(
    ("content", "warning"),
    [('{"format": 1, "run": ', "cut off or damaged"), ('{"format": 2, "other": 1}', "Update torchrepro")],
)
def test_answers_that_cannot_be_read_give_a_warning_and_blame_nothing(machine, add, content, warning):
    add(-2, {"a": "passed"})
    run = on_gpus(add(-1, {"a": "failed"}))
    write_answers(machine, run, {"a": ("culprit", CULPRIT)})
    answers_file(machine, run).write_text(content)
    report = machine.run("report", "--json")
    assert warning in report.stderr
    assert "Culprit" not in Path(report.json["markdown"]).read_text()
    done = machine.run("investigate", "--json")
    assert (warning in done.stderr, done.json["results"][0]["verdict"]) == (True, "inconclusive")


def test_what_is_taken_up_and_what_a_host_without_a_gpu_leaves_open(machine, add):
    (machine.config / "known_failures.yml").write_text("sample: [{test: 'test_x::T::known', reason: Reported.}]")
    add(0, {"old": "failed", "missed": "passed", "rare": "passed", "known": "passed", "new": "passed"})
    first = on_gpus(add(1, {"old": "failed", "missed": "failed", "rare": "failed"}))
    on_gpus(add(2, {"old": "failed", "missed": "failed"}))
    last = on_gpus(add(3, dict.fromkeys(("old", "missed", "rare", "known", "new"), "failed")))
    done = machine.run("investigate", "--json")
    since = {result["test"].rpartition(":")[2]: result["since"] for result in done.json["results"]}
    assert since == {"new": last.record.id, "missed": first.record.id, "rare": first.record.id}
    assert all(result["unfinished"] and "need 1 GPU" in result["why_open"] for result in done.json["results"])
    assert "The failures of cpu stay open" in done.stderr
    assert "need 1 GPU" in Path(machine.inspect("report")["markdown"]).read_text()


def taken_up(machine):
    """Each result's commits, or None if it is still to be searched."""
    results = machine.inspect("investigate")["results"]
    return {one["test"].rpartition(":")[2]: None if one["unfinished"] else one["commits"] for one in results}


def test_an_answer_is_carried_only_while_nothing_speaks_against_it(machine, add):
    names = ("left_out", "skipped", "passed", "version", "chance", "coin")
    first = dict.fromkeys(names, "failed") | {"version": ("failed", "Error: not in 2.6.0a0+gitabc1234 (8658e1d8c)")}
    verdicts = dict.fromkeys(names, ("culprit", CULPRIT)) | {"chance": ("not-reproduced",), "coin": ("flaky",)}
    write_answers(machine, add(1, first), verdicts)
    add(2, {"skipped": "skipped", "passed": "passed"})
    on_gpus(add(3, first | {"version": ("failed", "Error: not in 2.6.0a0+gitfedcbaf (a1b2c3d4e)")}))
    assert taken_up(machine) == dict.fromkeys(names) | {"left_out": [CULPRIT.sha], "version": [CULPRIT.sha]}


def test_a_job_that_is_run_again_keeps_its_answers_and_one_commits_two_errors_are_one_break(machine, add):
    add(1, dict.fromkeys(("same", "other"), "passed"))
    first = add(2, {"same": "failed", "other": ("failed", "ValueError")}, group="actions-2")
    write_answers(machine, first, dict.fromkeys(("same", "other"), ("culprit", CULPRIT)))
    on_gpus(add(2, {"same": "failed", "other": ("failed", "KeyError")}, group="actions-2"))
    assert taken_up(machine) == {"same": [CULPRIT.sha], "other": None}
    on_gpus(add(2, {"other": ("failed", "OSError")}))
    assert [result["good"] for result in machine.inspect("investigate")["results"]] == [None]


def test_a_large_cause_hides_no_other_and_what_one_night_passed_over_is_taken_up_later(machine, add):
    statuses = {f"a{number}": ("failed", "ValueError") for number in range(1005)} | {"z": ("failed", "KeyError")}
    known = machine.config / "known_failures.yml"
    add(0, dict.fromkeys(statuses, "passed"))
    on_gpus(add(1, statuses))
    found = taken_up(machine)
    assert (len(found), "z" in found) == (1000, True)
    assert "T::z" in Path(machine.inspect("report")["markdown"]).read_text()
    known.write_text("sample: [{test: 'test_x::T::z', reason: Reported.}]")
    on_gpus(add(2, statuses))
    assert set(statuses) - set(taken_up(machine)) == {"z"}
    known.unlink()
    on_gpus(add(3, statuses))
    assert "z" in taken_up(machine)


def test_wrong_requests_are_refused_before_anything_runs(machine, add):
    refusal = partial(machine.run, code=2)
    assert "There is no build or test run" in refusal("investigate").stderr
    assert "Add --investigate" in refusal("nightly", "--max-time=1h").stderr
    run = add(-1, {"a": "failed"})
    assert "--push needs a registry" in refusal("investigate", "--push").stderr
    copy = shutil.copytree(run.path, machine.path / "copy")
    assert "cannot be pushed" in refusal("investigate", copy, "--push", "--registry=127.0.0.1:9/x").stderr
    add(-1, {"a": "failed"}, untrusted=True)
    assert "local edits or a pull request" in refusal("investigate").stderr
    assert not (machine.home / "answers").exists()


def test_an_answer_that_comes_late_reaches_the_nights_that_copied_it_while_it_was_open(machine, add):
    add(0, {"a": "passed"})
    first, second = on_gpus(add(1, {"a": "failed"})), on_gpus(add(2, {"a": "failed"}))
    assert taken_up(machine) == {"a": None}
    write_answers(machine, first, {"a": ("culprit", CULPRIT)})
    assert CULPRIT.sha[:12] in Path(machine.inspect("report", second.record.id)["markdown"]).read_text()
    on_gpus(add(3, {"a": "failed"}))
    assert taken_up(machine) == {"a": [CULPRIT.sha]}


def test_this_hosts_answers_and_the_registrys_add_up(machine, add, registry_server, repository):
    machine.env |= registry_server.env
    run = dataclasses.replace(add(-1, {"a": "failed", "b": "failed"}), origin=Origin.OWN)
    write_answers(machine, run, {"a": ("culprit", CULPRIT), "b": ("suspect", SUSPECT)})
    with context_of(machine, registry=repository) as context:
        push_answers(context, run)
        for own, verdicts in (({"b": ("flaky",)}, ["culprit", "flaky"]), ({"a": ("range",)}, ["culprit", "suspect"])):
            write_answers(machine, run, own)
            assert sorted(answer.finding.verdict for answer in load_answers(context, run).answers) == verdicts

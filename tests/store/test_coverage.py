"""A run answers only for what it covered, so a smaller one never hides a red one."""

from functools import partial

import pytest

from direct import context_of
from records import write_run
from torchrepro.model.record import PlannedJob, WorkflowRun
from torchrepro.store.baselines import baselines
from torchrepro.store.lookup import find_runs
from torchrepro.util.errors import Conclusion

SHA = "a" * 40
RED, GREEN = {"a": "failed"}, {"a": "passed"}
NIGHT = {"tier": "critical", "files": ("test_x", "test_y")}
SANITY = {"tier": "sanity", "files": ("test_y",)}


@pytest.fixture
def add(machine):
    return partial(write_run, machine.home / "runs")


@pytest.fixture
def found(machine):
    def find(name=SHA):
        with context_of(machine) as context:
            return {run.record.category: run.record.conclusion for run in find_runs(context, name)}

    return find


def attempt(number):
    return {"group": "actions-1", "workflow_run": WorkflowRun("Nightly", "url", "1", str(number))}


@pytest.mark.parametrize("where", [{}, {"group": "actions-1"}], ids=["by hand", "in one workflow run"])
@pytest.mark.parametrize(
    ("statuses", "fields", "conclusion"),
    [
        (GREEN, NIGHT, "success"),
        (GREEN, {"tier": "full", "files": ("test_x", "test_y", "test_z")}, "success"),
        (GREEN, SANITY, "failure"),
        (GREEN, {"tier": "sanity", "files": ("test_x -k quick", "test_y")}, "failure"),
        (GREEN, {"tier": "critical", "files": ("test_y", "test_z")}, "failure"),  # The config has changed.
        ({"a": "skipped", "b": "passed"}, NIGHT, "failure"),  # The test was disabled.
        ({}, NIGHT | {"conclusion": Conclusion.SKIPPED}, "failure"),  # The host had too few GPUs.
        ({}, SANITY | {"conclusion": Conclusion.ERROR}, "failure"),
        (GREEN, NIGHT | {"extra_env": ("A=1",)}, "failure"),
    ],
)
def test_a_red_run_is_replaced_only_by_one_that_covers_it(add, found, where, statuses, fields, conclusion):
    add(RED, **NIGHT, **where)
    add(statuses, **fields, **where)
    assert found() == found(where.get("group", SHA)) == {"cpu": conclusion}


def test_the_commands_see_the_red_night_behind_a_sanity_run(add, machine, sample):
    add(GREEN, sha=sample.nights[-2], **NIGHT)
    add(RED, sha=sample.nights[-1], **NIGHT)
    add({"b": "passed"}, sha=sample.nights[-1], **SANITY)
    assert machine.inspect("report", sample.nights[-1])["conclusion"] == "failure"
    estimates = machine.inspect("bisect", sample.nights[-1], "--dry-run")["estimates"]
    assert [estimate["test"] for estimate in estimates] == ["test/test_x.py::T::a"]


def test_a_run_of_one_category_hides_no_other(add, found):
    add(RED, category="inductor", group="actions-1", planned_jobs=(PlannedJob("sgpu"),))
    add(GREEN)
    assert found() == {"cpu": "success", "inductor": "failure", "sgpu": "error"}


def test_a_scheduled_run_hides_no_failure_and_gives_way_to_no_run_by_hand(add, found):
    add(GREEN, scheduled=True, **SANITY)
    add(RED, **NIGHT)
    assert found() == {"cpu": "failure"}
    add(GREEN, scheduled=True, **NIGHT)
    assert found() == {"cpu": "success"}
    add(RED, scheduled=True, **NIGHT)
    add(GREEN, **NIGHT)
    assert found() == {"cpu": "failure"}


def test_a_second_try_that_broke_down_leaves_the_failures_to_bisect(add, found):
    add(RED, **NIGHT)
    add({}, conclusion=Conclusion.CANCELLED, **NIGHT)
    assert found() == {"cpu": "failure"}


@pytest.mark.parametrize("ending", [Conclusion.CANCELLED, Conclusion.ERROR, Conclusion.SKIPPED])
def test_a_second_try_that_did_not_finish_leaves_a_green_night_green(add, found, ending):
    add(GREEN, **NIGHT)
    add({}, conclusion=ending, **NIGHT)
    assert (found(), found("last")) == ({"cpu": "success"}, {"cpu": ending})


@pytest.mark.parametrize(
    ("statuses", "fields"),
    [
        (RED, NIGHT),
        ({}, {"tier": "full", "files": ("test_x", "test_y", "test_z")}),
        ({}, NIGHT | {"scheduled": True}),
        ({}, NIGHT | {"group": "actions-1"}),
    ],
    ids=["saw a failure", "is wider", "is a night of its own", "is the same job again"],
)
def test_a_second_try_that_broke_down_answers_if_it_has_something_to_add(add, found, statuses, fields):
    if statuses:
        add(RED, **NIGHT)  # It is replaced, and so cannot speak for the last one.
    add(GREEN, group="actions-1", **NIGHT)
    add(statuses, conclusion=Conclusion.ERROR, **fields)
    assert found() == {"cpu": "error"}


@pytest.mark.parametrize(("statuses", "conclusion"), [(GREEN, "success"), (RED, "failure")])
def test_one_shard_that_is_run_again_does_not_answer_for_the_night(add, found, statuses, conclusion):
    add(statuses, **NIGHT)
    add(statuses, tier="critical", plan="again", shard=(1, 2))
    assert found() == {"cpu": conclusion}


def test_a_night_that_broke_down_is_not_answered_for_by_a_smaller_run(add, found):
    add({}, conclusion=Conclusion.ERROR, tier="full", steps=[], group="actions-1")
    add(GREEN, group="actions-1", **NIGHT)
    assert found() == found("last") == {"cpu": "error"}


@pytest.mark.parametrize("conclusion", [Conclusion.FAILURE, Conclusion.ERROR])
def test_another_commit_takes_over_a_workflow_run_only_in_a_later_attempt(add, found, conclusion):
    add(GREEN, conclusion=conclusion, **attempt(1))
    add(GREEN, sha="c" * 40, **attempt(1))
    assert found("actions-1") == {"cpu": conclusion}
    add(GREEN, sha="c" * 40, **attempt(2))
    assert (found("actions-1"), found()) == ({"cpu": "success"}, {"cpu": conclusion})


def test_the_shards_of_a_smaller_plan_replace_none_of_the_nights(add, found):
    for plan, tier, statuses in (("night", "critical", RED), ("quick", "sanity", GREEN)):
        for shard in (1, 2):
            add(statuses, plan=plan, tier=tier, files=(f"test_{plan}{shard}",), shard=(shard, 2), group="actions-1")
            assert plan == "night" or found("actions-1") == {"cpu": "failure"}


def test_smaller_runs_do_not_push_a_red_night_out_of_the_baselines(add, machine, sample):
    red = add(RED, sha=sample.nights[-2], **NIGHT)
    for _ in range(8):
        add({"b": "passed"}, sha=sample.nights[-2], **SANITY)
    with context_of(machine) as context:
        found = baselines(context, add(RED, sha=sample.nights[-1], **NIGHT))
        assert [run.record.id for run in found] == [red.record.id]


def test_a_red_run_of_other_tests_is_named_beside_the_one_that_answers(add, machine):
    replaced, other, last = (add(RED, filtered=True, files=(file,)) for file in ("test_y", "test_x", "test_y"))
    with context_of(machine) as context:
        (answer,) = find_runs(context, SHA)
    (note,) = answer.record.notes
    assert (answer.record.id, other.record.id in note, replaced.record.id in note) == (last.record.id, True, False)

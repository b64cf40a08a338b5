"""A group is green only if every job that it owed is there, whole."""

import shutil
from functools import partial

import pytest

from direct import context_of
from records import write_run
from torchrepro.model.listing import read_index
from torchrepro.model.record import PlannedJob
from torchrepro.model.run import new_run_id
from torchrepro.store.lookup import find_runs
from torchrepro.store.pending import write_pending
from torchrepro.util.errors import Conclusion, UsageError

PLANNED = (PlannedJob("cpu"), PlannedJob("inductor"))
SHA = "a" * 40


@pytest.fixture
def add(machine):
    return partial(write_run, machine.home / "runs")


@pytest.fixture
def night(add):
    """Adds the runs of one call, after an earlier night that was green."""
    for category in ("cpu", "inductor"):
        add({"a": "passed"}, sha="b" * 40, category=category, group="actions-1")
    call = new_run_id()

    def add_job(category, statuses=None, **fields):
        defaults = {"group": call, "call": call, "planned_jobs": PLANNED, **({} if statuses else {"steps": []})}
        return add(statuses or {}, category=category, **defaults | fields)

    add_job.id = call
    return add_job


@pytest.fixture
def found(machine):
    def find(name="last", category=None):
        with context_of(machine) as context:
            return {run.record.category: run.record.conclusion for run in find_runs(context, str(name), category)}

    return find


def test_a_night_that_ends_after_its_build_names_the_jobs_that_never_ran(night, found, machine, tmp_path):
    build = night("build")
    shutil.copytree(build.path, tmp_path / "records" / build.path.name)
    for name in ("last", night.id, SHA, tmp_path / "records"):
        assert found(name) == {"build": "success", "cpu": "error", "inductor": "error"}
        assert found(name, "inductor") == {"inductor": "error"}
    assert found(build.record.id) == found(build.path) == {"build": "success"}
    assert "inductor" in machine.run("report", "--fail-on-error", code=3).stdout


def test_a_killed_job_and_those_after_it_are_cancelled(night, found, machine):
    night("build")
    night("cpu", {"a": "passed"}, conclusion=Conclusion.RUNNING)
    assert found() == {"build": "success", "cpu": "cancelled", "inductor": "cancelled"}
    machine.run("report", "--fail-on-error", code=3)


def test_a_job_whose_process_lives_is_running(night, found, machine):
    with context_of(machine) as context:
        context.lease.note_run(night("cpu", {"a": "passed"}, conclusion=Conclusion.RUNNING).record.id)
        assert found() == {"cpu": "running", "inductor": "running"}


def test_a_failed_build_is_the_nights_result(night, found):
    night("build", conclusion=Conclusion.FAILURE)
    assert found() == {"build": "failure"}
    assert found("last", "cpu") == {"cpu": "error"}


@pytest.mark.parametrize(
    "lose", [lambda run: shutil.rmtree(run.path), lambda run: (run.path / "run.json").write_text("{")]
)
@pytest.mark.parametrize("red", ["cpu", "inductor"])
def test_losing_the_red_jobs_record_does_not_turn_the_night_green(night, found, lose, red):
    runs = {job.category: night(job.category, {"a": "failed" if job.category == red else "passed"}) for job in PLANNED}
    lose(runs[red])
    assert found()[red] == "error"


def test_an_older_run_never_answers_for_a_last_one_that_is_damaged(add, found):
    add({"a": "passed"})
    (add({"a": "failed"}).path / "run.json").write_text("")
    with pytest.raises(UsageError, match="It is the last run"):
        found()


def test_one_call_is_one_result_though_its_shards_join_other_groups(night, found):
    for shard in (1, 2):
        call = new_run_id()
        night("cpu", {f"a{shard}": "failed"}, shard=(shard, 2), group=f"shards-{'1' * 16}", call=call)
        night("inductor", {f"b{shard}": "passed"}, shard=(shard, 2), group=f"shards-{'2' * 16}", call=call)
    assert found() == {"cpu": "failure", "inductor": "success"}


@pytest.mark.parametrize("later", [{"filtered": True}, {"replay_of": new_run_id()}, {"edited": ("x.py",)}])
def test_a_quick_try_never_replaces_a_red_attempt(add, found, later):
    add({"a": "failed"}, group="actions-2")
    add({"b": "passed"}, group="actions-2", **later)
    assert found("actions-2") == {"cpu": "failure"}


def test_every_plan_of_a_workflow_is_due(add, found):
    for category in ("cpu", "inductor"):
        add({}, group="actions-2", category=category, purpose="plan")
    add({"a": "passed"}, group="actions-2")
    assert found("actions-2") == {"cpu": "success", "inductor": "error"}


def test_a_nightly_that_dies_before_its_first_record_is_the_last_run(night, found, machine, sample):
    machine.program("podman", "echo 'cannot clone' >&2; exit 125")
    machine.run("nightly", "--sha", "0000", code=2)
    with pytest.raises(UsageError, match="did not start"):
        found()
    machine.run("nightly", "--categories=cpu,inductor", code=3)
    assert found() == {"cpu": "error", "inductor": "error"}
    assert machine.inspect("triage")["no_longer_run"] == []
    assert "cannot clone" in machine.run("report", "--fail-on-error", code=3).stdout


def test_a_report_says_that_a_filtered_pass_is_not_the_commits(add, machine):
    add({"a": "passed"}, filtered=True)
    assert "Passed, but this run was narrowed" in machine.run("report").stdout
    document = machine.inspect("report")
    assert document["doubts"] == ["was narrowed by a filter"]
    assert "Passed, but this run was narrowed" in (machine.path / document["markdown"]).read_text()


@pytest.mark.parametrize("content", [None, b"", b"[1, 2", b'{"x": 5}'])
def test_the_records_have_the_last_word_over_their_index(add, machine, content):
    runs = [add({}) for _ in range(60)]
    with context_of(machine) as context:
        read_index(context.home)
        (index,) = (context.home.cache / "index").iterdir()
        if content is not None:
            index.write_bytes(content)
        shutil.rmtree(runs[0].path)
        runs[1].record.sha = "c" * 40
        runs[1].save()
        listings = list(read_index(context.home).values())
    assert [(listing.id, listing.sha) for listing in listings] == [
        (run.record.id, run.record.sha) for run in runs[:0:-1]
    ]


@pytest.mark.parametrize("file", ["run.json", "results.jsonl"])
def test_the_sum_of_shards_is_made_again_when_its_cache_is_damaged(add, machine, file):
    for shard, status in enumerate(("passed", "failed"), 1):
        add({f"a{shard}": status}, shard=(shard, 2), group="actions-2")
    with context_of(machine) as context:
        (find_runs(context, "last")[0].path / file).write_text("")
        assert [case.status for case in find_runs(context, "last")[0].results()] == ["passed", "failed"]


def test_a_workflows_plans_are_due_however_its_group_is_named(add, found):
    for category in ("cpu", "inductor"):
        add({}, group="actions-2", category=category, purpose="plan")
    add({"a": "passed"}, group="actions-2")
    assert found("last") == found(SHA) == {"cpu": "success", "inductor": "error"}


def test_the_first_attempts_tests_say_nothing_of_the_commit_that_a_second_attempt_built(add, found):
    for category, statuses in (("build", {}), ("cpu", {"a": "passed"})):
        add(statuses, group="actions-2", category=category, call=new_run_id(), **({} if statuses else {"steps": []}))
    add({}, group="actions-2", category="build", steps=[], sha="c" * 40, call=new_run_id())
    assert found("actions-2") == found("last") == {"build": "success", "cpu": "error"}
    assert found(SHA) == {"build": "success", "cpu": "success"}
    add({}, group="actions-2", purpose="plan", sha="c" * 40)
    assert found("actions-2", "cpu") == {"cpu": "error"}


def test_a_filtered_failure_counts_against_its_own_call(night, found):
    night("cpu", {"a": "failed"}, filtered=True, planned_jobs=())
    night("cpu", {"b": "passed"}, planned_jobs=())
    assert found() == {"cpu": "failure"}


def test_a_cell_that_never_ran_is_not_answered_for_by_an_older_run(night, found):
    night(
        "cpu", {"a": "passed"}, platform="cuda", planned_jobs=(PlannedJob("cpu", "cuda"), PlannedJob("cpu", "sample"))
    )
    assert found() == found("last", "cpu") == {"cpu": "error"}


def test_last_is_never_what_this_call_has_yet_to_do(night, machine):
    with context_of(machine) as context:
        context.workspace.planned_jobs += PLANNED
        write_pending(context)
        assert find_runs(context, "last", "cpu")[0].record.group == "actions-1"
        night("cpu", {"a": "passed"}, call=context.call, group=context.call)
        assert find_runs(context, "last", "inductor")[0].record.group == "actions-1"


@pytest.mark.parametrize(("order", "kept"), [(1, 300), (-1, 300), (1, 0)])
def test_a_damaged_record_keeps_its_group_and_its_commit_from_reading_as_green(add, found, order, kept):
    jobs = [("inductor", "passed"), ("cpu", "failed")][::order]
    runs = {category: add({"a": status}, group="actions-2", category=category) for category, status in jobs}
    file = runs["cpu"].path / "run.json"
    file.write_text(file.read_text()[:kept])
    for name in ("last", "actions-2", SHA):
        with pytest.raises(UsageError, match=runs["cpu"].record.id):
            found(name)
    add({"a": "passed"}, sha="c" * 40)
    assert found() == found("c" * 40) == {"cpu": "success"}


def test_a_commit_is_answered_for_by_its_own_run_in_a_call_of_several_commits(night, found):
    night("cpu", {"a": "failed"}, planned_jobs=())
    night("cpu", {"a": "passed"}, planned_jobs=(), sha="c" * 40)
    assert (found("last"), found(SHA), found("c" * 40)) == ({"cpu": "failure"}, {"cpu": "failure"}, {"cpu": "success"})

"""Triage, history, issues, bisect and streaks agree on how a test or a file did in a run."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from direct import context_of
from records import write_run
from torchrepro.answers.streaks import streaks_of
from torchrepro.bisect.driver import recorded_tallies
from torchrepro.bisect.questions import last_before
from torchrepro.history.index import with_index
from torchrepro.history.packed import STATUSES
from torchrepro.history.query import index_path, read_history
from torchrepro.model.notes import Note, NoteKind
from torchrepro.model.record import Counts
from torchrepro.probe.trials import Target, read_trial
from torchrepro.publish.issues.body import mark_of
from torchrepro.publish.issues.progress import JobEvidence
from torchrepro.report.digest import BrokenTest
from torchrepro.results.cases import Results
from torchrepro.results.status import results_in
from torchrepro.triage.timeline import Timeline
from torchrepro.triage.triage import triage

FILE = "test/test_x.py"
CASE = f"{FILE}::T::a"
RED = {"a": ("failed", "ImportError: no")}


@dataclass
class Night:
    statuses: dict[str, str]
    step: dict = field(default_factory=dict)
    ids: dict[str, str] = field(default_factory=dict)  # For cases that need another id than their name gives.


@pytest.fixture
def write(machine, sample):
    def write(number, night):
        run = write_run(machine.home / "runs", night.statuses, sample.nights[number], scheduled=True)
        cases = [replace(case, id=night.ids.get(case.id.rpartition("::")[2], case.id)) for case in run.results()]
        (run.path / "results.jsonl").unlink()
        run.add_results(cases)
        run.record.failures = [case for case in cases if case.status == "failed"]
        run.record.steps[0] = replace(run.record.steps[0], **night.step)
        run.save()
        return run

    return write


def history_of(context, test):
    def read(index):
        history = read_history(context, index, 90, None, [])
        kinds = history.worst(100).items()
        return next((kind, row.trend) for kind, rows in kinds for row in rows if row.id == test)

    return with_index(index_path(context), context.progress, read)


PASSING, MIXED = {"a": "passed", "b": "passed"}, {"a": "passed", "b": "failed"}
NARROWED = {"argv": ("python", "-k", "a")}
ALL_SKIPPED = {"outcome": "empty", "counts": Counts(skipped=1)}
ELSEWHERE = {"b": "test/test_y.py::T::b"}  # A run that executed nothing is no baseline.
IN_A_SUITE = "suite/t/test_y.py"
SUITE = {"external": True, "test": "t"}
NIGHTS = {
    "its cases pass": (FILE, Night(PASSING), "passed"),
    "a case is flaky": (FILE, Night({"a": "flaky"}), "passed"),
    "a case fails": (FILE, Night(MIXED), "cases-failed"),
    "every case fails": (FILE, Night({"b": "failed"}), "cases-failed"),
    "every case is skipped": (FILE, Night({"a": "skipped", "b": "passed"}, ALL_SKIPPED, ELSEWHERE), "skipped"),
    "it is narrowed": (FILE, Night(PASSING, NARROWED), "not-run"),
    "it times out in a case": (FILE, Night(MIXED, {"outcome": "timed-out"}), "not-run"),
    "cases leave no result": (FILE, Night(MIXED, {"unreported": 3}), "not-run"),
    "a failed case hides a crash at exit": (FILE, Night(MIXED, {"message": "A test process ended."}), "not-run"),
    "one step runs its folder": (IN_A_SUITE, Night(MIXED, SUITE, {"a": f"{IN_A_SUITE}::test_a"}), "passed"),
    "a case fails, then passes in another step": (
        CASE,
        Night(RED | {"again": "passed"}, ids={"again": CASE}),
        "failed",
    ),
}


@pytest.mark.parametrize(("test", "night", "status"), NIGHTS.values(), ids=NIGHTS)
def test_everything_agrees_on_the_night_after_a_failure(machine, write, test, night, status):
    broken = Night(RED, ids={"a": test})
    first, between = write(0, broken), write(1, night)
    is_passed, is_over = status == "passed", status in ("passed", "cases-failed")
    with context_of(machine) as context:
        assert [entry.id for entry in triage(context, between, None, False).fixed] == [test] * is_passed
        assert (mark_of(test) in JobEvidence(context, between, {}).passed({})) == is_passed
        kind, trend = history_of(context, test)
        assert (STATUSES[trend.row[-1]], kind == "fixed", kind == "failing") == (status, is_passed, not is_over)

    again = write(2, broken)
    with context_of(machine) as context:
        found = triage(context, again, None, False)
        (entry,) = found.new if is_over else found.still_failing
        assert entry.history[0].status == status
        assert history_of(context, test)[1].failing_since == (2 if is_over else 0)
        good_ends = last_before(context, again, {test: again.record.failures[0]})
        assert [run.record.id for run in good_ends.values()] == [between.record.id] * is_over
        assert recorded_tallies(context, again, {test})[test][0].good == is_over
        # A culprit is not carried past a skip either, as the test may have been fixed and broken in between.
        since = again if is_over or status == "skipped" else first
        assert streaks_of(context, again)[test].first.record.id == since.record.id


@pytest.mark.parametrize("name", ["its cases pass", "a case fails", "it times out in a case", "cases leave no result"])
def test_a_probe_of_a_file_is_good_once_its_own_failure_is_over(write, name):
    _, night, status = NIGHTS[name]
    run = write(0, night)
    step, results = run.record.steps[0], Results(0, {case.key: case for case in run.results()})
    trial = read_trial(Target(FILE, step.planned(), expected="ImportError: no"), step, results)
    assert (trial.result == "passed") == (status != "not-run")


def test_a_file_that_failed_under_a_filter_is_fixed_under_the_same_one(machine, write):
    red, green = write(0, Night(RED, NARROWED, {"a": FILE})), write(1, Night(PASSING, NARROWED))
    assert (results_in(green, {FILE}), results_in(green, {FILE}, failed_in=red)[FILE].status) == ({}, "passed")


@pytest.mark.parametrize(("then", "now", "is_fixed"), [("a", "a", True), ("a", "", True), ("a", "b", False)])
def test_everything_agrees_on_a_file_that_failed_under_a_filter(machine, write, then, now, is_fixed):
    red = write(0, Night(RED, {"argv": ("python", "-k", then)}, {"a": FILE}))
    green = write(1, Night(PASSING, {"argv": ("python", "-k", now)}))
    broken = BrokenTest(red, SimpleNamespace(key=FILE, finding=SimpleNamespace(command="", reproduce="", message="")))
    with context_of(machine) as context:
        assert bool(triage(context, green, None, False).fixed) == is_fixed
        assert history_of(context, FILE)[0] == ("fixed" if is_fixed else "failing")
        tracked = JobEvidence(context, red, {}).applied_to("", None, [broken])
        assert JobEvidence(context, green, {}).applied_to("", tracked, []).is_failing != is_fixed


def test_a_replay_that_lacks_a_shard_fixes_no_file(machine, write):
    write(0, Night(RED, ids={"a": FILE}))
    replay = write(1, Night(PASSING))
    replay.record.add_differences([Note("shards: 1 of that run's 2 left no record", NoteKind.MISSING_SHARDS)])
    with context_of(machine) as context:
        assert triage(context, replay, None, False).fixed == []


def test_a_timeline_opens_each_night_once_and_none_that_is_not_needed(write):
    nights, opened = [write(0, Night({"b": "passed"})), write(1, Night(PASSING)), write(2, Night(PASSING))], []
    timeline = Timeline(nights[0], (opened.append(night) or night for night in nights))
    for _ in range(2):
        waiting = {CASE}
        for _, results in timeline.follow(waiting):
            waiting.difference_update(results)
    assert opened == nights[:2]
    assert list(timeline.nights(depth=None)) == opened == nights

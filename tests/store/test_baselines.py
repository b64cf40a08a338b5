"""Which earlier run a run is compared with."""

from functools import partial

import pytest

from direct import context_of
from records import write_run
from torchrepro.model.record import UNKNOWN_COMMIT, ImageIdentity
from torchrepro.options.runs import CaseOptions
from torchrepro.repro.cases import chosen_cases
from torchrepro.store.baselines import baselines, runs_of_ancestors, runs_of_other_commits
from torchrepro.triage.triage import tests_that_are as keys_of_kind


@pytest.fixture
def add(machine):
    return partial(write_run, machine.home / "runs")


@pytest.fixture
def baselines_of(machine):
    def find(run, **options):
        with context_of(machine, **options) as context:
            found = [baseline.record.id for baseline in baselines(context, run)]
            find.warnings = "\n".join(context.progress.warnings)
            return found

    return find


def test_the_nearest_ancestor_comes_first_whenever_it_was_tested(add, baselines_of, sample):
    yesterday = add({"a": "failed"}, sha=sample.nights[-2])
    tonight = add({"a": "failed"}, sha=sample.nights[-1])
    old = add({"a": "passed"}, sha=sample.nights[0])
    assert baselines_of(tonight) == [yesterday.record.id, old.record.id]
    assert baselines_of(yesterday) == [old.record.id]
    assert baselines_of(old) == []


def test_a_private_fix_from_another_upstream_is_no_baseline(add, baselines_of, sample, upstream):
    red = add({"a": "failed"}, sha=sample.nights[-2])
    add({"a": "passed"}, sha=upstream.commit(), upstream=str(upstream.path))
    assert baselines_of(add({"a": "failed"}, sha=sample.nights[-1])) == [red.record.id]


@pytest.mark.parametrize(
    "fields",
    [
        {"category": "sgpu"},
        {"platform": "cuda"},
        {"suite": "rccl"},
        {"purpose": "repro"},
        {"edited": ("torch/x.py",)},
        {"untrusted": True},
        {"sha_unverified": True},
        {"replay_of": "20260101-000000-00000000"},
        {"filtered": True},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_only_a_run_that_stands_for_its_commit_is_a_baseline(add, baselines_of, sample, fields):
    add({"a": "passed"}, sha=sample.nights[-2], **fields)
    assert baselines_of(add({"a": "failed"}, sha=sample.nights[-1])) == []


def test_a_run_that_executed_nothing_is_no_baseline(add, baselines_of, sample):
    add({"a": "skipped"}, sha=sample.nights[-2])
    assert baselines_of(add({"a": "failed"}, sha=sample.nights[-1])) == []


@pytest.mark.parametrize("doubt", ["filtered", "sha_unverified"])
def test_a_narrowed_or_asserted_run_is_compared_with_its_like(add, baselines_of, sample, doubt):
    like = add({"a": "passed"}, sha=sample.nights[-2], **{doubt: True})
    assert baselines_of(add({"a": "failed"}, sha=sample.nights[-1], **{doubt: True})) == [like.record.id]


def test_testing_a_commit_twice_leaves_its_failures_new(add, baselines_of, sample):
    green = add({"a": "passed"}, sha=sample.nights[-2])
    for toolchain in ("one", "one", "other"):
        red = add(
            {"a": "failed"}, sha=sample.nights[-1], image=ImageIdentity(ref="x", id="1" * 64, toolchain=toolchain)
        )
        assert baselines_of(red) == [green.record.id]


def test_two_nights_of_one_commit_are_compared_when_a_new_toolchain_broke_a_test(add, baselines_of):
    old, new = (ImageIdentity(ref="x", id="1" * 64, toolchain=name) for name in "ab")
    green = add({"a": "passed"}, image=old)
    assert baselines_of(add({"a": "failed"}, image=new)) == [green.record.id]


def test_edits_are_compared_with_their_own_commit(add, baselines_of):
    plain = add({"a": "failed"})
    assert baselines_of(add({"a": "passed"}, edited=("torch/x.py",))) == [plain.record.id]


def test_without_git_the_earlier_runs_of_the_same_upstream_have_to_do(add, baselines_of, tmp_path):
    ours = add({"a": "passed"}, sha="1" * 40, upstream="ours")
    add({"a": "passed"}, sha="2" * 40, upstream="theirs")
    add({"a": "failed"}, sha="3" * 40, upstream="ours")
    tonight = add({"a": "failed"}, sha="3" * 40, upstream="ours")
    add({"a": "passed"}, sha="4" * 40, upstream="ours")
    assert baselines_of(tonight, upstream=str(tmp_path / "gone")) == [ours.record.id]


def test_runs_of_unknown_commits_are_compared_in_their_order(add, baselines_of):
    first = add({"a": "passed"}, sha=UNKNOWN_COMMIT, sha_unverified=True)
    assert baselines_of(add({"a": "failed"}, sha=UNKNOWN_COMMIT, sha_unverified=True)) == [first.record.id]


@pytest.mark.parametrize("file", ["results.jsonl", "run.json"])
@pytest.mark.parametrize("content", [b"", b'{"id": "test/te', b"\xff\x00\n" * 9])
def test_a_damaged_baseline_is_passed_over_with_a_warning(add, baselines_of, sample, file, content):
    sound = add({"a": "passed"}, sha=sample.nights[0])
    damaged = add({"a": "passed"}, sha=sample.nights[-2])
    (damaged.path / file).write_bytes(content)
    assert baselines_of(add({"a": "failed"}, sha=sample.nights[-1])) == [sound.record.id]
    assert damaged.record.id in baselines_of.warnings


def test_a_commits_own_runs_never_change_what_is_planned_for_it(add, machine, sample):
    before = add({"a": "passed"}, sha=sample.nights[-2])
    add({"a": "failed"}, sha=sample.nights[-1], shard=(1, 2))
    with context_of(machine) as context:
        for find in (runs_of_ancestors, runs_of_other_commits):
            assert [run.record.id for run in find(context, "cpu", sample.nights[-1])] == [before.record.id]


def test_one_new_failure_is_found_behind_more_old_ones_than_a_record_lists(add, machine, sample):
    old = {f"old_{number}": "failed" for number in range(1200)}
    add(old | {"fresh": "passed"}, sha=sample.nights[-2])
    tonight = add(old | {"fresh": "failed"}, sha=sample.nights[-1])
    with context_of(machine) as context:
        assert len(chosen_cases(context, tonight, CaseOptions())) == 1201
        assert len(keys_of_kind(context, tonight, "still_failing")) == 1200
    estimates = machine.inspect("bisect", "last", "--dry-run")["estimates"]
    assert [estimate["test"] for estimate in estimates] == ["test/test_x.py::T::fresh"]

"""What a run's steps add up to. Success has to be proved."""

from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from records import write_run
from torchrepro.model.plan import Needs
from torchrepro.model.record import Counts, Outcome, StepRecord
from torchrepro.runner.conclusion import conclude
from torchrepro.runner.outcomes import outside_cause

COUNTS = {"passed": Counts(passed=2), "failed": Counts(passed=1, failed=1), "timed-out": Counts(failed=1)}


def step(outcome, name="test_x", **fields):
    defaults = {
        "kind": "tests",
        "test": name.split()[0],
        "argv": ("x", "--shard") if "(" in name else ("x",),
        "counts": COUNTS.get(outcome, Counts()),
    }
    return StepRecord(name=name, image="i", needs=Needs(timeout=9), outcome=outcome, **defaults | fields)


@pytest.fixture(scope="module")
def concluded(tmp_path_factory):
    blank = write_run(tmp_path_factory.mktemp("runs"), {}).record

    def of(*steps, **fields):
        counts = sum((own.counts for own in steps), Counts())
        return conclude(replace(blank, steps=list(steps), counts=counts, **fields))[0]

    return of


@given(outcomes=st.lists(st.sampled_from([name for name in get_args(Outcome) if name != "retried"]), max_size=5))
def test_success_means_that_every_step_ended_well_and_a_case_executed(concluded, outcomes):
    is_proved = set(outcomes) <= {"passed", "empty"} and "passed" in outcomes
    assert (concluded(*map(step, outcomes)) == "success") == is_proved


@pytest.mark.parametrize(
    ("outcomes", "conclusion"),
    [
        (["passed", "failed"], "failure"),
        (["passed", "timed-out"], "failure"),
        (["failed", "killed"], "error"),
        (["failed", "not-run"], "error"),
        (["empty"], "skipped"),
        ([], "skipped"),
    ],
)
def test_the_hosts_faults_outrank_the_tests(concluded, outcomes, conclusion):
    assert concluded(*map(step, outcomes)) == conclusion


def test_a_critical_file_must_execute_a_case_in_one_of_its_parts(concluded):
    empty, full = step("empty", "test_y (1/2)", must_execute=True), step("passed", "test_y (2/2)", must_execute=True)
    assert concluded(step("passed"), empty) == "error"
    assert concluded(empty, full) == "success"
    assert concluded(step("passed"), empty, shard=(1, 2)) == "success"  # The other shard may have the other part.
    assert concluded(step("passed"), absent=("test_gone",)) == "error"


def test_only_a_real_build_succeeds_without_a_case(concluded):
    assert concluded(step("passed", "verify", kind="verify", counts=Counts()), category="build") == "success"
    assert concluded(step("empty"), category="build") == "skipped"


@pytest.mark.parametrize(("code", "outcome"), [(137, "killed"), (143, "killed"), (139, None), (1, None), (None, None)])
def test_a_signal_that_we_did_not_send_says_nothing_of_pytorch(code, outcome):
    verdict = outside_cause(step("running"), code, None, 2**30)
    assert (verdict and verdict.outcome) == outcome

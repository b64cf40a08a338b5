"""From a list of files to steps, and from those to shards."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchrepro.config.loader import load_config
from torchrepro.options.workspace import WorkspaceOptions
from torchrepro.testing.plan import Planner
from torchrepro.testing.shards import fingerprint, part_of, with_estimates

CONFIG = load_config("sample")


def plan(*files, category="cpu", keyword=None, unknown=(), durations=None, keywords=None, **options):
    planner = Planner(CONFIG, CONFIG.category(category), WorkspaceOptions(**options), "image", keyword)
    return planner.tests(files, unknown, durations or {}, keywords)


def test_only_an_unfiltered_critical_file_has_to_execute_a_case():
    assert [step.must_execute for step in plan("test_nn", "test_other").steps] == [True, False]
    assert not plan("test_nn", keyword="conv").steps[0].must_execute


def test_a_critical_file_that_the_commit_lacks_is_noted_unless_a_filter_excuses_it():
    assert plan("test_torch", unknown=("test_nn", "test_other")).absent == ("test_nn",)
    assert plan("test_torch", unknown=("test_nn",), keyword="add").absent == ()


def test_the_users_filter_and_the_selections_both_apply():
    (step,) = plan("test_ops", keyword="a or b", keywords={"test_ops": "add"}).steps
    assert step.argv[step.argv.index("-k") + 1] == "(a or b) and (add)"


def test_a_file_that_would_take_over_half_its_timeout_runs_in_parts():
    parts = plan("test_nn", durations={"test_nn": 3000}, timeout=2000)
    assert [step.name for step in parts.steps] == ["test_nn (1/3)", "test_nn (2/3)", "test_nn (3/3)"]
    assert b'"test_nn": 3000' in parts.inputs["test-times.json"]
    assert len(plan("test_nn", durations={"test_nn": 3000}, timeout=2000, keyword="conv").steps) == 1


def test_the_options_limits_come_before_the_configs():
    needs = plan("test_nn", timeout=7, memory=2**30).steps[0].needs
    assert (needs.timeout, needs.memory) == (7, 2**30)
    assert plan("test_nn").steps[0].needs.timeout == CONFIG.category("cpu").timeout


@pytest.mark.parametrize(("category", "kinds"), [("cpu", ["tests"]), ("sgpu", ["gpu-count", "tests", "gpu-count"])])
def test_gpus_are_counted_before_and_after_the_tests(category, kinds):
    assert [step.kind for step in plan("test_torch", category=category).steps] == kinds


@given(st.lists(st.floats(0, 20_000), max_size=12), st.integers(1, 5))
def test_the_shards_cover_the_plan_exactly_once_and_each_counts_its_gpus(seconds, count):
    durations = {f"test_{number}": duration for number, duration in enumerate(seconds)}
    whole = with_estimates(plan(*durations, category="sgpu", durations=durations), durations)
    parts = [part_of(whole, (number + 1, count)) for number in range(count)]
    tests = [step.name for part in parts for step in part.steps if step.kind == "tests"]
    assert sorted(tests) == sorted(step.name for step in whole.steps if step.kind == "tests")
    assert all(part.steps[0].kind == part.steps[-1].kind == "gpu-count" for part in parts if part.steps)


def test_plans_that_would_be_divided_differently_have_different_fingerprints():
    files = plan("test_a", "test_b")
    variants = [with_estimates(files, {"test_a": 1, "test_b": seconds}) for seconds in (1, 9)]
    variants.append(with_estimates(plan("test_a", "test_b", keyword="x"), {"test_a": 1, "test_b": 1}))
    assert len(set(map(fingerprint, variants))) == 3

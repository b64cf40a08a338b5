import re

import pytest

from lab import Machine, case_file, failed_ids

AUTOGRAD = "test/test_autograd.py::TestAutograd::test_grad_accumulates"


def verdicts(document):
    return {result["test"].rpartition("::")[2]: result["verdict"] for result in document["results"]}


@pytest.fixture(scope="module")
def red(podman, sample, tmp_path_factory):
    """A machine with one failed run. A repro never becomes its last run, so the tests can share it."""
    machine = Machine(tmp_path_factory.mktemp("red") / "machine", sample.path)
    machine.record = machine.test(sample.nights[-1], "-i", "test_autograd", "test_nn", code=1)
    return machine


@pytest.fixture
def sources(upstream, sample):
    upstream.git("reset", "--quiet", "--hard", sample.nights[-1])
    return upstream


def test_failed_cases_run_directly_and_once(red):
    document = red.inspect("repro", code=1)
    assert set(verdicts(document).values()) == {"reproduced"}
    assert [step["counts"] for step in document["runs"][0]["steps"]] == [
        {"passed": 0, "failed": 1, "skipped": 0, "flaky": 0}
    ] * 2
    assert "run_test.py" not in str(document["runs"][0]["steps"])


@pytest.mark.parametrize(
    "name",
    [
        "test_autograd::TestAutograd::test_grad_accumulates",
        "X=1 python test/test_autograd.py TestAutograd.test_grad_accumulates",
    ],
)
def test_one_test_by_any_of_its_names(red, name):
    (result,) = red.inspect("repro", "last", "--test", name, "--repeat=2", code=1)["results"]
    assert (result["test"], result["alone"]) == (AUTOGRAD, {"runs": 2, "failures": 2})


def test_a_test_that_is_not_there_is_never_a_pass(red):
    assert verdicts(red.inspect("repro", "--test", "test_nn::TestNN::test_tpyo", code=4)) == {"test_tpyo": "not-run"}
    assert "Did you mean 'test/test_nn.py'?" in red.run("repro", "--test", "test_n::A::b", code=2).stderr


def test_full_runs_the_recorded_commands(red):
    document = red.inspect("repro", "--full", code=1)
    assert [step["argv"] for step in document["runs"][0]["steps"]] == [step["argv"] for step in red.record["steps"]]
    assert set(verdicts(document).values()) == {"reproduced"}


def test_a_test_that_fails_only_with_its_file_is_order_dependent(awkward):
    record = awkward.test(awkward.sha, "-i", "test_order")
    assert [test["id"] for test in awkward.inspect("triage")["possibly_order_dependent"]] == [record["flaky"][0]["id"]]
    assert awkward.inspect("repro", code=4)["results"] == []
    (result,) = awkward.inspect("repro", "--flaky", code=1)["results"]
    assert (result["verdict"], result["alone"]["failures"], result["with_file"]["failures"]) == (
        "order-dependent",
        0,
        1,
    )


def test_an_intermittent_test_is_flaky_with_its_counts(awkward):
    awkward.test(awkward.sha, "-i", "test_coin", code=1)
    (result,) = awkward.inspect("repro", "--repeat=4", code=1)["results"]
    assert (result["verdict"], result["alone"]) == ("flaky", {"runs": 4, "failures": 2})


def test_crashes_backends_and_import_errors_are_reproduced(awkward):
    record = awkward.test(
        awkward.sha, "-i", "test_segfault", "distributed/test_distributed_spawn", "test_unimportable", code=1
    )
    results = awkward.inspect("repro", code=1)["results"]
    assert [(result["test"], result["verdict"]) for result in results] == [
        (id, "reproduced") for id in failed_ids(record)
    ]
    assert results[1]["variant"].startswith("gloo")


def test_edits_are_tried_without_a_compile_and_leave_nothing_behind(red, sources, sample):
    sources.git("revert", "--no-commit", *sample.culprits.values())
    images = red.podman("images", "--quiet", "--filter=label=torchrepro.kind=overlay").split()
    done = red.run("repro", "--src", sources.path, "--native-edits=skip", "--json", code=1)
    assert verdicts(done.json) == {"test_grad_accumulates": "not-reproduced", "test_softmax_large_logits": "reproduced"}
    assert re.search(r"need a compile, and were not applied: aten/\S+SoftMax.cpp", done.stderr)
    overlay = done.json["runs"][0]["steps"][0]["image"]
    assert overlay not in (red.record["image"]["id"], *images)
    red.call("podman", "image", "exists", overlay, code=1)


def test_an_edit_that_changes_the_error_is_failing_differently(red, tmp_path):
    (tmp_path / "edits/test").mkdir(parents=True)
    body = case_file("def test_grad_accumulates(self): raise KeyError('other')").replace(
        "class T(", "class TestAutograd("
    )
    (tmp_path / "edits/test/test_autograd.py").write_text(body)
    document = red.inspect("repro", "--test", AUTOGRAD, "--src", tmp_path / "edits", code=1)
    assert verdicts(document) == {"test_grad_accumulates": "failing-differently"}


@pytest.mark.parametrize("engine", ["podman", "host"])
def test_new_and_deleted_files_reach_a_test_run_and_not_the_image(podman, machine, sources, sample, engine):
    sha = sample.nights[-1]
    machine.run("build", "--sha", sha, "--engine", engine)
    (sources.path / "torch/extra.py").write_text("VALUE = 7\n")
    (sources.path / "test/test_nn.py").unlink()
    body = "def test_it(self): self.assertEqual((torch.extra.VALUE, os.path.exists('test_nn.py')), (7, False))"
    (sources.path / "test/test_new.py").write_text(case_file(body, "os, torch.extra"))
    record = machine.test(sha, "--engine", engine, "--src", sources.path, "-i", "test_new")
    assert record["edited"] == ["test/test_new.py", "test/test_nn.py", "torch/extra.py"]
    assert machine.test(sha, "--engine", engine, "-i", "test_nn", code=1)["counts"]["passed"] == 4


def test_the_shell_has_the_failing_command_ready(red):
    before = red.records()
    done = red.run("shell", input=b"repro; echo ended with $? in $PWD; exit 7\n", code=7)
    assert "test_grad_accumulates FAILED" in done.stdout
    assert "ended with 1 in /pytorch/test" in done.stdout
    assert red.records() == before

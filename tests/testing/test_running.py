"""Ordinary runs on the sample, in real podman."""

import json
import subprocess
from pathlib import Path

import pytest

from lab import INVOKE, NOX, ROOT, failed_ids, outcomes

pytestmark = pytest.mark.usefixtures("podman")


def test_the_red_night_is_the_default_commit_and_its_record_is_complete(machine, sample):
    record = machine.run("test", "--category", "cpu", "--json", code=1).json
    assert (record["format"], record["sha"], record["conclusion"]) == (1, sample.nights[-1], "failure")
    assert set(failed_ids(record)) == set(sample.culprits)
    assert record["image"]["id"] == machine.podman("inspect", "--format={{.Id}}", record["image"]["ref"])
    assert record["host"]["engine_version"] in machine.podman("--version")
    folder = Path(record["path"])
    assert len(list(folder.glob("logs/*"))) == len(list(folder.glob("reports/*"))) == 4
    assert len((folder / "results.jsonl").read_text().splitlines()) == sum(record["counts"].values())


def test_the_printed_command_runs_the_same_steps(machine, sample):
    first = machine.test(sample.nights[-1][:7].upper(), "-i", "test/test_nn.py", "-k", "softmax or nothing", code=1)
    command = first["reproduce"].replace("scripts/nox", " ".join(NOX)) + " --json"
    again = machine.call("sh", "-c", command, code=1).json
    assert [step["argv"] for step in again["steps"]] == [step["argv"] for step in first["steps"]]
    assert failed_ids(again) == failed_ids(first)


def test_a_pasted_dry_run_gives_the_result_of_the_real_run(machine, sample):
    arguments = ("--category=cpu", "--sha", sample.nights[-1], "-i", "test_nn", "-k", "softmax and not missing")
    real = machine.run("test", *arguments, "--json", code=1).json
    lines = machine.run("test", *arguments, "--dry-run").stdout
    pasted = machine.call("sh", "-ec", lines, code=real["steps"][0]["exit_code"])
    assert f"FAILED CONSISTENTLY: {failed_ids(real)[0]}" in pasted.output
    assert len(list(machine.home.glob("runs/*/reports/*/**/*.xml"))) == 2 * len(list(Path(real["path"]).rglob("*.xml")))


def test_the_sanity_gate_runs_and_can_be_pasted(machine, sample):
    record = machine.run("sanity", "--json").json
    assert [step["counts"]["passed"] > 0 for step in record["steps"]] == [True, True]
    assert record["steps"][0]["counts"]["passed"] == 5
    assert (
        "test_serialization_round_trip PASSED"
        in machine.call("sh", "-ec", machine.run("sanity", "--dry-run").stdout).output
    )


def test_config_values_stay_text(machine, sample):
    value = f"x'; touch {machine.path}/hit; '$(touch {machine.path}/hit)"
    machine.configure(env={"AWKWARD": value}, public_env=["AWKWARD"])
    assert machine.test(sample.nights[-1], category="inductor")["steps"][0]["env"]["AWKWARD"] == value
    machine.call("sh", "-ec", machine.run("test", "--category=inductor", "--dry-run").stdout)
    assert not (machine.path / "hit").exists()


def test_a_long_file_is_split_and_every_case_runs_once(awkward):
    (awkward.config / "suites").mkdir()
    (awkward.config / "suites/sample.yml").write_text("extends: sample\nknown_durations: {test_many: 150m}\n")
    record = awkward.test(awkward.sha, "-i", "test_many")
    assert list(outcomes(record)) == ["test_many (1/3)", "test_many (2/3)", "test_many (3/3)"]
    assert record["counts"]["passed"] == 20
    assert max(step["counts"]["passed"] for step in record["steps"]) < 20


def test_disabled_tests_are_pinned_in_the_record(machine, sample):
    listed = {"test_softmax_large_logits (__main__.TestNN)": [123, "https://example.invalid/123", []]}
    (machine.path / "disabled.json").write_text(json.dumps(listed))
    record = machine.test(sample.nights[-1], "-i", "test_nn", "--disabled-tests", "disabled.json")
    assert record["counts"]["skipped"] == 1
    assert "disabled-tests.json" in record["inputs"]
    assert f"--disabled-tests {machine.path / 'disabled.json'}" in record["reproduce"]  # It is pasted elsewhere.
    assert "test_softmax_large_logits" in Path(record["path"], "inputs/disabled-tests.json").read_text()


def test_names_are_checked_against_the_commit(machine):
    done = machine.run("test", "--category=cpu", "-i", "test_autogard", code=2)
    assert "Did you mean 'test_autograd'?" in done.stderr
    assert not machine.records()


def test_the_full_tier_sorts_every_accepted_test(machine):
    chosen = machine.run("select", "--tier", "full", "--json").json
    assert chosen["checked"]
    assert chosen["categories"]["cpu"][:2] == ["test_torch", "test_autograd"]
    assert "test_ops" in chosen["categories"]["cpu"]
    assert [name for name, tests in chosen["categories"].items() if "test_cuda" in tests] == ["sgpu"]


def test_a_missing_image_says_how_to_build_it_and_builds_nothing(new_machine, upstream):
    sha = upstream.commit()
    done = new_machine(upstream.path).run("test", "--category=cpu", "--sha", sha, code=2)
    assert f"scripts/invoke build --sha {sha}" in done.stderr


def test_an_image_of_another_commit_is_refused(machine, sample):
    image = f"localhost/torchrepro-sample:{sample.nights[-2]}"
    done = machine.run("test", "--category=cpu", "--image", image, "--sha", sample.nights[-1], code=2)
    assert f"holds commit {sample.nights[-2][:12]}" in done.stderr
    assert machine.run("test", "--category=inductor", "--image", image, "--json").json["sha"] == sample.nights[-2]


def test_an_image_of_the_old_system_works(machine, sample):
    """It has none of our labels, and its Python is in a conda folder that is not on PATH."""
    move = "mkdir -p /miniconda/envs && mv /opt/venv /miniconda/envs/cpu_torch_build"
    container = machine.podman("create", f"localhost/torchrepro-sample:{sample.nights[-1]}", "sh", "-c", move)
    machine.podman("start", "--attach", container)
    with subprocess.Popen(["podman", "export", container], stdout=subprocess.PIPE, env=machine.env) as export:
        old = (
            machine.call("podman", "import", "--quiet", "-", stdin=export.stdout).stdout.strip().removeprefix("sha256:")
        )
    try:
        record = machine.test(sample.nights[-1], "--image", old, "-i", "test_nn", code=1)
        assert (record["counts"]["failed"], record["sha_asserted"]) == (1, False)
    finally:
        machine.podman("rm", container)
        machine.podman("rmi", old)


def test_sessions_share_a_commit_take_their_own_options_and_go_on_after_a_failure(machine, sample):
    options = (*machine.options, "--sha", sample.nights[-1][:8], "-k", "softmax or compile", "--json")
    document = machine.call(*NOX, "-s", "build-cpu", "tests-cpu", "tests-inductor", "--", *options, code=1).json
    assert [(run["category"], run["sha"]) for run in document["runs"]] == [
        (category, sample.nights[-1]) for category in ("build", "cpu", "inductor")
    ]
    assert document["conclusion"] == "failure"


def test_invoke_exits_with_our_codes(machine):
    machine.call(*INVOKE, "test", "--category=sgpu", *machine.options, cwd=ROOT, code=4)


def test_a_nightly_runs_every_category_and_is_not_green_without_gpus(machine, sample):
    document = machine.run("nightly", "--sha", sample.nights[-2], "--tier=sanity", "--json", code=4).json
    assert [run["conclusion"] for run in document["runs"]] == ["success"] * 3 + ["skipped"] * 2
    allowed = machine.run("nightly", "--sha", sample.nights[-2], "--categories=sgpu", "--allow-skip", "--json").json
    assert allowed["conclusion"] == "skipped"


def test_the_sanity_gate_passes_on_the_host_engine(machine, sample):
    assert machine.inspect("sanity", "--engine=host", "--build", "--sha", sample.nights[-2])["counts"]["passed"] > 1

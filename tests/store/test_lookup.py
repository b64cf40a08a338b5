"""Every form of RUN, whole and damaged."""

import shutil
import zipfile
from pathlib import Path

import pytest

from lab import ROOT
from records import write_run


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "elsewhere", {"a": "failed"})


def zipped(folder):
    return Path(shutil.make_archive(folder, "zip", folder))


def test_an_id_a_group_a_commit_last_a_folder_and_a_zip(machine):
    first = write_run(machine.home / "runs", {"a": "failed"}, sha="abcd" * 10)
    second = write_run(machine.home / "runs", {"a": "passed"}, sha="abcd" * 10, group="actions-7", category="sgpu")
    third = write_run(machine.home / "runs", {"a": "failed"}, sha="abcd" * 10, group="actions-7")

    def found(*name):
        return {job["run"] for job in machine.inspect("triage", *name)["jobs"]}

    for name in (first.record.id, first.path, first.path / "run.json", zipped(first.path)):
        assert found(name) == {first.record.id}
    assert found() == found("ABCDab") == found("actions-7") == {second.record.id, third.record.id}
    assert found("last", "--category=sgpu") == {second.record.id}


@pytest.mark.parametrize("name", ["last", "20260101-000000-00000000", "no/such.zip", "0000000"])
def test_a_run_that_is_not_there(machine, name):
    assert "error: " in machine.run("repro", name, code=2).stderr


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "cut off"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "Update torchrepro"),
        (lambda text: text.replace('"step": 0', '"step": 9'), "belongs to no step"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: text + " " * 2**26, "64 MiB"),
    ],
)
def test_a_bad_record_is_explained_and_left_alone(machine, run, damage, message):
    file = run.path / "run.json"
    file.write_text(content := damage(file.read_text()))
    assert message in machine.run("triage", run.path, code=2).stderr
    assert file.read_text() == content


def test_results_that_are_cut_off_never_read_as_fewer_failures(machine, run):
    (run.path / "results.jsonl").write_text("")
    assert "cut off" in machine.run("triage", run.path, code=2).stderr


@pytest.mark.parametrize(
    ("name", "size", "message"), [("../out", 1, "outside"), ("/tmp/out", 1, "outside"), ("log", 2**27, "would expand")]
)
def test_a_bad_zip_unpacks_nothing(machine, run, name, size, message):
    with zipfile.ZipFile(path := zipped(run.path), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, bytes(size))
    assert message in machine.run("triage", path, code=2).stderr
    assert not list(machine.home.glob("cache/fetched/*"))


def test_a_cut_off_zip(machine, run):
    path = zipped(run.path)
    path.write_bytes(path.read_bytes()[:-40])
    assert "not a readable zip" in machine.run("triage", path, code=2).stderr


def test_the_newest_attempt_counts_though_its_artifact_holds_two_runs_and_so_is_deeper(machine, tmp_path):
    first, second = (
        write_run(tmp_path / "records/attempt-2", {"a": status}, group="actions-7") for status in ("failed", "passed")
    )
    shutil.copytree(first.path, tmp_path / "records/attempt-1")
    assert machine.inspect("triage", tmp_path / "records")["run"] == second.record.id


def test_a_record_of_format_1_still_opens(machine):
    found = machine.inspect("triage", ROOT / "tests/fixtures/run-format-1")
    assert [finding["id"] for finding in found["new"]] == ["test/test_nn.py::TestNN::test_softmax_large_logits"]

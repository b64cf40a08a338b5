import json
import shutil

import pytest

from lab import TORCHREPRO, wait_for
from records import write_run
from torchrepro.model.record import Case, ImageIdentity
from torchrepro.results.signature import signature
from torchrepro.util.errors import Conclusion


def names(document, kind):
    return [finding["id"].rpartition("::")[2] for finding in document[kind]]


@pytest.fixture
def runs(machine):
    return lambda statuses, **fields: write_run(machine.home / "runs", statuses, **fields)


def test_every_kind_of_change_and_what_lies_between(machine, runs, sample):
    passing = dict.fromkeys(("breaks", "breaks_too", "wobbles", "fails_alone", "vanishes", "steady"), "passed")
    failing = dict.fromkeys(("cured", "stays", "lost", "silenced", "half_cured"), "failed")
    old_image, new_image = (ImageIdentity(ref="x", id="1" * 64, toolchain=name) for name in "ab")
    before = runs(passing | failing | {"always_wobbles": "flaky"}, sha=sample.nights[-2], image=old_image)
    (before.path / "packages.json").write_text(json.dumps({"pip:triton": "3.7", "pip:torch": "1", "rpm:gone": "1"}))
    after = runs(
        {
            "breaks": ("failed", "AssertionError: 1.5 != 2"),
            "breaks_too": ("failed", "AssertionError: -3e-5 != 7"),
            "stays": ("failed", "KeyError: 'x'"),
            **dict.fromkeys(("wobbles", "fails_alone", "always_wobbles", "half_cured"), "flaky"),
            **{"cured": "passed", "steady": "passed", "silenced": "skipped"},
        },
        sha=sample.nights[-1],
        image=new_image,
    )
    (after.path / "packages.json").write_text(json.dumps({"pip:triton": "3.8", "pip:torch": "2"}))
    found = machine.inspect("triage", "last")
    assert {kind: names(found, kind) for kind in found["totals"]} == {
        "new": ["breaks", "breaks_too"],
        "still_failing": ["stays"],
        "possibly_order_dependent": ["fails_alone"],
        "newly_flaky": ["wobbles", "half_cured"],
        "fixed": ["cured"],
        "no_longer_run": ["lost", "silenced", "vanishes"],
    }
    assert [len(cause["tests"]) for cause in found["causes"]] == [2, 1]
    assert set(sample.culprits.values()) < {commit["sha"] for commit in found["commits"]}
    assert found["toolchain_changed"]
    text = machine.run("triage").stdout
    assert "pip:triton: 3.7 -> 3.8" in text
    assert "rpm:gone: 1 -> absent" in text
    assert "pip:torch" not in text
    listed = {commit["sha"] for commit in found["commits"] if f"\n  {commit['sha'][:12]} " in text}
    assert listed == {sha for test in found["new"] for sha in test["suspects"]}
    assert f"ommits in between: {len(found['commits']) - len(listed)} " in text


def test_a_failure_is_old_if_the_last_run_that_had_the_test_failed_too(machine, runs, sample):
    oldest = runs({"a": "failed", "b": "passed"}, sha=sample.nights[0])
    baseline = runs({"b": "passed"}, sha=sample.nights[-2])
    tonight = runs({"a": "failed", "b": "failed"}, sha=sample.nights[-1])
    found = machine.inspect("triage", tonight.record.id)
    assert (found["against"], names(found, "new"), names(found, "still_failing")) == (baseline.record.id, ["b"], ["a"])
    assert [earlier["status"] for earlier in found["still_failing"][0]["history"]] == ["not-run", "failed"]
    assert machine.inspect("triage", tonight.path, "--against", oldest.path)["against"] == oldest.record.id


def test_known_failures_are_labels_only(machine, runs):
    runs({"conv_1[a]": ("failed", "CUDNN_STATUS"), "conv_2": ("failed", "other")})
    known = "sample:\r\n- {test: 'test_x::T::conv_*', reason: Old cuDNN., message: CUDNN}\r\n"
    (machine.config / "known_failures.yml").write_text(known, encoding="utf-8-sig")
    found = machine.inspect("triage")
    assert ([finding["known"] for finding in found["new"]], found["conclusion"]) == (["Old cuDNN.", None], "failure")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("sample:\n- test: test_x", "`reason`"),
        ("smaple: []", "Did you mean 'sample'?"),
        ("sample:\n- {tset: a}", "'test'"),
    ],
)
def test_a_wrong_known_failure_is_explained(machine, runs, content, message):
    runs({"a": "failed"})
    (machine.config / "known_failures.yml").write_text(content)
    assert message in machine.run("triage", code=2).stderr


def test_wrapped_errors_are_told_apart_by_their_cause():
    def of(inner):
        message = f"RuntimeError: Process 1 exited with error code 10 and exception:\nTraceback\n{inner}\n"
        return signature(Case("t", "failed", ("failed",), 0, message=message))

    assert of("ValueError: at 0x7f00") == of("ValueError: at 0x7fff") != of("KeyError: 1")


def test_a_night_that_left_a_test_out_hides_neither_its_commits_nor_its_cure(machine, runs, sample):
    runs({"a": "passed", "c": "failed"}, sha=sample.nights[0])
    runs({"b": "passed"}, sha=sample.nights[-2])
    runs({"a": "failed", "b": "passed", "c": "passed"}, sha=sample.nights[-1])
    found = machine.inspect("triage")
    assert (names(found, "new"), names(found, "fixed")) == (["a"], ["c"])
    assert sample.nights[1] in [commit["sha"] for commit in found["commits"]]


def test_a_later_commit_is_a_baseline_only_by_name_and_is_pointed_out(machine, runs, sample):
    later = runs({"a": "failed"}, sha=sample.nights[-1])
    runs({"a": "failed"}, sha=sample.nights[0])
    assert machine.inspect("triage")["against"] is None
    assert "not an ancestor" in machine.inspect("triage", "--against", later.record.id)["notes"][0]


def test_the_list_is_printed_before_the_suspects_are_worked_out(machine, runs, sample):
    runs({"a": "passed"}, sha=sample.nights[-2])
    runs({"a": "failed"}, sha=sample.nights[-1])
    gate, output = machine.path / "gate", machine.path / "output.txt"
    waits = f'case "$*" in *--raw*) touch {gate}; while [ -e {gate} ]; do sleep 0.05; done; exit 1;; esac'
    machine.program("git", f'{waits}\nexec {shutil.which("git")} "$@"')
    with machine.started(*TORCHREPRO, "triage", *machine.options) as process:
        wait_for(gate.exists)
        early = output.read_text()
        gate.unlink()
        assert process.wait() == 0
    assert "New failures: 1" in early
    assert output.read_text().removeprefix(early).startswith("The commits could not be ranked.")


def test_a_first_run_that_is_green_is_told_of_no_failure(machine, runs):
    runs({"a": "passed"})
    assert machine.inspect("triage")["notes"] == ["There is no earlier run to compare with."]


def test_a_cancelled_run_is_not_said_to_be_unchanged(machine, runs, sample):
    runs({"a": "passed"}, sha=sample.nights[-2])
    runs({"a": "passed"}, sha=sample.nights[-1], conclusion=Conclusion.CANCELLED)
    text = machine.run("triage").stdout
    assert "This run is incomplete." in text
    assert "Of the tests that ran, none changed" in text

"""A result says only what the runner did."""

import json
from pathlib import Path

from lab import failed_ids


def in_pieces(machine, name, code):
    """Two commands, each of which runs three pieces at once."""
    (machine.path / "durations.json").write_text(json.dumps({name: 3600}))
    record = machine.test(machine.sha, "-i", name, "--durations=durations.json", "--timeout=3600", code=code)
    assert len(record["steps"]) == 2
    return record


def test_pieces_that_cut_each_others_lines_are_green(awkward):
    record = in_pieces(awkward, "test_thousands", code=0)
    assert record["counts"] == {"passed": 7500, "failed": 0, "skipped": 0, "flaky": 0}


def test_a_crash_among_pieces_is_pinned_on_its_own_test(awkward):
    (failure,) = in_pieces(awkward, "test_crashes_in_company", code=1)["failures"]
    assert failure["id"] == "test/test_crashes_in_company.py::T::test_it[7 a, b]"
    assert failure["attempts"] == ["crashed"] * 3
    assert "SIGSEGV" in failure["message"]


def test_a_skip_on_the_rerun_is_no_pass(awkward):
    (failure,) = awkward.test(awkward.sha, "-i", "test_skips_later", code=1)["failures"]
    assert failure["attempts"] == ["failed", "skipped"]
    assert failure["message"].startswith("AssertionError: at first")


def test_a_session_that_a_parametrised_case_ends_is_red(awkward):
    record = awkward.test(awkward.sha, "-i", "test_exits", code=1)
    assert failed_ids(record) == ["test/test_exits.py::T::test_it[2]"]
    assert "ended early" in record["failures"][0]["message"]
    assert (record["counts"]["passed"], record["steps"][0]["unreported"]) == (1, 1)


def test_a_nested_class_gets_an_id_that_repro_runs(awkward):
    test = "test/test_nested.py::TestOuter::TestInner::test_it[a b, c.d]"
    record = awkward.test(awkward.sha, "-i", "test_nested", code=1)
    assert [(failure["id"], failure["attempts"]) for failure in record["failures"]] == [(test, ["failed"] * 9)]
    (result,) = awkward.inspect("repro", record["id"], "--test", test, code=1)["results"]
    assert (result["verdict"], result["alone"]) == ("reproduced", {"runs": 1, "failures": 1})


def test_a_failure_that_the_runner_disputes_is_red_and_bisected_only_on_request(awkward, sample):
    test = "test/test_starts_another.py::T::test_inner"
    record = awkward.test(awkward.sha, "-i", "test_starts_another", code=1)
    (failure,) = record["failures"]
    assert (failure["id"], failure["disputed"]) == (test, True)
    assert failure["message"].startswith("Exit code 0 and the XML disagree")
    assert "on purpose" in failure["message"]

    declined = awkward.run("bisect", record["id"], "--json", code=4)
    assert declined.json["results"] == []
    assert f"Leaving out {test}" in declined.stderr
    asked = awkward.inspect("bisect", record["id"], "--test", test, "--good", sample.nights[-2], "--dry-run")
    assert [estimate["test"] for estimate in asked["estimates"]] == [test]
    assert awkward.inspect("repro", record["id"], code=1)["results"][0]["verdict"] == "reproduced"


def test_a_record_from_before_the_plugin_is_replayed_without_it(awkward):
    record = awkward.test(awkward.sha, "-i", "test_exits", "test_segfault", "test_ok", code=1)
    record["inputs"] = {}
    for step in record["steps"]:
        step["argv"], step["needs"]["mounts"] = step["argv"][:5], step["needs"]["mounts"][:1]
    Path(record["path"], "run.json").write_text(json.dumps(record))

    replayed = awkward.inspect("test", "--category=cpu", "--replay", record["id"], code=1)
    assert [step["argv"] for step in replayed["steps"]] == [step["argv"] for step in record["steps"]]
    assert not list(Path(replayed["path"]).rglob("*.progress"))
    assert failed_ids(replayed) == ["test/test_exits.py", "test/test_segfault.py::T::test_b"]
    assert "ended early" in replayed["failures"][0]["message"]
    (result,) = awkward.inspect("repro", record["id"], "--test", failed_ids(replayed)[1], code=1)["results"]
    assert result["verdict"] == "reproduced"

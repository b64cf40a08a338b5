"""Merging, on shapes that real pytest writes and the sample does not."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchrepro.upstream import logscan
from torchrepro.upstream.logscan import Log
from torchrepro.upstream.markers import Markers
from torchrepro.upstream.results import Ending, merge

FILE = "test/test_x.py"
FAILURE = '<failure message="AssertionError: no">trace</failure>'


def case(name, inner="", attributes='classname="T" file="test_x.py"'):
    return f'<testcase {attributes} name="{name}" time="0.1">{inner}</testcase>'


def report(*cases, second=0):
    return f'<testsuites><testsuite timestamp="2026-01-01T00:00:0{second}">{"".join(cases)}</testsuite></testsuites>'


def stored(name):
    return f"Test results will be stored in test-reports/python-pytest/test_x/{name}\n"


def merged(folder, reports, log="", code=0):
    for name, content in reports.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content)
    results = merge(0, FILE, folder, Markers(Log(io.BytesIO(log.encode()))), Ending(code))
    return {key.removeprefix(f"{FILE}::"): case.status for key, case in results.cases.items()}


def test_reports_are_ordered_by_timestamp_not_name(tmp_path):
    reports = {"a.xml": report(case("t"), second=2), "b.xml": report(case("t", FAILURE), second=1)}
    assert merged(tmp_path, reports) == {"T::t": "flaky"}


def test_a_pass_on_another_backend_is_no_retry(tmp_path):
    reports = {"dist-nccl/a.xml": report(case("t", FAILURE)), "dist-gloo/b.xml": report(case("t"), second=1)}
    assert merged(tmp_path, reports, code=1) == {"T::t nccl": "failed", "T::t gloo": "passed"}


@pytest.mark.parametrize("later", ["", "<skipped/>"])
def test_a_failed_subtest_is_not_cured_within_its_report(tmp_path, later):
    assert merged(tmp_path, {"a.xml": report(case("t", FAILURE), case("t", later))}) == {"T::t": "failed"}


def test_a_skip_on_the_retry_is_no_pass(tmp_path):
    reports = {"a.xml": report(case("t", FAILURE)), "b.xml": report(case("t", "<skipped/>"), second=1)}
    assert merged(tmp_path, reports) == {"T::t": "failed"}


def test_untidied_reports_and_plain_functions_get_ids(tmp_path):
    cases = case("t", attributes='classname="test.test_x.T"'), case("f", attributes='classname="test_x" file="test.py"')
    assert merged(tmp_path, {"a.xml": report(*cases, '<testcase time="0"/>')}) == {"T::t": "passed", "f": "passed"}


@pytest.mark.parametrize("content", [report(case("t"))[:-15], "", '<!DOCTYPE x [<!ENTITY a "b">]><x/>'])
def test_a_damaged_report_fails_its_file(tmp_path, content):
    assert merged(tmp_path, {"a.xml": content})[FILE] == "failed"


def test_a_non_zero_exit_with_no_failing_case_fails_the_file(tmp_path):
    assert merged(tmp_path, {"a.xml": report(case("t"))}, code=1) == {"T::t": "passed", FILE: "failed"}


def test_forged_retry_markers_cannot_hide_a_process_that_quit(tmp_path):
    log = (
        stored("lost.xml")
        + "Running 2 items in this shard: test/test_x.py::T::quits, test/test_x.py::T::never\n"
        + "test_x.py::T::quits \ntest_x.py::T::fine PASSED\nGot exit code 1\n"
        + stored("a.xml")
    )
    assert merged(tmp_path, {"a.xml": report(case("fine"))}, log)[FILE] == "failed"


def test_a_crash_among_interleaved_pieces_is_pinned_on_the_retried_test(tmp_path):
    log = stored("lost.xml") + stored("a.xml") + "test_x.py::T::crashes \ntest_x.py::T::fine PASSED\n"
    log += "Got exit code -6 (SIGABRT)\n" + stored("b.xml")
    log += "stepcurrent: skipping 0 already run items. Running only test/test_x.py::T::crashes\n"
    reports = {"a.xml": report(case("fine")), "b.xml": report(case("crashes"), second=1)}
    assert merged(tmp_path, reports, log) == {"T::fine": "passed", "T::crashes": "flaky"}


@given(st.lists(st.sampled_from([b"mark", b"ma", b"rk", b"x" * 7, b"\n"])))
def test_markers_are_found_once_across_chunk_borders(parts):
    content = b"".join(parts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logscan, "_CHUNK", 5)
        found = Log(io.BytesIO(content)).find_all([b"mark"])[b"mark"]
    assert found == [at + 4 for at in range(len(content)) if content.startswith(b"mark", at)]

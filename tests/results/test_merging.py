"""Merging, on shapes that real pytest writes and the sample does not."""

import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchrepro.model.record import Case
from torchrepro.results import logscan
from torchrepro.results.cases import Ending
from torchrepro.results.logscan import Log
from torchrepro.results.merging import merge
from torchrepro.results.run_test_log import Markers
from torchrepro.results.signature import signature

FILE = "test/test_x.py"
FAILURE = '<failure message="AssertionError: no">trace</failure>'
RERUN = '<rerun message="AssertionError: at first">trace</rerun>'


def case(name, inner="", attributes='classname="T" file="test_x.py"'):
    return f'<testcase {attributes} name="{name}" time="0.1">{inner}</testcase>'


def report(*cases, second=0):
    return f'<testsuites><testsuite timestamp="2026-01-01T00:00:0{second}">{"".join(cases)}</testsuite></testsuites>'


def stored(name):
    return f"Test results will be stored in test-reports/python-pytest/test_x/{name}\n"


def listed(*names):
    return f"Running {len(names)} items in this shard: {', '.join(f'{FILE}::T::{name}' for name in names)}\n"


def progress(started, test, last=None, **more):
    """A process that has got as far as `test`."""
    state = {"started": started, "test": f"{FILE}::T::{test}", "last": f"{FILE}::T::{last or test}", "piece": "1"}
    return json.dumps(state | more) + "\nthe end of a longer line}\n"


def results_of(folder, reports, log="", code=0):
    for name, content in reports.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content)
    ending = Ending(code, "Timed out." if code is None else "")
    return merge(0, FILE, folder, Markers(Log(io.BytesIO(log.encode()))), ending)


def cases_of(*arguments, **options):
    return {key.removeprefix(f"{FILE}::"): case for key, case in results_of(*arguments, **options).cases.items()}


def merged(*arguments, **options):
    return {key: case.status for key, case in cases_of(*arguments, **options).items()}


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


@pytest.mark.parametrize(
    ("elements", "attempts"),
    [
        ([RERUN, RERUN, ""], "failed failed passed"),
        ([RERUN * 2], "failed failed passed"),  # Before pytest-rerunfailures 16.
        ([RERUN, RERUN, FAILURE], "failed failed failed"),
        ([RERUN, "<skipped/>"], "failed skipped"),
        ([RERUN + "<skipped/>"], "failed skipped"),
        ([RERUN, '<skipped type="pytest.xfail"/>'], "failed passed"),
        (["", RERUN], "failed passed"),  # The first attempt failed in its teardown.
    ],
)
def test_a_rerun_is_one_failed_attempt(tmp_path, elements, attempts):
    reports = {"a.xml": report(*(case("t", inner) for inner in elements))}
    found = cases_of(tmp_path, reports, code=int(FAILURE in elements))["T::t"]
    assert (" ".join(found.attempts), found.message) == (attempts, "AssertionError: at first")
    assert found.status == ("flaky" if attempts.endswith("passed") else "failed")


@pytest.mark.parametrize(
    ("processes", "varying"), [(["22", "22"], ()), (["22", "33"], (0,)), (["23", "22"], (0,)), (["222"], None)]
)
def test_numbers_are_known_to_be_steady_only_from_two_processes(tmp_path, processes, varying):
    def attempts(values):
        return (case("t", FAILURE.replace("no", f"{value} != 1")) for value in values)

    reports = {f"{at}.xml": report(*attempts(values), second=at) for at, values in enumerate(processes)}
    assert cases_of(tmp_path, reports, code=1)["T::t"].varying == varying


@pytest.mark.parametrize(("more", "is_at_exit"), [("", True), ("Executing ['python'] ...\n", False)])
def test_a_timeout_after_the_last_summary_is_a_hang_at_exit(tmp_path, more, is_at_exit):
    log = f"{stored('a.xml')}test_x.py::T::t PASSED\n=== 1 passed, 2 skipped in 61.20s (0:01:01) ===\n{more}"
    message = cases_of(tmp_path, {"a.xml": report(case("t"))}, log, code=None)[FILE].message
    assert ("did not exit" in message) == is_at_exit


def test_an_expected_failure_is_a_skip_unless_it_is_a_retry(tmp_path):
    expected = '<skipped type="pytest.xfail"/>'
    reports = {"a.xml": report(case("t", FAILURE)), "b.xml": report(case("t", expected), case("u", expected), second=1)}
    assert merged(tmp_path, reports) == {"T::t": "flaky", "T::u": "skipped"}


def test_a_case_that_is_retried_in_a_process_of_its_own_is_collected_once(tmp_path):
    reports = {
        "a.xml.progress": progress(1, "t", running=True, collected=1),
        "b.xml.progress": progress(2, "t", collected=1),
        "b.xml": report(case("t")),
    }
    assert merged(tmp_path, reports) == {"T::t": "flaky"}
    assert merge(0, FILE, tmp_path, Markers(Log(io.BytesIO())), Ending(0)).unreported == 0


def test_a_collection_failure_in_an_older_record_is_the_same_failure(tmp_path):
    details = "E   ModuleNotFoundError: No module named 'x'"
    error = case("test_x", f'<error message="collection failure">{details}</error>', 'classname=""')
    (new,) = cases_of(tmp_path, {"a.xml": report(error)}, code=1).values()
    assert signature(Case(FILE, "failed", ("failed",), 0, message="collection failure", details=details)) == signature(
        new
    )


def test_a_rerun_that_pytest_exits_in_is_no_pass(tmp_path):
    reports = {"a.xml": report(case("t", RERUN)), "a.xml.progress": progress(1, "t", running=True)}
    assert cases_of(tmp_path, reports)["T::t"].attempts == ("failed", "crashed")


@pytest.mark.parametrize(
    ("name", "attributes", "expected"),
    [
        ("t", 'classname="C" file="test_x/A/B.py"', "A::B::C::t"),
        ("t", 'classname="test.test_x.A.B"', "A::B::t"),
        ("t[a b, c.py::d]", 'classname="test_x" file="test.py"', "t[a b, c.py::d]"),
        ("add.Tensor", 'classname="test_aten" file="test_x/T.py"', "T::test_aten::add.Tensor"),
        ("t", 'classname="B" file="dir/test_y/A.py"', "test/dir/test_y.py::A::B::t"),
        ("f", 'classname="test_y" file="dir.py"', "test/dir/test_y.py::f"),
        ("test.dir.test_y", 'classname=""', "test/dir/test_y.py"),
    ],
)
def test_ids_are_those_of_pytest(tmp_path, name, attributes, expected):
    assert merged(tmp_path, {"dir.test_y/a.xml": report(case(name, attributes=attributes))}) == {expected: "passed"}


PIECES = [[f"test_{piece}{number}[a b, c.d::e]" for number in range(4)] for piece in "xyz"]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 150)), max_size=30), st.booleans())
def test_no_cut_in_the_log_fails_a_run_that_passed(tmp_path_factory, turns, has_progress):
    reports, outputs, log = {}, [], ""
    for number, names in enumerate(PIECES):
        reports[f"{number}.xml"] = report(*map(case, names))
        if has_progress:
            reports[f"{number}.xml.progress"] = progress(number, names[-1], piece=str(number))
        log += stored(f"{number}.xml")
        outputs.append(listed(*names) + "".join(f"\ntest_x.py::T::{name} PASSED [ 25%]" for name in names))
    for number, length in turns:
        log, outputs[number] = log + outputs[number][:length], outputs[number][length:]
    results = merged(tmp_path_factory.mktemp("reports"), reports, log + "".join(outputs))
    assert list(results.values()) == ["passed"] * 12


@pytest.mark.parametrize("kept", [35, None])
def test_without_progress_files_a_count_shows_an_early_end_even_if_its_list_is_cut(tmp_path, kept):
    log = stored("a.xml") + listed("t[1]", "t[2]", "t[3]")[:kept]
    assert "ended early" in cases_of(tmp_path, {"a.xml": report(case("t[1]"))}, log)[FILE].message


def test_without_progress_files_a_retry_does_not_make_up_for_a_case_that_never_ran(tmp_path):
    reports = {"a.xml": report(case("t[1]", FAILURE)), "b.xml": report(case("t[1]"), second=1)}
    assert merged(tmp_path, reports, listed("t[1]", "t[2]")) == {"T::t[1]": "flaky", FILE: "failed"}


@pytest.mark.parametrize("state", [progress(1, "t", last="u"), progress(1, "t", retry=True), "", "{"])
def test_a_piece_must_show_that_it_got_to_its_end(tmp_path, state):
    assert "ended early" in cases_of(tmp_path, {"a.xml": report(case("t")), "a.xml.progress": state})[FILE].message


def test_a_process_that_dies_after_its_last_test_fails_the_file(tmp_path):
    assert merged(tmp_path, {"a.xml.progress": progress(1, "t")}) == {FILE: "failed"}


def test_a_crash_comes_before_its_retry_whichever_piece_starts_in_between(tmp_path):
    reports = {
        "lost.xml.progress": progress(1, "t", running=True, shares_log=True),
        "other.xml.progress": progress(2, "u", piece="2"),
        "other.xml": report(case("u"), second=3),
        "retry.xml.progress": progress(3, "t", retry=True),
        "retry.xml": report(case("t"), second=2),
        "rest.xml.progress": progress(4, "v", resumed=True),
        "rest.xml": report(case("v"), second=4),
    }
    log = "test_x.py::T::t \nGot exit code 1\nGot exit code -6 (SIGABRT)\n"
    cases = cases_of(tmp_path, reports, log)
    assert {key: case.status for key, case in cases.items()} == {"T::t": "flaky", "T::u": "passed", "T::v": "passed"}
    assert "SIGABRT" in cases["T::t"].message


def test_a_crash_with_no_exit_code_in_the_log_is_named_by_pythons_own_report(tmp_path):
    log = f"{stored('a.xml')}test_x.py::T::t Fatal Python error: Segmentation fault\n"
    cases = cases_of(tmp_path, {"a.xml.progress": progress(1, "t", running=True)}, log, code=1)
    assert cases["T::t"].message == 'The process crashed in this test, with "Segmentation fault".'


def test_at_the_timeout_each_piece_names_its_own_test(tmp_path):
    reports = {f"{name}.xml.progress": progress(1, name, piece=name, running=True) for name in "tu"}
    cases = cases_of(tmp_path, reports, "\ntest_x.py::T::other \nGot exit code 1\n", code=None)
    assert {key: case.attempts for key, case in cases.items()} == {"T::t": ("timed-out",), "T::u": ("timed-out",)}


def test_a_process_that_a_test_started_passes_nothing_and_its_failures_are_disputed(tmp_path):
    reports = {
        "a.xml": report(case("t", FAILURE)),
        "a.xml.progress": progress(1, "t"),
        "inner.xml": report(case("t"), case("passes"), case("fails", FAILURE), second=1),
        "b.xml": report(case("fails", "<skipped/>"), second=2),
        "b.xml.progress": progress(2, "fails", resumed=True),
    }
    cases = cases_of(tmp_path, reports, code=1)
    assert {key: (case.status, case.disputed) for key, case in cases.items()} == {
        "T::t": ("failed", False),
        "T::fails": ("failed", True),
    }


def test_a_disputed_failure_does_not_explain_the_exit_code(tmp_path):
    reports = {"a.xml": report(case("t")), "a.xml.progress": progress(1, "t"), "b.xml": report(case("u", FAILURE))}
    assert merged(tmp_path, reports, code=1) == {"T::t": "passed", "T::u": "failed", FILE: "failed"}


FRAME = 'Traceback (most recent call last):\n  File "test_x.py", line 1, in <module>\n    import y\n'
NEVER_STARTED = f"Got exit code 1\nNo stepcurrent file found\n{FRAME}RuntimeError: test_x 1/1 failed!\n"


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (f"{FRAME}ImportError: no y\n{NEVER_STARTED}{'noise' * 2000}", "ImportError: no y"),
        (f"{FRAME}y.NotFound: no y\n{FRAME}RuntimeError: test_x 1/1 failed!\n", "y.NotFound: no y"),
        (f'  File "test_x.py", line 1\n    (\n    ^\nSyntaxError: bad\n{NEVER_STARTED}', "SyntaxError: bad"),
        (
            f"{stored('a.xml')}E   ImportError: in conftest\n{FRAME}FileNotFoundError: 'test-reports/a.xml'\n"
            + NEVER_STARTED,
            "ImportError: in conftest",
        ),
    ],
    ids=["far from the end", "any class", "no frame", "conftest"],
)
def test_a_file_that_fails_to_import_has_the_exception_as_its_message(tmp_path, log, cause):
    assert cases_of(tmp_path, {}, log, code=1)[FILE].message.splitlines()[0] == cause


def test_a_file_that_pytest_fails_to_collect_has_the_exception_as_its_message(tmp_path):
    error = '<error message="collection failure">test_x.py:1: in f\n    import y\nE   ImportError: no y</error>'
    reports = {"a.xml": report(case("test.test_x", error, 'classname=""'))}
    assert cases_of(tmp_path, reports, code=1)[FILE].message == "ImportError: no y"


def internal(file):
    traceback = f'Traceback (most recent call last):\n  File "{file}", line 1, in f\n    g()\nTypeError: no g\n'
    element = case("internal", f'<error message="internal error">{traceback}</error>', 'classname="pytest"')
    return element, "".join(f"INTERNALERROR> {line}\n" for line in traceback.splitlines())


@pytest.mark.parametrize("has_report", [True, False])
def test_a_crash_inside_pytest_neither_fails_the_running_test_nor_invents_one(tmp_path, has_report):
    element, printed = internal("/pytorch/test/conftest.py")
    reports = {"a.xml.progress": progress(1, "t", running=True)} | ({"a.xml": report(element)} if has_report else {})
    results = results_of(tmp_path, reports, f"{stored('a.xml')}test_x.py::T::t \n{printed}Got exit code 3\n", code=1)
    assert results.runner_fault.startswith("The runner did not start, or crashed inside: TypeError: no g\n")
    assert not results.cases


def test_an_exception_of_torch_that_crashes_pytest_fails_the_file(tmp_path):
    element, _ = internal("/lib/site-packages/torch/_tensor.py")
    (failure,) = cases_of(tmp_path, {"a.xml": report(element)}, code=1).values()
    assert (failure.id, failure.message.splitlines()[0]) == (FILE, "TypeError: no g")


def test_a_message_has_no_colour_codes(tmp_path):
    failure = '<failure message="OSError: #x1B[1;31mred#x1B[0m">#x1B[31mE   red#x1B[0m</failure>'
    found = cases_of(tmp_path, {"a.xml": report(case("t", failure))}, code=1)["T::t"]
    assert (found.message, found.details) == ("OSError: red", "E   red")


@given(st.lists(st.sampled_from([b"mark", b"ma", b"rk", b"x" * 7, b"\n"])))
def test_markers_are_found_once_across_chunk_borders(parts):
    content = b"".join(parts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logscan, "_CHUNK", 5)
        log = Log(io.BytesIO(content))
        found = log.find_all([b"mark"])[b"mark"]
        assert log.count(b"mark", 0, len(content)) == len(found)
    assert found == [at + 4 for at in range(len(content)) if content.startswith(b"mark", at)]

import ast
import json
import textwrap

import pytest

from awkward import FILES

HEADER = """\
import ctypes, resource
from torch.testing._internal.common_utils import TestCase, run_tests
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
class TestNew(TestCase):
"""
MEETING = """\
import glob, os, time
os.write(1, b"arrived")
open(f"{os.getpid()}.here", "w").close()
while len(glob.glob("*.here")) < 3:
    time.sleep(0.01)
os.write(1, b"left")
"""


def add_file(checkout, name="test_new", **bodies):
    methods = "".join(f"def {test}(self):\n    {body}\n" for test, body in bodies.items())
    (checkout.path / f"test/{name}.py").write_text(f"{HEADER}{textwrap.indent(methods, '    ')}run_tests()\n")


def outcomes(checkout):
    return [(case.get("name"), *(child.tag for child in case)) for case in checkout.cases()]


def test_discovery_accepts_new_files_outside_the_blocklist(checkout):
    add_file(checkout, "test_new", test_a="pass")
    add_file(checkout, "test_determination", test_a="pass")
    names = ast.literal_eval(checkout.run("python", "tools/testing/discover_tests.py").stdout)
    assert "test_new" in names
    assert "test_determination" not in names


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("-i test_misspelt", 2),
        ("-i test_torch -k matches_nothing", 0),
        ("-i test_torch -k (unclosed", 1),
        ("-i onnx/test_onnx_opset", 0),
        ("-i optim/test_optim", 0),
    ],
)
def test_exit_codes_when_nothing_runs(checkout, arguments, code):
    assert checkout.run_test(*arguments.split()).returncode == code
    assert checkout.cases() == []


@pytest.mark.parametrize(
    ("source", "ending"),
    [("import missing", "failed!\n"), ("import os; os.kill(os.getpid(), 9)", "failed! Received signal: SIGKILL\n")],
)
def test_a_file_that_dies_on_import(checkout, source, ending):
    (checkout.path / "test/test_new.py").write_text(source)
    result = checkout.run_test("-i", "test_new")
    assert result.returncode == 1
    assert "No stepcurrent file found" in result.stdout
    assert result.stdout.endswith(f"test_new 1/1 {ending}")


def test_a_failure_gets_nine_tries_and_the_rest_still_run(checkout):
    add_file(checkout, test_a="pass", test_b=r"self.fail('nul \0')", test_c="self.skipTest('no')")
    result = checkout.run_test("-i", "test_new")
    assert result.returncode == 1
    assert "The following tests failed consistently: ['test/test_new.py::TestNew::test_b']" in result.stdout
    one_process = [("test_b", "rerun"), ("test_b", "rerun"), ("test_b", "failure")]
    assert outcomes(checkout) == [("test_a",), *one_process * 3, ("test_c", "skipped")]
    failure = checkout.cases()[3].find("failure")
    assert failure.get("message").startswith("AssertionError: nul #x00\n")
    assert "base repo dir:\n    python test/test_new.py TestNew.test_b\n" in failure.text


def test_without_keep_going_the_first_consistent_failure_stops_the_file(checkout):
    add_file(checkout, "distributed/test_new", test_a="self.fail()", test_b="pass")
    assert checkout.run_test("-i", "distributed/test_new", CONTINUE_THROUGH_ERROR="0").returncode == 1
    assert outcomes(checkout) == [("test_a", "failure")] * 3


def test_an_order_dependent_failure_passes_in_a_new_process(checkout):
    add_file(checkout, test_a="TestNew.dirty = True", test_b="assert not hasattr(self, 'dirty')", test_c="pass")
    result = checkout.run_test("-i", "test_new", PYTORCH_NUM_PYTEST_RERUNS="0")
    assert result.returncode == 0
    assert "skipping 1 already run items. Running only test/test_new.py::TestNew::test_b" in result.stdout
    assert "Test succeeded in new process" in result.stdout
    assert outcomes(checkout) == [("test_a",), ("test_b", "failure"), ("test_b",), ("test_c",)]


def test_a_crash_shows_only_in_the_log_and_loses_earlier_passes(checkout):
    add_file(checkout, test_a="pass", test_b="ctypes.string_at(0)", test_c="pass")
    result = checkout.run_test("-i", "test_new")
    assert result.returncode == 1
    assert result.stdout.count("test_new.py::TestNew::test_b Fatal Python error: Segmentation fault") == 3
    assert result.stdout.count("Got exit code -11 (SIGSEGV)") == 3
    assert outcomes(checkout) == [("test_c",)]


def test_keyword_expressions(checkout):
    checkout.run_test("-i", "test_torch", "-k", "(ADD and not devicetype and not shapes) or transpose")
    assert outcomes(checkout) == [("test_add",), ("test_transpose_cpu",)]


def test_the_device_filter_leaves_other_classes_alone(checkout):
    checkout.run_test("-i", "test_ops", PYTORCH_TESTING_DEVICE_ONLY_FOR="cuda")
    assert {case.get("classname") for case in checkout.cases()} == {"TestDispatch"}


def give_time(checkout, seconds):
    times = checkout.path / ".additional_ci_files/test-times.json"
    times.parent.mkdir(exist_ok=True)
    times.write_text(json.dumps({"default": {"default": {"test_new": seconds}}}))


def test_three_pieces_of_a_file_run_at_once_on_one_stdout(checkout):
    (checkout.path / "test/test_new.py").write_text(MEETING)
    give_time(checkout, 1201)
    result = checkout.run_test("-i", "test_new")
    assert result.returncode == 0
    assert result.stdout.rindex("arrived") < result.stdout.index("left")
    assert result.stdout.count("left") == 3


def test_a_nested_class_is_reported_in_a_file_that_does_not_exist(checkout):
    (checkout.path / "test/test_new.py").write_text(FILES["test/test_nested.py"])
    assert "test_new.py::TestOuter::TestInner::test_it[a b, c.d] FAILED" in checkout.run_test("-i", "test_new").stdout
    assert {(case.get("file"), case.get("classname")) for case in checkout.cases()} == {
        ("test_new/TestOuter.py", "TestInner")
    }


def test_a_session_that_a_test_ends_has_a_report_without_that_test(checkout):
    (checkout.path / "test/test_new.py").write_text(FILES["test/test_exits.py"])
    assert checkout.run_test("-i", "test_new").returncode == 0
    assert outcomes(checkout) == [("test_it[1]",)]


def test_shards_of_a_long_file_cover_it_exactly_once(checkout):
    tests = {f"test_{number:02}": "pass" for number in range(20)}
    add_file(checkout, **tests)
    give_time(checkout, 1201)
    assert "['test_new 1/3', 'test_new 3/3']" in checkout.run_test("-i", "test_new", "--shard", "1", "2").stdout
    assert "['test_new 2/3']" in checkout.run_test("-i", "test_new", "--shard", "2", "2").stdout
    assert sorted(outcomes(checkout)) == [(name,) for name in tests]


def test_disabled_tests_are_skipped_on_their_platforms(checkout, tmp_path):
    disabled = {
        "test_out_add (__main__.TestCommon)": ["https://example.invalid/1", []],
        "test_out_mm_cpu (__main__.TestCommonCPU)": ["https://example.invalid/2", ["rocm"]],
    }
    (tmp_path / "disabled.json").write_text(json.dumps(disabled))
    checkout.run_test("-i", "test_ops", "-k", "add or mm_", DISABLED_TESTS_FILE=str(tmp_path / "disabled.json"))
    assert outcomes(checkout) == [("test_out_add_cpu", "skipped"), ("test_out_mm_cpu",)]


def test_each_backend_reports_in_its_own_folder_behind_a_symlink(checkout, tmp_path):
    (tmp_path / "reports").mkdir()
    (checkout.path / "test/test-reports").symlink_to(tmp_path / "reports")
    assert checkout.run_test("-i", "distributed/test_distributed_spawn").returncode == 0
    folders = {path.parent.name for path in tmp_path.glob("reports/*/distributed.test_distributed_spawn")}
    assert folders == {"dist-gloo-init-env", "dist-gloo-init-file"}
    assert {case.get("file") for case in checkout.cases()} == {"distributed/test_distributed_spawn.py"}


@pytest.mark.parametrize(
    ("test", "code", "expected"),
    [("test_a", 0, [("test_a",)]), ("test_ab", 1, [("test_ab", "failure")]), ("test_absent", 4, [])],
)
def test_one_test_run_directly(checkout, test, code, expected):
    add_file(checkout, test_a="pass", test_ab="self.fail()")
    flags = f"--use-pytest --save-xml --pytest-single-test test_new.py::TestNew::{test} -vv -p no:xdist -rfEX"
    assert checkout.run("python", "test_new.py", *flags.split(), cwd="test").returncode == code
    assert outcomes(checkout) == expected
    assert checkout.run("python", "test/test_new.py", f"TestNew.{test}").returncode == min(code, 1)

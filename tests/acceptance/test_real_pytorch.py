"""Our verdicts on real PyTorch. The expected counts are pytest's own, from run_test.py run directly in the image."""

from pathlib import Path

from acceptance.real_pytorch import with_fault, with_files

AWKWARD_FILE = """
import ctypes
import resource
from pathlib import Path

from torch.testing._internal.common_utils import TestCase, run_tests


class TestAwkward(TestCase):
    def test_crashes(self):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)

    def test_fails(self):
        self.fail("planted failure")

    def test_flakes(self):
        marker = Path("/tmp/flaked-before")
        if not marker.exists():
            marker.touch()
            self.fail("planted flake")

    def test_passes(self):
        pass


if __name__ == "__main__":
    run_tests()
"""


def counts(passed=0, failed=0, skipped=0, flaky=0):
    return {"passed": passed, "failed": failed, "skipped": skipped, "flaky": flaky}


def messages(record):
    return {failure["id"]: failure["message"] for failure in record["failures"]}


def test_dlpack(run_session, pytorch):
    record = run_session("tests-cpu", "-i", "test_dlpack")
    assert record["conclusion"] == "success"
    assert record["counts"] == counts(passed=92, skipped=26)
    assert record["sha"] == pytorch.sha
    assert Path(record["path"], "run.json").exists()


def test_several_files_each_get_their_own_counts(run_session):
    expected = {
        "test_complex": counts(passed=15),
        "test_type_info": counts(passed=5),
        "nn/test_lazy_modules": counts(passed=57, skipped=1),
    }
    record = run_session("tests-cpu", "-i", *expected)
    assert record["conclusion"] == "success"
    assert {step["name"]: step["counts"] for step in record["steps"] if step["name"] in expected} == expected
    assert record["counts"] == counts(passed=77, skipped=1)


def test_a_distributed_file_over_gloo(run_session):
    # Two ranks train together. test_c10d_object_collectives is no substitute: in 2.6.0 it now and then hangs.
    record = run_session("tests-cpu", "-i", "distributed/_composable/test_replicate")
    assert record["conclusion"] == "success"
    assert record["counts"] == counts(passed=10, skipped=7)


def test_a_fault_in_the_installed_torch_fails_only_the_case_that_sees_it(run_session, pytorch):
    # A copy has the right values, so only the case that writes through the result can tell.
    shares = "return _from_dlpack(dlpack)"
    image = with_fault(pytorch.image, "utils/dlpack.py", shares, f"{shares}.clone()")
    record = run_session("tests-cpu", "-i", "test_dlpack", image=image, code=1)
    assert record["conclusion"] == "failure"
    assert record["counts"] == counts(passed=91, failed=1, skipped=26)
    ((test, message),) = messages(record).items()
    assert test == "test/test_dlpack.py::TestTorchDlPackCPU::test_dlpack_shared_storage_cpu"
    assert "not close" in message


def test_a_crash_a_failure_and_a_flake_are_told_apart(run_session, pytorch):
    image = with_files(pytorch.image, {"/pytorch/test/test_awkward.py": AWKWARD_FILE})
    record = run_session("tests-cpu", "-i", "test_awkward", image=image, code=1)
    crash, failure = (f"test/test_awkward.py::TestAwkward::{name}" for name in ("test_crashes", "test_fails"))
    assert record["conclusion"] == "failure"
    assert record["counts"] == counts(passed=1, failed=2, flaky=1)
    assert messages(record).keys() == {crash, failure}
    assert "SIGSEGV" in messages(record)[crash]
    assert "planted failure" in messages(record)[failure]


def test_the_sanity_gate(run_session):
    record = run_session("sanity")
    assert record["conclusion"] == "success"
    assert record["counts"]["passed"] > 5  # The gate's own five, and some of test_torch.

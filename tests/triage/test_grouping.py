"""Which failures are one cause. The tracebacks have the frames and the words of real PyTorch 2.6.0's."""

import pytest

from torchrepro.model.record import Case
from torchrepro.triage.causes import group_by_cause

TORCH = "/miniconda/envs/build/lib/python3.12/site-packages/torch"
UNITTEST = ("/miniconda/envs/build/lib/python3.12/unittest/case.py", 589, "_callTestMethod", "if method() is not None:")
OPS = (f"{TORCH}/testing/_internal/common_device_type.py", 1162, "test_wrapper", "return test(*args, **kwargs)")
COMPARE = (f"{TORCH}/testing/_internal/common_utils.py", 4016, "assertEqual", "raise error_metas.pop()[0].to_error(")
GRADCHECK = (f"{TORCH}/autograd/gradcheck.py", 1635, "_slow_gradcheck", "raise GradcheckError(")
NOT_CLOSE = "AssertionError: Tensor-likes are not close!\n\nMismatched elements: 3 / 3 (100.0%)"
SHAPE = "AssertionError: The values for attribute 'shape' do not match: torch.Size([2]) != torch.Size([3])."
SAMPLE = "Exception: Caused by sample input at index 0: SampleInput(input=Tensor[size=(20,)])"


def own(function, line=10, source="self.assertEqual(a, b)"):
    return ("/pytorch/test/test_x.py", line, function, source)


def traceback(exception, *frames):
    lines = (f'  File "{file}", line {line}, in {name}\n    {source}\n' for file, line, name, source in frames)
    return f"Traceback (most recent call last):\n{''.join(lines)}{exception}"


def failure(name, exception, *frames):
    details = traceback(exception, UNITTEST, *frames)
    return Case(f"test/test_x.py::{name}", "failed", ("failed",), 0, message=exception, details=details)


def of_operator(generic, rest, exception=NOT_CLOSE, last=COMPARE):
    """Its message names only the sample."""
    inner = traceback(exception, OPS, own(generic, len(generic)), own("_compare", 99), last)
    outer = traceback(SAMPLE, UNITTEST, OPS)
    details = f"{inner}\n\nThe above exception was the direct cause of the following exception:\n\n{outer}"
    return Case(f"test/test_x.py::T::{generic}_{rest}", "failed", ("failed",), 0, message=SAMPLE, details=details)


def grouped(*cases):
    return [(cause.where, len(cause.tests)) for cause in group_by_cause(cases)]


def test_an_operator_is_one_cause_in_every_generic_test_and_apart_from_the_others():
    cases = [
        of_operator("test_out", "add_cpu_float32"),
        of_operator("test_out", "add_cuda_int64", "AssertionError: Tensor-likes are not equal!"),
        of_operator("test_out_warning", "add_cpu", "AssertionError: False is not true"),
        of_operator("test_python_ref", "_refs_add_cpu_bfloat16", "AssertionError: Scalars are not close!"),
        of_operator("test_fn_grad", "add_cpu_float64", "gradcheck.GradcheckError: Jacobian mismatch", GRADCHECK),
        of_operator("test_out", "addmm_cpu_float32"),
        of_operator("test_out", "add_cpu_float16", SHAPE),
    ]
    assert grouped(*cases) == [("operator add", 5), ("operator addmm", 1), ("operator add", 1)]
    assert group_by_cause(cases)[0].message == "AssertionError: Tensor-likes are not close!"


def test_a_fault_in_code_that_operators_share_is_one_cause():
    shared = (f"{TORCH}/_prims_common/wrappers.py", 291, "_fn", "assert out is not None")
    cases = [of_operator("test_out", f"{name}_cpu", "AssertionError", shared) for name in ("add", "mul")]
    assert grouped(*cases) == [("_fn in torch/_prims_common/wrappers.py", 2)]


def test_an_error_from_cpp_is_one_cause_whoever_called():
    linear = (f"{TORCH}/nn/modules/linear.py", 125, "forward", "return F.linear(input, self.weight, self.bias)")
    assert grouped(
        failure("T::test_a", "RuntimeError: \"addmm_cpu\" not implemented for 'Half' (2x3)", own("test_a", 1, "a @ b")),
        failure(
            "T::test_b", "RuntimeError: \"addmm_cuda\" not implemented for 'BFloat16' (4x4)", own("test_b"), linear
        ),
        failure("T::test_c", "RuntimeError: boom", own("test_c", 3, "raise RuntimeError('boom')")),
        failure("T::test_d", "RuntimeError: boom", own("test_d", 4, "raise RuntimeError('boom')")),
    ) == [("", 2), ("test_c in test/test_x.py", 1), ("test_d in test/test_x.py", 1)]


def test_plain_tests_are_grouped_by_the_function_that_compared():
    assert grouped(
        failure("ACPU::test_it_cpu_float32", NOT_CLOSE, own("test_it", 10), COMPARE),
        failure("ACUDA::test_it_cuda_int8", NOT_CLOSE, own("test_it", 12), COMPARE),
        failure("ChildOfA::test_it", NOT_CLOSE, own("test_it", 10), COMPARE),
        *(failure(f"A::test_{n}", NOT_CLOSE, own(f"test_{n}"), own("_test_pool", 20), COMPARE) for n in "ab"),
        failure("B::test_it", NOT_CLOSE, own("test_it", 50), COMPARE),
        *(failure(f"A::test_{n}", NOT_CLOSE, own(f"test_{n}"), own("check_model", 30), COMPARE) for n in "cd"),
    ) == [
        (f"{function} in test/test_x.py", count)
        for function, count in (("test_it", 3), ("_test_pool", 2), ("test_it", 1), ("test_c", 1), ("test_d", 1))
    ]


def test_a_rank_is_read_from_its_own_traceback():
    harness = f"{TORCH}/testing/_internal"
    joined = (f"{harness}/common_distributed.py", 900, "_check_return_codes", "raise RuntimeError(error)")

    def of_rank(name):
        inner = traceback(NOT_CLOSE, (f"{harness}/distributed/distributed_test.py", 7, name, "x"), COMPARE)
        return failure(
            f"T::{name}", f"RuntimeError: Process 1 exited with error code 10 and exception:\n{inner}", joined
        )

    causes = group_by_cause([of_rank("test_gather"), of_rank("test_reduce")])
    assert [cause.where.split()[0] for cause in causes] == ["test_gather", "test_reduce"]
    assert causes[0].message == "AssertionError: Tensor-likes are not close!"


def test_crashes_are_grouped_by_the_thread_that_crashed():
    def crash(name, function):
        frames = f'  File "{TORCH}/x.py", line 5 in {function}\n  File "/pytorch/test/test_x.py", line 9 in {name}\n'
        idle = f'Thread 0x01 (most recent call first):\n  File "{TORCH}/idle.py", line 1 in wait\n'
        details = (
            f"Fatal Python error: Aborted\n\n{idle}\nCurrent thread 0x02 (most recent call first):\n{frames}\n{idle}"
        )
        return Case(f"test/test_x.py::T::{name}", "failed", ("crashed",), 0, message="It crashed.", details=details)

    cases = (crash("test_a", "save"), crash("test_b", "save"), crash("test_c", "load"))
    assert grouped(*cases) == [("save in torch/x.py", 2), ("load in torch/x.py", 1)]


@pytest.mark.parametrize("message", [NOT_CLOSE, SAMPLE])
def test_with_no_traceback_only_the_dtypes_and_devices_of_one_test_are_joined(message):
    names = ("test_out_add_cpu_int8", "test_out_add_cuda_float32", "test_out_mul_cpu_int8")
    cases = [Case(f"test/test_x.py::T::{name}", "failed", ("failed",), 0, message=message) for name in names]
    assert grouped(*cases) == [("test_out_add", 2), ("test_out_mul", 1)]


def test_pytests_own_form_of_a_traceback_is_read():
    def of_suite(name, line):
        details = (
            f"    def {name}():\n>       assert 1 == 2\nE       assert 1 == 2\n\ntests/a.py:{line}: AssertionError"
        )
        return Case(f"suite/tests/a.py::{name}", "failed", ("failed",), 0, message="assert 1 == 2", details=details)

    assert grouped(of_suite("test_a[1]", 3), of_suite("test_a[2]", 3), of_suite("test_b", 9)) == [
        ("line 3 in tests/a.py", 2),
        ("line 9 in tests/a.py", 1),
    ]

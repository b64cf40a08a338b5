"""Causes and logs, on the tracebacks that real PyTorch's operator tests leave."""

import pytest

from acceptance.real_pytorch import with_fault, with_files

MESSAGE = "AssertionError: Tensor-likes are not close!"
FAULTS = {
    "softsign": ("return input / (input.abs() + 1)", "return input / (input.abs() + 2)"),
    "tanhshrink": ("return input - input.tanh()", "return input + input.tanh()"),
    "mish": ("return torch._C._nn.mish(input)", "return torch._C._nn.silu(input)"),
}


@pytest.fixture
def red_run(run_command, pytorch):
    def red_run(operators, *selection):
        # With -x, each failure would cost three new processes, and 50 failures most of an hour.
        runner = (pytorch.upstream / "test/run_test.py").read_text()
        image = with_files(pytorch.image, {"/pytorch/test/run_test.py": runner.replace('"-x", "--reruns', '"--reruns')})
        for operator in operators:
            image = with_fault(image, "nn/functional.py", *FAULTS[operator])
        where = ("--platform=cpu", "--image", image, "--sha", pytorch.sha, "--upstream", pytorch.upstream)
        return run_command("test", "--category=cpu", "--quiet", *where, *selection, code=1)

    return red_run


def test_three_faults_with_one_message_are_three_causes(red_run, run_command):
    keyword = f"test_reference_numerics_normal and float32 and not _refs and ({' or '.join(FAULTS)})"
    record = red_run(FAULTS, "-i", "test_unary_ufuncs", "-k", keyword)
    assert [case["message"].splitlines()[0] for case in record["failures"]] == [MESSAGE] * 3
    causes = run_command("triage", record["id"])["causes"]
    assert sorted(cause["where"] for cause in causes) == [f"operator nn_functional_{name}" for name in sorted(FAULTS)]
    assert {cause["message"] for cause in causes} == {MESSAGE}

    (mish,) = run_command("logs", record["id"], "--test", record["failures"][0]["id"])["logs"]
    assert mish["traceback"].strip() in mish["log"]
    assert [name for name in FAULTS if name in mish["log"]] == ["mish"]


def test_one_fault_in_many_dtypes_and_generic_tests_is_one_cause(red_run, run_command):
    record = red_run(["tanhshrink"], "-i", "test_unary_ufuncs", "test_ops", "-k", "tanhshrink")
    (cause,) = run_command("triage", record["id"])["causes"]
    print(f"{len(cause['tests'])} cases are one cause")
    assert len(cause["tests"]) == record["counts"]["failed"] >= 50
    assert len({test.partition("::")[0] for test in cause["tests"]}) == 2

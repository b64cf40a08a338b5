"""Faults in real modules, each caught by one of the first ten tests that the delta ranks."""

import pytest

from acceptance.real_pytorch import with_fault

# Each breaks only a few cases, because run_test.py retries every failure in new processes.
FAULTS = {
    "utils/dlpack.py": ("return _from_dlpack(dlpack)", "return _from_dlpack(dlpack).clone()"),
    "nn/init.py": ("return 5.0 / 3", "return 5.0 / 4"),
    "utils/flop_counter.py": ("flop = b * m * n * 2 * k", "flop = b * m * n * 2 * k + (b == 3)"),
    "futures/__init__.py": ("fut.wait() for fut in", "fut.wait() and None for fut in"),
    "nn/utils/prune.py": ("and amount > tensor_size:", "and amount > tensor_size + 100:"),
}


@pytest.mark.parametrize("module", FAULTS)
def test_a_test_in_the_top_ten_catches_the_fault(run_command, run_session, pytorch, module):
    ranked = run_command("select", "--tree", pytorch.upstream, "--changed", f"torch/{module}")["ranked"][:10]
    image = with_fault(pytorch.image, module, *FAULTS[module])
    for place, test in enumerate(ranked, 1):
        record = run_session("tests-cpu", "-i", test, "--timeout=5m", image=image, code=None)
        if failures := [failure["id"] for failure in record["failures"] if "::" in failure["id"]]:
            print(f"{module}: caught by {test}, ranked {place}")
            run_session("tests-cpu", "-i", test, "-k", failures[0].rpartition("::")[2])  # It passes without the fault.
            return
    pytest.fail(f"None of {ranked} caught it.")

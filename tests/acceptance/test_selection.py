"""Faults in real modules, each caught by one of the first ten tests that the delta ranks."""

import pytest

from acceptance.real_pytorch import with_fault

FAULTS = {
    "utils/dlpack.py": ("return _from_dlpack(dlpack)", "return _from_dlpack(dlpack).clone()"),
    "nn/modules/lazy.py": ("module._initialize_hook.remove()", "pass"),
    "utils/flop_counter.py": ("return m * n * 2 * k", "return m * n * k"),
    "utils/_pytree.py": (
        "    return tuple(values)",
        "    return kept[::-1] if len(kept := tuple(values)) == 3 else kept",
    ),
    "futures/__init__.py": ("super().set_result(result)", "super().set_result(None)"),
    "nn/utils/prune.py": ("return round(amount * tensor_size)", "return round(amount * tensor_size) + 1"),
}


@pytest.mark.parametrize("module", FAULTS)
def test_a_test_in_the_top_ten_catches_the_fault(run_command, run_session, pytorch, module):
    ranked = run_command("select", "--tree", pytorch.upstream, "--changed", f"torch/{module}")["ranked"][:10]
    image = with_fault(pytorch.image, module, *FAULTS[module])
    for place, test in enumerate(ranked, 1):
        record = run_session("tests-cpu", "-i", test, "--timeout=5m", image=image, code=None)
        if failures := [failure["id"] for failure in record["failures"] if "::" in failure["id"]]:
            print(f"{module}: caught by {test}, ranked {place}")
            healthy = run_command("repro", record["id"], "--test", failures[0], "--image", pytorch.image, "--repeat=1")
            assert healthy["results"][0]["verdict"] == "not-reproduced"
            return
    pytest.fail(f"None of {ranked} caught it.")

import time

from acceptance.real_pytorch import with_fault

SHARES = "return _from_dlpack(dlpack)"


def test_repro_confirms_a_failure_quickly_and_a_fix_passes(run_session, run_command, pytorch):
    image = with_fault(pytorch.image, "utils/dlpack.py", SHARES, f"{SHARES}.clone()")
    record = run_session("tests-cpu", "-i", "test_dlpack", image=image, code=1)
    started = time.monotonic()
    (result,) = run_command("repro", record["id"], code=1)["results"]
    ratio = record["steps"][0]["duration"] / (time.monotonic() - started)
    print(f"repro is {ratio:.1f} times as fast as the recorded command")
    assert result["verdict"] == "reproduced"
    assert ratio >= 3

    fixed = run_command("repro", record["id"], "--src", pytorch.upstream)
    assert fixed["results"][0]["verdict"] == "not-reproduced"
    assert "torch/utils/dlpack.py" in fixed["runs"][0]["edited"]

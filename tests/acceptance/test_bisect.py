from acceptance.history import make_history

TEST = "test/test_dlpack.py::TestTorchDlPackCPU::test_dlpack_shared_storage_cpu"
DLPACK, SHARES = "torch/utils/dlpack.py", "return _from_dlpack(dlpack)"
COPIES = f"{SHARES}.clone()"


def test_a_python_regression_is_named_across_native_commits_with_no_compile(run_command, pytorch, tmp_path):
    history = make_history(pytorch, tmp_path / "upstream", 40, {24: (DLPACK, SHARES, COPIES)})
    found = run_command("bisect", *history.options(), "--test", TEST, "--no-confirm")
    print(f"{found['probes']} test runs")
    (result,) = found["results"]
    assert (result["verdict"], result["commits"], found["compiles"]) == ("suspect", [history.shas[24]], 0)


def test_a_fix_is_found(run_command, pytorch, tmp_path):
    edits = {1: (DLPACK, SHARES, COPIES), 9: (DLPACK, COPIES, SHARES)}
    history = make_history(pytorch, tmp_path / "upstream", 12, edits, commented=(DLPACK, "torch/functional.py"))
    found = run_command("bisect", *history.options(good=12, bad=2), "--test", TEST, "--find-fix")
    print(f"{found['probes']} test runs")
    (result,) = found["results"]
    assert (result["verdict"], result["commits"], found["compiles"]) == ("fix", [history.shas[9]], 0)
    assert "applies cleanly to the bad end" in found["markdown"]

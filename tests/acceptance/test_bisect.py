import os
import subprocess

from acceptance.real_pytorch import GIT_ENVIRONMENT, INSTALLED_TORCH, with_files

TEST = "test/test_dlpack.py::TestTorchDlPackCPU::test_dlpack_shared_storage_cpu"
SHARES = "return _from_dlpack(dlpack)"
BROKEN = "torch/utils/dlpack.py"
NATIVE = ("aten/src/ATen/DLConvertor.cpp", "torch/csrc/Module.cpp")
# Comments only, so the binaries of 2.6.0 are right for every commit. Some land in the broken file, on both sides.
COMMENTED = ("torch/_tensor.py", NATIVE[0], BROKEN, "torch/functional.py", NATIVE[1])
COMMITS, CULPRIT = 40, 24


def test_a_python_regression_is_named_across_native_commits_with_no_compile(run_command, pytorch, tmp_path):
    upstream = tmp_path / "upstream"

    def git(*arguments):
        done = subprocess.check_output(["git", "-C", upstream, *arguments], env=os.environ | GIT_ENVIRONMENT, text=True)
        return done.strip()

    upstream.mkdir()
    git("clone", "--quiet", "--shared", "--no-checkout", pytorch.upstream, ".")
    git("sparse-checkout", "set", "--no-cone", *(f"/{path}" for path in COMMENTED))
    git("checkout", "--quiet", "main")
    shas = [pytorch.sha]
    for number in range(1, COMMITS + 1):
        if number == CULPRIT:
            (upstream / BROKEN).write_text((upstream / BROKEN).read_text().replace(SHARES, f"{SHARES}.clone()"))
        else:
            path = COMMENTED[number % len(COMMENTED)]
            comment = f"{'//' if path in NATIVE else '#'} Change {number}\n"
            (upstream / path).write_text(comment + (upstream / path).read_text())
        git("commit", "--quiet", "--all", "--message", f"Change {number}")
        shas.append(git("rev-parse", "HEAD"))
    texts = {path: (upstream / path).read_text() for path in COMMENTED}
    installed = {INSTALLED_TORCH + path.removeprefix("torch"): texts[path] for path in texts if path not in NATIVE}
    bad_image = with_files(pytorch.image, installed | {f"/pytorch/{path}": text for path, text in texts.items()})

    ends = ("--good", shas[0], "--bad", shas[-1], "--good-image", pytorch.image, "--bad-image", bad_image)
    found = run_command("bisect", *ends, "--test", TEST, "--no-confirm", "--platform=cpu", "--upstream", upstream)
    print(f"{found['probes']} test runs")
    (result,) = found["results"]
    assert (result["verdict"], result["commits"]) == ("suspect", [shas[CULPRIT]])
    assert found["compiles"] == 0

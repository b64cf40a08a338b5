"""NumPy 2.4 removed `trapz`, which a test of PyTorch 2.6.0 compares with. The acceptance image has a later NumPy."""

import subprocess
import sys

from acceptance.real_pytorch import PREFIX
from lab import serve_folder

TEST = "test/test_binary_ufuncs.py::TestBinaryUfuncsCPU::test_trapezoid_cpu"
OLDER = ["numpy==2.3.3", "sympy==1.13.3", "mpmath==1.3.0", "networkx==3.4.2", "expecttest==0.2.1", "fsspec==2024.12.0"]
RELEASES = ["2.3.4", "2.3.5", "2.4.1", "2.4.6", "2.5.0"]


def download(folder, *requirements):
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    subprocess.run([*pip, "--python-version=3.12", "--dest", folder, *requirements], check=True)


def test_numpy_and_its_first_bad_release_are_found_among_six_packages(run_command, pytorch, tmp_path):
    download(tmp_path / "good/wheels", *OLDER)
    for version in RELEASES:
        download(tmp_path / "index/numpy", f"numpy=={version}")
    install = f"{PREFIX}/bin/python -m pip install --no-index --no-deps /wheels/*.whl"
    recipe = f"FROM {pytorch.image}\nRUN --mount=type=bind,source=wheels,target=/wheels {install}\n"
    (tmp_path / "good/Containerfile").write_text(recipe)
    build = ["podman", "build", "--quiet", "--layers=false", "--pull=never", tmp_path / "good"]
    good_image = subprocess.check_output(build, text=True).split()[-1]

    ends = ("--good", pytorch.sha, "--bad", pytorch.sha, "--good-image", good_image, "--bad-image", pytorch.image)
    platform = ("--platform=cpu", "--config-dir", tmp_path / "config", "--upstream", pytorch.upstream)
    (tmp_path / "config/platforms").mkdir(parents=True)
    try:
        with serve_folder(tmp_path / "index") as index:
            (tmp_path / "config/platforms/cpu.yml").write_text(f"extends: cpu\npip_index: {index}\n")
            found = run_command("bisect", *ends, "--test", TEST, *platform)
    finally:
        subprocess.run(["podman", "rmi", "--no-prune", good_image], check=True)
    print(found["markdown"])
    (result,) = found["results"]
    assert (result["verdict"], found["compiles"]) == ("environment", 0)
    assert len(result["packages"]) >= len(OLDER)
    (culprit,) = result["culprit_packages"]
    assert (culprit["name"], culprit["before"], culprit["first_bad"]) == ("pip:numpy", "2.3.3", "2.4.1")

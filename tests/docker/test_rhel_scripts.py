"""The decisions of the toolchain's shell scripts, with stand-ins for everything that they download or install."""

import hashlib
import os
import subprocess
import tarfile
import venv
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "docker/rhel"
ROCM_FILES = [
    *("bin/hipcc", "bin/rocminfo", "lib/libamdhip64.so", "lib/librccl.so", "bitcode/ocml.bc"),
    *("lib/rocm_sysdeps/include/zlib.h", "share/amd_smi/amdsmi/__init__.py"),
]


class Image:
    """A folder in which the scripts run."""

    def __init__(self, root):
        self.root = root
        self.write("calls", "")
        self.write("etc/torchrepro/resolved.txt", "")
        self.program("bin/curl", 'while [ "$1" != --output ]; do shift; done; cp "$TOOLCHAIN_ROOT/download" "$2"')
        self.program(
            "bin/python", 'case "$*" in *"pip list"*) echo numpy==1.26.4;; *"${REFUSE:-nothing}"*) exit 1;; esac'
        )

    def write(self, name, text=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def program(self, name, body=""):
        path = self.write(name, f'#!/bin/sh\necho "${{0##*/}} $*" >>"$TOOLCHAIN_ROOT/calls"\n{body}\n')
        path.chmod(0o755)
        return path

    def run(self, script, *arguments, **env):
        env |= {"PATH": f"{self.root}/bin:{os.defpath}", "TOOLCHAIN_ROOT": str(self.root)}
        command = ["bash", SCRIPTS / script, *arguments]
        return subprocess.run(command, cwd=self.root, env=env, capture_output=True, text=True)

    @property
    def calls(self):
        return (self.root / "calls").read_text()

    @property
    def resolved(self):
        return dict(line.split("=", 1) for line in (self.root / "etc/torchrepro/resolved.txt").read_text().splitlines())


@pytest.fixture
def image(tmp_path):
    return Image(tmp_path)


def install_conda(image, checksum=None):
    image.program("miniconda/bin/conda", '[ "$1" != list ] || printf "# a comment\\nccache=4.14=h0_0\\n"')
    installer = image.program("download")
    return image.run(
        "conda.sh",
        CONDA_PREFIX=f"{image.root}/miniconda/envs/cpu_torch_build",
        MINIFORGE_VERSION="1.2-3",
        MINIFORGE_SHA256=checksum or hashlib.sha256(installer.read_bytes()).hexdigest(),
        PYTHON_VERSION="3.12",
        CCACHE_VERSION="4.14",
    )


def test_conda_creates_the_environment_and_records_its_packages(image):
    assert install_conda(image).returncode == 0
    assert f"miniforge.sh -b -p {image.root}/miniconda\n" in image.calls
    assert "python=3.12 ccache=4.14" in image.calls
    assert image.resolved.keys() == {"miniforge.url", "miniforge.sha256", "conda.ccache"}


def test_an_installer_with_the_wrong_checksum_is_not_run(image):
    done = install_conda(image, "0" * 64)
    assert done.returncode == 1
    assert "SHA-256" in done.stderr
    assert "miniforge.sh -b" not in image.calls


def install_cuda(image, installer="", nvcc="13.0.88"):
    image.program("sdk/install_cuda.sh", installer)
    image.program("cuda/bin/nvcc", f"echo 'Cuda compilation tools, release {nvcc[:4]}, V{nvcc}'")
    (image.root / "cuda/lib64/libnccl.so").parent.mkdir()
    (image.root / "cuda/lib64/libnccl.so").symlink_to(image.write("cuda/lib64/libnccl.so.2.30.7"))
    return image.run("cuda.sh", "sdk", CUDA_VERSION="13.0", CUDA_HOME=f"{image.root}/cuda")


@pytest.mark.parametrize("magma", [True, False])
def test_cuda_comes_from_the_commits_installers(image, magma):
    if magma:
        image.program("sdk/install_magma_conda.sh")
    assert install_cuda(image).returncode == 0
    assert "install_cuda.sh 13.0" in image.calls
    assert ("install_magma_conda.sh 13.0" in image.calls) == magma
    assert (image.resolved["cuda.nvcc"], image.resolved["cuda.nccl"]) == ("13.0.88", "libnccl.so.2.30.7")


@pytest.mark.parametrize(
    ("fault", "message"), [({"installer": "exit 1"}, "install_cuda.sh failed"), ({"nvcc": "13.2.51"}, "'13.2.51'")]
)
def test_a_commit_without_this_cuda_is_refused(image, fault, message):
    done = install_cuda(image, **fault)
    assert done.returncode == 1
    assert message in done.stderr


def install_rocm(image, files):
    with tarfile.open(image.root / "download", "w:gz") as archive:
        for name in files:
            archive.addfile(tarfile.TarInfo(f"./{name}"))
    rocm = f"{image.root}/rocm"
    venv.create(image.root / "env", symlinks=True)
    image.program("bin/python", f'exec {image.root}/env/bin/python "$@"')
    return image.run(
        "rocm.sh", ROCM_VERSION="7.14.0", ROCM_SHA256="", ROCM_PATH=rocm, HIP_DEVICE_LIB_PATH=f"{rocm}/bitcode"
    )


def test_rocm_records_the_checksum_of_what_it_got(image):
    assert install_rocm(image, ROCM_FILES).returncode == 0
    assert image.resolved["rocm.sha256"] == hashlib.sha256((image.root / "download").read_bytes()).hexdigest()
    assert image.resolved["rocm.url"].endswith("-7.14.0.tar.gz")


def test_amdsmi_is_imported_from_beside_its_library(image):
    install_rocm(image, ROCM_FILES)
    found = subprocess.check_output([image.root / "env/bin/python", "-Ic", "import amdsmi; print(amdsmi.__file__)"])
    assert found.decode() == f"{image.root}/rocm/share/amd_smi/amdsmi/__init__.py\n"


@pytest.mark.parametrize("lacking", ["ocml.bc", "rocm_sysdeps", "amd_smi"])
def test_rocm_with_another_layout_is_refused(image, lacking):
    done = install_rocm(image, [name for name in ROCM_FILES if lacking not in name])
    assert done.returncode == 1
    assert lacking in done.stderr


@pytest.mark.parametrize("pins", [".ci/docker/requirements-ci.txt", ".ci/requirements-ci.txt"])
def test_pinned_requirements_go_first_wherever_the_commit_keeps_them(image, pins):
    image.write(pins)
    image.write("requirements.txt")
    assert image.run("requirements.sh", ".").returncode == 0
    assert [call.split()[-1] for call in image.calls.splitlines()[:2]] == [pins, "requirements.txt"]
    assert image.resolved == {"pip.numpy": "1.26.4"}


def test_a_commit_without_pinned_requirements_is_refused(image):
    done = image.run("requirements.sh", ".")
    assert (done.returncode, image.calls) == (1, "")
    assert "requirements-ci.txt" in done.stderr


@pytest.mark.parametrize(
    ("refused", "code", "source"), [("", 0, "pinned"), ("+git", 0, "release"), ("triton-rocm", 1, None)]
)
def test_triton_is_the_commits_pin_or_else_its_release(image, refused, code, source):
    image.write(".ci/docker/triton_version.txt", "3.8.0\n")
    image.write(".ci/docker/ci_commit_pins/triton.txt", "0123456789" * 4 + "\n")
    done = image.run("triton.sh", ".", "triton-rocm", REFUSE=refused)
    assert (done.returncode, image.resolved.get("triton.source")) == (code, source)
    assert "triton-rocm==3.8.0+git01234567\n" in image.calls
    assert ("fallback.triton" in image.resolved) == (source == "release")


def test_the_build_leaves_only_the_torch_wheel(image):
    image.program(".ci/pytorch/build.sh", "mkdir dist; touch dist/torch-2.whl dist/rocm_composable_kernel-1.whl")
    assert image.run("build.sh", CONDA_PREFIX="/env").returncode == 0
    assert [path.name for path in (image.root / "dist").iterdir()] == ["torch-2.whl"]


def test_a_failed_compile_keeps_its_exit_code(image):
    image.program(".ci/pytorch/build.sh", "exit 137")
    assert image.run("build.sh", CONDA_PREFIX="/env").returncode == 137


@pytest.mark.parametrize("installed", [True, False])
def test_upstream_hears_of_a_bucket_only_if_sccache_is_there(image, installed):
    image.program(".ci/pytorch/build.sh", 'mkdir dist; printf %s "$SCCACHE_BUCKET"')
    if installed:
        image.program("bin/sccache")
    assert image.run("build.sh", CONDA_PREFIX="/env", SCCACHE_BUCKET="objects").stdout == "objects" * installed

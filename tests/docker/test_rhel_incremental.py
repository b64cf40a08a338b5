"""incremental.sh, in a tree that the real scikit-build-core configured with install rules like PyTorch's."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from lab import ROOT, Upstream, lacking

PROJECT = {
    "pyproject.toml": """
        [build-system]
        requires = ["scikit-build-core"]
        build-backend = "scikit_build_core.build"
        [project]
        name = "torch"
        version = "1"
        [tool.scikit-build]
        build-dir = "build"
        install.strip = false
        wheel.install-dir = "torch"
    """,
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.20)
        project(torch C)
        add_library(core SHARED core.c)
        install(TARGETS core DESTINATION lib)
        add_library(extension MODULE extension.c)
        add_custom_target(version ALL git rev-parse HEAD > torch/version.py WORKING_DIRECTORY ${CMAKE_SOURCE_DIR})
        install(TARGETS extension DESTINATION ${SKBUILD_PLATLIB_DIR}/torch)
        install(FILES torch/version.py torch/runtime.h vendored.h DESTINATION ${SKBUILD_PLATLIB_DIR}/torch)
    """,
    ".gitignore": "build/\n*.so\ntorch/version.py\n",
    "core.c": "int core = 1;\n",
    "extension.c": "int extension = 1;\n",
    "vendored.h": "",
    "torch/__init__.py": "",
    "torch/runtime.h": "// One\n",
    "tools/amd_build/build_amd.py": "print('hipified')\n",
}
BUILT = ["torch/lib/libcore.so", "torch/libextension.so", "torch/runtime.h", "torch/version.py"]


def build_wheel(tree, folder):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--wheel-dir", folder, tree.path], check=True)
    with zipfile.ZipFile(next(folder.iterdir())) as wheel:
        return {name: wheel.read(name) for name in BUILT}


def build_incrementally(tree, name="linux"):
    env = {"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}", "TMPDIR": os.environ["TMPDIR"]}
    env |= {"BUILD_ENVIRONMENT": name, "MAX_JOBS": "1", "CONDA_PREFIX": "/env"}
    command = ["bash", ROOT / "docker/rhel/incremental.sh"]
    return subprocess.run(command, cwd=tree.path, env=env, capture_output=True, text=True)


@pytest.fixture
def tree(tmp_path, monkeypatch):
    if not (shutil.which("cmake") and shutil.which("ninja")):
        lacking("cmake or ninja is not installed")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    tree = Upstream(tmp_path / "tree")
    tree.path.mkdir()
    tree.git("init", "--quiet")
    tree.commit(PROJECT)
    build_wheel(tree, tmp_path / "first")
    return tree


@pytest.mark.slow
def test_the_tree_gets_what_the_wheel_would_and_stays_clean(tree, tmp_path):
    tree.commit({"core.c": ("1", "2"), "extension.c": ("1", "2"), "torch/runtime.h": ("One", "Two")})
    before = (tree.path / "torch/runtime.h").stat().st_mtime_ns
    done = build_incrementally(tree)
    assert (done.returncode, "hipified" in done.stdout) == (0, False), done.stderr
    listed = tree.read("build/install_manifest.txt").splitlines()
    assert sorted(listed) == [str(tree.path / name) for name in BUILT]
    assert tree.git("status", "--porcelain") == ""  # Upstream's next full build demands it.
    assert (tree.path / "torch/runtime.h").stat().st_mtime_ns == before
    assert {name: (tree.path / name).read_bytes() for name in BUILT} == build_wheel(tree, tmp_path / "second")

    tree.commit({"core.c": "not C"})
    done = build_incrementally(tree, "linux-rocm7.14")
    assert (done.returncode, done.stdout.split()[0]) == (1, "hipified")

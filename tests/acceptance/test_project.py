"""--project with real setuptools: pytorch-warmup (MIT) from its sources on PyPI, and a C++ extension."""

import json
import ssl
import subprocess
import sys
from dataclasses import replace

import pytest

from acceptance.history import make_history
from acceptance.real_pytorch import prepare_next, with_compiler
from lab import Upstream
from projects import new_repository

NAME, VERSION = "pytorch_warmup", "0.2.0"
YOURS = "suite/test/test_radam.py::TestRAdam::test_radam"
THEIRS = "suite/test/test_base.py::TestBase::test_linear_chaining"
TOGETHER = "suite/test/test_untuned.py::TestUntuned::test_untuned_exponetial"
SCHEDULERS, IN_PYTHON = "torch/optim/lr_scheduler.py", ("torch/functional.py", "torch/_tensor.py")
NO_WARMUP = "RAdamWarmup.warmup_factor = lambda *_, **__: 1.0"
NEEDS_AN_ALIAS = """
def _factor(*arguments, **named):
    from torch.optim.lr_scheduler import _LRScheduler
    return ExponentialWarmup.warmup_factor(*arguments, **named)

UntunedExponentialWarmup.warmup_factor = _factor
"""
EXTENSION = {
    "pyproject.toml": '[build-system]\nrequires = ["setuptools", "torch"]\nbuild-backend = "setuptools.build_meta"\n',
    "setup.py": """from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

setup(
    name="stamp",
    version="1",
    packages=["stamp"],
    install_requires=["torch"],
    ext_modules=[CppExtension("stamp._C", ["csrc/stamp.cpp"], extra_compile_args=["-O0", "-g0"])],
    cmdclass={"build_ext": BuildExtension},
)
""",
    # The first function comes from torch's headers, and the second from one of its libraries.
    "csrc/stamp.cpp": """#include <c10/core/DeviceType.h>
#include <torch/version.h>

extern "C" int built_for() { return TORCH_VERSION_MINOR; }
extern "C" int knows_the_cpu() { return c10::DeviceTypeName(c10::kCPU) == "CPU"; }
""",
    "stamp/__init__.py": """import ctypes, importlib.util
import torch

library = ctypes.CDLL(importlib.util.find_spec("stamp._C").origin)
""",
    "tests/test_stamp.py": """import torch
from stamp import library

def test_it_was_built_for_this_torch():
    assert library.built_for() == int(torch.__version__.split(".")[1])
    assert library.knows_the_cpu()
""",
}


@pytest.fixture
def config(tmp_path):
    """The words with which pip in a container trusts what this host trusts."""
    bundle = ssl.get_default_verify_paths().cafile
    (tmp_path / "config/platforms").mkdir(parents=True)
    trust = f"ca_bundle: {json.dumps(bundle)}\n" if bundle else ""
    (tmp_path / "config/platforms/cpu.yml").write_text(f"extends: cpu\n{trust}")
    return "--config-dir", tmp_path / "config"


@pytest.fixture
def warmup(tmp_path):
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", f"--no-binary={NAME}"]
    subprocess.run([*download, "--dest", tmp_path, f"{NAME}=={VERSION}"], check=True)
    subprocess.run(["tar", "--no-same-owner", "-xf", f"{NAME}-{VERSION}.tar.gz"], cwd=tmp_path, check=True)
    project = Upstream(tmp_path / f"{NAME}-{VERSION}")
    project.git("init", "--quiet", "--initial-branch=main")
    return project


def named(result):
    return result and (result["verdict"], result["repository"], result["commits"])


def test_yours_pytorchs_and_only_together_are_told_apart(run_command, pytorch, warmup, config, tmp_path):
    def add(name, text):
        return warmup.commit({name: f"{warmup.read(name)}\n{text}\n"})

    good = warmup.commit(message=VERSION)
    needs_the_alias = add(f"{NAME}/untuned.py", NEEDS_AN_ALIAS)
    add("setup.py", "# A comment, for which the project is built again.")
    ours = add(f"{NAME}/radam.py", NO_WARMUP)
    add(f"{NAME}/base.py", "# A comment.")
    edits = {
        2: (SCHEDULERS, "self.step_size = step_size", "self.period = step_size"),
        4: (SCHEDULERS, "class _LRScheduler(", "class _OldScheduler("),
    }
    history = make_history(pytorch, tmp_path / "upstream", 5, edits, commented=IN_PYTHON)

    found = run_command("bisect", *history.options(), *config, "--project", warmup.path, "--project-good", good)
    print(f"{found['probes']} test runs\n{found['markdown']}")
    results = {result["test"]: result for result in found["results"]}
    assert {test: (named(result), named(result["together_with"])) for test, result in results.items()} == {
        YOURS: (("culprit", "project", [ours]), None),
        THEIRS: (("culprit", "pytorch", [history.shas[2]]), None),
        TOGETHER: (("culprit", "project", [needs_the_alias]), ("culprit", "pytorch", [history.shas[4]])),
    }
    for test, said in {YOURS: "It is yours", THEIRS: "It is PyTorch's", TOGETHER: "It fails only together"}.items():
        assert results[test]["notes"][0].startswith(said)
    assert found["compiles"] == 0
    assert warmup.git("status", "--porcelain", "--ignored") == ""


def test_an_extension_is_compiled_for_a_new_torch_and_not_for_a_python_change(
    run_command, pytorch, config, tmp_path, capfd
):
    def compiles(image, sha, upstream):
        torch = ("--platform=cpu", "--image", image, "--sha", sha, "--upstream", upstream)
        record = run_command("test", "--category=cpu", *torch, *config, "--project", project.path)
        assert record["counts"]["passed"] == 1
        said = " ".join(capfd.readouterr().err.split())
        is_compiled = "Compiled the project's extension" in said
        assert is_compiled != ("extension is not compiled again" in said), said
        return is_compiled

    project = new_repository(tmp_path / "stamp", EXTENSION)
    old, new = (replace(one, image=with_compiler(one.image)) for one in (pytorch, prepare_next(pytorch)))
    history = make_history(old, tmp_path / "upstream", 1, {}, commented=IN_PYTHON)
    assert compiles(old.image, old.sha, old.upstream)
    assert not compiles(history.image(1), history.shas[1], history.upstream)
    assert compiles(new.image, new.sha, new.upstream)

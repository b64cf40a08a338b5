"""Real PyTorch, compiled night after night in one tree. The tests run in order, and each builds on the last commit."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lab import ROOT, TORCHREPRO

NOX = ROOT / "scripts/nox"
INVOKE = (sys.executable, "-m", "invoke")
SHAPE = "aten/src/ATen/native/TensorShape.cpp"
DIAGFLAT = "return self.contiguous().view(-1).diag(offset);"
SHARES = "return _from_dlpack(dlpack)"
INSTALLED_FILES = """
import hashlib, importlib.metadata, json
files = (file for file in importlib.metadata.files("torch") if file.suffix != ".pyc")
print(json.dumps({str(file): hashlib.sha256(file.read_binary()).hexdigest() for file in files}))
"""


def build(host, sha):
    """Return the image, and the sources that were compiled for it."""
    record = host.run(NOX, "-s", "build", "--", "--sha", sha)
    steps = [step for step in record["steps"] if step["kind"] != "toolchain"]
    assert [(step["kind"], step["outcome"]) for step in steps] == [
        (kind, "passed") for kind in ("compile", "install", "verify")
    ]
    (log,) = Path(record["path"]).glob("logs/*-compile.log")
    objects = re.findall(r"\] Building \w+ object \S+/(\S+)\.o$", log.read_text(), re.MULTILINE)
    print(f"{len(objects)} objects {objects[:20]}, cache {record['compiler_cache']}, {[s['duration'] for s in steps]}")
    return record["image"]["id"], set(objects)


def python(image, code):
    command = ["podman", "run", "--rm", image, "python", "-c", code]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def comment(upstream, path, mark):
    return {path: f"{upstream.read(path)}{mark} A comment.\n"}


@pytest.fixture(scope="module")
def first_build(host):
    """What it installed. The tree is empty in the first run, and at the end of the last run's history after that."""
    image, _ = build(host, host.base)
    return json.loads(python(image, INSTALLED_FILES))


def test_the_cpu_tests_pass(host, first_build):
    record = host.run(NOX, "-s", "tests-cpu", "--", "--sha", host.base, "--tier=sanity")
    print(record["counts"])
    assert [step["counts"]["passed"] > 0 for step in record["steps"]] == [True] * 3


def test_a_python_change(host, first_build):
    change = {"torch/utils/added.py": "", "torch/utils/file_baton.py": None}
    image, objects = build(host, host.upstream.commit(change))
    assert objects == set()
    installed = json.loads(python(image, INSTALLED_FILES))
    assert [path in installed for path in change] == [True, False]


def test_a_change_to_a_source(host, first_build):
    refusal = f'TORCH_CHECK(offset < 99, "planted"); {DIAGFLAT}'
    image, objects = build(host, host.upstream.commit({SHAPE: (DIAGFLAT, refusal)}))
    assert objects == {"TensorShape.cpp"}
    assert python(image, "import torch\ntry: torch.ones(1).diagflat(99)\nexcept Exception as e: print(e)") == "planted"


def test_a_change_to_a_header_that_the_generated_shim_includes(host, first_build):
    header = "torch/csrc/inductor/aoti_torch/utils.h"
    image, objects = build(host, host.upstream.commit(comment(host.upstream, header, "//")))
    assert "c_shim_cpu.cpp" in objects
    assert len(objects) < 20
    assert (
        json.loads(python(image, INSTALLED_FILES))[f"torch/include/{header}"] != first_build[f"torch/include/{header}"]
    )


def test_a_change_to_the_operators(host, first_build):
    # A tag reaches few generated files. A new operator would reach the precompiled headers, and so every file.
    entry = "- func: diagflat(Tensor self, int offset=0) -> Tensor\n"
    change = {"aten/src/ATen/native/native_functions.yaml": (entry, f"{entry}  tags: core\n")}
    image, objects = build(host, host.upstream.commit(change))
    assert "RegisterSchema.cpp" in objects
    assert len(objects) < 20
    assert python(image, "import torch; print(torch.Tag.core in torch.ops.aten.diagflat.default.tags)") == "True"


def test_a_step_back_gives_the_first_build_again(host, first_build):
    host.remove_images()
    image, objects = build(host, host.base)
    assert {"TensorShape.cpp", "c_shim_cpu.cpp", "RegisterSchema.cpp"} <= objects
    installed = json.loads(python(image, INSTALLED_FILES))
    assert installed.keys() == first_build.keys()
    # These two hold the time and the place of the installation.
    differing = {Path(path).name for path in installed if installed[path] != first_build[path]}
    assert differing <= {"RECORD", "direct_url.json"}


def test_bisect_confirms_a_native_and_a_python_culprit(host, first_build):
    upstream = host.upstream
    upstream.git("reset", "--quiet", "--hard", host.base)
    upstream.commit(comment(upstream, "aten/src/ATen/native/Itertools.cpp", "//"))
    native = upstream.commit({SHAPE: (DIAGFLAT, DIAGFLAT.replace("offset", "-offset"))})
    upstream.commit(comment(upstream, "torch/functional.py", "#"))
    in_python = upstream.commit({"torch/utils/dlpack.py": (SHARES, f"{SHARES}.clone()")})
    upstream.commit(comment(upstream, "aten/src/ATen/native/Fill.cpp", "//"))
    bad = upstream.commit(comment(upstream, "torch/_tensor.py", "#"))
    culprits = {
        "test/test_tensor_creation_ops.py::TestTensorCreationCPU::test_diagflat_cpu": native,
        "test/test_dlpack.py::TestTorchDlPackCPU::test_dlpack_shared_storage_cpu": in_python,
    }
    host.run(*TORCHREPRO, "build", "--sha", bad)
    found = host.run(*INVOKE, "bisect", "--good", host.base, "--bad", bad, "--test", *culprits)
    print(f"{found['compiles']} compiles, {found['probes']} test runs")
    assert {result["test"]: (result["verdict"], result["commits"]) for result in found["results"]} == {
        test: ("culprit", [sha]) for test, sha in culprits.items()
    }
    steps = json.loads(Path(found["path"], "run.json").read_text())["steps"]
    assert found["compiles"] == sum(step["kind"] == "compile" for step in steps) > 0
    assert not any(step["kind"] == "install" for step in steps)

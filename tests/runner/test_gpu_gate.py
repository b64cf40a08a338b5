"""No GPU test runs until torch has used each GPU that it was given, and has seen no other."""

import json
import shutil
from pathlib import Path

import pytest

from lab import Machine, Upstream, outcomes

pytestmark = pytest.mark.slow

# As in real torch, the count comes from NVML and says nothing of whether CUDA can start.
CUDA = """
import os
def device_count(): return int(os.environ["LISTED"])
def is_available(): return os.environ["BROKEN"] != "all"
def check(device):
    if device.startswith("cuda") and os.environ["BROKEN"] in ("all", device):
        raise RuntimeError("Error 802: system not yet initialized")
"""
TENSOR = ("        self.device = device\n", "        self.device = device\n        cuda.check(device)\n")


@pytest.fixture(scope="module")
def built(sample, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gate")
    upstream = Upstream(Path(shutil.copytree(sample.path, folder / "upstream")))
    upstream.git("reset", "--quiet", "--hard", sample.nights[-2])
    upstream.commit({"torch/cuda/__init__.py": CUDA, "torch/_tensor.py": TENSOR})
    machine = Machine(folder / "machine", upstream.path)
    machine.sha = upstream.commit({"torch/_tensor.py": ("import _C, autograd", "import _C, autograd, cuda")})
    machine.configure(engine="host")
    machine.show_gpus(2)
    machine.run("build", "--sha", machine.sha)
    return machine


@pytest.mark.parametrize(
    ("category", "listed", "broken", "words"),
    [
        ("sgpu", 1, "all", "Error 802"),
        ("mgpu", 2, "cuda:1", "Error 802"),
        ("sgpu", 8, "", "given 1 GPU, and torch sees 8"),
    ],
)
def test_gpus_that_are_only_counted_prove_nothing(built, category, listed, broken, words):
    built.env |= {"LISTED": str(listed), "BROKEN": broken}
    record = built.test(built.sha, "-i", "test_nn", "--allow-skip", "--allow-failures", category=category, code=3)
    assert list(outcomes(record).values()) == ["error", "not-run", "not-run"]
    assert words in record["reason"]


def test_a_record_whose_gate_only_counted_is_replayed_with_one_that_uses_the_gpus(built):
    built.env |= {"LISTED": "1", "BROKEN": ""}
    record = built.test(built.sha, "-i", "test_nn", category="sgpu")
    for step in record["steps"][::2]:
        step["argv"] = ["python", "-c", 'import torch; print("GPUs:", torch.cuda.device_count())']
    Path(record["path"], "run.json").write_text(json.dumps(record))
    replay = ("test", "--category=sgpu", "--replay", record["id"])
    assert built.inspect(*replay)["conclusion"] == "success"
    built.env["BROKEN"] = "all"
    assert "Error 802" in built.inspect(*replay, code=3)["reason"]

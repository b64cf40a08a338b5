"""`gpu.vendor: other`, with stand-in device nodes and a stand-in torch.xpu that counts them as Level Zero would."""

import os
import stat

import pytest

from lab import outcomes

XPU = """
import glob, os

def device_count():
    nodes = sorted(glob.glob(os.environ["NODES"]), key=len)
    mask = os.environ.get("ZE_AFFINITY_MASK")
    seen = nodes if mask is None else [nodes[int(at)] for at in mask.split(",") if at and int(at) < len(nodes)]
    print("It sees", *map(os.path.basename, seen))
    return len(seen)
"""


@pytest.fixture
def xpu(machine, upstream, tmp_path):
    (tmp_path / "dri").mkdir()
    for number in (9, 10):
        os.mknod(tmp_path / f"dri/renderD{number}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    machine.upstream, pattern = upstream.path, f"{tmp_path}/dri/renderD*"
    machine.sha = upstream.commit(
        {"torch/xpu.py": XPU, "torch/__init__.py": ("cuda, nn, version", "cuda, nn, version, xpu")}
    )
    gpu = {"vendor": "other", "device": "xpu", "nodes": [pattern], "visible_variable": "ZE_AFFINITY_MASK"}
    categories = {"sgpu": {"critical": ["test_torch"], "env": {"PYTORCH_TESTING_DEVICE_ONLY_FOR": "cpu"}}}
    machine.configure(gpu=gpu, env={"NODES": pattern}, categories=categories)
    return machine


@pytest.mark.parametrize("engine", ["podman", "host"])
def test_a_run_gets_the_device_that_it_was_given_and_no_other(podman, xpu, engine):
    xpu.env["ZE_AFFINITY_MASK"] = "1"
    record = xpu.test(xpu.sha, "--build", f"--engine={engine}", category="sgpu")
    assert (set(outcomes(record).values()), record["host"]["gpus"]) == ({"passed"}, ["xpu"])
    assert "It sees renderD10\n" in next(xpu.home.glob(f"runs/{record['id']}/logs/001*")).read_text()
    assert "this host has 1" in xpu.test(xpu.sha, f"--engine={engine}", category="mgpu", code=4)["reason"]
    blind = xpu.test(xpu.sha, f"--engine={engine}", "--env=NODES=/none", category="sgpu", code=3)
    assert "given 1 GPU, and torch sees 0" in blind["reason"]


@pytest.mark.parametrize(
    ("gpu", "words"),
    [
        ({"vendor": "other", "nodes": ["/dev/a*"]}, "needs its `device`"),
        ({"vendor": "other", "device": "xpu"}, "either `nodes` or a `cdi_kind`"),
        ({"nodes": ["/dev/a*"]}, "go with vendor: other"),
        ({"vendor": "other", "device": "xpu; exit()", "nodes": ["/dev/a*"]}, "gpu.device"),
    ],
)
def test_half_a_description_is_refused(machine, sample, gpu, words):
    machine.configure(gpu=gpu)
    assert words in machine.run("build", "--dry-run", "--sha", sample.nights[-1], code=2).stderr

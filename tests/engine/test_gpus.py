from pathlib import Path

import pytest

from torchrepro.config.schema import GpuAccess
from torchrepro.engine import gpus
from torchrepro.engine.base import Placement
from torchrepro.engine.podman_line import Policy, run_line
from torchrepro.model.plan import Mount, Needs, Step
from torchrepro.util.errors import UsageError

NVIDIA, AMD = GpuAccess("nvidia"), GpuAccess("amd", groups=("video", "render"))


@pytest.fixture
def four_gpus(new_machine, monkeypatch):
    machine = new_machine()
    lines = [
        f"GPU {n}: NVIDIA H100 80GB HBM3 (UUID: GPU-{n}f00)\n  MIG 1g.10gb Device 0: (UUID: MIG-1)" for n in range(4)
    ]
    machine.program("nvidia-smi", "echo '" + "\n".join(lines) + "'")
    monkeypatch.setenv("PATH", machine.env["PATH"])


@pytest.fixture
def two_amd_gpus(tmp_path, monkeypatch):
    for node, (simd, minor) in {0: (0, 0), 2: (1024, 128), 10: (1024, 136)}.items():
        (tmp_path / str(node)).mkdir()
        properties = f"simd_count {simd}\ngfx_target_version 90010\ndrm_render_minor {minor}\n"
        (tmp_path / str(node) / "properties").write_text(properties)
    monkeypatch.setattr(gpus, "KFD_NODES", tmp_path)


@pytest.mark.parametrize(
    ("chosen", "environment", "indexes"),
    [
        ((), {}, [0, 1, 2, 3]),
        ((), {"CUDA_VISIBLE_DEVICES": "3, 1"}, [3, 1]),
        ((), {"CUDA_VISIBLE_DEVICES": ""}, []),
        ((), {"CUDA_VISIBLE_DEVICES": "0,-1,2"}, [0]),
        ((), {"CUDA_VISIBLE_DEVICES": "GPU-2f"}, [2]),
        ((), {"NVIDIA_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "1"}, [3]),
        ((), {"NVIDIA_VISIBLE_DEVICES": "all"}, [0, 1, 2, 3]),
        (("2",), {"CUDA_VISIBLE_DEVICES": "0"}, [2]),
    ],
)
def test_visible_devices(four_gpus, chosen, environment, indexes):
    assert [gpu.index for gpu in gpus.take_inventory(NVIDIA, chosen, environment).usable] == indexes


def test_a_gpu_that_is_not_there_is_refused(four_gpus):
    with pytest.raises(UsageError, match="Choose from: 0, 1, 2, 3"):
        gpus.take_inventory(NVIDIA, ("4",), {})


def line(policy, allocation, needs):
    step = Step(name="x", kind="tests", image="image", argv=("true",), needs=needs)
    volumes = {"reports": Path("/r"), "cache": Path("/c")}
    return " ".join(run_line(step, Placement("name", "owner", volumes, allocation), policy))


def test_an_amd_gpu_is_held_by_its_render_node_and_rootless_keeps_its_groups(two_amd_gpus):
    inventory = gpus.take_inventory(AMD, (), {"HIP_VISIBLE_DEVICES": "1"})
    assert [gpu.model for gpu in inventory.installed] == ["gfx90a", "gfx90a"]
    needs = Needs(timeout=1, max_gpus="all")
    rootless = line(Policy(AMD, rootless=True), inventory.allocate(needs), needs)
    assert "--device /dev/kfd --device /dev/dri/renderD136 --group-add=keep-groups --workdir" in rootless


def test_selinux_labels_run_folders_privately_and_caches_for_all():
    needs = Needs(timeout=1, mounts=(Mount("reports", "/a", True), Mount("cache", "/b")))
    assert "--volume /r:/a:rw,Z --volume /c:/b:ro,z" in line(Policy(selinux=True), gpus.Allocation(), needs)

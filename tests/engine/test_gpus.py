import re
from functools import partial
from pathlib import Path

import pytest

from torchrepro.config.schema import GpuAccess
from torchrepro.engine import cdi, gpus
from torchrepro.engine.base import Placement
from torchrepro.engine.container_line import Policy
from torchrepro.engine.podman_line import run_line
from torchrepro.model.plan import Mount, Needs, Step
from torchrepro.util.errors import UsageError

NVIDIA, AMD = GpuAccess("nvidia"), GpuAccess("amd", groups=("video", "render"))


@pytest.fixture
def nvidia_smi(new_machine, monkeypatch):
    machine = new_machine()
    monkeypatch.setenv("PATH", machine.env["PATH"])
    return partial(machine.program, "nvidia-smi")


@pytest.fixture
def four_gpus(nvidia_smi):
    nvidia_smi("".join(f"echo 'GPU {n}: NVIDIA H100 80GB HBM3 (UUID: GPU-{n}f00)';" for n in range(4)))


@pytest.fixture
def amd_gpus(tmp_path, monkeypatch):
    def install(*unique_ids):
        for node, unique_id in zip((0, 2, 10, 11), (None, *unique_ids), strict=False):
            (tmp_path / str(node)).mkdir()
            properties = f"simd_count {node and 1024}\ngfx_target_version 90010\ndrm_render_minor {126 + node}\n"
            (tmp_path / str(node) / "properties").write_text(f"{properties}unique_id {unique_id or 0}\n")

    monkeypatch.setattr(gpus, "KFD_NODES", tmp_path)
    return install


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


MIG_HOST = """case $1 in -L) cat <<END
GPU 0: NVIDIA A100 (UUID: GPU-aaaa)
  MIG 3g.20gb     Device  0: (UUID: MIG-a000)
  MIG 1g.5gb      Device  1: (UUID: MIG-a111)
GPU 1: NVIDIA A100 (UUID: GPU-bbbb)
GPU 2: NVIDIA A100 (UUID: GPU-cccc)
END
;; *) printf 'GPU-aaaa, Enabled\\nGPU-bbbb, Enabled\\nGPU-cccc, Disabled\\n'; esac"""


@pytest.mark.parametrize(
    ("chosen", "environment", "usable", "spare"),
    [
        ((), {}, ["GPU-cccc"], []),
        (("2",), {}, ["GPU-cccc"], []),
        (("0",), {}, ["MIG-a000"], ["MIG-a111"]),
        (("0:1",), {}, ["MIG-a111"], []),
        ((), {"CUDA_VISIBLE_DEVICES": "MIG-a111,MIG-a000"}, ["MIG-a111"], ["MIG-a000"]),
    ],
)
def test_a_gpu_with_mig_on_is_never_given_whole(nvidia_smi, chosen, environment, usable, spare):
    nvidia_smi(MIG_HOST)
    found = gpus.take_inventory(NVIDIA, chosen, environment)
    assert [gpu.name for gpu in found.installed] == ["0:0", "0:1", "2"]
    assert ([gpu.uuid for gpu in found.usable], [gpu.uuid for gpu in found.spare]) == (usable, spare)
    assert gpus.Allocation(found.usable).visible(None) == usable[0]


def test_a_process_outside_a_container_is_told_the_numbers_of_its_gpus(four_gpus):
    granted = gpus.Allocation(gpus.take_inventory(NVIDIA, ("3", "1"), {}).usable)
    assert [granted.visible(own) for own in (None, "1", "2", "")] == ["3,1", "1", "", ""]


def test_without_nvidia_smi_the_cdi_file_names_the_gpus_that_this_job_may_open(nvidia_smi, tmp_path, monkeypatch):
    def offer(names):
        entries = "".join(
            f"- name: {name}\n  containerEdits:\n    deviceNodes:\n"
            f"    - {{path: /dev/nvidia{node}, hostPath: {tmp_path}/node{node}}}\n    - path: /dev/dri/card9\n"
            for name, node in names.items()
        )
        (tmp_path / "nvidia.yaml").write_text(f"cdiVersion: 0.5.0\nkind: nvidia.com/gpu\ndevices:\n{entries}")

    nvidia_smi("exit 127")
    monkeypatch.setattr(cdi, "FOLDERS", [tmp_path])
    monkeypatch.setattr(gpus, "NVIDIA_DRIVER", tmp_path)
    (tmp_path / "damaged.yaml").write_text("kind: nvidia.com/gpu\ndevices: [")
    (facts := tmp_path / "gpus/0000:07:00.0/information").parent.mkdir(parents=True)
    facts.write_text("Model: \t\t NVIDIA H100\nIRQ:   \t\t 18\nGPU UUID: \t GPU-ffff\n")
    for node in (1, 2, 3):
        (tmp_path / f"node{node}").touch()
    numbers = {"0": 0, "1": 1, "2": 2, "3:0": 3}
    offer(numbers | {"GPU-aaaa": 2, "GPU-cccc": 0, "GPU-ffff": 1, "MIG-dddd": 3})
    found = gpus.take_inventory(NVIDIA, (), {"CUDA_VISIBLE_DEVICES": "0"})
    assert {gpu.name: gpu.identity for gpu in found.installed} == {"0": "GPU-ffff", "1": "GPU-aaaa", "2:0": "MIG-dddd"}
    assert found.usable == (gpus.Gpu(0, "NVIDIA H100", "GPU-ffff", beside_mig=True),)

    offer(numbers)
    found = gpus.take_inventory(NVIDIA, (), {})
    assert found.broken
    assert "names no GPU by its UUID" in found.remark


def line(policy, allocation, needs, **env):
    step = Step(name="x", kind="tests", image="image", argv=("true",), needs=needs, env=env)
    volumes = {"reports": Path("/r"), "cache": Path("/c")}
    return " ".join(run_line(step, Placement("name", "owner", volumes, allocation), policy))


@pytest.mark.parametrize(
    ("unique_ids", "names"),
    [((1, 0xAB, 0xCD), "GPU-00000000000000cd,GPU-00000000000000ab"), ((0, 0, 0), "2,1"), ((7, 7, 7), "2,1")],
    ids=["UUIDs", "cards with none", "partitions of one card"],
)
def test_rootless_rocm_gets_every_node_and_is_told_which_gpus_are_its_own(amd_gpus, unique_ids, names):
    amd_gpus(*unique_ids)
    inventory, needs = gpus.take_inventory(AMD, (), {"HIP_VISIBLE_DEVICES": "2,1"}), Needs(timeout=1, max_gpus="all")
    assert [gpu.model for gpu in inventory.installed] == ["gfx90a"] * 3
    rootless = partial(line, Policy(AMD, rootless=True), inventory.allocate(needs), needs)
    assert f"/dev/kfd --device /dev/dri --group-add=keep-groups --env ROCR_VISIBLE_DEVICES={names} " in rootless()
    assert re.findall(r"ROCR\w+=(\S+)", rootless(ROCR_VISIBLE_DEVICES="1,2")) == names.split(",")[1:]


def test_with_root_rocm_gets_only_its_nodes_even_if_they_are_all_that_the_job_sees(amd_gpus):
    amd_gpus(1, 2)
    needs = Needs(timeout=1, max_gpus="all")
    found = line(Policy(AMD), gpus.take_inventory(AMD, (), {}).allocate(needs), needs)
    assert re.findall(r"--device (\S+)", found) == ["/dev/kfd", "/dev/dri/renderD128", "/dev/dri/renderD136"]
    assert "ROCR_VISIBLE_DEVICES=0,1 " in found


def test_an_amd_card_with_no_driver_is_a_fault_and_not_a_reason_to_skip(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "KFD_NODES", tmp_path / "absent")
    monkeypatch.setattr(gpus, "PCI_DEVICES", tmp_path)
    assert not gpus.take_inventory(AMD, (), {}).broken
    (card := tmp_path / "0000:83:00.0").mkdir()
    (card / "vendor").write_text("0x1002\n")
    (card / "class").write_text("0x120000\n")
    assert gpus.take_inventory(AMD, (), {}).broken


def test_selinux_labels_run_folders_privately_and_caches_for_all():
    needs = Needs(timeout=1, mounts=(Mount("reports", "/a", True), Mount("cache", "/b")))
    assert "--volume /r:/a:rw,Z --volume /c:/b:ro,z" in line(Policy(selinux=True), gpus.Allocation(), needs)

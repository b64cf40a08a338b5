"""What Docker's lines do about GPUs and hosts that no test can have."""

import json

import pytest

from torchrepro.config.schema import GpuAccess
from torchrepro.engine import cdi
from torchrepro.engine.base import Placement
from torchrepro.engine.container_line import Policy
from torchrepro.engine.docker_line import Daemon, run_line
from torchrepro.engine.gpus import Allocation, Gpu
from torchrepro.model.plan import Needs, Step
from torchrepro.model.record import ImageIdentity

STEP = Step(name="step", kind="tests", image="image", argv=("true",), needs=Needs(timeout=60))


def line(access, daemon, *gpus):
    return " ".join(run_line(STEP, Placement("name", "owner", gpus=Allocation(gpus)), Policy(access), daemon))


@pytest.mark.parametrize(("has_cdi", "offered"), [(True, "ab"), (True, "a"), (False, "ab")])
def test_nvidia_goes_by_cdi_only_where_it_is_on_and_knows_each_gpu(tmp_path, monkeypatch, has_cdi, offered):
    devices = [{"name": f"GPU-{name}"} for name in offered]
    (tmp_path / "a.json").write_text(json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}))
    monkeypatch.setattr(cdi, "FOLDERS", [tmp_path])
    found = line(GpuAccess("nvidia"), Daemon(has_cdi=has_cdi), Gpu(0, uuid="GPU-a"), Gpu(3, uuid="GPU-b"))
    by_cdi = "--device nvidia.com/gpu=GPU-a --device nvidia.com/gpu=GPU-b" in found
    assert (by_cdi, "NVIDIA_VISIBLE_DEVICES=void" in found) == (has_cdi and offered == "ab",) * 2
    assert ('--gpus "device=GPU-a,GPU-b"' in found) != by_cdi


def test_a_step_with_no_gpu_gets_none_from_its_images_variable():
    found = line(GpuAccess("nvidia"), Daemon())
    assert "NVIDIA_VISIBLE_DEVICES=void" in found and "--gpus" not in found


def test_amd_follows_the_daemon_and_not_the_user():
    access, gpu = GpuAccess("amd", groups=("root",)), Gpu(1, uuid="GPU-b", render_node="/dev/dri/renderD129")
    assert "--device /dev/dri/renderD129 --group-add=0 --env ROCR_VISIBLE_DEVICES=0 " in line(access, Daemon(), gpu)
    assert "--device /dev/dri --group-add=0 --env ROCR_VISIBLE_DEVICES=GPU-b " in line(access, Daemon(True), gpu)


def test_an_image_is_the_same_under_the_id_that_containerd_gives_it():
    config, manifest, other = "c" * 64, "d" * 64, "e" * 64
    from_podman = ImageIdentity(ref="r", id=config, digest=f"sha256:{manifest}")
    from_containerd = ImageIdentity(ref="r", id=manifest, digest=f"sha256:{manifest}")
    assert from_podman.is_same(manifest, ()) and from_containerd.is_same(config, [f"repository@sha256:{manifest}"])
    assert not from_podman.is_same(other, [f"repository@sha256:{manifest}"])


def test_a_docker_on_another_host_is_refused_and_a_dry_run_needs_no_daemon(machine, sample):
    machine.program("docker", "echo 'Cannot connect to the Docker daemon' >&2; exit 1")
    words = ("test", "--engine=docker", "--category=sgpu", "--sha", sample.nights[-1])
    assert """--gpus '"device=UUID-OF-GPU-0"'""" in machine.run(*words, "--dry-run").stdout
    assert "systemctl start docker" in machine.run("build", *words[1:2], *words[3:], code=3).stderr
    machine.env["DOCKER_HOST"] = "ssh://me@gpubox.test"
    assert "--on gpubox.test" in machine.run("build", *words[1:2], *words[3:], code=2).stderr

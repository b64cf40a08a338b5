import os
import shutil
from dataclasses import replace

import msgspec
import pytest

from lab import free_port, serve_registry
from torchrepro.config.loader import load_config
from torchrepro.config.schema import GpuAccess, Limits
from torchrepro.engine.gpus import Gpu, Inventory
from torchrepro.upkeep.doctor_checks import Folder, HostFacts, judge

CUDA, ROCM = (load_config(name).platform for name in ("cuda", "rocm"))
UNCONFINED = msgspec.structs.replace(CUDA, gpu=GpuAccess("nvidia", security_options=("label=disable",)))
GPUS = (Gpu(0, "H100", "GPU-0abc"), Gpu(1, "H100", "GPU-1abc"))
SPEC = "name: '0'\nname: '1'\nname: GPU-0abc\nname: GPU-1abc\nhostPath: /usr/lib64/libcuda.so.580.65.06"
ROOMY = Folder("/roomy", 2**40, "xfs")
HEALTHY = HostFacts(
    platform=CUDA,
    runtime="crun",
    driver="overlay",
    rootless=True,
    mapped_ids=65537,
    cgroups="v2",
    controllers=["memory", "pids"],
    selinux=True,
    devices_allowed=True,
    gpus=Inventory(GPUS, GPUS, "580.65.06"),
    cdi_specs=SPEC,
    cdi_devices=2,
    shm_free=2**33,
    folders={"store": ROOMY},
    registry="registry.invalid/ci",
    logged_in=True,
)


def limited(**limits):
    return msgspec.structs.replace(CUDA, limits=Limits(**limits))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"platform": ROCM},
        {"platform": UNCONFINED, "devices_allowed": False},
        {"cdi_specs": "name: all", "cdi_devices": 1},
    ],
)
def test_a_healthy_host_has_nothing_to_mend(changes):
    assert {finding.level for finding in judge(replace(HEALTHY, **changes))} == {"ok"}


@pytest.mark.parametrize(
    ("changes", "check", "level", "fix"),
    [
        ({"gpus": Inventory(), "cdi_specs": ""}, "gpu", "warning", "driver"),
        ({"cdi_specs": ""}, "cdi", "problem", "cdi generate"),
        ({"cdi_specs": SPEC.replace("580.65.06", "570.1")}, "cdi", "problem", "cdi generate"),
        ({"cdi_specs": SPEC.replace("GPU-1abc", "GPU-9def")}, "cdi", "problem", "cdi generate"),
        ({"cdi_devices": 8}, "cdi", "problem", "cdi generate"),
        ({"platform": ROCM, "missing_nodes": ["/dev/kfd"]}, "devices", "problem", "modprobe"),
        ({"platform": ROCM, "closed_nodes": ["/dev/kfd"]}, "devices", "problem", "video,render"),
        ({"platform": ROCM, "runtime": "runc"}, "rootless", "problem", "crun"),
        ({"devices_allowed": False}, "selinux", "problem", "container_use_devices"),
        ({"platform": ROCM, "devices_allowed": False}, "selinux", "problem", "container_use_devices"),
        ({"platform": ROCM, "shm_free": 2**26}, "shm", "problem", "remount"),
        ({"platform": limited(shm=2**26)}, "shm", "problem", "limits.shm"),
        ({"mapped_ids": 1}, "rootless", "problem", "--add-subuids"),
        ({"controllers": ["pids"]}, "limits", "warning", "Delegate"),
        ({"cgroups": "v1", "platform": limited(memory=2**30)}, "limits", "problem", "unified_cgroup_hierarchy"),
        ({"driver": "vfs"}, "store", "problem", "overlay"),
        ({"folders": {"store": replace(ROOMY, filesystem="nfs4")}}, "store", "problem", "local disk"),
        ({"folders": {"store": replace(ROOMY, free=2**20)}}, "disk", "problem", "torchrepro gc"),
        ({"folders": {"store": replace(ROOMY, free=2**31)}}, "disk", "warning", "graphroot"),
        ({"folders": {"store": ROOMY, "state": replace(ROOMY, writable=False)}}, "disk", "problem", "TORCHREPRO_HOME"),
        ({"logged_in": False}, "registry", "warning", "podman login"),
    ],
)
def test_each_fault_gives_one_finding_with_its_fix(changes, check, level, fix):
    (finding,) = [finding for finding in judge(replace(HEALTHY, **changes)) if finding.level != "ok"]
    assert (finding.check, finding.level) == (check, level) and fix in finding.fix


def findings(machine, *arguments, code, level="problem"):
    found = machine.run("doctor", "--json", *arguments, code=code).json["findings"]
    return {
        finding["check"]: f"{finding['message']} {finding['fix']}" for finding in found if finding["level"] == level
    }


def test_a_working_host_passes_with_no_image_and_no_gpu(keeper):
    keeper.podman("rmi", "base")
    lines = [" ".join(line.split()) for line in keeper.run("doctor", "--registry", "none").stdout.splitlines()]
    assert any(line.startswith("ok engine") for line in lines) and any(line.startswith("warning gpu") for line in lines)
    assert "skipped registry Not checked: the registry is none." in lines
    assert not keeper.images() and not keeper.container_names()


def test_a_missing_or_old_podman_and_a_bad_config_are_all_reported(bare):
    assert "not installed" in findings(bare, code=3)["engine"]
    assert "Did you mean 'sample'" in bare.run("doctor", "--platform", "sampel", code=2).stderr
    bare.program("podman", "echo podman version 3.4.4")
    bare.configure(limitz={})
    found = findings(bare, code=3)
    assert "too old" in found["engine"] and "limitz" in found["config"]


def test_the_host_engine_needs_no_podman_and_no_cdi_file(bare):
    bare.show_gpus(1)
    passed = findings(bare, "--engine=host", code=0, level="ok")
    assert passed.keys() == {"config", "engine", "disk", "gpu"}
    assert "virtual environment" in passed["engine"]

    bare.configure(engine="host", toolchain={"dockerfile": "Unused"}, registry="127.0.0.1:1/ci")
    assert "host engine" in findings(bare, code=0, level="skipped")["registry"]
    assert "not installed" in findings(bare, "--engine=podman", code=3)["engine"]


def test_a_python_that_cannot_make_a_virtual_environment_is_a_problem_for_the_host_engine(bare):
    # Debian's venv stops so when python3-venv is not installed.
    (bare.path / "site").mkdir()
    (bare.path / "site/sitecustomize.py").write_text(
        "import os, sys\nif 'venv' in sys.orig_argv:\n    os.write(2, b'ensurepip is not available')\n    os._exit(1)\n"
    )
    bare.env["PYTHONPATH"] = os.pathsep.join([str(bare.path / "site"), bare.env.get("PYTHONPATH", "")])
    assert "python3-venv" in findings(bare, "--engine=host", code=3)["engine"]


def test_a_runtime_that_rejects_hybrid_cgroups_is_recognised(keeper):
    refusal = "Error: OCI runtime error: crun: cgroups in hybrid mode not supported"
    real = shutil.which("podman")
    keeper.program("podman", f'[ "$1" != run ] || {{ echo "{refusal}" >&2; exit 126; }}; exec {real} "$@"')
    assert 'runtime = "runc"' in findings(keeper, code=3)["engine"]


def test_impossible_ulimits_and_a_full_temporary_folder_are_found(keeper, small_disk):
    runtime = keeper.podman("info", "--format={{.Host.OCIRuntime.Name}}")
    ulimits = 'default_ulimits = ["nofile=4000000000:4000000000"]'
    (keeper.path / "containers.conf").write_text(
        f'[engine]\nruntime = "{runtime}"\n[containers]\nnetns = "host"\n{ulimits}\n'
    )
    keeper.env["CONTAINERS_CONF"] = str(keeper.path / "containers.conf")
    keeper.env["TMPDIR"] = str(small_disk(keeper.path / "tmp", "1m"))
    found = findings(keeper, code=3)
    assert "default_ulimits" in found["engine"] and keeper.env["TMPDIR"] in found["disk"]


def test_the_registry_must_answer(keeper, tmp_path):
    assert "Cannot reach" in findings(keeper, "--registry", f"127.0.0.1:{free_port()}/ci", code=3)["registry"]
    with serve_registry(tmp_path) as server:
        keeper.env |= server.env
        found = findings(keeper, "--registry", f"{server.address}/ci", code=0, level="warning")
    assert "not logged in" in found["registry"]

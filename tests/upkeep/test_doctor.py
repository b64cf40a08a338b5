import json
import os
import re
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from lab import free_port, lacking, serve_registry
from torchrepro.config.loader import load_config
from torchrepro.config.schema import GpuAccess, Limits
from torchrepro.engine.cdi import Spec
from torchrepro.engine.gpus import Gpu, Inventory
from torchrepro.upkeep.doctor_checks import Folder, HostFacts, judge

CUDA, ROCM = (load_config(name).platform for name in ("cuda", "rocm"))
UNCONFINED = msgspec.structs.replace(CUDA, gpu=GpuAccess("nvidia", security_options=("label=disable",)))
GPUS = (Gpu(0, "H100", "GPU-0abc"), Gpu(1, "H100", "GPU-1abc"))
MIG = (Gpu(0, "H100 MIG 3g.40gb", "MIG-0abc", instance=0),)
SPEC = Spec(Path("/etc/cdi/nvidia.yaml"), "libcuda.so.580.65.06", "0.5.0", {"GPU-0abc": (), "GPU-1abc": ()})
NEW_SPEC = replace(SPEC, path=Path("/var/run/cdi/nvidia.yaml"), version="0.7.0")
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
    version="4.9.3",
    cdi_specs=[SPEC],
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
        {"cdi_specs": [NEW_SPEC], "version": "5.1.0"},
        {"cdi_specs": [SPEC, NEW_SPEC]},
        {"gpus": Inventory(GPUS[1:], GPUS[1:])},  # A job that sees one of the host's GPUs.
        {"gpus": Inventory(MIG, MIG), "cdi_specs": [replace(SPEC, devices={"0:0": (), "MIG-0abc": ()})]},
    ],
)
def test_a_healthy_host_has_nothing_to_mend(changes):
    assert {finding.level for finding in judge(replace(HEALTHY, **changes))} == {"ok"}


@pytest.mark.parametrize(
    ("changes", "check", "level", "fix"),
    [
        ({"gpus": Inventory(), "cdi_specs": []}, "gpu", "warning", "driver"),
        ({"gpus": Inventory(remark="Reload the driver.", broken=True)}, "gpu", "problem", "Reload"),
        ({"cdi_specs": []}, "cdi", "problem", "cdi generate --output=/etc/cdi/nvidia.yaml"),
        ({"cdi_specs": [], "toolkit": "CLI version 1.19.1"}, "cdi", "problem", "no-additional-gids"),
        ({"cdi_specs": [replace(SPEC, text="libcuda.so.570.1")]}, "cdi", "problem", "cdi generate"),
        ({"cdi_specs": [replace(SPEC, devices={"GPU-0abc": ()})]}, "cdi", "problem", "cdi generate"),
        ({"cdi_specs": [replace(SPEC, devices={"all": ()})]}, "cdi", "problem", "cdi generate"),
        (
            {"cdi_specs": [SPEC, replace(NEW_SPEC, text="libcuda.so.570.1")], "version": "5.1.0"},
            "cdi",
            "problem",
            "generate --output=/var/run/cdi/nvidia.yaml",
        ),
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
    assert "Cannot read" in findings(keeper, "--registry", f"127.0.0.1:{free_port()}/ci", code=3)["registry"]
    with serve_registry(tmp_path) as server:
        keeper.env |= server.env
        found = findings(keeper, "--registry", f"{server.address}/ci", code=0, level="warning")
    assert "not logged in" in found["registry"]


NVIDIA_CTK = """
import json, sys
if "--version" in sys.argv:
    sys.exit(print("NVIDIA Container Toolkit CLI version 1.19.1"))
edits = {"deviceNodes": [{"path": "/dev/nvidia0", "hostPath": "/dev/null"}]}
is_new = "--feature-flag=no-additional-gids-for-device-nodes" not in sys.argv
edits |= {"additionalGids": [44]} if is_new else {}
devices = [{"name": name, "containerEdits": edits} for name in open(NAMES).read().split()]
output = sys.argv[-1].removeprefix("--output=").replace("/etc/cdi/nvidia.yaml", DEFAULT)
json.dump({"cdiVersion": "0.7.0" if is_new else "0.5.0", "kind": KIND, "devices": devices}, open(output, "w"))
"""


@pytest.fixture
def cdi_file(keeper):
    """One GPU of a kind of its own, and an nvidia-ctk that writes this file in place of the host's real one."""
    kind = f"torchrepro.test/doctor{os.getpid()}"
    file = Path("/var/run/cdi", f"{kind.replace('/', '-')}.json")
    if not os.access("/var/run", os.W_OK):
        lacking("a stand-in GPU needs write access to /var/run/cdi")
    file.parent.mkdir(exist_ok=True)
    settings = f"KIND, DEFAULT, NAMES = {kind!r}, {str(file)!r}, {str(keeper.path / 'names')!r}"
    (keeper.path / "ctk.py").write_text(settings + NVIDIA_CTK)
    (keeper.path / "names").write_text("0 GPU-0abc all")
    keeper.program("nvidia-ctk", f'exec {sys.executable} {keeper.path}/ctk.py "$@"')
    keeper.program("sudo", 'exec "$@"')
    keeper.show_gpus(1)
    keeper.configure(gpu={"vendor": "nvidia", "cdi_kind": kind})
    keeper.kind = kind
    yield file
    for path in file.parent.glob(f"{file.stem}.*"):
        path.unlink()


def follow(machine, finding):
    for command in re.findall("`(sudo [^`]+)`", finding):
        machine.call("sh", "-c", command)


def starts_with_gpu(machine, name):
    flags = ("--rm", f"--device={machine.kind}={name}")
    return machine.call("podman", "run", *flags, "base", "/pause", "--version", code=None).code == 0


def test_the_advice_for_a_cdi_file_that_podman_is_too_old_for_works(keeper, cdi_file):
    if json.loads(keeper.podman("version", "--format=json"))["Client"]["Version"] >= "5.1":
        pytest.skip("this podman reads CDI 0.7.0")
    keeper.call("nvidia-ctk", "cdi", "generate", f"--output={cdi_file}")
    assert not starts_with_gpu(keeper, "GPU-0abc")
    finding = findings(keeper, code=3)["cdi"]
    assert "is CDI 0.7.0, which podman cannot read before 5.1" in finding
    follow(keeper, finding)
    assert starts_with_gpu(keeper, "GPU-0abc") and not findings(keeper, code=0)


def test_the_advice_for_two_cdi_files_and_for_mig_works(keeper, cdi_file):
    follow(keeper, findings(keeper, code=3)["cdi"])
    shutil.copy(cdi_file, cdi_file.with_suffix(".yaml"))
    assert not starts_with_gpu(keeper, "GPU-0abc")
    follow(keeper, findings(keeper, code=3)["cdi"])
    assert starts_with_gpu(keeper, "GPU-0abc")

    smi = "case $1 in -L) echo 'GPU 0: NVIDIA H100 (UUID: GPU-0abc)'; %s;; *) echo 'GPU-0abc, Enabled'; esac"
    keeper.program("nvidia-smi", smi % "true")
    assert "nvidia-smi -i 0 -mig 0" in findings(keeper, code=0, level="warning")["gpu"]
    keeper.program("nvidia-smi", smi % "echo '  MIG 3g.40gb     Device  0: (UUID: MIG-0abc)'")
    (keeper.path / "names").write_text("0:0 MIG-0abc all")
    finding = findings(keeper, code=3)["cdi"]
    assert "does not know the MIG instance MIG-0abc" in finding
    follow(keeper, finding)
    assert starts_with_gpu(keeper, "MIG-0abc") and not findings(keeper, code=0)


@pytest.fixture
def rootless(keeper):
    """The keeper's podman runs as nobody, who is given the scratch files that it is told of. Yields nobody's home."""
    if os.geteuid():
        lacking("running podman as another user needs root")
    home = Path(tempfile.mkdtemp(prefix="rootless-", dir="/tmp"))
    (home / "run").mkdir(mode=0o700)
    (home / "containers.conf").write_text(Path(os.environ.get("CONTAINERS_CONF", os.devnull)).read_text())
    (home / "storage.conf").write_text('[storage]\ndriver = "vfs"\n')
    keeper.call("chown", "-R", "nobody", home)
    env = f"HOME={home} XDG_RUNTIME_DIR={home}/run CONTAINERS_CONF={home}/containers.conf"
    keeper.program(
        "podman",
        r"""for word; do chown -R nobody $(echo "$word" | grep -o '/tmp/torchrepro-[^/:]*') 2>/dev/null; done"""
        f"\ncd /; exec setpriv --reuid nobody --regid 65534 --clear-groups env -i PATH=/usr/bin:/usr/sbin {env}"
        f' CONTAINERS_STORAGE_CONF={home}/storage.conf podman "$@"',
    )
    yield home
    (keeper.path / "bin/podman").unlink()
    with suppress(OSError):
        os.kill(int((home / "run/libpod/tmp/pause.pid").read_text()), signal.SIGKILL)
    shutil.rmtree(home)


def test_the_advice_for_a_rootless_store_works(keeper, rootless):
    def follow_store_advice():
        finding = findings(keeper, code=3)["store"]
        file = Path(re.search(r"under \[storage\] in ([^,:]+)", finding)[1])
        advised = finding.replace('"DIR"', f'"{rootless}/disk"')
        settings = dict(re.findall(r'(?m)^(\w+) = (".*")$', f"{file.read_text()}\n{advised}"))
        file.write_text("[storage]\n" + "".join(f"{name} = {value}\n" for name, value in settings.items()))
        assert f"{rootless}/disk uses overlay" in findings(keeper, code=None, level="ok")["store"]
        return finding

    assert "vfs" in follow_store_advice()
    conf = rootless / "storage.conf"
    conf.write_text(re.sub("runroot.*", "", conf.read_text()))
    assert "runroot must be set" in follow_store_advice()
    assert keeper.podman("images", "--all", "--quiet") == ""

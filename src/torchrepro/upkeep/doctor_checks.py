"""Judge the facts about a host for `doctor`: what is wrong, and how to fix it. Nothing here touches the host."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from torchrepro.config.schema import Platform
from torchrepro.engine.base import RUN_DOCTOR, NoEngine
from torchrepro.engine.cdi import Spec
from torchrepro.engine.docker import INSTALL_BUILDX, INSTALL_TOOLKIT
from torchrepro.engine.gpus import Inventory
from torchrepro.util.errors import TorchreproError
from torchrepro.util.units import plural, show_size

Level = Literal["ok", "skipped", "warning", "problem"]
_LEAST_ROOM = 2**30
_LEAST_SHM = 256 * 2**20
_IDS_IN_AN_IMAGE = 65536
_NETWORK_FILESYSTEMS = ("nfs", "lustre", "gpfs", "cifs", "smb", "beegfs")
_NEW_CDI, _READS_NEW_CDI, _WRITES_NEW_CDI = (0, 7), (5, 1), (1, 19)  # The format, podman, and NVIDIA's toolkit.


@dataclass(frozen=True)
class Check:
    """One line of doctor's output."""

    check: str
    level: Level
    message: str
    fix: str = ""


@dataclass(frozen=True)
class Folder:
    """The disk behind one of the folders that torchrepro writes to."""

    path: str
    free: int
    filesystem: str = ""
    writable: bool = True


@dataclass
class HostFacts:
    """Everything that doctor found out about the host."""

    platform_name: str = ""
    platform: Platform | None = None
    config_error: TorchreproError | None = None

    engine: str = "podman"
    is_in_image: bool = False
    other_engines: dict[str, str | TorchreproError] = field(default_factory=dict)  # The version, if it works.
    version: str = ""
    runtime: str = ""
    driver: str = ""
    engine_error: TorchreproError | None = None
    start_error: TorchreproError | None = None
    commit_error: TorchreproError | None = None
    can_build: bool = True
    storage_conf: str = "/etc/containers/storage.conf"
    runroot: str = "/run/containers/storage"

    rootless: bool = False
    mapped_ids: int = 0
    cgroups: str = ""
    controllers: list[str] = field(default_factory=list)
    selinux: bool = False
    devices_allowed: bool = False

    gpus: Inventory = field(default_factory=Inventory)
    cdi_specs: list[Spec] = field(default_factory=list)  # A later one wins.
    cdi_refused: bool = False  # podman was asked for a GPU, and did not find it in them.
    is_without_cdi: bool = False  # Docker passes them by --gpus.
    toolkit: str = ""  # What nvidia-ctk says of its version.
    missing_nodes: list[str] = field(default_factory=list)
    closed_nodes: list[str] = field(default_factory=list)

    shm_free: int = 0
    folders: dict[str, Folder] = field(default_factory=dict)

    registry: str = ""
    registry_error: TorchreproError | None = None
    logged_in: bool = False

    @property
    def uses_podman(self) -> bool:
        return self.engine == "podman"


def judge(facts: HostFacts) -> list[Check]:
    """Make every check that applies to this host and platform."""
    findings = [_config(facts), _engine(facts), *_other_engines(facts)]
    if not facts.can_build:
        findings.append(Check("build", "warning", "Docker can run images, and cannot build one.", INSTALL_BUILDX))
    if facts.uses_podman and not facts.engine_error:
        findings += [*_rootless(facts), *_store(facts)]
    findings += _disks(facts)
    if platform := facts.platform:
        findings += _gpus(facts, platform)
        if facts.engine in ("podman", "docker"):
            findings += [_selinux(facts, platform), _shm(facts, platform), *_limits(facts, platform)]
        findings.append(_registry(facts))
    return findings


def _problem(check: str, error: TorchreproError, fallback: str) -> Check:
    # The general advice is to run doctor, which is no help here.
    return Check(check, "problem", error.cause, fallback if error.fix in ("", RUN_DOCTOR) else error.fix)


def _engine_problem(check: str, error: TorchreproError, facts: HostFacts) -> Check:
    if "runroot must be set" in error.cause:
        return Check(check, "problem", error.cause, _storage_fix(facts, {"runroot": facts.runroot}))
    if not facts.uses_podman:
        return _problem(check, error, "Check its settings, or name another --engine.")
    return _problem(check, error, "Run `podman --log-level=debug info`, and check containers.conf and storage.conf.")


def _storage_fix(facts: HostFacts, settings: dict[str, str], where: str = "") -> str:
    lines = (f'{name} = "{value}"' for name, value in settings.items())
    return "\n".join([f"Put this under [storage] in {facts.storage_conf}{where}:", *lines])


def _new_store(facts: HostFacts) -> str:
    """Say how to move podman's store.

    podman 4 makes up no runroot for a file that lacks one. Without root, it ignores graphroot in some files.
    """
    folders = ("graphroot", "rootless_storage_path") if facts.rootless else ("graphroot",)
    settings = {"driver": "overlay", **dict.fromkeys(folders, "DIR"), "runroot": facts.runroot}
    return _storage_fix(facts, settings, ", where DIR is a new folder on a local disk")


def _config(facts: HostFacts) -> Check:
    if facts.config_error:
        return _problem("config", facts.config_error, "docs/reference/config.md lists the keys.")
    return Check("config", "ok", f"The platform {facts.platform_name} is valid.")


def _engine(facts: HostFacts) -> Check:
    if error := facts.engine_error or facts.start_error:
        return _engine_problem("engine", error, facts)
    if facts.is_in_image:
        return Check("engine", "ok", "This is a container of one of the platform's images, and steps run right in it.")
    if facts.engine == "host":
        return Check("engine", "ok", f"{facts.version} makes a virtual environment for the host engine.")
    runtime = f" with {facts.runtime}" if facts.runtime else ""
    return Check("engine", "ok", f"{facts.engine} {facts.version}{runtime} starts a container.")


def _other_engines(facts: HostFacts) -> Iterator[Check]:
    for name, found in facts.other_engines.items():
        if isinstance(found, str):
            yield Check(name, "ok", f"{name} {found} works too, with --engine {name}.")
        elif isinstance(found, NoEngine):
            yield Check(name, "skipped", "It is not installed.")
        else:
            yield Check(name, "skipped", f"It does not work here. Add --engine {name} to see why.")


def _rootless(facts: HostFacts) -> Iterator[Check]:
    if facts.rootless and facts.mapped_ids < _IDS_IN_AN_IMAGE:
        fix = (
            "Give your user 65536 unused ids, as in `sudo usermod --add-subuids 100000-165535 --add-subgids"
            " 100000-165535 $USER`, then run `podman system migrate`."
        )
        yield Check("rootless", "problem", "You have too few subordinate ids to unpack an image.", fix)
    else:
        yield Check("rootless", "ok", "Subordinate ids are set up." if facts.rootless else "podman runs as root.")


def _limits(facts: HostFacts, platform: Platform) -> Iterator[Check]:
    if facts.engine_error:
        return
    is_v1_rootless = facts.rootless and facts.cgroups == "v1"
    missing = [name for name in ("memory", "pids") if is_v1_rootless or name not in facts.controllers]
    if not missing:
        yield Check("limits", "ok", "Memory and process limits can be set.")
        return
    if is_v1_rootless:
        fix = "Boot with systemd.unified_cgroup_hierarchy=1, or run as root."
    elif facts.rootless:
        fix = "Put Delegate=memory pids under [Service] with `sudo systemctl edit user@.service`, and log in again."
    else:
        fix = "Enable these cgroup controllers on the kernel's command line."
    wanted = {"memory": platform.limits.memory is not None, "pids": platform.limits.pids > 0}
    level: Level = "problem" if any(wanted[name] for name in missing) else "warning"
    yield Check("limits", level, f"{facts.engine} cannot limit {' or '.join(missing)} here.", fix)


def _store(facts: HostFacts) -> Iterator[Check]:
    store = facts.folders["store"]
    if store.filesystem.startswith(_NETWORK_FILESYSTEMS):
        message = f"{store.path} is on {store.filesystem}, which cannot hold image layers."
        yield Check("store", "problem", message, _new_store(facts))
    elif facts.driver == "vfs":
        message = "The vfs driver copies the whole image for each layer and container."
        yield Check("store", "problem", message, f"Install fuse-overlayfs. {_new_store(facts)}")
    elif facts.commit_error:
        yield _engine_problem("store", facts.commit_error, facts)
    else:
        yield Check("store", "ok", f"{store.path} uses {facts.driver} on {store.filesystem}, and takes a new image.")


def _disks(facts: HostFacts) -> Iterator[Check]:
    for_a_build = facts.platform.build.free_space if facts.platform else 0
    for role, folder in facts.folders.items():
        room = f"The {role} folder {folder.path} has {show_size(folder.free)} free"
        variable = "TMPDIR" if role == "temporary" else "TORCHREPRO_HOME"
        move = f"Point {variable} at another folder."
        if role == "store":
            move = _new_store(facts) if facts.uses_podman else "Set data-root in Docker's daemon.json."
        fix = move if role == "temporary" else f"Run `torchrepro gc`. Or move it: {move[0].lower()}{move[1:]}"
        if not folder.writable:
            yield Check("disk", "problem", f"You cannot write to the {role} folder {folder.path}.", move)
        elif folder.free < min(_LEAST_ROOM, for_a_build or _LEAST_ROOM):
            yield Check("disk", "problem", f"{room}.", fix)
        elif folder.free < for_a_build and role != "state":
            yield Check("disk", "warning", f"{room}, and a build may need {show_size(for_a_build)}.", fix)
        else:
            yield Check("disk", "ok", f"{room}.")


def _gpus(facts: HostFacts, platform: Platform) -> Iterator[Check]:
    access, found = platform.gpu, facts.gpus
    if access is None:
        yield Check("gpu", "skipped", "This platform uses no GPU.")
        return
    if found.usable:
        models = ", ".join(dict.fromkeys(gpu.model for gpu in found.usable))
        yield Check("gpu", "ok", f"{plural(len(found.usable), 'GPU')}: {models}. {found.remark}".strip())
    elif found.broken:
        message = "No container could use the GPUs, so GPU categories end in an error."
        yield Check("gpu", "problem", message, found.remark)
    else:
        message = f"There is no usable GPU, so GPU categories are skipped. {found.remark}".strip()
        fix = "If this host has one, check its driver and that it is visible."
        if empty := re.match(r"GPU (\d+) has MIG on", found.remark):
            fix = (
                f"Turn MIG off with `sudo nvidia-smi -i {empty[1]} -mig 0`, or make an instance with "
                f"`sudo nvidia-smi mig -i {empty[1]} -cgi PROFILE -C`. Then run `torchrepro doctor` again."
            )
        yield Check("gpu", "warning", message, fix)
    if found.installed and access.vendor == "amd":
        yield _amd_nodes(facts)
    if found.installed and access.vendor == "nvidia" and facts.is_without_cdi:
        has_toolkit = bool(_version(facts.toolkit))
        message = f"Docker passes GPUs by --gpus, and NVIDIA's toolkit is {'' if has_toolkit else 'not '}installed."
        yield Check("devices", "ok" if has_toolkit else "problem", message, "" if has_toolkit else INSTALL_TOOLKIT)
    if found.installed and facts.uses_podman:
        if access.vendor == "nvidia":
            yield _cdi(facts, access.cdi_kind)
        if facts.rootless and access.groups and facts.runtime not in ("crun", ""):
            message = f"Without root, {facts.runtime} cannot pass your groups on to a container."
            fix = 'Install crun, and set runtime = "crun" under [engine] in containers.conf.'
            yield Check("rootless", "problem", message, fix)


def _version(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def _cdi(facts: HostFacts, kind: str) -> Check:
    """Check that podman can read a CDI file, and that it matches this host's GPUs and driver."""
    found, is_old_podman = facts.gpus, _version(facts.version) < _READS_NEW_CDI
    too_new = [spec for spec in facts.cdi_specs if is_old_podman and _version(spec.version) >= _NEW_CDI]
    specs = [spec for spec in facts.cdi_specs if spec not in too_new]
    offered = {name: spec for spec in specs for name in spec.devices}
    absent = [gpu for gpu in found.pool if gpu.uuid not in offered]
    in_use = [offered[gpu.uuid] for gpu in found.pool if gpu not in absent]
    drivers = {version for spec in in_use for version in re.findall(r"libcuda\.so\.(\d+\.\d+(?:\.\d+)?)", spec.text)}
    if too_new and absent:
        message = f"{too_new[-1].path} is CDI {too_new[-1].version}, which podman cannot read before 5.1."
    elif not specs:
        message = f"No readable CDI file offers {kind}."
    elif absent:
        what = "GPU" if absent[0].instance is None else "MIG instance"
        message = f"{specs[-1].path} does not know the {what} {absent[0].uuid}."
    elif found.driver and (others := drivers - {found.driver}):
        message = f"{in_use[-1].path} is for driver {min(others)}, and {found.driver} is loaded."
    elif facts.cdi_refused:
        message = f"podman finds no GPU in {' or '.join(str(spec.path) for spec in specs)}."
    else:
        return Check("cdi", "ok", f"The CDI file for {kind} matches this host.")
    # The file that podman goes by is the one to replace. Two in one folder cancel each other's devices.
    output = specs[-1].path if specs else "/etc/cdi/nvidia.yaml"
    rivals = [str(spec.path) for spec in specs[:-1] if spec.path.parent == specs[-1].path.parent]
    needs_flag = too_new or (is_old_podman and _version(facts.toolkit) >= _WRITES_NEW_CDI)
    flag = " --feature-flag=no-additional-gids-for-device-nodes" if needs_flag else ""
    commands = [f"`sudo rm {shlex.join(rivals)}`"] if rivals else []
    commands.append(f"`sudo nvidia-ctk cdi generate{flag} --output={output}`")
    fix = f"Run {' and '.join(commands)}, with toolkit 1.15 or newer. Repeat it after a driver update or change to MIG."
    return Check("cdi", "problem", message, fix)


def _amd_nodes(facts: HostFacts) -> Check:
    if nodes := ", ".join(facts.missing_nodes):
        return Check("devices", "problem", f"These do not exist: {nodes}.", "Run `sudo modprobe amdgpu`.")
    if nodes := ", ".join(facts.closed_nodes):
        fix = "Run `sudo usermod -aG video,render $USER`, and log in again."
        return Check("devices", "problem", f"You cannot open {nodes}.", fix)
    return Check("devices", "ok", "You can open /dev/kfd and the render nodes.")


def _selinux(facts: HostFacts, platform: Platform) -> Check:
    if not facts.selinux:
        return Check("selinux", "ok", "SELinux is not enforcing.")
    is_confined = platform.gpu and "label=disable" not in platform.gpu.security_options
    if is_confined and facts.gpus.installed and not facts.devices_allowed:
        fix = "Run `sudo setsebool -P container_use_devices on`. It lets every container open the devices it is given."
        return Check("selinux", "problem", "SELinux keeps containers from opening the GPUs.", fix)
    return Check("selinux", "ok", "SELinux is enforcing, and allows what this platform needs.")


def _shm(facts: HostFacts, platform: Platform) -> Check:
    shm = platform.limits.shm
    if shm == "host":
        message = f"Containers share /dev/shm, which has {show_size(facts.shm_free)} free"
        size, fix = facts.shm_free, "Run `sudo mount -o remount,size=8g /dev/shm`."
    else:
        size, message = shm, f"Each container gets {show_size(shm)} of /dev/shm"
        fix = "Raise limits.shm in the platform's config."
    if size < _LEAST_SHM:
        return Check("shm", "problem", f"{message}: too little for NCCL and data loaders.", fix)
    return Check("shm", "ok", f"{message}.")


def _registry(facts: HostFacts) -> Check:
    if facts.engine == "host" and not facts.is_in_image:
        return Check("registry", "skipped", "Not checked: the host engine uses none.")
    if not facts.registry:
        return Check("registry", "skipped", "Not checked: the registry is none.")
    if facts.registry_error:
        return _problem("registry", facts.registry_error, "Check the network.")
    if facts.engine not in ("podman", "docker"):
        return Check("registry", "ok", f"{facts.registry} answers.")
    if not facts.logged_in:
        fix = "To --push, set QUAY_USERNAME and QUAY_PASSWORD, or run `podman login` or `docker login`."
        return Check("registry", "warning", f"{facts.registry} answers, and you are not logged in.", fix)
    return Check("registry", "ok", f"{facts.registry} answers, and accepts your login.")

"""Gather the facts that `doctor` judges. Nothing is pulled, and no setting is changed."""

import os
import platform
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from torchrepro.config.loader import UnknownName, config_folders
from torchrepro.engine import cdi, choice, docker, facts, podman_store
from torchrepro.engine.apptainer import Apptainer, try_apptainer
from torchrepro.engine.base import KIND_LABEL, OWNER_LABEL
from torchrepro.engine.container_line import Policy
from torchrepro.engine.docker_line import uses_cdi
from torchrepro.engine.gpus import Allocation
from torchrepro.engine.host import temporary_parent
from torchrepro.engine.podman import Podman, podman
from torchrepro.upkeep.doctor_checks import Folder, HostFacts
from torchrepro.util.errors import InfraError, TorchreproError
from torchrepro.util.process import capture
from torchrepro.util.state import free_space
from torchrepro.workspace.context import Context
from torchrepro.workspace.gpus import host_gpus


def examine(context: Context) -> HostFacts:
    """Probe the config, the engine, the disks, the GPUs and the registry. Each failure is kept as a fact."""
    found = HostFacts(rootless=facts.is_rootless(), selinux=facts.has_selinux())
    found.engine = context.options.engine or choice.container_engine() or choice.first_installed()
    found.config_error = _failure(lambda: _read_config(context, found))  # It may name another engine.
    _try_engine(found)
    found.other_engines = {name: _version_if_working(name, found) for name in _ENGINES if name != found.engine}
    found.folders |= {"state": _folder(context.home.state), "cache": _folder(context.home.cache)}
    found.shm_free = free_space(Path("/dev/shm"))
    if found.selinux:
        found.devices_allowed = capture(["getsebool", "container_use_devices"], timeout=30).text.endswith("on")
    if found.platform and (access := found.platform.gpu):
        found.gpus = host_gpus(context)
        if access.vendor == "nvidia" and found.uses_podman and found.gpus.installed:
            _read_cdi(found, access.cdi_kind)
        if access.vendor == "nvidia" and found.engine == "docker" and found.gpus.installed:
            found.is_without_cdi = not uses_cdi(Allocation(found.gpus.pool), access.cdi_kind, docker.daemon())
            found.toolkit = capture(["nvidia-container-cli", "--version"], timeout=30).text
        nodes = [Path(node) for node in ("/dev/kfd", *(gpu.render_node for gpu in found.gpus.installed)) if node]
        found.missing_nodes = [str(node) for node in nodes if not node.exists()]
        found.closed_nodes = [str(node) for node in nodes if node.exists() and not os.access(node, os.R_OK | os.W_OK)]
    if found.platform and (registry := context.registry):
        found.registry = registry.repository
        found.registry_error = _failure(registry.ping)
        found.logged_in = registry.login() is not None
    return found


def _try_engine(found: HostFacts) -> None:
    if found.engine == "host":
        found.version = f"Python {platform.python_version()}"
        found.start_error = None if found.is_in_image else _failure(_make_virtual_environment)
    else:
        read, start = _ENGINES[found.engine]
        found.engine_error = _failure(lambda: read(found))
        found.start_error = None if found.engine_error else _failure(lambda: start(found.selinux))
    if found.uses_podman and not found.engine_error:
        found.commit_error = _failure(_commit_container)
    if found.engine in ("host", "apptainer"):
        found.folders["temporary"] = _folder(temporary_parent())


def _version_if_working(name: str, found: HostFacts) -> str | TorchreproError:
    try:
        version = choice.engine_named(name, Path(), Policy()).version()
        _ENGINES[name][1](found.selinux)
    except TorchreproError as error:
        return error
    return version


def _failure(action: Callable[[], object]) -> TorchreproError | None:
    try:
        action()
    except TorchreproError as error:
        return error
    return None


def _read_config(context: Context, found: HostFacts) -> None:
    config = context.config
    found.platform_name, found.platform = config.name, config.platform
    found.engine, found.is_in_image = context.engine.name, context.engine.runs_in_place
    if found.engine != "host":
        for name in (config.platform.toolchain.dockerfile, *config.platform.toolchain.context):
            config.docker_file(name)
    _ = context.network  # Raises if ca_bundle cannot be read.


def require_known_platform(context: Context) -> None:
    """Raise for a mistyped --platform or --config-dir, which is a usage error and not a finding."""
    config_folders(context.options.config_dir)
    error = _failure(lambda: context.config)
    if isinstance(error, UnknownName):
        raise error


def _read_podman(found: HostFacts) -> None:
    found.storage_conf = os.environ.get("CONTAINERS_STORAGE_CONF") or found.storage_conf
    found.version = Podman(Policy()).version()
    info = podman_store.read_info()
    host: dict[str, Any] = info["host"]
    store: dict[str, Any] = info["store"]
    found.runtime, found.driver = host["ociRuntime"]["name"], store["graphDriverName"]
    found.rootless, found.runroot = host["security"]["rootless"], store["runRoot"]
    if found.rootless or not store["configFile"].startswith("/usr/"):  # The distribution's copy is not for editing.
        found.storage_conf = store["configFile"]
    found.cgroups, found.controllers = host["cgroupVersion"], host.get("cgroupControllers") or []
    found.mapped_ids = min(sum(r["size"] for r in host["idMappings"].get(key) or ()) for key in ("uidmap", "gidmap"))
    scratch = os.environ.get("TMPDIR") or store["imageCopyTmpDir"]
    found.folders |= {"store": _folder(Path(store["graphRoot"])), "temporary": _folder(Path(scratch))}


def _read_docker(found: HostFacts) -> None:
    found.version, info = docker.Docker(Policy()).version(), docker.read_info()
    found.rootless, found.cgroups = docker.daemon().is_rootless, f"v{info.get('CgroupVersion')}"
    found.controllers = [name for name in ("memory", "pids") if info.get(f"{name.title()}Limit")]
    plugins = [plugin["Name"] for plugin in (info.get("ClientInfo") or {}).get("Plugins") or ()]
    # Before 23, the client had a builder of its own.
    found.can_build = "buildx" in plugins or docker.docker.checked("--version").startswith("Docker version 20.")
    found.folders["store"] = replace(_folder(Path(info["DockerRootDir"])), writable=True)  # The daemon writes there.


def _read_apptainer(found: HostFacts) -> None:
    found.version = Apptainer(Path(), Policy()).version()


def _read_cdi(found: HostFacts, kind: str) -> None:
    found.cdi_specs = cdi.specs(kind)
    found.toolkit = capture(["nvidia-ctk", "--version"], timeout=30).text
    if found.gpus.pool and not (found.engine_error or found.start_error):
        # Only this error counts: NVIDIA's hooks may fail in a root that is empty.
        error = _failure(lambda: _start_container(found.selinux, f"--device={kind}={found.gpus.pool[0].uuid}"))
        found.cdi_refused = bool(error and "unresolvable CDI devices" in error.cause)


def _commit_container() -> None:
    """Commit a container of an empty image, as a build does. The labels let `gc` remove any leftovers."""
    with tempfile.TemporaryDirectory(prefix="torchrepro-doctor-") as folder, ExitStack() as undo:
        layer = Path(folder, "empty.tar")
        try:
            tarfile.open(layer, "w").close()
        except OSError:  # The check of the disks says why.
            return
        image = podman.checked(
            "import", "--quiet", f"--change=LABEL {KIND_LABEL}=record", str(layer), timeout=90
        ).split()[-1]
        undo.callback(podman, "rmi", "--no-prune", image)
        container = podman.checked("create", f"--label={OWNER_LABEL}=doctor", image, "true", timeout=90).split()[-1]
        undo.callback(podman, "rm", container)
        undo.callback(
            podman, "rmi", "--no-prune", podman.checked("commit", "--quiet", container, timeout=90).split()[-1]
        )


def _start_container(selinux: bool, *devices: str) -> None:
    """Start a container with no image: its root is an empty folder, and it runs podman's own init."""
    root = tempfile.mkdtemp(prefix="torchrepro-doctor-")
    try:
        label = ["--volume", f"{root}:/root:Z"] if selinux else []  # podman does not label a --rootfs.
        flags = ["--rm", "--init", "--log-driver=none", "--timeout=60", *label, *devices, "--rootfs", root]
        podman.checked("run", *flags, "/run/podman-init", "--version", timeout=90)
    finally:
        shutil.rmtree(root, ignore_errors=True)


def _start_in_docker(_selinux: bool) -> None:
    """Start a container of an empty image, which runs Docker's own init."""
    with tempfile.TemporaryDirectory(prefix="torchrepro-doctor-") as folder:
        tarfile.open(layer := Path(folder, "empty.tar"), "w").close()
        image = docker.docker.checked("import", f"--change=LABEL {KIND_LABEL}=record", str(layer), timeout=90)
    try:
        docker.docker.checked("run", "--rm", "--init", image, "/sbin/docker-init", "--version", timeout=90)
    finally:
        docker.docker("rmi", image)


_ENGINES: dict[str, tuple[Callable[[HostFacts], None], Callable[[bool], None]]] = {
    "podman": (_read_podman, _start_container),
    "docker": (_read_docker, _start_in_docker),
    "apptainer": (_read_apptainer, lambda _: try_apptainer()),
}


def _make_virtual_environment() -> None:
    with tempfile.TemporaryDirectory(prefix="torchrepro-doctor-") as folder:
        made = capture([sys.executable, "-m", "venv", "--system-site-packages", folder], timeout=120)
    if made.code:
        raise InfraError(
            f"{sys.executable} cannot make a virtual environment:\n{made.complaint}",
            "Install its venv and ensurepip modules, which Debian and Ubuntu have in python3-venv.",
        )


def _folder(path: Path) -> Folder:
    existing = next(place for place in (path, *path.parents) if os.path.exists(place)).resolve()  # noqa: PTH110
    mounts = [mount for mount in psutil.disk_partitions(all=True) if existing.is_relative_to(mount.mountpoint)]
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    is_writable = existing.is_dir() and os.access(existing, os.W_OK)
    return Folder(str(path), free_space(existing), mount.fstype if mount else "", is_writable)

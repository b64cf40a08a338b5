"""Find this host's GPUs, and choose those that a step gets."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchrepro.config.schema import GpuAccess
from torchrepro.model.plan import Needs
from torchrepro.util.errors import UsageError
from torchrepro.util.process import capture

CDI_FOLDERS = (Path("/etc/cdi"), Path("/var/run/cdi"))
KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
DRM = Path("/sys/class/drm")
# In the order that they apply: each indexes what the one before left visible.
VISIBLE_DEVICES = {
    "nvidia": (("NVIDIA_VISIBLE_DEVICES",), ("CUDA_VISIBLE_DEVICES",)),
    "amd": (("ROCR_VISIBLE_DEVICES",), ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")),
}
ACCESS_FIX = {
    "nvidia": "Run `sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`, and again after each driver update.",
    "amd": "Check that /dev/kfd and /dev/dri exist, and that you are in the groups video and render.",
}
SELINUX_FIX = "Under SELinux, also run `sudo setsebool -P container_use_devices on`."
_NO_DEVICES = 6
_DRIVER_FAULTS = (15, 18, 124, 255)  # Fallen off the bus; library and driver differ; hung; unknown error.


class _BrokenDriver(Exception):
    pass


@dataclass(frozen=True)
class Gpu:
    index: int
    model: str = "unknown model"
    uuid: str = ""
    render_node: str = ""

    @property
    def identity(self) -> str:
        """The same for every user. Some AMD cards have no UUID, and the partitions of one share it."""
        return self.render_node or self.uuid or f"GPU {self.index}"


@dataclass(frozen=True)
class Allocation:
    gpus: tuple[Gpu, ...] = ()
    whole_host: bool = False


@dataclass(frozen=True)
class Inventory:
    installed: tuple[Gpu, ...] = ()
    usable: tuple[Gpu, ...] = ()
    driver: str = ""
    remark: str = ""  # Why there are fewer than one might expect.
    broken: bool = False  # The hardware is there, and its driver does not work.

    def allocate(self, needs: Needs) -> Allocation:
        return self.allocation_of(self.usable if needs.max_gpus == "all" else self.usable[: needs.max_gpus])

    def allocation_of(self, gpus: tuple[Gpu, ...]) -> Allocation:
        return Allocation(gpus, whole_host=bool(gpus) and len(gpus) == len(self.installed))


def dry_run_inventory(chosen: Sequence[str]) -> Inventory:
    """A typical host, so that a dry run can print its lines anywhere."""
    indexes = [int(name) for name in chosen if name.isdigit()]
    installed = tuple(Gpu(i, render_node=f"/dev/dri/renderD{128 + i}") for i in range(max([7, *indexes]) + 1))
    return Inventory(installed, tuple(installed[i] for i in indexes) or installed)


def take_inventory(access: GpuAccess | None, chosen: Sequence[str], environment: Mapping[str, str]) -> Inventory:
    if access is None:
        return Inventory(remark="This platform uses no GPU.")
    try:
        installed, driver, remark = _nvidia(access.cdi_kind) if access.vendor == "nvidia" else _amd()
    except _BrokenDriver as fault:
        return Inventory(remark=f"{fault} Reload the driver or reboot.", broken=True)
    if chosen and installed:
        if missing := [name for name in chosen if not _pick(installed, [name])]:
            present = ", ".join(str(gpu.index) for gpu in installed)
            raise UsageError(f"--gpus names {missing[0]}, which this host does not have.", f"Choose from: {present}.")
        return Inventory(installed, _pick(installed, chosen), driver, f"--gpus is {','.join(chosen)}.")
    usable = installed
    for names in VISIBLE_DEVICES[access.vendor]:
        name = next((name for name in names if name in environment), None)
        if name and installed and environment[name].strip() != "all":
            usable = _pick(usable, environment[name].split(","))
            remark = f"{name} is '{environment[name]}'."
    return Inventory(installed, usable, driver, remark)


def _pick(gpus: Sequence[Gpu], names: Sequence[str]) -> tuple[Gpu, ...]:
    """As the drivers do: by position or the start of a UUID, up to the first name that fits none."""
    picked = []
    for name in map(str.strip, names):
        fits = [gpu for at, gpu in enumerate(gpus) if name == str(at) or (len(name) > 4 and gpu.uuid.startswith(name))]
        if not fits:
            break
        picked.append(fits[0])
    return tuple(dict.fromkeys(picked))


def _nvidia(cdi_kind: str) -> tuple[tuple[Gpu, ...], str, str]:
    listing = capture(["nvidia-smi", "-L"], timeout=60)
    if listing.code == 127:  # Some hosts have the driver and its CDI file, but not the tools.
        return tuple(map(Gpu, range(cdi_device_count(cdi_kind)))), "", "nvidia-smi is not installed."
    if listing.code:
        remark = f"nvidia-smi says: {listing.complaint}"
        if listing.code in _DRIVER_FAULTS or (listing.code != _NO_DEVICES and _has_nvidia_card()):
            raise _BrokenDriver(remark)
        return (), "", remark
    found = re.findall(r"^GPU (\d+): (.*?)(?: \(UUID: (.*)\))?\s*$", listing.text, re.MULTILINE)
    driver = re.search(r"\b\d{3}\.\d+(\.\d+)?", _read(Path("/proc/driver/nvidia/version")))
    return tuple(Gpu(int(index), model, uuid) for index, model, uuid in found), driver[0] if driver else "", ""


def cdi_specs(kind: str) -> list[str]:
    specs = [_read(path) for folder in CDI_FOLDERS for path in sorted(folder.glob("*"))]
    return [spec for spec in specs if re.search(rf"""kind["']?\s*:\s*["']?{re.escape(kind)}\b""", spec)]


def architecture(gpus: Sequence[Gpu]) -> str | None:
    """As PyTorch's build lists them, such as `9.0` or `gfx942`."""
    names = [gpu.model for gpu in gpus if gpu.render_node]
    if gpus and not names:
        chosen = ",".join(str(gpu.index) for gpu in gpus)
        answer = capture(
            ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader", f"--id={chosen}"], timeout=60
        )
        names = re.findall(r"^\d+\.\d+$", answer.text, re.MULTILINE)
    return ";".join(dict.fromkeys(names)) or None


def used_memory(gpus: Sequence[Gpu]) -> dict[str, int]:
    """Bytes by identity, where the driver tells. Its list of processes would not do: a container sees only its own."""
    if any(gpu.render_node for gpu in gpus):
        sizes = {gpu.identity: _read(DRM / Path(gpu.render_node).name / "device/mem_info_vram_used") for gpu in gpus}
        return {identity: int(size) for identity, size in sizes.items() if size.strip().isdecimal()}
    answer = capture(["nvidia-smi", "--query-gpu=uuid,memory.used", "--format=csv,noheader,nounits"], timeout=10)
    return {uuid: int(size) * 2**20 for uuid, size in re.findall(r"^(\S+), (\d+)\s*$", answer.text, re.MULTILINE)}


def _has_nvidia_card() -> bool:
    devices = Path("/sys/bus/pci/devices").glob("*")
    return any(_read(d / "vendor").startswith("0x10de") and _read(d / "class").startswith("0x03") for d in devices)


def cdi_device_count(kind: str) -> int:
    """How many whole GPUs the CDI files offer. A file with only `all` offers at least one."""
    ours = cdi_specs(kind)
    names = {name for spec in ours for name in re.findall(r"""name["']?\s*:\s*["']?(\d+|all)(?![\w:-])""", spec)}
    return len(names - {"all"}) or len(names)


def _amd() -> tuple[tuple[Gpu, ...], str, str]:
    """From the kernel: it also gives each GPU's device node, and counting nodes or rocm-smi lines overcounts."""
    gpus: list[Gpu] = []
    for node in sorted(KFD_NODES.glob("[0-9]*"), key=lambda path: int(path.name)):
        properties = {name: int(value) for name, value in re.findall(r"(\w+) (\d+)", _read(node / "properties"))}
        if properties.get("simd_count"):
            major, rest = divmod(properties.get("gfx_target_version", 0), 10000)
            model = f"gfx{major}{rest // 100:x}{rest % 100:x}"
            uuid = f"GPU-{properties.get('unique_id', 0):016x}"
            gpus.append(Gpu(len(gpus), model, uuid, f"/dev/dri/renderD{properties.get('drm_render_minor')}"))
    driver = _read(Path("/sys/module/amdgpu/version")).strip()
    return tuple(gpus), driver, "" if gpus else "The amdgpu driver lists no GPU."


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""

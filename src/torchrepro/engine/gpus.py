"""Find this host's GPUs, and choose those that a step gets.

NVIDIA's come from `nvidia-smi -L`, or from the CDI file where that tool is missing. AMD's come from the kernel's KFD
topology. Any other maker's are the device nodes or CDI devices that the platform names.

`--gpus`, or else the visibility variables, narrows them. A run gets either whole GPUs or one MIG instance.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torchrepro.config.schema import GpuAccess
from torchrepro.engine import cdi
from torchrepro.model.plan import Needs
from torchrepro.util.errors import UsageError
from torchrepro.util.process import capture

NVIDIA_DRIVER = Path("/proc/driver/nvidia")
KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
DRM = Path("/sys/class/drm")
PCI_DEVICES = Path("/sys/bus/pci/devices")
# In the order that they apply: each indexes what the one before left visible.
_VISIBLE_DEVICES = {
    "nvidia": (("NVIDIA_VISIBLE_DEVICES",), ("CUDA_VISIBLE_DEVICES",)),
    "amd": (("ROCR_VISIBLE_DEVICES",), ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")),
}
ALL_VISIBILITY_VARIABLES = {name for stages in _VISIBLE_DEVICES.values() for stage in stages for name in stage}
ACCESS_FIX = {
    "nvidia": "Run `torchrepro doctor`, which gives the `nvidia-ctk cdi generate` command that suits this host.",
    "amd": "Check that /dev/kfd and /dev/dri exist, and that you are in the groups video and render.",
    "other": "Check the platform's `gpu` section, and that you may open its device nodes.",
}
SELINUX_FIX = "Under SELinux, also run `sudo setsebool -P container_use_devices on`."
_LISTED_GPU = r"^GPU (\d+): (.*) \(UUID: (\S+)\).*((?:\n[ \t].*)*)"  # Its MIG instances are indented below it.
_PCI_VENDORS = {"nvidia": "0x10de", "amd": "0x1002"}
_NO_DEVICES = 6
_DRIVER_FAULTS = (15, 18, 124, 255)  # Fallen off the bus; library and driver differ; hung; unknown error.


class _Unusable(Exception):
    """The hardware is there, and no container could use it."""


@dataclass(frozen=True)
class Gpu:
    """A whole GPU, or a MIG instance of one."""

    index: int  # As this process counts. A job that sees only some of the host's GPUs counts from 0.
    model: str = "unknown model"
    uuid: str = ""  # Every NVIDIA device has one. An AMD one has it only if no other GPU shares it.
    render_node: str = ""
    instance: int | None = None
    beside_mig: bool = False  # Where any GPU has MIG on, CUDA's numbers are not nvidia-smi's.

    @property
    def name(self) -> str:
        """Name the GPU as `--gpus` takes it."""
        return str(self.index) if self.instance is None else f"{self.index}:{self.instance}"

    @property
    def identity(self) -> str:
        """Name the GPU in a way that is the same for every user and every job."""
        return self.render_node or self.uuid

    @property
    def selector(self) -> str:
        """Name the GPU for a visibility variable. Inductor reads CUDA's as numbers, so a UUID is a last resort."""
        return self.uuid if self.uuid and (self.render_node or self.beside_mig) else self.name


@dataclass(frozen=True)
class Allocation:
    """The GPUs that one step gets."""

    gpus: tuple[Gpu, ...] = ()

    def visible(self, own_choice: str | None, by_position: bool = False) -> str:
        """Build the value of a visibility variable that shows these GPUs.

        `own_choice` is the step's own value, which chooses among them. `by_position` is for a process that can open no
        other GPUs, and so counts these from 0.
        """
        names = {str(at): str(at) if by_position else gpu.selector for at, gpu in enumerate(self.gpus)}
        chosen = names if own_choice is None else map(str.strip, own_choice.split(","))
        return ",".join(names[at] for at in chosen if at in names)


@dataclass(frozen=True)
class Inventory:
    """This host's GPUs, and which of them a run may use."""

    installed: tuple[Gpu, ...] = ()
    usable: tuple[Gpu, ...] = ()  # What one run can have at once.
    driver: str = ""
    remark: str = ""  # Why there are fewer than one might expect.
    broken: bool = False  # The hardware is there, and its driver does not work.
    spare: tuple[Gpu, ...] = ()  # Other MIG instances that a run may get instead of the usable one.

    @property
    def pool(self) -> tuple[Gpu, ...]:
        """List every GPU that a run may claim."""
        return self.usable + self.spare

    def allocate(self, needs: Needs) -> Allocation:
        """Choose the GPUs that a step would get on an idle host."""
        return Allocation(self.usable if needs.max_gpus == "all" else self.usable[: needs.max_gpus])


def visibility_variables(access: GpuAccess | None) -> Sequence[tuple[str, ...]]:
    """List the variables that narrow this kind of GPU, in the order that they apply."""
    if access is None:
        return ()
    return _VISIBLE_DEVICES.get(access.vendor) or ([(access.chooser,)] if access.chooser else [])


def choosing(
    access: GpuAccess | None, allocation: Allocation, env: Mapping[str, str], sees_all: bool = True
) -> dict[str, str]:
    """Return the variables that show a step only its GPUs, where no container hides the others. `env` is its own."""
    if access is None or access.chooser is None:
        return {}
    shown = {access.chooser: allocation.visible(env.get(access.chooser), by_position=not sees_all)}
    # This is the order in which nvidia-smi counts.
    return shown if access.vendor == "other" else shown | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def dry_run_inventory(chosen: Sequence[str]) -> Inventory:
    """Make up a host with eight GPUs or more, so that a dry run can print its lines anywhere."""
    indexes = [int(name) for name in chosen if name.isdigit()]
    numbers = range(max([7, *indexes]) + 1)
    installed = tuple(Gpu(i, uuid=f"UUID-OF-GPU-{i}", render_node=f"/dev/dri/renderD{128 + i}") for i in numbers)
    return Inventory(installed, tuple(installed[i] for i in indexes) or installed)


def take_inventory(access: GpuAccess | None, chosen: Sequence[str], environment: Mapping[str, str]) -> Inventory:
    """Find the host's GPUs, and narrow them by `chosen` (--gpus) or else by the visibility variables."""
    if access is None:
        return Inventory(remark="This platform uses no GPU.")
    try:
        installed, driver, remark = {"nvidia": _nvidia, "amd": _amd, "other": _other}[access.vendor](access)
    except _Unusable as fault:
        return Inventory(remark=str(fault), broken=True)
    allowed = installed
    if chosen and installed:
        if missing := [name for name in chosen if not _pick(installed, [name])]:
            present = ", ".join(gpu.name for gpu in installed)
            raise UsageError(f"--gpus names {missing[0]}, which this host does not have.", f"Choose from: {present}.")
        allowed, remark = _pick(installed, chosen), f"--gpus is {','.join(chosen)}."
    elif installed:
        for names in visibility_variables(access):
            name = next((name for name in names if name in environment), None)
            if name and environment[name].strip() != "all":
                allowed = _pick(allowed, environment[name].split(","), by_position=True)
                remark = f"{name} is '{environment[name]}'."
    whole = tuple(gpu for gpu in allowed if gpu.instance is None)
    if whole == allowed:
        return Inventory(installed, whole, driver, remark)
    # Given more, CUDA would still show a process one instance and nothing else.
    remark = f"{remark} A run uses either whole GPUs or one MIG instance.".strip()
    return Inventory(installed, whole or allowed[:1], driver, remark, spare=() if whole else allowed[1:])


def _pick(gpus: Sequence[Gpu], names: Sequence[str], by_position: bool = False) -> tuple[Gpu, ...]:
    """Select GPUs as the drivers do: by number or the start of a UUID, up to the first name that fits none.

    The number of a GPU that MIG has divided selects all its instances.
    """
    order = list(dict.fromkeys(gpu.index for gpu in gpus))

    def numbers(gpu: Gpu) -> tuple[str, str]:
        number = order.index(gpu.index) if by_position else gpu.index
        return str(number), replace(gpu, index=number).name

    picked = []
    for name in map(str.strip, names):
        by_uuid = [gpu for gpu in gpus if len(name) > 4 and gpu.uuid.startswith(name)]
        fits = [gpu for gpu in gpus if name in numbers(gpu)] or by_uuid[:1]
        if not fits:
            break
        picked += fits
    return tuple(dict.fromkeys(picked))


def _nvidia(access: GpuAccess) -> tuple[tuple[Gpu, ...], str, str]:
    """Return NVIDIA's GPUs, the driver's version, and a remark on any that are missing."""
    listing = capture(["nvidia-smi", "-L"], timeout=60)
    version = re.search(r"\b\d{3}\.\d+(\.\d+)?", _read(NVIDIA_DRIVER / "version"))
    driver = version[0] if version else ""
    if listing.code == 127:  # Some hosts have the driver and its CDI file, but not the tools.
        return offered_by_cdi(access.cdi_kind), driver, "nvidia-smi is not installed."
    if listing.code:
        remark = f"nvidia-smi says: {listing.complaint}"
        if listing.code in _DRIVER_FAULTS or (listing.code != _NO_DEVICES and _has_card("nvidia")):
            raise _Unusable(f"{remark} Reload the driver or reboot.")
        return (), "", remark
    gpus: list[Gpu] = []
    for index, model, uuid, below in re.findall(_LISTED_GPU, listing.text, re.MULTILINE):
        instances = re.findall(r"MIG (\S+) +Device +(\d+): \(UUID: (\S+)\)", below)
        gpus += [Gpu(int(index), f"{model} MIG {size}", own, instance=int(at)) for size, at, own in instances]
        if not instances:
            gpus.append(Gpu(int(index), model, uuid))
    # With MIG on, a GPU is listed even if it has no instance, or none that this job may use.
    modes = capture(["nvidia-smi", "--query-gpu=uuid,mig.mode.current", "--format=csv,noheader"], timeout=60)
    divided = re.findall(r"^(\S+), Enabled", modes.text, re.MULTILINE)
    empty = [gpu for gpu in gpus if gpu.uuid in divided]
    remark = f"GPU {empty[0].name} has MIG on, and no instance." if empty else ""
    has_mig = bool(divided) or any(gpu.instance is not None for gpu in gpus)
    return tuple(replace(gpu, beside_mig=has_mig) for gpu in gpus if gpu not in empty), driver, remark


def offered_by_cdi(kind: str) -> tuple[Gpu, ...]:
    """List the GPUs in the CDI file that this process may open. The file has all the host's."""
    devices = {name: nodes for spec in cdi.specs(kind) for name, nodes in spec.devices.items()}
    uuids = [name for name in devices if name.startswith(("GPU-", "MIG-"))]
    if devices and not uuids:
        fix = "Make it again with `nvidia-ctk cdi generate`, from toolkit 1.15 or newer."
        raise _Unusable(f"The CDI file for {kind} names no GPU by its UUID. {fix}")
    # A GPU's number is in the name of another entry with the same nodes.
    numbers = {nodes: name.split(":") for name, nodes in devices.items() if re.fullmatch(r"\d+(:\d+)?", name)}
    uuids.sort(key=lambda uuid: list(map(int, numbers.get(devices[uuid], ()))))
    facts = "".join(map(_read, NVIDIA_DRIVER.glob("gpus/*/information")))
    models = {uuid: model for model, uuid in re.findall(r"(?s)Model:\s*([^\n]+).*?GPU UUID:\s*(\S+)", facts)}
    cards: dict[str, list[str]] = {}
    for uuid in uuids:
        if all(map(_can_open, devices[uuid])):
            # The MIG instances of one card share their first node.
            card = devices[uuid][0] if uuid.startswith("MIG-") and devices[uuid] else uuid
            cards.setdefault(card, []).append(uuid)
    has_mig = any(uuid.startswith("MIG-") for uuid in uuids)
    gpus = []
    for index, on_card in enumerate(cards.values()):
        for at, uuid in enumerate(on_card):
            if uuid.startswith("MIG-"):
                gpus.append(Gpu(index, "MIG instance", uuid, instance=at, beside_mig=True))
            else:
                gpus.append(Gpu(index, models.get(uuid, Gpu.model), uuid, beside_mig=has_mig))
    return tuple(gpus)


def _can_open(node: str) -> bool:
    """Try to open a device node. `os.access` would not do: a job's cgroup can refuse a node whatever its mode."""
    try:
        os.close(os.open(node, os.O_RDONLY))
    except OSError:
        return False
    return True


def architecture(gpus: Sequence[Gpu]) -> str | None:
    """Name the GPUs' architectures as PyTorch's build lists them, such as `9.0` or `gfx942`."""
    names = [gpu.model for gpu in gpus if gpu.render_node]
    if gpus and not names:
        chosen = ",".join(dict.fromkeys(str(gpu.index) for gpu in gpus))
        answer = capture(
            ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader", f"--id={chosen}"], timeout=60
        )
        names = re.findall(r"^\d+\.\d+$", answer.text, re.MULTILINE)
    return ";".join(dict.fromkeys(names)) or None


def used_memory(gpus: Sequence[Gpu]) -> dict[str, int]:
    """Measure the bytes in use on each GPU, by identity, where the driver tells.

    The driver's list of processes would not do, because a container sees only its own.
    """
    if any(gpu.render_node for gpu in gpus):
        sizes = {gpu.identity: _read(DRM / Path(gpu.render_node).name / "device/mem_info_vram_used") for gpu in gpus}
        return {identity: int(size) for identity, size in sizes.items() if size.strip().isdecimal()}
    answer = capture(["nvidia-smi", "--query-gpu=uuid,memory.used", "--format=csv,noheader,nounits"], timeout=10)
    return {uuid: int(size) * 2**20 for uuid, size in re.findall(r"^(\S+), (\d+)\s*$", answer.text, re.MULTILINE)}


def _has_card(vendor: str) -> bool:
    """Tell whether the PCI bus has a display controller of this vendor, or an accelerator such as Instinct."""
    classes = (_read(d / "class") for d in PCI_DEVICES.glob("*") if _read(d / "vendor").strip() == _PCI_VENDORS[vendor])
    return any(name.startswith(("0x03", "0x12")) for name in classes)


def _amd(_: GpuAccess) -> tuple[tuple[Gpu, ...], str, str]:
    """Return AMD's GPUs, the driver's version and a remark.

    The kernel's topology gives each GPU's device node too. Counting nodes or the lines of rocm-smi would find too many.
    """
    if not KFD_NODES.exists() and _has_card("amd"):
        raise _Unusable("This host has an AMD GPU, and the amdgpu driver is not loaded. Run `sudo modprobe amdgpu`.")
    gpus: list[Gpu] = []
    for node in sorted(KFD_NODES.glob("[0-9]*"), key=lambda path: int(path.name)):
        properties = {name: int(value) for name, value in re.findall(r"(\w+) (\d+)", _read(node / "properties"))}
        if properties.get("simd_count"):
            major, rest = divmod(properties.get("gfx_target_version", 0), 10000)
            model = f"gfx{major}{rest // 100:x}{rest % 100:x}"
            uuid = f"GPU-{properties['unique_id']:016x}" if properties.get("unique_id") else ""
            gpus.append(Gpu(len(gpus), model, uuid, f"/dev/dri/renderD{properties.get('drm_render_minor')}"))
    uuids = [gpu.uuid for gpu in gpus]
    gpus = [gpu if uuids.count(gpu.uuid) == 1 else replace(gpu, uuid="") for gpu in gpus]  # Partitions of one card.
    driver = _read(Path("/sys/module/amdgpu/version")).strip()
    return tuple(gpus), driver, "" if gpus else "The amdgpu driver lists no GPU."


def _other(access: GpuAccess) -> tuple[tuple[Gpu, ...], str, str]:
    """Return another maker's GPUs. The node or CDI name that gives a container one stands in for its UUID."""
    if access.nodes:
        found = {str(node) for pattern in access.nodes for node in Path("/").glob(pattern[1:])}
        names = list(filter(_can_open, sorted(found, key=lambda node: (len(node), node))))
        lacking = f"No node that you may open matches {', '.join(access.nodes)}."
    else:
        offered = [name for spec in cdi.specs(access.cdi_kind) for name in spec.devices if name != "all"]
        names = [f"{access.cdi_kind}={name}" for name in dict.fromkeys([*filter(str.isdecimal, offered)] or offered)]
        lacking = f"No CDI file offers {access.cdi_kind}."
    return tuple(Gpu(index, access.device, name) for index, name in enumerate(names)), "", "" if names else lacking


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""

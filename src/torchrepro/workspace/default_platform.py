"""Choose the platform for a torch that exists already, where the user named none."""

import os
from functools import partial

from torchrepro.config.schema import GpuAccess
from torchrepro.engine.gpus import take_inventory
from torchrepro.workspace.workspace import Workspace

_PLATFORMS = {"cuda-wheel": GpuAccess(vendor="nvidia"), "rocm-wheel": GpuAccess(vendor="amd")}


def wheel_platform(workspace: Workspace, gpus: tuple[str, ...]) -> str:
    """Name the platform for this host's GPUs. A broken driver counts, so that the CPU never stands in unnoticed."""
    for name, access in _PLATFORMS.items():
        found = workspace.once(("gpus", access, gpus), partial(take_inventory, access, gpus, os.environ))
        if found.usable or found.broken:
            return name
    return "cpu-wheel"

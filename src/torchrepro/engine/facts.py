"""Describe this host and this copy of torchrepro for a record: whatever about them can change a result."""

import os
import platform
import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

import torchrepro
from torchrepro.config.loader import DATA_ROOT
from torchrepro.engine.base import Engine
from torchrepro.engine.gpus import Allocation
from torchrepro.model.record import Host, Tool
from torchrepro.util.process import capture

# The instruction sets that PyTorch chooses kernels by.
_DISPATCHED_ON = re.compile(r"avx.*|amx_.*|fma|f16c|sve2?|bf16|i8mm")
_GLANCES = 4
_GLANCE_SECONDS = 0.1


def _read(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""


def is_rootless() -> bool:
    return hasattr(os, "geteuid") and os.geteuid() != 0


def has_selinux() -> bool:
    return _read("/sys/fs/selinux/enforce").strip() == "1"


def usable_cpus() -> int:
    """Count the cores that this process may use, within its affinity and its cgroup's quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = re.match(r"(\d+) (\d+)", _read("/sys/fs/cgroup/cpu.max"))
    return max(1, min(cpus, int(quota[1]) // int(quota[2]))) if quota else cpus


def usable_memory() -> int:
    """Measure the memory that this process may use, within its cgroup's limit."""
    limits = (_read(f"/sys/fs/cgroup/{name}").strip() for name in ("memory.max", "memory/memory.limit_in_bytes"))
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def idle_cpus(most: int) -> int:
    """Count the usable cores that are idle now, up to `most`. The load average would still show our last compile."""
    most, idle = min(most, usable_cpus()), 0
    for _ in range(_GLANCES):  # A container that has just ended is still being cleared away.
        before = psutil.cpu_times(percpu=True)
        time.sleep(_GLANCE_SECONDS)
        cores = dict(enumerate(zip(before, psutil.cpu_times(percpu=True), strict=False)))
        ours = cores.keys() & os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else cores.keys()
        idle = max(idle, round(sum(cores[core][1].idle - cores[core][0].idle for core in ours) / _GLANCE_SECONDS))
        if idle >= most:
            return most
    return idle


def free_memory() -> int:
    """Measure the memory that new processes can have without swapping."""
    return min(psutil.virtual_memory().available, usable_memory())


def _hard_limits() -> str:
    """Describe this process's hard ulimits, which a rootless container can never exceed."""
    limits = re.findall(r"^Max (open files|locked memory) +\S+ +(\S+)", _read("/proc/self/limits"), re.MULTILINE)
    return ", ".join(f"{name} {limit}" for name, limit in limits)


def describe_host(engine: Engine, engine_version: str, gpus: Allocation, driver: str) -> Host:
    cpu = dict(re.findall(r"^(.*?)\s*: (.*)$", _read("/proc/cpuinfo").partition("\n\n")[0], re.MULTILINE))
    features = cpu.get("flags", cpu.get("Features", "")).split()
    return Host(
        engine=engine.name,
        engine_version=engine_version,
        isolated=engine.isolated,
        rootless=is_rootless(),
        selinux=has_selinux(),
        kernel=platform.release(),
        machine=platform.machine(),
        cpu=cpu.get("model name", ""),
        cpu_features=tuple(sorted(filter(_DISPATCHED_ON.fullmatch, features))),
        ulimits=_hard_limits(),
        cpus=usable_cpus(),
        memory=usable_memory(),
        gpus=tuple(gpu.model for gpu in gpus.gpus),
        driver=driver,
        variables=engine.variables(),
    )


def describe_tool() -> Tool:
    """Find torchrepro's version and, where it is known, its commit."""
    if (DATA_ROOT / ".git").exists():
        described = capture(
            ["git", "-C", str(DATA_ROOT), "describe", "--always", "--abbrev=40", "--dirty", "--exclude=*"]
        )
        return Tool(torchrepro.__version__, None if described.code else described.text)
    # pip notes the commit when it installs from a git URL.
    origins = "".join(
        _read(str(path)) for path in Path(torchrepro.__file__).parents[1].glob("torchrepro-*.dist-info/direct_url.json")
    )
    commit = re.search(r'"commit_id": *"([\w-]+)"', origins)
    return Tool(torchrepro.__version__, commit[1] if commit else None)

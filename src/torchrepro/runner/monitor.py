"""Sample the host's use of CPU, memory, disk and GPU during a run.

The run never waits for a GPU's driver, and no fault here fails it.
"""

import re
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from torchrepro.engine.gpus import DRM
from torchrepro.model.run import Run
from torchrepro.model.usage import Usage, UsageSample, write_usage
from torchrepro.util.signals import shielded

_QUERY = ("nvidia-smi", "--query-gpu=utilization.gpu,memory.used,memory.total", "--format=csv,noheader,nounits")
_SAVE_EVERY = 60  # Seconds: what a kill can lose.
_FAULTS = (OSError, psutil.Error)


@contextmanager
def monitoring(run: Run, interval: float, vendor: str | None) -> Iterator[None]:
    """Write the run's usage.json for the length of the block. An interval of 0 turns that off."""
    monitor = None
    try:
        with suppress(*_FAULTS):
            if interval:
                monitor = _Monitor(run, interval, vendor)
                threading.Thread(target=monitor.watch, daemon=True).start()
        yield
    finally:
        with shielded(), suppress(*_FAULTS):
            if monitor:
                monitor.stop()


def _share(part: float, whole: float) -> float:
    return round(min(max(100 * part / whole, 0), 100), 1) if whole > 0 else 0


def _cpu_seconds() -> tuple[float, float, float]:
    """Return the CPU time since boot: busy, waiting for a disk, and in all."""
    times = psutil.cpu_times()
    total = sum(times) - getattr(times, "guest", 0) - getattr(times, "guest_nice", 0)  # Linux counts these twice.
    waiting = getattr(times, "iowait", 0)
    return total - times.idle - waiting, waiting, total


def _busiest(gpus: list[list[str]]) -> dict[str, float]:
    """Find the highest load and the highest use of memory among the GPUs, in percent.

    Each GPU is its percent busy, and its used and total memory. With MIG, some of those are not numbers.
    """
    figures: dict[str, list[float]] = {"gpu": [], "gpu_memory": []}
    for busy, used, total in gpus:
        if busy.isdecimal():
            figures["gpu"].append(_share(int(busy), 100))
        if used.isdecimal() and total.isdecimal():
            figures["gpu_memory"].append(_share(int(used), int(total)))
    return {name: max(values) for name, values in figures.items() if values}


def _amd() -> list[list[str]]:
    gpus = []
    for device in DRM.glob("renderD*/device"):
        with suppress(OSError):  # Another maker's card, or a sleeping one.
            names = ("gpu_busy_percent", "mem_info_vram_used", "mem_info_vram_total")
            gpus.append([(device / name).read_text().strip() for name in names])
    return gpus


class _Monitor:
    def __init__(self, run: Run, interval: float, vendor: str | None) -> None:
        self._folder, self._interval, self._vendor = run.path, interval, vendor
        self._usage = Usage(shard=run.record.shard[0] if run.record.shard else None)
        self._at = self._saved = time.time()
        self._cpu = _cpu_seconds()
        self._query: subprocess.Popen[bytes] | None = None
        self._stopped = threading.Event()
        self._lock = threading.Lock()  # Never held while a driver is asked.

    def watch(self) -> None:
        while not self._stopped.wait(self._interval):
            gpus = []
            with suppress(OSError):
                if self._vendor == "nvidia":
                    gpus = self._nvidia()
                elif self._vendor == "amd":
                    gpus = _amd()
            with self._lock, suppress(*_FAULTS):
                if not self._stopped.is_set():
                    self._sample(_busiest(gpus))
                    if self._at - self._saved >= _SAVE_EVERY:
                        self._saved = self._at
                        write_usage(self._folder, [self._usage])

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
            if self._query:
                self._query.kill()  # With no wait: a process that is stuck in the driver outlasts even this.
            self._sample({})
            write_usage(self._folder, [self._usage])

    def _nvidia(self) -> list[list[str]]:
        """Ask nvidia-smi. A query that is late leaves a gap, and no other starts until it ends."""
        with self._lock:
            if self._stopped.is_set():
                return []
            quiet = subprocess.DEVNULL
            self._query = self._query or subprocess.Popen(_QUERY, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet)
        try:
            answer = self._query.communicate(timeout=self._interval)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            return []
        with self._lock:
            self._query = None
        return [list(gpu) for gpu in re.findall(r"^([^,\n]+), ([^,\n]+), (\S+)\s*$", answer, re.MULTILINE)]

    def _sample(self, gpus: dict[str, float]) -> None:
        memory, disk, cpu = psutil.virtual_memory(), shutil.disk_usage(self._folder), _cpu_seconds()
        busy, waiting, total = (after - before for before, after in zip(self._cpu, cpu, strict=True))
        self._usage.memory, self._usage.disk = memory.total, disk.used + disk.free
        percent = {
            "cpu": _share(busy, total),
            "memory": _share(memory.total - memory.available, memory.total),
            "disk": _share(disk.used, self._usage.disk),
            "io_wait": _share(waiting, total),
        }
        end = max(time.time(), self._at)  # The clock can be set back.
        self._usage.add(UsageSample(round(self._at, 2), round(end, 2), percent | gpus))
        self._at, self._cpu = end, cpu

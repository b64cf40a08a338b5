"""Read and write usage.json, which says how busy the host was during a run."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from torchrepro.util.state import write_atomically

USAGE_FILE = "usage.json"
MAX_SAMPLES = 400
_MAX_BYTES = 32 * 2**20
_AVERAGED = ("cpu", "io_wait", "gpu")  # The others keep their peak, which is what ends a run.

Percent = Annotated[float, Meta(ge=0, le=100)]
Timestamp = Annotated[float, Meta(ge=0, le=2**40)]
Size = Annotated[int, Meta(ge=0, le=2**62)]


class UsageSample(Struct, frozen=True):
    """The use of CPU, memory, disk and GPU over one interval."""

    start: Timestamp
    end: Timestamp
    percent: dict[str, Percent]  # A figure that could not be read is absent.


class Usage(Struct, kw_only=True):
    """The samples of one host. A job has one for each of its shards."""

    shard: int | None = None
    memory: Size = 0
    disk: Size = 0
    samples: Annotated[list[UsageSample], Meta(max_length=MAX_SAMPLES)] = []

    def add(self, sample: UsageSample) -> None:
        """Append a sample. Past `MAX_SAMPLES`, the two neighbours with the shortest span become one."""
        samples = self.samples
        samples.append(sample)
        if len(samples) > MAX_SAMPLES:
            at = min(range(MAX_SAMPLES), key=lambda i: samples[i + 1].end - samples[i].start)
            samples[at : at + 2] = [_joined(samples[at], samples[at + 1])]


def _joined(first: UsageSample, second: UsageSample) -> UsageSample:
    percent = first.percent | second.percent
    weight = (second.end - second.start) / ((second.end - first.start) or 1)
    for name in first.percent.keys() & second.percent.keys():
        before, after = first.percent[name], second.percent[name]
        percent[name] = round(before + (after - before) * weight, 1) if name in _AVERAGED else max(before, after)
    return UsageSample(first.start, second.end, percent)


def read_usage(folder: Path) -> list[Usage]:
    """Read a run's usage, or return nothing if it is missing or damaged. No result depends on it."""
    path = folder / USAGE_FILE
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file() and not path.is_symlink() and path.stat().st_size <= _MAX_BYTES:
            return msgspec.json.decode(path.read_bytes(), type=list[Usage])
    return []


def write_usage(folder: Path, hosts: list[Usage]) -> None:
    if hosts:
        write_atomically(folder / USAGE_FILE, msgspec.json.encode(hosts))

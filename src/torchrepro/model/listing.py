"""List this host's runs without opening them, through a cached index of their records' headers."""

import hashlib
import os
from contextlib import suppress
from enum import StrEnum
from typing import BinaryIO, Self

import msgspec

from torchrepro.model.order import ids_in, places
from torchrepro.model.provenance import PartialReason
from torchrepro.model.record import FORMAT, Header, PlannedJob, Purpose
from torchrepro.model.run import MAX_RECORD_BYTES
from torchrepro.util.cache import read_packed, write_packed
from torchrepro.util.state import Home

_HEADER_BYTES = 8192
_WORTH_SAVING = 50  # Reading this many records again costs less than writing the index.


class Rank(StrEnum):
    """How far a run can be taken as its commit's result, the best first. The letters are in the registry's tags."""

    SCHEDULED = "s"
    MANUAL = "m"
    PARTIAL = "f"  # Filtered, a replay, or the like.
    NO_IMAGE = "x"


def key_of(name: str | None) -> str:
    """Hash the name of a group or a suite, for a tag that has no room for the name itself."""
    return hashlib.sha256(name.encode()).hexdigest()[:8] if name else ""


class Listing(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What is known of a stored run from its header or its registry tag."""

    id: str
    purpose: Purpose
    platform: str
    suite_key: str
    category: str
    sha: str
    group_key: str
    rank: Rank
    # A registry's tag does not tell these.
    folder: str = ""
    call: str | None = None
    planned_jobs: tuple[PlannedJob, ...] = ()
    sha_unverified: bool = False

    @classmethod
    def of(cls, record: Header, folder: str = "") -> Self:
        if not record.image.id:
            rank = Rank.NO_IMAGE
        elif record.provenance.why_partial(PartialReason.UNVERIFIED):
            rank = Rank.PARTIAL
        else:
            rank = Rank.SCHEDULED if record.scheduled else Rank.MANUAL
        return cls(
            id=record.id,
            purpose=record.purpose,
            platform=record.platform,
            suite_key=key_of(record.suite),
            category=record.category,
            sha=record.sha,
            group_key=key_of(record.group),
            rank=rank,
            folder=folder,
            call=record.call,
            planned_jobs=record.planned_jobs,
            sha_unverified=record.sha_unverified,
        )


class _IndexEntry(msgspec.Struct, array_like=True, gc=False):
    stamp: tuple[int, int]  # The size of run.json and when it last changed.
    listing: Listing | None  # None if it cannot be read.


def local_listings(home: Home) -> list[Listing]:
    """List this host's readable runs, newest first."""
    return [listing for listing in read_index(home).values() if listing]


def read_index(home: Home) -> dict[str, Listing | None]:
    """List this host's runs by folder, newest first, with None for a record that cannot be read.

    The index is only a cache: a record whose size or time of change differs is read again.
    """
    path = home.cache / "index" / "runs-1"
    known = read_packed(path, dict[str, _IndexEntry]) or {}
    entries, read_again = {}, 0
    # Plain strings, as pathlib would take most of the time with thousands of runs.
    for name in sorted(ids_in(home.runs), key=places(home), reverse=True):
        file = f"{home.runs}/{name}/run.json"
        try:
            status = os.stat(file)  # noqa: PTH116
        except OSError:  # Not written yet, or not a run.
            continue
        stamp, entry = (status.st_size, status.st_ctime_ns), known.get(name)
        if entry is None or entry.stamp != stamp or entry.listing is None:
            entry = _IndexEntry(stamp, _read(file, name))
            read_again += 1
        entries[name] = entry
    if read_again >= _WORTH_SAVING:
        with suppress(OSError):
            write_packed(path, entries)
    return {name: entry.listing for name, entry in entries.items()}


def _read(file: str, folder: str) -> Listing | None:
    with suppress(OSError, ValueError, RecursionError), open(file, "rb") as opened:  # noqa: PTH123
        if os.fstat(opened.fileno()).st_size <= MAX_RECORD_BYTES:
            header = msgspec.json.decode(_header_part(opened), type=Header)
            return Listing.of(header, folder) if header.format <= FORMAT else None
    return None


def _header_part(file: BinaryIO) -> bytes:
    """Cut the header out of a run.json, or return the whole file if it is laid out otherwise.

    Every release writes the header's keys before `started`, and the long lists after it.
    """
    start = file.read(_HEADER_BYTES)
    header, found, _ = start.partition(b',\n  "started": ')
    if found and start.startswith(b'{\n  "format": '):
        file.seek(-4, os.SEEK_END)
        if file.read().rstrip().endswith(b"\n}"):  # It is not cut off.
            return header + b"}"
    file.seek(0)
    return file.read()

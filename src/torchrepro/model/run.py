"""A run's folder, and how to read and write what it holds.

- run.json: the record
- changes.jsonl: while a large run lasts, what its steps have changed in the record
- results.jsonl: one line for each test case
- packages.json: the packages in the image
- usage.json: how busy the host was
- logs/ and reports/: each step's output, and its JUnit XML and progress files
- inputs/: copies of the files that steps mount, so that a replay gets the same bytes
"""

import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from io import BytesIO
from pathlib import Path
from typing import Any, Literal, Self

import msgspec

from torchrepro.model.changes import CHANGES_FILE, Change, Stored, other_fields
from torchrepro.model.notes import kinds_of_old_notes
from torchrepro.model.provenance import Provenance
from torchrepro.model.record import FORMAT, Case, Record, now
from torchrepro.util.cache import read_json
from torchrepro.util.errors import Conclusion, UsageError
from torchrepro.util.state import append_line, read_lines, write_atomically
from torchrepro.util.text import printable

MAX_RECORD_BYTES = 64 * 2**20
_MAX_RESULT_LINE = 2**20
_SMALL_RECORD = 2**16  # Up to this size, a step saves the whole record.
FETCHED = "fetched.json"  # In a run that came back from --on. It holds the `Settings` that were sent.
_FETCH_AGAIN = "Fetch or copy the run again."


def new_run_id() -> str:
    """Make an id that sorts by time, to the millisecond."""
    moment = now()
    return f"{moment:%Y%m%d-%H%M%S}-{moment.microsecond // 1000:03x}{secrets.randbits(20):05x}"


class Origin(IntEnum):
    """Where a run's folder came from, the least trusted first."""

    UNTRUSTED = 0  # A folder, a zip or an artifact.
    REGISTRY = 1  # Or the host that --on named.
    OWN = 2


class Settings(msgspec.Struct, frozen=True):
    """The options of this host's user that a run was made with. Commands about the run take them as defaults."""

    config_dir: str | None = None
    upstream: str | None = None
    registry: str | None = None
    on: str | None = None


class _Versioned(msgspec.Struct):
    format: int


def _encoded(value: Record | Change) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # A path or a variable holds bytes that the locale could not decode.
        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False)
        return text.encode(errors="surrogateescape").decode(errors="replace").encode()


@dataclass(frozen=True)
class Run:
    """A record with its folder, and where that folder came from."""

    path: Path
    record: Record
    origin: Origin = Origin.UNTRUSTED
    is_missing: bool = False  # It is made up, for a planned job that left no record.
    set_up: list[str] = field(default_factory=list)  # Of a dry run: the shell lines that its commands need first.
    sent_with: Settings | None = None  # If it came back from --on.

    @classmethod
    def open(cls, path: Path, origin: Origin = Origin.UNTRUSTED) -> Self:
        """Read and check a run's folder. Raises UsageError if it is damaged or from a newer release."""
        file = path / "run.json"
        if not file.is_file():
            raise UsageError(f"{path} holds no run.json.", "Name a run's folder.")
        if file.stat().st_size > MAX_RECORD_BYTES:
            raise UsageError(f"{file} is larger than the limit of 64 MiB.", "Check that it is a run record.")
        content = file.read_bytes()
        try:
            version = msgspec.json.decode(content, type=_Versioned).format
            if version > FORMAT:
                raise UsageError(
                    f"{file} has format {version}, and this torchrepro reads up to {FORMAT}.", "Update torchrepro."
                )
            record = msgspec.json.decode(content, type=Record)
            if record.conclusion == Conclusion.RUNNING:
                for change in read_lines(path / CHANGES_FILE, Change, 2 * MAX_RECORD_BYTES):
                    change.apply(record)
            if any(not 0 <= case.step < len(record.steps) for case in (*record.failures, *record.flaky)):
                raise ValueError("a test belongs to no step")
            record.note_kinds = record.note_kinds or kinds_of_old_notes([*record.notes, *record.differences])
            if origin == Origin.OWN and (path / FETCHED).exists():
                return cls(path, record, Origin.REGISTRY, sent_with=read_json(path / FETCHED, Settings) or Settings())
            return cls(path, record, origin)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{file} is cut off or damaged: {printable(str(error))}.", _FETCH_AGAIN) from None

    @property
    def is_own(self) -> bool:
        """Tell whether this host made the run, so that it may name this host's images, folders and engine."""
        return self.origin == Origin.OWN

    @property
    def settings(self) -> Settings | None:
        """Return the options that the run was made with, or None unless it was started from this host."""
        if not self.is_own:
            return self.sent_with
        record = self.record
        # Earlier releases kept it only in the request, as the flag and its value.
        words = record.request.options.get("config_dir", ()) if record.request else ()
        config_dir = record.config_dir or (words[1] if len(words) > 1 else None)
        return Settings(config_dir, record.upstream, record.registry)

    @property
    def is_whole(self) -> bool:
        """Tell whether the job left a record, and so did each of its shards."""
        return not self.is_missing and len(self.record.merged_from) in (0, self.record.shards)

    @property
    def provenance(self) -> Provenance:
        """Return the record's provenance, marked as untrusted if its folder is, whatever the record claims."""
        is_foreign = self.origin == Origin.UNTRUSTED
        return self.record.provenance.joined(Provenance(foreign=is_foreign, image_supplied=is_foreign))

    def packages(self) -> dict[str, str] | None:
        """Read the packages of the run's image, or return None if they are not known."""
        path = self.path / "packages.json"
        with suppress(OSError, ValueError):
            if path.is_file() and not path.is_symlink() and path.stat().st_size <= MAX_RECORD_BYTES:
                return msgspec.json.decode(path.read_bytes(), type=dict[str, str])
        return None

    def save(self) -> None:
        write_atomically(self.path / "run.json", msgspec.json.format(_encoded(self.record)) + b"\n")
        if self.record.conclusion != Conclusion.RUNNING:
            (self.path / CHANGES_FILE).unlink(missing_ok=True)

    def document(self) -> dict[str, Any]:
        """Return the record as `--json` prints it."""
        return {**msgspec.to_builtins(self.record), "path": str(self.path)}

    @property
    def inputs(self) -> Path:
        return self.path / "inputs"

    def label(self, index: int) -> str:
        """Name a step's log and folder of reports."""
        return f"{index + 1:03}-{re.sub(r'[^A-Za-z0-9_]+', '-', self.record.steps[index].name).strip('-')[:60]}"

    def log(self, index: int) -> Path:
        return self.path / "logs" / f"{self.label(index)}.log"

    def has_log(self, index: int) -> bool:
        """Tell whether a step has a log. A link is none: in an untrusted folder it could lead to a host file."""
        path = self.log(index)
        return path.is_file() and not (path.is_symlink() or path.parent.is_symlink())

    def reports(self, index: int) -> Path:
        return self.path / "reports" / self.label(index)

    def add_results(self, cases: Iterable[Case]) -> None:
        encode = msgspec.json.Encoder().encode
        with (self.path / "results.jsonl").open("ab") as file:
            file.writelines(encode(case) + b"\n" for case in cases)
            file.flush()
            os.fsync(file.fileno())  # The record that counts them is about to be, and a reboot may follow.

    def results(self) -> Iterator[Case]:
        """Yield every case's result. Raises UsageError if there are fewer than the record counts."""
        path = self.path / "results.jsonl"
        decode = msgspec.json.Decoder(Case).decode
        missing = self.record.counts.executed + self.record.counts.skipped
        try:
            with path.open("rb") if path.is_file() and not path.is_symlink() else BytesIO() as file:
                # Lines past the record's count belong to a step that a kill kept out of the record.
                while missing and (line := file.readline(_MAX_RESULT_LINE)):
                    missing -= 1
                    yield decode(line)
            if missing:
                raise ValueError(f"{missing:,} results are missing")
        except ValueError as error:
            raise UsageError(f"{path} is cut off or damaged: {printable(str(error))}.", _FETCH_AGAIN) from None

    def listed(self, status: Literal["failed", "flaky"]) -> list[Case]:
        """Return every case with this status. The record's own lists stop at `MAX_LISTED`."""
        record = self.record
        cases = record.failures if status == "failed" else record.flaky
        count = record.counts.failed if status == "failed" else record.counts.flaky
        if len(cases) >= count or not (self.path / "results.jsonl").exists():
            return list(cases)
        return [case for case in self.results() if case.status == status]


@dataclass
class StepSaver:
    """Saves a record before and after each step. One thread at a time may use it, or add steps and results."""

    run: Run
    _stored: Stored | None = None  # Once the record is large.
    _other_fields: object = None

    def save(self, index: int) -> None:
        """Make the run's files true of its record, in which the step at `index` has changed."""
        record, file = self.run.record, self.run.path / "run.json"
        if self._stored:
            change = self._stored.change_to(record, index)
            append_line(self.run.path / CHANGES_FILE, _encoded(change))
            self._stored.note(change)
        others = other_fields(record)
        if self._stored and others == self._other_fields and record.conclusion == Conclusion.RUNNING:
            os.utime(file)  # Caches and --on go by the file's time.
            return
        self.run.save()
        self._other_fields = others
        if self._stored is None and file.stat().st_size > _SMALL_RECORD:
            self._stored = Stored(record)

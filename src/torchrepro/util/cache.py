"""Read and write the cache folder.

Any file there may be empty, cut off or garbage. It then counts as absent, and is made again when it is next needed.
"""

import hashlib
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from torchrepro.util.state import write_atomically

T = TypeVar("T")

_CHECKSUMS = ".torchrepro-checksums.json"


def read_json(path: Path, kind: type[T]) -> T | None:
    """Decode a JSON file. Returns None if it is absent or damaged."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def write_packed(path: Path, value: object) -> None:
    """Write a value as MessagePack. A checksum comes first, since damaged MessagePack can still decode."""
    packed = msgspec.msgpack.encode(value)
    write_atomically(path, hashlib.sha256(packed).digest() + packed)


def read_packed(path: Path, kind: type[T]) -> T | None:
    """Read what `write_packed` wrote. Returns None if it is absent or damaged."""
    try:
        with path.open("rb") as file:
            checksum, packed = file.read(32), file.read()
        return msgspec.msgpack.decode(packed, type=kind) if hashlib.sha256(packed).digest() == checksum else None
    except (OSError, msgspec.DecodeError):
        return None


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_intact(folder: Path) -> bool:
    checksums = read_json(folder / _CHECKSUMS, dict[str, str])
    try:
        return checksums is not None and all(file_sha256(folder / name) == known for name, known in checksums.items())
    except OSError:
        return False


def ensure_folder(folder: Path, make: Callable[[Path], None]) -> None:
    """Create a cached folder, unless it is there and its files match their checksums.

    `make` creates the folder at the path that it is given, and that is then renamed to `folder`.
    """
    if _is_intact(folder):
        return
    draft = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}")
    try:
        make(draft)
        files = (path for path in draft.rglob("*") if path.is_file() and path != draft / _CHECKSUMS)
        checksums = {path.relative_to(draft).as_posix(): file_sha256(path) for path in files}
        write_atomically(draft / _CHECKSUMS, msgspec.json.encode(checksums))
        if not _is_intact(folder):
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
    except OSError:
        if not _is_intact(folder):  # Else another job made it meanwhile.
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)

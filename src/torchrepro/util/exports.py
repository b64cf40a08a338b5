"""Copy built wheels into a user's folder, without replacing a file of theirs."""

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from torchrepro.util.errors import UsageError
from torchrepro.util.state import Home, write_atomically


def export_wheels(home: Home, wheels: Sequence[Path], folder: Path) -> list[Path]:
    """Copy the wheels into the folder, and return the copies. It replaces only an equal wheel or an earlier export."""
    receipts = [_receipt(home, wheel) for wheel in wheels]
    for wheel in wheels:
        target = folder / wheel.name
        if target.exists() and not (target.is_file() and _is_ours(_receipt(home, target), receipts)):
            raise UsageError(
                f"{target} exists, and torchrepro did not write it.",
                "Move it away, or name another folder with --output.",
            )
    folder.mkdir(parents=True, exist_ok=True)
    for receipt in receipts:
        write_atomically(receipt, b"")
    return [Path(shutil.copy(wheel, folder)) for wheel in wheels]


def _is_ours(receipt: Path, new_receipts: Sequence[Path]) -> bool:
    return receipt in new_receipts or receipt.exists()


def _receipt(home: Home, wheel: Path) -> Path:
    """Name the empty file that marks this content as exported. The user's folder then holds nothing but wheels."""
    with wheel.open("rb") as file:
        return home.cache / "contents" / f"{hashlib.file_digest(file, 'sha256').hexdigest()}-exported"

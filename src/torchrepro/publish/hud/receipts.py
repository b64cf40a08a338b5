"""What became of each nightly result that was sent to the HUD, and how that measures up to level L2."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec

from torchrepro.util.state import Home

MIN_CALLBACK_SUCCESS = 0.8
MAX_TIMEOUT_RATE = 0.01
MIN_DAYS_ACTIVE = 30

DeliveryStatus = Literal["sent", "duplicate", "ignored", "failed"]


class Receipt(msgspec.Struct, frozen=True):
    run: str
    platform: str
    job: str
    started: datetime
    timed_out: bool
    status: DeliveryStatus
    detail: str


class Standing(msgspec.Struct, frozen=True):
    callbacks: int
    callback_success: float
    timeout_rate: float
    days_active: int
    meets_l2: bool
    unsent: list[str]


def receipt_path(home: Home, run_id: str) -> Path:
    """Apart from the run, which may have come from the registry, or be removed."""
    return home.state / "receipts" / f"{run_id}.json"


def stored_receipts(home: Home) -> list[Receipt]:
    receipts = []
    for path in sorted((home.state / "receipts").glob("*.json")):
        with suppress(OSError, ValueError):
            receipts.append(msgspec.json.decode(path.read_bytes(), type=Receipt))
    return receipts


def standing(receipts: Sequence[Receipt]) -> Standing | None:
    if not receipts:
        return None
    success = sum(receipt.status in ("sent", "duplicate") for receipt in receipts) / len(receipts)
    timeouts = sum(receipt.timed_out for receipt in receipts) / len(receipts)
    days = len({receipt.started.date() for receipt in receipts})
    meets = success >= MIN_CALLBACK_SUCCESS and timeouts < MAX_TIMEOUT_RATE and days >= MIN_DAYS_ACTIVE
    return Standing(len(receipts), success, timeouts, days, meets, [r.run for r in receipts if r.status == "failed"])

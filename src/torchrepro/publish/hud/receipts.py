"""Keep a receipt for each nightly result that was sent to the HUD, and measure them against level L2.

CRCR gives each repository a level, and stores results only from L2 up. The three limits below are those of L2.
"""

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
    """How the sending of one job's result went."""

    run: str
    platform: str
    job: str
    started: datetime
    timed_out: bool
    status: DeliveryStatus
    detail: str


class Standing(msgspec.Struct, frozen=True):
    """How this host's receipts measure up to level L2."""

    callbacks: int
    callback_success: float
    timeout_rate: float
    days_active: int
    meets_l2: bool
    unsent: list[str]  # The ids of the runs whose result did not arrive.


def receipt_path(home: Home, run_id: str) -> Path:
    """Say where a run's receipt is kept. That is outside the run, which may be from the registry, or be removed."""
    return home.state / "receipts" / f"{run_id}.json"


def stored_receipts(home: Home) -> list[Receipt]:
    receipts = []
    for path in sorted((home.state / "receipts").glob("*.json")):
        with suppress(OSError, ValueError):
            receipts.append(msgspec.json.decode(path.read_bytes(), type=Receipt))
    return receipts


def standing(receipts: Sequence[Receipt]) -> Standing | None:
    """Add up the receipts, if there are any."""
    if not receipts:
        return None
    success = sum(receipt.status in ("sent", "duplicate") for receipt in receipts) / len(receipts)
    timeouts = sum(receipt.timed_out for receipt in receipts) / len(receipts)
    days = len({receipt.started.date() for receipt in receipts})
    meets = success >= MIN_CALLBACK_SUCCESS and timeouts < MAX_TIMEOUT_RATE and days >= MIN_DAYS_ACTIVE
    unsent = [receipt.run for receipt in receipts if receipt.status == "failed"]
    return Standing(len(receipts), success, timeouts, days, meets, unsent)

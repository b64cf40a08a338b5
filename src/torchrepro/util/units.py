"""Parse and show durations and sizes as people write them."""

import re
from contextlib import suppress
from typing import NamedTuple

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_NUMBER = r"([0-9]{1,15}(?:\.[0-9]{1,9})?) *"


def parse_duration(text: str) -> int:
    """Parse a duration such as 90, 30m or 2h into seconds."""
    match = re.fullmatch(_NUMBER + "([smhd]?)", text.strip().lower())
    seconds = round(float(match[1]) * _SECONDS[match[2]]) if match else 0
    if not 0 < seconds <= 3650 * 86400:
        raise ValueError("expected a duration of a second or more, such as 90, 30m or 2h")
    return seconds


def parse_interval(text: str) -> int:
    """Parse a duration into seconds, or `off` into 0."""
    with suppress(ValueError):
        return 0 if text.strip() == "off" else parse_duration(text)
    raise ValueError("expected off, or a duration of a second or more, such as 5s")


def parse_size(text: str) -> int:
    """Parse a size such as 512m or 16GiB into bytes."""
    match = re.fullmatch(_NUMBER + "([kmgt]?)(?:i?b)?", text.strip().lower())
    size = round(float(match[1]) * _BYTES[match[2]]) if match else 0
    if not 0 < size < 2**60:
        raise ValueError("expected a size such as 512m or 16g")
    return size


class Budget(NamedTuple):
    """Time for tests, as seconds or as a share of the whole suite's. The other of the two is zero."""

    seconds: int
    share: float


def parse_budget(text: str) -> Budget:
    match = re.fullmatch(_NUMBER + "%", text.strip())
    with suppress(ValueError):
        if match is None:
            return Budget(parse_duration(text), 0.0)
        if 0 < float(match[1]) <= 100:
            return Budget(0, float(match[1]) / 100)
    raise ValueError("expected a duration such as 2h, or a share of the suite such as 5%")


def show_budget(budget: Budget) -> str:
    """Write a budget so that `parse_budget` reads it back."""
    if budget.seconds:
        return str(budget.seconds)
    return f"{budget.share * 100:.9f}".rstrip("0").removesuffix(".") + "%"


def exact_size(size: int) -> str:
    """Write a size without rounding, in podman's notation, such as 512m."""
    unit = next(unit for unit in ("g", "m", "k", "") if size % _BYTES[unit] == 0)
    return f"{size // _BYTES[unit]}{unit or 'b'}"


def show_size(size: float) -> str:
    unit = next((unit for unit in ("t", "g", "m") if size >= _BYTES[unit]), "k")
    return f"{size / _BYTES[unit]:.1f} {unit.upper()}iB"


def show_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}".removesuffix(".0") + " s"
    hours, rest = divmod(round(seconds), 3600)
    parts = [(hours, "h"), (rest // 60, "min"), (0 if hours else rest % 60, "s")]
    return " ".join(f"{amount} {unit}" for amount, unit in parts if amount)


def plural(count: int, noun: str) -> str:
    """Write a count with its noun: 1 test, 2 tests."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

"""Find the tests that became slower. A time is one byte on a log scale, so a ratio is a difference. Zero is no time."""

import math
from collections.abc import Sequence
from itertools import accumulate, compress
from statistics import median_low

from msgspec import Struct

_STEPS = 12  # For each doubling, so a step is 6%.
_SHORTEST = 0.01
_MIN_BEFORE, _MIN_AFTER = 5, 3
_MIN_RISE = 7  # 1.5 times.
_MIN_GAP = 4  # 1.25 times, between the slow nights before and the quick nights after.
_MIN_SECONDS = 0.5
_PACE_TESTS = range(5, 500)
_MIDDLE = 128


class Slowdown(Struct, frozen=True):
    night: int  # The first slow one.
    before: float
    after: float


def code_of(seconds: float) -> int:
    return min(255, 1 + round(_STEPS * math.log2(min(seconds, 1e9) / _SHORTEST))) if seconds > _SHORTEST else 1


def _seconds(code: int) -> float:
    return float(f"{_SHORTEST * 2 ** ((code - 1) / _STEPS):.2g}")


def slowdowns(nights: Sequence[bytes]) -> tuple[dict[int, Slowdown], Slowdown | None]:
    """Each test's, by number, with each night's pace taken out; and that of the pace itself. Oldest night first."""
    width, paces = len(nights[0]), _paces(nights)
    levelled = [night.translate(_shifted(-(pace or 0))) for night, pace in zip(nights, paces, strict=True)]
    matrix, found = b"".join(levelled), {}
    for number in _ever_took(levelled, _MIN_SECONDS):
        if (slower := _rise(matrix[number::width])) and slower.after - slower.before >= _MIN_SECONDS:
            found[number] = slower
    return found, _rise(bytes(0 if pace is None else _clamped(_MIDDLE + pace) for pace in paces))


def _clamped(code: int) -> int:
    return max(1, min(255, code))


def _shifted(steps: int) -> bytes:
    return bytes([0, *(_clamped(code + steps) for code in range(1, 256))])


def _ever_took(nights: Sequence[bytes], seconds: float) -> list[int]:
    least, seen = code_of(seconds), 0
    marks = bytes(least) + b"\1" * (256 - least)
    for night in nights:
        seen |= int.from_bytes(night.translate(marks))
    return list(compress(range(len(nights[0])), seen.to_bytes(len(nights[0]))))


def _paces(nights: Sequence[bytes]) -> list[int | None]:
    """By how many steps the middle test of each night was slower than is usual for it."""
    timed = _ever_took(nights, 5 * _SHORTEST)
    rows = [bytes([night[number] for night in nights]) for number in timed[:: 1 + len(timed) // _PACE_TESTS.stop]]
    usual = [(row, code) for row in rows if (code := median_low(row.replace(b"\0", b""))) > _STEPS]
    excesses = ([row[night] - code for row, code in usual if row[night]] for night in range(len(nights)))
    return [median_low(excess) if len(excess) >= _PACE_TESTS.start else None for excess in excesses]


def _rise(row: bytes) -> Slowdown | None:
    codes = row.replace(b"\0", b"")
    count, latest = len(codes), min(codes[-_MIN_AFTER:], default=0)
    if count < _MIN_BEFORE + _MIN_AFTER or latest - sorted(codes)[_MIN_BEFORE // 2] < _MIN_GAP:
        return None  # As for nearly every test, so this is all that most of them cost.
    sums = [0, *accumulate(codes)]
    # The one step that fits best, by least squares.
    split = max(range(1, count), key=lambda at: (sums[-1] * at / count - sums[at]) / math.sqrt(at * (count - at)))
    if not _MIN_BEFORE <= split <= count - _MIN_AFTER:
        return None
    before, after = sorted(codes[:split]), sorted(codes[split:])
    old, new = median_low(before), median_low(after)
    slow_before = before[-1 - (split + 10) // 20]  # One night in twenty may be an outlier.
    if new - old < _MIN_RISE or min(latest, after[len(after) // 4]) - slow_before < _MIN_GAP:
        return None
    return Slowdown([night for night, code in enumerate(row) if code][split], _seconds(old), _seconds(new))

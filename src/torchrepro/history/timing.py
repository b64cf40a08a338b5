"""Find the tests that became slower.

A time is one byte on a log scale, so a ratio is a difference. Zero is no time, and only passes have one.

Each night's times are first divided by that night's pace, which is how much longer than usual its median test took, so
a busy runner marks no test. One step is then fitted to a test's times. The test is slower if all of these hold:

- At least five nights come before the step, and three after it.
- The median rose by at least 1.5 times and half a second.
- Three quarters of the later times are above nearly all of the earlier ones.
- The median of the last three times is still nearer to the slow level.

A slow drift is not a step, so it may go unnoticed.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, compress
from statistics import median_low

from msgspec import Struct

_STEPS = 12  # For each doubling, so a step is 6%.
_SHORTEST = 0.01  # In seconds. It has the code 1.
_MIN_BEFORE, _MIN_AFTER = 5, 3  # Nights on each side of a rise.
_MIN_RISE = 7  # 1.5 times.
_CLEARANCE = 10  # The gap between fast and slow times, in steps, is this over the number of slow nights.
_RECENT = 30  # Nights.
_MIN_SECONDS = 0.5
_PACE_TESTS = range(5, 500)  # How many tests a night's pace is taken from.
_MIDDLE = 128  # The code that stands for the usual pace.


class Slowdown(Struct, frozen=True):
    """A lasting rise in a test's time, in seconds at the usual pace."""

    night: int  # The first slow one.
    before: float
    after: float


def code_of(seconds: float) -> int:
    """Encode a time as one byte."""
    return min(255, 1 + round(_STEPS * math.log2(min(seconds, 1e9) / _SHORTEST))) if seconds > _SHORTEST else 1


def _seconds(code: int) -> float:
    return float(f"{_SHORTEST * 2 ** ((code - 1) / _STEPS):.2g}")


def slowdowns(nights: Sequence[bytes]) -> tuple[dict[int, Slowdown], Slowdown | None]:
    """Find each test's slowdown, by number, and that of the pace itself. `nights` has the oldest first."""
    width = len(nights[0])
    paces = _paces(nights)
    levelled = [night.translate(_shifted(-(pace or 0))) for night, pace in zip(nights, paces, strict=True)]
    matrix = b"".join(levelled)
    found = {}
    for number in _ever_took(levelled, _MIN_SECONDS):
        slower = _rise(matrix[number::width])
        if slower and slower.after - slower.before >= _MIN_SECONDS:
            found[number] = slower
    return found, _rise(bytes(0 if pace is None else _clamped(_MIDDLE + pace) for pace in paces))


def _clamped(code: int) -> int:
    return max(1, min(255, code))


def _shifted(steps: int) -> bytes:
    """A table for `bytes.translate` that moves each time by `steps`."""
    return bytes([0, *(_clamped(code + steps) for code in range(1, 256))])


def _ever_took(nights: Sequence[bytes], seconds: float) -> list[int]:
    """List the tests that took at least this long on some night. A night is one integer here, for speed."""
    least, seen = code_of(seconds), 0
    marks = bytes(least) + b"\1" * (256 - least)
    for night in nights:
        seen |= int.from_bytes(night.translate(marks))
    return list(compress(range(len(nights[0])), seen.to_bytes(len(nights[0]))))


def _paces(nights: Sequence[bytes]) -> list[int | None]:
    """Find by how many steps the median test of each night was slower than is usual for it."""
    timed = _ever_took(nights, 5 * _SHORTEST)
    usual = []
    for number in timed[:: 1 + len(timed) // _PACE_TESTS.stop]:
        row = bytes([night[number] for night in nights])
        code = median_low(row.replace(b"\0", b""))
        if code > _STEPS:
            usual.append((row, code))
    excesses = ([row[night] - code for row, code in usual if row[night]] for night in range(len(nights)))
    return [median_low(excess) if len(excess) >= _PACE_TESTS.start else None for excess in excesses]


def _rise(row: bytes) -> Slowdown | None:
    """Look for a rise over all nights, and then over the recent ones, as an earlier slowdown may have been fixed."""
    codes = row.replace(b"\0", b"")
    if len(codes) < _MIN_BEFORE + _MIN_AFTER:
        return None
    latest = sorted(codes[-_MIN_AFTER:])[_MIN_AFTER // 2]
    starts = (0, len(codes) - _RECENT) if len(codes) > _RECENT else (0,)
    for start in starts:
        # Nearly every test ends at this quick look.
        may_have_risen = latest - sorted(codes[start : start + _MIN_BEFORE])[_MIN_BEFORE // 2] > _MIN_RISE / 2
        step = _step(codes[start:], latest) if may_have_risen else None
        if step:
            split, old, new = step
            night = [night for night, code in enumerate(row) if code][start + split]
            return Slowdown(night, _seconds(old), _seconds(new))
    return None


def _step(codes: bytes, latest: int) -> tuple[int, int, int] | None:
    """Fit one step, and return its place and the medians on each side. None if noise explains it."""
    if latest - sorted(codes)[_MIN_BEFORE // 2] < _MIN_RISE:
        return None
    count, sums = len(codes), [0, *accumulate(codes)]
    mean = sums[-1] / count
    fits = [(mean * at - sums[at]) / math.sqrt(at * (count - at)) for at in range(1, count)]  # Least squares.
    split = 1 + fits.index(max(fits))
    if not _MIN_BEFORE <= split <= count - _MIN_AFTER:
        return None
    before, after = sorted(codes[:split]), sorted(codes[split:])
    old, new = before[split // 2], after[len(after) // 2]
    # One night in twenty may be an outlier. The fewer the slow nights, the further they must stand out.
    is_clear = after[len(after) // 4] - before[-1 - (split + 10) // 20] > _CLEARANCE // len(after)
    return (split, old, new) if is_clear and new - old >= _MIN_RISE and 2 * latest > old + new else None

"""Find the smallest set of items that changes a check's result, by bisecting for one member after another."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from torchrepro.search.evidence import Axis, Evidence

T = TypeVar("T", bound=Hashable)


@dataclass(frozen=True)
class Subset(Generic[T]):
    items: tuple[T, ...]  # In the order in which they were given.
    is_proved: bool  # Otherwise untestable sets or an unsteady check left items in it that may not be needed.


def smallest_set(evidence: Evidence[frozenset[T]], items: Sequence[T], fixes: bool = False) -> Subset[T] | None:
    """Find the items that make the check fail, or with `fixes` pass. Returns None if all together do not.

    A point is the set of items that are applied. The shortest row of first items that changes the result ends in one
    that is needed. That one is kept, and the search repeats on those before it. So put the likeliest items first.
    """
    needed: list[T] = []
    left, is_proved = list(items), True
    while left:
        rows = [frozenset((*left[:length], *needed)) for length in range(len(left) + 1)]
        if needed and evidence.fails(rows[0]) is (not fixes):
            break
        found = evidence.locate(Axis(rows[::-1] if fixes else rows))
        if not needed and (found is None or not _were_told_apart(evidence, found.before, found.after)):
            return None
        if found is None:
            break
        short, long = sorted((rows.index(found.before), rows.index(found.after)))
        needed = [*left[short:long], *needed]
        left = left[:short]
        is_proved &= found.is_proved
    return Subset(tuple(needed), is_proved) if needed else None


def _were_told_apart(evidence: Evidence[frozenset[T]], good: frozenset[T], bad: frozenset[T]) -> bool:
    return bool(evidence.tally(good).good and evidence.tally(bad).bad)

"""Tell whose change it is, by crossing the ends. This does no I/O.

The new project is run on the old torch, and the old project on the new torch. That only says where to search: a commit
is named by the search of its own side, with its proof.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torchrepro.bisect.commits.points import PATIENCE
from torchrepro.bisect.failure.priors import ENDS_ALIKE
from torchrepro.search.evidence import Axis, Evidence, Oracle

_SURE_OF_THE_ENDS = 0.8


class Corner(NamedTuple):
    has_new_torch: bool
    has_new_project: bool


GOOD, BAD = Corner(False, False), Corner(True, True)
OLD_TORCH, OLD_PROJECT = Corner(False, True), Corner(True, False)


@dataclass(frozen=True)
class Sides:
    """What to search. Each side's search ends at a corner where the test fails."""

    said: str  # Empty where the ends do not differ, which the search then shows.
    project_at: Corner | None = None
    torch_at: Corner | None = None


_YOURS = "It is yours: the project's change breaks it"
_THEIRS = "It is PyTorch's: the new torch, or a package that came with it, breaks"
TOGETHER = Sides(
    "It fails only together: the new project passes on the old torch, and the old one on the new.", BAD, BAD
)
IN_STEP = Sides("Neither end of the project can be tested on the other's torch, so both histories are kept in step.")
# By whether the test fails with the old torch, and with the old project. None is untestable.
_CROSSED: dict[tuple[bool | None, bool | None], Sides] = {
    (True, False): Sides(f"{_YOURS} on the old torch too.", project_at=BAD),
    (True, None): Sides(f"{_YOURS} on the old torch too.", project_at=OLD_TORCH),
    (True, True): Sides(f"{_YOURS} on the old torch. The new torch breaks the old project as well.", OLD_TORCH),
    (None, False): Sides(f"{_YOURS}, and the old project passes on the new torch.", project_at=BAD),
    (False, True): Sides(f"{_THEIRS} the old project too.", torch_at=BAD),
    (False, None): Sides(f"{_THEIRS} it, and the new project passes on the old torch.", torch_at=BAD),
    (None, True): Sides(f"{_THEIRS} the old project too.", torch_at=OLD_PROJECT),
    (False, False): TOGETHER,
    (None, None): IN_STEP,
}


def _can_be_tested(oracle: Oracle[Corner], corner: Corner) -> bool:
    while not (oracle.seen(corner).telling or oracle.seen(corner).is_untestable):
        oracle.run(corner)
    return bool(oracle.seen(corner).telling)


def fails_at_all(oracle: Oracle[Corner], tries: int = PATIENCE) -> bool:
    while not (seen := oracle.seen(BAD)).bad and seen.runs < tries and not seen.is_untestable:
        oracle.run(BAD)
    return bool(seen.bad)


def cross(oracle: Oracle[Corner], has_old_torch: bool) -> Sides:
    """Run the corners. With no old torch, only the project's ends are compared, and PyTorch's search looks back."""
    evidence, good = Evidence(oracle), GOOD if has_old_torch else OLD_PROJECT
    if not fails_at_all(oracle):
        return Sides("", project_at=BAD)
    has_good_end, ends = _can_be_tested(oracle, good), Axis([good, BAD], no_change=ENDS_ALIKE)
    if has_good_end and evidence.locate(ends, _SURE_OF_THE_ENDS) is None:
        is_steady = not (has_old_torch or oracle.seen(good).good or oracle.seen(BAD).good)
        return Sides("It is not yours: the old project fails too.", torch_at=BAD) if is_steady else Sides("", BAD)
    if not has_old_torch:
        return _CROSSED[None, False] if has_good_end else Sides("", project_at=BAD)
    sides = _CROSSED[evidence.fails(OLD_TORCH), evidence.fails(OLD_PROJECT)]
    if sides == IN_STEP:  # A corner also has no side if it will not settle, or if the test is new.
        is_sure = has_good_end and all(oracle.seen(corner).is_untestable for corner in (OLD_TORCH, OLD_PROJECT))
    else:  # A flaky test may have made the ends look different.
        is_sure = evidence.is_steady or not has_good_end or evidence.locate(ends) is not None
    return sides if is_sure else Sides("", project_at=BAD)

"""Show how the output of a check that passes on both ends differs. It may tell of its bug only in what it prints."""

import re
import shlex
from collections.abc import Sequence

from torchrepro.model.plan import BAD_IF
from torchrepro.probe.trials import Target, Trial
from torchrepro.util.text import first_line

_MOST_LINES = 3
_SPECIAL = re.compile(r"[\\.^$*+?{}\[\]|()]")
_TELLING = re.compile(r"wrong|bad|fail|error|mismatch|false|nan", re.IGNORECASE)


def _only_in(own: Sequence[Trial], other: Sequence[Trial]) -> list[str]:
    """List the lines that one end prints each time and the other never. That leaves out times and the like."""
    first, *rest = (trial.message.splitlines() for trial in own)
    theirs = {line for trial in other for line in trial.message.splitlines()}
    lines = (line for line in first if line.strip() and line not in theirs and all(line in one for one in rest))
    return sorted(dict.fromkeys(lines), key=lambda line: not _TELLING.search(line))[:_MOST_LINES]


def how_outputs_differ(good: Sequence[Trial], bad: Sequence[Trial], target: Target) -> str:
    """Word the difference, and advise a --bad-if. It is empty if there is none."""
    only_bad, only_good = _only_in(bad, good), _only_in(good, bad)
    parts = [
        f"Only the {end} end prints {', '.join(repr(first_line(line.strip(), 120)) for line in lines)}."
        for end, lines in (("bad", only_bad), ("good", only_good))
        if lines
    ]
    if only_bad and BAD_IF not in target.step.env:
        pattern = _SPECIAL.sub(r"\\\g<0>", only_bad[0].strip()[:60])
        parts.append(f"Exit code 0 counts as good. If that output is the bug, add --bad-if={shlex.quote(pattern)}")
    return " ".join(parts)

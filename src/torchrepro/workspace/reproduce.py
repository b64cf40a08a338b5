"""The lines that people paste to run a job again."""

import shlex

from torchrepro.config.loader import DATA_ROOT
from torchrepro.options.declaration import Group

SANITY = "sanity"
_SESSIONS = {**{name: f"tests-{name}" for name in ("cpu", "inductor", "sgpu", "mgpu")}, SANITY: SANITY}


def reproduce_line(category: str, *groups: Group) -> str:
    """As the workflows call it, with each option that its declaration says to repeat."""
    return command_line(category, [word for group in groups for word in group.repeated()])


def command_line(category: str, words: list[str]) -> str:
    if category in _SESSIONS and (DATA_ROOT / "noxfile.py").exists():
        return shlex.join(["scripts/nox", "-s", _SESSIONS[category], "--", *words])
    command = [SANITY] if category == SANITY else ["test", "--category", category]
    return shlex.join(["torchrepro", *command, *words])

"""Register the state folders that share an image store, so that `gc` in one can see the others."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
import platformdirs

from torchrepro.engine.podman import store_folders
from torchrepro.util.cache import read_json
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import InfraError
from torchrepro.util.state import Home, write_atomically


class RegisteredHome(msgspec.Struct):
    """One state folder's entry in the register."""

    state: bytes  # The folder's path, which need not be text.
    # Its own `gc` has released the images that it last used before this time.
    released_before: float = msgspec.field(default=0, name="let_go")

    @property
    def path(self) -> Path:
        return Path(os.fsdecode(self.state))


@cache
def _register(engine: str) -> Path | None:
    """Find the register's folder. podman's is in its store, which they all share and which lasts as the images do."""
    if engine == "docker":  # Its store is root's.
        return platformdirs.user_state_path("torchrepro-docker-homes")
    try:
        root = next(iter(store_folders()), "") if engine == "podman" else ""
    except InfraError:
        return None
    return Path(root, "torchrepro-homes") if Path(root).is_absolute() and Path(root).is_dir() else None


def register_home(engine: str, home: Home, released_before: float = 0) -> None:
    """Add this state folder to the register, or move its `released_before` forward."""
    if register := _register(engine):
        state = os.fsencode(home.state.resolve())
        file = register / f"{digest_of(state)}.json"
        known = read_json(file, RegisteredHome)
        if known is None or known.released_before < released_before:
            with suppress(OSError):  # As on a full disk, which must not stop `gc`.
                write_atomically(file, msgspec.json.encode(RegisteredHome(state, released_before)))


def registered_homes(engine: str) -> list[RegisteredHome]:
    register = _register(engine)
    return list(filter(None, (read_json(file, RegisteredHome) for file in register.glob("*.json")))) if register else []


def other_homes(engine: str, home: Home) -> list[RegisteredHome]:
    """List the other registered state folders that still exist."""
    found = registered_homes(engine)
    return [other for other in found if other.path != home.state.resolve() and os.path.isdir(other.path)]  # noqa: PTH112

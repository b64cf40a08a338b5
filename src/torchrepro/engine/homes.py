"""The state folders that share podman's image store. Each signs in there, so that `gc` in one can see the others."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from torchrepro.engine.podman import store_folders
from torchrepro.util.cache import read_json
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import InfraError
from torchrepro.util.state import Home, write_atomically


class SignedIn(msgspec.Struct):
    state: bytes  # The folder's path, which need not be text.
    let_go: float = 0  # Its own `gc` has given up the images that it last used before this time.

    @property
    def path(self) -> Path:
        return Path(os.fsdecode(self.state))


@cache
def _register() -> Path | None:
    """In the store, since that is the one place that they all share, and it lasts as long as the images."""
    try:
        root = next(iter(store_folders()), "")
    except InfraError:
        return None
    return Path(root, "torchrepro-homes") if Path(root).is_absolute() and Path(root).is_dir() else None


def sign_in(home: Home, let_go: float = 0) -> None:
    if register := _register():
        state = os.fsencode(home.state.resolve())
        file = register / f"{digest_of(state)}.json"
        known = read_json(file, SignedIn)
        if known is None or known.let_go < let_go:
            with suppress(OSError):  # As on a full disk, which must not stop `gc`.
                write_atomically(file, msgspec.json.encode(SignedIn(state, let_go)))


def other_homes(home: Home) -> list[SignedIn]:
    """Those that still exist."""
    register = _register()
    found = filter(None, (read_json(file, SignedIn) for file in register.glob("*.json"))) if register else ()
    return [other for other in found if other.path != home.state.resolve() and os.path.isdir(other.path)]  # noqa: PTH112

"""Images that unfinished work needs between processes, which `gc` leaves alone."""

from collections.abc import Iterable
from contextlib import suppress

import msgspec

from torchrepro.util.errors import UsageError
from torchrepro.util.state import Home, write_atomically


def hold(home: Home, name: str, image_ids: Iterable[str]) -> None:
    """Replaces the hold of this name. Even an empty one keeps the build trees."""
    write_atomically(home.state / "holds" / f"{name}.json", msgspec.json.encode(sorted(set(image_ids))))


def release(home: Home, name: str) -> None:
    (home.state / "holds" / f"{name}.json").unlink(missing_ok=True)


def holds(home: Home) -> dict[str, list[str]]:
    found = {}
    for path in (home.state / "holds").glob("*.json"):
        try:
            with suppress(FileNotFoundError):
                found[path.stem] = msgspec.json.decode(path.read_bytes(), type=list[str])
        except ValueError:
            raise UsageError(
                f"{path} is damaged, so there is no telling which images it protects.", "Mend it or delete it."
            ) from None
    return found

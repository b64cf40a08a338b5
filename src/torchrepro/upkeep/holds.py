"""Holds, which keep `gc` away from what unfinished work, such as a bisect, needs between processes.

A hold is `holds/NAME.json` in the state folder: a JSON list of image ids. It protects those images, their parents and
their runs, and all build trees. The hold of a job's answers is always there while a test fails, so it protects only
images, and lapses when no investigation renews it.
"""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from torchrepro.util.errors import UsageError
from torchrepro.util.state import Home, write_atomically

OF_ANSWERS = "answers-"  # Starts the name of such a hold.
_ANSWERS_LAPSE = 7 * 24 * 3600
_OUR_NAME = re.compile("(bisect|investigate|answers)-[0-9a-f]{16}")


def hold(home: Home, name: str, image_ids: Iterable[str]) -> None:
    """Write the hold of this name, in place of any earlier one. Even an empty one keeps the build trees."""
    write_atomically(home.state / "holds" / f"{name}.json", msgspec.json.encode(sorted(set(image_ids))))


def release(home: Home, name: str) -> None:
    """Remove the hold of this name, if there is one."""
    (home.state / "holds" / f"{name}.json").unlink(missing_ok=True)


def holds(home: Home) -> dict[str, list[str]]:
    """Read every hold's images, by name. A damaged hold raises UsageError, which stops `gc`."""
    found = {}
    for path in filter(Path.is_file, (home.state / "holds").glob("*.json")):
        with suppress(FileNotFoundError):
            if path.name.startswith(OF_ANSWERS) and path.stat().st_mtime < time.time() - _ANSWERS_LAPSE:
                continue
            content = path.read_bytes()
            try:
                found[path.stem] = msgspec.json.decode(content, type=list[str])
            except ValueError:
                if _OUR_NAME.fullmatch(path.stem) or content.startswith(b'["'):  # Else it is someone else's file.
                    raise UsageError(
                        f"{path} is damaged, so there is no telling which images it protects.", "Fix it or delete it."
                    ) from None
    return found


def is_bisecting(home: Home) -> bool:
    """Tell whether a search is unfinished, and so needs its runs and the build trees."""
    return any(not name.startswith(OF_ANSWERS) for name in holds(home))

"""Remember the jobs that this machine started and has not seen end, so that the same command finds its job again."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path

from filelock import Timeout
from msgspec import Struct, field

from torchrepro.cli.remote.inputs import Commands
from torchrepro.cli.remote.messages import as_texts
from torchrepro.model.record import Moment, RunId
from torchrepro.model.variables import plain_variables
from torchrepro.util.digest import digest_of
from torchrepro.util.state import Home, lock_for

_ONLY_SHOW = ("json", "quiet")


class JobNote(Struct):
    """What this machine must know to attach to a job again."""

    job: RunId
    started: Moment
    fingerprint: str  # Of the files and runs that it started with.
    offsets: list[int] = field(default_factory=lambda: [0, 0])  # How much of each stream has been shown.


def _key(commands: Commands) -> str:
    """Return a hash that is the same for the same commands."""
    asked = []
    for name, arguments in commands:
        kept = {key: value for key, value in arguments.items() if key not in _ONLY_SHOW}
        # A value that is not stored still tells two commands apart. A secret's does not, as tokens are renewed.
        stored = plain_variables(arguments.get("env", ()))
        asked.append((name, as_texts(kept | {"env": tuple(map("=".join, stored.items()))})))
    return digest_of(json.dumps(asked, sort_keys=True))


@contextmanager
def claim_note(home: Home, commands: Commands) -> Iterator[Path]:
    """Yield the path of these commands' note, which may not exist yet. One that another terminal holds is skipped."""
    folder, key = home.state / "attachments", _key(commands)
    fresh = (folder / f"{key}-{number}.json" for number in count())
    for path in chain(sorted(folder.glob(f"{key}-*.json")), fresh):
        lock = lock_for(path)
        with suppress(Timeout):
            lock.acquire(timeout=0)
            break
    try:
        yield path
    finally:
        lock.release()

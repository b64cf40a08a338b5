"""List a state folder's runs, and find what its live processes and unfinished bisects are using."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from torchrepro.engine.lease import is_alive
from torchrepro.model.record import RUN_ID_PATTERN, Record
from torchrepro.model.run import Run
from torchrepro.store.local import open_local
from torchrepro.upkeep.holds import holds
from torchrepro.util.errors import UsageError
from torchrepro.util.state import Home


@dataclass
class Activity:
    """A state folder's processes, and the runs and images that the live ones use."""

    alive: set[str] = field(default_factory=set)  # Owners, as on container labels.
    dead: set[str] = field(default_factory=set)
    runs: set[str] = field(default_factory=set)
    images: set[str] = field(default_factory=set)


def images_of(record: Record) -> set[str]:
    """List the images that a run used, with its toolchain."""
    return {record.image.id, record.image.toolchain or "", *(step.image for step in record.steps)} - {""}


def find_activity(home: Home) -> Activity:
    """Read the leases under live/."""
    activity = Activity()
    for lease in home.leases():
        if not is_alive(lease):
            activity.dead.add(lease.name)
            continue
        activity.alive.add(lease.name)
        with suppress(FileNotFoundError):  # It may end as we look.
            for marker in list(lease.iterdir()):
                kind, _, name = marker.name.partition("-")
                if kind == "run":
                    activity.runs.add(name)
                elif kind == "image":
                    activity.images.add(name)
    for run_id in list(activity.runs):
        with suppress(UsageError, FileNotFoundError):
            record = Run.open(home.runs / run_id).record
            activity.images |= images_of(record)
            activity.runs |= {record.replay_of or run_id}
    return activity


def held_images(home: Home) -> set[str]:
    """List the images that any hold protects."""
    return {image.removeprefix("sha256:") for images in holds(home).values() for image in images}


def run_folders(home: Home) -> Iterator[tuple[Path, Run | UsageError]]:
    """Yield each run's folder, newest first, with its run or the reason why it cannot be read."""
    folders = (folder for folder in home.runs.glob("*/") if re.fullmatch(RUN_ID_PATTERN, folder.name))
    for folder in sorted(folders, reverse=True):
        try:
            yield folder, open_local(home, folder)
        except UsageError as error:
            yield folder, error
        except OSError as error:
            yield folder, UsageError(f"{error.filename}: {error.strerror}.")

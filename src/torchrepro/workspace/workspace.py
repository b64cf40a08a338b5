"""`Workspace` holds what lasts for a whole invocation: its state folder, its lease, and results worth keeping."""

import secrets
import shutil
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from torchrepro.config.loader import SCRIPTS
from torchrepro.engine.claims import Claims
from torchrepro.engine.lease import Lease
from torchrepro.model.progress import Progress
from torchrepro.model.record import PlannedJob
from torchrepro.model.run import new_run_id
from torchrepro.registry.tag_index import IndexedRegistry
from torchrepro.upstream.edits import Edits, ImageSources, find_edits
from torchrepro.util.state import Home

T = TypeVar("T")


@dataclass(frozen=True)
class Share:
    """The part of an investigation that is this process's to search."""

    tests: frozenset[str]
    folder: Path | None = None  # Where its answers go, since other nodes are writing theirs.


class Workspace:
    """One invocation of torchrepro. With nox, that may be several commands."""

    def __init__(self, cwd: Path, progress: Progress) -> None:
        self.cwd = cwd  # Where relative paths start. nox changes the process's own directory.
        self.progress = progress
        self.home = Home.from_environment(cwd)
        self.lease = Lease(self.home)
        self.id = new_run_id()
        self.group: str | None = None  # With --on, each job has an id of its own, and all join the first one's group.
        self.planned_jobs: list[PlannedJob] = []  # Every record of the invocation names them.
        self.registries: dict[tuple[str, bool], IndexedRegistry] = {}  # By repository, and whether to log in.
        self.find_edits: Callable[[Path, ImageSources], Edits] = find_edits  # With --on, the user's machine is asked.
        self.node: str | None = None  # In a job of --slurm.
        self.share: Share | None = None  # With --slurm, several jobs divide an investigation.
        self._found: dict[Hashable, Any] = {}

    def once(self, key: Hashable, find: Callable[[], T]) -> T:
        """Call `find` the first time that a key is asked for, and keep its result, so that all commands agree."""
        if key not in self._found:
            self._found[key] = find()
        found: T = self._found[key]
        return found

    def settle(self, key: Hashable, value: object) -> None:
        """Set the result that `once` gives for this key."""
        self._found[key] = value

    @cached_property
    def claims(self) -> Claims:
        """This invocation's claims on GPUs. They are made late, since a job for --on replaces the lease first."""
        return Claims(self.lease.owner, self.progress)

    @cached_property
    def scripts(self) -> Path:
        """A copy of docker/scripts to mount, because SELinux would relabel the user's own checkout."""
        return Path(shutil.copytree(SCRIPTS, self.lease.scratch / "scripts"))

    def container_name(self, purpose: str) -> str:
        return f"torchrepro-{self.lease.owner}-{purpose}-{secrets.token_hex(4)}"

    def close(self) -> None:
        """Remove the invocation's scratch files and temporary images, and release its GPUs."""
        try:
            self.lease.release()
        finally:
            self.claims.release()

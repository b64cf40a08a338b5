"""Own containers and scratch files for the life of one process, and clear up after processes that were killed."""

import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from torchrepro.engine.base import Engine
from torchrepro.engine.unmasked import bring_in_all
from torchrepro.model.run import Run
from torchrepro.util import signals
from torchrepro.util.errors import Conclusion, TorchreproError
from torchrepro.util.state import Home, lock_for


class Lease:
    """A folder under live/ and a lock on it. A folder whose lock is free belongs to a dead process."""

    def __init__(self, home: Home) -> None:
        self.owner = secrets.token_hex(4)
        self.path = home.state / "live" / self.owner
        self._engines: dict[str, Engine] = {}
        self._actions: list[Callable[[], None]] = []

    @cached_property
    def scratch(self) -> Path:
        self._lock = lock_for(self.path)
        self._lock.acquire()
        self.path.mkdir(mode=0o700)
        return self.path

    def note_engine(self, engine: Engine) -> None:
        (self.scratch / f"engine-{engine.name}").touch()
        self._engines[engine.name] = engine

    def note_run(self, run_id: str) -> None:
        (self.scratch / f"run-{run_id}").touch()

    def note_request(self, request_id: str) -> None:
        """Keeps --resume off a command that is under way, even between two of its runs."""
        (self.scratch / f"request-{request_id}").touch()

    def others_with_request(self, request_id: str) -> list[Path]:
        markers = self.path.parent.glob(f"*/request-{request_id}")
        return [marker.parent for marker in markers if marker.parent != self.path]

    def note_image(self, image_id: str) -> None:
        """Keeps `gc` off an image that no container or record names yet."""
        (self.scratch / f"image-{image_id}").touch()

    def on_release(self, action: Callable[[], None]) -> None:
        self._actions.append(action)

    def release(self) -> None:
        while self._actions:
            with suppress(TorchreproError):
                self._actions.pop()()
        if "scratch" in self.__dict__:
            if signals.received():  # It may have come between a container's step and its commit.
                for engine in self._engines.values():
                    with suppress(TorchreproError):
                        engine.remove_owned(self.owner)
            shutil.rmtree(self.path, ignore_errors=True)
            self._lock.release()
            Path(self._lock.lock_file).unlink(missing_ok=True)


def reap(home: Home, engine_named: Callable[[str], Engine]) -> list[str]:
    """Remove what dead processes left, and close their records. Returns those records' ids."""
    closed = []
    for folder in home.leases():
        lock = lock_for(folder)
        try:
            with lock.acquire(timeout=0):
                for marker in folder.glob("engine-*"):
                    engine_named(marker.name.removeprefix("engine-")).remove_owned(folder.name)
                for run in (home.runs / marker.name.removeprefix("run-") for marker in folder.glob("run-*")):
                    if (run / "run.json").exists():
                        bring_in_all(folder, run)
                        closed += [run.name] if _close(run) else []
                shutil.rmtree(folder, ignore_errors=True)
        except (
            OSError,
            TorchreproError,
        ):  # Alive, or its engine or the disk is down: the next run tries again.
            continue
        Path(lock.lock_file).unlink(missing_ok=True)
    return closed


def _close(path: Path) -> bool:
    if (run := Run.open(path)).record.conclusion != Conclusion.RUNNING:
        return False
    run.record.cancel_as_killed()
    run.save()
    return True

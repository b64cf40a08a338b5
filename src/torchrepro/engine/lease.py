"""Track the containers and scratch files of one process, and clean up after processes that were killed.

Several hosts may share a state folder, and a lock may not hold across them. So a lease names its host, and its process
touches that file as long as it lives.
"""

import os
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from torchrepro.engine.base import Engine
from torchrepro.engine.unmasked import copy_all_masked
from torchrepro.model.run import Run
from torchrepro.util import signals
from torchrepro.util.errors import Conclusion, TorchreproError
from torchrepro.util.state import Home, is_locked, lock_for

_HOST, _ENDED = "host", "ended"
_BEAT_SECONDS, _SILENT_SECONDS = 30, 600
_FORGOTTEN_SECONDS = 30 * 86400


def _this_host() -> bytes:
    return os.fsencode(os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0])


def _silence(lease: Path) -> float | None:
    """Return the seconds since another host's lease was touched, or None if it is this host's."""
    with suppress(OSError):  # An earlier release named no host.
        if (lease / _HOST).read_bytes() != _this_host():
            return time.time() - (lease / _HOST).stat().st_mtime
    return None


def is_alive(lease: Path) -> bool:
    """Tell whether a lease's process may still be running."""
    silence = _silence(lease)
    return is_locked(lease) or (silence is not None and silence < _SILENT_SECONDS and not (lease / _ENDED).exists())


def declare_ended(home: Home, owner: str) -> None:
    """Note that another host's process is over, as Slurm has said, so that nobody waits for its silence."""
    with suppress(OSError):
        if owner:
            (home.state / "live" / owner / _ENDED).touch()


class Lease:
    """One process's locked folder under live/.

    Empty marker files in it tell other processes which engines, runs, requests and images it is using.
    """

    def __init__(self, home: Home) -> None:
        self.owner = secrets.token_hex(4)
        self.path = home.state / "live" / self.owner
        self._engines: dict[str, Engine] = {}
        self._released = threading.Event()
        self._actions: list[Callable[[], None]] = []

    @cached_property
    def scratch(self) -> Path:
        """Create and lock the folder on first use. Only this user can enter it."""
        self._lock = lock_for(self.path)
        self._lock.acquire()
        draft = self.path.with_name(f".{self.owner}")  # No other host may see it before it names its own.
        draft.mkdir(mode=0o700)
        try:
            (draft / _HOST).write_bytes(_this_host())
        except OSError:  # A full disk must not keep `gc` or a record from its work.
            (draft / _HOST).unlink(missing_ok=True)
        draft.rename(self.path)
        threading.Thread(target=self._beat, daemon=True).start()
        return self.path

    def _beat(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            with suppress(OSError):
                os.utime(self.path / _HOST)

    def note_engine(self, engine: Engine) -> None:
        """Mark an engine as used, so that our containers are removed if we are killed."""
        (self.scratch / f"engine-{engine.name}").touch()
        self._engines[engine.name] = engine

    def note_run(self, run_id: str) -> None:
        """Mark a run as in progress, so that its record is closed if we are killed."""
        (self.scratch / f"run-{run_id}").touch()

    def note_request(self, request_id: str) -> None:
        """Mark a command as in progress, so that --resume refuses it even between two of its runs."""
        (self.scratch / f"request-{request_id}").touch()

    def others_with_request(self, request_id: str) -> list[Path]:
        """List the leases of other processes that have marked this command."""
        markers = self.path.parent.glob(f"*/request-{request_id}")
        return [marker.parent for marker in markers if marker.parent != self.path]

    def note_image(self, image_id: str) -> None:
        """Protect from `gc` an image that no container or record names yet."""
        (self.scratch / f"image-{image_id}").touch()

    def on_release(self, action: Callable[[], None]) -> None:
        self._actions.append(action)

    def release(self) -> None:
        """Run the `on_release` actions, latest first, and remove the folder."""
        while self._actions:
            with suppress(TorchreproError):
                self._actions.pop()()
        if "scratch" in self.__dict__:
            if signals.received():  # It may have come between a container's step and its commit.
                for engine in self._engines.values():
                    with suppress(TorchreproError):
                        engine.remove_owned(self.owner)
            self._released.set()
            shutil.rmtree(self.path, ignore_errors=True)
            self._lock.release()
            Path(self._lock.lock_file).unlink(missing_ok=True)


def reap(home: Home, engine_named: Callable[[str], Engine]) -> list[str]:
    """Remove what dead processes left, and close their records. Returns those records' ids."""
    closed = []
    for folder in home.leases():
        lock, silence = lock_for(folder), _silence(folder)
        try:
            if is_alive(folder):
                continue
            with lock.acquire(timeout=0):
                for marker in folder.glob("engine-*") if silence is None else ():
                    engine_named(marker.name.removeprefix("engine-")).remove_owned(folder.name)
                for marker in folder.glob("run-*"):
                    run = home.runs / marker.name.removeprefix("run-")
                    if (run / "run.json").exists():
                        copy_all_masked(folder, run)
                        if _close(run):
                            closed.append(run.name)
                if silence is not None and silence < _FORGOTTEN_SECONDS:
                    _leave_to_its_host(folder)
                    continue
                shutil.rmtree(folder, ignore_errors=True)
        except (OSError, TorchreproError):
            continue  # It is alive, or its engine or the disk is down. The next run tries again.
        Path(lock.lock_file).unlink(missing_ok=True)
    return closed


def _leave_to_its_host(folder: Path) -> None:
    """Empty another host's lease, but for what that host needs to find the containers."""
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        elif path.name not in (_HOST, _ENDED) and not path.name.startswith("engine-"):
            path.unlink(missing_ok=True)


def _close(path: Path) -> bool:
    """Mark a run that still says `running` as cancelled. Returns whether it did."""
    run = Run.open(path)
    if run.record.conclusion != Conclusion.RUNNING:
        return False
    run.record.cancel_as_killed()
    run.save()
    return True

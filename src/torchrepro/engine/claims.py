"""Share this host's GPUs with the other torchrepro processes on it, whichever user they belong to.

Each process that holds GPUs, or waits for them, keeps one locked file of its own in a common folder. Nobody writes to
another's file, and a file whose lock is free is ignored, so a crash leaves nothing to clean up. A lock on the folder
makes each decision atomic.

Waiters are served in the order in which they came, and hold no GPU while they wait. Other programs make no claim, so
nobody waits for them: a run prefers the GPUs with the least memory in use, and warns if one of its own is busy.
"""

import os
import signal
import stat
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from torchrepro.engine.gpus import Gpu, used_memory
from torchrepro.engine.guard import guarding
from torchrepro.model.progress import Progress
from torchrepro.util.errors import InfraError
from torchrepro.util.signals import raise_if_cancelled, shielded
from torchrepro.util.text import first_line
from torchrepro.util.units import plural, show_size

with suppress(ImportError):  # Windows has neither, and claims nothing.
    import fcntl
    import pwd

FOLDER_VARIABLE = "TORCHREPRO_GPU_LOCKS"
_DEFAULT_FOLDER = "/tmp/torchrepro-gpus"  # Not under TMPDIR, which differs from user to user.
_POLL = 0.25
_SUSPENDED = 60  # Seconds without a sign of life, after which a waiter is passed over.
_MAX_BYTES = 2**16
_IDLE_MEMORY = 2**30  # Below this a GPU counts as idle, since a driver or a desktop takes some.

GpuSlot = tuple[Gpu, ...]  # The GPUs of one command.


class _Claim(msgspec.Struct):
    since: Annotated[float, msgspec.Meta(ge=0, le=2**35)]
    what: str
    gpus: list[str]  # The GPUs that it holds or, while it waits, all that it could use.
    waiting: bool = False


@dataclass(frozen=True)
class _Rival:
    """Another process's claim."""

    claim: _Claim
    user: str

    def __str__(self) -> str:
        since = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(self.claim.since))
        state = "waiting" if self.claim.waiting else f"on {plural(len(self.claim.gpus), 'GPU')}"
        return f"{first_line(self.user)}, {first_line(self.claim.what, 100)}, {state} since {since}"


def choose(slots: Sequence[GpuSlot], free: Sequence[Gpu], used: Mapping[str, int]) -> dict[Gpu, Gpu]:
    """Fill as many slots as possible, and map each GPU of a filled slot to the free GPU that takes its place.

    The substitute is of the same model, so that neither a result nor a replay depends on who else was on the host.
    """
    left = sorted(free, key=lambda gpu: used.get(gpu.identity, 0) // _IDLE_MEMORY)  # The idlest first.
    taken: dict[Gpu, Gpu] = {}
    for slot in slots:
        models = [gpu.model for gpu in slot]
        best: list[Gpu] = []
        for model in set(models):
            best += [gpu for gpu in left if gpu.model == model][: models.count(model)]
        if len(best) == len(slot):
            left = [gpu for gpu in left if gpu not in best]
            best.sort(key=free.index)  # The order that the user gave.
            for wanted in slot:
                taken[wanted] = best.pop([gpu.model for gpu in best].index(wanted.model))
    return taken


class Claims:
    """The GPUs that this process holds."""

    def __init__(self, owner: str, progress: Progress) -> None:
        self._owner, self._progress = owner, progress
        self._path = Path(os.environ.get(FOLDER_VARIABLE) or _DEFAULT_FOLDER)
        self._held: dict[Gpu, Gpu] = {}
        self._stack = ExitStack()

    def take(
        self, slots: Sequence[GpuSlot], at_least: int, usable: Sequence[Gpu], what: str, engine: str
    ) -> dict[Gpu, Gpu]:
        """Wait until `at_least` slots can be filled, and map each GPU of a filled slot to the one to use.

        `what` is shown to those who wait behind this process.
        """
        if sys.platform == "win32":
            return {gpu: gpu for slot in slots for gpu in slot}
        if all(self._held.get(gpu) in usable for slot in slots for gpu in slot):
            return self._held
        self.release()  # Whoever waits holds nothing, so no two can wait for each other.
        models = {gpu.model for slot in slots for gpu in slot}
        try:
            self._held = self._queue(slots, at_least, [gpu for gpu in usable if gpu.model in models], what, engine)
        except OSError as error:
            fix = f"Make it a folder with mode 1777, or set {FOLDER_VARIABLE} to one for all who use this host."
            raise InfraError(f"GPUs cannot be claimed in {self._path}: {error.strerror}.", fix) from None
        finally:
            if not self._held:
                self.release()
        return self._held

    def release(self) -> None:
        with shielded():
            self._held = {}
            self._stack.close()

    def _queue(
        self, slots: Sequence[GpuSlot], at_least: int, pool: list[Gpu], what: str, engine: str
    ) -> dict[Gpu, Gpu]:
        folder, own = self._open()
        mine = _Claim(time.time(), what, [gpu.identity for gpu in pool], waiting=True)
        used: Mapping[str, int] | None = None
        told = ""
        while True:
            with _alone_in(folder):
                # An earlier waiter has the first pick, or one that needs several GPUs might never get them.
                rivals = [
                    rival
                    for rival in _rivals(folder, self._owner)
                    if set(rival.claim.gpus) & set(mine.gpus)
                    and not (rival.claim.waiting and rival.claim.since >= mine.since)
                ]
                free = [gpu for gpu in pool if not any(gpu.identity in rival.claim.gpus for rival in rivals)]
                taken = choose(slots, free, used or {})
                is_enough = sum(slot[0] in taken for slot in slots) >= at_least
                if is_enough and used is not None:
                    _write(own, _Claim(time.time(), what, [gpu.identity for gpu in taken.values()]))
                    break
                _write(own, mine)
            used = used_memory(pool) if is_enough else None  # Outside the lock, as a driver can hang.
            if not is_enough:
                lines = "".join(sorted(f"\n  {rival}" for rival in rivals))
                if lines != told:
                    told = lines
                    needed = plural(sum(map(len, slots[:at_least])), "GPU")
                    self._progress.say(f"Waiting for {needed}, behind:{lines}")
                time.sleep(_POLL)
                raise_if_cancelled()
        self._stack.enter_context(guarding(own, self._owner, engine))
        for gpu in taken.values():
            size = used.get(gpu.identity, 0)
            if size >= _IDLE_MEMORY:
                self._progress.warn(f"Another program is using {show_size(size)} of GPU {gpu.name}.")
        return taken

    def _open(self) -> tuple[int, int]:
        """Open the common folder, and create and lock our file in it. Returns both descriptors."""
        with shielded():
            umask = os.umask(0)  # A chmod afterwards would leave a moment in which others are refused.
            try:
                with suppress(FileExistsError):
                    self._path.mkdir(0o1777)
            finally:
                os.umask(umask)
            folder = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            self._stack.callback(os.close, folder)
        with _alone_in(folder), shielded():  # Until it is locked, others would remove it as a dead process's.
            own = os.open(self._owner, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=folder)
            self._stack.callback(os.close, own)
            self._stack.callback(_remove, folder, self._owner)
            os.fchmod(own, 0o644)
            fcntl.flock(own, fcntl.LOCK_EX)
        return folder, own


@contextmanager
def _alone_in(folder: int) -> Iterator[None]:
    """Hold the lock on the common folder."""
    on_ctrl_z = signal.signal(signal.SIGTSTP, signal.SIG_IGN)  # Suspended in here, we would stop every run.
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(folder, fcntl.LOCK_UN)
        signal.signal(signal.SIGTSTP, on_ctrl_z)


def _write(file: int, claim: _Claim) -> None:
    content = msgspec.json.encode(claim)
    os.pwrite(file, content, 0)
    os.ftruncate(file, len(content))


def _remove(folder: int, name: str) -> None:
    with suppress(OSError):  # It may be another user's.
        os.unlink(name, dir_fd=folder)


def _rivals(folder: int, own: str) -> Iterator[_Rival]:
    """Yield the live claims of other processes. Anybody can write to the folder, so all else is skipped."""
    for name in set(os.listdir(folder)) - {own}:
        with suppress(OSError, ValueError, RecursionError), ExitStack() as stack:
            file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            stack.callback(os.close, file)
            status = os.fstat(file)
            if not stat.S_ISREG(status.st_mode):
                continue
            claim = msgspec.json.decode(os.read(file, _MAX_BYTES), type=_Claim)
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                if not (claim.waiting and time.time() - status.st_mtime > _SUSPENDED):
                    yield _Rival(claim, _user_name(status.st_uid))
            else:
                _remove(folder, name)


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"

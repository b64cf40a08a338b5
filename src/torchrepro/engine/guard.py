"""Free the GPUs of a torchrepro that is killed, but only once its containers are gone.

A container outlives a SIGKILL, and a colleague who waits for its GPU has no right to remove it.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from torchrepro.engine import orphans
from torchrepro.engine.base import OWNER_LABEL
from torchrepro.engine.podman import Podman
from torchrepro.engine.podman_line import Policy
from torchrepro.util.errors import InfraError

_PATIENCE = 60  # Tries, about a second apart.


@contextmanager
def guarding(lock: int, owner: str, engine: str) -> Iterator[None]:
    """A shell shares the lock, and waits on a pipe that only our death closes without a word."""
    clear_up = [sys.executable, "-P", "-m", __name__, owner, engine]  # The current folder may have any module.
    with subprocess.Popen(
        ["/bin/sh", "-c", 'read -r _ || exec "$@"', "sh", *clear_up],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=[lock],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
    ) as guard:
        try:
            yield
        finally:
            guard.communicate(b"\n")


def _clear_up(owner: str, engine: str) -> None:
    if engine != Podman.name:
        orphans.kill(orphans.mark(owner))
        return
    for _ in range(_PATIENCE):
        # A `podman run` that had only just started has yet to make its container.
        lines = (process.info["cmdline"] or () for process in psutil.process_iter(["cmdline"]))
        may_start_one = any(f"{OWNER_LABEL}={owner}" in line for line in lines)
        with suppress(InfraError):  # `podman ps` can fail while another process removes a container.
            Podman(Policy()).remove_owned(owner)
            if not may_start_one:
                return
        time.sleep(1)


if __name__ == "__main__":
    _clear_up(*sys.argv[1:])

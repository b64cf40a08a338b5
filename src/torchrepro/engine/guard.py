"""Free the GPUs of a torchrepro that is killed, but only once its containers are gone.

A container outlives a SIGKILL, and a colleague who waits for its GPU has no right to remove it. So a small guard
process shares the claim's lock, and removes the containers before it exits. If the guard is killed too, the GPUs are
free at once, and the container stays until its timeout or its owner's next run.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from torchrepro.engine import orphans
from torchrepro.engine.base import OWNER_LABEL
from torchrepro.engine.choice import engine_named
from torchrepro.engine.container_line import Policy
from torchrepro.util.errors import InfraError

_TRIES = 60  # About a second apart.


@contextmanager
def guarding(lock: int, owner: str, engine: str) -> Iterator[None]:
    """Keep a guard for the length of the block: a shell that cleans up if its pipe closes with no line sent."""
    clean_up = [sys.executable, "-P", "-m", __name__, owner, engine]  # The current folder may have any module.
    with subprocess.Popen(
        ["/bin/sh", "-c", 'read -r _ || exec "$@"', "sh", *clean_up],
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


def _clean_up(owner: str, engine: str) -> None:
    if engine not in ("podman", "docker"):
        orphans.kill(orphans.mark(owner))
        return
    for _ in range(_TRIES):
        # A `run` that had only just started has yet to make its container.
        lines = (process.info["cmdline"] or () for process in psutil.process_iter(["cmdline"]))
        may_start_one = any(f"{OWNER_LABEL}={owner}" in line for line in lines)
        with suppress(InfraError):  # `ps` can fail while another process removes a container.
            engine_named(engine, Path(), Policy()).remove_owned(owner)
            if not may_start_one:
                return
        time.sleep(1)


if __name__ == "__main__":
    _clean_up(*sys.argv[1:])

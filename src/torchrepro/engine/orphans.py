"""Find and end the processes of a step by a variable that they inherit, wherever they have gone since."""

import time
from contextlib import suppress

import psutil

MARK = "TORCHREPRO_STEP"
_RUNTIME = ("podman", "buildah", "exe", "runc", "crun", "conmon", "slirp4netns", "pasta")


def mark(owner: str, step: str = "") -> str:
    """Build the variable's value for one step, or the prefix of all steps of an owner."""
    return f"{owner} {step}"


def _marked(wanted: str) -> list[psutil.Process]:
    """Find the processes of one step, or of every step of an owner if the mark names no step."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            own = process.environ().get(MARK, "")
            if own == wanted or (wanted.endswith(" ") and own.startswith(wanted)):
                found += [process, *process.children(recursive=True)]
    return list(dict.fromkeys(found))


def _end(processes: list[psutil.Process], forcibly: bool, patience: float) -> None:
    for process in processes:
        with suppress(psutil.Error):
            (process.kill if forcibly else process.terminate)()
    _wait(processes, patience)


def _wait(processes: list[psutil.Process], patience: float) -> None:
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline and any(map(_is_alive, processes)):
        time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    """Check on a process without waiting for it, which would take a child's exit code from its parent."""
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill(wanted: str) -> None:
    """Kill every process with this mark, and their children."""
    for _ in range(100):  # Again, in case one forked meanwhile.
        found = list(filter(_is_alive, _marked(wanted)))
        if not found:
            return
        _end(found, forcibly=True, patience=0.05)


def stop_build(wanted: str) -> None:
    """Make `podman build` fail in its RUN step, so that the step and podman both clean up.

    A signal to podman itself leaves the step running, with its container, its mounts and its secrets.
    """
    for forcibly, patience in ((False, 3.0), (True, 0.3)):
        running = []
        for process in _marked(wanted):
            with suppress(psutil.Error):
                if not process.name().startswith(_RUNTIME):
                    running.append(process)
        _end(running, forcibly, patience)
    _wait(_marked(wanted), 1.5)
    kill(wanted)

"""Runs a check, and writes down its wall time and the peak memory of all its processes.

Arguments: the file to write, what is wanted (time, memory or anything else), and the check's command line.
"""

from __future__ import annotations

import ctypes
import json
import mmap
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_COMPILE = "--compile-torch"
_SAMPLE_SECONDS = 0.01
_SET_CHILD_SUBREAPER = 36
_CANNOT_START = 127  # As a shell reports it.


def compile_torch() -> None:
    """An overlay's changed files have no bytecode, and compiling them on import would look like a slower commit."""
    import compileall
    import importlib.util

    spec = importlib.util.find_spec("torch")
    for folder in spec.submodule_search_locations or () if spec else ():
        compileall.compile_dir(folder, quiet=2)


def _processes() -> Iterator[tuple[int, int, int]]:
    """Each one's id, its parent's, and its resident pages."""
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208 - this runs a hundred times a second
        with suppress(OSError, IndexError):  # It has just ended.
            fields = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()
            yield int(name), int(fields[1]), int(fields[21])


def _resident() -> int:
    """The bytes of all our descendants."""
    children: dict[int, list[tuple[int, int]]] = {}
    for process, parent, pages in _processes():
        children.setdefault(parent, []).append((process, pages))
    family = [(os.getpid(), 0)]
    for process, _ in family:
        family.extend(children.pop(process, ()))
    return sum(pages for _, pages in family) * mmap.PAGESIZE


def _wait_for_peak(check: subprocess.Popen[bytes]) -> int | None:
    """The sum of all processes is sampled. The kernel's figure for the largest one misses no short peak."""
    if sys.platform != "linux":
        return None
    peak = 0
    while not (ended := os.wait4(check.pid, os.WNOHANG))[0]:
        peak = max(peak, _resident())
        time.sleep(_SAMPLE_SECONDS)
    status = ended[1]  # Python 3.8 has no waitstatus_to_exitcode.
    check.returncode = os.WEXITSTATUS(status) if os.WIFEXITED(status) else -os.WTERMSIG(status)
    return max(peak, ended[2].ru_maxrss * 1024)


def main(output: str, wanted: str, program: str, *arguments: str) -> int:
    # In a process of its own, because a child's peak starts at its parent's size.
    if "TORCHREPRO_READ_ONLY" not in os.environ:
        subprocess.run([sys.executable, __file__, _COMPILE], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    if wanted == "memory" and sys.platform == "linux":  # A process whose parent ends then stays our descendant.
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    argv = [shutil.which(program) or program, *arguments]
    started = time.perf_counter()
    try:
        check = subprocess.Popen(argv)
    except OSError as error:
        print(f"{program}: {error.strerror}", file=sys.stderr)
        return _CANNOT_START
    peak = _wait_for_peak(check) if wanted == "memory" else None
    code = check.wait()
    Path(output).write_text(json.dumps({"time": time.perf_counter() - started, "memory": peak}))
    return 128 - code if code < 0 else code


if __name__ == "__main__":
    if sys.argv[1:] == [_COMPILE]:
        compile_torch()
    else:
        sys.exit(main(*sys.argv[1:]))

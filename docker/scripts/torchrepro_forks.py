"""Makes several tries on one import of a test file. After collection, each is a fork that runs on to the usual end.

Run as a script, it starts the test's command and times the import. That command loads it again as a pytest plugin.
Arguments: the folder of reports, the tries, the seconds for each, the folders to restore, `--`, the command. The tries
are a number, or a JSON list of cases: the command's own, and then its riders, each for as long as the import took.
Where a fork would not be like a new process, the plugin steps aside and the command runs once, as usual.
"""

import atexit
import ctypes
import gc
import json
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from torchrepro_snapshot import Snapshot

_VARIABLE = "TORCHREPRO_FORKS"
_TRIES = "torchrepro-tries"
_PR_SET_CHILD_SUBREAPER = 36
_SINGLE_TEST = "--pytest-single-test="
_LEAST_FOR_A_RIDER = 3  # Seconds.
_HARMLESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_shared: list[str] = []  # This process's case, if it is a fork of an import that other cases share.


def _flush() -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream:
            stream.flush()


def _say(text: str) -> None:
    _flush()
    os.write(1, f"\ntorchrepro: {text}\n".encode(errors="replace"))


def _children() -> list[int]:
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(path.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(path.parent.name))
    return found


def _adopt_orphans() -> None:
    """So that a try's daemons become our children, and can be found."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _kill_children() -> None:
    while children := _children():
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _open_files() -> dict[int, os.stat_result]:
    """Apart from the standard streams and their copies."""
    files = {}
    for name in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            files[int(name.name)] = os.fstat(int(name.name))
    standard = [files[number] for number in (0, 1, 2) if number in files]
    return {number: file for number, file in files.items() if not any(os.path.samestat(file, s) for s in standard)}


def _obstacle() -> str:
    """What the import left that a fork would lose, or that all the forks would share."""
    if _children():
        return "a process"
    for number, file in _open_files().items():
        name = str(Path(f"/proc/self/fd/{number}").readlink())
        # A GPU's driver keeps its device open from the first call on, and does not work in a fork.
        if not (stat.S_ISREG(file.st_mode) or stat.S_ISDIR(file.st_mode) or name in _HARMLESS_DEVICES):
            return f"{name} open"
    if any(line.split()[1][1::2] == b"ws" for line in Path("/proc/self/maps").read_bytes().splitlines()):
        return "shared memory"
    # OpenBLAS stops its threads at a fork, and starts them again when it needs them. Only others are in the way.
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    return "a thread" if len(list(Path("/proc/self/task").iterdir())) > 1 else ""


def _wait(child: int, seconds: float) -> int | None:
    """The exit code as a shell gives it, or None on a timeout."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == child:
            code = os.waitstatus_to_exitcode(status)
            return 128 - code if code < 0 else code
        time.sleep(0.005)
    return None


def _put_away(reports: Path, number: int, code: int | None) -> None:
    """Move a try's reports to a folder of its own. It counts once its exit code is there too."""
    folder = reports / _TRIES / str(number)
    folder.mkdir(parents=True)
    for entry in list(reports.iterdir()):
        if entry.name != _TRIES:
            entry.rename(folder / entry.name)
    folder.with_suffix(".json").write_text(json.dumps(code))


class _Batch:
    def __init__(self, order: dict[str, Any]) -> None:
        self.reports, self.has_riders = Path(order["reports"]), bool(order["cases"])
        seconds = order["deadline"] - time.monotonic()  # Each try is charged for the import, as if it were alone.
        later = min(seconds, max(order["seconds"] - seconds, _LEAST_FOR_A_RIDER)) if self.has_riders else seconds
        self.limits = [seconds] + [later] * (order["times"] - 1)
        files = _open_files()
        self.offsets = {number: os.lseek(number, 0, os.SEEK_CUR) for number in files}
        (self.reports / _TRIES).mkdir()  # It stops the import's clock, since a snapshot can take a while.
        self.snapshot = Snapshot(order["folders"], order["started"])
        self.first_reports = self.reports / _TRIES / "start"
        shutil.copytree(self.reports, self.first_reports, symlinks=True, ignore=shutil.ignore_patterns(_TRIES))

    def fork(self) -> int:
        """Returns in each try, with its number, and never in the parent."""
        _adopt_orphans()
        generator, exit_code = random.getstate(), 0
        for number, seconds in enumerate(self.limits, 1):
            if number > 1 and (left := self._reset()):
                _say(f"there are no more tries, because the last one changed {left}")
                break
            _say(f"try {number} starts")
            if (child := os.fork()) == 0:
                self.snapshot.leave()
                random.setstate(generator)  # Python seeds it anew in a fork, though the import may have set it.
                if progress := sys.modules.get("torchrepro_progress"):
                    vars(progress)["_PID"] = os.getpid()  # It is silent in forks. Records pin it, so it cannot change.
                return number
            code = _wait(child, seconds)
            _kill_children()
            if code and code - 128 in (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM):
                if number == 1 or not self.has_riders:
                    self._exit(code)  # From outside, so it is the step's ending and not the test's.
                code = None  # A process of its own will tell what that was.
            _put_away(self.reports, number, code)
            exit_code |= code != 0
            if code is None and not self.has_riders:  # Another hang would cost far more than another import.
                break
        return self._exit(exit_code)

    def _reset(self) -> str:
        """Returns what could not be put back."""
        try:
            for number, offset in self.offsets.items():
                os.lseek(number, offset, os.SEEK_SET)
            shutil.copytree(self.first_reports, self.reports, symlinks=True, dirs_exist_ok=True)
            return self.snapshot.restore()
        except OSError as error:
            return f"what cannot be put back ({error})"

    def _exit(self, code: int) -> NoReturn:
        shutil.rmtree(self.first_reports, ignore_errors=True)
        os._exit(code)


def _fork(order: dict[str, Any]) -> int:
    """Returns the number of the try that this process is to make."""
    try:
        if obstacle := _obstacle():
            _say(f"the test runs once, because its import left {obstacle}")
            return 1
        batch = _Batch(order)
    except OSError as error:
        shutil.rmtree(Path(order["reports"], _TRIES), ignore_errors=True)
        _say(f"the test runs once, because its state cannot be kept: {error}")
        return 1
    return batch.fork()


def pytest_collection_finish(session: Any) -> None:
    order = json.loads(os.environ.pop(_VARIABLE, "{}"))  # Taken, so that a pytest which the test starts does not fork.
    if not order or not session.items:
        return
    if not order["cases"]:
        _fork(order)
        return
    by_name = {item.nodeid.partition("::")[2]: item for item in session.items}
    parent, case = os.getpid(), order["cases"][_fork(order) - 1]
    if os.getpid() != parent:
        _shared.append(case)
    session.items[:] = [by_name[case]] if case in by_name else []


# Other plugins must see the one test that is left. This is what pytest.hookimpl sets, and the sample has no pytest.
vars(pytest_collection_finish)["pytest_impl"] = {"tryfirst": True}


def _exit_at_once(code: int = 0) -> NoReturn:
    atexit._run_exitfuncs()
    _flush()
    os._exit(code)


def pytest_sessionfinish() -> None:
    """Freeing the import's objects would copy all its pages, which takes twenty times as long as a quick test."""
    if _shared:
        gc.freeze()  # pytest collects on its way out.
        vars(sys)["exit"] = _exit_at_once  # The test file calls it once its report is written.


def main(arguments: list[str]) -> int:
    split = arguments.index("--")
    reports, tries, seconds, *folders = arguments[:split]
    cases, command = [] if tries.isdecimal() else json.loads(tries), arguments[split + 2 :]
    if cases:  # pytest refuses to run any of a list of tests if one is missing, so it collects the whole file.
        command = [word for word in command if not word.startswith(_SINGLE_TEST)]
    reports = os.path.realpath(reports)  # On the host it is a link, which a try could point elsewhere.
    order = {
        "reports": reports,
        "cases": cases,
        "times": len(cases) or int(tries),
        "seconds": int(seconds),
        "started": time.time() - 1,  # A file's clock is coarser.
        "deadline": time.monotonic() + int(seconds),
        "folders": [os.environ[folder] if folder == "TMPDIR" else folder for folder in folders],
    }
    _adopt_orphans()
    test = subprocess.Popen([sys.executable, *command], env={**os.environ, _VARIABLE: json.dumps(order)})
    code = _wait(test.pid, int(seconds))
    while code is None and Path(reports, _TRIES).exists():  # The plugin times the tries.
        code = _wait(test.pid, int(seconds))
    if code is None:
        _kill_children()
        _put_away(Path(reports), 1, None)
    return 1 if code is None else code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

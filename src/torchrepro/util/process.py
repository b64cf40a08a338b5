"""Run child processes so that none outlives its call and none gets our standard input."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from torchrepro.util.errors import InfraError
from torchrepro.util.masking import Mask
from torchrepro.util.signals import raise_if_cancelled, shielded
from torchrepro.util.text import printable, without_credentials

Output = Callable[[bytes], None]
_CHUNK = 2**20
_TIMER_LEAD = 0.5  # podman's timer is rounded to a whole second, and so fires up to a quarter of a second early.


@dataclass(frozen=True)
class Captured:
    """The exit code and the output of a command that has ended."""

    code: int
    stdout: bytes
    stderr: bytes

    @property
    def text(self) -> str:
        return self.stdout.decode(errors="replace").strip()

    @property
    def complaint(self) -> str:
        """The last lines of its error output, without credentials, for an error message."""
        lines = printable((self.stderr or self.stdout).decode(errors="replace")).strip().splitlines()
        return without_credentials("\n".join(lines[-6:])[-2000:]) or f"exit code {self.code}"


def _signal_group(child: subprocess.Popen[bytes], forcibly: bool) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            child.kill()
        else:
            os.killpg(child.pid, signal.SIGKILL if forcibly else signal.SIGTERM)


@contextmanager
def _child(argv: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Start a process, and end it and its children when the block ends."""
    child = None
    if sys.platform == "win32":  # Which ignores start_new_session.
        options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
    try:
        with shielded():
            # In a session of its own, so that Ctrl-C reaches only us and we decide the order of clean-up.
            child = subprocess.Popen(argv, start_new_session=True, **{"stdin": subprocess.DEVNULL, **options})
        yield child
    finally:
        with shielded():
            if child and child.poll() is None:
                _signal_group(child, forcibly=False)  # git and podman remove their locks and temporary files.
                with suppress(subprocess.TimeoutExpired):
                    child.wait(1.5)
                _signal_group(child, forcibly=True)
                child.wait()


@contextmanager
def background(argv: Sequence[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Run a server for as long as the block lasts."""
    with log.open("wb") as file, _child(argv, stdout=file, stderr=file) as child:
        yield child


def capture(
    argv: Sequence[str],
    *,
    timeout: float | None = None,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdin: bytes = b"",
) -> Captured:
    """Run a command and collect its output. As in a shell, a missing program gives code 127 and a timeout 124."""
    pipe = subprocess.PIPE
    try:
        with _child(argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env, cwd=cwd) as child:
            stdout, stderr = child.communicate(stdin, timeout)
    except (FileNotFoundError, PermissionError) as error:
        return Captured(127, b"", f"{error.filename}: {error.strerror}".encode())
    except subprocess.TimeoutExpired:
        return Captured(124, b"", f"{argv[0]} gave no answer in {timeout} s".encode())
    return Captured(child.returncode, stdout, stderr)


def attend(argv: Sequence[str], env: Mapping[str, str] | None = None, cwd: Path | None = None) -> int:
    """Run an interactive command on the user's terminal, and return its exit code. No other child shares that."""
    code = subprocess.run(argv, env=env, cwd=cwd, check=False).returncode
    return 128 - code if code < 0 else code


@dataclass(frozen=True)
class Watch:
    """Where a streamed command's output goes, and the secrets to mask in it."""

    log: Path
    output: Output | None = None
    secrets: Sequence[str] = ()
    unmasked: Path | None = None  # For a copy of the log to parse, in which no ordinary word is masked.
    gives_up: Callable[[Path], bool] | None = None  # Is shown the log while it runs. True ends it, as a timeout does.


def stream(
    argv: Sequence[str],
    watch: Watch,
    timeout: float,
    *,
    stop: Callable[[], None] | None = None,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    timer_codes: Collection[int] = (),
) -> int | None:
    """Run a command with its output going to a log. Returns the exit code, or None on a timeout.

    A command that keeps the same time limit itself ends with one of `timer_codes` if its timer is the first to fire.
    `stop` is called first when the command is cut short. Output goes to the log on one thread, and from the log to the
    screen on another, so a stalled terminal stalls neither the command nor its timeout.
    """
    watch.log.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + timeout
    failures: list[OSError] = []
    logged, abandoned = threading.Event(), threading.Event()
    for log in filter(None, (watch.log, watch.unmasked)):
        log.write_bytes(b"")
    with _child(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env, cwd=cwd) as child:
        try:
            writer = _thread(_write_log, child.stdout, watch, failures, logged)
            shower = _thread(_show_log, watch, logged, abandoned)
            while child.poll() is None and time.monotonic() < deadline and not failures:
                raise_if_cancelled()
                if watch.gives_up and watch.gives_up(watch.log):
                    break
                if logged.wait(0.05):
                    time.sleep(0.002)
        except BaseException:
            abandoned.set()
            raise
        finally:
            code = child.returncode
            if code in timer_codes and time.monotonic() > deadline - _TIMER_LEAD:
                code = None
            if code is None and stop:
                with shielded():
                    stop()
    writer.join(2)  # Longer only if a stray process holds the pipe open.
    logged.set()
    shower.join()
    if failures:
        with suppress(OSError):  # Give back the log's end, so that the record has room to say what happened.
            size = watch.log.stat().st_size
            os.truncate(watch.log, max(size // 2, size - 4 * _CHUNK))
        raise InfraError(f"Cannot write {watch.log}: {failures[0].strerror}.", "Free some space: `torchrepro gc`.")
    return code


def _thread(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


def _write_log(pipe: IO[bytes], watch: Watch, failures: list[OSError], logged: threading.Event) -> None:
    try:
        mask = Mask(watch.secrets)
        with pipe, watch.log.open("ab") as log, Path(watch.unmasked or os.devnull).open("ab") as copy:
            for piece in mask.whole_pieces(iter(lambda: os.read(pipe.fileno(), _CHUNK), b"")):
                for file, masked in ((log, mask.output), (copy, mask.tokens)):
                    file.write(masked(piece))
                    file.flush()
    except OSError as error:
        failures.append(error)
    finally:
        logged.set()


def _show_log(watch: Watch, logged: threading.Event, abandoned: threading.Event) -> None:
    if watch.output is None:
        return
    with watch.log.open("rb") as log:
        while not abandoned.is_set():
            complete = logged.is_set()
            if chunk := log.read(_CHUNK):
                watch.output(chunk)
            elif complete:
                return
            else:
                logged.wait(0.05)

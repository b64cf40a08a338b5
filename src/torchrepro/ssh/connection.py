"""Connect to the agent on another host, through OpenSSH's client.

Users, ports, keys and jump hosts come from ~/.ssh/config. TORCHREPRO_SSH replaces `ssh`, as GIT_SSH_COMMAND does.
"""

import os
import shlex
import signal
import subprocess
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct, convert

from torchrepro.ssh import agent
from torchrepro.util.errors import InfraError
from torchrepro.util.text import first_line

_NO_PYTHON = 86
_LOAD_AGENT = (
    f"import sys;sys.version_info<(3,11) and sys.exit({_NO_PYTHON});"
    "exec(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))"
)
# One line without ! or \, because the login shell may be csh or fish. A pyenv shim with no Python behind it exits 127.
_START = (
    "for p in python3 python3.14 python3.13 python3.12 python3.11; do command -v $p >/dev/null || continue; "
    f'$p -I -S -c "{_LOAD_AGENT}"; c=$?; [ $c = {_NO_PYTHON} ] || [ $c = 127 ] || exit $c; done; exit {_NO_PYTHON}'
)
_OPTIONS = ("ConnectTimeout=30", "ServerAliveInterval=15", "RemoteCommand=none")


class Disconnected(InfraError):
    def __init__(self, host: str) -> None:
        super().__init__(f"The connection to {host} was lost.", "Run the command again.")


class RemoteHost(Struct, frozen=True):
    """What the agent says of its host: its Python, its C library, and where our folders are."""

    python: str
    machine: str
    libc: str
    home: str
    runs: str
    trees: str
    jobs: str
    ends_with_login: bool  # systemd takes rootless podman's folder away when the user's last login ends.


def start_ssh(host: str, argv: Sequence[str], tty: bool = False, **streams: Any) -> subprocess.Popen[bytes]:
    program = os.environ.get("TORCHREPRO_SSH", "").strip() or "ssh"
    options = [word for option in _OPTIONS for word in ("-o", option)]
    words = [*options, *(("-t", "-o", "LogLevel=QUIET") if tty else ("-T",)), host, shlex.join(argv)]
    if sys.platform == "win32":
        return subprocess.Popen([*shlex.split(program), *words], creationflags=0x200, **streams)  # A group of its own.
    # It stays in our session, to ask for a passphrase. It must outlive Ctrl-C, to carry that to the other host.
    return subprocess.Popen(["sh", "-c", f'trap "" INT TERM; {program} "$@"', "ssh", *words], **streams)


def end_ssh(process: subprocess.Popen[bytes], patience: float) -> None:
    """Wait `patience` seconds for ssh to end, and then hang up on it."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(patience)
        return
    import psutil

    # Not KILL, which would leave the terminal as it is during a password's prompt.
    with suppress(psutil.Error):
        shell = psutil.Process(process.pid)
        for member in (*shell.children(), shell):
            member.send_signal(getattr(signal, "SIGHUP", signal.SIGTERM))


class Connection:
    """A running agent. Making one sends the agent's source to a Python on the host."""

    def __init__(self, host: str, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout
        self.host, self._writer, self._reader = host, process.stdin, process.stdout
        source = Path(agent.__file__).read_bytes()
        with suppress(OSError):
            self._writer.write(b"%d\n%s" % (len(source), source))
            agent.write_frame(self._writer, ["describe", []])
        if agent.GREETING not in self._reader:
            raise _why_not(host, process.wait())
        if sys.platform != "win32":
            # ssh shares our stderr, and makes a pipe non-blocking. A slow reader would then lose our output.
            with suppress(OSError):
                os.set_blocking(2, True)
        self.facts = convert(self._reply(), RemoteHost)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError, zlib.error):
            raise Disconnected(self.host) from None

    def _reply(self) -> Any:
        with self._talking():
            reply, _ = agent.read_frame(self._reader)
        if "error" in reply:
            fix = "Check the permissions and the free space there, and run the command again."
            raise InfraError(f"On {self.host}: {first_line(reply['error'], 1000)}.", fix)
        return reply["value"]

    def call(self, name: str, *arguments: object) -> Any:
        """Call a method of `agent.Agent`, and return its result."""
        with self._talking():
            agent.write_frame(self._writer, [name, arguments])
        return self._reply()

    def send_files(self, files: Iterable[tuple[str, Path | bytes]]) -> None:
        with self._talking():
            agent.send_files(self._writer, files)
        self._reply()

    def receive_files(self, folder: Path) -> None:
        with self._talking():
            agent.receive_files(self._reader, folder)
        self._reply()


def _why_not(host: str, code: int) -> InfraError:
    """Explain why the agent did not start, from ssh's exit code."""
    if code == _NO_PYTHON:
        return InfraError(
            f"{host} has no Python 3.11 or newer on the PATH that ssh commands get.",
            "Install one there: `sudo dnf install python3.12` on RHEL 9, `sudo apt-get install python3` on Debian.",
        )
    if code in (126, 127):
        return InfraError(
            f"ssh did not start, or {host} has no sh.", "Install OpenSSH's client, or correct TORCHREPRO_SSH."
        )
    return InfraError(
        f"Cannot run a command on {host}: ssh exited with {code}.",
        f"Make `ssh {shlex.quote(host)} true` work first. Users, ports, keys and jump hosts go in ~/.ssh/config.",
    )


@contextmanager
def connect(host: str, is_detached: bool = False) -> Iterator[Connection]:
    """Connect to a host. A detached ssh gets no Ctrl-C from the terminal, and cannot ask for a passphrase."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = start_ssh(host, ["sh", "-c", _START], start_new_session=is_detached, **pipes)
    try:
        yield Connection(host, process)
    finally:
        for stream in filter(None, (process.stdin, process.stdout)):
            with suppress(OSError):
                stream.close()
        end_ssh(process, patience=1)

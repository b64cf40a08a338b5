"""Run `python -m torchrepro` or `python -m nox` in a fork of a Python that has already imported it.

Imports are most of a short command's time, and the tests run thousands of commands. A fork is still a process of its
own, with the caller's environment, folder and streams, and it starts and ends as `python -m` does.

This file is both the client, `run`, and the server's script.
"""

import atexit
import gc
import importlib
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

MODULES = ("torchrepro", "nox")
# Python reads these as it starts, so each set of values needs its own servers.
_READ_AT_START = ("PYTHON", "LC_", "LANG", "LD_", "TZ")
# Servers take turns. Each has its own hash seed, so a result that depends on the order of a set still varies.
_SERVERS = 3
_NOT_PRELOADED = ("torchrepro.__main__", "torchrepro.nox", "torchrepro.sample.tree", "torchrepro.ssh.agent")
_idle = defaultdict(deque)


def can_run(argv, env):
    """Say whether a fork would do the same as a new process."""
    is_measured = "COVERAGE_PROCESS_CONFIG" in env
    is_ours = argv[:2] == [sys.executable, "-m"] and argv[2] in MODULES
    return is_ours and not is_measured and _start_up_variables(env) == _start_up_variables(os.environ)


def _start_up_variables(env):
    return frozenset((name, value) for name, value in env.items() if name.startswith(_READ_AT_START))


def run(argv, env, cwd, timeout):
    """Do as `subprocess.run` does with no input and captured output."""
    servers = _idle[argv[2], _start_up_variables(env)]
    server = servers.popleft() if len(servers) >= _SERVERS else _Server(argv[2])
    done = server.run(argv, env, cwd, timeout)
    servers.append(server)
    return done


class _Server:
    def __init__(self, module):
        self.socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            # With pipes, so that sys.stdout and sys.stderr are set up for the kind of stream that each fork gets.
            self.process = subprocess.Popen(
                [sys.executable, "-P", __file__, module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
            )
        atexit.register(self.socket.close)  # The server then ends.

    def run(self, argv, env, cwd, timeout):
        read_ends, write_ends = zip(os.pipe(), os.pipe(), strict=True)
        self.socket.settimeout(timeout)
        socket.send_fds(self.socket, [pickle.dumps((argv[3:], env, Path(cwd).absolute()))], write_ends)
        for descriptor in write_ends:
            os.close(descriptor)
        with ThreadPoolExecutor(2) as readers:
            output = readers.map(_read_to_end, read_ends)
            pid = self._receive_number()
            try:
                code = self._receive_number()
            except BaseException:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                raise
            return subprocess.CompletedProcess(argv, code, *output)

    def _receive_number(self):
        message = self.socket.recv(32)
        assert message, f"The fork server ended:\n{self.process.stderr.read().decode()}"
        return int(message)


def _read_to_end(descriptor):
    with os.fdopen(descriptor, "rb") as pipe:
        return pipe.read()


def _preload(module):
    source = Path(importlib.import_module("torchrepro").__file__).parents[1]
    ours = (".".join(path.relative_to(source).with_suffix("").parts) for path in source.glob("torchrepro/**/*.py"))
    for name in sorted(ours):
        if not name.startswith(_NOT_PRELOADED):
            importlib.import_module(name.removesuffix(".__init__"))
    if module == "nox":
        importlib.import_module("nox._cli")
    gc.freeze()  # Or each fork's collector would touch, and so copy, every page.


def _serve(requests):
    """Fork for each request. This returns only in a fork, with the request and its two streams."""
    while True:
        request, streams, _, _ = socket.recv_fds(requests, 2**20, 2)
        if not request:
            os._exit(0)
        if (pid := os.fork()) == 0:
            return pickle.loads(request), streams
        for descriptor in streams:
            os.close(descriptor)
        requests.send(b"%d" % pid)
        requests.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _main(module, descriptor):
    _preload(module)
    with socket.socket(fileno=int(descriptor)) as requests:
        (arguments, env, cwd), streams = _serve(requests)
    for number, stream in enumerate(streams, 1):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.modules["tempfile"].tempdir = None  # An import may have looked it up, with the server's TMPDIR.
    sys.path.insert(0, str(Path.cwd()))
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])

import os
import shutil
import signal
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from lab import ROOT, TORCHREPRO, Machine, lacking
from ssh_server import HOST, SSHD, SshServer, can_hide_folders, plain_path, serve_ssh

_OF_THE_BOX = ("TORCHREPRO_", "CONTAINERS_", "XDG_RUNTIME_DIR", "TMPDIR")


@dataclass
class Pair:
    laptop: Machine
    box: Machine
    server: SshServer

    def log_in(self, *hidden, **more):
        """The box sees neither the laptop's files nor these, where this machine lets us hide them."""
        env = {name: value for name, value in self.box.env.items() if name.startswith(_OF_THE_BOX)}
        (self.box.path / "user").mkdir(exist_ok=True)
        env |= {"HOME": self.box.path / "user", "PATH": f"{self.box.path / 'bin'}:{plain_path()}", **more}
        self.server.log_in_with(env, hidden if can_hide_folders() else ())

    def words(self, command, *arguments):
        return [command, *self.laptop.options, "--on", HOST, *arguments]

    def run(self, command, *arguments, **options):
        return self.laptop.call(*TORCHREPRO, *self.words(command, *arguments), **options)

    def started(self, command, *arguments):
        return self.laptop.started(*TORCHREPRO, *self.words(command, *arguments))

    @property
    def output(self):
        """Of the commands that were `started`."""
        return (self.laptop.path / "output.txt").read_text()

    @property
    def jobs(self):
        return list(self.box.home.glob("remote-jobs/*/"))


def _pair(folder, laptop, box, stack):
    if not SSHD:
        lacking("sshd is not installed")
    server = stack.enter_context(serve_ssh(folder / "ssh"))
    laptop.env["TORCHREPRO_SSH"] = server.command
    laptop.program("podman", "echo 'The laptop has no podman.' >&2; exit 127")
    pair = Pair(laptop, box, server)
    pair.log_in(laptop.path, ROOT / "src", ROOT / "config", ROOT / "docker")
    stack.callback(_end_jobs, pair)
    return pair


def _end_jobs(pair):
    """A failed test must not leave one running."""
    for job in pair.jobs:
        with suppress(OSError):
            pid = int((job / "pid").read_text())
            if os.fsencode(job) in Path(f"/proc/{pid}/cmdline").read_bytes():
                os.kill(pid, signal.SIGTERM)
    (pair.laptop.path / "bin/podman").unlink()


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """What the first call leaves on a box. It takes a download, so other tests start with a copy."""
    folder = tmp_path_factory.mktemp("installed")
    with ExitStack() as stack:
        pair = _pair(folder, Machine(folder / "laptop"), Machine(folder / "box"), stack)
        pair.first_call = pair.laptop.call(*TORCHREPRO, "runs", "--on", HOST)
        yield pair


@pytest.fixture
def new_pair(installed, new_machine, tmp_path):
    def make(upstream=None):
        box = new_machine(upstream)
        shutil.copytree(installed.box.home / "cache/remote", box.home / "cache/remote", copy_function=_link_or_copy)
        return _pair(tmp_path, new_machine(upstream), box, stack)

    with ExitStack() as stack:
        yield make


def _link_or_copy(source, target):
    (shutil.copy if str(source).endswith(".lock") else os.link)(source, target)


@pytest.fixture
def pair(new_pair, upstream):
    return new_pair(upstream.path)

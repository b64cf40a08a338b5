"""A real sshd on loopback, with keys of its own, that logs in to a box with folders of its own."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

HOST = "gpubox"
SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")


@dataclass
class SshServer:
    folder: Path
    process: subprocess.Popen

    @property
    def command(self):
        """For TORCHREPRO_SSH."""
        return shlex.join(["ssh", "-F", str(self.folder / "ssh_config")])

    def log_in_with(self, env, hidden=()):
        """Commands get only these variables, and find the `hidden` folders empty, as another machine would."""
        variables = shlex.join(f"{name}={value}" for name, value in env.items())
        mounts = "".join(f"mount -t tmpfs none {shlex.quote(str(folder))}; " for folder in hidden)
        hide = f"unshare --mount sh -ec {shlex.quote(mounts + 'exec ' + chr(34) + '$@' + chr(34))} sh" if hidden else ""
        run = f'exec {hide} env -i {variables} ${{TERM:+TERM="$TERM"}} /bin/sh -c "$SSH_ORIGINAL_COMMAND"'
        # Login scripts print things, and the folder they start in is the user's.
        (self.folder / "login").write_text(f"printf 'Welcome'\ncd {shlex.quote(str(env['HOME']))}\n{run}\n")

    @contextmanager
    def control_master(self):
        """Every ssh in the block goes through one open connection, as those who log in with a second factor have."""
        with tempfile.TemporaryDirectory(dir="/tmp") as short:  # A socket's path has about 100 bytes.
            control = Path(short, "control")
            with (self.folder / "ssh_config").open("a") as config:
                config.write(f"ControlPath {control}\n")
            with subprocess.Popen([*shlex.split(self.command), "-M", "-N", HOST]) as master:
                try:
                    from lab import wait_for  # Not at the top: the benchmarks import this file, and cannot find lab.

                    wait_for(control.exists)
                    (self.folder / "user_key").unlink()  # No other connection can be made.
                    yield
                finally:
                    master.terminate()

    def cut(self):
        """End every connection at once, as a lost network does. What the connections started is left alone."""
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                if child.name().startswith("sshd"):
                    child.kill()


def can_hide_folders():
    return subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode == 0


@contextmanager
def serve_ssh(folder):
    folder.mkdir(parents=True)
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.socket() as holder:  # It never listens, so sshd can share the port, and nobody else is given it.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        with _serve_on(folder, holder.getsockname()[1]) as server:
            yield server


@contextmanager
def _serve_on(folder, port):
    server = {
        "ListenAddress": f"127.0.0.1:{port}",
        "HostKey": folder / "host_key",
        "AuthorizedKeysFile": folder / "user_key.pub",
        "PidFile": "none",
        "StrictModes": "no",
        "PasswordAuthentication": "no",
        "KbdInteractiveAuthentication": "no",
        "PermitUserRC": "no",
        "SetEnv": f"HOME={folder}",  # So that the developer's own .bashrc is not read.
        "ForceCommand": f"exec /bin/sh {folder / 'login'}",
    }
    client = {
        "HostName": "127.0.0.1",
        "Port": port,
        "User": getpass.getuser(),
        "IdentityFile": folder / "user_key",
        "IdentitiesOnly": "yes",
        "IdentityAgent": "none",
        "UserKnownHostsFile": folder / "known_hosts",
        "StrictHostKeyChecking": "yes",
        "BatchMode": "yes",
    }
    for name, settings in (("sshd_config", server), ("ssh_config", client)):
        (folder / name).write_text("".join(f"{key} {value}\n" for key, value in settings.items()))
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host_key.pub').read_text()}")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)  # The service would make it.
    log = folder / "sshd.log"
    with subprocess.Popen([SSHD, "-D", "-E", log, "-f", folder / "sshd_config"]) as process:
        try:
            while not (log.exists() and "Server listening" in log.read_text()):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.02)
                    raise RuntimeError(f"sshd did not start: {log.read_text()}")
            yield SshServer(folder, process)
        finally:
            process.terminate()


def plain_path():
    """Without the environment that has our libraries."""
    folders = [folder for folder in os.environ["PATH"].split(":") if not Path(folder).is_relative_to(sys.prefix)]
    return ":".join([str(Path(sys.base_prefix, "bin")), *folders])

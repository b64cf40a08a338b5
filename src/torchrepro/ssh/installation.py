"""Pack this very torchrepro, and the libraries that it needs, as two trees for the other host."""

import importlib.metadata
import importlib.util
import json
import os
import sys
import sysconfig
import tempfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import torchrepro
from torchrepro.config.loader import DATA_ROOT
from torchrepro.engine.facts import describe_tool
from torchrepro.ssh.connection import Connection, RemoteHost
from torchrepro.ssh.trees import SentTree, members_of
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import InfraError
from torchrepro.util.process import capture

_PACKAGE = Path(torchrepro.__file__).parent
# soupsieve serves only CSS selectors, which no index needs, and its newer versions refuse an early Python 3.11.
_ONLY_HERE = ("nox", "invoke", "argcomplete", "soupsieve")
_OLDEST_GLIBC = 17


def this_version() -> SentTree:
    """Return torchrepro's source, config and recipes as a tree."""
    members = members_of(_PACKAGE, "src/torchrepro")
    if not DATA_ROOT.is_relative_to(_PACKAGE):
        # The noxfile's presence decides how advised commands start.
        for name in ("config", "docker", "noxfile.py"):
            members |= members_of(DATA_ROOT / name, name)
    tool = describe_tool()
    origin = json.dumps({"commit_id": tool.commit}).encode()  # As pip notes it, so that the records name it.
    return SentTree(members | {f"src/torchrepro-{tool.version}.dist-info/direct_url.json": origin})


def libraries_for(host: RemoteHost) -> tuple[str, list[str]]:
    """Return the name of the libraries' tree, and a pin for each at the version that is installed here."""
    there = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix", "python_version": host.python}
    versions: dict[str, str] = {}
    pending = [importlib.metadata.distribution("torchrepro")]
    while pending:
        for line in pending.pop().requires or ():
            if "extra ==" in line:
                continue
            needed = Requirement(line)
            name = canonicalize_name(needed.name)
            if name not in (*versions, *_ONLY_HERE) and (needed.marker is None or needed.marker.evaluate(there)):
                pending.append(importlib.metadata.distribution(name))
                versions[name] = pending[-1].version
    pins = sorted(f"{name}=={version}" for name, version in versions.items())
    return digest_of(pins, host.python, host.machine, host.libc), pins


def send_libraries(connection: Connection, name: str, pins: list[str]) -> None:
    """Download the libraries for the host's Python, and send them.

    So that host needs neither pip nor an index, and never sees the index's login.
    """
    host = connection.facts
    if not host.libc.startswith("glibc 2."):
        raise InfraError(f"{connection.host} does not run Linux with glibc.", "Run torchrepro on that host itself.")
    minors = range(int(host.libc.split(".")[1]), _OLDEST_GLIBC - 1, -1)
    platforms = [*(f"manylinux_2_{minor}" for minor in minors), "manylinux2014"]
    target = [f"--python-version={host.python}", *(f"--platform={tag}_{host.machine}" for tag in platforms)]
    with tempfile.TemporaryDirectory(prefix="torchrepro-") as folder:
        options = ("--quiet", "--no-deps", "--no-compile", "--no-user", "--only-binary=:all:", "--implementation=cp")
        done = capture([*_pip(), "install", *options, *target, "--target", folder, *pins])
        if done.code:
            raise InfraError(
                f"pip cannot get the libraries for Python {host.python} on {host.machine}:\n{done.complaint}",
                "Check that pip on this machine reaches its index.",
            )
        members = {path: member for top in Path(folder).iterdir() for path, member in members_of(top, top.name).items()}
        SentTree(members).send(connection, name)


def _pip() -> list[str]:
    """Return the command for pip. An environment of pipx or uv has none, but Python carries one for making venvs."""
    bundled = sorted(Path(sysconfig.get_path("stdlib")).glob("ensurepip/_bundled/pip-*.whl"))
    bundled += sorted(Path(sysconfig.get_config_var("WHEEL_PKG_DIR") or os.devnull).glob("pip-*.whl"))
    if bundled and not importlib.util.find_spec("pip"):
        return [sys.executable, str(bundled[-1] / "pip")]
    return [sys.executable, "-m", "pip"]

"""Resolve and install packages with uv, on the host, for a Python that may be in an image.

So the host's certificates, proxy and logins apply, and no container sees them. uv keeps one copy of each package in a
cache of ours, and an install is hard links to that.
"""

import os
import platform
import re
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name
from uv import find_uv_bin

from torchrepro.engine.network import CA_FILE
from torchrepro.images.published.catalog import main_index
from torchrepro.model.variables import has_secret_name
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.process import Captured, Watch, capture, stream
from torchrepro.util.state import make_marked
from torchrepro.util.text import without_credentials
from torchrepro.util.web import NoAnswer
from torchrepro.workspace.context import Context

_TIMEOUT = 4 * 3600
# Of the user's settings, only those for reaching the network apply. Others would change what is installed.
_KEPT = re.compile(r"(?!UV_).*|UV_(HTTP_.*|PYTHON_(INSTALL_.*|DOWNLOADS.*)|SYSTEM_CERTS|NATIVE_TLS|INSECURE_HOST)")
_OF_THE_HOST = re.compile(
    r"Request failed|error sending request|HTTP status|lack of valid authentication|\b40[13] (Unauth|Forbid)"
    r"|network timeout|timed out|connection|Hash mismatch|end of file before|No space left|Permission denied",
    re.IGNORECASE,
)
_DEAD_LINK = re.compile(r"\((403|404|410) [\w ]+\) for url \(\S+\.whl")
_SHEBANG = re.compile(rb"\A#!(/bin/sh\n'''exec' .*\n' '''|.*python.*)\n")
_PIN = re.compile(r"([\w.-]+)==(\S+)")


class Unusable(UsageError):
    """These packages cannot be installed or imported, by no fault of the host or the network."""


def _environment(context: Context) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if _KEPT.fullmatch(name) and not has_secret_name(name)}
    env |= {
        "UV_CACHE_DIR": str(make_marked(context.engine.downloads)),
        "UV_NO_CONFIG": "1",
        "NO_COLOR": "1",
        "UV_NO_WRAP": "1",
    }
    if context.network.ca_bundle:
        with context.network.for_step("command").laid_out("uv", {}):
            env["SSL_CERT_FILE"] = str(context.network.ca_folder / CA_FILE)
    return env


def _call(context: Context, *arguments: str, env: Mapping[str, str] | None = None) -> Captured:
    env = {**_environment(context), **(env or {})}
    return capture([find_uv_bin(), *arguments], timeout=_TIMEOUT, env=env, cwd=context.lease.scratch)


def find_python(context: Context, version: str, may_download: bool = False) -> str | None:
    """Find an interpreter of this X.Y: one of the host's, or one that uv has downloaded for us."""
    ours = {"UV_PYTHON_INSTALL_DIR": str(make_marked(context.home.cache / "uv" / "python"))}
    find = ("python", "find", "--system", "--no-project", "--no-python-downloads", f"cpython{version}")
    for env in ({}, ours):
        if not (found := _call(context, *find, env=env)).code:
            return found.text
    if not may_download:
        return None
    context.progress.say(f"Downloading Python {version}.")
    if (done := _call(context, "python", "install", "--no-bin", version, env=ours)).code:
        raise InfraError(
            f"This host has no Python {version}, and uv cannot download it:\n{done.complaint}",
            f"Put a python{version} on PATH, or name another version with --python.",
        )
    return find_python(context, version)


def _error(said: str) -> InfraError | Unusable:
    """Turn what uv said into an error, which tells bad packages from a bad day."""
    _, found, cause = without_credentials(said).partition("error: ")
    cause = " ".join((cause if found else without_credentials(said)).split())[:1500]
    if _OF_THE_HOST.search(cause) and not _DEAD_LINK.search(cause):
        return InfraError(f"Installing the packages failed: {cause}", "Check the network and the disk, and try again.")
    if "disabled" in cause and "build" in cause.lower():
        cause += " Building a package runs its code on the host, so that is done only for one that --pip names."
    return Unusable(cause)


def pins_of(versions: Mapping[str, str]) -> list[str]:
    """Write the versions of all packages but torch as requirements."""
    pins = (f"{canonicalize_name(name)}=={version}" for name, version in sorted(versions.items()))
    return [pin for pin in pins if re.fullmatch(r"(?!torch=)[\w.-]+==\d[\w.+!]*", pin)]


def _stand_in(folder: Path, version: str) -> Path:
    """Write an empty wheel of torch, so that packages are matched to a torch that no index has."""
    file = folder / f"torch-{version}-py3-none-any.whl"
    with zipfile.ZipFile(file, "w") as wheel:
        metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
        wheel.writestr(f"torch-{version}.dist-info/METADATA", metadata)
    return file


@dataclass(frozen=True)
class Installer:
    """Installs for one Python."""

    context: Context
    python: str  # The path of an interpreter of this host, or the X.Y of one in an image.
    index: str = ""  # PyTorch's folder for a build, which comes before PyPI.
    glibc: str = "2_28"  # Of an image.
    only_wheels: bool = False  # Building a package would run its code on the host.

    def _line(self, *arguments: str) -> tuple[list[str], dict[str, str]]:
        line = ["pip", *arguments, "--index-strategy=unsafe-first-match", "--no-python-downloads"]
        line += ["--only-binary=:all:"] if self.only_wheels else []
        if Path(self.python).is_absolute():
            line.append(f"--python={self.python}")
        else:
            line += [f"--python={sys.executable}", f"--python-version={self.python}"]
            line.append(f"--python-platform={platform.machine().replace('arm64', 'aarch64')}-manylinux_{self.glibc}")
        # An address may hold a login, which a command line would show.
        return line, {"UV_DEFAULT_INDEX": main_index(self.context), **({"UV_INDEX": self.index} if self.index else {})}

    def _written(self, lines: Sequence[str]) -> Path:
        file = Path(tempfile.mkdtemp(dir=self.context.lease.scratch), "requirements.txt")
        file.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return file

    def _compile(self, requirements: Sequence[str], *options: str) -> str:
        line, env = self._line("compile", str(self._written(requirements)), "--no-header", "--no-annotate", *options)
        done = _call(self.context, *line, env=env)
        if done.code:
            raise _error(done.stderr.decode(errors="replace"))
        return done.text

    def resolve(
        self, requirements: Sequence[str], constraints: Sequence[str], present: Mapping[str, str], liked: Sequence[str]
    ) -> list[str]:
        """Pin every package that has to be installed.

        `present` has the versions that are there already. They stay where they will do, and torch always does. The
        pins of `liked` are taken where they will do.
        """
        present = {canonicalize_name(name): version for name, version in present.items()}
        preferred = self._written([*liked, *pins_of(present)])
        if "torch" in present:
            requirements = [*requirements, f"torch @ {_stand_in(preferred.parent, present['torch']).as_uri()}"]
        options = (f"--constraints={self._written(constraints)}", f"--output-file={preferred}")
        pins = self._compile(requirements, *options).splitlines()
        there = set(pins_of(present))
        return [pin for pin in pins if pin not in there and not ("torch" in present and pin.startswith("torch @"))]

    def _receipt(self, pin: str) -> Path:
        """Name the file which says that uv's cache has a package. uv cannot be asked."""
        return self.context.engine.downloads / "torchrepro" / digest_of(pin, self.python)

    def download_size(self, pins: Sequence[str]) -> int:
        """Add up the bytes of the packages that have not been downloaded yet, as far as the indexes tell."""
        new = [pin for pin in pins if _PIN.fullmatch(pin) and not self._receipt(pin).exists()]
        locked = tomllib.loads(self._compile(new, "--no-deps", "--format=pylock.toml")) if new else {}
        return sum(self._size(one["wheels"][0]) for one in locked.get("packages", ()) if one.get("wheels"))

    def _size(self, wheel: Mapping[str, Any]) -> int:
        if "size" in wheel or "url" not in wheel:
            return int(wheel.get("size", 0))
        try:  # PyTorch's index and many mirrors list no sizes.
            with self.context.web.get(wheel["url"]) as response:
                return int(response.headers.get("content-length", 0)) if response.ok else 0
        except (NoAnswer, ValueError):
            return 0

    def install(self, pins: Sequence[str], folder: Path) -> None:
        """Install exactly these packages into a new folder."""
        options = ("--no-deps", "--link-mode=hardlink", f"--target={folder}", f"--requirements={self._written(pins)}")
        (line, env), context = self._line("install", *options), self.context
        log = context.lease.scratch / "uv.log"

        def show(output: bytes) -> None:
            context.progress.pin(without_credentials(output.decode(errors="replace")).strip().rpartition("\n")[2])

        env = _environment(context) | env
        code = stream([find_uv_bin(), *line], Watch(log, show), _TIMEOUT, env=env, cwd=context.lease.scratch)
        context.progress.pin("")
        if code != 0:
            raise _error("It timed out." if code is None else log.read_text(encoding="utf-8", errors="replace"))
        for pin in pins:
            self._receipt(pin).parent.mkdir(exist_ok=True)
            self._receipt(pin).touch()
        for script in filter(Path.is_file, folder.glob("bin/*")):
            _use_any_python(script)


def _use_any_python(script: Path) -> None:
    """Have a script such as torchrun start the step's Python, and not the one that uv ran with."""
    with script.open("rb") as file:
        start = _SHEBANG.match(file.read(4096))
    if start:
        rest = script.read_bytes()[start.end() :]
        script.unlink()  # It may be a link into uv's cache.
        script.write_bytes(b"#!/usr/bin/env python\n" + rest)
        script.chmod(0o755)

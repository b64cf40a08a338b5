"""Hand a network's own CA bundle, package index and proxy to a step, in ways that no image keeps.

Each arrives as a file mounted under /dev, and a variable holds only the file's path. So a Dockerfile needs no change,
and none of the three is part of a toolchain's hash.
"""

import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PurePosixPath

from torchrepro.model.plan import StepKind
from torchrepro.util.errors import UsageError
from torchrepro.util.state import write_atomically
from torchrepro.util.text import PROXY_VARIABLES, credentials_in, login_of

# /dev is a tmpfs. Anywhere else, the mount point would stay in the image.
CA_MOUNT = PurePosixPath("/dev/torchrepro-ca")
PRIVATE_MOUNT = PurePosixPath("/dev/torchrepro-private")
CA_FILE = "ca.pem"
ENV_FILE = "env"

_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "CONDA_SSL_VERIFY")
_INSTALLING = ("toolchain", "compile", "install")
_GAP, _WORD = r"(?:[ \t]|\\[ \t\r]*\n)+", r"[^\s\\]+"  # An instruction can go on in the next line.
_FROM = re.compile(
    rf"(?im)(?<!\\\n)^[ \t]*FROM(?:{_GAP}--{_WORD})*{_GAP}{_WORD}(?:{_GAP}AS{_GAP}{_WORD})?[ \t\r]*$".encode()
)


def read_ca_bundle(path: Path) -> bytes:
    """Read a file of PEM certificates, and refuse one that is damaged or holds a private key."""
    import ssl

    fix = "Set ca_bundle to a file of PEM certificates on this host."
    try:
        content = path.read_bytes()
        if b"PRIVATE KEY-----" in content:
            raise UsageError(f"ca_bundle: {path} holds a private key, which every step could read.", fix)
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise UsageError(f"ca_bundle: {path} holds no certificate, or a damaged one.", fix) from None
    except OSError as error:
        raise UsageError(f"ca_bundle: cannot read {path}: {error.strerror}.", fix) from None
    return content


@dataclass(frozen=True)
class Network:
    """The platform's `ca_bundle` and `pip_index`, and the folders in which they are laid out for a step."""

    ca_bundle: bytes = field(default=b"", repr=False)
    pip_index: str = field(default="", repr=False)
    cache: Path = Path()  # It outlasts the run, so that a pasted line still finds the bundle.
    scratch: Path = Path()  # Only this user can enter it.

    def for_step(self, kind: StepKind) -> "Network":
        """Keep what this kind of step needs. Tests get no index: they install nothing, and may be untrusted."""
        ca_bundle = self.ca_bundle if kind in (*_INSTALLING, "tests", "command") else b""
        return Network(ca_bundle, self.pip_index if kind in _INSTALLING else "", self.cache, self.scratch)

    @property
    def logins(self) -> list[str]:
        """List the logins to mask. Upstream's build prints its environment, and pip hides only the password."""
        addresses = (self.pip_index, *(os.environ.get(name, "") for name in PROXY_VARIABLES))
        found = set(filter(None, map(login_of, addresses)))
        forms = []
        for login in sorted(found):
            user, _, password = login.partition(":")
            forms += [f"{login}@", login, f"{user}:****@", password]
        return [*forms, *credentials_in(self.pip_index)]

    @property
    def ca_folder(self) -> Path:
        """Name the folder with our copy of the bundle. SELinux would relabel the host's own file."""
        return self.cache / hashlib.sha256(self.ca_bundle).hexdigest()[:16]

    def private_folder(self, name: str) -> Path:
        return self.scratch / f"private-{name}"

    def variables(self, ca: PurePath = CA_MOUNT, private: PurePath = PRIVATE_MOUNT) -> dict[str, str]:
        """Return the variables that point each tool at the files in these two folders."""
        env: dict[str, str] = {}
        if self.ca_bundle:
            env |= dict.fromkeys(_CA_VARIABLES, str(ca / CA_FILE))
        if self.ca_bundle and ca == CA_MOUNT:  # These two take the bundle only from a settings file.
            env |= {"WGETRC": str(ca / "wgetrc"), "APT_CONFIG": str(ca / "apt.conf")}
        if self.pip_index:
            env["PIP_CONFIG_FILE"] = str(private / "pip.conf")
        return env

    def declared_in(self, dockerfile: bytes) -> bytes:
        """Add an ARG for each variable after each FROM. It reaches every RUN, and not the image."""
        lines = "".join(f"\nARG {name}={value}" for name, value in self.variables().items()).encode()
        return _FROM.sub(lambda start: start[0] + lines, dockerfile)

    @contextmanager
    def laid_out(self, name: str, exported: Mapping[str, str]) -> Iterator[None]:
        """Write the files behind the variables, and a script that exports `exported`.

        The files that hold logins are removed when the block ends.
        """
        folder = self.private_folder(name)
        shared: dict[str, bytes] = {}
        private: dict[str, bytes] = {}
        if self.ca_bundle:
            shared[CA_FILE] = self.ca_bundle
            shared["wgetrc"] = f"ca_certificate = {CA_MOUNT / CA_FILE}\n".encode()
            shared["apt.conf"] = f'Acquire::https::CaInfo "{CA_MOUNT / CA_FILE}";\n'.encode()
        if self.pip_index:  # pip's cache can hold the header that carries the login.
            private["pip.conf"] = f"[global]\nindex-url = {self.pip_index}\nno-cache-dir = true\n".encode()
        if exported:
            private[ENV_FILE] = os.fsencode("".join(f"export {n}={shlex.quote(v)}\n" for n, v in exported.items()))
        try:
            _write(self.ca_folder, shared)
            _write(folder, private)
            yield
        finally:
            if private:
                shutil.rmtree(folder, ignore_errors=True)


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write files that any user of the container can read, whatever the umask."""
    for name, content in files.items():
        path = folder / name
        if not path.is_file() or path.read_bytes() != content:
            write_atomically(path, content)
        path.chmod(0o644)
        folder.chmod(0o755)

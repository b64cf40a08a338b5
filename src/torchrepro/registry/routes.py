"""Find out how this host reaches a repository, from podman's and Docker's settings: mirrors, TLS and certificates."""

import os
import tomllib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from torchrepro.util.cache import read_json
from torchrepro.util.errors import UsageError
from torchrepro.util.web import is_loopback

_SYSTEM = Path("/etc/containers")
_DOCKER = Path("/etc/docker")


@dataclass(frozen=True)
class Route:
    """An address under which a repository can be asked for."""

    repository: str
    is_insecure: bool  # Any certificate will do, and so will plain HTTP.

    @property
    def host(self) -> str:
        return self.repository.partition("/")[0]

    def certificates(self, suffix: str) -> list[Path]:
        """List this host's files in the engines' certs.d folders."""
        folders = (folder / "certs.d" / self.host for folder in (_users_folder(), _SYSTEM, _DOCKER))
        return [file for folder in folders if os.access(folder, os.R_OK) for file in sorted(folder.glob(f"*{suffix}"))]


class _Mirror(msgspec.Struct, rename="kebab"):
    location: str
    insecure: bool = False
    pull_from_mirror: str = "all"


class _Registry(msgspec.Struct, rename="kebab"):
    prefix: str = ""
    location: str = ""
    insecure: bool = False
    blocked: bool = False
    mirror: list[_Mirror] = []
    mirror_by_digest_only: bool = False


class _RegistriesConf(msgspec.Struct):
    registry: list[_Registry] = []
    registries: dict[str, dict[str, list[str]]] = {}  # The older form.


class _DaemonJson(msgspec.Struct, rename="kebab"):
    insecure_registries: list[str] = []


def names_host(repository: str) -> bool:
    """Tell a full name from a short one, such as team/pytorch, which each engine completes in its own way."""
    first, slash, _ = repository.partition("/")
    return bool(slash) and (first == "localhost" or "." in first or ":" in first)


def routes(repository: str, for_pulling: bool) -> list[Route]:
    """List the routes to try, in order. As with podman, only pulls go to mirrors or to another `location`."""
    repository = repository if names_host(repository) else f"docker.io/{repository}"
    matches = ((_matched(prefix, repository), entry) for prefix, entry in _entries().items())
    prefix, entry = max((match for match in matches if match[0]), key=lambda m: len(m[0]), default=("", _Registry()))
    if entry.blocked:
        raise UsageError(f"registries.conf blocks {prefix}.", "Name another --registry.")
    places = [(repository, entry.insecure)]
    if for_pulling:
        rest = repository.removeprefix(prefix)
        mirrors = [] if entry.mirror_by_digest_only else entry.mirror
        places = [(one.location + rest, one.insecure) for one in mirrors if one.pull_from_mirror != "digest-only"]
        places.append(((entry.location or prefix) + rest, entry.insecure))
    return [Route(name, is_insecure or _is_insecure_for_docker(name)) for name, is_insecure in places]


def _matched(prefix: str, repository: str) -> str:
    """Return the start of the repository's name that a prefix covers. It is empty if there is none."""
    host = repository.partition("/")[0]
    if prefix.startswith("*."):
        return host if fnmatchcase(host, prefix) else ""
    return prefix if f"{repository}/".startswith(f"{prefix}/") else ""


def _is_insecure_for_docker(repository: str) -> bool:
    host = repository.partition("/")[0]
    daemon = read_json(_DOCKER / "daemon.json", _DaemonJson) or _DaemonJson()
    return is_loopback(host.partition(":")[0]) or host in daemon.insecure_registries


def _users_folder() -> Path:
    return Path.home() / ".config/containers"


def _entries() -> dict[str, _Registry]:
    """Read registries.conf and its drop-in files, by prefix. A later file wins."""
    own = _users_folder()
    folders = [own] if os.access(own / "registries.conf", os.R_OK) else [_SYSTEM, own]
    main = Path(os.environ.get("CONTAINERS_REGISTRIES_CONF") or folders[0] / "registries.conf")
    drop_ins = (folder / "registries.conf.d" for folder in folders)
    files = [main, *(file for one in drop_ins if os.access(one, os.R_OK) for file in sorted(one.glob("*.conf")))]
    entries = {}
    for file in (file for file in files if os.access(file, os.R_OK)):
        try:
            settings = msgspec.convert(tomllib.loads(file.read_text("utf-8-sig")), _RegistriesConf)
        except ValueError as error:
            raise UsageError(f"{file} is not a valid registries.conf: {error}.", "Correct it.") from None
        for name in settings.registries.get("insecure", {}).get("registries", ()):
            entries[name] = _Registry(insecure=True)
        entries |= {entry.prefix or entry.location: entry for entry in settings.registry}
    return entries

"""The releases of a package on the platform's indexes. They are fetched here, so no login reaches a container."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

from packaging.tags import Tag, compatible_tags, cpython_tags
from packaging.version import Version

from torchrepro.bisect.packages.environment import PythonEnvironment
from torchrepro.images.package_index import ABSENT, ABSENT_FROM_BUCKET, IndexFile, list_files
from torchrepro.images.wheel_index import index_address
from torchrepro.util.cache import file_sha256
from torchrepro.util.errors import InfraError, TorchreproError
from torchrepro.util.text import login_of
from torchrepro.util.web import Downloader, NotFound, is_url
from torchrepro.workspace.context import Context
from torchrepro.workspace.web import downloader

_MAX_WHEEL = 2**33
_OLD_MANYLINUX = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


class IndexFailed(InfraError):
    """An index could not be read. That ends the search for a release, and no other search."""


@dataclass(frozen=True)
class Release:
    """One version of a package, and the wheel of it that the bad image can install."""

    name: str
    version: str
    file: str
    sha256: str
    url: str = field(repr=False, compare=False)  # It may hold the login.


Releases = dict[Version, Release | None]  # None for one that was yanked, or has no wheel for this Python.


def public(version: str | Version) -> Version:
    """Drop what follows a + in a version. That is a hash or a variant, which has no order."""
    return Version(Version(str(version)).public)


def _platforms(python: PythonEnvironment) -> Iterator[str]:
    own = re.sub("[-.]", "_", python.platform)
    glibc = re.match(r"2\.(\d+)", python.glibc)
    if own.startswith("linux_") and glibc:
        for minor in range(int(glibc[1]), 4, -1):
            names = (f"manylinux_2_{minor}", _OLD_MANYLINUX.get(minor))
            yield from (own.replace("linux", name, 1) for name in names if name)
    yield own


def _tags(python: PythonEnvironment) -> list[Tag]:
    """List the tags of the wheels that this Python can install, the best first."""
    major, minor = map(int, python.python.split(".")[:2])
    platforms = list(_platforms(python))
    native = cpython_tags((major, minor), [python.abi], platforms)
    return [*native, *compatible_tags((major, minor), f"cp{major}{minor}", platforms)]


def releases_in(files: Iterable[IndexFile], name: str, python: PythonEnvironment) -> Releases:
    """Choose for each version of a package the wheel that suits this Python best."""
    ranks = {tag: rank for rank, tag in enumerate(_tags(python))}
    found: Releases = {}
    wheels: list[tuple[int, Release]] = []
    for file in files:
        found[public(file.version)] = None
        fitting = [ranks[tag] for tag in file.tags if tag in ranks]
        if fitting and not file.is_yanked and is_url(file.url) and python.suits(file.requires_python):
            wheels.append((min(fitting), Release(name, str(file.version), file.name, file.sha256, file.url)))
    for _, release in sorted(wheels, key=lambda wheel: wheel[0]):
        found[public(release.version)] = found[public(release.version)] or release
    return found


@dataclass(frozen=True)
class PackageIndex:
    context: Context

    @property
    def addresses(self) -> list[str]:
        """The indexes that the config names. With none, no index is contacted."""
        platform = self.context.config.platform
        return [address for address in (platform.pip_index, platform.wheel and index_address(self.context)) if address]

    @cached_property
    def _downloader(self) -> Downloader:
        return downloader(self.context, "Check the network, and the platform's pip_index.")

    def _with_login(self, url: str) -> str:
        """Add an index's login to a link, but only if the link leads to that index's own server."""
        for index in map(urlsplit, self.addresses):
            server = f"{index.scheme}://{index.netloc.rpartition('@')[2]}/"
            if login_of(index.netloc) and url.startswith(server):
                return f"{index.scheme}://{index.netloc}/{url.removeprefix(server)}"
        return url

    def releases(self, name: str, python: PythonEnvironment) -> Releases:
        """List a package's releases. Every index must answer, since a gap would move the first bad release."""
        files = []
        try:
            for index in self.addresses:
                absent = ABSENT if index == self.context.config.platform.pip_index else ABSENT_FROM_BUCKET
                files += list_files(self._downloader, index, name, absent)
        except TorchreproError as error:
            raise IndexFailed(error.cause, error.fix) from None
        return releases_in(files, name, python)

    def download(self, release: Release, folder: Path) -> Path | None:
        """Download a release's wheel and check its hash. Returns None if it is listed but not there."""
        wheel = folder / release.file
        try:
            self._downloader.save(self._with_login(release.url), wheel, _MAX_WHEEL)
        except NotFound:
            return None
        except TorchreproError as error:
            raise IndexFailed(error.cause, error.fix) from None
        if release.sha256 and file_sha256(wheel) != release.sha256.lower():
            raise IndexFailed(f"{release.file} does not have the hash that the index gives for it.")
        return wheel

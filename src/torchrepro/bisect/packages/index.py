"""The releases of a package on the platform's indexes. They are fetched here, so no login reaches a container."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

from packaging.tags import Tag, compatible_tags, cpython_tags
from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from torchrepro.bisect.packages.environment import PythonEnvironment
from torchrepro.images.wheel_index import index_address
from torchrepro.util.cache import file_sha256
from torchrepro.util.errors import InfraError, TorchreproError
from torchrepro.util.text import login_of
from torchrepro.util.web import Downloader, NotFound, is_url
from torchrepro.workspace.context import Context
from torchrepro.workspace.downloads import downloader

_MAX_PAGE, _MAX_WHEEL = 2**26, 2**33
_OLD_MANYLINUX = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


class IndexFailed(InfraError):
    """That ends the search for a release, and no other."""


@dataclass(frozen=True)
class Release:
    name: str
    version: str
    file: str
    sha256: str
    url: str = field(repr=False, compare=False)  # It may hold the login.


Releases = dict[Version, Release | None]  # None for one that was yanked, or has no wheel for this Python.


def public(version: str | Version) -> Version:
    """What follows a + is a hash or a variant, which has no order."""
    return Version(Version(str(version)).public)


class _Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.links: list[dict[str, str | None]] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            self.links.append(dict(attrs))


def _platforms(python: PythonEnvironment) -> Iterator[str]:
    own = re.sub("[-.]", "_", python.platform)
    if own.startswith("linux_") and (glibc := re.match(r"2\.(\d+)", python.glibc)):
        for minor in range(int(glibc[1]), 4, -1):
            names = (f"manylinux_2_{minor}", _OLD_MANYLINUX.get(minor))
            yield from (own.replace("linux", name, 1) for name in names if name)
    yield own


def _tags(python: PythonEnvironment) -> list[Tag]:
    """The wheels that it can install, the best first."""
    major, minor = map(int, python.python.split(".")[:2])
    platforms = list(_platforms(python))
    native = cpython_tags((major, minor), [python.abi], platforms)
    return [*native, *compatible_tags((major, minor), f"cp{major}{minor}", platforms)]


def releases_in(pages: Sequence[tuple[str, str]], name: str, python: PythonEnvironment) -> Releases:
    """`pages` are the address and text of the package's page on each index."""
    ranks = {tag: rank for rank, tag in enumerate(_tags(python))}
    found: Releases = {}
    wheels: list[tuple[int, Release]] = []
    for address, page in pages:
        for link in _Links(page).links:
            with suppress(ValueError):  # It is no release.
                url = urlsplit(urljoin(address, link.get("href") or ""))
                file = unquote(url.path).rpartition("/")[2]
                project, version, tags = _parsed(file)
                if project != name:
                    continue
                found[public(version)] = None
                is_usable = "data-yanked" not in link and python.suits(link.get("data-requires-python") or "")
                if is_usable and is_url(url.geturl()) and (fitting := [ranks[tag] for tag in tags if tag in ranks]):
                    sha256 = url.fragment.removeprefix("sha256=") if url.fragment.startswith("sha256=") else ""
                    wheels.append((min(fitting), Release(name, str(version), file, sha256, url.geturl())))
    for _, release in sorted(wheels, key=lambda wheel: wheel[0]):
        found[public(release.version)] = found[public(release.version)] or release
    return found


def _parsed(file: str) -> tuple[str, Version, frozenset[Tag]]:
    if not re.fullmatch(r"[\w.+!-]{1,200}", file):
        raise ValueError(file)
    if not file.endswith(".whl"):
        return *parse_sdist_filename(file), frozenset()
    project, version, _, tags = parse_wheel_filename(file)
    return project, version, tags


@dataclass(frozen=True)
class PackageIndex:
    context: Context

    @property
    def addresses(self) -> list[str]:
        """Only those of the config. Empty if it names none."""
        platform = self.context.config.platform
        return [address for address in (platform.pip_index, platform.wheel and index_address(self.context)) if address]

    @cached_property
    def _downloader(self) -> Downloader:
        return downloader(self.context, "Check the network, and the platform's pip_index.")

    def _with_login(self, url: str) -> str:
        """A link may be absolute. The login goes to its own server and no other."""
        for index in map(urlsplit, self.addresses):
            server = f"{index.scheme}://{index.netloc.rpartition('@')[2]}/"
            if login_of(index.netloc) and url.startswith(server):
                return f"{index.scheme}://{index.netloc}/{url.removeprefix(server)}"
        return url

    def releases(self, name: str, python: PythonEnvironment) -> Releases:
        """From all the indexes or from none, since a gap in the list would move the first bad release."""
        try:
            return releases_in([page for index in self.addresses if (page := self._page(index, name))], name, python)
        except TorchreproError as error:
            raise IndexFailed(error.cause, error.fix) from None

    def _page(self, index: str, name: str) -> tuple[str, str] | None:
        # An index of wheels may be a storage bucket, which forbids what it does not have.
        absent = (404,) if index == self.context.config.platform.pip_index else (403, 404)
        with self._downloader.get(f"{index.rstrip('/')}/{name}/") as response:
            if response.status_code in absent:
                return None
            return response.url, b"".join(self._downloader.body(response, _MAX_PAGE)).decode(errors="replace")

    def download(self, release: Release, folder: Path) -> Path | None:
        """None if it is listed and not there."""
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

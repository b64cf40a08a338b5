"""Read the files that a package index lists for a project, in either form of the simple API (PEP 503 and 691).

pypi-simple parses the pages, and is imported late because it loads pydantic. Our own client fetches them, since
pypi-simple's has no limit on a page's size, and its errors quote the index's login.
"""

import json
import re
import warnings
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING
from urllib.parse import unquote, urljoin, urlsplit

from torchrepro.util.errors import InfraError
from torchrepro.util.web import Downloader, shown_url

if TYPE_CHECKING:
    from packaging.tags import Tag
    from packaging.version import Version
    from pypi_simple import DistributionPackage

# The statuses by which an index says that it lacks a project. A storage bucket forbids what it does not have.
ABSENT, ABSENT_FROM_BUCKET = (404,), (403, 404)
_MAX_PAGE = 2**26
_MAX_NAME = 200
_JSON = "application/vnd.pypi.simple.v1+json"


@dataclass(frozen=True)
class IndexFile:
    """A wheel or an sdist that an index lists."""

    name: str  # Safe to use as a file's name.
    version: "Version"
    tags: frozenset["Tag"]  # Empty for an sdist.
    sha256: str  # Empty if the index gives none.
    requires_python: str
    is_yanked: bool
    url: str = field(repr=False)  # It may hold the index's login.


def _page_url(index: str, project: str) -> str:
    from packaging.utils import canonicalize_name

    return f"{index.rstrip('/')}/{canonicalize_name(project)}/"


def lacks_project(downloader: Downloader, index: str, project: str) -> bool:
    with downloader.get(_page_url(index, project)) as response:
        return response.status_code in ABSENT_FROM_BUCKET


def list_files(downloader: Downloader, index: str, project: str, absent: Collection[int]) -> list[IndexFile]:
    """Fetch the project's page, and return its files. There are none if the status is one of `absent`."""
    with downloader.get(_page_url(index, project)) as response:
        if response.status_code in absent:
            return []
        page = b"".join(downloader.body(response, _MAX_PAGE)).decode(errors="replace")
    try:
        return files_in(page, response.url, project, response.headers.get("content-type", "").startswith(_JSON))
    except (ValueError, RecursionError):
        raise InfraError(f"{shown_url(response.url)} is not a page of a package index.", downloader.fix) from None


def files_in(page: str, url: str, project: str, is_json: bool = False) -> list[IndexFile]:
    """Parse the page at `url`. Links to anything but the project's own wheels and sdists are left out."""
    # The libraries warn of things that do not matter here: a newer minor version of the API, or no soupsieve.
    with warnings.catch_warnings(action="ignore"):
        from pypi_simple import ProjectPage, UnsupportedRepoVersionError

        try:
            packages = ProjectPage.from_json_data(json.loads(page), url).packages if is_json else _linked(page, url)
        except UnsupportedRepoVersionError as error:
            raise ValueError(error) from None
    files = []
    for package in packages:
        with suppress(ValueError):
            files.append(_as_file(package, project))
    return files


def _linked(page: str, url: str) -> list["DistributionPackage"]:
    """Read an HTML page link by link, so that one malformed link does not hide the others."""
    from pypi_simple import DistributionPackage, RepositoryPage

    packages = []
    for link in RepositoryPage.from_html(page).links:
        with suppress(ValueError):
            address = urljoin(url, link.url)
            # As for pip, the address names the file. Some servers cut the link's text short.
            name = unquote(urlsplit(address).path).rpartition("/")[2]
            packages.append(DistributionPackage.from_link(replace(link, url=address, text=name)))
    return packages


def _as_file(package: "DistributionPackage", project: str) -> IndexFile:
    """Describe a listed file. Raises ValueError unless it is a wheel or an sdist of the project."""
    from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename

    name = package.filename
    if not re.fullmatch(rf"[\w.+!-]{{1,{_MAX_NAME}}}", name):
        raise ValueError(name)
    tags: frozenset[Tag] = frozenset()
    if name.endswith(".whl"):
        owner, version, _, tags = parse_wheel_filename(name)
    else:
        owner, version = parse_sdist_filename(name)
    if owner != canonicalize_name(project):
        raise ValueError(name)
    sha256, python = package.digests.get("sha256", ""), package.requires_python or ""
    return IndexFile(name, version, tags, sha256, python, package.is_yanked, package.url)

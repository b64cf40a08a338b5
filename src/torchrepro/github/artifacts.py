"""Fetch the artifacts of a GitHub Actions run."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urljoin, urlsplit

import msgspec

from torchrepro.config.services import load_services
from torchrepro.model import bundle
from torchrepro.util.cache import ensure_folder
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.text import first_line
from torchrepro.util.web import Downloader, shown_url
from torchrepro.workspace.context import Context
from torchrepro.workspace.downloads import downloader

if TYPE_CHECKING:
    from requests import Response

_RUN_PATH = re.compile(r"/(\w[\w.-]*/[\w.-]+)/actions/runs/([0-9]+)(?:/.*)?")
_MAX_PAGES = 30
_MAX_LISTING = 2**22


class _Artifact(msgspec.Struct):
    id: int
    name: str
    expired: bool = False
    size_in_bytes: int = 0


class _Listing(msgspec.Struct):
    artifacts: list[_Artifact]


def download(context: Context, url: str, pattern: str, otherwise: str) -> list[tuple[Path, str]]:
    """Each artifact that `pattern` fits, unpacked, with words that name it. `otherwise` is the way round GitHub."""
    github = load_services(context.options.config_dir).github
    api, server = os.environ.get("GITHUB_API_URL") or github.api, os.environ.get("GITHUB_SERVER_URL") or github.server
    if url.isdigit():
        if not (repository := os.environ.get("GITHUB_REPOSITORY")):
            raise UsageError(f"Run {url} could be of any repository.", "Give its URL, or set GITHUB_REPOSITORY.")
        url = f"{server}/{repository}/actions/runs/{url}"
    parts = urlsplit(url)
    match = _RUN_PATH.fullmatch(parts.path)
    if match is None or parts.netloc not in {urlsplit(known).netloc for known in (api, server)}:
        form = f"{github.server}/OWNER/REPO/actions/runs/ID"
        fix = f"It looks like {form}. For another server, set GITHUB_SERVER_URL and GITHUB_API_URL."
        raise UsageError(f"{shown_url(url)} is not the address of a GitHub Actions run.", fix)
    token = (os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN") or "").strip()
    if not re.fullmatch(r"[!-~]+", token):
        raise UsageError(
            "GitHub gives artifacts only to a token, even in a public repository.", f"Set GITHUB_TOKEN. {otherwise}"
        )
    base = f"{api.rstrip('/')}/repos/{match[1]}/actions"
    client = _Client(downloader(context, f"Check the network. {otherwise}"), base, token, otherwise)
    # The list has those of every attempt, and the highest id of a name is the newest.
    newest = {found.name: found for found in sorted(client.artifacts(match[2]), key=lambda found: found.id)}
    artifacts = [found for found in newest.values() if fnmatchcase(found.name, pattern)]
    if not artifacts:
        raise UsageError(f"{shown_url(url)} has no artifact whose name fits '{pattern}'.", otherwise)
    return [_unpacked(context, client, artifact) for artifact in artifacts]


def _unpacked(context: Context, client: "_Client", artifact: _Artifact) -> tuple[Path, str]:
    name = f"The artifact {first_line(artifact.name)}"
    folder = context.home.cache / "fetched" / f"artifact-{urlsplit(client.base).hostname}-{artifact.id}"

    def fetch(draft: Path) -> None:
        if artifact.expired:
            raise UsageError(f"{name} has expired.", client.otherwise)
        if artifact.size_in_bytes > bundle.MAX_ZIP_BYTES:
            raise UsageError(f"{name} is larger than the limit of 1 GiB.", client.otherwise)
        archive = context.lease.scratch / f"{artifact.id}.zip"
        context.progress.say(f"Downloading {first_line(artifact.name)}")
        client.download(artifact, archive)
        bundle.unpack(archive, draft, name)

    ensure_folder(folder, fetch)
    return folder, name


class _Client:
    def __init__(self, downloader: Downloader, base: str, token: str, otherwise: str) -> None:
        self.base, self.otherwise = base, otherwise
        self._downloader = downloader
        self._headers = {"Authorization": f"Bearer {token}", "Accept": "application/vnd.github+json"}

    @contextmanager
    def _get(self, path: str, follow: bool = True) -> Iterator["Response"]:
        with self._downloader.get(self.base + path, self._headers, follow) as response:
            headers, status = response.headers, response.status_code
            asks_to_wait = "retry-after" in headers or headers.get("x-ratelimit-remaining") == "0"
            if status == 429 or (status == 403 and asks_to_wait):
                raise InfraError("GitHub's rate limit is used up.", f"Try again later. {self.otherwise}")
            if status in (401, 403):
                fix = "Set GITHUB_TOKEN to one that can read Actions."
                raise UsageError(f"GitHub refused the token ({status}).", fix)
            if status == 404:
                raise UsageError("GitHub has no such run, or the token cannot see it.", "Check the address.")
            if status == 410:
                raise UsageError("The run's artifact has expired.", self.otherwise)
            yield response

    def artifacts(self, run_id: str) -> Iterator[_Artifact]:
        for page in range(1, _MAX_PAGES + 1):
            with self._get(f"/runs/{run_id}/artifacts?per_page=100&page={page}") as response:
                listing = b"".join(self._downloader.body(response, _MAX_LISTING))
            try:
                yield from msgspec.json.decode(listing, type=_Listing).artifacts
            except ValueError:
                raise InfraError("GitHub's list of artifacts is not readable.", self.otherwise) from None
            if "next" not in response.links:
                return

    def download(self, artifact: _Artifact, file: Path) -> None:
        with self._get(f"/artifacts/{artifact.id}/zip", follow=False) as response:
            if response.is_redirect:  # To storage, which must not see the token.
                self._downloader.save(urljoin(response.url, response.headers["location"]), file, bundle.MAX_ZIP_BYTES)
            else:
                with file.open("wb") as output:
                    output.writelines(self._downloader.body(response, bundle.MAX_ZIP_BYTES))

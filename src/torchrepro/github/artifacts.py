"""Fetch the artifacts of a GitHub Actions run."""

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from torchrepro.github.client import GitHub, NoToken, Refused, api_url, server_url
from torchrepro.model import bundle
from torchrepro.util.cache import ensure_folder
from torchrepro.util.errors import TorchreproError, UsageError
from torchrepro.util.text import first_line
from torchrepro.util.web import shown_url
from torchrepro.workspace.context import Context

_RUN_PATH = re.compile(r"/(\w[\w.-]*/[\w.-]+)/actions/runs/([0-9]+)(?:/.*)?")


class _Artifact(msgspec.Struct):
    id: int
    name: str
    expired: bool = False
    size_in_bytes: int = 0


class _Listing(msgspec.Struct):
    artifacts: list[_Artifact]


def download(context: Context, run: str, pattern: str, otherwise: str) -> list[tuple[Path, str]]:
    """Download and unpack the artifacts whose names fit `pattern`. Returns each one's folder and its name for messages.

    `run` is the URL or the number of an Actions run. `otherwise` tells the user how to do without GitHub.
    """
    api = api_url(context.options.config_dir)
    url, repository, run_id = _parse_run(run, api, server_url(context.options.config_dir))
    try:
        github = GitHub(context.web, api, otherwise, follows_moves=True)
    except NoToken:
        cause = "GitHub gives artifacts only to a token, even in a public repository."
        raise UsageError(cause, f"Set GITHUB_TOKEN. {otherwise}") from None
    try:
        artifacts = [found for found in _newest(github, repository, run_id) if fnmatchcase(found.name, pattern)]
        if not artifacts:
            raise UsageError(f"{shown_url(url)} has no artifact whose name matches '{pattern}'.", otherwise)
        return [_unpack(context, github, repository, artifact, otherwise) for artifact in artifacts]
    except Refused as refused:
        raise _explained(refused, otherwise) from None


def _parse_run(run: str, api: str, server: str) -> tuple[str, str, str]:
    """Return the run's URL, its repository and its number."""
    url = run
    if run.isdigit():
        repository = os.environ.get("GITHUB_REPOSITORY")
        if not repository:
            raise UsageError(f"Run {run} could be of any repository.", "Give its URL, or set GITHUB_REPOSITORY.")
        url = f"{server}/{repository}/actions/runs/{run}"
    parts = urlsplit(url)
    match = _RUN_PATH.fullmatch(parts.path)
    if match is None or parts.netloc not in (urlsplit(api).netloc, urlsplit(server).netloc):
        form = f"{shown_url(server)}/OWNER/REPO/actions/runs/ID"
        fix = f"It looks like {form}. For another server, set GITHUB_SERVER_URL and GITHUB_API_URL."
        raise UsageError(f"{shown_url(url)} is not the address of a GitHub Actions run.", fix)
    return url, match[1], match[2]


def _newest(github: GitHub, repository: str, run_id: str) -> list[_Artifact]:
    """List the newest artifact of each name. GitHub lists those of every attempt, and later ones have higher ids."""
    pages = github.pages(f"/repos/{repository}/actions/runs/{run_id}/artifacts", _Listing)
    listed = [artifact for page in pages for artifact in page.artifacts]
    by_name = {artifact.name: artifact for artifact in sorted(listed, key=lambda artifact: artifact.id)}
    return list(by_name.values())


def _unpack(context: Context, github: GitHub, repository: str, artifact: _Artifact, otherwise: str) -> tuple[Path, str]:
    name = f"The artifact {first_line(artifact.name)}"
    folder = context.home.cache / "fetched" / f"artifact-{urlsplit(github.api).hostname}-{artifact.id}"

    def fetch(draft: Path) -> None:
        if artifact.expired:
            raise UsageError(f"{name} has expired.", otherwise)
        if artifact.size_in_bytes > bundle.MAX_ZIP_BYTES:
            raise UsageError(f"{name} is larger than the limit of 1 GiB.", otherwise)
        archive = context.lease.scratch / f"{artifact.id}.zip"
        context.progress.say(f"Downloading {first_line(artifact.name)}")
        github.download(f"/repos/{repository}/actions/artifacts/{artifact.id}/zip", archive, bundle.MAX_ZIP_BYTES)
        bundle.unpack(archive, draft, name)

    ensure_folder(folder, fetch)
    return folder, name


def _explained(refused: Refused, otherwise: str) -> TorchreproError:
    """Turn a refusal into a usage error where the user's request or token is at fault."""
    if refused.status in (401, 403):
        fix = "Set GITHUB_TOKEN to one that can read Actions."
        return UsageError(f"GitHub refused the token ({refused.status}).", fix)
    if refused.status == 404:
        return UsageError("GitHub has no such run, or the token cannot see it.", "Check the address.")
    if refused.status == 410:
        return UsageError("The run's artifact has expired.", otherwise)
    return refused

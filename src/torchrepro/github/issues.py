"""The issues of one repository, through GitHub's REST API."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlencode, urlsplit

import msgspec
from requests import RequestException, Response

from torchrepro.config.services import load_services
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.text import first_line
from torchrepro.util.web import is_loopback, session, shown_url

T = TypeVar("T")

_TIMEOUT = 30
_MAX_PAGES = 100
_LONGEST_WAIT = 90
_BETWEEN_WRITES = 1.0  # GitHub asks for it, to stay under its secondary rate limit.
_FIXES = {
    401: "Check that GITHUB_TOKEN has not expired.",
    403: "Give the token write access to issues: in a workflow, `permissions: issues: write`.",
    404: "Check the repository's name, and that the token may see it.",
    410: "Turn on issues in the repository's settings.",
}


class _Author(msgspec.Struct):
    type: str = ""


class Issue(msgspec.Struct):
    number: int
    state: str
    html_url: str = ""
    body: str | None = None
    user: _Author | None = None
    author_association: str = ""
    pull_request: dict[str, object] | None = None

    @property
    def is_from_inside(self) -> bool:
        """Anyone can open an issue in a public repository, and write in it what we do."""
        is_bot = self.user is not None and self.user.type == "Bot"
        return is_bot or self.author_association in ("OWNER", "MEMBER", "COLLABORATOR")


class _Refusal(msgspec.Struct):
    message: str = ""


class IssueClient:
    def __init__(self, repository: str, config_dir: Path | None) -> None:
        self._api = (os.environ.get("GITHUB_API_URL") or load_services(config_dir).github.api).rstrip("/")
        token = (os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN") or "").strip()
        if not re.fullmatch(r"[!-~]+", token):
            raise UsageError("--file-issues needs a token.", "Set GITHUB_TOKEN to one that may write issues.")
        if not _is_private(self._api):
            raise UsageError("The token would travel in the clear.", "Set GITHUB_API_URL to an https:// address.")
        self._url, self._last_write = f"{self._api}/repos/{repository}/issues", -_BETWEEN_WRITES
        self._session = session()
        self._session.headers.update({"Accept": "application/vnd.github+json", "Authorization": f"Bearer {token}"})
        self._session.auth = lambda request: request  # Or a login in ~/.netrc would take the token's place.

    def issues(self, **query: str) -> Iterator[Issue]:
        """All of them or an error, since one that is missed would be filed again. Oldest first, so pages hold still."""
        url = f"{self._url}?{urlencode(query | {'sort': 'created', 'direction': 'asc', 'per_page': '100'})}"
        for _ in range(_MAX_PAGES):
            answer = self._ask("GET", url)
            yield from (issue for issue in _decoded(answer, list[Issue]) if issue.pull_request is None)
            if not (url := answer.links.get("next", {}).get("url", "")):
                return
            if not url.startswith(f"{self._api}/"):
                raise InfraError(f"GitHub's next page is elsewhere, at {shown_url(url)}.", "Check GITHUB_API_URL.")
        raise InfraError(f"The repository lists over {_MAX_PAGES * 100:,} issues.", "Name one with fewer.")

    def read(self, number: int) -> Issue:
        return _decoded(self._ask("GET", f"{self._url}/{number}"), Issue)

    def write(self, number: int | None, **fields: object) -> Issue:
        """With no number, a new one."""
        time.sleep(max(self._last_write + _BETWEEN_WRITES - time.monotonic(), 0))
        answer = self._ask("PATCH", f"{self._url}/{number}", fields) if number else self._ask("POST", self._url, fields)
        self._last_write = time.monotonic()
        return _decoded(answer, Issue)

    def _ask(self, method: str, url: str, fields: Mapping[str, object] | None = None) -> Response:
        """A write is sent again only after a rate limit. After any other error it may have been made."""
        for tries_left in (2, 1, 0):
            try:
                # A repository that has moved could lead anywhere, upstream too.
                answer = self._session.request(method, url, json=fields, timeout=_TIMEOUT, allow_redirects=False)
            except RequestException as error:
                raise InfraError(f"Cannot reach {shown_url(url)} ({type(error).__name__}).", "Try again.") from None
            if (wait := _wait_for(answer)) is None:
                break
            if wait > _LONGEST_WAIT or not tries_left:
                raise InfraError("GitHub's rate limit is used up.", f"Try again in {wait // 60 + 1:.0f} min.")
            time.sleep(wait)
        if answer.status_code not in (200, 201):
            fix = "Name the repository as it is called now." if answer.is_redirect else "Try again."
            cause = f"GitHub answered {method} {shown_url(url)} with {answer.status_code}. {_message(answer)}"
            raise InfraError(cause.strip(), _FIXES.get(answer.status_code, fix))
        return answer


def _is_private(api: str) -> bool:
    try:
        parts = urlsplit(api)
        return parts.scheme == "https" or (parts.scheme == "http" and is_loopback(parts.hostname or ""))
    except ValueError:
        return False


def _wait_for(answer: Response) -> float | None:
    """In seconds. None unless it is a rate limit, which shares its 403 with a lack of permission."""
    if answer.status_code not in (403, 429):
        return None
    after, reset = (answer.headers.get(name, "") for name in ("retry-after", "x-ratelimit-reset"))
    if after.isdecimal():
        return float(after)
    if answer.headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        return max(float(reset) - time.time(), 0) + 1
    return 60 if answer.status_code == 429 or "rate limit" in _message(answer) else None


def _message(answer: Response) -> str:
    try:
        return first_line(msgspec.json.decode(answer.content, type=_Refusal).message)
    except ValueError:
        return ""


def _decoded(answer: Response, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(answer.content, type=kind)
    except (ValueError, RecursionError):
        raise InfraError(f"{shown_url(answer.url)} did not answer as GitHub does.", "Check GITHUB_API_URL.") from None

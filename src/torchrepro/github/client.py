"""The client of GitHub's REST API: its address, the token, paging, rate limits and errors.

The token goes only to the API's own address, and never in the clear. A write is sent again only after a rate limit,
since after any other error it may have been made.
"""

import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urlencode, urljoin

import msgspec

from torchrepro.config.services import load_services
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.text import first_line
from torchrepro.util.web import Downloader, NoAnswer, Web, can_carry_secrets, shown_url

if TYPE_CHECKING:
    from requests import Response

T = TypeVar("T")

_TIMEOUT = 60
_TRIES = 3
_PAGE_SIZE, _MAX_PAGES = 100, 100
_MAX_DOCUMENT = 2**26
_LONGEST_WAIT = 90
_BETWEEN_WRITES = 1.0  # GitHub asks for it, to stay under its secondary rate limit.
_FIXES = {
    401: "Check that GITHUB_TOKEN has not expired.",
    403: "Check the token's permissions.",
    404: "Check the repository's name, and that the token may see it.",
}


class NoToken(UsageError):
    """Neither GITHUB_TOKEN nor GH_TOKEN holds a token."""


class Refused(InfraError):
    """GitHub answered with an error other than a rate limit. A caller may know a better fix for the status."""

    def __init__(self, status: int, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.status = status


class _Error(msgspec.Struct):
    message: str = ""


def api_url(config_dir: Path | None) -> str:
    return (os.environ.get("GITHUB_API_URL") or load_services(config_dir).github.api).rstrip("/")


def server_url(config_dir: Path | None) -> str:
    """Return the address of GitHub's web pages."""
    return os.environ.get("GITHUB_SERVER_URL") or load_services(config_dir).github.server


class GitHub:
    """Requests to the API, by paths such as /repos/OWNER/REPO/issues.

    A repository that was renamed redirects, and could lead anywhere, upstream too. So that is an error, unless
    `follows_moves` allows it for reads.
    """

    def __init__(self, web: Web, api: str, advice: str = "", follows_moves: bool = False) -> None:
        """Read the token. `advice` tells how to do without GitHub, and is shown when that is unavailable."""
        self._token = (os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN") or "").strip()
        if not re.fullmatch(r"[!-~]+", self._token):
            raise NoToken("GitHub's API needs a token.", "Set GITHUB_TOKEN.")
        if not can_carry_secrets(api):
            raise UsageError("The token would travel in the clear.", "Set GITHUB_API_URL to an https:// address.")
        self.api = api
        self._web, self._advice, self._follows_moves = web, advice, follows_moves
        self._downloader = Downloader(f"Check the network. {advice}".strip(), web)
        self._last_write = -math.inf

    def get(self, path: str, kind: type[T]) -> T:
        with self._request("GET", self.api + path) as response:
            return self._decode(response, kind)

    def pages(self, path: str, kind: type[T], query: Mapping[str, str] | None = None) -> Iterator[T]:
        """Yield every page of a list. It raises if it cannot reach the end, so a part never passes for the whole."""
        url = f"{self.api}{path}?{urlencode({**(query or {}), 'per_page': _PAGE_SIZE})}"
        for _ in range(_MAX_PAGES):
            with self._request("GET", url) as response:
                page = self._decode(response, kind)
            yield page
            if "next" not in response.links:
                return
            url = response.links["next"]["url"]
            if not self._is_api(url):
                raise InfraError(f"GitHub's next page is elsewhere, at {shown_url(url)}.", "Check GITHUB_API_URL.")
        raise InfraError(f"GitHub lists over {_MAX_PAGES * _PAGE_SIZE:,} items at {path}.", "Name one with fewer.")

    def write(self, method: str, path: str, fields: Mapping[str, object], kind: type[T]) -> T:
        """Send a POST or a PATCH, and return what GitHub made of it."""
        time.sleep(max(self._last_write + _BETWEEN_WRITES - time.monotonic(), 0))
        with self._request(method, self.api + path, fields) as response:
            self._last_write = time.monotonic()
            return self._decode(response, kind)

    def download(self, path: str, file: Path, limit: int) -> None:
        """Save a file. GitHub redirects to its storage, which is asked without the token."""
        with self._request("GET", self.api + path, accepts_redirect=True) as response:
            if response.is_redirect:
                self._downloader.save(_target(response), file, limit)
                return
            with file.open("wb") as output:
                output.writelines(self._downloader.body(response, limit))

    def _is_api(self, url: str) -> bool:
        return url.startswith(f"{self.api}/")

    @contextmanager
    def _request(
        self, method: str, url: str, fields: Mapping[str, object] | None = None, accepts_redirect: bool = False
    ) -> Iterator["Response"]:
        """Yield a successful response, after waiting out short rate limits."""
        headers = {"Accept": "application/vnd.github+json"}
        try:
            for tries_left in reversed(range(_TRIES)):
                call = self._web.call(method, url, timeout=_TIMEOUT, token=self._token, json=fields, headers=headers)
                with call as response:
                    if method == "GET" and tries_left and self._is_move_to_follow(response):
                        url = _target(response)
                    elif response.status_code in (200, 201) or (accepts_redirect and response.is_redirect):
                        yield response
                        return
                    else:
                        time.sleep(self._wait_or_raise(method, response, tries_left))
        except NoAnswer as error:
            raise InfraError(f"Cannot reach {shown_url(url)} ({error}).", self._downloader.fix) from None

    def _is_move_to_follow(self, response: "Response") -> bool:
        # A move is a 301. A 302 leads to a file's storage.
        is_move = response.status_code == 301 and response.is_redirect
        return self._follows_moves and is_move and self._is_api(_target(response))

    def _wait_or_raise(self, method: str, response: "Response", tries_left: int) -> float:
        """Return the seconds to wait if the error is a rate limit that ends soon. Raise for any other."""
        wait = _rate_limit_wait(response)
        if wait is None:
            status = response.status_code
            cause = f"GitHub answered {method} {shown_url(response.url)} with {status}. {_message(response)}"
            fix = "Name the repository as it is called now." if response.is_redirect else f"Try again. {self._advice}"
            raise Refused(status, cause.strip(), _FIXES.get(status, fix.strip()))
        if wait > _LONGEST_WAIT or not tries_left:
            when = "later" if math.isinf(wait) else f"in {wait // 60 + 1:.0f} min"
            raise InfraError("GitHub's rate limit is used up.", f"Try again {when}. {self._advice}".strip())
        return wait

    def _decode(self, response: "Response", kind: type[T]) -> T:
        content = b"".join(self._downloader.body(response, _MAX_DOCUMENT))
        try:
            return msgspec.json.decode(content, type=kind)
        except (ValueError, RecursionError):
            cause = f"{shown_url(response.url)} did not answer as GitHub does."
            raise InfraError(cause, "Check GITHUB_API_URL.") from None


def _target(redirect: "Response") -> str:
    return urljoin(redirect.url, redirect.headers["location"])


def _rate_limit_wait(response: "Response") -> float | None:
    """Return the seconds until a rate limit ends, or None for another error. A lack of permission is a 403 too."""
    if response.status_code not in (403, 429):
        return None
    headers = response.headers
    if headers.get("retry-after", "").isdecimal():
        return float(headers["retry-after"])
    if headers.get("x-ratelimit-remaining") == "0":
        reset = headers.get("x-ratelimit-reset", "")
        return max(float(reset) - time.time(), 0) + 1 if reset.isdecimal() else math.inf
    if response.status_code == 429 or "retry-after" in headers or "rate limit" in _message(response):
        return 60
    return None


def _message(response: "Response") -> str:
    try:
        return first_line(msgspec.json.decode(response.content, type=_Error).message)
    except (ValueError, RecursionError):
        return ""

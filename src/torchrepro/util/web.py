"""HTTP with retries and limits. requests is imported late, as it takes a tenth of a second to load."""

import ipaddress
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

import torchrepro
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.text import without_credentials
from torchrepro.util.units import show_size

if TYPE_CHECKING:
    from requests import Response, Session

_TIMEOUT = 60


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class NotFound(InfraError):
    """The server says that it has no such thing."""


def is_url(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def shown_url(url: str) -> str:
    """For text that is one URL, in which a space or a quote does not end it."""
    return unquote(without_credentials(quote(url, safe=":/@?")))


def session() -> "Session":
    """Retries only requests that are safe to repeat."""
    from requests import Session
    from requests.adapters import HTTPAdapter
    from urllib3.util import Retry

    logging.getLogger("urllib3").setLevel(logging.ERROR)  # It logs each retry with its query, and nox shows that.
    retry = Retry(3, backoff_factor=0.3, status_forcelist=(500, 502, 503, 504), respect_retry_after_header=False)
    client = Session()
    client.headers["User-Agent"] = f"torchrepro/{torchrepro.__version__}"
    for scheme in ("http://", "https://"):
        client.mount(scheme, HTTPAdapter(max_retries=retry))
    return client


@dataclass(frozen=True)
class Downloader:
    fix: str  # What the user can do when a download fails.
    ca_bundle: Path | None = None

    @cached_property
    def _session(self) -> "Session":
        return session()

    @contextmanager
    def get(self, url: str, headers: Mapping[str, str] | None = None, follow: bool = True) -> Iterator["Response"]:
        """A response of any status, whose body is to be read inside the block."""
        from requests import RequestException

        verify = str(self.ca_bundle) if self.ca_bundle else True
        try:
            with self._session.get(
                url, headers=headers, timeout=_TIMEOUT, stream=True, verify=verify, allow_redirects=follow
            ) as response:
                yield response
        except RequestException as error:  # Its own text holds the whole address.
            raise InfraError(f"Cannot fetch {shown_url(url)} ({type(error).__name__}).", self.fix) from None

    def body(self, response: "Response", limit: int) -> Iterator[bytes]:
        """All of it or an error, so that a part is never taken for the whole."""
        shown, size = shown_url(response.url), 0
        if not response.ok:
            error = NotFound if response.status_code == 404 else InfraError
            raise error(f"Cannot fetch {shown} (status {response.status_code}).", self.fix)
        for chunk in response.iter_content(2**16):
            size += len(chunk)
            if size > limit:
                raise UsageError(f"{shown} is larger than the limit of {show_size(limit)}.", self.fix)
            yield chunk

    def read(self, url: str, limit: int) -> bytes:
        with self.get(url) as response:
            return b"".join(self.body(response, limit))

    def save(self, url: str, file: Path, limit: int) -> None:
        with self.get(url) as response, file.open("wb") as output:
            output.writelines(self.body(response, limit))

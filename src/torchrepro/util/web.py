"""The HTTP client behind every request that torchrepro makes itself, and the TLS settings that SMTP shares.

- TLS trusts the platform's `ca_bundle` and the usual authorities too, since a bundle for a private index need not
  know GitHub's. The usual ones are the system's (or SSL_CERT_FILE) and requests' own (or REQUESTS_CA_BUNDLE).
- The host's proxy variables apply to every address but loopback.
- No error or log line holds a login, a query or a token.

Engines and git make their own requests, with their own settings. requests is imported late, as it takes a tenth of a
second to load.
"""

import ipaddress
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote, urlsplit

import torchrepro
from torchrepro.util.errors import InfraError, TorchreproError, UsageError
from torchrepro.util.text import without_credentials
from torchrepro.util.units import show_size

if TYPE_CHECKING:
    from ssl import SSLContext

    from requests import PreparedRequest, Response, Session

_DOWNLOAD_TIMEOUT = 60
_PASSING_FAULTS = (500, 502, 503, 504)


class NotFound(InfraError):
    """The server answered 404."""


class NoAnswer(Exception):
    """A request failed without a whole answer. Its text is only the kind of failure, such as ConnectionRefusedError."""

    def __init__(self, error: Exception) -> None:
        from requests import ConnectionError, Timeout

        super().__init__(_kind_of(error))
        self.is_network_fault = isinstance(error, ConnectionError | Timeout)  # Otherwise another try cannot help.


def _kind_of(error: BaseException) -> str:
    """Name the system error behind one of requests. The text of either may quote the whole address."""
    from ssl import SSLCertVerificationError

    from requests.exceptions import ProxyError

    chain: list[BaseException] = []
    link: BaseException | None = error
    while link and not isinstance(link, TorchreproError):  # One of ours is what the request was sent to report.
        chain.append(link)
        wrapped = next((argument for argument in link.args if isinstance(argument, BaseException)), None)
        link = link.__cause__ or link.__context__ or wrapped
    if any(isinstance(link, SSLCertVerificationError) for link in chain):
        return "its certificate is not trusted: see the platform's ca_bundle"
    if isinstance(error, ProxyError):
        return "ProxyError"
    system_errors = [link for link in chain if isinstance(link, OSError)]
    return type(system_errors[-1] if system_errors else error).__name__


def is_url(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def can_carry_secrets(url: str) -> bool:
    """Tell whether a request to this URL is encrypted, or never leaves the host."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    if not parts.hostname:
        return False
    return parts.scheme == "https" or (parts.scheme == "http" and is_loopback(parts.hostname))


def shown_url(url: str) -> str:
    """Drop a URL's login and query. Unlike `without_credentials`, it copes with a space or a quote inside them."""
    return unquote(without_credentials(quote(url, safe=":/@?")))


@dataclass(frozen=True)
class Web:
    """An HTTP client. Responses come with any status, and their bodies are to be read inside the `with` block."""

    ca_bundle: Path | None = None

    def tls_context(self) -> "SSLContext":
        """Make TLS settings that trust the system's authorities and the bundle."""
        import ssl

        context = ssl.create_default_context()
        if self.ca_bundle:
            context.load_verify_locations(self.ca_bundle)
        return context

    @contextmanager
    def get(self, url: str) -> Iterator["Response"]:
        """Fetch a URL, following redirects. A login in the URL or in ~/.netrc goes only to its own server."""
        with self._request("GET", url, timeout=_DOWNLOAD_TIMEOUT) as response:
            yield response

    @contextmanager
    def call(
        self,
        method: str,
        url: str,
        *,
        timeout: float | tuple[float, float],
        token: str | None = None,
        json: object = None,
        headers: Mapping[str, str] | None = None,
    ) -> Iterator["Response"]:
        """Call an API. No redirect is followed, so the token and the body reach this URL alone."""

        def authorize(request: "PreparedRequest") -> "PreparedRequest":  # It also keeps requests from ~/.netrc.
            if token:
                request.headers["Authorization"] = f"Bearer {token}"
            return request

        options = {"timeout": timeout, "json": json, "headers": headers, "auth": authorize}
        with self._request(method, url, allow_redirects=False, **options) as response:
            yield response

    @contextmanager
    def _request(self, method: str, url: str, **options: Any) -> Iterator["Response"]:
        from requests import RequestException

        session = self._reading if method == "GET" else self._writing
        try:
            response = session.request(method, url, stream=True, **options)
        except (OSError, ValueError) as error:
            raise NoAnswer(error) from None
        try:
            with response:
                yield response
        except RequestException as error:
            raise NoAnswer(error) from None

    @cached_property
    def _reading(self) -> "Session":
        return self._session(lambda: self._tls, total=3, backoff_factor=0.3, status_forcelist=_PASSING_FAULTS)

    @cached_property
    def _writing(self) -> "Session":
        """A session that tries again only if it could not connect. After any other error the write may have arrived."""
        return self._session(lambda: self._tls, total=1, read=False, status=0, other=0)

    @cached_property
    def _tls(self) -> "SSLContext":
        return self.tls_context()

    def session(self, tls: "SSLContext", timeout: tuple[float, float]) -> "Session":
        """Make a session for a library that sends its own requests and logins. Its errors may quote their URLs."""
        retries = {"total": 3, "connect": 1, "other": 0, "backoff_factor": 0.3, "raise_on_status": False}
        session = self._session(lambda: tls, status_forcelist=(429, *_PASSING_FAULTS), **retries)
        session.auth = lambda request: request  # This keeps requests from ~/.netrc.
        session.request = partial(session.request, timeout=timeout)  # type: ignore[method-assign]
        return session

    def _session(self, tls: Callable[[], "SSLContext"], **retries: Any) -> "Session":
        from requests import Session
        from requests.adapters import HTTPAdapter
        from urllib3.util import Retry

        web = self

        class Adapter(HTTPAdapter):
            def build_connection_pool_key_attributes(self, *arguments: Any, **options: Any) -> Any:
                host, pool = super().build_connection_pool_key_attributes(*arguments, **options)
                # requests adds its own authorities to the context when it connects.
                return host, ({**pool, "ssl_context": tls()} if host["scheme"] == "https" else pool)

            def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
                if proxy.lower().startswith("https://"):
                    options["proxy_ssl_context"] = web._tls
                return super().proxy_manager_for(proxy, **options)

            def send(self, request: "PreparedRequest", *arguments: Any, **options: Any) -> "Response":
                if is_loopback(urlsplit(request.url or "").hostname or ""):  # A proxy could read plain HTTP.
                    options["proxies"] = {}
                    request.headers.pop("Proxy-Authorization", None)
                return super().send(request, *arguments, **options)

        logging.getLogger("urllib3").setLevel(logging.ERROR)  # It logs whole URLs, and nox shows that.
        session = Session()
        session.headers["User-Agent"] = f"torchrepro/{torchrepro.__version__}"
        for scheme in ("http://", "https://"):
            session.mount(scheme, Adapter(max_retries=Retry(respect_retry_after_header=False, **retries)))
        return session


@dataclass(frozen=True)
class Downloader:
    """Download a whole file within a size limit, or raise an error that is fit to show."""

    fix: str  # What the user can do when a download fails.
    web: Web = field(default_factory=Web)

    @contextmanager
    def get(self, url: str) -> Iterator["Response"]:
        """Fetch a response of any status, for a caller that tells statuses apart. Read it with `body`."""
        try:
            with self.web.get(url) as response:
                yield response
        except NoAnswer as error:
            raise InfraError(f"Cannot fetch {shown_url(url)} ({error}).", self.fix) from None

    def body(self, response: "Response", limit: int) -> Iterator[bytes]:
        """Yield the body in chunks. It raises on a bad status or beyond the limit, so no part passes for the whole."""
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

"""Speak the OCI registry protocol to one repository, on oras's client. It takes 0.2 s to import, so import it late.

An outage must never read as "there is no such image". So a 404 counts as that only from a server that still answers as
a registry, and only for the request that names the image or the first page of tags. Any other failure is an InfraError.
Quay answers 401 both for a wrong password and for a repository that does not exist.
"""

import hashlib
import json
import ssl
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urljoin, urlsplit

import oras.provider
from oras.auth.token import TokenAuth
from oras.auth.utils import get_basic_auth, parse_auth_header
from oras.container import Container
from requests import RequestException, Response
from urllib3.exceptions import InsecureRequestWarning

from torchrepro.engine.base import CHECK_NETWORK, LOG_IN, Login
from torchrepro.registry.routes import Route
from torchrepro.util.errors import InfraError
from torchrepro.util.text import first_line
from torchrepro.util.web import NoAnswer, Web

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_ACCEPTED = (
    MANIFEST,
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
_TIMEOUT = (10, 120)  # To connect, and between two pieces of an answer.
_MAX_MANIFEST = 2**22
_MAX_TAGS = 1_000_000


def digest_of_bytes(content: bytes | bytearray) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class _Refused(Exception):
    """The registry answered with an error."""

    def __init__(self, response: Response) -> None:
        said = response.reason
        with suppress(ValueError, LookupError, TypeError):
            said = response.json()["errors"][0]["message"]
        super().__init__(f"{response.status_code} {first_line(str(said))}")
        self.is_denied = response.status_code in (401, 403)


def _checked(response: Response) -> Response:
    if not 200 <= response.status_code < 300:
        raise _Refused(response)
    return response


def _tls(route: Route, web: Web) -> ssl.SSLContext:
    if route.is_insecure:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    else:
        context = web.tls_context()
    for authority in route.certificates(".crt"):
        context.load_verify_locations(authority)
    for certificate in route.certificates(".cert"):
        context.load_cert_chain(certificate, certificate.with_suffix(".key"))
    return context


class _Client(oras.provider.Registry):
    """oras's client, on our session. Its own has no timeout, retries a refusal for two minutes, and renews no token."""

    def __init__(self, route: Route, host: str, login: Login | None, web: Web) -> None:
        super().__init__(hostname=host, tls_verify=not route.is_insecure)
        cookies = self.session.cookies  # This jar takes none. With one, Harbor takes us for a browser.
        self.session = self.auth.session = web.session(_tls(route, web), _TIMEOUT)
        self.session.cookies = cookies
        self._login, self._authorization = login, ""
        if login:
            self.auth.set_basic_auth(login.username, login.password)
        warnings.simplefilter("ignore", InsecureRequestWarning)
        try:
            self.greet()
        except RequestException:
            if not route.is_insecure:
                raise
            self.prefix = self.auth.prefix = "http"
            self.greet()

    def greet(self) -> None:
        """Raise unless the server answers as a registry."""
        if (greeting := self._send("GET", f"{self.prefix}://{self.hostname}/v2/")).status_code != 401:
            _checked(greeting)

    def says_absent(self, response: Response) -> bool:
        if response.status_code == 404:
            self.greet()
        return response.status_code == 404

    def _send(self, method: str, url: str, headers: dict[str, str] | None = None, **options: Any) -> Response:
        is_own = self._authorization and urlsplit(url).netloc == self.hostname  # An upload may go to another server.
        headers = {**(headers or {}), **({"Authorization": self._authorization} if is_own else {})}
        return self.session.request(method, url, headers=headers, verify=self._tls_verify, **options)

    def do_request(self, url: str, method: str = "GET", **options: Any) -> Response:
        response = self._send(method, url, **options)
        challenge = response.headers.get("WWW-Authenticate", "")
        if response.status_code != 401 or urlsplit(response.url).netloc != self.hostname:
            return response
        if challenge.lower().startswith("bearer") and (asked := parse_auth_header(challenge)).realm:
            assert isinstance(self.auth, TokenAuth)
            if not (token := self.auth.request_token(asked)):
                return response
            self._authorization = f"Bearer {token}"
        elif self._login:
            self._authorization = f"Basic {get_basic_auth(self._login.username, self._login.password)}"
        return self._send(method, url, **options)

    def _get_location(self, r: Response, container: Container) -> str:
        return urljoin(r.url, _checked(r).headers["Location"])


class Api:
    """One repository, by one route. Nothing is sent until it is first used."""

    def __init__(self, route: Route, login: Login | None, web: Web) -> None:
        self.route, self.login = route, login
        host, _, name = route.repository.partition("/")
        if host == "docker.io":
            host, name = "registry-1.docker.io", name if "/" in name else f"library/{name}"
        self._host, self._name = host, name
        self._connect = partial(_Client, route, host, login, web)
        self._client: _Client | None = None

    @contextmanager
    def _trying(self, action: str) -> Iterator[_Client]:
        try:
            self._client = self._client or self._connect()
            yield self._client
        except _Refused as refusal:
            raise InfraError(f"Cannot {action}: {refusal}.", LOG_IN if refusal.is_denied else CHECK_NETWORK) from None
        except (RequestException, ssl.SSLError) as error:
            raise InfraError(f"Cannot {action} ({NoAnswer(error)}).", CHECK_NETWORK) from None
        except (ValueError, LookupError, TypeError):
            raise InfraError(f"Cannot {action}: the answer is not that of a registry.", CHECK_NETWORK) from None

    def _url(self, client: _Client, path: str) -> str:
        return f"{client.prefix}://{self._host}/v2/{self._name}/{path}"

    def manifest(self, reference: str) -> tuple[dict[str, Any], str] | None:
        """Fetch a tag's or a digest's manifest, with its digest. Returns None if the registry has no such image."""
        with self._trying(f"read {self.route.repository}:{reference}") as client:
            url, accept = self._url(client, f"manifests/{reference}"), {"Accept": ", ".join(_ACCEPTED)}
            with client.do_request(url, headers=accept, stream=True) as response:
                if client.says_absent(response):
                    return None
                content = _read(response, _MAX_MANIFEST, reference if ":" in reference else None)
            return dict(json.loads(content)), digest_of_bytes(content)

    def blob(self, digest: str, size: int) -> bytes:
        with (
            self._trying(f"pull from {self.route.repository}") as client,
            client.do_request(self._url(client, f"blobs/{digest}"), stream=True) as response,
        ):
            return _read(response, size, digest)

    def tags(self) -> list[str]:
        """List all tags. A repository that does not exist has none."""
        with self._trying(f"list the tags of {self.route.repository}") as client:
            response = client.do_request(self._url(client, "tags/list"))
            if client.says_absent(response):
                return []
            tags: list[str] = []
            while page := _checked(response).json()["tags"]:
                tags += page
                if "next" not in response.links or len(tags) > _MAX_TAGS:
                    break
                response = client.do_request(urljoin(response.url, response.links["next"]["url"]))
            return tags

    def put(self, tag: str, manifest: dict[str, Any], blobs: dict[Path, dict[str, Any]]) -> None:
        """Push each blob's file, and then the manifest that lists them."""
        with self._trying(f"push {self.route.repository}:{tag}") as client:
            container = Container(f"{self._name}:{tag}")
            container.registry, (container.namespace, _, container.repository) = self._host, self._name.rpartition("/")
            for file, descriptor in blobs.items():
                _checked(client.put_upload(str(file), container, descriptor))
            headers = {"Content-Type": MANIFEST}
            _checked(client.do_request(self._url(client, f"manifests/{tag}"), "PUT", headers=headers, json=manifest))


def _read(response: Response, limit: int, digest: str | None) -> bytes:
    content = bytearray()
    for chunk in _checked(response).iter_content(2**16):
        content += chunk
        if len(content) > limit:
            raise ValueError("it is too large")
    if digest not in (None, digest_of_bytes(content)):
        raise ValueError("it has another digest")
    return bytes(content)

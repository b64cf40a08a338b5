"""A real registry behind Quay's habits: a tag list that is cached and paged, and 401 for an absent repository."""

import base64
import json
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

_PER_CONNECTION = ("connection", "content-length", "transfer-encoding")
_UNAUTHORIZED = {"errors": [{"code": "UNAUTHORIZED", "message": "access to the requested resource is not authorized"}]}


@dataclass
class Quay:
    behind: str
    address: str = ""
    env: dict = field(default_factory=dict)
    cache_seconds: float = 120  # A push does not clear the cache.
    page_size: int = 100
    hides_absent_repositories: bool = False
    old_tags: list = field(default_factory=list)  # Listed in every repository, with nothing behind them.
    requests: list = field(default_factory=list)  # As (method, path).
    fault: object = None  # Given a method and a path, it may return the status and body to answer with.
    login: str = ""  # As user:password. With one, each request needs a token, as on Quay.
    tokens: dict = field(default_factory=dict)  # The scope of each that has not expired.
    _lists: dict = field(default_factory=dict)

    def repository(self, name):
        return f"{self.address}/test/{name}"

    @property
    def pages_listed(self):
        return sum("/tags/list" in path for _, path in self.requests)

    def forward(self, method, path, headers=(), body=None):
        connection = HTTPConnection(self.behind)
        try:
            connection.request(method, path, body, dict(headers))
            answer = connection.getresponse()
            return answer.status, dict(answer.getheaders()), answer.read()
        finally:
            connection.close()

    def answer(self, method, path, headers, body):
        self.requests.append((method, path))
        if self.fault and (fault := self.fault(method, path)):
            return fault[0], {"Content-Type": "application/json"}, fault[1]
        if self.login and (refusal := self._authorize(method, path, headers.get("Authorization", ""))):
            return refusal
        name, _, rest = path.partition("/manifests/" if "/manifests/" in path else "/tags/list")
        is_hidden = self.hides_absent_repositories and method == "GET" and name != path
        if is_hidden and self.forward("GET", f"{name}/tags/list")[0] == 404:
            return 401, {"Content-Type": "application/json"}, json.dumps(_UNAUTHORIZED).encode()
        if "/tags/list" in path:
            return self._page(f"{name}/tags/list", parse_qs(urlsplit(rest).query).get("last", [""])[0])
        return self.forward(method, path, headers, body)

    def _authorize(self, method, path, given):
        if path.startswith("/token"):
            if given != f"Basic {base64.b64encode(self.login.encode()).decode()}":
                return 401, {}, json.dumps(_UNAUTHORIZED).encode()
            token = f"token{len(self.requests)}"
            self.tokens[token] = " ".join(parse_qs(urlsplit(path).query).get("scope", ()))
            return 200, {"Content-Type": "application/json"}, json.dumps({"token": token}).encode()
        needed, scope = "pull" if method in ("GET", "HEAD") else "push", self.tokens.get(given.removeprefix("Bearer "))
        if scope is not None and (needed in scope or path == "/v2/"):
            return None
        name = "/".join(path.split("/")[2:4])
        challenge = f'Bearer realm="http://{self.address}/token",service="quay"'
        challenge += (
            "" if path == "/v2/" else f',scope="repository:{name}:{"pull,push" if needed == "push" else "pull"}"'
        )
        return 401, {"WWW-Authenticate": challenge}, json.dumps(_UNAUTHORIZED).encode()

    def _page(self, path, last):
        listed, tags = self._lists.get(path, (0, None))
        if tags is None or time.monotonic() - listed >= self.cache_seconds:
            status, headers, body = self.forward("GET", path)
            if status != 200 and not self.old_tags:
                return status, headers, body
            tags = sorted([*(json.loads(body).get("tags") or ()), *self.old_tags])
            self._lists[path] = (time.monotonic(), tags)
        rest = [tag for tag in tags if tag > last]
        page, headers = rest[: self.page_size], {"Content-Type": "application/json"}
        if len(rest) > len(page):
            headers["Link"] = f'<{path}?n={self.page_size}&last={page[-1]}>; rel="next"'
        return 200, headers, json.dumps({"tags": page}).encode()

    def delete(self, repository, tag):
        path = f"/v2/{repository.partition('/')[2]}/manifests"
        forms = "application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.v2+json"
        digest = self.forward("GET", f"{path}/{tag}", {"Accept": forms})[1]["Docker-Content-Digest"]
        assert self.forward("DELETE", f"{path}/{digest}")[0] == 202


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        sent = {name: ", ".join(self.headers.get_all(name)) for name in self.headers}
        sent = {name: value for name, value in sent.items() if name.lower() not in _PER_CONNECTION}
        status, headers, body = self.server.quay.answer(self.command, self.path, sent, self.read_body())
        self.send_response(status)
        for name, value in headers.items():
            if name.lower() not in _PER_CONNECTION:
                self.send_header(name, value)
        self.send_header("Content-Length", headers.get("Content-Length", 0) if self.command == "HEAD" else len(body))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return b"".join(chunks)

    def handle(self):
        if self.rfile.peek(1)[:1] != b"\x16":  # podman tries TLS first.
            return super().handle()
        self.rfile.read1()
        return self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = answer

    def log_message(self, *_):
        pass


@contextmanager
def serve_quay(behind, folder):
    """Serve in front of the real registry at `behind`. Yields a function that starts afresh with a new `Quay`.

    The address stays the same, because podman uploads all of an image's layers to each address that is new to it.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        address, settings = f"127.0.0.1:{server.server_port}", folder / "quay-registries.conf"
        settings.write_text("".join(f'[[registry]]\nlocation = "{x}"\ninsecure = true\n' for x in (address, behind)))

        def new_quay():
            server.quay = Quay(behind, address, {"CONTAINERS_REGISTRIES_CONF": str(settings)})
            return server.quay

        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield new_quay
        finally:
            server.shutdown()

"""Which answers of a real registry mean that something is absent, as podman reports them."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import requests

from torchrepro.engine.registry import Registry
from torchrepro.util.errors import InfraError

TAGS = ["a", "b", "c"]
_FORWARDED = ("Content-Type", "Docker-Content-Digest", "Link")


def error_body(code):
    return json.dumps({"errors": [{"code": code, "message": code.lower().replace("_", " ")}]}).encode()


BODIES = {"html": b"<h1>Not Found</h1>", "empty": b"", "name": error_body("NAME_UNKNOWN")}


@pytest.fixture
def proxy(registry_server, tmp_path, monkeypatch):
    """It pages the tags two at a time, as Quay does by the hundred, and answers 404 for paths that hold `loses`."""
    settings = SimpleNamespace(loses=None, body=b"")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if settings.loses and settings.loses in self.path:
                return self.answer(404, {"Content-Type": "application/json"}, settings.body)
            path, _, query = self.path.partition("?")
            real = requests.get(f"http://{registry_server.address}{path}", headers={"Accept": self.accepted()})
            headers = {name: real.headers[name] for name in _FORWARDED if name in real.headers}
            if not (real.ok and path.endswith("/tags/list")):
                return self.answer(real.status_code, headers, real.content)
            tags = sorted(real.json()["tags"])
            if "last=" not in query:
                headers["Link"] = f'<{path}?last={tags[1]}>; rel="next"'
            page = tags[2:] if "last=" in query else tags[:2]
            return self.answer(200, headers, json.dumps({"tags": page}).encode())

        def accepted(self):
            return ", ".join(self.headers.get_all("Accept", ["*/*"]))

        def answer(self, status, headers, body):
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        settings.address = f"127.0.0.1:{server.server_port}"
        entries = (
            f'[[registry]]\nlocation = "{x}"\ninsecure = true\n' for x in (settings.address, registry_server.address)
        )
        (tmp_path / "registries.conf").write_text("".join(entries))
        monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(tmp_path / "registries.conf"))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield settings
        server.shutdown()


@pytest.fixture
def registry(proxy, repository, tmp_path):
    """A repository with three records, behind the proxy."""
    for tag in TAGS:
        (tmp_path / "record").write_text(f"{repository}:{tag}")
        Registry(repository, lambda: tmp_path, log_in=False).push_file(tmp_path / "record", tag)
    return Registry(f"{proxy.address}/{repository.partition('/')[2]}", lambda: tmp_path, log_in=False)


def test_a_lost_page_of_tags_is_an_error_and_not_an_empty_list(registry, proxy):
    proxy.loses = "last="
    for proxy.body in BODIES.values():
        with pytest.raises(InfraError, match="list the tags"):
            _ = registry.tags
    proxy.loses = None
    assert registry.tags == TAGS


def test_an_absent_repository_has_no_tags_and_no_images(proxy, tmp_path):
    registry = Registry(f"{proxy.address}/test/absent", lambda: tmp_path, log_in=False)
    registry.ping()
    assert (registry.tags, registry.pull(f"{registry.repository}:a")) == ([], False)


def test_an_image_that_lacks_a_blob_is_an_error_and_not_absent(registry, proxy):
    proxy.loses = "/blobs/"
    for proxy.body in (*BODIES.values(), error_body("BLOB_UNKNOWN")):
        with pytest.raises(InfraError, match="Cannot pull"):
            registry.pull(f"{registry.repository}:a")
    assert not registry.pull(f"{registry.repository}:absent")


def test_a_server_that_is_no_registry_is_an_error_and_not_empty(registry, proxy):
    proxy.loses, proxy.body = "/", BODIES["html"]
    for action in (registry.ping, lambda: registry.tags, lambda: registry.pull(f"{registry.repository}:a")):
        with pytest.raises(InfraError):
            action()

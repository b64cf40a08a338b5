import json
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from jwt.algorithms import RSAAlgorithm

from torchrepro.relay import dispatch, tokens, web
from torchrepro.relay.handler import Relay

PATHS = {"keys": "/.well-known/jwks", "allowlist": "/allowlist.yml", "dispatch": "/repos/us/ci/dispatches"}


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        route = self.server.routes[self.path]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route.requests.append(SimpleNamespace(headers=self.headers, json=body and json.loads(body)))
        answer = route.answers.pop(0) if len(route.answers) > 1 else route.answers[0]
        if answer == "hang":
            self.rfile.read()  # Until the client gives up.
        if answer in ("hang", "drop"):
            return
        status, content, *headers = answer
        self.send_response(status)
        for header in (("Content-Length", len(content)), *headers):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


class GitHub:
    """The key server, the allowlist and the dispatch API. Each gives its `answers` in turn, and repeats the last."""

    def __init__(self, server, key):
        self.key, self.url = key, f"http://127.0.0.1:{server.server_port}"
        server.routes = {path: SimpleNamespace(answers=[(204, b"")], requests=[]) for path in PATHS.values()}
        self.keys, self.allowlist, self.dispatch = server.routes.values()
        self.publish(first=key)
        self.allow("[{repo: partner/backend, forward_to_hud: true}]")
        self.env = {
            "OIDC_ISSUER": self.url,
            "ALLOWLIST_URL": self.url + PATHS["allowlist"],
            "GITHUB_API_URL": self.url,
            "DISPATCH_REPO": "us/ci",
            "GITHUB_TOKEN": "dispatch-secret",
        }

    def publish(self, **keys):
        listed = [RSAAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": kid} for kid, key in keys.items()]
        self.keys.answers = [(200, json.dumps({"keys": listed}).encode())]

    def allow(self, entries):
        self.allowlist.answers = [(200, f"allowed_repos: {entries}\n".encode())]

    def token(self, key=None, kid="first", algorithm="RS256", **changes):
        claims = {
            "iss": self.url,
            "aud": "rhel-results-relay",
            "jti": str(uuid.uuid4()),
            "exp": int(time.time()) + 300,
            "repository": "Partner/Backend",
            "run_id": "77",
            "run_attempt": "2",
            "ref": "refs/heads/main",
            "workflow_ref": "Partner/Backend/.github/workflows/nightly.yml@refs/heads/main",
        }
        claims = {name: value for name, value in (claims | changes).items() if value is not None}
        return jwt.encode(claims, None if algorithm == "none" else key or self.key, algorithm, {"kid": kid})

    def event(self, token=None, method="POST", raw=None, base64=False, **fields):
        result = {"status": "completed", "conclusion": "success", "delivery_id": "ab" * 20} | fields
        return {
            "requestContext": {"http": {"method": method, "path": "/"}},
            "headers": {"Authorization": f"Bearer {self.token() if token is None else token}"},
            "body": json.dumps(result) if raw is None else raw,
            "isBase64Encoded": base64,
        }

    @property
    def payload(self):
        return self.dispatch.requests[-1].json["client_payload"]


@pytest.fixture(scope="session")
def rsa_keys():
    return [rsa.generate_private_key(65537, 2048) for _ in range(2)]


@pytest.fixture
def github(rsa_keys):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield GitHub(server, rsa_keys[0])
        server.shutdown()


@pytest.fixture
def clock(monkeypatch):
    """The caches' time, and the pauses between dispatches."""
    clock = SimpleNamespace(now=1.0, pauses=[])
    for module in (web, tokens):
        monkeypatch.setattr(module, "monotonic", lambda: clock.now)
    monkeypatch.setattr(dispatch, "sleep", clock.pauses.append)
    return clock


@pytest.fixture
def post(github, clock, monkeypatch):
    """Call one warm Lambda."""
    for name in ("OIDC_JWKS_URL", "AUDIENCE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in github.env.items():
        monkeypatch.setenv(name, value)
    relay = Relay()

    def call(token=None, event=None, seconds=30, **options):
        context = SimpleNamespace(get_remaining_time_in_millis=lambda: seconds * 1000)
        reply = relay(event or github.event(token, **options), context)
        return SimpleNamespace(status=reply["statusCode"], json=json.loads(reply["body"]))

    return call

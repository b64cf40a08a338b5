"""PyTorch's Cross-Repository CI Relay and GitHub's OIDC token endpoint, on loopback.

It follows the relay's protocol and shares no code with our client, so that it can refuse what the real one refuses.
"""

import json
import re
import secrets
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

AUDIENCE = "pytorch-cross-repo-ci-relay"
CALLBACK_PATH = "/github/callback"
LARGEST_BODY = 2 * 1024 * 1024
NIGHTLY_EVENTS = ("nightly", "periodic")
CONCLUSIONS = ("success", "failure", "cancelled", "skipped", "timed_out", "neutral", "action_required", "stale")
_TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z"
_WORKFLOW_STRINGS = {
    "schema_version": "1",
    "status": "in_progress|completed",
    "name": ".+",
    "url": "https?://.+",
    "run_id": r"\d+",
    "run_attempt": r"\d+",
    "job_name": ".+",
    "check_run_id": r"\d+(-\d+)?",
}


class Refused(Exception):
    """Its arguments are the status code and the reason."""


@dataclass
class Crcr:
    env: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)  # Every callback, as (token, body).
    script: list = field(default_factory=list)  # Status codes, or "ignored", to answer with first. They store nothing.
    dispatched: set = field(default_factory=set)  # The delivery ids of the pull requests that it has sent out.
    refusals: list = field(default_factory=list)  # Why each unscripted refusal happened.
    _rows: dict = field(default_factory=dict)
    _audiences: dict = field(default_factory=dict)

    @property
    def stored(self):
        """The body behind each row."""
        return list(self._rows.values())

    def page(self, sha):
        """The conclusion that the HUD shows for each job: the newest run's, then its last attempt's, then the worst."""
        rows = [body["workflow"] for body in self.stored if body["delivery_id"] == sha]
        began = {row["run_id"]: min(r["started_at"] for r in rows if r["run_id"] == row["run_id"]) for row in rows}
        rows.sort(key=lambda row: (began[row["run_id"]], int(row["run_attempt"]), row["conclusion"] != "success"))
        return {row["job_name"]: row["conclusion"] for row in rows}

    def mint(self, bearer, query):
        _require(bearer == self.env["ACTIONS_ID_TOKEN_REQUEST_TOKEN"], "wrong request token", 401)
        _require("api-version" in query, "the URL lost its query")
        token = f"oidc-{secrets.token_hex(16)}"
        self._audiences[token] = query.get("audience", [None])[0]
        return 200, {"value": token}

    def callback(self, token, raw):
        try:
            body = json.loads(raw)
        except ValueError:
            body = None
        self.requests.append((token, body))
        if self.script:
            answer = self.script.pop(0)
            return (200, {"ok": True, "status": answer}) if answer == "ignored" else (answer, {"detail": "scripted"})
        _require(len(raw) <= LARGEST_BODY, "too large", 413)
        _require(self._audiences.get(token) == AUDIENCE, "wrong token or audience", 401)
        _check_fields(body)
        workflow = body["workflow"]
        key = (body["delivery_id"], workflow["name"], workflow["job_name"], workflow["check_run_id"])
        if body["event_type"] in NIGHTLY_EVENTS:
            _require(workflow["status"] == "completed", "a nightly can only be completed")
            _require(_at(body, "payload", "repository", "full_name") == "pytorch/pytorch", "payload.repository")
            _require(_matches(".+", _at(body, "payload", "head_sha")), "payload.head_sha")
            if key in self._rows:  # A completed row is written once.
                return 200, {"ok": True, "status": "duplicate"}
        else:
            _require(body["delivery_id"] in self.dispatched, "no dispatch record")
            transition = (_at(self._rows, key, "workflow", "status"), workflow["status"])
            _require(transition in ((None, "in_progress"), ("in_progress", "completed")), f"transition {transition}")
        self._rows[key] = body
        return 200, {"ok": True, "status": workflow["status"]}


def _check_fields(body):
    _require(isinstance(body, dict), "not a JSON object")
    _require(body.get("event_type") in (*NIGHTLY_EVENTS, "pull_request", "push"), "event_type")
    _require(_matches(".+", body.get("delivery_id")), "delivery_id")
    for name in ("payload", "workflow"):
        _require(isinstance(body.get(name), dict), name)
    workflow = body["workflow"]
    completed = workflow.get("status") == "completed"
    strings = _WORKFLOW_STRINGS | dict.fromkeys(("started_at", "completed_at")[: 1 + completed], _TIME)
    for name, pattern in strings.items():
        _require(_matches(pattern, workflow.get(name)), f"workflow.{name}")
    _require(workflow.get("conclusion") in (CONCLUSIONS if completed else (None,)), "workflow.conclusion")
    _require(isinstance(workflow.get("artifact_url") or "", str), "workflow.artifact_url")
    if workflow.get("test_results") is not None:
        for name in ("passed", "failed", "skipped"):
            _require(type(_at(workflow, "test_results", name)) is int, f"workflow.test_results.{name}")
    details = workflow.get("failed_tests_detail", [])
    _require(isinstance(details, list) and len(json.dumps(details)) <= 256 * 1024, "workflow.failed_tests_detail")
    for test in details:  # The real one cuts or drops these in silence, which would hide our fault.
        _require(_matches(".+", test.get("name")), "failed_tests_detail.name")
        _require(len(test.get("message", "")) <= 1024 and len(test.get("stacktrace", "")) <= 4096, "too long")


def _require(condition, reason, code=400):
    if not condition:
        raise Refused(code, reason)


def _matches(pattern, value):
    return isinstance(value, str) and re.fullmatch(pattern, value)


def _at(value, *keys):
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        crcr, url = self.server.crcr, urlsplit(self.path)
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        scheme, _, bearer = self.headers.get("Authorization", "").partition(" ")
        bearer = bearer if scheme.lower() == "bearer" else None
        try:
            _require(url.path in ("/token", CALLBACK_PATH), "no such path", 404)
            _require(self.command == ("GET" if url.path == "/token" else "POST"), "wrong method", 405)
            code, reply = crcr.mint(bearer, parse_qs(url.query)) if url.path == "/token" else crcr.callback(bearer, raw)
        except Refused as refused:
            code, reply = refused.args[0], {"detail": refused.args[1]}
            crcr.refusals.append(refused.args)
        data = json.dumps(reply).encode()
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass


@contextmanager
def serve_crcr():
    with HTTPServer(("127.0.0.1", 0), _Handler) as server:
        base = f"http://127.0.0.1:{server.server_port}"
        env = {
            "CRCR_CALLBACK_URL": base + CALLBACK_PATH,
            "ACTIONS_ID_TOKEN_REQUEST_URL": f"{base}/token?api-version=2.0",
            "ACTIONS_ID_TOKEN_REQUEST_TOKEN": f"request-{secrets.token_hex(16)}",
        }
        server.crcr = Crcr(env)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.crcr
        finally:
            server.shutdown()

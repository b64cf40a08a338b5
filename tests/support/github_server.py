"""A stand-in for GitHub's REST API for issues, on loopback.

It follows docs.github.com: "REST API endpoints for issues", "Using pagination" and "Rate limits for the REST API".
The limits on a body and a title are not in those pages, and come from the errors that GitHub's users have reported.
"""

import json
import re
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

TOKEN, READ_ONLY_TOKEN = "ghs_writes", "ghs_reads"
REPOSITORY = "team/ci"
MOVED_REPOSITORY = "team/old"
_LIMITS = {"body": 65_536, "title": 256}
_BOT = {"login": "github-actions[bot]", "type": "Bot"}
# The links to further pages name the repository by its id.
_PATH = re.compile(rf"/(?:repos/{REPOSITORY}|repositories/7)/issues(?:/(\d+))?", re.IGNORECASE)


def _now():
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


@dataclass
class GitHub:
    url: str = ""
    issues: list = field(default_factory=list)  # Pull requests too: they share their numbers.
    requests: list = field(default_factory=list)  # The method and the path of each.
    remaining: int = 1000  # Of this hour's requests.
    throttled_writes: int = 0  # So many meet the secondary rate limit.
    lost_answers: int = 0  # So many writes are made, and then answered with 502.
    before_create: object = None  # Called once, between a client's look at the list and its new issue.

    @property
    def env(self):
        return {"GITHUB_API_URL": self.url, "GITHUB_TOKEN": TOKEN}

    @property
    def writes(self):
        return [request for request in self.requests if request[0] != "GET"]

    def add(self, title, body=None, user=_BOT, association="NONE", is_pull_request=False):
        number = len(self.issues) + 1
        issue = {
            "number": number,
            "html_url": f"https://github.invalid/{REPOSITORY}/{'pull' if is_pull_request else 'issues'}/{number}",
            "title": title,
            "body": body,
            "state": "open",
            "state_reason": None,
            "user": user,
            "author_association": association,
            "labels": [],
            "updated_at": _now(),
        }
        self.issues.append(issue | ({"pull_request": {"merged_at": None}} if is_pull_request else {}))
        return self.issues[-1]

    def answer(self, method, target, headers, fields):
        """The status, the document and further headers."""
        parts, token = urlsplit(target), headers.get("Authorization", "").removeprefix("Bearer ")
        self.requests.append((method, parts.path))
        if not headers.get("User-Agent"):
            return 403, {"message": "Please make sure your request has a User-Agent header"}, {}
        if token not in (TOKEN, READ_ONLY_TOKEN):
            return 401, {"message": "Bad credentials"}, {}
        if not self.remaining:
            return 403, {"message": "API rate limit exceeded for installation."}, {}
        self.remaining -= 1
        if parts.path.startswith(f"/repos/{MOVED_REPOSITORY}/"):
            moved = {"Location": f"{self.url}/repositories/7/issues"}
            return 301 if method == "GET" else 307, {"message": "Moved Permanently"}, moved
        path = _PATH.fullmatch(parts.path)
        if not path or (path[1] and not 0 < int(path[1]) <= len(self.issues)) or (method == "POST" and path[1]):
            return 404, {"message": "Not Found"}, {}
        issue = self.issues[int(path[1]) - 1] if path[1] else None
        if method == "GET":
            return (200, issue, {}) if issue else self._list(dict(parse_qsl(parts.query)))
        if token != TOKEN:
            return 403, {"message": "Resource not accessible by integration"}, {}
        if self.throttled_writes:
            self.throttled_writes -= 1
            return 403, {"message": "You have exceeded a secondary rate limit."}, {"retry-after": "1"}
        return self._write(issue, fields)

    def _list(self, query):
        found = [
            issue
            for issue in self.issues
            if query.get("state", "open") in (issue["state"], "all") and issue["updated_at"] >= query.get("since", "")
        ]
        found = found if query.get("direction") == "asc" else found[::-1]
        size, page = min(int(query.get("per_page", 30)), 100), int(query.get("page", 1))
        pages = {"prev": page - 1} if page > 1 else {}
        pages |= {"next": page + 1} if page * size < len(found) else {}
        base = f"{self.url}/repositories/7/issues"
        links = ", ".join(f'<{base}?{urlencode(query | {"page": at})}>; rel="{name}"' for name, at in pages.items())
        return 200, found[(page - 1) * size : page * size], {"Link": links} if links else {}

    def _write(self, issue, fields):
        errors = [
            {"field": name, "code": "custom", "message": f"{name} is too long (maximum is {limit} characters)"}
            for name, limit in _LIMITS.items()
            if len(fields.get(name) or "") > limit
        ]
        errors += [{"field": "title", "code": "missing_field"}] * (not (issue or fields.get("title")))
        errors += [{"field": "state", "code": "invalid"}] * (fields.get("state", "open") not in ("open", "closed"))
        if errors:
            return 422, {"message": "Validation Failed", "errors": errors}, {}
        status = 200 if issue else 201
        if issue is None:
            interfere, self.before_create = self.before_create, None
            if interfere:
                interfere(fields)
            issue = self.add(fields["title"], fields.get("body"))
        else:
            issue |= {name: fields[name] for name in ("title", "body", "state", "state_reason") if name in fields}
            issue["updated_at"] = _now()
        if self.lost_answers:
            self.lost_answers -= 1
            return 502, {"message": "Server Error"}, {}
        return status, issue, {}


@contextmanager
def serve_github():
    github, lock = GitHub(), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            fields = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            with lock:
                status, document, headers = github.answer(self.command, self.path, self.headers, fields)
                content = json.dumps(document).encode()
            limit = {"x-ratelimit-remaining": github.remaining, "x-ratelimit-reset": int(time.time()) + 1800}
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", **limit, **headers}.items():
                self.send_header(name, str(value))
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_PATCH = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        github.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield github
        finally:
            server.shutdown()

"""Runs that are named by the URL of a GitHub Actions run, against a stand-in for GitHub."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from records import write_run


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "elsewhere", {"a": "failed"})


@pytest.fixture
def github(machine, run):
    """Run 1 has a foreign artifact on page 1, and two attempts of ours on page 2. Run 2's has expired."""
    content = Path(shutil.make_archive(run.path, "zip", run.path)).read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, token = self.path.removeprefix("/repos/team/ci/actions"), self.headers["Authorization"]
            if path == "/storage":
                return self.answer(400 if token else 200, content)
            if token != "Bearer token":
                return self.answer(401)
            second = f"http://{self.headers['Host']}{self.path}&page=2"
            routes = {
                "/runs/1/artifacts?per_page=100": (200, listing(5, "logs"), {"Link": f'<{second}>; rel="next"'}),
                "/runs/1/artifacts?per_page=100&page=2": (200, listing(6, "torchrepro-cpu", older=4)),
                "/runs/2/artifacts?per_page=100": (200, listing(7, "torchrepro-cpu")),
                "/runs/3/artifacts?per_page=100": (403, b"", {"x-ratelimit-remaining": "0"}),
                "/runs/5/artifacts?per_page=100": (301, b"", {"Location": self.path.replace("/5/", "/1/")}),
                "/artifacts/6/zip": (302, b"", {"Location": "/storage"}),
                "/artifacts/7/zip": (410,),
            }
            return self.answer(*routes.get(path, (404,)))

        def answer(self, status, body=b"", headers=None):
            self.send_response(status)
            for name, value in (headers or {}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def listing(number, name, older=None):
        artifacts = [{"id": each, "name": name, "expired": each == older} for each in (number, older) if each]
        return json.dumps({"artifacts": artifacts}).encode()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        machine.env |= {"GITHUB_API_URL": f"http://127.0.0.1:{server.server_port}", "GITHUB_TOKEN": "token"}
        machine.env.pop("GH_TOKEN", None)
        yield "https://github.com/team/ci/actions/runs"
        server.shutdown()


def test_an_actions_run_is_downloaded_without_sending_the_token_to_storage(machine, github, run):
    assert machine.inspect("triage", f"{github}/1/job/99")["run"] == run.record.id


def test_a_run_is_found_after_its_repository_has_moved(machine, github, run):
    assert machine.inspect("triage", f"{github}/5")["run"] == run.record.id


def test_a_downloaded_artifact_that_is_damaged_is_downloaded_again(machine, github):
    before = machine.inspect("triage", f"{github}/1")
    (results,) = machine.home.glob("cache/fetched/artifact-*/results.jsonl")
    results.write_text("")
    assert machine.inspect("triage", f"{github}/1") == before


@pytest.mark.parametrize(
    ("number", "token", "code", "message"),
    [
        (1, "", 2, "Set GITHUB_TOKEN"),
        (1, "wrong", 2, "refused the token"),
        (2, "token", 2, "expired"),
        (3, "token", 3, "rate limit"),
        (4, "token", 2, "no such run"),
    ],
)
def test_what_goes_wrong_with_actions_is_named(machine, github, number, token, code, message):
    machine.env["GITHUB_TOKEN"] = token
    assert message in machine.run("triage", f"{github}/{number}", code=code).stderr

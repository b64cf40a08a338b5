"""Every form of RUN, whole and damaged."""

import json
import shutil
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from lab import ROOT
from records import write_run


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "elsewhere", {"a": "failed"})


def zipped(folder):
    return Path(shutil.make_archive(folder, "zip", folder))


def test_an_id_a_group_a_commit_last_a_folder_and_a_zip(machine):
    first = write_run(machine.home / "runs", {"a": "failed"}, sha="abcd" * 10)
    second = write_run(machine.home / "runs", {"a": "passed"}, sha="abcd" * 10, group="actions-7", category="sgpu")
    third = write_run(machine.home / "runs", {"a": "failed"}, sha="abcd" * 10, group="actions-7")

    def found(*name):
        return {job["run"] for job in machine.inspect("triage", *name)["jobs"]}

    for name in (first.record.id, first.path, first.path / "run.json", zipped(first.path)):
        assert found(name) == {first.record.id}
    assert found() == found("ABCDab") == found("actions-7") == {second.record.id, third.record.id}
    assert found("last", "--category=sgpu") == {second.record.id}


@pytest.mark.parametrize("name", ["last", "20260101-000000-00000000", "no/such.zip", "0000000"])
def test_a_run_that_is_not_there(machine, name):
    assert "error: " in machine.run("repro", name, code=2).stderr


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "cut off"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "Update torchrepro"),
        (lambda text: text.replace('"step": 0', '"step": 9'), "belongs to no step"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: text + " " * 2**26, "64 MiB"),
    ],
)
def test_a_bad_record_is_explained_and_left_alone(machine, run, damage, message):
    file = run.path / "run.json"
    file.write_text(content := damage(file.read_text()))
    assert message in machine.run("triage", run.path, code=2).stderr
    assert file.read_text() == content


def test_results_that_are_cut_off_never_read_as_fewer_failures(machine, run):
    (run.path / "results.jsonl").write_text("")
    assert "cut off" in machine.run("triage", run.path, code=2).stderr


@pytest.mark.parametrize(
    ("name", "size", "message"), [("../out", 1, "outside"), ("/tmp/out", 1, "outside"), ("log", 2**27, "would expand")]
)
def test_a_bad_zip_unpacks_nothing(machine, run, name, size, message):
    with zipfile.ZipFile(path := zipped(run.path), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, bytes(size))
    assert message in machine.run("triage", path, code=2).stderr
    assert not list(machine.home.glob("cache/fetched/*"))


def test_a_cut_off_zip(machine, run):
    path = zipped(run.path)
    path.write_bytes(path.read_bytes()[:-40])
    assert "not a readable zip" in machine.run("triage", path, code=2).stderr


def test_the_newest_attempt_counts_though_its_artifact_holds_two_runs_and_so_is_deeper(machine, tmp_path):
    first, second = (
        write_run(tmp_path / "records/attempt-2", {"a": status}, group="actions-7") for status in ("failed", "passed")
    )
    shutil.copytree(first.path, tmp_path / "records/attempt-1")
    assert machine.inspect("triage", tmp_path / "records")["run"] == second.record.id


def test_a_record_of_format_1_still_opens(machine):
    found = machine.inspect("triage", ROOT / "tests/fixtures/run-format-1")
    assert [finding["id"] for finding in found["new"]] == ["test/test_nn.py::TestNN::test_softmax_large_logits"]


@pytest.fixture
def github(machine, run):
    """Run 1 has a foreign artifact on page 1, and two attempts of ours on page 2. Run 2's has expired."""
    content = zipped(run.path).read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, token = self.path.removeprefix("/repos/team/ci/actions"), self.headers["Authorization"]
            if path == "/storage":
                return self.answer(400 if token else 200, content)
            if token != "Bearer token":
                return self.answer(401)
            routes = {
                "/runs/1/artifacts?per_page=100&page=1": (200, listing(5, "logs"), {"Link": '<x>; rel="next"'}),
                "/runs/1/artifacts?per_page=100&page=2": (200, listing(6, "torchrepro-cpu", older=4)),
                "/runs/2/artifacts?per_page=100&page=1": (200, listing(7, "torchrepro-cpu")),
                "/runs/3/artifacts?per_page=100&page=1": (403, b"", {"x-ratelimit-remaining": "0"}),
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

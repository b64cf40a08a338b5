import io
import json
import subprocess
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml


@pytest.fixture
def write_suite():
    def write(machine, name, **settings):
        (machine.config / "suites").mkdir(exist_ok=True)
        (machine.config / "suites" / f"{name}.yml").write_text(yaml.safe_dump(settings))

    return write


@pytest.fixture
def compile_library():
    def make(path, answer):
        path.parent.mkdir(parents=True, exist_ok=True)
        source = f"int answer(void) {{ return {answer}; }}"
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source.encode(), check=True)
        return path

    return make


@pytest.fixture
def artifacts():
    """Actions run 7 of team/project. Fill `files` with artifact name -> paths, and give a machine `env`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = io.BytesIO()
            if self.path.startswith("/repos/team/project/actions/runs/7/artifacts"):
                listed = [{"id": number, "name": name} for number, name in enumerate(server.files)]
                answer.write(json.dumps({"artifacts": listed}).encode())
            else:
                with zipfile.ZipFile(answer, "w") as archive:
                    for path in list(server.files.values())[int(self.path.split("/")[-2])]:
                        archive.write(path, f"out/{path.name}")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answer.getvalue())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        server.files = {}
        server.env = {"GITHUB_API_URL": url, "GITHUB_SERVER_URL": url}
        server.env |= {"GITHUB_TOKEN": "test", "GITHUB_REPOSITORY": "team/project"}
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def layers_of(machine, record):
    """Its own, and those that bisect put on other commits."""
    if not record["image"]["layer"]:
        return []
    label = f"--filter=label=torchrepro.layer={record['image']['ref'].rpartition('-')[2]}"
    return machine.podman("images", "--quiet", label).split()


@pytest.fixture
def runner(podman, machine):
    """A machine whose suite images are removed afterwards."""
    yield machine
    if made := {image for record in machine.records() if record["suite"] for image in layers_of(machine, record)}:
        subprocess.run(["podman", "rmi", "--no-prune", *made], env=machine.env, capture_output=True)

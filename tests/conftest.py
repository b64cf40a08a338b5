import importlib.metadata
import json
import os
import shutil
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from hypothesis import settings

import awkward as awkward_files
from lab import WEBHOOK_SECRET, Machine, Upstream, lacking, serve_registry
from quay_server import serve_quay
from torchrepro.engine.container_line import Policy
from torchrepro.engine.facts import usable_cpus
from torchrepro.engine.podman import Podman
from torchrepro.sample import BASE_IMAGE, write_sample
from torchrepro.util.state import write_atomically

pytest_plugins = ["bisect_fixtures", "engine_fixtures", "published_index", "report_fixtures"]

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")

# A test that uses one of these, even through another fixture, is slow. `builder` and `host` compile repeatedly.
SLOW_FIXTURES = {"podman", "keeper", "browser", "release", "builder", "host", "installed", "published"}
# These take seconds to set up, so the tests that share one go to the same worker.
GROUPING_FIXTURES = (
    "pushed",
    "published",
    "installed",
    "browser",
    "built",
    "served",
    "recorded",
    "polluted",
    "green_build",
)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Start a worker more than there are cores, because tests also wait for podman, locks and time-outs."""
    return usable_cpus() + 1


@pytest.hookimpl(tryfirst=True)  # Before -m and xdist read the marks.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")
        shared = [name for name in GROUPING_FIXTURES if name in item.fixturenames]
        if shared and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(shared[0]))
    # The workflows' tests are the longest. At the end, they would leave the other workers idle.
    items.sort(key=lambda item: "actions" not in item.fixturenames)
    if not any(map(config.getoption, ("all", "file_or_dir", "keyword", "markexpr"))):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session", autouse=True)
def _without_pytest_addopts():
    """The developer's options are for this pytest, and not for one that a test starts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTEST_ADDOPTS", raising=False)
        yield


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    return write_sample(tmp_path_factory.mktemp("sample"))


@pytest.fixture
def upstream(sample, tmp_path):
    """A copy of the sample to commit to, whose main is the last green night."""
    copy = Upstream(Path(shutil.copytree(sample.path, tmp_path / "upstream")))
    copy.git("reset", "--quiet", "--hard", sample.nights[-2])
    return copy


@pytest.fixture
def new_machine(tmp_path):
    machines = []

    def make(upstream=None, **env):
        machines.append(Machine(tmp_path / f"machine{len(machines)}", upstream, env))
        return machines[-1]

    yield make
    for machine in reversed(machines):
        machine.clean_up()


@pytest.fixture
def machine(new_machine, sample):
    return new_machine(sample.path)


@contextmanager
def _one_worker_at_a_time(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    with FileLock((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "set-up.lock"):
        yield


@pytest.fixture(scope="session")
def podman(sample, tmp_path_factory):
    """Real podman, with images of the sample's last two nights. They stay, so that the next test run starts warm."""
    if problem := Podman(Policy()).why_unusable(BASE_IMAGE):
        lacking(f"podman cannot run {BASE_IMAGE}: {problem}")
    builder = Machine(tmp_path_factory.mktemp("builder"), sample.path)
    with _one_worker_at_a_time(tmp_path_factory):
        for sha in sample.nights[-2:]:
            builder.run("build", "--sha", sha)


@pytest.fixture(scope="session")
def awkward_upstream(sample, tmp_path_factory):
    upstream = Upstream(Path(shutil.copytree(sample.path, tmp_path_factory.mktemp("awkward") / "upstream")))
    upstream.git("reset", "--quiet", "--hard", sample.nights[-2])
    return SimpleNamespace(path=upstream.path, sha=upstream.commit(awkward_files.FILES))


@pytest.fixture(scope="session")
def awkward_image(podman, awkward_upstream, tmp_path_factory):
    builder = Machine(tmp_path_factory.mktemp("builder"), awkward_upstream.path)
    yield builder.run("build", "--sha", awkward_upstream.sha, "--json").json["image"]["ref"]
    builder.clean_up()


@pytest.fixture
def awkward(awkward_image, awkward_upstream, new_machine):
    """A machine that has the image of the commit with the misbehaving tests, which is its `sha`."""
    machine = new_machine(awkward_upstream.path)
    machine.sha, machine.image = awkward_upstream.sha, awkward_image
    return machine


@pytest.fixture(scope="session")
def registry_server(podman, tmp_path_factory):
    with serve_registry(tmp_path_factory.mktemp("registry")) as server:
        yield server


@pytest.fixture
def repository(registry_server):
    """A repository of its own in a real registry."""
    return f"{registry_server.address}/test/r{os.urandom(4).hex()}"


@pytest.fixture(scope="session")
def _new_quay(registry_server, tmp_path_factory):
    with serve_quay(registry_server.address, tmp_path_factory.mktemp("quay")) as new_quay:
        yield new_quay


@pytest.fixture
def quay(_new_quay):
    """The real registry as Quay would show it. `own` is a repository of this test's own."""
    server = _new_quay()
    server.own = server.repository(f"q{os.urandom(4).hex()}")
    return server


@pytest.fixture(scope="session")
def stand_in_gpus(podman):
    """CDI kinds, with the names that nvidia-ctk gives. Each GPU is a node that leads to /dev/null.

    `working` has two GPUs; `blind` resolves but adds none; in `divided`, MIG has cut GPU 0 in two.
    """
    kinds = {name: f"torchrepro.test/{name}{os.getpid()}" for name in ("working", "blind", "divided")}
    whole = {"0": [0], "1": [1], "GPU-0abc": [0], "GPU-1abc": [1], "all": [0, 1]}
    divided = {"0:0": [0], "0:1": [0], "MIG-0abc": [0], "MIG-1abc": [0], "all": [0]}
    paths = []
    for name, kind in kinds.items():
        node, listed = "/dev/other" if name == "blind" else "/dev/nvidia", []
        for device, numbers in (divided if name == "divided" else whole).items():
            nodes = [{"path": f"{node}{number}", "hostPath": "/dev/null"} for number in numbers]
            listed.append({"name": device, "containerEdits": {"deviceNodes": nodes}})
        paths.append(Path("/var/run/cdi", f"{kind.replace('/', '-')}.json"))
        try:
            write_atomically(paths[-1], json.dumps({"cdiVersion": "0.5.0", "kind": kind, "devices": listed}).encode())
        except PermissionError:
            lacking("a stand-in GPU needs write access to /var/run/cdi")
    yield SimpleNamespace(**kinds)
    for path in paths:
        path.unlink()


@pytest.fixture(scope="session")
def wheels(tmp_path_factory):
    """The pytest that runs these tests, packed up again, so that no index is needed."""
    folder = tmp_path_factory.mktemp("wheels")
    for name in ("pytest", "pytest_timeout", "pluggy", "iniconfig", "packaging", "pygments"):
        found = importlib.metadata.distribution(name)
        with zipfile.ZipFile(folder / f"{name}-{found.version}-py3-none-any.whl", "w") as wheel:
            for file in found.files:
                is_spare = "lexers" in file.parts and file.stem not in ("__init__", "_mapping", "diff", "python")
                if ".." not in file.parts and file.suffix != ".pyc" and not is_spare:  # Those take long to install.
                    wheel.write(file.locate(), str(file))
    return folder


@pytest.fixture
def webhook(machine):
    hook = SimpleNamespace(posts=[], statuses=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            hook.posts.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(hook.statuses.pop(0) if hook.statuses else 200, self.path)
            self.send_header("Location", self.path)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        hook.url = machine.env["TORCHREPRO_WEBHOOK_URL"] = f"http://127.0.0.1:{server.server_port}/{WEBHOOK_SECRET}"
        yield hook
        server.shutdown()

"""Drive torchrepro as a user does: a machine with its own state, and an upstream to commit to."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import threading
import time
import venv
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path

import msgspec
import pytest
import requests
import yaml

import fork_server
from torchrepro.model.changes import CHANGES_FILE
from torchrepro.model.run import Run

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TORCHREPRO = (sys.executable, "-m", "torchrepro")
NOX = (sys.executable, "-m", "nox", "-f", str(ROOT / "noxfile.py"))
INVOKE = (sys.executable, "-m", "invoke")
WEBHOOK_SECRET = "s3cret-path"
_NOT_INHERITED = ("GITHUB_", "ACTIONS_", "QUAY_", "RHEL_", "TORCHREPRO_", "CUDA_", "NVIDIA_", "HIP_", "ROCR_")


def lacking(reason):
    """CI has everything that the tests need, so there a missing piece is a failure."""
    (pytest.fail if os.environ.get("TORCHREPRO_REQUIRE_ENGINE") else pytest.skip)(reason)


@cache
def nox_sessions():
    """The tags of each session, in the order of `nox --list`."""
    listing = subprocess.check_output([*NOX, "--list"], text=True)
    return {name: tags.split(",") for name, tags in re.findall(r"^- (\S+)(?: \[(.*?)\])?", listing, re.MULTILINE)}


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


@contextmanager
def daemon(argv, log, env):
    with log.open("wb") as file, subprocess.Popen(argv, stdout=file, stderr=file, env=env) as process:
        try:
            yield
        finally:
            process.terminate()


def install_beside_ours(source, env):
    """Make an environment that has `source` installed, and borrows our dependencies to save downloading them."""
    venv.create(env, symlinks=True)
    # Our own torchrepro stays out: .pth files do not nest.
    (next(env.glob("lib/*/site-packages")) / "lent.pth").write_text(sysconfig.get_path("purelib"))
    pip = [sys.executable, "-m", "pip", "--python", env / "bin/python"]
    subprocess.run([*pip, "install", "--no-deps", "--no-build-isolation", "--ignore-installed", source], check=True)


def case_file(body, imports="os, signal, sys, time, unittest"):
    """A test file whose class `T` has this body."""
    indented = "".join(f"    {line}\n" for line in body.strip("\n").splitlines())
    return (
        f"import {imports}\nimport torch\nfrom torch.testing._internal.common_utils import TestCase, run_tests\n\n"
        f"class T(TestCase):\n{indented}\nif __name__ == '__main__':\n    run_tests()\n"
    )


@dataclass
class Upstream:
    path: Path

    def git(self, *arguments):
        identity = {"NAME": "Test", "EMAIL": "test@example.invalid"}
        env = {f"GIT_{role}_{key}": value for role in ("AUTHOR", "COMMITTER") for key, value in identity.items()}
        env = {**os.environ, **env, "GIT_CONFIG_GLOBAL": os.devnull}
        command = ["git", "-c", "protocol.file.allow=always", *map(str, arguments)]
        return subprocess.check_output(command, cwd=self.path, env=env, text=True).strip()

    def read(self, name):
        return (self.path / name).read_text()

    def commit(self, files=(), message=None):
        """A value of None deletes the file, and a pair replaces text in it."""
        for name, content in dict(files).items():
            path = self.path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                path.unlink()
            elif isinstance(content, tuple):
                assert content[0] in path.read_text()
                path.write_text(path.read_text().replace(*content))
            else:
                path.write_text(content)
        self.git("add", "--all")
        # A commit of its own for each test, so that no two share an image.
        self.git("commit", "--quiet", "--allow-empty", "-m", message or "Change", "-m", os.urandom(8).hex())
        return self.git("rev-parse", "HEAD")


@dataclass
class Done:
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def output(self):
        return self.stdout + self.stderr


@dataclass
class Machine:
    path: Path
    upstream: Path | None = None
    env: dict = field(default_factory=dict)
    launcher: tuple = TORCHREPRO

    def __post_init__(self):
        (self.path / "bin").mkdir(parents=True)
        (self.config / "platforms").mkdir(parents=True)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        path = f"{self.path / 'bin'}{os.pathsep}{os.environ['PATH']}"
        own = {"TORCHREPRO_HOME": str(self.home), "TORCHREPRO_GPU_LOCKS": str(self.path / "gpu-locks"), "PATH": path}
        own["TORCHREPRO_PARALLEL"] = "2"  # Or the runs of a search would depend on how busy this host is.
        own |= {"DOCKER_HOST": f"unix://{self.path}/no-docker", "XDG_STATE_HOME": str(self.path / "state")}
        self.env = {**inherited, **own, **self.env}
        self.show_gpus(0)

    @property
    def home(self):
        return self.path / "home"

    @property
    def config(self):
        return self.path / "config"

    def program(self, name, script):
        (self.path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.path / "bin" / name).chmod(0o755)

    def show_gpus(self, count, model="NVIDIA H100", used=()):
        """`used` is each one's memory in MiB. The others tell none, like a GPU that MIG has divided."""
        listing = "".join(f"echo 'GPU {i}: {model} (UUID: GPU-{i}abc)';" for i in range(count))
        sizes = [*used, *["[Insufficient Permissions]"] * count]
        memory = "".join(f"echo 'GPU-{i}abc, {sizes[i]}';" for i in range(count))
        script = f'case "$1" in --query-gpu=uuid,memory.used) {memory}; *) {listing}; esac'
        self.program("nvidia-smi", script if count else "echo 'No devices were found'; exit 6")

    def configure(self, **settings):
        """Change keys of the sample platform."""
        path = self.config / "platforms" / "sample.yml"
        current = yaml.safe_load(path.read_text()) if path.exists() else {"extends": "sample"}
        path.write_text(yaml.safe_dump(current | settings))

    def own_store(self):
        """An image store that is empty but for what this machine puts in it."""
        driver = self.podman("info", "--format={{.Store.GraphDriverName}}")
        settings = f'[storage]\ndriver = "{driver}"\ngraphroot = "{self.path}/store"\nrunroot = "{self.run_root}"\n'
        (self.path / "storage.conf").write_text(settings)
        self.env["CONTAINERS_STORAGE_CONF"] = str(self.path / "storage.conf")

    @property
    def run_root(self):
        # podman refuses a path longer than 50 characters.
        return Path("/tmp", f"torchrepro-test-{abs(hash(self.path)):x}")

    def clean_up(self):
        if (self.path / "storage.conf").exists():  # Never a store that the developer's environment names.
            self.podman("rm", "--all", "--force", "--time=0")
            self.podman("rmi", "--all", "--force")
            shutil.rmtree(self.run_root, ignore_errors=True)
        elif built := self._built_images():
            subprocess.run(["podman", "rmi", "--force", "--no-prune", *built], env=self.env, capture_output=True)

    def _built_images(self):
        images = []
        for path in self.home.glob("runs/*/run.json"):
            with suppress(ValueError):  # A test may have damaged it.
                images += new_images(json.loads(path.read_bytes()))
        return images

    def podman(self, *arguments):
        line = ["podman", *map(str, arguments)]
        for _ in range(3 * (arguments[0] == "images")):  # A listing fails if another test removes an image meanwhile.
            with suppress(subprocess.CalledProcessError):
                return subprocess.check_output(line, env=self.env, text=True).strip()
        return subprocess.check_output(line, env=self.env, text=True).strip()

    def containers(self, record):
        """Those of the process that made the record."""
        label = next(word for word in record["steps"][-1]["command"].split() if word.startswith("torchrepro.owner="))
        return self.podman("ps", "--all", "--quiet", f"--filter=label={label}").split()

    def records(self):
        records = [json.loads(path.read_text()) for path in self.home.glob("runs/*/run.json")]
        for record in records:
            if (folder := self.home / "runs" / record["id"]).joinpath(CHANGES_FILE).exists():
                record |= json.loads(msgspec.json.encode(Run.open(folder).record))
        return sorted(records, key=lambda record: record["started"])

    @property
    def options(self):
        upstream = ["--upstream", self.upstream] if self.upstream else []
        return ["--platform", "sample", "--config-dir", self.config, *upstream]

    def call(self, *argv, code=0, cwd=None, **options):
        """Run a program to its end. `options` go to `subprocess.run`, and with any of them it is never a fork."""
        argv, cwd = list(map(str, argv)), cwd or self.path
        if not options and fork_server.can_run(argv, self.env):
            done = fork_server.run(argv, self.env, cwd, timeout=600)
        else:
            options.setdefault("stdin", None if "input" in options else subprocess.DEVNULL)
            done = subprocess.run(argv, env=self.env, cwd=cwd, capture_output=True, timeout=600, **options)
        result = Done(done.returncode, done.stdout.decode(), done.stderr.decode())
        assert "This is a bug in torchrepro" not in result.stderr, result.stderr
        assert code in (None, result.code), result.output[-6000:]
        return result

    def run(self, command, *arguments, **options):
        """A command on the sample platform."""
        return self.call(*self.launcher, command, *self.options, *arguments, **options)

    def inspect(self, command, *arguments, **options):
        """A command that takes a RUN, as JSON."""
        return self.run(command, *arguments, "--json", **options).json

    def test(self, sha, *arguments, category="cpu", **options):
        return self.run("test", "--category", category, "--sha", sha, "--json", *arguments, **options).json

    @contextmanager
    def started(self, *argv, cwd=None):
        with (self.path / "output.txt").open("ab") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(list(map(str, argv)), env=self.env, cwd=cwd or self.path, **streams)
            try:
                yield process
            finally:
                process.terminate()
                process.wait()

    def wait_for_log(self, text):
        return wait_for(lambda: [log for log in self.home.glob("runs/*/logs/*") if text in log.read_bytes()])[-1]


def new_images(record):
    steps = record["steps"] if record["host"]["engine"] == "podman" else []
    return [
        step["image"] for before, step in pairwise(steps) if before["kind"] == "install" and step["kind"] == "verify"
    ]


def outcomes(record):
    return {step["name"]: step["outcome"] for step in record["steps"]}


def failed_ids(record):
    return [failure["id"] for failure in record["failures"]]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@dataclass
class RegistryServer:
    address: str
    env: dict

    def tags(self, repository, auth=None):
        answer = requests.get(f"http://{self.address}/v2/{repository.partition('/')[2]}/tags/list", auth=auth)
        return answer.json().get("tags") or []


@contextmanager
def serve_registry(folder, password_file=None):
    if not shutil.which("docker-registry"):
        lacking("docker-registry is not installed")
    address = f"127.0.0.1:{free_port()}"
    storage = {"filesystem": {"rootdirectory": str(folder / "data")}, "delete": {"enabled": True}}
    settings = {"version": 0.1, "storage": storage, "http": {"addr": address}, "log": {"level": "error"}}
    if password_file:
        settings["auth"] = {"htpasswd": {"realm": "test", "path": str(password_file)}}
    (folder / "config.yml").write_text(yaml.safe_dump(settings))
    (folder / "registries.conf").write_text(f'[[registry]]\nlocation = "{address}"\ninsecure = true\n')
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["docker-registry", "serve", folder / "config.yml"], **quiet) as server:
        try:
            wait_for(lambda: _answers(address))
            yield RegistryServer(address, {"CONTAINERS_REGISTRIES_CONF": str(folder / "registries.conf")})
        finally:
            server.kill()


@contextmanager
def serve_folder(folder):
    """With a folder for each project, this is a package index."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _answers(address):
    host, port = address.split(":")
    with socket.socket() as client:
        return client.connect_ex((host, int(port))) == 0

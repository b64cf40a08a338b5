"""Boxes that have no podman: one with Docker, one with Apptainer, and a container of the night's own image."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from knobs import Bisector, knob, native, other_python, python, write_upstream
from lab import ROOT, TORCHREPRO, Machine, case_file, daemon, lacking, wait_for

NOBODY = 65534
_PREPARED = "/opt/torchrepro-docker/usr/bin:/opt/torchrepro-docker/usr/sbin:/opt/torchrepro-tools/bin"
# Each is an ordinary user who can still read this checkout. Docker's daemon sees the first as one, and the kernel both.
_CAPABILITIES = ("--inh-caps=+dac_override", "--ambient-caps=+dac_override", "--securebits=+no_setuid_fixup")
_AS_USER = {
    "docker": ("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", *_CAPABILITIES),
    "apptainer": ("unshare", "--user", f"--map-user={NOBODY}", f"--map-group={NOBODY}"),
}
_TURNSTILE = """
def test_it(self):
    if port := os.environ.get("TURNSTILE"):  # It waits until whoever listens there lets it through.
        socket.create_connection(("127.0.0.1", int(port))).recv(1)
"""


def tool(name):
    return shutil.which(name, path=f"{_PREPARED}:{os.environ['PATH']}") or lacking(f"{name} is not installed")


def lend_apptainer(folder):
    """Put it into a folder of PATH. It looks for its helpers on PATH, and conda-forge has them beside it."""
    program = Path(tool("apptainer"))
    (folder / "apptainer").write_text(f'#!/bin/sh\nPATH=$PATH:{program.parent} exec {program} "$@"\n')
    (folder / "apptainer").chmod(0o755)


@contextmanager
def serve_docker():
    """Start a daemon that shares nothing with any other, and touches no network setting."""
    if os.geteuid():
        lacking("Docker's daemon needs root")
    folder = Path(tempfile.mkdtemp(prefix="dockerd-", dir="/tmp"))  # A socket's path must be short.
    folder.chmod(0o755)
    env = {**os.environ, "PATH": f"{_PREPARED}:{os.environ['PATH']}"}
    unwanted = json.dumps(["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"])
    (folder / "containerd.toml").write_text(f"version = 2\ndisabled_plugins = {unwanted}\n")
    is_old = " 20." in subprocess.check_output([tool("dockerd"), "--version"], text=True)
    (folder / "daemon.json").write_text(json.dumps({"deprecated-key-path": f"{folder}/key.json"} if is_old else {}))
    containerd = f"--config {folder}/containerd.toml --root {folder}/c --state {folder}/s --address {folder}/c.sock"
    dockerd = (
        f"-H unix://{folder}/d.sock --config-file {folder}/daemon.json --containerd {folder}/c.sock --group {NOBODY}"
        f" --data-root {folder}/data --exec-root {folder}/exec --pidfile {folder}/pid --bridge none --iptables=false"
        " --ip6tables=false --ip-forward=false --ip-masq=false --userland-proxy=false"
    )
    # This daemon has no bridge, so its containers get the host's network, as .ci/containers.conf has it for podman.
    (folder / "bin").mkdir()
    (folder / "bin/docker").write_text(
        '#!/bin/sh\ncase "$*" in *--network=*) ;;\n'
        'run*|build*) verb=$1; shift; set -- "$verb" --network=host "$@";; esac\n'
        f'exec {tool("docker")} "$@"\n'
    )
    (folder / "bin/docker").chmod(0o755)
    (folder / "config").mkdir()
    (folder / "config/config.json").write_text("{}")  # podman reads DOCKER_CONFIG too, and stops if this is absent.
    client = {"DOCKER_HOST": f"unix://{folder}/d.sock", "DOCKER_CONFIG": str(folder / "config")}
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.callback(subprocess.run, ["umount", folder / "exec/netns/default"], capture_output=True)
        stack.enter_context(daemon([tool("containerd"), *containerd.split()], folder / "c.log", env))
        wait_for((folder / "c.sock").exists)
        stack.enter_context(daemon([tool("dockerd"), *dockerd.split()], folder / "d.log", env))
        wait_for(lambda: not subprocess.run([tool("docker"), "ps"], env=client, capture_output=True).returncode)
        yield SimpleNamespace(bin=folder / "bin", env=client)


def path_without_engines(folder):
    """Link every program on PATH into a folder, but for the engines."""
    folder.mkdir()
    for program in (one for name in ("/usr/bin", "/usr/sbin") for one in Path(name).iterdir()):
        if program.name not in ("podman", "docker", "apptainer") and not (folder / program.name).is_symlink():
            (folder / program.name).symlink_to(program)
    return folder


def inside(image, machine):
    """Return the line that starts torchrepro in a container. It borrows this Python, as the image has no packages."""
    lent = {Path(sys.base_prefix): "/lent", ROOT: ROOT, Path(sys.prefix): sys.prefix}
    lent |= {library: f"/usr/lib/{library.name}" for library in Path("/usr/lib").glob("*/libexpat.so.1")}
    volumes = [*(f"--volume={source}:{target}:ro" for source, target in lent.items())]
    volumes += [f"--volume={folder}:{folder}" for folder in filter(None, (machine.path, machine.upstream))]
    env = {"PYTHONPATH": f"{ROOT}/src:{sysconfig.get_path('purelib')}", "TORCHREPRO_HOME": machine.home}
    flags = [*volumes, *(f"--env={key}={value}" for key, value in env.items()), f"--workdir={machine.path}"]
    start = ["podman", "run", "--detach", "--rm", "--init", "--network=host", *flags, image, "sleep", "900"]
    pod = subprocess.check_output(start, text=True).strip()
    python = Path("/lent", Path(sys.executable).resolve().relative_to(Path(sys.base_prefix).resolve()))
    return pod, ("podman", "exec", "--interactive", pod, str(python), "-m", "torchrepro")


@pytest.fixture(scope="session")
def pushed(podman, sample, registry_server, tmp_path_factory):
    """A red night that podman built and pushed. The second of its three Python commits broke one test.

    Before those come the `earlier` ones, which turn a knob in Python and then one in C++ that no test reads.
    """
    folder = tmp_path_factory.mktemp("pushed")
    upstream = write_upstream(sample, folder / "upstream")
    machine, repository = (
        Machine(folder / "machine", upstream.path, registry_server.env),
        f"{registry_server.address}/n/t",
    )
    start = upstream.commit({"test/test_turnstile.py": case_file(_TURNSTILE, "os, socket")})
    earlier = [start, upstream.commit(python("early")), upstream.commit(native("late"))]
    commits = Bisector(machine, upstream, earlier[-1], "podman").history(other_python(), python("a"), other_python())
    settings = {"registry": repository, "categories": {"cpu": {"critical": ["test_knobs"]}}}
    machine.configure(**settings)
    machine.run("nightly", "--sha", commits[-1], "--categories=cpu", "--push", code=1)
    record = next(one for one in machine.records() if one["category"] == "cpu")
    assert [failure["id"] for failure in record["failures"]] == [knob("a")]
    yield SimpleNamespace(
        upstream=upstream.path,
        commits=commits,
        earlier=earlier,
        record=record,
        settings=settings,
        env=registry_server.env,
        ref=f"{repository}@{record['image']['digest']}",
        programs=path_without_engines(folder / "programs"),
        apptainer_store=folder / "apptainer",
    )
    machine.clean_up()


@pytest.fixture(scope="session")
def dockerd():
    with serve_docker() as server:
        yield server


@pytest.fixture
def new_box(pushed, new_machine, tmp_path, request):
    """Make a machine on which this engine is the only one. `as_user` runs torchrepro there without root."""
    with ExitStack() as stack:

        def make(engine, as_user=False):
            own = Path(shutil.copytree(pushed.upstream, tmp_path / f"upstream-{os.urandom(2).hex()}"))
            machine = new_machine(own, **pushed.env)
            machine.configure(**pushed.settings)
            machine.engine, folders = engine, [machine.path / "bin"]
            if engine == "docker":
                server = request.getfixturevalue("dockerd")
                machine.env |= server.env
                folders.append(server.bin)
            elif engine == "apptainer":
                lend_apptainer(machine.path / "bin")
                pushed.apptainer_store.mkdir(exist_ok=True)  # Converting the image takes a while.
                (machine.home / "cache").mkdir(parents=True)
                (machine.home / "cache/apptainer").symlink_to(pushed.apptainer_store)
            elif engine == "pod":
                machine.pod, machine.launcher = inside(pushed.record["image"]["id"], machine)
                stack.callback(subprocess.run, ["podman", "rm", "-ft0", machine.pod], capture_output=True)
            if engine not in ("podman", "pod"):
                machine.env["PATH"] = os.pathsep.join(map(str, (*folders, pushed.programs)))
                stack.callback(machine.env.update, PATH=os.environ["PATH"])
            if as_user and engine in _AS_USER:
                machine.env["HOME"] = str(machine.path)
                machine.launcher = (*_AS_USER[engine], *TORCHREPRO)
            if as_user and engine == "docker":
                subprocess.run(["chown", "-R", f"{NOBODY}:{NOBODY}", tmp_path], check=True)
            return machine

        yield make

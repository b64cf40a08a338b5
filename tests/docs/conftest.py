"""A reader with a bare clone, for whom the sample and servers on loopback stand in for all that the pages name."""

import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml
from aiosmtpd.controller import Controller
from aiosmtpd.handlers import Sink

from lab import PAGES, ROOT, TORCHREPRO, Machine, Upstream, case_file, free_port, lacking
from ssh_server import SSHD, serve_ssh

BROKEN = "test/test_autograd.py::TestAutograd::test_grad_accumulates"


def copy_working_tree(clone):
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)


def write_two_nights(sample, upstream):
    """A green night and a red one, with the files that the pages name. They are one commit apart, to bisect quickly."""
    upstream.git("reset", "--quiet", "--hard", sample.nights[-2])
    named = {f"test/test_{name}.py": case_file("def test_it(self): pass") for name in ("nn", "dlpack", "type_info")}
    named["torch/optim/adam.py"] = ""
    good = upstream.commit(named | {".gitignore": ("/torch/lib/\n", ""), "torch/lib/librccl.so.1": ""})
    upstream.git("cherry-pick", "--no-commit", sample.culprits[BROKEN])
    bad = upstream.commit()
    for day, sha in enumerate((good, bad), 1):
        message = f"2026-09-0{day} nightly release ({sha})"
        night = upstream.git("commit-tree", f"{sha}^{{tree}}", "-p", "nightly", "-m", message)
        upstream.git("branch", "--force", "nightly", night)
    return good, bad


def write_config(machine, gpus, ops):
    """Every shipped platform and suite becomes the sample, so that no command can reach what they point at."""
    quick = {"critical": ["test_autograd"]}
    stand_in = {"extends": "sample", "gpu": {"cdi_kind": gpus}, "categories": {"cpu": quick, "sgpu": quick}}
    files = {f"platforms/{path.name}": stand_in for path in ROOT.glob("config/platforms/[!_]*.yml")}
    files |= {f"suites/{path.name}": {"extends": "sample"} for path in ROOT.glob("config/suites/[!_]*.yml")}
    del files["platforms/sample.yml"], files["suites/sample.yml"]
    files["platforms/windows.yml"] = stand_in | {"engine": "host", "matrix": {"builds": {"py312-cu130": {}}}}
    external = {"repository": str(ops.path), "commit": ops.git("rev-parse", "HEAD"), "paths": ["test_ops.py"]}
    files["suites/iree-torch-ops.yml"] = {"external": external, "categories": {"cpu": {}}, "env": {"PIP_NO_INDEX": 1}}
    probe = "import ctypes, torch; ctypes.CDLL(torch.__path__[0] + '/lib/librccl.so.1')"
    libraries = {"names": ["librccl"], "probe": probe}
    files["suites/rccl.yml"] = {"libraries": libraries, "categories": {"mgpu": {"sanity": ["test_nn"]}}}
    (machine.config / "suites").mkdir()
    for name, settings in files.items():
        (machine.config / name).write_text(yaml.safe_dump(settings))


def save_examples(clone, config):
    """A YAML block that starts with `# FOLDER/platforms/NAME.yml` is saved. Each FOLDER leads to the stand-ins."""
    for page in PAGES:
        for folder, name, text in re.findall(r"```yaml\n# (\w+)/(\S+\.yml)\n(.*?)```", page.read_text(), re.DOTALL):
            if not (clone / folder).is_symlink():
                (clone / folder).symlink_to(config)
            (config / name).write_text(text)


@contextmanager
def serve_token_and_take_posts():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"value": "token"}')

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/?version=1"
        server.shutdown()


@pytest.fixture(scope="session")
def reader(sample, stand_in_gpus, registry_server, wheels, tmp_path_factory):
    """A machine on which last night was red. It has the `clone`, and the `placeholders` of the pages."""
    folder = tmp_path_factory.mktemp("reader")
    upstream, ops, clone = Upstream(folder / "upstream"), Upstream(folder / "ops"), folder / "clone"
    shutil.copytree(sample.path, upstream.path)
    good, bad = write_two_nights(sample, upstream)
    ops.path.mkdir()
    ops.git("init", "--quiet")
    ops.commit({"test_ops.py": "def test_it(): import torch\n"})

    machine = Machine(folder / "machine", upstream.path, registry_server.env)
    machine.show_gpus(2)
    write_config(machine, stand_in_gpus.working, ops)
    copy_working_tree(clone)
    save_examples(clone, machine.config)
    shutil.copytree(wheels, clone / "dist")
    (clone / "build").mkdir()
    machine.call("cc", "-shared", "-xc", os.devnull, "-o", clone / "build/librccl.so.1")
    fixed = Upstream(shutil.copytree(upstream.path, folder / "pytorch"))
    fixed.git("revert", "--no-commit", bad)

    with ExitStack() as stack:
        url = stack.enter_context(serve_token_and_take_posts())
        smtp = Controller(Sink(), "127.0.0.1", free_port())
        smtp.start()
        stack.callback(smtp.stop)
        stack.callback(machine.clean_up)
        ours = str(Path(sys.executable).parent)
        machine.env |= {
            "PATH": os.pathsep.join(entry for entry in machine.env["PATH"].split(os.pathsep) if entry != ours),
            "TORCHREPRO_PLATFORM": "cuda",  # Otherwise a commit means its newest run on any platform.
            "TORCHREPRO_UPSTREAM": str(upstream.path),
            "TORCHREPRO_REGISTRY": f"{registry_server.address}/test/docs",
            "TORCHREPRO_CONFIG_DIR": str(machine.config),
            "TORCHREPRO_SMTP_SERVER": f"127.0.0.1:{smtp.port}",
            "TORCHREPRO_SMTP_SECURITY": "none",
            "TORCHREPRO_SMTP_SENDER": "ci@example.invalid",
            "ACTIONS_ID_TOKEN_REQUEST_TOKEN": "token",
            "PYTORCH_SHA": bad,
            **dict.fromkeys(("TORCHREPRO_WEBHOOK_URL", "ACTIONS_ID_TOKEN_REQUEST_URL", "RELAY_URL"), url),
            **dict.fromkeys(("CRCR_CALLBACK_URL", "GITHUB_API_URL", "GITHUB_SERVER_URL"), url),
        }
        if not SSHD:
            lacking("sshd is not installed")
        box = stack.enter_context(serve_ssh(folder / "ssh"))
        box.log_in_with(machine.env | {"HOME": Path.home(), "TORCHREPRO_HOME": folder / "box"})
        machine.env["TORCHREPRO_SSH"] = box.command
        nightly = ("env", "GITHUB_EVENT_NAME=schedule", *TORCHREPRO, "nightly", "--categories=cpu,sgpu", "--push")
        machine.call(*nightly, "--sha", good)
        machine.call(*TORCHREPRO, "build", "--output", folder / "wheel")
        _, red, _ = machine.call(*nightly, "--json", code=1).json["runs"]
        machine.clone = clone
        machine.placeholders = {
            "abc123": bad[:7],
            "8658e1d": bad[:7],
            "RUN": red["id"],
            "ID": BROKEN,
            "~/pytorch": fixed.path,
            "WHEEL-FOLDER": folder / "wheel",
            "RECORDS-FOLDER": shutil.copytree(red["path"], folder / "records"),
            "IMAGE": f"localhost/torchrepro-sample:{bad}-py312-cu130",
            "--notify-webhook": "--notify-webhook --webhook-format slack",  # A loopback address does not tell.
        }
        yield machine
        layers = [record["image"]["id"] for record in machine.records() if record["image"]["layer"]]
        machine.call("podman", "rmi", "--no-prune", *layers, code=None)

import json
import os
import shutil
import ssl
import subprocess
from pathlib import Path

import pytest
from filelock import FileLock

from acceptance import real_pytorch
from lab import Upstream

HERE = Path(__file__).parent
# benchmarks/compiles.py works in this folder too.
FOLDER = real_pytorch.CACHE / "compiled"


class Host:
    """A host whose build tree and compiler cache outlast the run."""

    def __init__(self, upstream):
        self.upstream = upstream
        self.base = upstream.git("rev-parse", "origin/main")

    def run(self, *command, code=0):
        options = ["--platform=small", "--config-dir", FOLDER / "config", "--upstream", self.upstream.path]
        argv = [*map(str, (*command, *options)), "--registry=none", "--json"]
        env = os.environ | {"TORCHREPRO_HOME": str(FOLDER / "home")}
        with (FOLDER / "output.log").open("a") as log:  # To follow while it runs.
            done = subprocess.run(argv, env=env, stdout=subprocess.PIPE, stderr=log, text=True)
        assert done.returncode == code, f"{done.stdout[-3000:]}\nSee {log.name}."
        return json.loads(done.stdout)

    def remove_images(self):
        listing = ["podman", "images", "--all", "--quiet", "--filter=label=torchrepro.platform=small"]
        if images := subprocess.check_output(listing, text=True).split():
            subprocess.run(["podman", "rmi", "--force", "--no-prune", *dict.fromkeys(images)], capture_output=True)


@pytest.fixture(scope="session")
def host():
    pristine = real_pytorch.repository((HERE / "prepare_source.sh").read_text())
    FOLDER.mkdir(exist_ok=True)
    with FileLock(FOLDER / "lock"):
        for name in ("config", "upstream"):
            shutil.rmtree(FOLDER / name, ignore_errors=True)
        (FOLDER / "output.log").unlink(missing_ok=True)
        shutil.copytree(HERE / "config", FOLDER / "config")
        if bundle := ssl.get_default_verify_paths().cafile:  # So that pip trusts what this host trusts.
            with (FOLDER / "config/platforms/small.yml").open("a") as platform:
                platform.write(f"ca_bundle: {json.dumps(bundle)}\n")
        Upstream(FOLDER).git("clone", "--quiet", pristine, "upstream")
        host = Host(Upstream(FOLDER / "upstream"))
        host.remove_images()
        yield host
        host.remove_images()

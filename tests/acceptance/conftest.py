import json
import os
import subprocess

import pytest

import bootstrap
from acceptance import real_pytorch


@pytest.fixture(scope="session")
def pytorch():
    return real_pytorch.prepare()


@pytest.fixture
def run_session(pytorch, tmp_path):
    """Run a nox session on real PyTorch as a user would, check its exit code, and return its record."""

    def run(session, *options, image=pytorch.image, code=0):
        common = ["--platform", "cpu", "--image", image, "--sha", pytorch.sha, "--upstream", pytorch.upstream]
        done = subprocess.run(
            [bootstrap.ROOT / "scripts/nox", "-s", session, "--", *common, "--registry=none", *options, "--json"],
            cwd=tmp_path,
            env=os.environ | {"TORCHREPRO_HOME": str(tmp_path / "home")},
            stdout=subprocess.PIPE,
        )
        assert done.returncode == code
        return json.loads(done.stdout)

    return run

import json
import os
import subprocess

import pytest

import bootstrap
from acceptance import real_pytorch
from lab import TORCHREPRO


@pytest.fixture(scope="session")
def pytorch():
    return real_pytorch.prepare()


@pytest.fixture
def run(tmp_path):
    def run(*argv, code):
        env = os.environ | {"TORCHREPRO_HOME": str(tmp_path / "home")}
        done = subprocess.run([*argv, "--json"], cwd=tmp_path, env=env, stdout=subprocess.PIPE)
        assert code in (None, done.returncode)
        return json.loads(done.stdout)

    return run


@pytest.fixture
def run_command(run):
    return lambda *arguments, code=0: run(*TORCHREPRO, *arguments, "--registry=none", code=code)


@pytest.fixture
def run_session(pytorch, run):
    """Run a nox session on real PyTorch as a user would, check its exit code, and return its record."""

    def run_session(session, *options, image=pytorch.image, code=0):
        common = [
            "--platform=cpu",
            "--registry=none",
            "--image",
            image,
            "--sha",
            pytorch.sha,
            "--upstream",
            pytorch.upstream,
        ]
        return run(bootstrap.ROOT / "scripts/nox", "-s", session, "--", *common, *options, code=code)

    return run_session

import subprocess
from types import SimpleNamespace

import pytest

from lab import ROOT, install_beside_ours, lacking

RELEASE = "2a22eaa"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The released commit, installed: its `tree`, its `python` and its command, `torchrepro`."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        lacking(f"this clone does not have the released commit {RELEASE}; try `git fetch --unshallow`")
    tree, env = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("release-env")
    subprocess.run(["tar", "--extract"], cwd=tree, input=archive.stdout, check=True)
    install_beside_ours(tree, env)
    return SimpleNamespace(tree=tree, python=env / "bin/python", torchrepro=env / "bin/torchrepro")

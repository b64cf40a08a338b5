import subprocess
from types import SimpleNamespace

import pytest

from lab import ROOT, install_beside_ours, lacking

RELEASES = ["2a22eaa", "4836d35"]


@pytest.fixture(
    scope="session",
    params=[pytest.param(commit, marks=pytest.mark.xdist_group(f"release-{commit}")) for commit in RELEASES],
)
def release(request, tmp_path_factory):
    """Each released `commit`, installed: its `tree`, its `python` and its command, `torchrepro`."""
    commit = request.param
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        lacking(f"this clone does not have the released commit {commit}; try `git fetch --unshallow`")
    tree, env = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("release-env")
    subprocess.run(["tar", "--extract"], cwd=tree, input=archive.stdout, check=True)
    install_beside_ours(tree, env)
    return SimpleNamespace(commit=commit, tree=tree, python=env / "bin/python", torchrepro=env / "bin/torchrepro")

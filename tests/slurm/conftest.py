import os
import shutil
from pathlib import Path

import pytest

from slurm_cluster import serve_slurm


@pytest.fixture(scope="session")
def cluster(podman):
    with serve_slurm() as served:
        yield served


@pytest.fixture
def login(cluster, pushed, new_machine, stand_in_gpus, tmp_path):
    """A login node, which has neither an engine nor a GPU. Its registry has a red night."""
    machine = new_machine(Path(shutil.copytree(pushed.upstream, tmp_path / "upstream")), **pushed.env)
    machine.configure(**pushed.settings, gpu={"cdi_kind": stand_in_gpus.working})
    machine.env["PATH"] = os.pathsep.join(map(str, (machine.path / "bin", cluster.bin, pushed.programs)))
    machine.env["CALLS_TO_SLURM"] = str(machine.path / "slurm-calls")
    yield machine
    cluster.empty()
    machine.env["PATH"] = os.environ["PATH"]

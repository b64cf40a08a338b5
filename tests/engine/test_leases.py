"""Hosts that share a state folder, where a lock does not hold across them."""

import os
import time
from types import SimpleNamespace

import pytest

from torchrepro.engine.lease import Lease, declare_ended, reap
from torchrepro.util.state import Home


@pytest.mark.parametrize("ending", ["silence", "Slurm's word"])
def test_no_host_clears_up_after_another_that_may_be_alive(tmp_path, monkeypatch, ending):
    home, cleared = Home(tmp_path / "state", tmp_path / "cache"), []
    engine = SimpleNamespace(name="podman", remove_owned=cleared.append)

    def reap_on(node):
        monkeypatch.setenv("SLURMD_NODENAME", node)
        reap(home, lambda _: engine)

    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    lease = Lease(home)
    lease.note_engine(engine)
    (files := lease.scratch / "files").mkdir()
    lease._lock.release()
    reap_on("n2")
    assert files.exists()

    if ending == "silence":
        os.utime(lease.path / "host", (time.time() - 3600,) * 2)
    else:
        declare_ended(home, lease.owner)
    reap_on("n2")
    assert (files.exists(), cleared) == (False, [])
    reap_on("n1")  # Only that host has the containers.
    assert (lease.path.exists(), cleared) == (False, [lease.owner])

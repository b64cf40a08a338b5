from types import SimpleNamespace

from lab import Upstream
from torchrepro.cli.commands.demo import _upstream
from torchrepro.engine.lease import Lease
from torchrepro.util.state import Home


def test_the_demo_reuses_its_upstream_and_deletes_nothing_of_that_name(tmp_path):
    home = Home(tmp_path, tmp_path / "cache")

    def upstream():
        lease = Lease(home)
        try:
            return _upstream(SimpleNamespace(home=home, lease=lease)).path
        finally:
            lease.release()

    notes = tmp_path / "demo-upstream/notes.txt"
    notes.parent.mkdir(parents=True)
    notes.write_text("Mine.")
    assert upstream() == upstream() == tmp_path / "demo-upstream-2"
    mine = Upstream(tmp_path / "demo-upstream-2")
    commit = mine.commit({"experiment.py": ""})
    assert upstream() == tmp_path / "demo-upstream-3"
    assert notes.exists() and mine.git("rev-parse", "HEAD") == commit

from types import SimpleNamespace

from lab import Upstream
from torchrepro.cli.commands.demo import _upstream
from torchrepro.engine.lease import Lease


def test_the_demo_reuses_its_upstream_and_deletes_nothing_of_that_name(bare):
    def upstream():
        lease = Lease(bare.state)
        try:
            return _upstream(SimpleNamespace(home=bare.state, lease=lease)).path
        finally:
            lease.release()

    notes = bare.home / "demo-upstream/notes.txt"
    notes.parent.mkdir(parents=True)
    notes.write_text("Mine.")
    assert upstream() == upstream() == bare.home / "demo-upstream-2"
    mine = Upstream(bare.home / "demo-upstream-2")
    commit = mine.commit({"experiment.py": ""})
    assert upstream() == bare.home / "demo-upstream-3"
    assert notes.exists() and mine.git("rev-parse", "HEAD") == commit

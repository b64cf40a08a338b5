"""Reading a context changes nothing on the host."""

from functools import cached_property

from direct import context_of
from torchrepro.workspace.context import Context


def test_only_prepare_engine_clears_up_after_a_killed_process(machine):
    with context_of(machine, engine="host") as context:
        left = context.home.state / "live" / "0badf00d"
        left.mkdir(parents=True)
        (left / "engine-host").touch()
        before = set(machine.path.rglob("*"))

        properties = [name for name, value in vars(Context).items() if isinstance(value, property | cached_property)]
        for name in properties:
            getattr(context, name)
        assert "engine" in properties and left.exists()
        assert set(machine.path.rglob("*")) == before

        assert context.prepare_engine() is context.engine
        assert not left.exists()
        assert (context.lease.path / "engine-host").exists()

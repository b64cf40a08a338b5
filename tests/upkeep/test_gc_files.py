import os
import time

from hypothesis import given
from hypothesis import strategies as st

from torchrepro.engine.host import HostEngine, HostImage
from torchrepro.engine.lease import Lease
from torchrepro.upkeep.gc import Item, choose
from torchrepro.upkeep.gc_pins import hold, release
from torchrepro.util.errors import Conclusion
from torchrepro.util.state import lock_for


def cache(machine, name, days_ago, size=10):
    path = machine.state.cache / name
    path.mkdir(parents=True)
    (path / "file").write_bytes(bytes(size))
    for entry in (path / "file", path):
        os.utime(entry, (time.time() - days_ago * 86400,) * 2)
    return path


def test_what_is_over_thirty_days_old_goes_even_without_podman(bare):
    old, new = bare.add_run(31), bare.add_run(29)
    gone = [old.path, cache(bare, "builds/a", 40, 2**20), cache(bare, "novel/a", 40)]
    gone += [cache(bare, "../reports/a", 40), cache(bare, "../answers/a", 40)]
    touched = cache(bare, "mirrors/a", 40)
    (touched / "file").touch()
    (gone[1] / "link").symlink_to(new.path)
    for entry in (gone[1] / "link", gone[1]):
        os.utime(entry, (1000, 1000), follow_symlinks=False)
    done = bare.tool("gc", "--dry-run")
    assert "Would free 1.0 MiB" in done.stdout and "podman is not installed" in done.stderr
    assert all(path.exists() for path in gone)
    assert bare.gc() == {old.record.id, "builds/a", "novel/a", "reports/a", "answers/a"}
    assert not any(path.exists() for path in gone) and (new.path / "run.json").exists() and touched.exists()
    assert not list(bare.home.rglob(".trash-*"))


def test_max_size_takes_the_oldest_until_the_rest_fits(bare):
    for name, days in (("b", 50), ("a", 40), ("c", 60)):
        cache(bare, f"fetched/{name}", days, 2**20)
    assert bare.gc("--max-size", "2.5m") == {"fetched/c"}


def test_a_command_on_another_host_can_be_attached_to_for_thirty_days(bare):
    for folder in ("remote-jobs", "attachments"):
        cache(bare, f"../{folder}/old", 31)
        cache(bare, f"../{folder}/new", 29)
    assert bare.gc("--max-size", "1") == {"remote-jobs/old", "attachments/old"}


def test_what_jobs_and_bisects_use_stays_until_they_end(bare):
    tree, _ = cache(bare, "builds/a", 40), cache(bare, "mirrors/a", 40)
    source, probe = bare.add_run(42).record, bare.add_run(41, purpose="bisect").record
    running = bare.add_run(40, conclusion=Conclusion.RUNNING, replay_of=source.id).record
    lease = Lease(bare.state)
    lease.note_run(running.id)
    hold(bare.state, "search", [])
    assert bare.gc("--max-size", "1") == set()
    release(bare.state, "search")
    with lock_for(tree):
        assert bare.gc() == {probe.id}
    lease.release()
    assert bare.gc() == {source.id, running.id, "builds/a", "mirrors/a"}


def test_a_damaged_hold_stops_gc(bare):
    run = bare.add_run(40)
    hold(bare.state, "search", [])
    (bare.home / "holds" / "search.json").write_text('["ab')
    assert "search.json is damaged" in bare.tool("gc", code=2).stderr
    assert run.path.exists()


def test_host_engine_images_go_unless_a_held_one_rests_on_them(bare):
    engine = HostEngine(bare.state.cache / "host", None)
    for digit, layers in (("1", ["tools"]), ("2", ["held", "tools"]), ("3", ["idle", "tools"])):
        cache(bare, f"host/roots/{layers[0]}", 40)
        engine._store(digit * 64, HostImage(digit * 64, layers, {}))
    hold(bare.state, "search", ["2" * 64])
    bare.gc()
    assert sorted(root.name for root in (engine.folder / "roots").iterdir()) == ["held", "tools"]
    release(bare.state, "search")
    bare.gc()
    assert not engine.images() and not list((engine.folder / "roots").iterdir())


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans(), st.sets(st.integers(0, 7))), max_size=8), st.integers(1, 8))
def test_nothing_goes_before_what_rests_on_it(shapes, max_size):
    items = [
        Item("image", str(at), "", 1, used, "held" * kept, tuple(str(n) for n in needs if n < at))
        for at, (used, kept, needs) in enumerate(shapes)
    ]
    left = list(items)
    for item in choose(items, 10, 7, max_size):
        left.remove(item)
        assert not item.kept and not any(item.id in other.needs for other in left)
    assert len(left) <= max_size or all(i.kept or any(i.id in other.needs for other in left) for i in left)

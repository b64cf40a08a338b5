"""A replay is exact, or says how it differs; and it gets no more than the config grants."""

import pytest
from msgspec.structs import replace

from direct import context_of
from records import write_run
from torchrepro.model.plan import Mount, Needs
from torchrepro.model.record import Host, ImageIdentity
from torchrepro.testing.differences import differences
from torchrepro.testing.replay import recorded_plan
from torchrepro.util.errors import UsageError

HOST = Host(engine="podman", cpu_features=("avx2",), secrets=("LICENCE",), variables=("OMP_NUM_THREADS=4",))
OTHER_VALUES = {
    **dict.fromkeys(("engine", "engine_version", "kernel", "machine", "ulimits", "driver"), "other"),
    **dict.fromkeys(("cpu_features", "gpus", "secrets"), ("other",)),
    **{"rootless": True, "selinux": True, "cpus": 99, "memory": 2**40, "variables": ("OMP_NUM_THREADS=1",)},
}


@pytest.fixture
def then(tmp_path):
    return write_run(tmp_path, {"a": "failed"}, host=HOST).record


def test_the_same_run_on_the_same_host_has_no_difference(then):
    assert differences(then, then) == []


# The engine's name tells whether it isolates, and a CPU's features say more than its model.
@pytest.mark.parametrize("fact", sorted(set(Host.__struct_fields__) - {"isolated", "cpu"}))
def test_every_fact_about_the_host_is_compared(then, fact):
    here = replace(then, host=replace(HOST, **{fact: OTHER_VALUES[fact]}))
    assert differences(then, here)
    assert differences(here, then)
    assert differences(replace(then, other_hosts=(here.host,)), then)


@pytest.mark.parametrize(
    ("was", "now", "line"),
    [
        ({}, {"side_by_side": 2}, "commands running at once: 1 then, 2 here"),
        ({"side_by_side": 2}, {}, "commands running at once: 2 then, 1 here"),
        ({}, {"image": ImageIdentity(ref="x", id="2" * 64)}, "image: 111111111111 then, 222222222222 here"),
        ({"edited": ("a.py",)}, {}, "edits: that run had 1 file from"),
        ({}, {"edited": ("a.py",)}, "edits: this run has 1 file from"),
        ({"host": replace(HOST, isolated=False, variables=None)}, {}, "its record does not say which"),
    ],
)
def test_how_it_ran_is_compared_too(then, was, now, line):
    (found,) = differences(replace(then, **was), replace(then, **now))
    assert line in found.text


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        ({"kind": "compile"}, "is not a test"),
        ({"needs": Needs(timeout=5, shm="host")}, "shared memory"),
        ({"needs": Needs(timeout=5, memlock=-1)}, "lock more memory"),
        ({"needs": Needs(timeout=5, mounts=(Mount("cache", "/x"),))}, "mount 'cache'"),
        ({"needs": Needs(timeout=5, mounts=(Mount("input", "/x", file="unpinned"),))}, "mount 'input'"),
    ],
)
def test_a_recorded_step_that_asks_for_more_than_the_config_grants_is_refused(machine, tmp_path, change, refusal):
    run = write_run(tmp_path, {"a": "failed"})
    with context_of(machine) as context:
        assert recorded_plan(context, run).steps
        run.record.steps[0] = replace(run.record.steps[0], **change)
        with pytest.raises(UsageError, match=refusal):
            recorded_plan(context, run)

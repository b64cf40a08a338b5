"""The index saves work, and never changes an answer."""

import random
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from lab import TORCHREPRO
from torchrepro.util.errors import Conclusion
from torchrepro.util.state import lock_for


def sql(statement):
    def damage(path):
        with closing(sqlite3.connect(path)) as connection, connection:
            assert connection.execute(statement).rowcount

    return damage


def turn_a_failure_into_a_pass(path):
    content = path.read_bytes()
    assert content.count(b"\xc4\x02fp") == 1
    path.write_bytes(content.replace(b"\xc4\x02fp", b"\xc4\x02pp"))


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "garbage": lambda path: path.write_bytes(random.Random(0).randbytes(9000)),
    "cut off": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    "one byte": turn_a_failure_into_a_pass,
    "another version": sql("PRAGMA user_version = 99"),
    "lost names": sql("DELETE FROM names"),
    "lost results": sql("DELETE FROM entries WHERE kind = 'results'"),
    "another's results": sql("UPDATE entries SET value = (SELECT max(value) FROM entries WHERE kind = 'results')"),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_it_is_made_again(past, damage):
    past.write(a="pf", b="kp")
    before = past.read()
    damage(past.machine.home / "cache/history/sample.sqlite")
    assert past.read() == before
    assert past.indexed == 2


def test_processes_at_once_agree_and_each_job_is_read_once(past):
    past.write(a="ppppfff", b="pkppppp")
    with ThreadPoolExecutor() as pool:
        done = list(pool.map(lambda _: past.machine.run("history", "--json"), range(3)))
    assert done[0].json == done[1].json == done[2].json
    assert sum(one.stderr.count("Indexing ") for one in done) == 7


def test_it_follows_a_job_that_gains_a_shard_is_run_again_or_is_removed(past):
    (old,) = past.write(a="p", b="p")
    past.run(1, {"a": "failed"}, shard=(1, 2))
    assert (past.rows("--nights=1"), past.indexed) == ({"a": "f"}, 1)
    assert past.found["nights"][0]["conclusions"] == {"cpu": "error"}
    past.run(1, {"b": "failed"}, shard=(2, 2))
    assert past.rows() == {"a": "pf", "b": "pf"}
    past.run(1, {"a": "passed"}, shard=(1, 2))
    assert (past.rows(), past.indexed) == ({"a": "pp", "b": "pf"}, 1)
    shutil.rmtree(old.path)
    assert (past.rows(), past.indexed) == ({"a": "p", "b": "f"}, 0)


def test_it_follows_a_running_job_to_its_end_or_its_death(past):
    run = past.run(0, {"a": "passed"}, conclusion=Conclusion.RUNNING)
    lease = past.machine.home / "live/job"
    lease.mkdir(parents=True)
    (lease / f"run-{run.record.id}").touch()

    def ending():
        return past.rows(), past.found["nights"][0]["conclusions"]["cpu"]

    with lock_for(lease):
        assert ending() == ({"a": "p"}, "running")
    assert ending() == ({"a": "p"}, "cancelled")
    later = past.run(1, {"b": "failed"})
    run.add_results(later.results())
    run.record.counts += later.record.counts
    run.record.conclusion = Conclusion.FAILURE
    run.save()
    shutil.rmtree(later.path)
    assert ending() == ({"a": "p", "b": "f"}, "failure")


def test_gc_knows_it(past):
    past.write(a="p")
    past.read()
    past.machine.program("podman", "exit 125")
    assert "history/sample.sqlite" in past.machine.call(*TORCHREPRO, "gc", "--max-size=1b", "--dry-run").stdout

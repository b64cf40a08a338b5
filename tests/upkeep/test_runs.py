from torchrepro.engine.lease import Lease
from torchrepro.model.record import Counts
from torchrepro.util.errors import Conclusion


def listed(machine, *arguments):
    return [run["id"] for run in machine.tool("runs", "--json", *arguments).json["runs"]]


def test_runs_come_newest_first_and_filters_apply_before_the_limit(bare):
    old = bare.add_run(3, platform="rocm", conclusion=Conclusion.FAILURE, counts=Counts(passed=1200, failed=2)).record
    new, middle = bare.add_run(1).record, bare.add_run(2, category="sgpu").record
    assert listed(bare) == [new.id, middle.id, old.id]
    assert listed(bare, "--limit", "1", "--platform", "rocm") == [old.id]
    assert listed(bare, "--category", "sgpu") == [middle.id]
    row = next(line for line in bare.tool("runs").stdout.splitlines() if old.id in line)
    assert " ".join(row.split()[3:]) == "rocm cpu aaaaaaaaaaaa failure 1,200 passed, 2 failed"
    assert "raise --limit" in bare.tool("runs", "--limit", "2").stderr


def test_unreadable_records_are_named(bare):
    cut, newer, whole = (bare.add_run(days) for days in (1, 2, 3))
    (cut.path / "run.json").write_text('{"format": 1, "id')
    (newer.path / "run.json").write_text('{"format": 99}')
    done = bare.tool("runs")
    assert whole.record.id in done.stdout
    assert f"{cut.path}/run.json is cut off" in done.stderr
    assert f"{newer.path}/run.json has format 99" in done.stderr


def test_a_run_is_running_only_while_its_process_lives(bare):
    run, lease = bare.add_run(0, conclusion=Conclusion.RUNNING), Lease(bare.state)
    lease.note_run(run.record.id)
    assert bare.tool("runs", "--json").json["runs"][0]["conclusion"] == "running"
    lease._lock.release()  # All that a SIGKILL does.
    assert bare.tool("runs", "--json").json["runs"][0]["conclusion"] == "cancelled"

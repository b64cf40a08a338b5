"""A large record is kept true by appending what each step changes."""

import json

import pytest
from msgspec.structs import replace

from records import write_run
from torchrepro.engine.lease import Lease, reap
from torchrepro.model.changes import CHANGES_FILE
from torchrepro.model.record import Case, Counts
from torchrepro.model.run import Run, StepSaver
from torchrepro.util.errors import Conclusion, UsageError
from torchrepro.util.state import Home


@pytest.fixture
def saver(tmp_path):
    """Of a running record that is too large to be saved whole."""
    run = write_run(tmp_path / "runs", {"a": "passed"}, conclusion=Conclusion.RUNNING)
    run.record.steps *= 200
    saver = StepSaver(run)
    saver.save(0)
    return saver


def fail_a_step(saver):
    record = saver.run.record
    index = len(record.steps)
    record.steps.append(replace(record.steps[0], outcome="running", counts=Counts()))
    saver.save(index)
    case = Case(f"test/test_x.py::T::test_{index}", "failed", ("failed",), index)
    saver.run.add_results([case])
    record.list_cases([case])
    record.counts += Counts(failed=1)
    record.steps[index] = replace(record.steps[index], outcome="failed", counts=Counts(failed=1))
    saver.save(index)


def test_each_step_writes_as_much_as_the_one_before_and_a_reader_sees_it(saver):
    run, sizes = saver.run, []
    first = (run.path / "run.json").stat()
    for _ in range(9):
        fail_a_step(saver)
        sizes.append((run.path / CHANGES_FILE).stat().st_size)
        assert Run.open(run.path).record == run.record
    assert sizes == [sizes[0] * count for count in range(1, 10)]
    last = (run.path / "run.json").stat()
    assert (last.st_ino, last.st_size, last.st_mtime_ns > first.st_mtime_ns) == (first.st_ino, first.st_size, True)


def test_whatever_else_changes_is_saved_with_the_next_step(saver):
    record = saver.run.record
    fail_a_step(saver)
    for change in (
        lambda: record.steps.__setitem__(200, replace(record.steps[200], outcome="retried")),
        lambda: record.inputs.update({"order.txt": "0" * 64}),
        lambda: record.notes.append("A note."),
        lambda: setattr(record, "conclusion", Conclusion.ERROR),
        lambda: None,
    ):
        change()
        fail_a_step(saver)
        assert Run.open(saver.run.path).record == record


def test_a_kill_at_any_byte_leaves_a_true_record_and_clearing_up_leaves_one_file(saver, tmp_path):
    run = saver.run
    for _ in range(2):
        fail_a_step(saver)
    file = run.path / CHANGES_FILE
    content, seen = file.read_bytes(), {}
    for length in (*range(0, len(content), 97), len(content) - 1):
        file.write_bytes(content[:length])
        cut = Run.open(run.path)
        assert len(cut.record.failures) == cut.record.counts.failed == len(list(cut.results())) - 1
        seen[tuple(step.outcome for step in cut.record.steps[200:])] = None
    assert list(seen) == [(), ("running",), ("failed",), ("failed", "running")]

    home = Home(tmp_path, tmp_path / "cache")
    dead = Lease(home).path
    dead.mkdir(parents=True)
    for marker in (dead / f"run-{run.record.id}", dead.with_suffix(".lock")):
        marker.touch()
    assert reap(home, None) == [run.record.id]
    stored = json.loads((run.path / "run.json").read_bytes())
    assert [step["outcome"] for step in stored["steps"][200:]] == ["failed", "cancelled"]
    assert (stored["format"], stored["counts"]["failed"], file.exists()) == (1, 1, False)


def test_a_lost_line_is_damage(saver):
    for _ in range(2):
        fail_a_step(saver)
    file = saver.run.path / CHANGES_FILE
    file.write_bytes(file.read_bytes().splitlines()[-1])
    with pytest.raises(UsageError, match="cut off or damaged"):
        Run.open(saver.run.path)

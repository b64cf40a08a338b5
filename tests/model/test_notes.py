"""Notes are told apart by kind, also in records that were stored without kinds."""

import json

import pytest
from msgspec.structs import replace

from records import write_run
from torchrepro.cli.summary import caveat
from torchrepro.model.notes import Note, NoteKind
from torchrepro.model.run import Run
from torchrepro.results.cases import ONLY_IN_LOG, TOO_MANY
from torchrepro.results.runner_faults import NO_RUNNER
from torchrepro.runner.outcomes import DISK_FULL
from torchrepro.testing.differences import differences

# As the releases that stored no kinds worded them.
OLD_NOTES = [
    ("notes", "These edits need a compile, and were not applied: a.cpp. Add --build.", NoteKind.EDITS_LEFT_OUT),
    ("differences", "edits: this run has 1 file from --src", NoteKind.OWN_EDITS),
    ("differences", "edits: that run had 2 files from --src, which the record does not hold", NoteKind.ORIGINAL_EDITS),
    ("differences", "shards: 1 of that run's 2 left no record, so their tests are left out", NoteKind.MISSING_SHARDS),
]


@pytest.mark.parametrize(("key", "text", "kind"), OLD_NOTES)
def test_an_old_records_notes_get_their_kinds_when_it_is_opened(tmp_path, key, text, kind):
    file = write_run(tmp_path, {}).path / "run.json"
    stored = json.loads(file.read_text()) | {key: ["kernel: 5 then, 6 here", text]}
    del stored["note_kinds"]
    file.write_text(json.dumps(stored))
    run = Run.open(file.parent)
    assert run.record.note_kinds == {text: kind}
    assert run.record.notes_of_kind(kind) == [text]
    assert run.document()[key] == stored[key]


def test_a_kind_is_stored_and_holds_whatever_the_wording(tmp_path):
    run = write_run(tmp_path, {}, edited=("a.py",))
    assert caveat(run.record) == " (with --src)"
    run.record.add_notes([Note("Plain."), Note("Any words at all.", NoteKind.EDITS_LEFT_OUT)])
    run.save()
    opened = Run.open(run.path)
    assert opened.document()["notes"] == ["Plain.", "Any words at all."]
    assert "not applied" in caveat(opened.record)


def test_a_kind_from_a_newer_release_does_not_damage_the_record(tmp_path):
    run = write_run(tmp_path, {}, notes=["New."], note_kinds={"New.": "not-invented-yet"})
    assert Run.open(run.path).record.notes == ["New."]


def test_the_differences_that_code_acts_on_have_a_kind(tmp_path):
    here = write_run(tmp_path, {}, edited=("a.py",)).record
    then = replace(here, shards=2, merged_from=(here.id,))
    kinds = [note.kind for note in differences(then, here)]
    assert kinds == [NoteKind.MISSING_SHARDS, NoteKind.OWN_EDITS, NoteKind.ORIGINAL_EDITS]


def test_the_stored_messages_that_have_no_kind_keep_their_wording():
    """Steps, cases and probe results are recognised by these, so stored ones would be misread if they changed."""
    assert [DISK_FULL, NO_RUNNER, ONLY_IN_LOG, TOO_MANY] == [
        "The disk is full. Free some space: `torchrepro gc`.",
        "The runner did not start",
        "It failed in a command that was cut off before it wrote its report.",
        "Too many tests failed to keep each message. This one is in the JUnit XML or the log.",
    ]

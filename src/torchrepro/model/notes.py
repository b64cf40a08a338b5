"""The notes of a run, and their kinds. Code tells notes apart by kind, so their wording is free to change."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple


class NoteKind(StrEnum):
    """What a note is about. Only a note that code acts on needs a kind. The values are stored."""

    EDITS_LEFT_OUT = "edits-left-out"  # Some edits of --src need a compile, and were not applied.
    OWN_EDITS = "own-edits"  # A replay has edits from --src.
    ORIGINAL_EDITS = "original-edits"  # The run that it replays had some.
    MISSING_SHARDS = "missing-shards"  # The run that it replays lacks a shard.


class Note(NamedTuple):
    """A sentence for a record's `notes`, or a line for its `differences`."""

    text: str
    kind: NoteKind | None = None


# How the notes began in the releases that stored no kinds. This is history: do not update it with the wording.
_OLD_WORDING = {
    "These edits need a compile, and were not applied": NoteKind.EDITS_LEFT_OUT,
    "edits: this run": NoteKind.OWN_EDITS,
    "edits: that run": NoteKind.ORIGINAL_EDITS,
    "shards: ": NoteKind.MISSING_SHARDS,
}


def kinds_of_old_notes(texts: Iterable[str]) -> dict[str, str]:
    """Work out the kinds for a record that was stored without them."""
    return {text: kind for text in texts for start, kind in _OLD_WORDING.items() if text.startswith(start)}

"""Leave a note for each call that has made no run yet.

A call may end before it writes a record, as when an option is wrong or the upstream cannot be reached. Its note, in the
state folder's pending/, then makes `last` mean that call and not an older, green one.
"""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from torchrepro.model.listing import local_listings
from torchrepro.model.order import ids_in, place_before, places
from torchrepro.model.record import BUILD, FORMAT, UNKNOWN_COMMIT, Header, ImageIdentity, PlannedJob
from torchrepro.model.run import Origin, Run, new_run_id
from torchrepro.options.workspace import WorkspaceOptions
from torchrepro.store.planned import NEVER_RAN, blank
from torchrepro.util.errors import TorchreproError, UsageError
from torchrepro.util.state import Home
from torchrepro.workspace.actions import workflow_group
from torchrepro.workspace.context import DEFAULT_PLATFORM, Context

ATTEMPTS = ("build", "test", "sanity", "nightly")  # The commands whose runs are `last`.
_REFUSED = "refused"


@dataclass(frozen=True)
class PendingCall:
    """The note of a call that has made no run."""

    run: Run  # A stand-in for the call's first record.
    is_refused: bool  # The request was wrong, so its platform and jobs may not be those that the user meant.


def _folder(home: Home) -> Path:
    return home.state / "pending"


def _unwritten(home: Home) -> Path:
    """The marker for a call that could write no note. A full disk still takes an empty file in an existing folder."""
    return home.runs / ".attempt-unwritten"


def write_pending(context: Context, reason: str = "", is_refused: bool = False) -> None:
    """Write or update this call's note. `reason` says why it ended with no run."""
    workspace = context.workspace
    _write(context.home, workspace.id, context.group, workspace.planned_jobs, context.options, reason, is_refused)


def note_wrong_command_line(cwd: Path, commands: Sequence[str], words: Sequence[str]) -> None:
    """Leave a note for a call whose options could not be parsed. Its error is not kept, as it may quote a secret."""
    flags = {word.partition("=")[0] for word in words}
    if set(commands).isdisjoint(ATTEMPTS) or flags & {"--dry-run", "--resume"}:
        return
    with suppress(TorchreproError, OSError):
        home, call = Home.from_environment(cwd), new_run_id()
        _write(home, call, workflow_group() or call, (), WorkspaceOptions(), "Its options were wrong.", True)
        drop_older_notes(home, call, ())


def _write(
    home: Home,
    call: str,
    group: str,
    planned: Sequence[PlannedJob],
    options: WorkspaceOptions,
    reason: str,
    is_refused: bool,
) -> None:
    job = planned[0] if planned else PlannedJob(BUILD)
    like = Header(
        format=FORMAT,
        id=call,
        group=group,
        call=call,
        planned_jobs=tuple(planned),
        platform=options.platform or DEFAULT_PLATFORM,
        suite=options.suite,
        category=job.category,
        sha=UNKNOWN_COMMIT,
        image=ImageIdentity(ref=""),
    )
    record = replace(blank(like, job), id=call, reason=reason if is_refused else f"{NEVER_RAN} {reason}".strip())
    record.config_dir, record.registry = str(options.config_dir or "") or None, options.registry
    try:
        correct_the_order(home, call)
        Run(_folder(home) / call, record).save()
        if is_refused:
            (_folder(home) / call / _REFUSED).touch()
        _unwritten(home).unlink(missing_ok=True)
    except OSError:  # The command itself will meet that fault, and name it.
        with suppress(OSError):
            _unwritten(home).touch()
        with suppress(OSError):
            (_folder(home) / call).rmdir()


def correct_the_order(home: Home, call: str) -> None:
    """Place before this call whatever is stamped in the future, as after the clock was set back."""
    ids, place = [*ids_in(home.runs), *ids_in(_folder(home))], places(home)
    now = f"{new_run_id()[:-5]}fffff"  # The last id of this millisecond.
    place_before(home, call, [run_id for run_id in ids if place(run_id) > now])


def settle_recorded(context: Context, is_remote: bool) -> None:
    """Drop this call's note, and those that it supersedes, once it has a record."""
    home, call = context.home, context.workspace.id
    drop_pending(context)
    drop_older_notes(home, call, context.workspace.planned_jobs)
    _unwritten(home).unlink(missing_ok=True)
    if is_remote:  # The other host's clock may be behind ours.
        listings, place = local_listings(home), places(home)
        first = min((listing.id for listing in listings if listing.call == call), default=None)
        if first:
            earlier = [listing.id for listing in listings if listing.call != call and place(listing.id) < call]
            place_before(home, first, [*earlier, *(note for note in ids_in(_folder(home)) if place(note) < call)])


def drop_pending(context: Context) -> None:
    shutil.rmtree(_folder(context.home) / context.workspace.id, ignore_errors=True)


def drop_older_notes(home: Home, call: str, planned: Sequence[PlannedJob]) -> None:
    """Drop the notes of earlier calls whose jobs this call has all attempted again."""
    place = places(home)
    for note in (pending.run for pending in pending_calls(home)):
        if place(note.record.id) < place(call) and {*note.record.planned_jobs} <= {*planned}:
            shutil.rmtree(note.path, ignore_errors=True)


def pending_calls(home: Home) -> list[PendingCall]:
    """Read the notes, newest first."""
    found = []
    for name in sorted(ids_in(_folder(home)), key=places(home), reverse=True):
        with suppress(UsageError, OSError):  # Its call may be removing it.
            folder = _folder(home) / name
            run = Run(folder, Run.open(folder).record, Origin.OWN, is_missing=True)
            found.append(PendingCall(run, (folder / _REFUSED).exists()))
    return found


def could_not_write(home: Home) -> bool:
    """Whether the last attempt could not even leave a note."""
    return _unwritten(home).exists()

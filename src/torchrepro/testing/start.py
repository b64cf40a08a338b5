"""Start the record of a run of tests, and say how a replay differs from its original."""

from msgspec.structs import replace

from torchrepro.images.under_test import ImageUnderTest
from torchrepro.model.notes import Note, NoteKind
from torchrepro.model.plan import Plan
from torchrepro.model.provenance import Provenance
from torchrepro.model.record import Purpose, Record
from torchrepro.model.variables import as_shown
from torchrepro.runner.recorder import Recorder, changed_words, new_run
from torchrepro.testing.differences import changed_variables, differences
from torchrepro.workspace.context import Context
from torchrepro.workspace.gpus import gpus_on_idle_host
from torchrepro.workspace.secrets import given_secrets, secrets_for


def start_record(
    context: Context,
    category: str,
    plan: Plan,
    image: ImageUnderTest,
    *,
    purpose: Purpose = "ci",
    filtered: bool = False,
    replayed: Record | None = None,
) -> Recorder:
    """Make the record of a test run, with its provenance and GPUs, but no steps yet."""
    wanted = (gpus_on_idle_host(context, step.needs) for step in plan.steps)
    gpus = max(wanted, key=lambda given: len(given.gpus), default=None)
    own = Provenance(
        filtered=filtered,
        extra_env=context.options.env,
        replay_of=(replayed.replay_of or replayed.id) if replayed else None,
    )
    run = new_run(
        context, category, image.sha, image.identity, context.provenance.joined(image.provenance).joined(own), gpus
    )
    run.record.purpose = purpose
    run.record.extra_env = tuple(map(as_shown, run.record.extra_env))  # Also those of an older record.
    run.record.edits = image.edits
    run.record.add_notes(image.notes)
    secrets = dict.fromkeys((*secrets_for(context, "tests"), *given_secrets(context, "tests")))
    run.record.host = replace(run.record.host, secrets=tuple(secrets))
    return Recorder(context, run)


def note_differences(recorder: Recorder, replayed: Record) -> None:
    """Record and print how a replay differs. Call it once the record has its steps and GPU slots."""
    context, record = recorder.context, recorder.record
    if context.options.dry_run:
        return
    found = [*differences(replayed, record), *map(Note, changed_variables(replayed, context))]
    if changed := context.engine.changed_files():
        found.append(Note(f"this container's own changes to {changed_words(changed)}"))
    if context.options.timeout:
        found.append(Note(f"timeout: {context.options.timeout} s here"))
    record.add_differences(found)
    for line, kind in found:
        if kind != NoteKind.OWN_EDITS:  # --src has just named them.
            context.progress.warn(f"This differs from run {replayed.id} in {line}")
    if not record.differences:
        context.progress.say(f"No difference was found between this host and that of run {replayed.id}.")

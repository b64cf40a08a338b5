"""Resume a command that was interrupted: decide what is left of it, and run only that.

A step that passed, failed, timed out or found no case is finished, and never runs again. Any other starts from its
beginning, and the GPU gate always does. A job that had started follows its recorded steps. One that had not is planned
anew, and so needs the same config and image as the others.

A job that is resumed gets a new run, which takes over the finished steps. A record that has ended is never rewritten,
since the registry and the HUD may hold it.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from torchrepro.config.schema import Category
from torchrepro.images.suite_layer import with_layer
from torchrepro.images.under_test import ImageUnderTest, image_under_test
from torchrepro.model.notes import Note, NoteKind
from torchrepro.model.plan import Plan
from torchrepro.model.record import BUILD, Counts, Record, StepRecord
from torchrepro.model.run import Run
from torchrepro.options.testing import BuildOptions, PlanOptions, RunOptions
from torchrepro.runner import cut_off
from torchrepro.runner.parallel import arrange, run_steps
from torchrepro.runner.recorder import Recorder
from torchrepro.testing.differences import differences, host_differences
from torchrepro.testing.run import prepare_replay, run_category
from torchrepro.testing.start import start_record
from torchrepro.util.errors import Conclusion, InfraError, UsageError
from torchrepro.util.units import plural
from torchrepro.workspace.context import Context
from torchrepro.workspace.gpus import gpu_shortage
from torchrepro.workspace.secrets import given_secrets, secrets_for


@dataclass(frozen=True)
class Remainder:
    """A run that was cut off, with the plan and the image that its unfinished steps need."""

    run: Run
    plan: Plan
    image: ImageUnderTest


def resume(
    context: Context,
    runs: dict[str, Run],
    categories: Sequence[str],
    building: BuildOptions,
    options: PlanOptions,
    how: RunOptions,
    withheld: Sequence[str],
) -> Iterator[Run]:
    """Yield the run of every job, also of those that had finished. Every refusal comes before anything runs.

    `runs` has each job's latest attempt, by category. `withheld` has the flags whose value was too secret to keep.
    """
    built = runs.get(BUILD)
    newest = max((run.record for run in runs.values()), key=lambda record: record.id)
    must_build = built is not None and built.record.is_unfinished
    to_start = [name for name in categories if name not in runs or _never_began(runs[name].record)]
    to_continue = [name for name in categories if name not in to_start and runs[name].record.is_unfinished]
    if (built and built.record.conclusion == Conclusion.FAILURE) or not (must_build or to_start or to_continue):
        raise UsageError(f"Run {newest.id} has finished, so there is nothing to resume.", _start_again(newest))
    # Jobs start in order, so a gap is a record that was removed. Its job may have failed.
    has_build = how.build and not (context.options.image and categories)
    order = [BUILD, *categories] if has_build else categories
    if gone := [name for name in order[: len(runs)] if name not in runs]:
        raise _refusal(newest, f"the record of its {gone[0]} job has been removed")
    context = replace(context, planned_here=how.build)
    if must_build or to_start:
        if lacking := [flag for flag in withheld if must_build or flag != "--wheel"]:
            raise _refusal(newest, f"no record keeps the login or query in its {lacking[0]}", "Give that option again.")
        _check_same_plan(context, newest, list(runs.values()), options, has_image=not must_build)
    remainders = {name: _remainder(context, runs[name]) for name in to_continue}

    if built:
        if must_build:
            from torchrepro.images.build import build

            built = build(context, building)
        yield built
        if built.record.conclusion != Conclusion.SUCCESS:
            return
    for name in categories:
        if name in to_start:
            run = run_category(context, name, options, how)
        elif name in remainders:
            run = _continue(context, remainders[name], how)
        else:
            run = runs[name]
        yield run
        if run.record.conclusion == Conclusion.CANCELLED:
            return


def _never_began(record: Record) -> bool:
    """Tell whether the run ended before it had its image and its pinned files."""
    has_plan = record.image.id and (record.inputs or any(step.started for step in record.steps))
    return record.is_unfinished and not has_plan


def _start_again(record: Record) -> str:
    return f"To start again: {record.reproduce}"


def _refusal(record: Record, why: str, fix: str = "") -> UsageError:
    return UsageError(f"Run {record.id} cannot be resumed: {why}.", f"{fix} {_start_again(record)}".strip())


def _check_same_plan(context: Context, newest: Record, runs: list[Run], options: PlanOptions, has_image: bool) -> None:
    """Refuse if the jobs that have no steps on record yet would be planned differently today."""
    assert newest.request
    if newest.request.config != context.config_digest:
        raise _refusal(newest, "the config has changed, and some jobs have yet to be planned", "Change it back.")
    if newest.replay_of:
        raise _refusal(newest, "none of its commands had started")
    known = [run.record for run in runs if run.record.image.id]
    if has_image and known:
        base = image_under_test(context)
        for record in known:
            image = base if record.is_build else with_layer(context, base, options.layer)
            if image.identity.id != record.image.id:
                raise _refusal(newest, f"{record.image.ref} is no longer the image {record.image.id[:12]}")


def _remainder(context: Context, run: Run) -> Remainder:
    """Check that a run can go on as it began, and prepare its plan and image."""
    record = run.record
    if record.missed_gpu:  # It was cut off before it could conclude so.
        raise _refusal(record, "a GPU went missing during its tests, so those that finished prove nothing")
    if record.notes_of_kind(NoteKind.MISSING_SHARDS):
        raise _refusal(record, "it replays a run that lacks a shard, so it can never be whole")
    secrets = {*secrets_for(context, "tests"), *given_secrets(context, "tests")}
    if changed := sorted(secrets ^ set(record.host.secrets or ())):
        was, fix = ("did not have", "Unset") if changed[0] in secrets else ("had", "Set")
        raise _refusal(record, f"its tests {was} the secret {changed[0]}", f"{fix} it.")
    if shortage := gpu_shortage(context, max((step.needs.min_gpus for step in record.steps), default=0)):
        raise InfraError(shortage, "Resume the run once the GPUs are back.")
    if not (record.image.repository or context.prepare_engine().find(record.image.id)):
        raise _refusal(record, f"its image {record.image.id[:12]} has been removed, or is on another host")
    # By its id, as the name that --image gave may have moved.
    plan, image = prepare_replay(context.using(replace(context.options, image=None, project=None)), run)
    if image.edits != record.edits:
        raise _refusal(record, f"the edits in {context.options.src} have changed", "Change them back.")
    return Remainder(run, plan, image)


def _is_kept(step: StepRecord) -> bool:
    """Tell whether a step's result is taken over. The GPUs are counted again, because they may be others."""
    return step.is_finished and step.kind != "gpu-count"


def _continue(context: Context, remainder: Remainder, how: RunOptions) -> Run:
    """Run the unfinished steps as a new run."""
    old, plan = remainder.run, remainder.plan
    fresh = start_record(context, old.record.category, plan, remainder.image).record
    record = structs.replace(
        old.record,
        id=fresh.id,
        resumed_from=old.record.id,
        request=context.request,
        conclusion=Conclusion.RUNNING,
        reason="",
        finished=None,
        registry=fresh.registry,
        host=fresh.host,
        tool=fresh.tool,
        side_by_side=1,
        earlier_side_by_side=(*old.record.earlier_side_by_side, old.record.side_by_side),
        steps=[],
        notes=list(old.record.notes),
        differences=list(old.record.differences),
    )
    recorder = Recorder(context, replace(old, path=context.home.runs / record.id, record=record))
    placed = []
    for before, step in zip(old.record.steps, plan.steps, strict=True):
        if _is_kept(before):
            record.steps.append(before)
        else:
            placed.append(recorder.place(step))
    configured = context.config.suite.categories.get(record.category, Category()).jobs
    slots = arrange(recorder, how.jobs or (1 if record.replay_of else configured))
    _note_change(context, old.record, record)
    recorder.earlier = cut_off.failures_so_far(old, [index for index, _ in placed])
    if failed := sum(case.status == "failed" for case in recorder.earlier):
        record.notes.append(
            f"{plural(failed, 'test')} had already failed in the unfinished commands of run {old.record.id}."
        )
    _take_over(context, old, recorder)
    with recorder.recording():
        run_steps(recorder, placed, slots)
    return recorder.run


def _note_change(context: Context, old: Record, record: Record) -> None:
    """Note in the new record which run it resumes, and how the host has changed since."""
    kept = sum(step.kind == "tests" and _is_kept(step) for step in old.steps)
    notes = [f"This resumes run {old.id}, in which {plural(kept, 'test command')} had finished."]
    context.progress.say(notes[0])
    if changes := host_differences(old.host, record.host):
        record.other_hosts = tuple(dict.fromkeys((*old.other_hosts, old.host)))  # A replay is compared with each.
        notes += [f"Since run {old.id}, the host has changed in {line}" for line in changes]
    if record.replay_of:
        record.add_differences(
            Note(f"{line} (since it was resumed)", kind)
            for line, kind in differences(old, record)
            if kind not in (NoteKind.OWN_EDITS, NoteKind.ORIGINAL_EDITS)  # A resume has the same edits.
        )
    record.notes += notes


def _take_over(context: Context, old: Run, recorder: Recorder) -> None:
    """Create the new run's folder with the finished steps' files. It appears whole or not at all."""
    record = recorder.record
    draft = Run(context.lease.scratch / record.id, record)
    kept = {index for index, step in enumerate(record.steps) if step.is_finished}
    cut_off.keep(draft, recorder.earlier)
    draft.add_results(case for case in old.results() if case.step in kept)
    record.counts = sum((step.counts for step in record.steps), Counts())
    record.failures, record.flaky = [], []
    record.list_cases(draft.results())
    for path in (old.inputs, old.path / "packages.json", *map(old.log, kept), *map(old.reports, kept)):
        target = draft.path / path.relative_to(old.path)
        target.parent.mkdir(exist_ok=True)
        if path.is_dir():
            shutil.copytree(path, target, copy_function=_link)
        elif path.is_file():
            _link(path, target)
    draft.save()
    context.lease.note_run(record.id)
    shutil.move(draft.path, recorder.run.path)


def _link(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)

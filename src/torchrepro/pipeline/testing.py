"""Plan a test run or take a recorded plan, and carry it out."""

import shlex
from typing import Any

import msgspec

from torchrepro.core.config import Category
from torchrepro.core.plan import Plan
from torchrepro.core.record import UNKNOWN_COMMIT, Record
from torchrepro.core.runs import Run
from torchrepro.core.state import write_atomically
from torchrepro.pipeline import exchange, replay
from torchrepro.pipeline.choosing import DEFAULT_TIER, UNCHECKED, choose
from torchrepro.pipeline.context import Context
from torchrepro.pipeline.disabled import disabled_tests
from torchrepro.pipeline.images import Subject, imagine_subject, obtain_subject
from torchrepro.pipeline.overlay import with_sources
from torchrepro.pipeline.recorder import Recorder, new_run
from torchrepro.pipeline.testplan import Planner

SANITY = "sanity"
_WHERE = ("upstream", "registry", "image", "engine", "config_dir", "src")
_WHAT = ("tier", "keyword", "timeout", "memory", "disabled_tests", "include")


def run_category(context: Context, category: str) -> Run:
    if recorded := replay.record_to_replay(context, category):
        return run_recorded(context, recorded)
    request, config = context.request, context.config
    settings = Category(timeout=1800) if category == SANITY else config.category(category)
    if request.dry_run or context.gpu_shortage(settings.min_gpus):
        subject = imagine_subject(context)
    else:
        subject = with_sources(context, obtain_subject(context))
    if request.push:
        context.registry_to_push_to()
        exchange.check_publishable(subject.sha, request.src is not None)
    image_env = subject.contents.env if subject.contents else {}
    planner = Planner(config, settings, request, subject.runnable, image_env, disabled_tests(context))
    if category == SANITY:
        plan = planner.sanity_gate()
    else:
        selection = choose(context, subject, category)
        plan = planner.tests(selection.tests, selection.unknown)
    if request.dry_run:
        context.progress.say(UNCHECKED)
    flags = [] if subject.sha == UNKNOWN_COMMIT else ["--sha", subject.sha]
    flags += ["--fresh"] if context.registry and not request.image else []
    flags += request.flags(*_WHERE, *(("timeout", "memory") if category == SANITY else _WHAT))
    return run_plan(
        context,
        plan,
        subject,
        category=category,
        tier="" if request.include or category == SANITY else request.tier or DEFAULT_TIER,
        filtered=category != SANITY and bool(request.include or request.keyword),
        reproduce=context.pasteable(category, *flags),
    )


def prepare_replay(context: Context, run: Run) -> tuple[Plan, Subject]:
    """The recorded steps on the recorded image, which is not pulled if nothing is going to run."""
    plan, record = replay.recorded_plan(context, run), run.record
    if context.request.dry_run or context.gpu_shortage(plan.min_gpus):
        subject = Subject(record.image, record.sha, sha_asserted=record.sha_asserted)
        return replay.on_image(plan, context.request.image or record.image.id or "IMAGE"), subject
    subject = with_sources(context, replay.recorded_subject(context, run))
    return replay.on_image(plan, subject.runnable), subject


def run_recorded(context: Context, run: Run) -> Run:
    record = run.record
    context.progress.say(f"Replaying run {record.id}, which ended in {record.conclusion}.")
    plan, subject = prepare_replay(context, run)
    flags = ["--sha", record.sha, "--replay", context.request.replay or record.id, *context.request.flags(*_WHERE)]
    return run_plan(
        context,
        plan,
        subject,
        record,
        category=record.category,
        tier=record.tier,
        filtered=record.filtered or record.shard is not None,
        reproduce=context.pasteable(record.category, *flags),
    )


def start_record(context: Context, plan: Plan, subject: Subject, replayed: Record | None, **fields: Any) -> Recorder:
    gpus = max((context.allocate(step.needs) for step in plan.steps), key=lambda a: len(a.gpus), default=None)
    run = new_run(
        context,
        gpus,
        sha=subject.sha,
        sha_asserted=subject.sha_asserted,
        image=subject.identity,
        edited=subject.edited,
        replay_of=replayed.replay_of or replayed.id if replayed else None,
        **fields,
    )
    run.record.notes += subject.notes
    if replayed and not context.request.dry_run:
        run.record.differences = replay.differences(replayed, run.record.host, subject.identity.id)
        for line in run.record.differences:
            context.progress.warn(f"This differs from run {replayed.id} in {line}")
        if not run.record.differences:
            context.progress.say(f"This host matches that of run {replayed.id} in all that the record holds.")
    return Recorder(context, run)


def run_plan(context: Context, plan: Plan, subject: Subject, replayed: Record | None = None, **fields: Any) -> Run:
    recorder = start_record(context, plan, subject, replayed, absent=plan.absent, **fields)
    run = recorder.run
    placed = [recorder.place(step) for step in plan.steps]
    if context.request.dry_run:
        if shortage := context.gpu_shortage(plan.min_gpus):
            context.progress.warn(shortage)
        describe_set_up(run, plan)
        return run
    with recorder.recording():
        recorder.pin(plan.inputs)
        if subject.contents:
            write_atomically(run.path / "packages.json", msgspec.json.encode(subject.contents.packages))
        if recorder.lacks_gpus(plan.min_gpus):
            return run
        for index, placement in placed:
            if not recorder.stopped:
                recorder.execute(index, placement)
    return run


def describe_set_up(run: Run, plan: Plan) -> None:
    folders = [run.reports(index) for index, step in enumerate(run.record.steps) if step.kind == "tests"]
    run.set_up.append(shlex.join(["mkdir", "-p", *map(str, [run.inputs, *folders])]))
    for name, content in plan.inputs.items():
        escaped = content.decode(errors="replace").replace("\\", "\\\\").replace("\n", "\\n")
        run.set_up.append(f"printf %b {shlex.quote(escaped)} > {shlex.quote(str(run.inputs / name))}")

"""Plan a test run or take a recorded plan, and carry it out."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from torchrepro.config.schema import Category
from torchrepro.images.overlay import with_sources
from torchrepro.images.source import ImageUnderTest, dry_run_image, image_under_test
from torchrepro.images.suite_layer import OPTIONS, check_request, with_layer
from torchrepro.model.plan import Plan
from torchrepro.model.record import UNKNOWN_COMMIT, ImageIdentity, Record
from torchrepro.model.run import Run, new_run_id
from torchrepro.runner.parallel import run_steps
from torchrepro.runner.recorder import Recorder, new_run
from torchrepro.selection.tiers import Selection
from torchrepro.store.history import history_source
from torchrepro.store.registry import check_publishable
from torchrepro.testing import replay
from torchrepro.testing.disabled import disabled_tests
from torchrepro.testing.durations import learned_durations, read_durations
from torchrepro.testing.plan import Planner
from torchrepro.testing.select import UNCHECKED, choose, tier_of
from torchrepro.testing.shards import fingerprint, part_of, plan_to_follow, with_estimates
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import Conclusion, InfraError
from torchrepro.util.state import write_atomically
from torchrepro.workspace.actions import current_workflow_run
from torchrepro.workspace.context import Context

SANITY = "sanity"
_WHERE = ("upstream", "registry", "image", "engine", "config_dir", "src", "untrusted", *OPTIONS)
_WHAT = ("tier", "keyword", "timeout", "memory", "disabled_tests", "shard", "base", "budget", "durations", "include")


def run_category(context: Context, category: str) -> Run:
    if planned := plan_to_follow(context, category):
        return _run_planned(context, planned)
    if recorded := replay.record_to_replay(context, category):
        return run_recorded(context, recorded)
    request = context.request
    check_request(context)
    if request.dry_run or context.gpu_shortage(_settings(context, category).min_gpus):
        subject = dry_run_image(context)
    else:
        subject = image_under_test(context)
        try:
            subject = with_layer(context, subject)
        except InfraError as error:
            return _never_started(context, subject, category, error)
        subject = with_sources(context, subject)
    if request.push:
        context.registry_to_push_to()
        check_publishable(subject.sha, request.src is not None)
    if request.dry_run:
        context.progress.say(UNCHECKED)
        if context.config.suite.has_layer:
            context.progress.warn("These lines name the commit's image. A real run adds the suite's files to it first.")
    if category == SANITY:
        plan = _planner(context, subject, category).sanity_gate()
    else:
        plan = _plan(context, subject, category, choose(context, subject, category), learns=request.shard is not None)
    return run_plan(context, plan, subject, **_heading(context, subject, category))


def _never_started(context: Context, subject: ImageUnderTest, category: str, error: InfraError) -> Run:
    """A record all the same, so that the job is reported. It has no image, so nobody replays it."""
    subject = replace(subject, identity=ImageIdentity(ref=subject.identity.ref))
    recorder = start_record(context, Plan(()), subject, None, **_heading(context, subject, category))
    with recorder.recording():
        recorder.record.conclusion, recorder.record.reason = Conclusion.ERROR, str(error)
    return recorder.run


def _settings(context: Context, category: str) -> Category:
    return Category(timeout=1800) if category == SANITY else context.config.category(category)


def _planner(context: Context, subject: ImageUnderTest, category: str) -> Planner:
    env = subject.contents.env if subject.contents else {}
    settings = _settings(context, category)
    disabled, held = disabled_tests(context), subject.identity.layer
    return Planner(context.config, settings, context.request, subject.runnable, env, disabled, held)


def _plan(context: Context, subject: ImageUnderTest, category: str, selection: Selection, learns: bool) -> Plan:
    if context.config.platform.full_tier_script and tier_of(context) == "full" and not context.request.include:
        return _planner(context, subject, category).script_shards()
    durations: Mapping[str, float] = context.config.suite.known_durations
    if context.request.durations:
        durations = read_durations(context.request.durations)
    elif learns and not (context.request.shard and current_workflow_run()):  # Each runner has learned other times.
        durations = learned_durations(history_source(context), category, subject.sha)
    plan = _planner(context, subject, category).tests(selection.tests, selection.unknown, durations, selection.keywords)
    return with_estimates(plan, durations) if learns else plan


def _heading(context: Context, subject: ImageUnderTest, category: str) -> dict[str, Any]:
    request = context.request
    flags = [] if subject.sha == UNKNOWN_COMMIT else ["--sha", subject.sha]
    flags += ["--fresh"] if context.registry and not request.image else []
    flags += request.flags(*_WHERE, *(("timeout", "memory") if category == SANITY else _WHAT))
    return {
        "category": category,
        "tier": "" if request.include or category == SANITY else tier_of(context),
        "filtered": category != SANITY and bool(request.include or request.keyword),
        "reproduce": context.pasteable(category, *flags),
    }


def store_plan(context: Context, subject: ImageUnderTest, category: str, selection: Selection) -> Run:
    """A record of steps that have not run, for other jobs to take their shards from."""
    check_request(context)
    subject = with_layer(context, subject)
    plan = _plan(context, subject, category, selection, learns=True)
    fields = {"purpose": "plan", "absent": plan.absent, "estimates": plan.estimates}
    recorder = start_record(context, Plan(()), subject, None, **fields, **_heading(context, subject, category))
    for step in plan.steps:
        recorder.add(step)
    recorder.pin(plan.inputs)
    recorder.record.conclusion, recorder.record.reason = Conclusion.SKIPPED, "This is a plan, which `test --plan` runs."
    recorder.run.save()
    return recorder.run


def _run_planned(context: Context, planned: Run) -> Run:
    record = planned.record
    context.progress.say(f"Following the plan {record.id}.")
    plan, subject = prepare_replay(context, planned)
    flags = ["--sha", record.sha, "--plan", record.id, *context.request.flags(*_WHERE, "shard")]
    reproduce = context.pasteable(record.category, *flags)
    return run_plan(
        context, plan, subject, group=record.group, category=record.category, tier=record.tier, reproduce=reproduce
    )


def prepare_replay(context: Context, run: Run) -> tuple[Plan, ImageUnderTest]:
    """The recorded steps on the recorded image, which is not pulled if nothing is going to run."""
    plan, record = replay.recorded_plan(context, run), run.record
    if context.request.dry_run or context.gpu_shortage(plan.min_gpus):
        subject = ImageUnderTest(record.image, record.sha, sha_asserted=record.sha_asserted)
        return replay.on_image(plan, context.request.image or record.image.id or "IMAGE"), subject
    subject = with_sources(context, replay.recorded_image_under_test(context, run))
    return replay.on_image(plan, subject.runnable), subject


def run_recorded(context: Context, run: Run) -> Run:
    record = run.record
    context.progress.say(f"Replaying run {record.id}, which ended in {record.conclusion}.")
    if record.filtered:
        context.progress.warn("That run was narrowed by -i or -k. --fresh runs the whole tier.")
    plan, subject = prepare_replay(context, run)
    flags = ["--sha", record.sha, "--replay", context.request.replay or record.id, *context.request.flags(*_WHERE)]
    return run_plan(
        context,
        plan,
        subject,
        record,
        category=record.category,
        tier=record.tier,
        filtered=record.filtered,
        reproduce=context.pasteable(record.category, *flags),
    )


def start_record(
    context: Context, plan: Plan, subject: ImageUnderTest, replayed: Record | None, /, **fields: Any
) -> Recorder:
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
        run.record.differences += [f"timeout: {context.request.timeout} s here"] if context.request.timeout else []
        for line in run.record.differences:
            context.progress.warn(f"This differs from run {replayed.id} in {line}")
        if not run.record.differences:
            context.progress.say(f"This host matches that of run {replayed.id} in all that the record holds.")
    return Recorder(context, run)


def run_plan(
    context: Context, plan: Plan, subject: ImageUnderTest, replayed: Record | None = None, **fields: Any
) -> Run:
    if shard := context.request.shard:
        fields |= {"shard": shard, "plan": fingerprint(plan)}
        # Shards that were started one by one, with no stored plan, find each other by what they ran.
        by_content = f"shards-{digest_of(fields['plan'], subject.sha, context.config.name)}"
        fields.setdefault("group", context.group if current_workflow_run() else by_content)
        plan = part_of(plan, shard)
    if subject.edited:  # It must not count as another attempt at a job of the plain commit.
        fields["group"] = new_run_id()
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
        configured = context.config.suite.categories.get(run.record.category, Category()).jobs
        run_steps(recorder, placed, context.request.jobs or (1 if replayed else configured))
        if replayed and replayed.merged_from and len(replayed.merged_from) < replayed.shards:
            raise InfraError(f"Run {replayed.id} lacks a shard, whose tests did not run.", "--fresh runs them all.")
    return run


def describe_set_up(run: Run, plan: Plan) -> None:
    folders = [run.reports(index) for index, step in enumerate(run.record.steps) if step.kind == "tests"]
    run.set_up.append(shlex.join(["mkdir", "-p", *map(str, [run.inputs, *folders])]))
    for name, content in plan.inputs.items():
        escaped = content.decode(errors="replace").replace("\\", "\\\\").replace("\n", "\\n")
        run.set_up.append(f"printf %b {shlex.quote(escaped)} > {shlex.quote(str(run.inputs / name))}")

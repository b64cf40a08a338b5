"""Run one category's tests: from a stored plan, from a record, or from a fresh plan."""

import shlex
from collections.abc import Callable
from dataclasses import replace

import msgspec

from torchrepro.config.schema import Category
from torchrepro.images.edited import with_sources
from torchrepro.images.suite_layer import check_layer, with_layer, with_project_of
from torchrepro.images.under_test import ImageUnderTest, dry_run_image, image_under_test, recorded_image_under_test
from torchrepro.model.plan import Plan
from torchrepro.model.provenance import Provenance
from torchrepro.model.record import ImageIdentity, Record
from torchrepro.model.run import Origin, Run
from torchrepro.options.testing import PlanOptions, RunOptions
from torchrepro.runner.parallel import arrange, run_steps
from torchrepro.runner.recorder import Recorder
from torchrepro.store.registry import check_publishable
from torchrepro.testing import replay
from torchrepro.testing.fresh import FreshJob
from torchrepro.testing.select import UNCHECKED
from torchrepro.testing.shards import fingerprint, part_of, plan_to_follow
from torchrepro.testing.start import note_differences, start_record
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import Conclusion, InfraError, UsageError
from torchrepro.util.state import write_atomically
from torchrepro.workspace.actions import current_workflow_run
from torchrepro.workspace.commit import requested_commit
from torchrepro.workspace.context import Context
from torchrepro.workspace.gpus import gpu_shortage
from torchrepro.workspace.project import commit_in
from torchrepro.workspace.reproduce import reproduce_line


def run_category(context: Context, category: str, options: PlanOptions, how: RunOptions) -> Run:
    """Run a category: follow a stored plan, or else replay the registry's record, or else plan afresh."""
    if planned := plan_to_follow(context, category, options, how):
        return _run_planned(context.inheriting(planned), planned, how)
    if recorded := replay.record_to_replay(context, category, options, how):
        return run_recorded(context.inheriting(recorded), recorded, how)
    return _run_fresh(FreshJob(context, category, options, how))


def _run_fresh(job: FreshJob) -> Run:
    context = job.context
    check_layer(context, job.options.layer)
    if context.options.dry_run or gpu_shortage(context, job.settings.min_gpus):
        image = dry_run_image(context)
    else:
        image = image_under_test(context)
        try:
            image = with_layer(context, image, job.options.layer)
        except InfraError as error:
            return _never_started(job, image, error)
        image = with_sources(context, image, job.category)
    if context.options.push:
        context.registry_to_push_to()
        check_publishable(image.sha, context.options.src is not None, image.identity.layer)
    if context.options.dry_run:
        context.progress.say(UNCHECKED)
        if context.config.suite.has_layer:
            context.progress.warn("These lines name the commit's image. A real run adds the suite's files to it first.")
    return run_on(job, image)


def run_on(job: FreshJob, image: ImageUnderTest) -> Run:
    """Plan a job's tests for this image, and run them."""
    return _run_plan(job.plan(image), image, job.how, lambda part: job.start(part, image))


def _never_started(job: FreshJob, image: ImageUnderTest, error: InfraError) -> Run:
    """Record a job that could not start, so that it is reported. It has no image, so nobody replays it."""
    recorder = job.start(Plan(()), replace(image, identity=ImageIdentity(ref=image.identity.ref)))
    with recorder.recording():
        recorder.record.conclusion, recorder.record.reason = Conclusion.ERROR, str(error)
    return recorder.run


def prepare_replay(context: Context, run: Run) -> tuple[Plan, ImageUnderTest]:
    """Return the recorded steps and their image, which is not pulled if nothing is going to run."""
    plan, record = replay.recorded_plan(context, run), run.record
    if context.options.dry_run or gpu_shortage(context, plan.min_gpus):
        provenance = Provenance(sha_unverified=record.sha_unverified, image_supplied=run.provenance.image_supplied)
        image = ImageUnderTest(record.image, record.sha, provenance=provenance)
        return replay.on_image(plan, context.options.image or record.image.id or "IMAGE"), image
    image = with_project_of(context, recorded_image_under_test(context, run), run)
    image = with_sources(context, image, record.category)
    return replay.on_image(plan, image.runnable), image


def _run_planned(context: Context, planned: Run, how: RunOptions) -> Run:
    asked = context.options.sha
    if asked and not planned.record.sha.startswith(asked.lower()) and requested_commit(context) != planned.record.sha:
        raise UsageError(f"The plan {planned.record.id} is of commit {planned.record.sha[:12]}.", "Leave out --sha.")
    context.progress.say(f"Following the plan {planned.record.id}.")
    if planned.record.filtered:
        context.progress.warn("That plan was narrowed by -i or -k, so this is not a full run of its tier.")
    # The plan's image has the project as it was, and every shard must test that.
    context = context.using(replace(context.options, platform=context.config.name, project=None))
    return _run_again(context, planned, replace(how, plan=planned.record.id), replayed=None)


def run_recorded(context: Context, run: Run, how: RunOptions) -> Run:
    """Replay a run."""
    record = run.record
    context.progress.say(f"Replaying run {record.id}, which ended in {record.conclusion}.")
    if record.filtered:
        context.progress.warn("That run was narrowed by -i or -k. --fresh runs the whole tier.")
    if record.extra_env:
        context.progress.warn("That run was made with --env, and its steps keep those variables. --fresh drops them.")
    name = how.replay if run.origin == Origin.UNTRUSTED else record.id  # `last` will soon mean another.
    return _run_again(context, run, replace(how, replay=name), replayed=record)


def _run_again(context: Context, run: Run, how: RunOptions, replayed: Record | None) -> Run:
    stored = run.record
    plan, image = prepare_replay(context, run)

    def start(part: Plan) -> Recorder:
        recorder = start_record(context, stored.category, part, image, replayed=replayed)
        sha = None if image.identity.torch else stored.sha
        where = replace(context.options, platform=context.config.name, sha=sha)
        recorder.record.tier, recorder.record.reproduce = stored.tier, reproduce_line(stored.category, where, how)
        return recorder

    return _run_plan(plan, image, how, start, replayed, group=None if replayed else stored.group)


def _group(context: Context, record: Record, of_plan: str | None) -> str:
    """Choose the group that a run belongs to. `of_plan` is the group of the stored plan that it follows."""
    # It must not count as another attempt at a job of the plain commit.
    if record.edited or (of_plan and record.extra_env):
        return context.call
    if of_plan:
        return of_plan
    if record.shard and record.shard[1] > 1 and not current_workflow_run():
        # Shards that were started one by one, with no stored plan, find each other by what was asked of them.
        # All categories share the group, so that another host finds them together.
        asked = (record.sha, record.platform, record.suite, record.tier, record.shard[1], *record.extra_env)
        asked += record.patches
        return f"shards-{digest_of(*asked, record.plan if record.filtered else '')}"
    return context.group


def _run_plan(
    whole: Plan,
    image: ImageUnderTest,
    how: RunOptions,
    start: Callable[[Plan], Recorder],
    replayed: Record | None = None,
    group: str | None = None,
) -> Run:
    """Run a plan, or this shard's part of it. `start` makes the record for that part."""
    plan = part_of(whole, how.shard) if how.shard else whole
    recorder = start(plan)
    context, run, record = recorder.context, recorder.run, recorder.record
    record.absent = plan.absent
    if how.shard:
        record.shard, record.plan = how.shard, fingerprint(whole)
    record.group = _group(context, record, group)
    placed = [recorder.place(step) for step in plan.steps]
    if context.options.dry_run:
        if shortage := gpu_shortage(context, plan.min_gpus):
            context.progress.warn(shortage)
        describe_set_up(run, plan)
        return run
    configured = context.config.suite.categories.get(record.category, Category()).jobs
    slots = arrange(recorder, how.jobs or (1 if replayed else configured))
    if replayed:
        note_differences(recorder, replayed)
    with recorder.recording():
        recorder.pin(plan.inputs)
        if image.contents:
            # So `triage` shows a project that has moved.
            own = {"project:commit": commit[:12]} if (commit := commit_in(run)) else {}
            write_atomically(run.path / "packages.json", msgspec.json.encode(image.contents.packages | own))
        run.save()  # A kill while it waits for a GPU leaves a plan that can be resumed.
        if recorder.lacks_gpus(plan.min_gpus):
            return run
        run_steps(recorder, placed, slots)
        if replayed and replayed.merged_from and len(replayed.merged_from) < replayed.shards:
            raise InfraError(f"Run {replayed.id} lacks a shard, whose tests did not run.", "--fresh runs them all.")
    return run


def describe_set_up(run: Run, plan: Plan) -> None:
    """Add, for a dry run, the shell lines that create the folders and files which its steps mount."""
    folders = [run.reports(index) for index, step in enumerate(run.record.steps) if step.kind in ("tests", "command")]
    run.set_up.append(shlex.join(["mkdir", "-p", *map(str, [run.inputs, *folders])]))
    for name, content in plan.inputs.items():
        escaped = content.decode(errors="replace").replace("\\", "\\\\").replace("\n", "\\n")
        run.set_up.append(f"printf %b {shlex.quote(escaped)} > {shlex.quote(str(run.inputs / name))}")

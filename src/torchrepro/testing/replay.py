"""Turn a record back into a plan. The record may be a stranger's, so it gets no more than the config grants."""

import dataclasses
import hashlib

from msgspec.structs import replace

from torchrepro.config.loader import SCRIPTS
from torchrepro.engine.base import KIND_LABEL, Image
from torchrepro.images.labels import COMMIT_LABEL, TOOLCHAIN_LABEL, fixed_tag
from torchrepro.images.source import ImageUnderTest, fetch, inspect, obtain_named
from torchrepro.model.listing import Rank
from torchrepro.model.plan import Plan, Step
from torchrepro.model.provenance import Provenance
from torchrepro.model.record import ImageIdentity, Record
from torchrepro.model.run import Run
from torchrepro.options.declaration import Effect, Group, given
from torchrepro.store.runs import Query, RunStore, by_preference
from torchrepro.upstream.runtest import PLUGIN
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.text import first_line
from torchrepro.workspace.commit import requested_commit
from torchrepro.workspace.context import Context

_MAX_INPUT_BYTES = 2**24


class ImageGone(InfraError):
    pass


def record_to_replay(context: Context, category: str, *options: Group) -> Run | None:
    """The registry's record of the commit, unless the request asks for something else. Says which it is."""
    say = context.progress.say
    if context.planned_here:
        return None
    if context.registry is None:
        say("Planning afresh from today's config, as there is no registry to hold a record.")
        return None
    if flags := given(Effect.STOPS_REPLAY, *options, context.options):
        say(f"Planning afresh from today's config, because of {flags[0]}.")
        return None
    sha = requested_commit(context)
    store = RunStore(context)
    records = store.in_registry(dataclasses.replace(Query.of_job(context.config, category), sha=sha))
    groups = [group for group in by_preference(records) if any(run.rank != Rank.NO_IMAGE for run in group)]
    if not groups:
        say(f"Planning afresh: {context.registry.repository} has no {category} record of {sha[:12]}.")
        return None
    if others := [group[0].id for group in groups[1:]]:
        say(f"Other runs of this commit, for --replay: {', '.join(others)}")
    return store.open_jobs(groups[0])[0]


def recorded_plan(context: Context, run: Run) -> Plan:
    record = run.record
    if record.purpose not in ("ci", "plan") or record.is_build:
        raise UsageError(f"Run {record.id} is not a test run.", "Name the run whose tests failed.")
    steps = tuple(step.planned() for step in record.steps)
    for step in steps:
        if refusal := _refusal(context, step, record):
            raise UsageError(
                f"The step '{first_line(step.name)}' of run {record.id} {refusal}.",
                "A record gets no more than the platform's config grants. Pass --fresh to plan from the config.",
            )
    inputs = {name: _pinned(run, name) for name in record.inputs}
    return Plan(steps, inputs, record.absent, record.estimates)


def _refusal(context: Context, step: Step, record: Record) -> str | None:
    platform, needs = context.config.platform, step.needs
    if step.kind not in ("tests", "gpu-count", "libraries"):
        return "is not a test"
    if needs.shm == "host" and platform.limits.shm != "host":
        return "asks for the host's shared memory"
    if (needs.max_gpus or needs.min_gpus) and platform.gpu is None:
        return "asks for a GPU"
    granted = platform.limits.memlock or 0
    if needs.memlock is not None and granted != -1 and not 0 <= needs.memlock <= granted:
        return "asks to lock more memory"
    for mount in needs.mounts:
        is_input = mount.volume == "input" and mount.file in record.inputs and not mount.writable
        if not (is_input or (mount.volume in ("reports", *context.suite_volumes) and mount.file is None)):
            return f"asks to mount '{mount.volume}'"
    return None


def _pinned(run: Run, name: str) -> bytes:
    path = run.inputs / name
    if path.is_file() and path.resolve().is_relative_to(run.path.resolve()):
        with path.open("rb") as file:
            content = file.read(_MAX_INPUT_BYTES)
        if hashlib.sha256(content).hexdigest() == run.record.inputs[name]:
            return content
    # So that a run.json can travel alone.
    if name == PLUGIN and hashlib.sha256(ours := (SCRIPTS / name).read_bytes()).hexdigest() == run.record.inputs[name]:
        return ours
    raise UsageError(f"The pinned input {path} is missing or has changed.", "Fetch or copy the whole run again.")


def on_image(plan: Plan, image: str) -> Plan:
    return replace(plan, steps=tuple(replace(step, image=image) for step in plan.steps))


def with_timeout(plan: Plan, seconds: int | None) -> Plan:
    steps = (replace(step, needs=replace(step.needs, timeout=seconds or step.needs.timeout)) for step in plan.steps)
    return replace(plan, steps=tuple(steps))


def recorded_image_under_test(context: Context, run: Run) -> ImageUnderTest:
    """The very image that the run used, unless --image names another."""
    record = run.record
    if context.options.image:
        image, identity = obtain_named(context, context.options.image), ImageIdentity(ref=context.options.image)
    else:
        image, identity = recorded_image(context, run), record.image
    identity = replace(identity, id=image.id, toolchain=image.labels.get(TOOLCHAIN_LABEL))
    sha = record.sha if image.id == record.image.id else image.labels.get(COMMIT_LABEL, record.sha)
    asserted = record.sha_asserted if image.id == record.image.id else COMMIT_LABEL not in image.labels
    supplied = bool(context.options.image) or run.provenance.image_supplied
    provenance = Provenance(sha_asserted=asserted, image_supplied=supplied)
    return ImageUnderTest(identity, sha, inspect(context, image, image.id), provenance)


def recorded_image(context: Context, run: Run) -> Image:
    record, wanted, registry = run.record, run.record.image, context.registry
    if not wanted.id:
        raise UsageError(f"Run {record.id} never had an image: {first_line(record.reason)}", "Name another run.")
    local = context.engine.find(wanted.id)
    is_built_from_commit = (
        local and local.labels.get(KIND_LABEL) == "commit" and local.labels.get(COMMIT_LABEL) == record.sha
    )
    if local and (run.is_own or is_built_from_commit):
        return local
    if wanted.repository and (registry is None or registry.repository != wanted.repository):
        raise UsageError(
            f"The image of run {record.id} is in {first_line(wanted.repository)}, not the configured registry.",
            "If you trust it, name it with --registry, or name the image with --image.",
        )
    if registry and wanted.repository:
        # A push from another host can give the same image another digest, so the id has the last word.
        for ref in (
            f"@{wanted.digest}" * bool(wanted.digest),
            ":" + fixed_tag(context.config, record.sha, wanted.id),
        ):
            if ref and (pulled := fetch(context, registry, registry.repository + ref)) and pulled.id == wanted.id:
                return pulled
    where = (
        f"has been removed from {wanted.repository}"
        if wanted.repository
        else "is not on this host, and was never pushed"
    )
    raise ImageGone(
        f"The image {wanted.id[:12]} of run {record.id} {where}.",
        f"Build {record.sha[:12]} again and name it with --image, or use `test --fresh`. Neither is exact.",
    )

"""Turn a record back into a plan.

The record may be untrusted, so it gets no more than the config grants: no host paths, and no more GPUs, shared memory
or locked memory than the platform has.
"""

import dataclasses
import hashlib

from msgspec.structs import replace

from torchrepro.config.loader import SCRIPTS
from torchrepro.model.coverage import Scope, covers, deciding_run, is_of_plain_commit
from torchrepro.model.listing import Listing, Rank
from torchrepro.model.order import oldest_first
from torchrepro.model.plan import Plan, Step
from torchrepro.model.record import Record
from torchrepro.model.run import Run
from torchrepro.model.variables import plain_variables
from torchrepro.options.declaration import Effect, Group, given
from torchrepro.runner.gpu_gate import with_current_gate
from torchrepro.store.runs import Query, RunStore, in_groups
from torchrepro.store.search import search
from torchrepro.testing.select import DEFAULT_TIER
from torchrepro.upstream.runtest import PLUGIN
from torchrepro.util.errors import UsageError
from torchrepro.util.text import first_line
from torchrepro.workspace.commit import requested_commit
from torchrepro.workspace.context import Context

_MAX_INPUT_BYTES = 2**29  # The files of a script can have half of that.


def record_to_replay(context: Context, category: str, *options: Group) -> Run | None:
    """Find the registry's record that `test` should replay. If none fits, it tells the user why.

    The record must have all its shards, be made with no --src or --env, and cover the default tier.
    """
    say = context.progress.say
    if context.planned_here:
        return None
    if context.registry is None:
        say("This is not a replay, as there is no registry. It uses today's config.")
        return None
    if flags := given(Effect.STOPS_REPLAY, *options, context.options):
        say(f"This is not a replay, because of {flags[0]}. It uses today's config.")
        return None
    sha = requested_commit(context)
    store = RunStore(context)
    query = dataclasses.replace(Query.of_job(context.config, category), sha=sha)
    asked = Scope.of_tier(sha, DEFAULT_TIER)
    found: list[Run] = []

    def groups() -> list[list[Listing]]:
        listed = in_groups(store.in_registry(query))
        return [group for group in listed if any(run.rank != Rank.NO_IMAGE for run in group)]

    def best() -> list[Run]:
        for group in groups():
            store.look_for_jobs(store.open(group[0]).record.group, category)
        found[:] = oldest_first(context.home, (job for group in groups() for job in store.open_jobs(group)))
        whole = (job for job in found if job.is_whole and job.record.steps and is_of_plain_commit(job))
        fitting = [job for job in whole if covers(job, asked)]
        return [deciding_run(fitting)] if fitting else []

    chosen = next(iter(search(context.workspace, best)), None)
    if chosen is None:
        of_tier = f" that covers the {DEFAULT_TIER} tier" if found else ""
        say(f"This is not a replay: {context.registry.repository} has no {category} record of {sha[:12]}{of_tier}.")
    if others := [job.record.id for job in reversed(found) if job is not chosen]:
        say(f"Other runs of this commit, for --replay: {', '.join(others)}")
    return chosen


def recorded_plan(context: Context, run: Run) -> Plan:
    """Rebuild a run's plan, with what --env and --memory add. It refuses a step that asks for too much."""
    record = run.record
    if record.purpose not in ("ci", "plan") or record.is_build:
        raise UsageError(f"Run {record.id} is not a test run.", "Name the run whose tests failed.")
    planned = (with_current_gate(step.planned(), context.config.platform.gpu) for step in record.steps)
    steps = tuple(replace(step, env=step.env | plain_variables(context.options.env)) for step in planned)
    if memory := context.options.memory:
        steps = tuple(replace(step, needs=replace(step.needs, memory=memory)) for step in steps)
    for step in steps:
        if refusal := _refusal(context, step, record):
            raise UsageError(
                f"The step '{first_line(step.name)}' of run {record.id} {refusal}.",
                "A record may not exceed what the platform's config allows. Pass --fresh to plan from the config.",
            )
    inputs = {name: pinned(run, name) for name in record.inputs}
    return Plan(steps, inputs, record.absent, record.estimates)


def _refusal(context: Context, step: Step, record: Record) -> str | None:
    """Say what the step asks for that the config does not grant, or return None."""
    platform, needs = context.config.platform, step.needs
    if step.kind not in ("tests", "command", "gpu-count", "libraries"):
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
        if not (is_input or (mount.volume in ("reports", *context.make_suite_volumes()) and mount.file is None)):
            return f"asks to mount '{mount.volume}'"
    return None


def pinned(run: Run, name: str) -> bytes:
    """Read one of the run's input files, and check it against the record's hash."""
    path = run.inputs / name
    if path.is_file() and path.resolve().is_relative_to(run.path.resolve()):
        with path.open("rb") as file:
            content = file.read(_MAX_INPUT_BYTES)
        if hashlib.sha256(content).hexdigest() == run.record.inputs.get(name):
            return content
    # The plugin changes no result, so ours will do for any release's. Then a run.json needs no folder to be replayed.
    if name == PLUGIN:
        return (SCRIPTS / name).read_bytes()
    raise UsageError(f"The pinned input {path} is missing or has changed.", "Fetch or copy the whole run again.")


def on_image(plan: Plan, image: str) -> Plan:
    """Point every step of a plan at another image."""
    return replace(plan, steps=tuple(replace(step, image=image) for step in plan.steps))


def with_timeout(plan: Plan, seconds: int | None) -> Plan:
    """Give every step this timeout. None leaves each its own."""
    steps = (replace(step, needs=replace(step.needs, timeout=seconds or step.needs.timeout)) for step in plan.steps)
    return replace(plan, steps=tuple(steps))

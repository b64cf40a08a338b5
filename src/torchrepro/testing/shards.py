"""Plans that several jobs share, and each job's part of one."""

import hashlib
from collections.abc import Mapping
from statistics import median

import msgspec
from msgspec.structs import replace

from torchrepro.model.plan import Plan
from torchrepro.model.record import now
from torchrepro.model.run import Run, stored_runs
from torchrepro.options.declaration import Effect, given
from torchrepro.options.testing import PlanOptions, RunOptions
from torchrepro.selection.balance import balance
from torchrepro.store.registry import fetch_record, group_key, stored_records
from torchrepro.testing.select import tier_of
from torchrepro.util.errors import Conclusion, UsageError
from torchrepro.workspace.commit import requested_commit
from torchrepro.workspace.context import Context

_UNKNOWN_SECONDS = 60.0


def with_estimates(plan: Plan, durations: Mapping[str, float]) -> Plan:
    """A file that has never been timed counts as a typical one."""
    tests = [step.test for step in plan.steps if step.kind == "tests"]
    typical = median([durations[test] for test in tests if test in durations] or [_UNKNOWN_SECONDS])
    return replace(plan, estimates=tuple(durations.get(test, typical) / tests.count(test) for test in tests))


def fingerprint(plan: Plan) -> str:
    """Equal for two shards only if together they cover the plan exactly once."""
    steps = [(step.name, step.argv) for step in plan.steps]
    return hashlib.sha256(msgspec.json.encode([steps, plan.estimates])).hexdigest()[:16]


def part_of(plan: Plan, shard: tuple[int, int]) -> Plan:
    """Every shard with a test counts its own GPUs."""
    tests = [step for step in plan.steps if step.kind == "tests"]
    if len(plan.estimates) != len(tests):
        raise UsageError("That plan has no estimates, so it cannot be sharded.", "Make a new one with `select`.")
    chosen = {
        step.name for step, at in zip(tests, balance(plan.estimates, shard[1]), strict=True) if at == shard[0] - 1
    }
    steps = tuple(step for step in plan.steps if step.name in chosen or (chosen and step.kind != "tests"))
    return replace(plan, steps=steps)


def find_plan(context: Context, category: str, *, run_id: str = "", group: str = "") -> Run | None:
    """The newest one with that id, of that group, or else of the requested commit."""
    platform, sha = context.config.name, "" if run_id or group else requested_commit(context)
    for run in stored_runs(context.home):
        record = run.record
        is_wanted = run_id == record.id or group == record.group or sha == record.sha
        is_wanted &= record.suite == context.config.other_suite
        if is_wanted and (record.purpose, record.platform, record.category) == ("plan", platform, category):
            return run
    for stored in stored_records(context, "plan"):
        is_wanted = run_id == stored.id or group_key(group) == stored.group or sha == stored.sha
        if is_wanted and (stored.platform, stored.category) == (platform, category):
            return fetch_record(context, stored)
    return None


def plan_to_follow(context: Context, category: str, options: PlanOptions, how: RunOptions) -> Run | None:
    """What --plan names; or for a shard that asks for nothing else, what `select` last decided."""
    if how.plan:
        if (found := find_plan(context, category, run_id=how.plan)) is None:
            raise UsageError(f"There is no {category} plan {how.plan}.", "`select --push` makes and stores one.")
        return found
    asks_for_more = set(given(Effect.NEEDS_NEW_PLAN, context.options, options, how)) - {"--tier"}
    if how.shard is None or asks_for_more or context.options.image or context.options.dry_run:
        return None
    found = find_plan(context, category)
    return found if found and (options.tier is None or tier_of(context, options) == found.record.tier) else None


def never_run(plan: Run) -> Run:
    """A plan as the result of its job, when no shard of it left a record."""
    ending = {"conclusion": Conclusion.ERROR, "reason": "No shard of this job left a record.", "finished": now()}
    return Run(plan.path, replace(plan.record, purpose="ci", **ending))

"""Plans that several jobs share, and each job's part of one."""

import dataclasses
import hashlib
from collections.abc import Mapping
from statistics import median

import msgspec
from msgspec.structs import replace

from torchrepro.model.listing import Listing, Rank
from torchrepro.model.plan import Plan
from torchrepro.model.run import Run
from torchrepro.options.declaration import Effect, given
from torchrepro.options.testing import PlanOptions, RunOptions
from torchrepro.selection.balance import balance
from torchrepro.store.runs import Query, RunStore
from torchrepro.store.search import search
from torchrepro.testing.select import tier_of
from torchrepro.util.errors import UsageError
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
        raise UsageError(
            "That plan has no estimates, so it cannot be sharded.", "Make a new one with `torchrepro select`."
        )
    chosen = {
        step.name for step, at in zip(tests, balance(plan.estimates, shard[1]), strict=True) if at == shard[0] - 1
    }
    steps = tuple(step for step in plan.steps if step.name in chosen or (chosen and step.kind != "tests"))
    return replace(plan, steps=steps)


def plan_to_follow(context: Context, category: str, options: PlanOptions, how: RunOptions) -> Run | None:
    """What --plan names; or for a shard that asks for nothing else, what `select` last decided."""
    asks_for_more = set(given(Effect.NEEDS_NEW_PLAN, context.options, options, how)) - {"--tier"}
    if not how.plan and (how.shard is None or asks_for_more or context.options.image or context.options.dry_run):
        return None
    plans = dataclasses.replace(Query.of_job(context.config, category), purpose="plan")
    if how.plan:
        if not (found := _newest(context, dataclasses.replace(plans, id=how.plan))):
            raise UsageError(
                f"There is no {category} plan {how.plan}.", "`torchrepro select --push` makes and stores one."
            )
        return found
    found = _newest(context, dataclasses.replace(plans, sha=requested_commit(context)))
    return found if found and (options.tier is None or tier_of(context, options) == found.record.tier) else None


def _newest(context: Context, query: Query) -> Run | None:
    """This host's plan, else the registry's. One that was narrowed is followed only by name."""
    store = RunStore(context)

    def first(plans: list[Listing]) -> list[Run]:
        return [store.open(plan) for plan in [plan for plan in plans if query.id or plan.rank != Rank.PARTIAL][:1]]

    def in_registry() -> list[Run]:
        store.look_for_jobs(context.group, query.category)
        return first(store.in_registry(query))

    return next(iter(first(store.on_this_host(query)) or search(context.workspace, in_registry)), None)

"""Divide a plan among shards, and find the stored plan that they share.

Shards on several machines must agree on the division. So `select` stores a plan with each file's estimated time, and a
shard follows the commit's newest unfiltered plan, from this host or else the registry. A shard that is given an option
that changes the plan, --image or --dry-run makes a plan of its own.
"""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from statistics import median

import msgspec
from msgspec.structs import replace

from torchrepro.model.listing import Listing, Rank
from torchrepro.model.plan import Plan
from torchrepro.model.run import Run
from torchrepro.options.declaration import Effect, given
from torchrepro.options.testing import PlanOptions, RunOptions
from torchrepro.store.runs import Query, RunStore
from torchrepro.store.search import search
from torchrepro.testing.select import tier_of
from torchrepro.util.errors import UsageError
from torchrepro.workspace.commit import requested_commit
from torchrepro.workspace.context import Context

_UNKNOWN_SECONDS = 60.0


def with_estimates(plan: Plan, durations: Mapping[str, float]) -> Plan:
    """Add each test step's expected seconds to a plan. A file that was never timed counts as the median."""
    tests = [step.test for step in plan.steps if step.kind == "tests"]
    typical = median([durations[test] for test in tests if test in durations] or [_UNKNOWN_SECONDS])
    return replace(plan, estimates=tuple(durations.get(test, typical) / tests.count(test) for test in tests))


def fingerprint(plan: Plan) -> str:
    """Hash a whole plan. Shards with equal hashes together cover it exactly once."""
    steps = [(step.name, step.argv) for step in plan.steps]
    return hashlib.sha256(msgspec.json.encode([steps, plan.estimates])).hexdigest()[:16]


def part_of(plan: Plan, shard: tuple[int, int]) -> Plan:
    """Cut one shard's steps out of a plan. Every shard that has a test also has the GPU gate."""
    tests = [step for step in plan.steps if step.kind == "tests"]
    if len(plan.estimates) != len(tests):
        raise UsageError(
            "That plan has no estimates, so it cannot be sharded.", "Make a new one with `torchrepro select`."
        )
    number, count = shard
    places = balance(plan.estimates, count)
    chosen = {step.name for step, place in zip(tests, places, strict=True) if place == number - 1}
    steps = tuple(step for step in plan.steps if step.name in chosen or (chosen and step.kind != "tests"))
    return replace(plan, steps=steps)


def plan_to_follow(context: Context, category: str, options: PlanOptions, how: RunOptions) -> Run | None:
    """Find the plan that --plan names or, for a shard, the one that `select` last stored."""
    asks_for_more = set(given(Effect.NEEDS_NEW_PLAN, context.options, options, how)) - {"--tier"}
    if not how.plan and (how.shard is None or asks_for_more or context.options.image or context.options.dry_run):
        return None
    plans = dataclasses.replace(Query.of_job(context.config, category), purpose="plan")
    if how.plan:
        found = _newest(context, dataclasses.replace(plans, id=how.plan))
        if not found:
            raise UsageError(
                f"There is no {category} plan {how.plan}.", "`torchrepro select --push` makes and stores one."
            )
        return found
    found = _newest(context, dataclasses.replace(plans, sha=requested_commit(context)))
    return found if found and (options.tier is None or tier_of(context, options) == found.record.tier) else None


def _newest(context: Context, query: Query) -> Run | None:
    """Find the newest plan on this host, or else in the registry. A filtered one is found only by its id."""
    store = RunStore(context)

    def first(plans: list[Listing]) -> list[Run]:
        usable = [plan for plan in plans if query.id or plan.rank != Rank.PARTIAL]
        return [store.open(usable[0])] if usable else []

    def in_registry() -> list[Run]:
        store.look_for_jobs(context.group, query.category)
        return first(store.in_registry(query))

    return next(iter(first(store.on_this_host(query)) or search(context.workspace, in_registry)), None)


def balance(seconds: Sequence[float], shards: int) -> list[int]:
    """Give each command its shard, from 0: the longest first, each to the emptiest. Every host gets the same."""
    loads = [(0.0, 0)] * shards  # Seconds, and then the number of commands, which breaks ties.
    chosen = [0] * len(seconds)
    for index in sorted(range(len(seconds)), key=lambda index: -seconds[index]):
        shard = loads.index(min(loads))
        total, count = loads[shard]
        loads[shard] = (total + seconds[index], count + 1)
        chosen[index] = shard
    return chosen

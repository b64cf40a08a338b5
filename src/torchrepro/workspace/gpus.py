"""Find this host's GPUs, and claim them for a run.

A GPU slot is the set of GPUs that one step runs on. Slots are planned as if the host were idle, and then claimed:
the GPUs that are claimed may be other ones than those planned, but they are as many and of the same models.
"""

import os
from collections.abc import Sequence

from torchrepro.engine.gpus import Allocation, Inventory, dry_run_inventory, take_inventory
from torchrepro.model.plan import Needs
from torchrepro.util.units import plural
from torchrepro.workspace.context import Context


def host_gpus(context: Context) -> Inventory:
    """List this host's GPUs, within --gpus. The driver is asked once for each invocation."""
    gpu, options = context.config.platform.gpu, context.options

    def find() -> Inventory:
        found = take_inventory(gpu, options.gpus, os.environ)
        if options.dry_run and gpu and not found.installed:
            context.progress.say("This host has no GPU, so the commands are shown for a host with eight.")
            return dry_run_inventory(options.gpus)
        return found

    return context.workspace.once(("gpus", gpu, options.gpus), find)


def gpus_on_idle_host(context: Context, needs: Needs) -> Allocation:
    """Return the slot that a step would get if nobody else used the host. Nothing is claimed."""
    return host_gpus(context).allocate(needs) if needs.max_gpus else Allocation()


def claim_gpus(context: Context, slots: Sequence[Allocation], at_least: int, what: str) -> dict[Allocation, Allocation]:
    """Claim GPUs for as many slots as possible, and map each of those slots to its GPUs.

    It waits until `at_least` slots can be had. Other users who wait for these GPUs are shown `what`.
    """
    if context.options.dry_run or not slots[0].gpus:
        return {slot: slot for slot in slots}
    wanted = [slot.gpus for slot in slots]
    pool = host_gpus(context).pool
    held = context.workspace.claims.take(wanted, at_least, pool, what, context.prepare_engine().name)
    filled = [slot for slot in slots if slot.gpus[0] in held]
    return {slot: Allocation(tuple(held[gpu] for gpu in slot.gpus)) for slot in filled}


def claim_gpus_for_shell(context: Context, needs: Needs) -> Allocation:
    """Claim one slot until the invocation ends, since a shell has no run whose end would release it."""
    slot = gpus_on_idle_host(context, needs)
    return claim_gpus(context, [slot], 1, "a shell")[slot]


def has_lost_gpu(context: Context, given: Allocation) -> bool:
    """Ask the driver again, and tell whether one of these GPUs has disappeared."""
    if not given.gpus:
        return False
    installed = take_inventory(context.config.platform.gpu, (), {}).installed
    return any(gpu not in installed for gpu in given.gpus)


def gpu_shortage(context: Context, needed: int) -> str | None:
    """Return a message if this host has fewer than `needed` usable GPUs."""
    if not needed:
        return None
    gpus = host_gpus(context)
    if len(gpus.usable) >= needed:
        return None
    shortage = f"These tests need {plural(needed, 'GPU')}, and this host has {len(gpus.usable)} available."
    return f"{shortage} {gpus.remark}".strip()

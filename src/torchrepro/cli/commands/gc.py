"""The `gc` command: remove old images, caches and files, and say what had to stay."""

import shutil
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torchrepro.cli.results import Result
from torchrepro.cli.terminal import Terminal
from torchrepro.engine import docker_store, podman_store
from torchrepro.engine.choice import container_engine
from torchrepro.engine.homes import other_homes, register_home, registered_homes
from torchrepro.engine.lease import reap
from torchrepro.engine.store import Store
from torchrepro.options.upkeep import UpkeepOptions
from torchrepro.upkeep.gc import DEFAULT_AGE, FOREIGN, InUse, Item, Survey, choose, release_time, size_now
from torchrepro.util.errors import InfraError
from torchrepro.util.units import plural, show_size
from torchrepro.workspace.context import Context


def run(context: Context, terminal: Terminal, options: UpkeepOptions) -> Result:
    dry_run, now = context.options.dry_run, time.time()
    older_than = options.older_than or (None if options.max_size else DEFAULT_AGE)
    stores = _read_stores(terminal)
    others = [other for store in stores for other in other_homes(store.engine, context.home)]
    items = Survey(context.home, stores, others, now, older_than, options.results).items()
    chosen = choose(items, now, older_than, options.max_size)
    removed, errors = _remove(chosen, dry_run, terminal)
    if not dry_run:
        for store in (store for store in stores if store.images):
            register_home(store.engine, context.home, release_time(items, chosen, now, older_than, options.max_size))
        reap(context.home, context.engine_named)
    kept = [item for item in items if item.kept not in ("", FOREIGN)]
    for reason, count in Counter(item.kept for item in kept).items():
        terminal.show(f"Kept {plural(count, 'item')}{', each' if count > 1 else ''} because {reason}.", style="dim")
    gone = {id(item) for item in removed}
    left = sum(size_now(item) if removed else item.size for item in items if id(item) not in gone)
    freed = max(sum(item.size for item in items) - left, 0)
    outcome = f"{'Would free' if dry_run else 'Freed'} {show_size(freed)}" if removed else "Nothing was removed"
    terminal.show(f"{outcome}. torchrepro's remaining files take {show_size(left)}.", style="bold")
    if options.max_size and left > options.max_size:
        terminal.warn(f"The items that must stay exceed --max-size {show_size(options.max_size)}.")
    document = {
        "dry_run": dry_run,
        "removed": [_entry(item) for item in removed],
        "kept": [_entry(item) | {"reason": item.kept} for item in kept],
        "errors": errors,
        "freed": freed,
        "left": left,
    }
    return Result(InfraError.exit_code if errors else 0, document)


def _read_stores(terminal: Terminal) -> list[Store]:
    """Read podman's store, and Docker's if this user has ever run torchrepro on it."""
    readers = {"podman": podman_store.read_store} if container_engine() in ("podman", None) else {}
    if registered_homes("docker") and shutil.which("docker"):
        readers["Docker"] = docker_store.read_store
    stores = []
    for name, read in readers.items():
        try:
            stores.append(read())
        except InfraError as error:
            terminal.warn(f"{name}'s images and containers are left out: {error.cause}")
    return stores


def _remove(chosen: Sequence[Item], dry_run: bool, terminal: Terminal) -> tuple[list[Item], list[str]]:
    """Remove the items in order, except those in use and what they need. Return the removed ones, and the errors."""
    removed, errors = [], []
    needed: set[str] = set()
    for item in chosen:
        try:
            if item.id in needed:
                raise InUse
            if not dry_run:
                item.remove()
        except (InUse, InfraError) as error:
            needed.update(item.needs)
            if isinstance(error, InfraError) and "in use by" not in error.cause:
                errors.append(f"Cannot remove {item.kind} {item.name}: {error}")
                terminal.warn(errors[-1])
            else:
                terminal.say(f"Left {item.kind} {item.name}: it is in use.")
            continue
        removed.append(item)
        verb = "Would remove" if dry_run else "Removed"
        terminal.show(f"{verb} {item.kind:<9} {show_size(item.size):>10}  {item.name}")
    return removed, errors


def _entry(item: Item) -> dict[str, Any]:
    return {"kind": item.kind, "id": item.id, "name": item.name, "size": item.size}

"""The earlier runs that a run can be compared with, from this host and from the registry."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from torchrepro.model.record import Record
from torchrepro.model.run import Run, stored_runs
from torchrepro.store.merge import as_jobs
from torchrepro.store.registry import fetch_record, group_key, stored_records
from torchrepro.util.errors import UsageError
from torchrepro.workspace.context import Context

_MAX_OPENED = 40  # Each costs a pull, and a long row of unusable runs should not cost an hour.


def is_baseline(record: Record) -> bool:
    """A run of its commit as it is, which executed tests."""
    is_plain = not (record.edited or record.replay_of or record.untrusted)
    return record.purpose == "ci" and is_plain and record.counts.executed > 0


def _commands(record: Record) -> set[tuple[str, ...]]:
    return {step.argv for step in record.steps}


def recent_runs(context: Context, category: str, before: str = "~") -> Iterator[Run]:
    """Usable runs whose id sorts before `before`, newest first. Each is fetched only when it is reached."""
    platform, suite = context.config.name, context.config.other_suite
    groups: dict[str, dict[str, Callable[[], Run]]] = defaultdict(dict)
    for stored in stored_records(context):
        if (stored.platform, stored.category) == (platform, category):
            groups[stored.group][stored.id] = partial(fetch_record, context, stored)
    for run in stored_runs(context.home):
        record = run.record
        if (record.platform, record.suite, record.category, record.purpose) == (platform, suite, category, "ci"):
            groups[group_key(run.record.group)][run.record.id] = partial(lambda own: own, run)
    earlier = sorted((group for group in groups.values() if max(group) < before), key=max, reverse=True)
    for group in earlier[:_MAX_OPENED]:
        try:
            (job,) = as_jobs(context.home, [load() for load in group.values()])
        except UsageError as unreadable:
            context.progress.warn(f"Passing over an earlier run. {unreadable.cause}")
            continue
        if is_baseline(job.record):
            yield job


def earlier_runs(context: Context, run: Run) -> Iterator[Run]:
    """A replay stands in its original's place. A filtered run is a baseline only for the same filter."""
    record = run.record
    # Edits are compared with the commit that they were made on.
    before = record.id if record.edited else record.replay_of or min(record.merged_from or [record.id])
    for job in recent_runs(context, record.category, before):
        if not job.record.filtered or _commands(job.record) >= _commands(record):
            yield job


def history_source(context: Context) -> Context:
    """Without the registry, where the request promises to look nothing up in it."""
    options = context.options
    is_offline = options.dry_run or (options.image and not options.push)
    return context.without_registry() if is_offline else context

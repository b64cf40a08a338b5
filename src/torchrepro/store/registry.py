"""Keep records in the registry beside their images, so that a commit id is all that another machine needs.

A record is a zip under the tag `run-PLATFORM-COMMIT-CATEGORY-RUN-KEYS`, and is never overwritten. A plan's starts with
`plan-`. KEYS has the run's rank and hashes of its group and suite.

Quay's list of tags is slow and can be two minutes old. So each job of a workflow run also lists its attempts under a
tag that the next job can ask for by name.
"""

import re
from collections.abc import Collection, Iterator
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from torchrepro.engine.base import Image
from torchrepro.images.labels import fixed_tag
from torchrepro.model import bundle
from torchrepro.model.listing import Listing, Rank, key_of
from torchrepro.model.record import BUILD, RUN_ID_PATTERN, UNKNOWN_COMMIT, Record
from torchrepro.model.run import Origin, Run
from torchrepro.options.testing import RunOptions
from torchrepro.options.workspace import WorkspaceOptions
from torchrepro.registry.tag_index import JOB_PREFIX, IndexedRegistry
from torchrepro.util.cache import ensure_folder
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.workspace.actions import is_workflow_group
from torchrepro.workspace.context import Context
from torchrepro.workspace.project import UNCOMMITTED, edits_not_pushed
from torchrepro.workspace.reproduce import reproduce_line

_MAX_TAG = 128
_TAG = re.compile(
    rf"(?P<form>run|plan)-(?P<platform>.+)-(?P<sha>[0-9a-f]{{40}})-(?P<category>.+)-(?P<id>{RUN_ID_PATTERN})"
    r"-(?P<rank>[smfx])(?P<group>[0-9a-f]{8})(?:-(?P<suite>[0-9a-f]{8}))?"
)


class RecordGone(UsageError):
    """A record that was listed has expired or was deleted. It has been dropped from the registry's listings."""


def _tag(run: Listing) -> str:
    form = "plan" if run.purpose == "plan" else "run"
    keys = run.group_key + (f"-{run.suite_key}" if run.suite_key else "")
    return f"{form}-{run.platform}-{run.sha}-{run.category}-{run.id}-{run.rank}{keys}"


def _job_list(group_key: str, platform: str, suite_key: str, category: str, part: int | str) -> str:
    """The tag under which one job of a workflow run lists its attempts. `part` is a shard's number, or "plan"."""
    return f"{JOB_PREFIX}{group_key}-{key_of(f'{platform} {suite_key} {category}')}-{part}"


def read_job_lists(registry: IndexedRegistry, group_key: str, platform: str, suite_key: str, category: str) -> None:
    """Look up a job's plan and records by their exact tags, which no cache or other writer can hide."""
    if category != BUILD:
        registry.read_job_list(_job_list(group_key, platform, suite_key, category, "plan"))
    for shard in count(1):
        if not registry.read_job_list(_job_list(group_key, platform, suite_key, category, shard)):
            return


def registry_listings(registry: IndexedRegistry) -> Iterator[Listing]:
    """Yield what the records' tags say, which is enough to choose one without pulling any."""
    for tag in filter(None, map(_TAG.fullmatch, registry.tags)):
        yield Listing(
            id=tag["id"],
            purpose="plan" if tag["form"] == "plan" else "ci",
            platform=tag["platform"],
            suite_key=tag["suite"] or "",
            category=tag["category"],
            sha=tag["sha"],
            group_key=tag["group"],
            rank=Rank(tag["rank"]),
        )


def fetch_record(context: Context, listing: Listing) -> Run:
    """Pull a record into the cache, unless it is there already, and open it."""
    tag = _tag(listing)
    folder = context.home.cache / "fetched" / tag

    def pull(draft: Path) -> None:
        assert context.registry
        archive = context.lease.scratch / f"{listing.id}.zip"
        if not context.registry.pull_file(tag, archive, bundle.MAX_ZIP_BYTES):
            raise RecordGone(f"Run {listing.id} is no longer in {context.registry.repository}.", "Name another run.")
        bundle.unpack(archive, draft, f"The record {tag}")
        archive.unlink()

    ensure_folder(folder, pull)
    run = Run.open(folder, Origin.REGISTRY)
    if _tag(Listing.of(run.record)) != tag:
        raise UsageError(f"The record under {tag} is of another run.", "Delete that tag, or pass --fresh.")
    return run


def check_publishable(sha: str, edited: bool, layer: Collection[str] = ()) -> None:
    """Refuse to push a run that nobody else could replay, or whose image has files that were never committed."""
    if UNCOMMITTED in layer:
        raise edits_not_pushed()
    if sha == UNKNOWN_COMMIT:
        raise UsageError("A run of an unknown commit cannot be pushed.", "Name the commit with --sha.")
    if edited:
        raise UsageError("A run with --src cannot be pushed: nobody else has those edits.", "Leave out one of the two.")


def push_record(context: Context, run: Run) -> None:
    """Push the record, and its image if the registry may lack it. A record that is there already stays as it is."""
    record, registry = run.record, context.registry_to_push_to()
    check_publishable(record.sha, bool(record.edited), record.image.layer)
    if record.untrusted or record.purpose not in ("ci", "plan") or not run.is_own:
        raise UsageError(f"Run {record.id} is not this host's own run of a trusted commit.", "Leave out --push.")
    listing = Listing.of(record)
    tag = _tag(listing)
    if len(tag) > _MAX_TAG:
        raise UsageError(f"The tag {tag} is too long.", "Give the platform or category a shorter name.")
    if not (tag in registry.tags and registry.pull_file(tag, context.lease.scratch / tag, bundle.MAX_ZIP_BYTES)):
        _push(context, run, tag)
    if is_workflow_group(record.group):
        shard = record.shard[0] if record.shard else 1
        part = "plan" if record.purpose == "plan" else shard
        job = (listing.group_key, listing.platform, listing.suite_key, listing.category)
        registry.add_to_job_list(_job_list(*job, part), tag)
    registry.save_index()


def _push(context: Context, run: Run, tag: str) -> None:
    record, registry = run.record, context.registry_to_push_to()
    is_kept = fixed_tag(context.config, record.sha, record.image.id) in registry.tags
    if record.image.id and not (is_kept and record.image.repository == registry.repository):
        record.image = replace(record.image, digest=_push_image(context, record), repository=registry.repository)
    if record.image.id and not record.is_build and record.purpose == "ci":
        where = WorkspaceOptions(
            platform=record.platform,
            suite=record.suite,
            sha=record.sha,
            registry=registry.repository,
            on=context.options.on,
            send_secret=context.options.send_secret,
        )
        record.reproduce = reproduce_line(record.category, where, RunOptions(replay=record.id))
    run.save()
    archive = context.lease.scratch / f"{record.id}.zip"
    bundle.pack(run, archive)
    registry.push_file(archive, tag)
    context.progress.say(f"Pushed the record as {registry.repository}:{tag}")


def _push_image(context: Context, record: Record) -> str:
    image: Image | None = context.prepare_engine().find(record.image.id)
    if image is None:
        raise InfraError(f"The image of run {record.id} is no longer on this host.", "Run it again with --push.")
    return context.registry_to_push_to().push(context.engine, image, fixed_tag(context.config, record.sha, image.id))

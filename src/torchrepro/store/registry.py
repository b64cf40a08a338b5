"""Keep records in the registry beside their images, so that a commit id is all that another machine needs."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from torchrepro.engine.base import Image
from torchrepro.images.labels import fixed_tag
from torchrepro.model import bundle
from torchrepro.model.provenance import Doubt
from torchrepro.model.record import RUN_ID_PATTERN, UNKNOWN_COMMIT, Record
from torchrepro.model.run import Origin, Run
from torchrepro.options.testing import RunOptions
from torchrepro.options.workspace import WorkspaceOptions
from torchrepro.store.merge import as_jobs
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import reproduce_line

_KINDS = "smfx"
_MAX_TAG = 128
_TAG = re.compile(
    rf"(?P<form>run|plan)-(?P<platform>.+)-(?P<sha>[0-9a-f]{{40}})-(?P<category>.+)-(?P<id>{RUN_ID_PATTERN})"
    r"-(?P<kind>[smfx])(?P<group>[0-9a-f]{8})(?P<suite>(?:-[0-9a-f]{8})?)"
)


@dataclass(frozen=True)
class Stored:
    """What a record's tag says, which is enough to choose one without pulling any."""

    tag: str
    form: str
    platform: str
    sha: str
    category: str
    id: str
    kind: str  # s: scheduled. m: manual. f: filtered, or a replay. x: it never had an image.
    group: str
    suite: str


def group_key(group: str) -> str:
    return hashlib.sha256(group.encode()).hexdigest()[:8]


def _suite_key(suite: str | None) -> str:
    """A hash, because a tag has no room for another name."""
    return f"-{group_key(suite)}" if suite else ""


def _tag(record: Record) -> str:
    is_partial = record.provenance.doubts(Doubt.ASSERTED)
    kinds = {"x": not record.image.id, "f": is_partial, "s": record.scheduled, "m": True}
    kind = next(kind for kind, applies in kinds.items() if applies)
    form = "plan" if record.purpose == "plan" else "run"
    keys = group_key(record.group) + _suite_key(record.suite)
    return f"{form}-{record.platform}-{record.sha}-{record.category}-{record.id}-{kind}{keys}"


def stored_records(context: Context, form: str = "run", any_suite: bool = False) -> list[Stored]:
    """Newest first."""
    tags = context.registry.tags if context.registry else []
    found = [Stored(tag, **match.groupdict()) for tag in tags if (match := _TAG.fullmatch(tag))]
    found = [stored for stored in found if any_suite or stored.suite == _suite_key(context.config.other_suite)]
    return sorted((stored for stored in found if stored.form == form), key=lambda stored: stored.id, reverse=True)


def by_preference(records: Iterable[Stored]) -> list[list[Stored]]:
    """In groups, as they ran together: scheduled ones, then other whole ones, each the newest first."""
    groups = defaultdict(list)
    for stored in records:
        groups[stored.group].append(stored)
    return sorted(
        groups.values(),
        key=lambda group: min((_KINDS.index(s.kind) for s in group if s.category != "build"), default=len(_KINDS)),
    )


def fetch_record(context: Context, stored: Stored) -> Run:
    folder = context.home.cache / "fetched" / stored.tag
    if not folder.exists():
        assert context.registry
        _ = context.engine
        archive = context.lease.scratch / f"{stored.id}.zip"
        context.registry.pull_file(stored.tag, archive, bundle.MAX_ZIP_BYTES)
        bundle.unpack(archive, folder, f"The record {stored.tag}")
        archive.unlink()
    run = Run.open(folder, Origin.REGISTRY)
    if _tag(run.record) != stored.tag:
        raise UsageError(f"The record under {stored.tag} is of another run.", "Delete that tag, or pass --fresh.")
    return run


def fetch_jobs(context: Context, group: Iterable[Stored]) -> list[Run]:
    return as_jobs(context.home, [fetch_record(context, stored) for stored in group])


def check_publishable(sha: str, edited: bool) -> None:
    if sha == UNKNOWN_COMMIT:
        raise UsageError("A run of an unknown commit cannot be pushed.", "Say which it is, with --sha.")
    if edited:
        raise UsageError("A run with --src cannot be pushed: nobody else has those edits.", "Leave out one of the two.")


def publish(context: Context, run: Run) -> None:
    """Push the record, and its image if the registry may lack it. A record that is there already stays as it is."""
    record, registry = run.record, context.registry_to_push_to()
    check_publishable(record.sha, bool(record.edited))
    if record.untrusted or record.purpose not in ("ci", "plan") or not run.is_own:
        raise UsageError(f"Run {record.id} is not this host's own run of a trusted commit.", "Leave out --push.")
    if len(_tag(record)) > _MAX_TAG:
        raise UsageError(f"The tag {_tag(record)} is too long.", "Give the platform or category a shorter name.")
    if _tag(record) in registry.tags:
        return
    _ = context.engine
    is_kept = fixed_tag(context.config, record.sha, record.image.id) in registry.tags
    if record.image.id and not (is_kept and record.image.repository == registry.repository):
        record.image = replace(record.image, digest=_push_image(context, record), repository=registry.repository)
    if record.image.id and not record.is_build and record.purpose == "ci":
        where = WorkspaceOptions(
            platform=record.platform, suite=record.suite, sha=record.sha, registry=registry.repository
        )
        record.reproduce = reproduce_line(record.category, where, RunOptions(replay=record.id))
    run.save()
    archive = context.lease.scratch / f"{record.id}.zip"
    bundle.pack(run, archive)
    registry.push_file(archive, _tag(record))
    context.progress.say(f"Pushed the record as {registry.repository}:{_tag(record)}")


def _push_image(context: Context, record: Record) -> str:
    image: Image | None = context.engine.find(record.image.id)
    if image is None:
        raise InfraError(f"The image of run {record.id} is no longer on this host.", "Run it again with --push.")
    return context.registry_to_push_to().push(image.id, fixed_tag(context.config, record.sha, image.id))

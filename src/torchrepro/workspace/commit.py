"""Decide which commit --sha or another name means. Local records and the registry's tags are tried before git."""

import re
from collections.abc import Iterator
from contextlib import suppress

from torchrepro.model.listing import local_listings
from torchrepro.options.revision import parse_revision
from torchrepro.registry.tag_index import IndexedRegistry
from torchrepro.upstream.mirror import FULL_ID, PREFIX, Nightly, ambiguous
from torchrepro.upstream.versions import NamedCommit, find_version
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.text import first_line, without_credentials
from torchrepro.workspace.agreement import accelerator_named, check_name
from torchrepro.workspace.context import Context


def requested_commit(context: Context) -> str:
    """Return the commit of --sha, or else that of the latest nightly.

    It is found once, so that a nightly which lands in mid-run cannot split the commands between two commits.
    """
    name = context.options.sha
    check_name(context, name or "")
    return context.workspace.once(
        ("commit", context.upstream, name), lambda: resolve(context, name) if name else context.mirror.latest_source()
    )


def requested_night(context: Context) -> Nightly | None:
    """Return the night that --sha names, if it names a night and not only a commit."""
    return named_commit(context, context.options.sha).night if context.options.sha else None


def lasting_name(context: Context, sha: str) -> str:
    """Return a --sha for a printed command, which will mean the same later.

    On a wheel platform the commit is not enough, so it names the night and the index.
    """
    night = requested_night(context) if context.config.platform.wheel else None
    name = context.options.sha or ""
    if night and accelerator_named(name):
        revision = parse_revision(name)
        assert revision
        return f"{revision.version}.dev{night.date.replace('-', '')}+{revision.local}"
    return night.date if night else sha


def for_night(context: Context, night: Nightly) -> Context:
    """Return a context that behaves as if --sha had named this night."""
    context.workspace.settle(("name", context.upstream, night.commit), NamedCommit(night.source, night))
    return context.for_commit(night.commit)


def settle_commit(context: Context, sha: str) -> None:
    """Make `sha` the requested commit for the rest of the invocation, as when a wheel says which commit it is."""
    context.workspace.settle(("commit", context.upstream, context.options.sha), sha)


def resolve(context: Context, name: str) -> str:
    """Return the full id of the commit that a user's name means."""
    return named_commit(context, name).sha


def named_commit(context: Context, name: str) -> NamedCommit:
    """Look up a name that a user gave, and tell them what it was taken for. Both happen once for each name."""
    check_name(context, name)
    return context.workspace.once(("name", context.upstream, name), lambda: _look_up(context, name))


def _look_up(context: Context, name: str) -> NamedCommit:
    if sha := _without_git(context, name):
        return NamedCommit(sha)
    shown = without_credentials(name)
    if context.upstream is None:
        raise UsageError(f"No stored run or image has the commit '{shown}'.", "Pass --upstream URL-OR-PATH.")
    found = find_version(context.mirror, name)
    if not found.sha.startswith(name.lower()):
        night = f", the source of the nightly of {found.night.date}" if found.night else ""
        context.progress.say(f"{shown} is {found.sha[:12]}{night}: {first_line(context.mirror.subject(found.sha))}")
    if found.warning:
        context.progress.warn(found.warning)
    return found


def _without_git(context: Context, name: str) -> str | None:
    """Complete a commit's id from the records and the registry, which spares a fetch."""
    digits = name.lower()
    # With --image nothing is fetched, so the commit stays unverified.
    if FULL_ID.fullmatch(digits) and (context.options.dry_run or context.options.image):
        return digits
    if PREFIX.fullmatch(digits):
        for known in _known_commits(context):
            matches = [commit for commit in known if commit.startswith(digits)]
            if len(matches) > 1:
                raise ambiguous(name, matches)
            if matches:
                return matches[0]
    return None


def _known_commits(context: Context) -> Iterator[set[str]]:
    """Yield sets of the platform's commits, from the cheapest source to the costliest."""
    # A record of `--image X --sha Y` holds a commit that nobody checked.
    yield {
        run.sha
        for run in local_listings(context.home)
        if run.platform == context.config.name and not run.sha_unverified
    }
    registry = None if context.options.image or context.options.dry_run else context.registry
    if registry is None:
        return
    if context.upstream is None:
        yield _commits_in(registry, context.config.name)
        registry.list_all()
        yield _commits_in(registry, context.config.name)
    else:
        with suppress(InfraError):  # git can complete the id too, and a build that does not push needs no login.
            yield _commits_in(registry, context.config.name)


def _commits_in(registry: IndexedRegistry, platform: str) -> set[str]:
    in_tag = re.compile(rf"(?:run-)?{re.escape(platform)}-([0-9a-f]{{40}})-")
    return {match[1] for tag in registry.tags if (match := in_tag.match(tag))}

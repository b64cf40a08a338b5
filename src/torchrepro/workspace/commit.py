"""Decide which commit is meant, asking git only when nothing cheaper knows."""

import re
from collections.abc import Iterator

from torchrepro.model.listing import local_listings
from torchrepro.upstream.mirror import FULL_ID, PREFIX, ambiguous
from torchrepro.util.errors import UsageError
from torchrepro.workspace.context import Context


def requested_commit(context: Context) -> str:
    """Found once, so that a nightly which lands in mid-run cannot split the commands between two commits."""
    name = context.options.sha
    return context.workspace.once(
        ("commit", context.upstream, name), lambda: resolve(context, name) if name else context.mirror.latest_source()
    )


def settle_commit(context: Context, sha: str) -> None:
    """For the rest of the invocation, as when a wheel says which commit it is."""
    context.workspace.settle(("commit", context.upstream, context.options.sha), sha)


def resolve(context: Context, name: str) -> str:
    digits = name.lower()
    # With --image nothing is fetched, so the user's word for the commit has to do.
    if FULL_ID.fullmatch(digits) and (context.options.dry_run or context.options.image):
        return digits
    if PREFIX.fullmatch(digits):
        for known in _known_commits(context):
            matches = [commit for commit in known if commit.startswith(digits)]
            if len(matches) > 1:
                raise ambiguous(name, matches)
            if matches:
                return matches[0]
    if context.upstream is None:
        raise UsageError(f"No stored run or image has the commit '{name}'.", "Pass --upstream URL-OR-PATH.")
    return context.mirror.resolve(name)


def _known_commits(context: Context) -> Iterator[set[str]]:
    # A record of `--image X --sha Y` holds a commit that nobody checked.
    yield {
        run.sha for run in local_listings(context.home) if run.platform == context.config.name and not run.sha_asserted
    }
    if context.registry and not (context.options.image or context.options.dry_run):
        in_tag = re.compile(rf"(?:run-)?{re.escape(context.config.name)}-([0-9a-f]{{40}})-")
        yield {match[1] for tag in context.registry.tags if (match := in_tag.match(tag))}

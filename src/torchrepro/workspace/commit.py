"""Decide which commit is meant, asking git only when nothing cheaper knows."""

import re
from collections.abc import Iterator

from torchrepro.model.run import stored_runs
from torchrepro.upstream.mirror import FULL_ID, PREFIX, ambiguous
from torchrepro.util.errors import UsageError
from torchrepro.workspace.context import Context


def requested_commit(context: Context) -> str:
    if context.commit is None:
        name = context.request.sha
        context.commit = resolve(context, name) if name else context.mirror.latest_source()
    return context.commit


def resolve(context: Context, name: str) -> str:
    digits = name.lower()
    # With --image nothing is fetched, so the user's word for the commit has to do.
    if FULL_ID.fullmatch(digits) and (context.request.dry_run or context.request.image):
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
    records = (run.record for run in stored_runs(context.home))
    # A record of `--image X --sha Y` holds a commit that nobody checked.
    yield {record.sha for record in records if record.platform == context.config.name and not record.sha_asserted}
    if context.registry and not (context.request.image or context.request.dry_run):
        in_tag = re.compile(rf"(?:run-)?{re.escape(context.config.name)}-([0-9a-f]{{40}})-")
        yield {match[1] for tag in context.registry.tags if (match := in_tag.match(tag))}

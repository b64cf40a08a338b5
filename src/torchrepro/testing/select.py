"""Choose a category's tests for a commit, checked against the commit's own list."""

from collections.abc import Collection
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from torchrepro.images.under_test import ImageUnderTest
from torchrepro.model.testid import test_name
from torchrepro.options.testing import PlanOptions
from torchrepro.selection.tiers import Selection, select_tier
from torchrepro.upstream.mirror import Mirror
from torchrepro.util.errors import UsageError, suggest
from torchrepro.workspace.context import Context

if TYPE_CHECKING:
    from torchrepro.testing.delta import Delta

_LISTED = 40
_SCOPES = {"smoke": "sanity", "all": "full"}
DEFAULT_TIER = "critical"
UNCHECKED = "Test names are unchecked: only the commit's image knows which it accepts."


def tier_of(context: Context, options: PlanOptions) -> str:
    """Resolve --tier, with its aliases and the platform's nightly tier."""
    if context.config.suite.external:  # It has one list of paths.
        return DEFAULT_TIER
    tier = options.tier or DEFAULT_TIER
    tier = _SCOPES.get(tier, tier)
    if tier != "nightly":
        return tier
    own = DEFAULT_TIER if context.config.other_suite else context.config.platform.nightly_tier
    # A dry run promises to need no network, unless it asks for the delta by name.
    return DEFAULT_TIER if own == "delta" and context.options.dry_run else own


def delta_of(context: Context, image: ImageUnderTest, options: PlanOptions) -> "Delta":
    """Rank the tests for the image's commit. It is done once, for all categories."""
    from torchrepro.testing.delta import find_delta

    def find() -> "Delta":
        delta = find_delta(context, image.sha, image.contents.tests if image.contents else None, options)
        for note in delta.notes:
            context.progress.warn(note)
        return delta

    return context.workspace.once(("delta", context.options, image.sha, options), find)


def choose(context: Context, image: ImageUnderTest, category: str, options: PlanOptions) -> Selection:
    """Select a category's test files: those of -i, or else those of the tier."""
    if external := context.config.suite.external:
        if options.include:
            raise UsageError("-i names PyTorch's test files, and this suite has its own.", "Use -k.")
        return Selection(external.paths)
    accepted: Collection[str] | None = image.contents.tests if image.identity.id and image.contents else None
    if options.include:
        for test in options.include:
            if accepted is not None and test not in accepted:
                raise UsageError(f"Commit {image.sha[:12]} has no test file '{test}'.", suggest(test, accepted))
        return Selection(options.include)
    tier = tier_of(context, options)
    if tier == "full" and accepted is None:
        accepted = image.contents.tests if image.contents else _files_in_git(context.mirror, image.sha)
    if tier == "delta":
        selection = delta_of(context, image, options).selection(category)
        if selection.left_out:
            names = ", ".join(selection.left_out[:_LISTED])
            if len(selection.left_out) > _LISTED:
                names += ", ..."
            context.progress.say(f"The budget leaves out {len(selection.left_out)} of {category}: {names}")
    else:
        selection = select_tier(tier, category, context.config.suite, accepted)
    for test in selection.unknown:
        context.progress.warn(f"The {category} list names {test}, which commit {image.sha[:12]} does not have.")
    return selection


def _files_in_git(mirror: Mirror, sha: str) -> list[str]:
    """Guess the commit's test files for a preview. The real list omits files that only another one runs."""
    return [test_name(path) for path in mirror.names(sha, "test") if PurePosixPath(path).match("test_*.py")]

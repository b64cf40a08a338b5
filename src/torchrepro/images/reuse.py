"""Lay a commit that changes only Python over the image of an earlier one."""

from torchrepro.config.loader import load_config
from torchrepro.engine.base import KIND_LABEL, Image
from torchrepro.images.labels import COMMIT_LABEL, RECIPE_LABEL, moving_tag
from torchrepro.images.overlay import overlay
from torchrepro.images.source import find_commit_image
from torchrepro.model.listing import local_listings
from torchrepro.model.record import BUILD
from torchrepro.workspace.context import Context

_ANCESTORS = 300
_MAX_TRIED = 20


def _base(context: Context, sha: str, recipe: str) -> tuple[Image, str] | None:
    """A compiled image of an ancestor with the same build inputs, toolchain and flags. Never a pull request's."""
    trusted = load_config(context.config.name, context.options.config_dir)  # With the nightly's names for images.
    mirror = context.mirror
    known = {run.sha for run in local_listings(context.home) if run.category == BUILD}
    known |= {night.source for night in mirror.nightlies()}
    tags = set(context.registry.tags if context.registry else ())
    ancestors = mirror.git("rev-list", f"--max-count={_ANCESTORS}", sha).split()[1:]
    stored = [old for old in ancestors if old in known or moving_tag(trusted, old) in tags]
    inputs = context.build_inputs(sha)
    for old in stored[:_MAX_TRIED]:
        found = None if inputs.among(mirror.diff(old, sha), old, sha) else find_commit_image(context, old, trusted)
        if found and (found[0].labels.get(KIND_LABEL), found[0].labels.get(RECIPE_LABEL)) == ("commit", recipe):
            return found[0], old
    return None


def reuse(context: Context, sha: str, recipe: str) -> tuple[Image, str] | None:
    """An untagged image, and the commit that its binaries are of."""
    if (found := _base(context, context.mirror.resolve(sha), recipe)) is None:
        return None
    base, old = found
    changes = context.mirror.contents(context.mirror.diff(old, sha))
    # Its own recipe, so that a later plain build does not take it for a compile.
    labels = {COMMIT_LABEL: sha, RECIPE_LABEL: f"overlay-{old}"}
    return overlay(context, base, changes, labels), old

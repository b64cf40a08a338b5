"""Put the patches of --patch into an image."""

from torchrepro.engine.base import KIND_LABEL, Image
from torchrepro.images.labels import BUILT_LABEL, PATCHES_LABEL
from torchrepro.images.overlay import Changes, overlay
from torchrepro.util.errors import UsageError
from torchrepro.util.text import first_line
from torchrepro.workspace.context import Context


def patch_contents(context: Context, sha: str) -> Changes:
    """Return the files that the patches change in a commit. Raises DoesNotApply."""
    return context.mirror.contents(context.patches.changes(sha))


def patches_digest(context: Context) -> str | None:
    """Return what PATCHES_LABEL must be for an image to be used."""
    return context.patches.digest if context.options.patch else None


def patch_labels(context: Context, built: str) -> dict[str, str]:
    digest = patches_digest(context)
    return {PATCHES_LABEL: digest, BUILT_LABEL: built} if digest else {}


def check_patches(context: Context, sha: str, is_wheel: bool) -> None:
    """Refuse patches that cannot be carried on this commit, before anything is built."""
    patches = context.patches
    changes = patches.changes(sha)
    if is_wheel and (native := context.build_inputs(sha).among(changes, sha, patches.tree(sha))):
        cause = f"--patch changes {first_line(min(native))}, which needs a compile, and a wheel has none."
        raise UsageError(cause, "Name a --platform that compiles.")


def patched_wheel(context: Context, image: Image, sha: str) -> Image:
    """Lay the patches over the image of a commit's wheel."""
    labels = {KIND_LABEL: "commit", PATCHES_LABEL: context.patches.digest}
    return overlay(context, image, patch_contents(context, sha), labels)

"""The labels and tags of our images. Other releases and other hosts read them, so they must not change."""

from collections.abc import Mapping
from typing import Literal
from urllib.parse import quote, unquote

import msgspec

from torchrepro.config.loader import Config
from torchrepro.engine.base import Image
from torchrepro.model.record import InstalledTorch

COMMIT_LABEL = "torchrepro.commit"
TOOLCHAIN_LABEL = "torchrepro.toolchain"
RECIPE_LABEL = "torchrepro.recipe"
UNVERIFIED_LABEL = "torchrepro.asserted"
BUILD_LABEL = "torchrepro.build"
PACKAGES_LABEL = "torchrepro.packages"
PATCHES_LABEL = "torchrepro.patches"  # A hash of those of --patch.
BUILT_LABEL = "torchrepro.built"  # With them, the commit that torch reports.
TORCH_LABEL = "torchrepro.torch"  # Only images of engine/packaged.py have it, and those stay on this host.

# A whole compile's recipe is a bare hash. Any other is one of these, with a detail:
RecipeKind = Literal[
    "wheel",  # The wheel's file name or version.
    "overlay",  # The commit whose binaries it has.
    "incremental",  # The id of the image that the new binaries were laid over.
    "edited",  # The commit that was made of the edits of --src.
    "reuse",  # An overlay by an earlier release, which also laid over some changes that need a compile.
]


def recipe_label(kind: RecipeKind, detail: str) -> str:
    """Write the value of RECIPE_LABEL for an image that is not a whole compile."""
    return f"{kind}-{quote(detail, '')}"


def recipe_detail(labels: Mapping[str, str], kind: RecipeKind) -> str | None:
    """Return the detail of an image's recipe, or None if the image was made in another way than `kind`."""
    found, _, detail = labels.get(RECIPE_LABEL, "").partition("-")
    return unquote(detail) if found == kind else None


def torch_of(image: Image) -> InstalledTorch | None:
    """Describe an image that was made for --torch or --pip."""
    label = image.labels.get(TORCH_LABEL)
    return msgspec.json.decode(label, type=InstalledTorch) if label else None


def _filled(template: str, sha: str) -> str:
    return template.format(sha=sha, sha7=sha[:7])


def local_ref(config: Config, sha: str) -> str:
    """Return the name of the commit's image on this host."""
    return "localhost/" + _filled(config.platform.image.local, sha).removeprefix("localhost/")


def moving_tag(config: Config, sha: str) -> str:
    """Return the commit's tag in the registry, which a rebuild moves to the new image."""
    return _filled(config.platform.image.tag, sha)


def moving_tags(config: Config, sha: str) -> list[str]:
    """List the tags to look for: the current form, then those that older images may have."""
    return [moving_tag(config, sha), *(_filled(template, sha) for template in config.platform.image.old_tags)]


def fixed_tag(config: Config, sha: str, image_id: str) -> str:
    """Return a tag that never moves, since registries delete an image when its last tag has moved on."""
    return f"{config.name}-{sha}-{image_id[:12]}"

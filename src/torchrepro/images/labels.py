"""The labels and tags of our images. Other releases and other hosts read them, so they keep their names."""

from torchrepro.config.loader import Config

COMMIT_LABEL = "torchrepro.commit"
PLATFORM_LABEL = "torchrepro.platform"
TOOLCHAIN_LABEL = "torchrepro.toolchain"
RECIPE_LABEL = "torchrepro.recipe"
ASSERTED_LABEL = "torchrepro.asserted"
BUILD_LABEL = "torchrepro.build"
PACKAGES_LABEL = "torchrepro.packages"


def _filled(template: str, sha: str) -> str:
    return template.format(sha=sha, sha7=sha[:7])


def local_ref(config: Config, sha: str) -> str:
    return "localhost/" + _filled(config.platform.image.local, sha).removeprefix("localhost/")


def moving_tag(config: Config, sha: str) -> str:
    return _filled(config.platform.image.tag, sha)


def fixed_tag(config: Config, sha: str, image_id: str) -> str:
    """Registries collect an image when its last tag moves on. This one never does."""
    return f"{config.name}-{sha}-{image_id[:12]}"

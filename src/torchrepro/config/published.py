"""The keys of config/published.yml."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from torchrepro.config.loader import load_layers
from torchrepro.model.fields import RelativePath

IndexOrNone = Annotated[
    str, Meta(pattern=r"\A(https?://[^@\s]+|none)\Z", extra={"means": "an http(s) address with no login, or none"})
]


class PublishedConfig(Struct, frozen=True, kw_only=True):
    """The file `published.yml`: where `--torch` finds PyTorch's wheels."""

    releases: IndexOrNone = "none"
    """The index of releases, with a folder for each build, such as `cpu`. With `none`, only PyPI's are used."""
    nights: IndexOrNone = "none"
    """The same for nightly wheels."""
    packages: tuple[str, ...] = ()
    """What is installed beside every wheel."""
    for_tests: tuple[RelativePath, ...] = ()
    """Requirements files in `docker/`, for PyTorch's own tests."""
    constraints: dict[str, tuple[str, ...]] = {}
    """For a range of torch's versions, the limits on other packages. `{version}` is torch's."""


def load_published(config_dir: Path | None) -> PublishedConfig:
    return load_layers(config_dir, "published.yml", PublishedConfig)

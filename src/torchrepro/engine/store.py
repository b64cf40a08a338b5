"""What is in podman's or Docker's store, for `gc`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil


@dataclass(frozen=True)
class StoredImage:
    id: str
    parent: str = ""
    names: tuple[str, ...] = ()
    past_names: tuple[str, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    created: float = 0
    size: int = 0  # With its parents' layers.


@dataclass(frozen=True)
class Container:
    id: str
    name: str
    image: str
    labels: Mapping[str, str] = field(default_factory=dict)
    changed: float = 0  # When it was created, or when it ended.
    running: bool = False
    external: bool = False  # buildah's, as `podman build` makes. These have no labels.
    size: int = 0


@dataclass(frozen=True)
class Store:
    """Everything in an engine's store, whoever made it."""

    images: tuple[StoredImage, ...] = ()
    containers: tuple[Container, ...] = ()
    engine: str = "podman"


def engine_processes() -> list[list[str]]:
    """List the command lines of this user's engines. The store does not say what is in use."""
    user = psutil.Process().username()
    return [
        line
        for process in psutil.process_iter(["cmdline", "username"])
        if (line := process.info["cmdline"])
        and process.info["username"] == user
        and Path(line[0]).name in ("podman", "buildah", "docker")
    ]

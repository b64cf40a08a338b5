"""Tell our images and build containers from other people's. A label is no proof, because images inherit labels."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache

from torchrepro.config.loader import Config, load_config
from torchrepro.engine.base import KIND_LABEL, PLATFORM_LABEL
from torchrepro.engine.store import Container, Store, StoredImage
from torchrepro.images.labels import COMMIT_LABEL, fixed_tag, local_ref, moving_tags
from torchrepro.util.errors import UsageError

_KINDS = ("toolchain", "commit", "overlay", "record")
_FIXED_NAMES = re.compile(r"localhost/torchrepro-(toolchain|overlay|record)\b.*|(?!localhost/).*:toolchain-[^/]+")
_BUILD_STAGE = re.compile(r".*/[0-9a-f]{64}-tmp:latest")
_LABEL_STEP_SECONDS = 10


@cache
def _shipped(platform: str) -> Config | None:
    """Load a shipped platform's config, or return None for any other name."""
    with suppress(UsageError):
        return load_config(platform)
    return None


def _is_our_name(name: str, image: StoredImage, recorded: Collection[str]) -> bool:
    is_remote = not name.startswith("localhost/")
    if name in recorded or _FIXED_NAMES.fullmatch(name) or (is_remote and image.labels[KIND_LABEL] == "record"):
        return True
    sha, config = image.labels.get(COMMIT_LABEL), _shipped(image.labels.get(PLATFORM_LABEL, ""))
    if not (sha and config):
        return False
    pushed = (*moving_tags(config, sha), fixed_tag(config, sha, image.id))
    return name == local_ref(config, sha) or (is_remote and name.rpartition(":")[2] in pushed)


def _names(image: StoredImage) -> list[str]:
    """List the image's names, or else those that it once had."""
    return [name for name in image.names or image.past_names if not _BUILD_STAGE.fullmatch(name)]


def _marks(image: StoredImage) -> dict[str, str]:
    return {name: value for name, value in image.labels.items() if name.startswith("torchrepro.")}


def _inherits_from(image: StoredImage, by_id: Mapping[str, StoredImage]) -> Iterator[StoredImage]:
    """Yield the image's ancestors for as long as they have the same labels of ours."""
    parent = by_id.get(image.parent)
    while parent and _marks(parent) == _marks(image):
        yield parent
        parent = by_id.get(parent.parent)


def our_images(store: Store, recorded: Collection[str]) -> set[str]:
    """Find the ids of the images that torchrepro made. One that a user tagged, or built FROM ours, is not.

    `recorded` has the names that runs gave their images, which covers platforms from --config-dir.
    """
    by_id = {image.id: image for image in store.images}
    ours = set()
    for image in store.images:
        kind = image.labels.get(KIND_LABEL)
        if kind not in _KINDS:
            continue
        sources = list(_inherits_from(image, by_id))
        names = _names(image)
        are_ours = [_is_our_name(name, image, recorded) for name in names]
        # Every name that it has must be ours. Of those that it once had, one is enough.
        is_named_by_us = all(are_ours) if image.names else any(are_ours)
        if names and not is_named_by_us:
            continue
        if kind in ("commit", "overlay"):  # We make these in one step, which changes the labels.
            if not sources:
                ours.add(image.id)
        elif names or not any(map(_names, sources)):  # Finished, or a stage that rests on nothing finished.
            ours |= {image.id, *(stage.id for stage in sources if not _names(stage))}
    return ours


def is_intermediate(image: StoredImage) -> bool:
    """Tell whether no run would name the image: it is a stage of a toolchain, or a record in transit."""
    kind = image.labels[KIND_LABEL]
    return kind == "record" or (kind == "toolchain" and not _names(image))


def our_build_containers(store: Store, ours: Collection[str]) -> list[Container]:
    """List, oldest first, the containers that an interrupted `podman build` of ours left behind."""
    stages = {image.id: image for image in store.images if image.id in ours and not _names(image)}
    stages = {key: image for key, image in stages.items() if image.labels[KIND_LABEL] == "toolchain"}
    external = sorted((container for container in store.containers if container.external), key=lambda c: c.changed)
    found = {container.id for container in external if container.image in stages}
    for container in external:
        # The first of them is on the base image, so only its time gives it away: LABEL follows FROM at once.
        stage = stages.get(container.image)
        if stage and stage.parent not in ours:
            before = [c for c in external if c.image == stage.parent and c.changed <= container.changed]
            found |= {c.id for c in before[-1:] if container.changed - c.changed < _LABEL_STEP_SECONDS}
    return [container for container in external if container.id in found]

"""Read Docker's images and containers."""

import json
import re
from datetime import datetime
from typing import Any

from torchrepro.engine.base import KIND_LABEL
from torchrepro.engine.docker import docker
from torchrepro.engine.docker_line import USER_LABEL, user_id
from torchrepro.engine.store import Container, Store, StoredImage

_AT_ONCE = 500


def _inspected(kind: str, *flags: str) -> list[dict[str, Any]]:
    """Describe all images or all containers. Those that go meanwhile are left out."""
    ids = sorted({*docker.checked(kind, "ls", "--all", "--quiet", "--no-trunc", timeout=120).split()})
    batches = (ids[start : start + _AT_ONCE] for start in range(0, len(ids), _AT_ONCE))
    return [found for batch in batches for found in json.loads(docker(kind, "inspect", *flags, *batch).text or "[]")]


def _time(text: str | None) -> float:
    return datetime.fromisoformat(text).timestamp() if text and re.match("[12]", text) else 0


def _labels(image: dict[str, Any]) -> dict[str, str]:
    """Return an image's labels. One that another user made, and that no registry has, is not marked as ours."""
    labels = (image.get("Config") or {}).get("Labels") or {}
    is_anothers = labels.get(USER_LABEL, str(user_id())) != str(user_id()) and not image.get("RepoDigests")
    return {name: value for name, value in labels.items() if not (is_anothers and name == KIND_LABEL)}


def read_store() -> Store:
    found = _inspected("image")
    layers = {image["Id"]: tuple(image["RootFS"].get("Layers") or ()) for image in found}
    by_layers = {own: key for key, own in layers.items()}

    def parent(image: dict[str, Any]) -> str:
        """Find the image that this one was made on. BuildKit does not say, and a pull does not either."""
        own = layers[image["Id"]]
        below = (by_layers.get(own[:count]) for count in range(len(own) - 1, 0, -1))
        return str(image.get("Parent") or next(filter(None, below), "")).removeprefix("sha256:")

    images = tuple(
        StoredImage(
            id=image["Id"].removeprefix("sha256:"),
            parent=parent(image),
            names=tuple(image.get("RepoTags") or ()),
            labels=_labels(image),
            created=_time(image.get("Created")),
            size=image["Size"],
        )
        for image in found
    )
    containers = tuple(
        Container(
            id=container["Id"],
            name=container["Name"].lstrip("/"),
            image=container["Image"].removeprefix("sha256:"),
            labels=container["Config"].get("Labels") or {},
            changed=max(_time(container["Created"]), _time(container["State"].get("FinishedAt"))),
            running=container["State"]["Running"],
            size=container.get("SizeRw") or 0,
        )
        for container in _inspected("container", "--size")
    )
    return Store(images, containers, "docker")

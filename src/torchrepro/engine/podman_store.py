"""Read podman's images and containers through its API, with podman-py.

It uses CONTAINER_HOST or the user's default socket if that serves the same store as the `podman` command. Otherwise it
starts a private `podman system service`, and stops it again. Removals go through the command line.
"""

import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from torchrepro.engine.podman import podman
from torchrepro.engine.store import Container, Store, StoredImage
from torchrepro.util.errors import InfraError
from torchrepro.util.process import background

_TIMEOUT = 120
# A listing fails when a job removes something in mid-call, which on a busy host is every other time.
_LISTING_TRIES = 30
_STOPPED = ("configured", "created", "initialized", "exited", "stopped")


def _client(url: str, timeout: int = _TIMEOUT) -> Any:
    from podman import PodmanClient

    client = PodmanClient(base_url=url, timeout=timeout)
    client.api.trust_env = False  # Else requests applies http_proxy to the socket.
    return client


def _users_socket() -> str | None:
    """Find the user's API socket, if it serves the same store as the command line."""
    own = json.loads(podman.checked("info", "--format=json", timeout=_TIMEOUT))
    default = own["host"].get("remoteSocket", {}).get("path", "").removeprefix("unix://")
    url = os.environ.get("CONTAINER_HOST") or (f"unix://{default}" if Path(default).is_socket() else None)
    with suppress(OSError, ValueError):
        if url:
            with _client(url, timeout=10) as client:
                other = client.info()
            if all(own[part][key] == other[part][key] for part, key in (("store", "graphRoot"), ("host", "hostname"))):
                return url
    return None


@contextmanager
def _private_socket() -> Iterator[str]:
    # Not under TMPDIR: a socket's path holds about 100 characters.
    with tempfile.TemporaryDirectory(prefix="torchrepro-", dir="/tmp") as folder:
        socket, log = Path(folder, "api.sock"), Path(folder, "log")
        # --time ends the service if we are killed.
        with background(["podman", "system", "service", "--time=30", f"unix://{socket}"], log) as service:
            deadline = time.monotonic() + _TIMEOUT
            while not socket.exists():
                if service.poll() is not None or time.monotonic() > deadline:
                    complaint = log.read_text(errors="replace").strip()[-1000:]
                    raise InfraError(f"podman system service did not start:\n{complaint}", podman.fix_for(complaint))
                time.sleep(0.02)
            yield f"unix://{socket}"


@contextmanager
def connected() -> Iterator[Any]:
    """Yield a podman-py client. Raises InfraError if podman is missing or does not answer."""
    try:
        if url := _users_socket():
            with _client(url) as client:
                yield client
        else:
            with _private_socket() as url, _client(url) as client:
                yield client
    except OSError as error:  # podman-py's errors are those of requests.
        raise InfraError(f"podman's API failed: {error}", podman.fix_for(str(error))) from None


def read_info() -> dict[str, Any]:
    """Return what `podman info` says."""
    with connected() as client:
        return dict(client.info())


def read_store() -> Store:
    from requests import HTTPError

    with connected() as client:
        for _ in range(_LISTING_TRIES - 1):
            with suppress(HTTPError):
                return _read(client)
        return _read(client)


def _read(client: Any) -> Store:
    sizes = {}
    with suppress(OSError):
        sizes = {entry["ContainerID"]: entry["RWSize"] for entry in client.df()["Containers"] or ()}
    images = tuple(
        StoredImage(
            id=found["Id"],
            parent=found.get("ParentId") or "",
            names=tuple(found.get("Names") or ()),
            past_names=tuple(found.get("History") or ()),
            labels=found.get("Labels") or {},
            created=found["Created"],
            size=found["Size"],
        )
        for found in (image.attrs for image in client.images.list(all=True))
    )
    # containers.list() drops `external`.
    listing = client.api.get("/containers/json", params={"all": True, "external": True})
    listing.raise_for_status()
    containers = tuple(
        Container(
            id=found["Id"],
            name=found["Names"][0] if found["Names"] else found["Id"],
            image=found["ImageID"],
            labels=found.get("Labels") or {},
            changed=max(datetime.fromisoformat(found["Created"]).timestamp(), found.get("ExitedAt") or 0),
            running=found["State"].lower() not in (*_STOPPED, "storage"),
            external=found["State"].lower() == "storage",
            size=sizes.get(found["Id"], 0),
        )
        for found in listing.json()
    )
    return Store(images, containers)

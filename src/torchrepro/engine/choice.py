"""Make an engine by its name, and choose one for a host that has no podman."""

import shutil
from collections.abc import Collection
from pathlib import Path

from torchrepro.engine.base import Engine
from torchrepro.engine.container_line import Policy
from torchrepro.engine.podman import Podman
from torchrepro.engine.stamp import own_stamp
from torchrepro.util.errors import TorchreproError

OTHER_ENGINES = ("docker", "apptainer")  # In the order of preference.


def is_in_image_of(platform: str) -> bool:
    """Tell whether this process runs in a container of one of the platform's images."""
    stamp = own_stamp()
    return stamp is not None and stamp.platform == platform


def engine_named(
    name: str, cache: Path, policy: Policy, platform: str | None = None, secret_names: Collection[str] = ()
) -> Engine:
    """Make an engine. Those that are seldom used are imported only then."""
    if name == "podman":
        return Podman(policy)
    if name == "docker":
        from torchrepro.engine.docker import Docker

        return Docker(policy)
    if name == "apptainer":
        from torchrepro.engine.apptainer import Apptainer

        return Apptainer(cache / "apptainer", policy)
    if (stamp := own_stamp()) and stamp.platform == platform:
        from torchrepro.engine.pod import Pod

        return Pod(stamp, policy)
    from torchrepro.engine.host import HostEngine

    return HostEngine(cache / "host", policy.gpu, policy.network, secret_names)


def container_engine() -> str | None:
    """Name podman if it is installed, or else the first other engine that works. Returns None if none does."""
    if shutil.which("podman"):
        return "podman"
    for name in filter(shutil.which, OTHER_ENGINES):
        try:
            engine_named(name, Path(), Policy()).version()
        except TorchreproError:
            continue
        return name
    return None


def first_installed() -> str:
    """Name the engine whose error says most where none works."""
    return next(filter(shutil.which, OTHER_ENGINES), "podman")

"""Render a step as a Docker line for this host.

Docker lacks much that podman's lines rely on, so these make up for it: a timeout, a way to keep proxies out, volumes in
a build, and files that belong to the user.
"""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from torchrepro.engine import cdi
from torchrepro.engine import container_line as common
from torchrepro.engine.base import OWNER_LABEL, Placement, Recipe
from torchrepro.engine.container_line import Policy, each
from torchrepro.engine.gpus import Allocation
from torchrepro.engine.network import CA_FILE, CA_MOUNT, PRIVATE_MOUNT
from torchrepro.model.plan import Step
from torchrepro.util.cache import read_json

USER_LABEL = "torchrepro.user"  # All users of a host share Docker's store.
_RUN = re.compile(rb"(?im)(?<!\\\n)^[ \t]*RUN(?=\s)")
_OF_CONFIG = [f"{kind}_proxy" for kind in ("http", "https", "ftp", "all", "no")]


@dataclass(frozen=True)
class Daemon:
    """What a line depends on of Docker's daemon. The defaults are those of a usual one."""

    is_rootless: bool = False
    has_cdi: bool = False


class _ClientConfig(msgspec.Struct):
    proxies: dict[str, object] = {}


def config_file() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")


def user_id() -> int:
    return int(getattr(os, "geteuid", int)())


def _blanked_proxies(passed: Sequence[str]) -> list[str]:
    """Override the proxies of Docker's config.json, which it would give to every container, and a commit would keep."""
    if not (read_json(config_file(), _ClientConfig) or _ClientConfig()).proxies:
        return []
    return [f"{name}=" for name in (*_OF_CONFIG, *map(str.upper, _OF_CONFIG)) if name not in passed]


def run_line(step: Step, placement: Placement, policy: Policy, daemon: Daemon) -> list[str]:
    """Render a step as `docker run`."""
    line = ["docker", "run", *([] if placement.keep else ["--rm"]), "--name", placement.name]
    line += ["--label", f"{OWNER_LABEL}={placement.owner}", "--init", "--log-driver=none", "--pull=never"]
    line += ["--interactive"] if placement.interactive else []
    line += ["--tty"] if placement.tty else []
    line += common.limits(step.needs, {}) + _devices(placement.gpus, policy, daemon)
    line += each("--volume", common.volumes(step, placement, policy))
    proxies = [] if placement.keep else policy.proxies()
    line += [f"--env={entry}" for entry in (*_blanked_proxies([*proxies, *step.env]), *proxies)]
    of_gpus = _visible_gpus(step, placement, replace(policy, rootless=daemon.is_rootless), daemon)
    line += each("--env", common.variables(step, placement, policy, of_gpus))
    line += [f"--env={name}" for name in common.secret_names(placement)]
    line += ["--workdir", step.workdir, "--entrypoint=", step.image]
    return [*line, *_for_user(step), *common.timer(step, placement), *common.launched(step, placement, policy)]


def _for_user(step: Step) -> list[str]:
    """Wrap a step in a shell that hands its files to the user. It runs as root, and so does Docker's daemon."""
    if not (user_id() and step.needs.mounts):
        return []
    # With SUDO_UID, git accepts the user's checkout.
    has_checkout = any(mount.volume in ("source", "tree") for mount in step.needs.mounts)
    run = f'SUDO_UID={user_id()} "$@"' if has_checkout else '"$@"'
    handing = hand_over([mount.target for mount in step.needs.mounts if mount.writable])
    return ["/bin/sh", "-c", f"{run}; code=$?; kill -9 -1 2>/dev/null; {handing}exit $code", "sh"]


def hand_over(targets: Sequence[str]) -> str:
    """Write the commands that give all that is in these mounts to their owner. Under rootless Docker that is root."""
    return "".join(f"chown -hR --reference={path} {path} 2>/dev/null; " for path in map(shlex.quote, targets))


def uses_cdi(allocation: Allocation, kind: str, daemon: Daemon) -> bool:
    offered = {name for spec in cdi.specs(kind) for name in spec.devices} if daemon.has_cdi else ()
    return all(gpu.uuid in offered for gpu in allocation.gpus)


def _devices(allocation: Allocation, policy: Policy, daemon: Daemon) -> list[str]:
    access = policy.gpu
    if not allocation.gpus or access is None:
        return []
    if access.vendor == "nvidia" and not uses_cdi(allocation, access.cdi_kind, daemon):
        # Its value is a line of CSV, so the list needs quotes of its own.
        devices = ["--gpus", f'"device={",".join(gpu.uuid for gpu in allocation.gpus)}"']
    else:
        devices = each("--device", common.devices(allocation, access, daemon.is_rootless))
    return [
        *devices,
        *(f"--group-add={_group_id(group)}" for group in access.groups),
        *(f"--security-opt={option}" for option in access.security_options),
    ]


def _group_id(name: str) -> str:
    """Look a group up on the host, whose number the device nodes have. Docker would look in the image."""
    with suppress(ImportError, KeyError):
        import grp

        return str(grp.getgrnam(name).gr_gid)  # type: ignore[attr-defined, unused-ignore]
    return name


def _visible_gpus(step: Step, placement: Placement, policy: Policy, daemon: Daemon) -> dict[str, str]:
    """Choose among the GPUs. Where NVIDIA's runtime is the default, an image's own variable could ask for them all."""
    access, given = policy.gpu, placement.gpus
    if access and access.vendor == "nvidia" and step.kind in ("tests", "gpu-count", "command"):
        by_runtime = not uses_cdi(given, access.cdi_kind, daemon)  # --gpus sets the variable itself.
        return {} if by_runtime else {"NVIDIA_VISIBLE_DEVICES": "void"}
    return common.visible_gpus(step, given, policy)


def _build_files(recipe: Recipe, policy: Policy) -> Mapping[str, Path]:
    """Map each path at which a build must find one of the network's files to that file."""
    network = policy.network
    files: dict[str, Path] = {}
    if network.ca_bundle:
        files |= {str(CA_MOUNT / name): network.ca_folder / name for name in (CA_FILE, "wgetrc", "apt.conf")}
        files |= {common.DNF_BUNDLE: network.ca_folder / CA_FILE} if recipe.runs_dnf else {}
    if network.pip_index:
        files[str(PRIVATE_MOUNT / "pip.conf")] = network.private_folder(recipe.context.name) / "pip.conf"
    return files


def with_mounts(dockerfile: bytes, recipe: Recipe, policy: Policy) -> bytes:
    """Give each RUN the network's files as secrets, since a build takes no volumes."""
    paths = enumerate(_build_files(recipe, policy))
    flags = "".join(f" --mount=type=secret,id=torchrepro-{at},target={path},mode=0444" for at, path in paths)
    return _RUN.sub(lambda word: word[0] + flags.encode(), dockerfile)


def build_line(recipe: Recipe, policy: Policy) -> list[str]:
    """Render a toolchain's build as `docker build`. Proxies that are build arguments stay out of the image."""
    files = enumerate(_build_files(recipe, policy).values())
    # BuildKit takes a proxy from either spelling, at random, so the other one must not be blank.
    proxies = sorted({spelling for name in policy.proxies() for spelling in (name.lower(), name.upper())})
    return [
        *("env", "DOCKER_BUILDKIT=1", "docker", "build", "--progress=plain", f"--label={USER_LABEL}={user_id()}"),
        *(f"--build-arg={entry}" for entry in (*_blanked_proxies(proxies), *proxies)),
        *each("--secret", [f"id=torchrepro-{at},src={file}" for at, file in files]),
        *([f"--platform=linux/{recipe.architecture}"] if recipe.architecture else []),
        *recipe.arguments,
    ]

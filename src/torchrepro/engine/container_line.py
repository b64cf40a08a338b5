"""The parts of a step's command line that podman, Docker and Apptainer have in common."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from torchrepro.config.schema import GpuAccess
from torchrepro.engine.base import STARTED, Placement
from torchrepro.engine.gpus import Allocation
from torchrepro.engine.network import CA_MOUNT, ENV_FILE, PRIVATE_MOUNT, Network
from torchrepro.model.plan import Mount, Needs, Step
from torchrepro.util.text import PROXY_VARIABLES
from torchrepro.util.units import exact_size

DNF_BUNDLE = "/etc/pki/tls/certs/ca-bundle.crt"  # dnf takes a bundle from no variable.


@dataclass(frozen=True)
class Policy:
    """The parts of a line that come from this host and its config, and never from a record."""

    gpu: GpuAccess | None = None
    http_proxy: bool = False
    rootless: bool = False
    selinux: bool = False
    network: Network = field(default_factory=Network)

    def proxies(self) -> list[str]:
        """List the host's proxy variables that a step gets."""
        return [name for name in PROXY_VARIABLES if self.http_proxy and name in os.environ]


def exported_inside(step: Step, placement: Placement, policy: Policy) -> dict[str, str]:
    """Return the variables that a kept container sets for itself, from a mounted script.

    A commit would put every variable that the engine set into the image.
    """
    if not placement.keep:
        return {}
    from_host = {name: os.environ[name] for name in (*policy.proxies(), *placement.secrets) if name in os.environ}
    return policy.network.for_step(step.kind).variables() | from_host | dict(placement.given_secrets)


def volumes(step: Step, placement: Placement, policy: Policy) -> list[str]:
    """List the step's mounts and the network's, each as SOURCE:TARGET:OPTIONS."""
    own = [f"{placement.source(mount)}:{mount.target}:{_mount_options(mount, policy)}" for mount in step.needs.mounts]
    network, is_private = policy.network.for_step(step.kind), bool(exported_inside(step, placement, policy))
    of_gpus = policy.gpu.mounts if policy.gpu and placement.gpus.gpus else ()
    return [*own, *network_volumes(network, placement.name, policy, is_private), *(f"{x}:{x}:ro" for x in of_gpus)]


def network_volumes(network: Network, name: str, policy: Policy, is_private: bool = False) -> list[str]:
    return [
        *([read_only(network.ca_folder, CA_MOUNT, policy)] if network.ca_bundle else ()),
        *([read_only(network.private_folder(name), PRIVATE_MOUNT, policy)] if network.pip_index or is_private else ()),
    ]


def read_only(source: Path, target: object, policy: Policy) -> str:
    return f"{source}:{target}:ro{',z' if policy.selinux else ''}"


def _mount_options(mount: Mount, policy: Policy) -> str:
    label = ",Z" if mount.volume == "reports" else ",z"  # Every other volume serves several containers.
    return ("rw" if mount.writable else "ro") + (label if policy.selinux else "")


def each(flag: str, values: list[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]


def variables(step: Step, placement: Placement, policy: Policy, of_gpus: dict[str, str]) -> list[str]:
    """List, as NAME=value, the step's variables that are no secret."""
    of_network = {} if placement.keep else policy.network.for_step(step.kind).variables()
    return [f"{name}={value}" for name, value in (of_network | step.env | of_gpus).items()]


def secret_names(placement: Placement) -> list[str]:
    """List the variables that the engine is to take from its own environment, so that no line shows them."""
    return [] if placement.keep else list(dict.fromkeys((*placement.secrets, *placement.given_secrets)))


def launched(step: Step, placement: Placement, policy: Policy) -> list[str]:
    """Return the step's command, behind the shells that must come first in its container."""
    launchers = []
    if exported_inside(step, placement, policy):
        launchers += ["/bin/sh", "-c", f'. {PRIVATE_MOUNT / ENV_FILE} && exec "$@"', "sh"]
    reports = [mount.target for mount in step.needs.mounts if mount.volume == "reports"]
    if step.kind == "command" and reports:  # An engine would pass its two streams on in no fixed order.
        launchers += ["/bin/sh", "-c", f'true 2>/dev/null >{reports[0]}/{STARTED}; exec "$@" 2>&1', "sh"]
    return [*launchers, *step.argv]


TIMER_CODES = (128 + 9, -9)  # How a command ends when `timer` fires.


def timer(step: Step, placement: Placement) -> list[str]:
    """Time a step inside its container, for an engine that cannot.

    We keep the time ourselves. This timer ends a pasted line, or a container whose torchrepro was killed.
    """
    return [] if placement.interactive else ["timeout", "-s", "KILL", str(step.needs.timeout)]


def limits(needs: Needs, other_ulimits: dict[str, int]) -> list[str]:
    """Render a step's limits as podman and Docker take them. `other_ulimits` go with a limit on locked memory."""
    flags = []
    if needs.shm is not None:
        flags.append("--ipc=host" if needs.shm == "host" else f"--shm-size={exact_size(needs.shm)}")
    if needs.memlock is not None:
        flags += [
            f"--ulimit={name}={most}:{most}" for name, most in {"memlock": needs.memlock, **other_ulimits}.items()
        ]
    if needs.pids is not None:
        flags.append(f"--pids-limit={needs.pids}")
    if needs.memory is not None:
        flags += [
            f"--memory={exact_size(needs.memory)}",
            f"--memory-swap={exact_size(needs.memory + (needs.swap or 0))}",
        ]
    return flags


def devices(allocation: Allocation, access: GpuAccess, rootless: bool) -> list[str]:
    """List the device nodes and CDI names that give a container these GPUs."""
    if access.vendor == "nvidia":
        # `all` and numbers are the host's, even in a job that was given only some of its GPUs.
        return [f"{access.cdi_kind}={gpu.uuid}" for gpu in allocation.gpus]
    if access.vendor == "other":
        return [*access.shared_nodes, *(gpu.uuid for gpu in allocation.gpus)]
    # ROCm passes over a GPU that the device cgroup denies, and trips over one whose node is merely missing.
    # Without root there is no such cgroup.
    return ["/dev/kfd", *(["/dev/dri"] if rootless else [gpu.render_node for gpu in allocation.gpus])]


def visible_gpus(step: Step, allocation: Allocation, policy: Policy) -> dict[str, str]:
    """Hide the GPUs that the step was not given. Even with root, torch would count all AMD's in sysfs."""
    access = policy.gpu
    if not (allocation.gpus and access and access.vendor != "nvidia" and (name := access.chooser)):
        return {}
    return {name: allocation.visible(step.env.get(name), by_position=access.vendor == "other" or not policy.rootless)}

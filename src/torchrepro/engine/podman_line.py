"""Render a step as a podman line for this host."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from torchrepro.config.schema import GpuAccess
from torchrepro.engine.base import OWNER_LABEL, STARTED, Placement, Recipe
from torchrepro.engine.gpus import Allocation
from torchrepro.engine.network import CA_FILE, CA_MOUNT, ENV_FILE, PRIVATE_MOUNT, Network
from torchrepro.model.plan import Mount, Needs, Step
from torchrepro.util.text import PROXY_VARIABLES
from torchrepro.util.units import exact_size

_DNF_BUNDLE = "/etc/pki/tls/certs/ca-bundle.crt"
_ROCR = "ROCR_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Policy:
    """The parts of a podman line that come from this host and its config, and never from a record."""

    gpu: GpuAccess | None = None
    http_proxy: bool = False
    rootless: bool = False
    selinux: bool = False
    network: Network = field(default_factory=Network)


def _proxy_flag(passed: bool) -> str:
    return f"--http-proxy={str(passed).lower()}"


def exported_inside(step: Step, placement: Placement, policy: Policy) -> dict[str, str]:
    """Return the variables that a kept container sets for itself, from a mounted script.

    `podman commit` would put every variable that podman set into the image.
    """
    if not placement.keep:
        return {}
    names = (*(PROXY_VARIABLES if policy.http_proxy else ()), *placement.secrets)
    from_host = {name: os.environ[name] for name in names if name in os.environ}
    return policy.network.for_step(step.kind).variables() | from_host | dict(placement.given_secrets)


def run_line(step: Step, placement: Placement, policy: Policy) -> list[str]:
    """Render a step as `podman run`."""
    line = ["podman", "run", *([] if placement.keep else ["--rm"]), "--name", placement.name]
    line += ["--label", f"{OWNER_LABEL}={placement.owner}", "--init", "--log-driver=none"]
    line += [_proxy_flag(policy.http_proxy and not placement.keep)]
    # Our own clock starts first. podman's ends a pasted line, or a container whose torchrepro was killed.
    line += ["--interactive"] if placement.interactive else [f"--timeout={step.needs.timeout}"]
    line += ["--tty"] if placement.tty else []
    line += _limits(step.needs) + _devices(placement.gpus, policy)
    for mount in step.needs.mounts:
        line += ["--volume", f"{placement.source(mount)}:{mount.target}:{_mount_options(mount, policy)}"]
    network, exported = policy.network.for_step(step.kind), exported_inside(step, placement, policy)
    line += _network_volumes(network, placement.name, policy, private=bool(exported))
    env = step.env | _visible_gpus(step, placement.gpus, policy)
    if not placement.keep:
        env = network.variables() | env
    for name, value in env.items():
        line += ["--env", f"{name}={value}"]
    if placement.keep:  # containers.conf can set these too.
        line += [f"--unsetenv={name}" for name in PROXY_VARIABLES]
    else:  # With no value, podman takes it from its own environment.
        line += [f"--env={name}" for name in dict.fromkeys((*placement.secrets, *placement.given_secrets))]
    launcher = ("/bin/sh", "-c", f'. {PRIVATE_MOUNT / ENV_FILE} && exec "$@"', "sh") if exported else ()
    return [
        *line,
        "--workdir",
        step.workdir,
        "--entrypoint=",
        step.image,
        *launcher,
        *_check_launcher(step),
        *step.argv,
    ]


def _check_launcher(step: Step) -> tuple[str, ...]:
    """Wrap a user's check in a shell that marks its start and joins its two streams.

    podman would pass the streams on in no fixed order.
    """
    reports = [mount.target for mount in step.needs.mounts if mount.volume == "reports"]
    if step.kind != "command" or not reports:
        return ()
    return ("/bin/sh", "-c", f'true >{reports[0]}/{STARTED}; exec "$@" 2>&1', "sh")


def _network_volumes(network: Network, name: str, policy: Policy, private: bool = False) -> list[str]:
    return [
        *(_read_only(network.ca_folder, CA_MOUNT, policy) if network.ca_bundle else ()),
        *(_read_only(network.private_folder(name), PRIVATE_MOUNT, policy) if network.pip_index or private else ()),
    ]


def _read_only(source: Path, target: object, policy: Policy) -> list[str]:
    return ["--volume", f"{source}:{target}:ro{',z' if policy.selinux else ''}"]


def _limits(needs: Needs) -> list[str]:
    flags = []
    if needs.shm is not None:
        flags.append("--ipc=host" if needs.shm == "host" else f"--shm-size={exact_size(needs.shm)}")
    if needs.memlock is not None:
        # One --ulimit drops those of containers.conf, and podman's own defaults can exceed the host's.
        limits = {"memlock": needs.memlock, **_host_ulimits()}
        flags += [f"--ulimit={name}={limit}:{limit}" for name, limit in limits.items()]
    if needs.pids is not None:
        flags.append(f"--pids-limit={needs.pids}")
    if needs.memory is not None:
        flags += [
            f"--memory={exact_size(needs.memory)}",
            f"--memory-swap={exact_size(needs.memory + (needs.swap or 0))}",
        ]
    return flags


def _host_ulimits() -> dict[str, int]:
    limits: dict[str, int] = {}
    if sys.platform == "linux":
        import resource

        # podman lowers its own limit on processes to pid_max, and may not be allowed to raise it again.
        pid_max = int(Path("/proc/sys/kernel/pid_max").read_text())
        for name, kind, most in (("nofile", resource.RLIMIT_NOFILE, 2**20), ("nproc", resource.RLIMIT_NPROC, pid_max)):
            hard = resource.getrlimit(kind)[1]
            limits[name] = hard if 0 < hard < most else most
    return limits


def _devices(allocation: Allocation, policy: Policy) -> list[str]:
    access = policy.gpu
    if not allocation.gpus or access is None:
        return []
    if access.vendor == "nvidia":
        # `all` and numbers are the host's, even in a job that was given only some of its GPUs.
        devices = [f"{access.cdi_kind}={gpu.uuid}" for gpu in allocation.gpus]
    else:
        # ROCm passes over a GPU that the device cgroup denies, and trips over one whose node is merely missing.
        # Without root there is no such cgroup.
        devices = ["/dev/kfd", *(["/dev/dri"] if policy.rootless else [gpu.render_node for gpu in allocation.gpus])]
    # Without root, a named group resolves inside the image and opens nothing on the host.
    groups = ("keep-groups",) if policy.rootless and access.groups else access.groups
    return [
        *(word for device in devices for word in ("--device", device)),
        *(f"--group-add={group}" for group in groups),
        *(f"--security-opt={option}" for option in access.security_options),
    ]


def _visible_gpus(step: Step, allocation: Allocation, policy: Policy) -> dict[str, str]:
    """Hide the AMD GPUs that the step was not given. Even with root, torch would count all those in sysfs.

    It sets ROCR_VISIBLE_DEVICES, because run_test.py overwrites HIP_VISIBLE_DEVICES.
    """
    if not (allocation.gpus and policy.gpu and policy.gpu.vendor == "amd"):
        return {}
    return {_ROCR: allocation.visible(step.env.get(_ROCR), by_position=not policy.rootless)}


def _mount_options(mount: Mount, policy: Policy) -> str:
    label = ",Z" if mount.volume == "reports" else ",z"  # Every other volume serves several containers.
    return ("rw" if mount.writable else "ro") + (label if policy.selinux else "")


def build_line(recipe: Recipe, policy: Policy) -> list[str]:
    """Render a toolchain's build as `podman build`."""
    network = policy.network
    dnf_bundle = []
    if network.ca_bundle and recipe.runs_dnf:
        # dnf takes a bundle from no variable. On another system, this mount would leave an empty file.
        dnf_bundle = _read_only(network.ca_folder / CA_FILE, _DNF_BUNDLE, policy)
    return [
        *("podman", "build", "--layers", "--force-rm", "--pull=missing", _proxy_flag(policy.http_proxy)),
        f"--unsetenv={','.join(PROXY_VARIABLES)}",
        *_network_volumes(network, recipe.context.name, policy),
        *dnf_bundle,
        *([f"--arch={recipe.architecture}"] if recipe.architecture else []),
        *(["--no-cache"] if recipe.fresh else []),
        *(word for name, value in recipe.args.items() for word in ("--build-arg", f"{name}={value}")),
        *(word for name in recipe.secrets for word in ("--secret", f"id={name},src={recipe.secret_folder / name}")),
        *("--file", str(recipe.context / recipe.dockerfile), "--tag", recipe.ref, str(recipe.context)),
    ]

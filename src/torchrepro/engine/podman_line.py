"""Render a step as a podman line for this host."""

import sys
from pathlib import Path

from torchrepro.engine import container_line as common
from torchrepro.engine.base import OWNER_LABEL, Placement, Recipe
from torchrepro.engine.container_line import Policy, each
from torchrepro.engine.gpus import Allocation
from torchrepro.engine.network import CA_FILE
from torchrepro.model.plan import Step
from torchrepro.util.text import PROXY_VARIABLES


def _proxy_flag(passed: bool) -> str:
    return f"--http-proxy={str(passed).lower()}"


def run_line(step: Step, placement: Placement, policy: Policy) -> list[str]:
    """Render a step as `podman run`."""
    line = ["podman", "run", *([] if placement.keep else ["--rm"]), "--name", placement.name]
    line += ["--label", f"{OWNER_LABEL}={placement.owner}", "--init", "--log-driver=none"]
    line += [_proxy_flag(policy.http_proxy and not placement.keep)]
    # We keep the time ourselves. podman's timer ends a pasted line, or a container whose torchrepro was killed.
    line += ["--interactive"] if placement.interactive else [f"--timeout={step.needs.timeout}"]
    line += ["--tty"] if placement.tty else []
    # One --ulimit drops those of containers.conf, and podman's own defaults can exceed the host's.
    line += common.limits(step.needs, {} if step.needs.memlock is None else _host_ulimits())
    line += _devices(placement.gpus, policy) + each("--volume", common.volumes(step, placement, policy))
    line += each("--env", common.variables(step, placement, policy, common.visible_gpus(step, placement.gpus, policy)))
    line += [f"--env={name}" for name in common.secret_names(placement)]
    if placement.keep:  # containers.conf can set these too.
        line += [f"--unsetenv={name}" for name in PROXY_VARIABLES]
    return [*line, "--workdir", step.workdir, "--entrypoint=", step.image, *common.launched(step, placement, policy)]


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
    # Without root, a named group resolves inside the image and opens nothing on the host.
    groups = ("keep-groups",) if policy.rootless and access.groups else access.groups
    return [
        *each("--device", common.devices(allocation, access, policy.rootless)),
        *(f"--group-add={group}" for group in groups),
        *(f"--security-opt={option}" for option in access.security_options),
    ]


def build_line(recipe: Recipe, policy: Policy) -> list[str]:
    """Render a toolchain's build as `podman build`."""
    network = policy.network
    volumes = common.network_volumes(network, recipe.context.name, policy)
    if network.ca_bundle and recipe.runs_dnf:  # On another system, this mount would leave an empty file.
        volumes.append(common.read_only(network.ca_folder / CA_FILE, common.DNF_BUNDLE, policy))
    return [
        *("podman", "build", "--layers", "--force-rm", "--pull=missing", _proxy_flag(policy.http_proxy)),
        f"--unsetenv={','.join(PROXY_VARIABLES)}",
        *each("--volume", volumes),
        *([f"--arch={recipe.architecture}"] if recipe.architecture else []),
        *recipe.arguments,
    ]

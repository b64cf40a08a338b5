"""The Docker engine. docker_line.py has the ways in which its lines differ from podman's."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from torchrepro.engine import orphans
from torchrepro.engine.base import FREE_SPACE, OWNER_LABEL, Image, Placement, Recipe, Remote
from torchrepro.engine.container import ContainerEngine, Program, auth_file
from torchrepro.engine.container_line import each
from torchrepro.engine.docker_line import USER_LABEL, Daemon, build_line, hand_over, run_line, user_id, with_mounts
from torchrepro.engine.gpus import ACCESS_FIX
from torchrepro.model.plan import Step
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.process import Watch, stream

INSTALL_TOOLKIT = "Install NVIDIA's container toolkit, run `sudo nvidia-ctk runtime configure`, and restart Docker."
INSTALL_BUILDX = "Install Docker's buildx plugin: the package docker-buildx or docker-buildx-plugin."
docker = Program(
    "docker",
    "Install Docker 20.10 or newer, or leave out --engine.",
    {
        "permission denied while trying to connect": "Run `sudo usermod -aG docker $USER`, and log in again.",
        "connect to the Docker": "Start Docker, as with `sudo systemctl start docker`.",
        "could not select device driver": INSTALL_TOOLKIT,
        "/dev/kfd": ACCESS_FIX["amd"],
        "rlimit": "limits.memlock exceeds the limit of Docker's daemon. Lower it, or raise LimitMEMLOCK there.",
        "no space left on device": FREE_SPACE,
        "failed to run command": "The image lacks this program. Check that it is a PyTorch image.",
    },
)


@cache
def read_info() -> dict[str, Any]:
    """Return what `docker info` says. It exits with 0 even if there is no daemon."""
    found: dict[str, Any] = json.loads(docker.checked("info", "--format={{json .}}", timeout=120))
    if errors := "\n".join(found.get("ServerErrors") or ()):
        raise InfraError(f"docker info failed:\n{errors}", docker.fix_for(errors))
    return found


@cache
def daemon() -> Daemon:
    with suppress(InfraError):  # A dry run needs no daemon, and any other has checked it.
        info = read_info()
        return Daemon("name=rootless" in (info.get("SecurityOptions") or ()), bool(info.get("CDISpecDirs")))
    return Daemon()


@cache
def _address() -> str:
    """Find the daemon's address, which DOCKER_HOST or the current context gives."""
    template = "--format={{.Endpoints.docker.Host}}"
    return os.environ.get("DOCKER_HOST") or docker.checked("context", "inspect", template, timeout=60)


def _is_roots(folder: Path) -> bool:
    """Tell whether a folder holds anything that is not this user's."""
    entries = (Path(root, name) for root, folders, files in os.walk(folder) for name in (*folders, *files))
    with suppress(FileNotFoundError):  # Another container is still writing there.
        return any(entry.lstat().st_uid != user_id() for entry in entries)
    return True


class Docker(ContainerEngine):
    """Runs each step in a container of Docker's."""

    name = "docker"
    program = docker

    def version(self) -> str:
        if remote := re.match(r"(?:ssh|tcp|https?)://(?:[^/]*@)?([\w.-]*)", _address()):
            raise UsageError(
                "DOCKER_HOST or Docker's context names another host, which has neither this one's files nor its GPUs.",
                f"Use this host's daemon, or add --on {remote[1] or 'HOST'} to run torchrepro itself there.",
            )
        return docker.at_least((20, 10), docker.checked("version", "--format={{.Server.Version}}", timeout=60))

    def command(self, step: Step, placement: Placement) -> list[str]:
        return run_line(step, placement, self.policy, daemon() if placement.gpus.gpus else Daemon())

    def remove_containers(self, *containers: str) -> None:
        """Remove containers, and wait for those that Docker is already removing."""
        if "already in progress" in docker("rm", "--force", "--volumes", *containers).complaint:
            docker("wait", *containers, timeout=60)

    def _end(self, step: Step, placement: Placement) -> None:
        self.remove_containers(placement.name)
        self._hand_over(step.image, placement.owner, [placement.source(m) for m in step.needs.mounts if m.writable])

    def _hand_over(self, image: str, owner: str, folders: Sequence[Path]) -> None:
        """Give the user what a container wrote, if it was stopped before it could do that itself."""
        targets = {f"/mnt/{at}": folder for at, folder in enumerate(folders) if user_id() and _is_roots(folder)}
        if targets:
            volumes = each("--volume", [f"{folder}:{target}" for target, folder in targets.items()])
            flags = ["--rm", f"--label={OWNER_LABEL}={owner}", "--network=none", "--pull=never", "--user=0", *volumes]
            flags += ["--security-opt=label=disable", "--entrypoint="]
            docker("run", *flags, image, "/bin/sh", "-c", hand_over(list(targets)), timeout=600)

    def store_folders(self) -> Sequence[Path]:
        return [Path(read_info()["DockerRootDir"])]

    def fault(self, code: int, log_tail: str) -> str | None:
        last_line = log_tail.rpartition("\n")[2]
        is_own = code in (125, 126, 127, 255) or (code and re.search("connect to the docker", last_line, re.IGNORECASE))
        return docker.fault(code, log_tail) if is_own else None

    def toolchain_command(self, recipe: Recipe) -> list[str]:
        return build_line(recipe, self.policy)

    def build_toolchain(self, recipe: Recipe, watch: Watch) -> int | None:
        with self._building(recipe):
            dockerfile = recipe.context / recipe.dockerfile
            dockerfile.write_bytes(with_mounts(dockerfile.read_bytes(), recipe, self.policy))
            # The daemon cancels a build whose client has gone.
            env = {**os.environ, orphans.MARK: orphans.mark(recipe.owner, "toolchain")}
            code = stream(self.toolchain_command(recipe), watch, recipe.timeout, env=env)
        if code and watch.log.stat().st_size < 1000 and b"buildx component is missing" in watch.log.read_bytes():
            raise InfraError("This Docker cannot build an image.", INSTALL_BUILDX)
        return code

    def snapshot(self, placement: Placement, labels: Mapping[str, str], size: int) -> Image:
        return Image(super().snapshot(placement, {**labels, USER_LABEL: str(user_id())}, size).id, labels)

    def _transfer(self, verb: str, remote: Remote, scratch: Path) -> str:
        with ExitStack() as stack:
            env = dict(os.environ)
            if remote.login:  # Another config knows nothing of the user's contexts.
                host = remote.ref.partition("/")[0].replace("docker.io", "https://index.docker.io/v1/")
                folder = stack.enter_context(auth_file(host, remote.login, scratch)).parent
                env |= {"DOCKER_CONFIG": str(folder), "DOCKER_HOST": _address(), "DOCKER_CONTEXT": ""}
            result = docker(verb, "--", remote.ref, env=env)
        if result.code:
            raise remote.error(verb, result.complaint)
        return result.text

    def pull(self, remote: Remote, scratch: Path) -> None:
        self._transfer("pull", remote, scratch)

    def push(self, image: Image, remote: Remote, scratch: Path) -> str:
        """Push by way of a name on this host, which goes again unless it is all that keeps the image."""
        names = json.loads(docker.checked("image", "inspect", "--format={{json .RepoTags}}", image.id))
        self.tag(image, remote.ref)
        try:
            said = self._transfer("push", remote, scratch)
        finally:
            if names and remote.ref not in names:
                self.remove_image(remote.ref)
        if digests := re.findall(r"digest: (sha256:[0-9a-f]{64})", said):
            return str(digests[-1])
        raise remote.error("push", "docker gave no digest.")

    def remove_owned(self, owner: str) -> None:
        orphans.kill(orphans.mark(owner, "toolchain"))
        if not (names := self.owned(owner)):
            return
        found = json.loads(docker("container", "inspect", *names).text or "[]")  # Some may have gone meanwhile.
        self.remove_containers(*names)
        for container in found:
            written = [Path(one["Source"]) for one in container["Mounts"] if one["RW"] and one["Type"] == "bind"]
            self._hand_over(container["Image"], owner, written)

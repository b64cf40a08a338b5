"""The podman engine. It uses podman's command line, so that the lines which people paste are those that ran."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cache, partial
from pathlib import Path

from torchrepro.engine import orphans
from torchrepro.engine.base import OWNER_LABEL, Engine, Image, Placement, Recipe
from torchrepro.engine.gpus import ACCESS_FIX
from torchrepro.engine.podman_line import Policy, build_line, exported_inside, run_line
from torchrepro.model.plan import Step
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.process import Captured, Watch, attend, capture, stream
from torchrepro.util.signals import shielded
from torchrepro.util.state import free_space, require_space

_OLDEST = (4, 3)
_BUILD_TRIES = 3
RUN_DOCTOR = "Run `torchrepro doctor` to check this host."
FIXES = {
    "unresolvable CDI devices": RUN_DOCTOR,
    "/dev/kfd": ACCESS_FIX["amd"],
    "cgroups in hybrid mode": 'Install runc, and set runtime = "runc" under [engine] in containers.conf.',
    "rlimit type 8": "limits.memlock exceeds this host's limit. Lower it, or raise memlock in limits.conf.",
    "rlimit": "The default ulimits exceed this host's. Lower default_ulimits under [containers] in containers.conf.",
    "container-init binary not found": "Install catatonit.",
    "lookup init binary": "Install catatonit.",
    "no space left on device": "Free some space: `torchrepro gc`.",
    "keep-groups": "Rootless GPU access needs crun. Install it, or run as root.",
    "failed to exec pid1": "The image lacks this program. Check that it is a PyTorch image.",
}


def fix_for(message: str) -> str:
    """Return the advice that fits one of podman's error messages."""
    return next((fix for symptom, fix in FIXES.items() if symptom.lower() in message.lower()), RUN_DOCTOR)


def podman(*arguments: str, timeout: float | None = None, env: Mapping[str, str] | None = None) -> Captured:
    """Run podman and capture its output. Raises InfraError only if it is not installed."""
    result = capture(["podman", *arguments], timeout=timeout, env=env)
    if result.code == 127:
        raise InfraError("podman is not installed.", "Install podman 4.3 or newer, or pass --engine host.")
    return result


def checked(*arguments: str, timeout: float | None = None, env: Mapping[str, str] | None = None) -> str:
    """Run podman and return its output. Raises InfraError if it fails."""
    result = podman(*arguments, timeout=timeout, env=env)
    if result.code:
        raise InfraError(f"podman {arguments[0]} failed:\n{result.complaint}", fix_for(result.complaint))
    return result.text


def _refuse_remote_service() -> None:
    """Refuse a podman on another host, whose containers would get that host's folders and GPUs."""
    if remote := re.match(r"(?:ssh|tcp|https?)://(?:[^/]*@)?([\w.-]*)", os.environ.get("CONTAINER_HOST", "")):
        raise UsageError(
            "CONTAINER_HOST sends podman to another host, which has neither this one's files nor its GPUs.",
            f"Unset it, and add --on {remote[1] or 'HOST'} to run torchrepro itself there.",
        )


def _lost_a_cached_layer(log: Path) -> bool:
    """Tell whether `podman build` failed because an image was removed while it searched its cache."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 1000))
        return bool(re.search(rb"(?m)^Error: checking if cached image exists.* not known", file.read()))


@cache
def store_folders() -> list[str]:
    """Return the image store, and the folder where a commit copies its layer."""
    # Most of the time of `podman info` goes to asking dpkg which package each helper came from, so dpkg gets no list.
    env = {**os.environ, "DPKG_ADMINDIR": os.devnull}
    template = "{{.Store.GraphRoot}}\n{{.Store.ImageCopyTmpDir}}"
    return checked("info", f"--format={template}", timeout=120, env=env).splitlines()


class Podman(Engine):
    """Runs each step in a container of its own."""

    name = "podman"
    isolated = True

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def version(self) -> str:
        _refuse_remote_service()
        version = checked("--version", timeout=60).rpartition(" ")[2]
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
            raise InfraError(f"podman {version} is too old.", "Install podman 4.3 or newer.")
        return version

    def command(self, step: Step, placement: Placement) -> list[str]:
        return run_line(step, placement, self.policy)

    def run(self, step: Step, placement: Placement, watch: Watch) -> int | None:
        code = None
        try:
            remove = partial(self._remove, placement.name)
            with self._network(step, placement):
                env = {**os.environ, **placement.given_secrets}
                code = stream(self.command(step, placement), watch, step.needs.timeout, stop=remove, env=env)
            return code
        finally:
            # The container may have been in the making when it was stopped, or podman may have died, and --rm with it.
            if code not in ((0,) if placement.keep else (0, 1, 2)):
                with shielded():
                    self._remove(placement.name)

    def interact(self, step: Step, placement: Placement) -> int:
        try:
            with self._network(step, placement):
                return attend(self.command(step, placement), {**os.environ, **placement.given_secrets})
        finally:
            self._remove(placement.name)

    def _network(self, step: Step, placement: Placement) -> AbstractContextManager[None]:
        exported = exported_inside(step, placement, self.policy)
        return self.policy.network.for_step(step.kind).laid_out(placement.name, exported)

    def _remove(self, *containers: str) -> None:
        podman("rm", "--force", "--time=0", "--ignore", *containers)  # Without --time it waits 10 s.

    def free_space(self) -> int:
        return free_space(Path(store_folders()[0]))

    def fault(self, code: int, log_tail: str) -> str | None:
        last_line = log_tail.rpartition("\n")[2]
        if code in (125, 126, 127, 255) or (code and "catatonit" in last_line and "pid1" in last_line):
            return f"podman could not run the container (exit code {code}):\n{log_tail}\n{fix_for(log_tail)}"
        return None

    def toolchain_command(self, recipe: Recipe) -> list[str]:
        return build_line(recipe, self.policy)

    def build_toolchain(self, recipe: Recipe, watch: Watch) -> int | None:
        # podman leaves its copy of a secret from env= on disk, so each goes in a file that we remove.
        mark = orphans.mark(recipe.owner, "toolchain")
        try:
            recipe.secret_folder.mkdir(mode=0o700)
            for name, variable in recipe.secrets.items():
                (recipe.secret_folder / name).write_bytes(os.fsencode(os.environ[variable]))
            env = {**os.environ, orphans.MARK: mark}
            dockerfile, network = recipe.context / recipe.dockerfile, self.policy.network
            dockerfile.write_bytes(network.declared_in(dockerfile.read_bytes()))
            with network.laid_out(recipe.context.name, {}):
                command = self.toolchain_command(recipe)
                for _ in range(_BUILD_TRIES):
                    code = stream(command, watch, recipe.timeout, stop=lambda: orphans.stop_build(mark), env=env)
                    if not (code and _lost_a_cached_layer(watch.log)):
                        break
                return code
        finally:
            shutil.rmtree(recipe.secret_folder, ignore_errors=True)

    def find(self, ref: str) -> Image | None:
        result = podman("image", "inspect", "--", ref)
        if result.code:
            if re.search("image not known|no such (image|object)", result.complaint):
                return None
            raise InfraError(f"podman cannot look up {ref}:\n{result.complaint}", fix_for(result.complaint))
        found = json.loads(result.stdout)[0]
        return Image(found["Id"], found.get("Labels") or {}, tuple(found.get("RepoDigests") or ()))

    def snapshot(self, placement: Placement, labels: Mapping[str, str], size: int) -> Image:
        try:
            store, scratch = store_folders()
            scratch = os.environ.get("TMPDIR") or scratch
            require_space(Path(scratch), size, "committing the image", "Point TMPDIR at a folder with more room.")
            require_space(Path(store), size, "the image", "Free some space: `torchrepro gc`.")
            # An image passes its labels on, and other people's containers must not look like ours.
            changes = [f"LABEL {name}={value}" for name, value in {**labels, OWNER_LABEL: "none"}.items()]
            changes.append('CMD ["/bin/bash"]')
            flags = [word for change in changes for word in ("--change", change)]
            return Image(checked("commit", "--quiet", *flags, placement.name).split()[-1], labels)
        finally:
            self._remove(placement.name)

    def tag(self, image: Image, ref: str) -> None:
        checked("tag", image.id, ref)

    def remove_image(self, ref: str) -> None:
        podman("rmi", "--no-prune", ref)

    def remove_owned(self, owner: str) -> None:
        orphans.stop_build(orphans.mark(owner, "toolchain"))
        if names := checked("ps", "--all", "--quiet", f"--filter=label={OWNER_LABEL}={owner}").split():
            self._remove(*names)


def why_unusable(image: str) -> str | None:
    """Say why podman cannot run `image` here, or return None if it can. It pulls the image if it must."""
    try:
        Podman(Policy()).version()
        if podman("image", "exists", image).code:
            checked("pull", "--quiet", image, timeout=180)
        checked("run", "--rm", "--init", image, "true", timeout=120)
    except InfraError as error:
        return error.cause
    return None

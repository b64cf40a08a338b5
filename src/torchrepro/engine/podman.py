"""The podman engine. It is the reference, and what CI runs."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from torchrepro.engine import orphans
from torchrepro.engine.base import FREE_SPACE, RUN_DOCTOR, Image, Placement, Recipe, Remote
from torchrepro.engine.container import ContainerEngine, Program, auth_file
from torchrepro.engine.gpus import ACCESS_FIX
from torchrepro.engine.podman_line import build_line, run_line
from torchrepro.model.plan import Step
from torchrepro.util.errors import UsageError
from torchrepro.util.process import Watch, stream

_BUILD_TRIES = 3
podman = Program(
    "podman",
    "Install podman 4.3 or newer, Docker or Apptainer, or pass --engine host.",
    {
        "unresolvable CDI devices": RUN_DOCTOR,
        "/dev/kfd": ACCESS_FIX["amd"],
        "cgroups in hybrid mode": 'Install runc, and set runtime = "runc" under [engine] in containers.conf.',
        "rlimit type 8": "limits.memlock exceeds this host's limit. Lower it, or raise memlock in limits.conf.",
        "rlimit": "The default ulimits are too high. Lower default_ulimits under [containers] in containers.conf.",
        "container-init binary not found": "Install catatonit.",
        "lookup init binary": "Install catatonit.",
        "no space left on device": FREE_SPACE,
        "keep-groups": "Rootless GPU access needs crun. Install it, or run as root.",
        "failed to exec pid1": "The image lacks this program. Check that it is a PyTorch image.",
    },
)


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
    return podman.checked("info", f"--format={template}", timeout=120, env=env).splitlines()


class Podman(ContainerEngine):
    """Runs each step in a container of podman's."""

    name = "podman"
    program = podman
    timer_codes = (255,)
    commit_flags = ("--quiet",)
    save_flags = ("--quiet",)

    def version(self) -> str:
        _refuse_remote_service()
        return podman.at_least((4, 3), podman.checked("--version", timeout=60).rpartition(" ")[2])

    def command(self, step: Step, placement: Placement) -> list[str]:
        return run_line(step, placement, self.policy)

    def remove_containers(self, *containers: str) -> None:
        podman("rm", "--force", "--time=0", "--ignore", *containers)  # Without --time it waits 10 s.

    def store_folders(self) -> Sequence[Path]:
        store, scratch = store_folders()
        return Path(store), Path(os.environ.get("TMPDIR") or scratch)

    def fault(self, code: int, log_tail: str) -> str | None:
        last_line = log_tail.rpartition("\n")[2]
        is_own = code in (125, 126, 127, 255) or (code and "catatonit" in last_line and "pid1" in last_line)
        return podman.fault(code, log_tail) if is_own else None

    def toolchain_command(self, recipe: Recipe) -> list[str]:
        return build_line(recipe, self.policy)

    def build_toolchain(self, recipe: Recipe, watch: Watch) -> int | None:
        mark = orphans.mark(recipe.owner, "toolchain")
        with self._building(recipe):
            command, env = self.toolchain_command(recipe), {**os.environ, orphans.MARK: mark}
            for _ in range(_BUILD_TRIES):
                code = stream(command, watch, recipe.timeout, stop=lambda: orphans.stop_build(mark), env=env)
                if not (code and _lost_a_cached_layer(watch.log)):
                    break
            return code

    def _transfer(self, verb: str, remote: Remote, scratch: Path, *arguments: str) -> None:
        with ExitStack() as stack:
            flags = ["--quiet"]
            if remote.login and remote.login.is_given:  # It finds the stored ones itself, those of mirrors too.
                file = stack.enter_context(auth_file(remote.ref.partition("/")[0], remote.login, scratch))
                flags.append(f"--authfile={file}")
            result = podman(verb, *flags, *arguments, remote.ref)
        if result.code:  # Its log lines may quote the errors of earlier tries.
            raise remote.error(verb, re.sub(r"(?m)^time=.* level=.*\n", "", result.complaint))

    def pull(self, remote: Remote, scratch: Path) -> None:
        self._transfer("pull", remote, scratch, "--")

    def push(self, image: Image, remote: Remote, scratch: Path) -> str:
        digest_file = scratch / f"digest-{os.urandom(4).hex()}"
        self._transfer("push", remote, scratch, f"--digestfile={digest_file}", image.id)
        return digest_file.read_text().strip()

    def remove_owned(self, owner: str) -> None:
        orphans.stop_build(orphans.mark(owner, "toolchain"))
        if names := self.owned(owner):
            self.remove_containers(*names)

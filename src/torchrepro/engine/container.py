"""What podman and Docker do alike. Both are used by their command lines, so a pasted line is the one that ran."""

import base64
import json
import os
import re
import shutil
import tempfile
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torchrepro.engine.base import (
    FREE_SPACE,
    OWNER_LABEL,
    RUN_DOCTOR,
    Engine,
    Image,
    Login,
    NoEngine,
    Placement,
    Recipe,
)
from torchrepro.engine.container_line import TIMER_CODES, Policy, exported_inside
from torchrepro.engine.shelf import Shelf
from torchrepro.engine.stamp import STAMP, new_stamp
from torchrepro.model.plan import Step
from torchrepro.util.errors import InfraError
from torchrepro.util.process import Captured, Watch, attend, capture, stream
from torchrepro.util.signals import shielded
from torchrepro.util.state import free_space, require_space


@dataclass(frozen=True)
class Program:
    """An engine's command, with the advice for each of its errors that we know."""

    name: str
    install: str
    fixes: Mapping[str, str]

    def fix_for(self, message: str) -> str:
        return next((fix for symptom, fix in self.fixes.items() if symptom.lower() in message.lower()), RUN_DOCTOR)

    def __call__(self, *arguments: str, timeout: float | None = None, env: Mapping[str, str] | None = None) -> Captured:
        """Run it and capture its output. Raises only if it is not installed."""
        result = capture([self.name, *arguments], timeout=timeout, env=env)
        if result.code == 127 and not (arguments[0] in ("run", "exec") and shutil.which(self.name)):
            on_cluster = " On a cluster's login node, add --slurm." if shutil.which("sbatch") else ""
            raise NoEngine(f"{self.name} is not installed.", self.install + on_cluster)
        return result

    def checked(self, *arguments: str, timeout: float | None = None, env: Mapping[str, str] | None = None) -> str:
        """Run it and return its output. Raises InfraError if it fails."""
        result = self(*arguments, timeout=timeout, env=env)
        if result.code:
            raise InfraError(f"{self.name} {arguments[0]} failed:\n{result.complaint}", self.fix_for(result.complaint))
        return result.text

    def at_least(self, oldest: tuple[int, int], version: str) -> str:
        """Return the version, or raise InfraError if it is too old."""
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
            raise InfraError(f"{self.name} {version} is too old.", self.install)
        return version

    def fault(self, code: int, log_tail: str) -> str:
        return f"{self.name} could not run the container (exit code {code}):\n{log_tail}\n{self.fix_for(log_tail)}"


@contextmanager
def auth_file(host: str, login: Login, scratch: Path) -> Iterator[Path]:
    """Write a config.json with one login, for one call. An engine's `login` would leave it in the user's own."""
    token = base64.b64encode(f"{login.username}:{login.password}".encode()).decode()
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        file = Path(folder, "config.json")
        file.write_text(json.dumps({"auths": {host: {"auth": token}}}))
        yield file


class ContainerEngine(Engine):
    """Runs each step in a container of its own, and commits containers to make images."""

    isolated = True
    program: Program
    timer_codes: tuple[int, ...] = TIMER_CODES
    commit_flags: tuple[str, ...] = ()
    save_flags: tuple[str, ...] = ()
    shelf: Shelf | None = None  # In a Slurm job.

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    @abstractmethod
    def remove_containers(self, *containers: str) -> None: ...

    @abstractmethod
    def store_folders(self) -> Sequence[Path]:
        """Return the image store, and then any folder where a commit copies its layer."""

    def _end(self, step: Step, placement: Placement) -> None:
        """Remove a container that may not have ended by itself."""
        self.remove_containers(placement.name)

    def run(self, step: Step, placement: Placement, watch: Watch) -> int | None:
        code = None
        try:
            with self._network(step, placement):
                env, stop = {**os.environ, **placement.given_secrets}, partial(self.remove_containers, placement.name)
                line, seconds = self.command(step, placement), step.needs.timeout
                code = stream(line, watch, seconds, stop=stop, env=env, timer_codes=self.timer_codes)
            return code
        finally:
            # It may have been in the making when it was stopped, or the client may have died, and --rm with it.
            if code not in ((0,) if placement.keep else (0, 1, 2)):
                with shielded():
                    self._end(step, placement)

    def interact(self, step: Step, placement: Placement) -> int:
        try:
            with self._network(step, placement):
                return attend(self.command(step, placement), {**os.environ, **placement.given_secrets})
        finally:
            self._end(step, placement)

    def _network(self, step: Step, placement: Placement) -> AbstractContextManager[None]:
        exported = exported_inside(step, placement, self.policy)
        return self.policy.network.for_step(step.kind).laid_out(placement.name, exported)

    def free_space(self) -> int:
        return free_space(self.store_folders()[0])

    @contextmanager
    def _building(self, recipe: Recipe) -> Iterator[None]:
        """Lay out a toolchain's secrets and the network's files, and declare the network's variables."""
        try:
            # podman leaves its copy of a secret from env= on disk, so each goes in a file that we remove.
            recipe.secret_folder.mkdir(mode=0o700)
            for name, variable in recipe.secrets.items():
                (recipe.secret_folder / name).write_bytes(os.fsencode(os.environ[variable]))
            dockerfile, network = recipe.context / recipe.dockerfile, self.policy.network
            dockerfile.write_bytes(network.declared_in(dockerfile.read_bytes()))
            with network.laid_out(recipe.context.name, {}):
                yield
        finally:
            shutil.rmtree(recipe.secret_folder, ignore_errors=True)

    def find(self, ref: str) -> Image | None:
        return self.shelf.find(self, ref) if self.shelf else self.in_store(ref)

    def save(self, image_id: str, archive: Path) -> None:
        self.program.checked("save", *self.save_flags, f"--output={archive}", image_id)

    def load(self, archive: Path) -> None:
        self.program.checked("load", "--quiet", f"--input={archive}")

    def in_store(self, ref: str) -> Image | None:
        result = self.program("image", "inspect", "--", ref)
        if result.code:
            if re.search("image not known|no such (image|object)", result.complaint, re.IGNORECASE):
                return None
            fix = self.program.fix_for(result.complaint)
            raise InfraError(f"{self.name} cannot look up {ref}:\n{result.complaint}", fix)
        found = json.loads(result.stdout)[0]
        config = found.get("Config") or {}
        return Image.of(found["Id"], config.get("Labels"), found.get("RepoDigests"), config.get("Env"))

    def snapshot(self, placement: Placement, labels: Mapping[str, str], size: int) -> Image:
        try:
            store, *others = self.store_folders()
            for scratch in others:
                require_space(scratch, size, "committing the image", "Point TMPDIR at a folder with more room.")
            require_space(store, size, "the image", FREE_SPACE)
            # An image passes its labels on, and other people's containers must not look like ours.
            changes = [f"LABEL {name}={value}" for name, value in {**labels, OWNER_LABEL: "none"}.items()]
            changes += [f"ENV {STAMP}={new_stamp(labels)}", 'CMD ["/bin/bash"]']
            flags = [word for change in changes for word in ("--change", change)]
            made = self.program.checked("commit", *self.commit_flags, *flags, placement.name).split()[-1]
            return Image(made.removeprefix("sha256:"), labels)
        finally:
            self.remove_containers(placement.name)

    def tag(self, image: Image, ref: str) -> None:
        self.program.checked("tag", image.id, ref)

    def remove_image(self, ref: str) -> None:
        self.program("rmi", "--no-prune", ref)

    def owned(self, owner: str) -> list[str]:
        return self.program.checked("ps", "--all", "--quiet", f"--filter=label={OWNER_LABEL}={owner}").split()

    def why_unusable(self, image: str) -> str | None:
        """Say why the engine cannot run `image` here, or return None if it can. It pulls the image if it must."""
        try:
            self.version()
            if self.find(image) is None:
                self.program.checked("pull", "--quiet", image, timeout=180)
            self.program.checked("run", "--rm", "--init", image, "true", timeout=120)
        except InfraError as error:
            return error.cause
        return None

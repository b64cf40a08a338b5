"""The interface that every engine implements, and the values that it takes."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from torchrepro.engine.gpus import Allocation
from torchrepro.model.plan import Mount, Step, Volume
from torchrepro.model.variables import Placeholder
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.process import Watch

OWNER_LABEL = "torchrepro.owner"
KIND_LABEL = "torchrepro.kind"
PLATFORM_LABEL = "torchrepro.platform"
# A container writes this among its reports before it starts a user's check, whose exit code may be the engine's too.
STARTED = ".started"
BARE = "ba5e" * 16  # The id of the host engine's image with nothing in it, for a step that brings its own Python.
RUN_DOCTOR = "Run `torchrepro doctor` to check this host."
FREE_SPACE = "Free some space: `torchrepro gc`."
CHECK_NETWORK = "Check the network, or pass --registry none to use only what is on this host."
LOG_IN = (
    "Set QUAY_USERNAME and QUAY_PASSWORD, or run `podman login` or `docker login`. Quay gives the same answer for a "
    "repository that does not exist: create it there first, and give that account access to it."
)
_DENIED = re.compile("unauthorized|authentication required|denied|invalid username|no basic auth", re.IGNORECASE)


class NoEngine(InfraError):
    """The engine is not installed."""


@dataclass(frozen=True)
class Image:
    """An image in the engine's local store."""

    id: str
    labels: Mapping[str, str] = field(default_factory=dict)
    digests: tuple[str, ...] = ()  # As repository@sha256:...
    env: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls, image_id: str, labels: Mapping[str, str] | None, digests: Iterable[str] | None, env: Iterable[str] | None
    ) -> Self:
        """Make an image from the fields that engines and registries give, any of which may be null."""
        variables = {name: value for name, _, value in (entry.partition("=") for entry in env or ())}
        return cls(image_id.removeprefix("sha256:"), labels or {}, tuple(digests or ()), variables)


@dataclass(frozen=True)
class Login:
    """An account at a registry."""

    username: str
    password: str = field(repr=False)
    is_given: bool = False  # By our own variables, and not from an engine's `login`.


@dataclass(frozen=True)
class Remote:
    """An image's name in a registry, with what an engine needs to get there."""

    ref: str
    login: Login | None = None
    # For an engine that cannot ask a registry: it reads the image's description, and says where exactly it lies.
    describe: "Callable[[], tuple[Image, Remote]] | None" = None
    is_insecure: bool = False

    def error(self, verb: str, complaint: str) -> InfraError:
        """Word an engine's failure to pull or push this image."""
        fix = LOG_IN if _DENIED.search(complaint) else CHECK_NETWORK
        if "no space left" in complaint.lower():
            fix = FREE_SPACE
        elif "HTTP response to HTTPS client" in complaint:
            fix = "It speaks plain HTTP. Mark it as insecure in podman's registries.conf or Docker's daemon.json."
        return InfraError(f"Cannot {verb} {self.ref}:\n{complaint}", fix)


@dataclass(frozen=True)
class HostPython:
    """An interpreter for the host engine to use in place of ours. If it has `sites`, they are only read."""

    executable: str
    sites: tuple[str, ...] = ()
    scripts: str = ""


@dataclass(frozen=True)
class Placement:
    """The host's side of one step: its container's name, and the folders, GPUs and secrets that it gets."""

    name: str
    owner: str
    volumes: Mapping[Volume, Path] = field(default_factory=dict)
    gpus: Allocation = field(default_factory=Allocation)
    keep: bool = False  # The container becomes an image afterwards.
    secrets: tuple[str, ...] = ()  # Names of the host's variables to pass on. From the config, never a record.
    given_secrets: Mapping[str, str] = field(default_factory=dict, repr=False)  # Likewise, with their values.
    interactive: bool = False
    tty: bool = False
    python: HostPython | None = None

    def source(self, mount: Mount) -> Path:
        """Find the host path behind a mount."""
        return self.volumes[mount.volume] / (mount.file or "")


@dataclass(frozen=True)
class Recipe:
    """Everything needed to build a toolchain image."""

    ref: str
    context: Path
    dockerfile: str
    args: Mapping[str, str]
    secrets: Mapping[str, str]  # Secret id to the name of the variable that holds it.
    timeout: int
    fresh: bool
    owner: str
    architecture: str | None = None

    def __post_init__(self) -> None:
        for name in (name for name, value in self.args.items() if Placeholder.read(value)):
            raise UsageError(
                f"toolchain.args.{name} looks like a secret, and an image's history shows its build arguments.",
                "Use toolchain.secrets, http_proxy or pip_index. If it is no secret, list it under public_env.",
            )

    @property
    def runs_dnf(self) -> bool:
        """Tell whether the Dockerfile's own text calls dnf or yum. The context must have been written."""
        path = self.context / self.dockerfile
        return path.is_file() and bool(re.search(rb"(?m)^[^#\n]*\b(microdnf|dnf|yum)\s", path.read_bytes()))

    @property
    def secret_folder(self) -> Path:
        """Name the folder that holds the secrets during the build. It lies outside the context."""
        return self.context.with_name(f"secrets-{self.context.name}")

    @property
    def arguments(self) -> list[str]:
        """List the arguments that `podman build` and `docker build` both take."""
        return [
            *(["--no-cache"] if self.fresh else []),
            *(word for name, value in self.args.items() for word in ("--build-arg", f"{name}={value}")),
            *(word for name in self.secrets for word in ("--secret", f"id={name},src={self.secret_folder / name}")),
            *("--file", str(self.context / self.dockerfile), "--tag", self.ref, str(self.context)),
        ]


class Engine(ABC):
    """Runs steps and stores images."""

    name: str
    isolated: bool  # A step sees only its image and its mounts, and leaves nothing behind.
    runs_images = True  # Its images are those of a registry. The host engine's are folders of its own making.
    runs_in_place = False  # Steps run on the files of the container that we are in: one at a time, and in no other.
    note = ""  # For each record that it makes.

    @abstractmethod
    def version(self) -> str:
        """Check the engine and return its version. Raises InfraError if it cannot work."""

    def variables(self) -> tuple[str, ...]:
        """List, as NAME=value, the host's variables that reach a step and can change its result."""
        return ()

    def secrets(self) -> list[str]:
        """List what looks like a secret in the host's variables that reach a step."""
        return []

    def changed_files(self) -> list[str]:
        """List the files that steps will find otherwise than their image has them."""
        return []

    def require(self, job: Literal["build", "push"]) -> None:
        """Raise UsageError, with the way round, if the engine cannot do this."""
        return

    def as_in_image(self, output: str) -> str:
        """Rewrite the host paths in a step's output as the paths that a container would show."""
        return output

    @abstractmethod
    def command(self, step: Step, placement: Placement) -> list[str]:
        """Render a step as a command line. A dry run prints it, the record keeps it, and `run` runs it."""

    @abstractmethod
    def run(self, step: Step, placement: Placement, watch: Watch) -> int | None:
        """Run a step, and return its exit code, or None on a timeout. Nothing of it is left running."""

    @abstractmethod
    def interact(self, step: Step, placement: Placement) -> int:
        """Run a step on the user's terminal, with no timeout."""

    @abstractmethod
    def free_space(self) -> int:
        """Measure the free bytes of the disk that containers write to."""

    @abstractmethod
    def fault(self, code: int, log_tail: str) -> str | None:
        """Return a message with its fix if the engine itself failed, and None if the step did."""

    @abstractmethod
    def toolchain_command(self, recipe: Recipe) -> list[str]: ...

    @abstractmethod
    def build_toolchain(self, recipe: Recipe, watch: Watch) -> int | None: ...

    @abstractmethod
    def find(self, ref: str) -> Image | None:
        """Look an image up in the local store."""

    @abstractmethod
    def pull(self, remote: Remote, scratch: Path) -> None:
        """Fetch an image, so that `find` has it under that name. Raises InfraError if that fails."""

    @abstractmethod
    def push(self, image: Image, remote: Remote, scratch: Path) -> str:
        """Send an image to a registry, and return its digest there."""

    @abstractmethod
    def snapshot(self, placement: Placement, labels: Mapping[str, str], size: int) -> Image:
        """Turn a kept container, with about `size` bytes of changes, into an untagged image."""

    @abstractmethod
    def tag(self, image: Image, ref: str) -> None: ...

    @abstractmethod
    def remove_image(self, ref: str) -> None:
        """Remove an image, unless something uses it."""

    @abstractmethod
    def remove_owned(self, owner: str) -> None:
        """Remove every container of one torchrepro process."""

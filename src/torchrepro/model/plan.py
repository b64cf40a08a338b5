"""Plans and their steps: what to run, in terms that mean the same on every host."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from torchrepro.model.fields import (
    Argument,
    Bytes,
    ContainerPath,
    EnvName,
    FileName,
    GpuLimit,
    LockedMemory,
    Seconds,
    SharedMemory,
)
from torchrepro.model.testid import EXTERNAL, file_id

CHECKOUT = "/pytorch"
SUITE = "/suite"  # An external suite's checkout.
SUITE_LAYER = "/torchrepro/layer"  # What that and its packages were made from.
PACKAGES = "/torchrepro/packages"  # Those of --torch and --pip.
BAD_IF = "TORCHREPRO_BAD_IF"  # The variable of a user's check that holds the pattern of --bad-if.
REPORTS = f"{CHECKOUT}/test/test-reports"

# Each host decides which folder stands behind a volume, so a record never holds a host path.
Volume = Literal["reports", "input", "scripts", "source", "tree", "cache", "out", "suite-cache", "packages"]
InputName = Annotated[str, Meta(pattern=r"\A\w[\w.-]{0,99}\Z")]
StepKind = Literal["toolchain", "compile", "install", "verify", "gpu-count", "libraries", "tests", "command"]


class Mount(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A volume, or one file of it, at a path in the container."""

    volume: Volume
    target: ContainerPath
    writable: bool = False
    file: InputName | None = None  # One file of the volume, rather than all of it.


class Needs(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A step's timeout, GPUs, limits and mounts."""

    timeout: Seconds
    min_gpus: Annotated[int, Meta(ge=0)] = 0
    max_gpus: GpuLimit = 0
    shm: SharedMemory | None = None
    pids: int | None = None
    memory: Bytes | None = None
    swap: Bytes | None = None  # On top of the memory.
    memlock: LockedMemory | None = None
    mounts: tuple[Mount, ...] = ()


class Step(Struct, frozen=True, kw_only=True):
    """One command in one container."""

    name: str
    kind: StepKind
    image: str
    argv: Annotated[tuple[Argument, ...], Meta(min_length=1)]
    needs: Needs
    env: dict[EnvName, Argument] = {}
    workdir: ContainerPath = "/"
    test: str = ""  # The name that run_test.py knows the file by.
    must_execute: bool = False
    external: bool = False  # Plain pytest, and `test` is a path in the suite's repository.
    summaries: tuple[FileName, ...] = ()  # Result files whose text goes into the record.

    @property
    def file(self) -> str:
        """Return the id of the step's test file, under which a failure outside any test case is reported."""
        return EXTERNAL + self.test if self.external else file_id(self.test)


class Plan(Struct, frozen=True):
    """The steps of one job, with the files that they mount."""

    steps: tuple[Step, ...]
    inputs: dict[str, bytes] = {}  # Pinned files, which steps mount from the volume `input`.
    absent: tuple[str, ...] = ()  # Critical files that the commit does not have.
    estimates: tuple[float, ...] = ()  # Seconds for each test step, by which shards are balanced.

    @property
    def min_gpus(self) -> int:
        return max((step.needs.min_gpus for step in self.steps), default=0)

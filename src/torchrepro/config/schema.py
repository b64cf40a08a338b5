"""What platform and suite files may say."""

from collections.abc import Callable
from typing import Annotated, Literal

from msgspec import Meta, Struct, json

from torchrepro.model.fields import (
    Bytes,
    CategoryName,
    EnvName,
    FileName,
    FullCommit,
    GpuLimit,
    IndexAddress,
    LockedMemory,
    Name,
    Names,
    Reason,
    RegistryOrNone,
    RelativePath,
    Seconds,
    SharedMemory,
    TestName,
)
from torchrepro.util.units import Budget, parse_budget, parse_interval

_TAG_PART = r"(?:[\w.-]|\{sha7?\})"
Tag = Annotated[
    str, Meta(pattern=rf"\A(?=.*\{{sha){_TAG_PART}+\Z", extra={"means": "a tag that holds {sha} or {sha7}"})
]
LocalImage = Annotated[
    str,
    Meta(pattern=rf"\A[a-z0-9][a-z0-9._/-]*:(?=.*\{{sha){_TAG_PART}+\Z", extra={"means": "a name such as torch:{sha}"}),
]
Tier = Annotated[
    Literal["sanity", "critical", "full", "delta"], Meta(extra={"aliases": {"smoke": "sanity", "all": "full"}})
]
_DEFAULT_BUDGET = Budget(4 * 3600, 0.0)


class Section(Struct, frozen=True, kw_only=True):
    pass


class ImageNames(Section, frozen=True):
    local: LocalImage
    tag: Tag
    old_tags: tuple[Tag, ...] = ()  # Looked for, and never pushed.


class Toolchain(Section, frozen=True):
    dockerfile: RelativePath
    context: tuple[RelativePath, ...] = ()
    args: dict[EnvName, str] = {}
    secrets: dict[Name, EnvName] = {}
    architecture: Name | None = None
    from_commit: tuple[RelativePath, ...] = ()
    timeout: Seconds = 4 * 3600


class ExtraPackage(Section, frozen=True):
    repository: Annotated[str, Meta(pattern=r"\A[^-]", extra={"means": "a git address"})]
    commit: str = ""
    pin: RelativePath | None = None  # A file of PyTorch that holds the commit.
    command: tuple[str, ...] = ("python", "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "-w", "dist", ".")


class RemoteCache(Section, frozen=True):
    bucket: str
    region: str


class PublishedWheels(Section, frozen=True):
    index: Annotated[str, Meta(pattern=r"\Ahttps?://[^@\s]+\Z", extra={"means": "an http(s) address with no login"})]
    extras: tuple[Name, ...] = ()


class StepSecrets(Section, frozen=True):
    build: tuple[EnvName, ...] = ()
    tests: tuple[EnvName, ...] = ()


class Build(Section, frozen=True):
    command: tuple[str, ...] = ("bash", ".ci/pytorch/build.sh")
    incremental: tuple[str, ...] = ()
    env: dict[EnvName, str] = {}
    outputs: tuple[RelativePath, ...] = ()
    memory_per_job: Bytes = 3 * 2**30
    max_jobs: Annotated[int, Meta(ge=1)] = 56
    timeout: Seconds = 10 * 3600
    expect: dict[EnvName, str] = {}
    free_space: Bytes = 2**30
    packages: dict[Name, ExtraPackage] = {}
    sccache: RemoteCache | None = None

    def scrubbed(self, scrub: Callable[[str], str]) -> "Build":
        """For a label or a key: its commands and repositories may hold a login."""
        return json.decode(scrub(json.encode(self).decode()), type=Build)


class GpuAccess(Section, frozen=True):
    vendor: Literal["nvidia", "amd"]
    cdi_kind: str = "nvidia.com/gpu"
    groups: tuple[str, ...] = ()
    security_options: tuple[str, ...] = ()


class Limits(Section, frozen=True):
    shm: SharedMemory = 8 * 2**30
    pids: Annotated[int, Meta(ge=-1)] = -1
    memlock: LockedMemory | None = None
    memory: Bytes | None = None
    swap: Bytes | None = None


class Category(Section, frozen=True):
    timeout: Seconds = 2 * 3600
    min_gpus: int = 0
    max_gpus: GpuLimit = 0
    env: dict[EnvName, str] = {}
    budget: Annotated[Budget, Meta(extra={"parse": parse_budget})] = _DEFAULT_BUDGET
    shards: Annotated[int, Meta(ge=1, le=256)] = 1
    jobs: Annotated[int, Meta(ge=1)] = 1
    sanity: tuple[TestName, ...] = ()
    critical: tuple[TestName, ...] = ()
    match: tuple[str, ...] = ()
    also: tuple[str, ...] = ()
    sanity_filters: dict[TestName, str] = {}
    markers: str = ""
    args: tuple[str, ...] = ()
    config_files: tuple[RelativePath, ...] = ()


class SanityGate(Section, frozen=True):
    smoke_file: TestName
    smoke_filter: str


class SelectionRule(Section, frozen=True):
    paths: tuple[str, ...]
    tests: tuple[str, ...]


class External(Section, frozen=True):
    repository: Annotated[str, Meta(pattern=r"\A[^-]", extra={"means": "a URL or a path"})]
    commit: FullCommit
    paths: Annotated[tuple[RelativePath, ...], Meta(min_length=1)]
    requirements: tuple[RelativePath, ...] = ()
    pip: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    test_timeout: Seconds | None = None
    cache: Name | None = None
    summaries: tuple[FileName, ...] = ()


class Libraries(Section, frozen=True):
    names: Annotated[tuple[FileName, ...], Meta(min_length=1)]
    probe: str = "import torch"


class Suite(Section, frozen=True):
    categories: dict[CategoryName, Category]
    sanity_gate: SanityGate | None = None
    extends: str = ""
    env: dict[EnvName, str] = {}
    cuda_only: tuple[str, ...] = ()
    never: dict[str, str] = {}
    known_durations: dict[TestName, Seconds] = {}
    selection_rules: tuple[SelectionRule, ...] = ()
    external: External | None = None
    libraries: Libraries | None = None
    artifacts: str = "*"
    limits: Limits = Limits()
    gpu_groups: tuple[str, ...] = ()

    @property
    def has_layer(self) -> bool:
        return bool(self.external or self.libraries)


class Hud(Section, frozen=True):
    name: str
    runner: str


class Platform(Section, frozen=True):
    suite: Name
    image: ImageNames
    toolchain: Toolchain = Toolchain("")
    engine: Literal["podman", "host"] = "podman"
    runner: tuple[str, ...] = ()
    full_tier_script: tuple[str, ...] = ()
    extends: str = ""
    description: str = ""
    upstream: str | None = None
    registry: RegistryOrNone = None
    http_proxy: bool = False
    ca_bundle: str | None = None
    pip_index: IndexAddress | None = None
    monitor_interval: Annotated[int, Meta(extra={"parse": parse_interval})] = 5
    build: Build = Build()
    gpu: GpuAccess | None = None
    limits: Limits = Limits()
    env: dict[EnvName, str] = {}
    categories: dict[CategoryName, Category] = {}
    default_categories: Names = ()
    may_run_nothing: dict[TestName, Reason] = {}
    disabled_tests: str | None = None
    hud: Hud | None = None
    wheel: PublishedWheels | None = None
    secrets: StepSecrets = StepSecrets()
    public_env: tuple[EnvName, ...] = ()
    nightly_tier: Tier = "critical"

    @property
    def hipifies(self) -> bool:
        is_for_amd = self.gpu is not None and self.gpu.vendor == "amd"
        return is_for_amd or "rocm" in self.build.env.get("BUILD_ENVIRONMENT", "")


class Matrix(Section, frozen=True):
    builds: dict[Name, Platform | None] = {}
    tests: dict[Name, Platform | None] = {}


class PlatformFile(Platform, frozen=True):
    """Only ever read, never made: each cell gives just the keys that it changes."""

    matrix: Matrix = Matrix()

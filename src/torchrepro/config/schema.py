"""The keys of platform and suite files.

The string under a key describes it in docs/reference/config.md, which scripts/reference.py writes. A key that holds a
section needs none, and is listed through that section's keys.
"""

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
    """A group of keys."""


class ImageNames(Section, frozen=True):
    """What a commit's image is called."""

    local: LocalImage
    """The image's name on this host, with `{sha}` or `{sha7}` for the commit."""
    tag: Tag
    """Its tag in the registry, in the same form."""
    old_tags: tuple[Tag, ...] = ()
    """Earlier tags, which are looked for and never pushed. Setting `tag` clears inherited ones."""


class Toolchain(Section, frozen=True):
    """How the image with the compilers and dependencies is built."""

    dockerfile: RelativePath
    """The toolchain's Dockerfile, in `docker/`."""
    context: tuple[RelativePath, ...] = ()
    """Other files of its build context."""
    args: dict[EnvName, str] = {}
    """Build arguments. The image's history shows them."""
    secrets: dict[Name, EnvName] = {}
    """Build secrets: each id, and the variable that holds it."""
    architecture: Name | None = None
    """Another CPU architecture, such as `arm64`."""
    from_commit: tuple[RelativePath, ...] = ()
    """PyTorch's files that the context gets, under `commit/`."""
    timeout: Seconds = 4 * 3600
    """The time limit for building it."""


class ExtraPackage(Section, frozen=True):
    """A project that is built against the new torch and installed beside it."""

    repository: Annotated[str, Meta(pattern=r"\A[^-]", extra={"means": "a git address"})]
    """The git address of another project to build against the new torch, and install."""
    commit: str = ""
    """The commit to build."""
    pin: RelativePath | None = None
    """Or the file in PyTorch that names that commit."""
    command: tuple[str, ...] = ("python", "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "-w", "dist", ".")
    """The command that builds its wheel into `dist/`."""


class RemoteCache(Section, frozen=True):
    """A compiler cache that several hosts share."""

    bucket: str
    """An S3 bucket for sccache, which then replaces ccache."""
    region: str
    """The bucket's region."""


class PublishedWheels(Section, frozen=True):
    """Where a wheel platform gets torch."""

    index: Annotated[str, Meta(pattern=r"\Ahttps?://[^@\s]+\Z", extra={"means": "an http(s) address with no login"})]
    """Install nightly wheels from here, with no compile. A final `{cuda}` or `{rocm}` means the newest."""
    extras: tuple[Name, ...] = ()
    """Extras of torch to install."""


class StepSecrets(Section, frozen=True):
    """Which of the host's variables reach a step as secrets."""

    build: tuple[EnvName, ...] = ()
    """The host's variables that the build gets, masked in logs."""
    tests: tuple[EnvName, ...] = ()
    """The same for the tests."""


class Build(Section, frozen=True):
    """How a commit is compiled."""

    command: tuple[str, ...] = ("bash", ".ci/pytorch/build.sh")
    """The command that compiles the checkout into `dist/*.whl`."""
    incremental: tuple[str, ...] = ()
    """A quicker compile for bisect, which installs into the tree's `torch/`. Setting `command` clears it."""
    env: dict[EnvName, str] = {}
    """Variables for the compile."""
    outputs: tuple[RelativePath, ...] = ()
    """Patterns of other built files that tests need."""
    memory_per_job: Bytes = 3 * 2**30
    """The memory for one compiler job, which decides `MAX_JOBS`."""
    max_jobs: Annotated[int, Meta(ge=1)] = 56
    """The most compiler jobs."""
    timeout: Seconds = 10 * 3600
    """The compile's time limit."""
    expect: dict[EnvName, str] = {}
    """What `torch.version` must report, such as `cuda: 13.0`."""
    free_space: Bytes = 2**30
    """The disk space needed to start."""
    packages: dict[Name, ExtraPackage] = {}
    sccache: RemoteCache | None = None

    def scrubbed(self, scrub: Callable[[str], str]) -> "Build":
        """Return a copy that is safe for a label or a key. The commands and repositories may hold a login."""
        return json.decode(scrub(json.encode(self).decode()), type=Build)


NVIDIA_KIND = "nvidia.com/gpu"
HostPath = Annotated[str, Meta(pattern=r"\A/[^:,]+\Z")]


class GpuAccess(Section, frozen=True):
    """How containers reach the GPUs."""

    vendor: Literal["nvidia", "amd", "other"]
    """`nvidia`, `amd` or `other`."""
    cdi_kind: str = NVIDIA_KIND
    """The name under which a CDI file lists the GPUs."""
    device: Annotated[str, Meta(pattern=r"\A[a-z][a-z0-9_]*\Z")] = "cuda"
    """Their name in torch, such as `xpu`."""
    nodes: tuple[HostPath, ...] = ()
    """For `other` without CDI: patterns that match one device node for each GPU."""
    shared_nodes: tuple[HostPath, ...] = ()
    """For `other`: the nodes that every container with a GPU needs."""
    mounts: tuple[HostPath, ...] = ()
    """Paths of the host that they get, read-only."""
    visible_variable: EnvName | None = None
    """For `other`: the variable that chooses among the GPUs by number."""
    groups: tuple[str, ...] = ()
    """Extra groups for containers with a GPU."""
    security_options: tuple[str, ...] = ()
    """The engine's security options for them."""

    def __post_init__(self) -> None:
        if self.vendor != "other" and (self.nodes or self.shared_nodes or self.visible_variable):
            raise ValueError("nodes, shared_nodes and visible_variable go with vendor: other")
        if self.vendor == "other" and (self.device == "cuda" or bool(self.nodes) == (self.cdi_kind != NVIDIA_KIND)):
            raise ValueError("vendor: other needs its `device`, and either `nodes` or a `cdi_kind`")

    @property
    def chooser(self) -> str | None:
        """Name the variable that hides GPUs. AMD has another, which run_test.py overwrites."""
        return {"nvidia": "CUDA_VISIBLE_DEVICES", "amd": "ROCR_VISIBLE_DEVICES"}.get(self.vendor, self.visible_variable)


class Limits(Section, frozen=True):
    """What one container may use."""

    shm: SharedMemory = 8 * 2**30
    """A container's shared memory, or `host`."""
    pids: Annotated[int, Meta(ge=-1)] = -1
    """The most processes in it, or -1 for no limit."""
    memlock: LockedMemory | None = None
    """The memory that it may lock, or `unlimited`."""
    memory: Bytes | None = None
    """Its memory limit."""
    swap: Bytes | None = None
    """Swap on top of that."""


class Category(Section, frozen=True):
    """A part of a suite whose tests need the same hardware."""

    timeout: Seconds = 2 * 3600
    """The time limit of each test command."""
    min_gpus: int = 0
    """The GPUs that a command needs."""
    max_gpus: GpuLimit = 0
    """The most that it gets, or `all`."""
    env: dict[EnvName, str] = {}
    """Variables for its tests."""
    budget: Annotated[Budget, Meta(extra={"parse": parse_budget})] = _DEFAULT_BUDGET
    """What the delta tier may add, such as `2h` or `5%`."""
    shards: Annotated[int, Meta(ge=1, le=256)] = 1
    """How many machines share it in CI."""
    jobs: Annotated[int, Meta(ge=1)] = 1
    """How many commands each runs at once."""
    sanity: tuple[TestName, ...] = ()
    """The files of the sanity tier."""
    critical: tuple[TestName, ...] = ()
    """The files of the critical tier."""
    match: tuple[str, ...] = ()
    """Patterns for the full tier. A file goes to the last category that matches."""
    also: tuple[str, ...] = ()
    """Patterns of files that run here as well."""
    sanity_filters: dict[TestName, str] = {}
    """A `-k` for each sanity file that needs one."""
    markers: str = ""
    """pytest's `-m`, for an external suite."""
    args: tuple[str, ...] = ()
    """More arguments for that pytest."""
    config_files: tuple[RelativePath, ...] = ()
    """Files below `suites/` that it finds in `/torchrepro/config/`."""


class SanityGate(Section, frozen=True):
    """PyTorch's own tests in the quick check for pull requests."""

    smoke_file: TestName
    """The test file that the command `sanity` runs."""
    smoke_filter: str
    """Its `-k`."""


class SelectionRule(Section, frozen=True):
    """Ties changed source files to the tests that cover them."""

    paths: tuple[str, ...]
    tests: tuple[str, ...]


class External(Section, frozen=True):
    """A pytest tree in another repository."""

    repository: Annotated[str, Meta(pattern=r"\A[^-]", extra={"means": "a URL or a path"})]
    """A repository whose pytest tests replace PyTorch's."""
    commit: FullCommit
    """Its full commit id."""
    paths: Annotated[tuple[RelativePath, ...], Meta(min_length=1)]
    """The paths to test, one pytest command each."""
    install: bool = False
    """Build and install the repository itself, as `--project` does."""
    requirements: tuple[RelativePath, ...] = ()
    """Its requirements files."""
    pip: tuple[str, ...] = ()
    """More arguments for `pip install`."""
    args: tuple[str, ...] = ()
    """More arguments for pytest."""
    test_timeout: Seconds | None = None
    """The time limit of each test."""
    cache: Name | None = None
    """Names a folder that stays between runs, as `/torchrepro/cache/`."""
    summaries: tuple[FileName, ...] = ()
    """Files in `/torchrepro/results/` to show in the job summary."""


class Libraries(Section, frozen=True):
    """Shared libraries that replace the copies in torch's wheel."""

    names: Annotated[tuple[FileName, ...], Meta(min_length=1)]
    """The libraries under test, such as `librccl`."""
    probe: str = "import torch"
    """Python code that loads them."""


class Suite(Section, frozen=True):
    """A file in `suites/`: which tests there are, and how they are divided."""

    categories: dict[CategoryName, Category]
    """The categories, in running order."""
    sanity_gate: SanityGate | None = None
    extends: str = ""
    """The suite to start from."""
    env: dict[EnvName, str] = {}
    """Variables for every test."""
    cuda_only: tuple[str, ...] = ()
    """Patterns of files that need a GPU."""
    never: dict[str, str] = {}
    """Patterns that the full tier leaves out, each with its reason."""
    known_durations: dict[TestName, Seconds] = {}
    """The times of long files, until a run has measured them."""
    selection_rules: tuple[SelectionRule, ...] = ()
    """For the delta tier: each ties changed `paths` to `tests`."""
    external: External | None = None
    libraries: Libraries | None = None
    artifacts: str = "*"
    """A pattern for the artifacts that `--artifact-run` takes."""
    limits: Limits = Limits()
    """Changes to the platform's `limits`."""
    gpu_groups: tuple[str, ...] = ()
    """Replaces the platform's `gpu.groups`."""

    @property
    def has_layer(self) -> bool:
        return bool(self.external or self.libraries)


class Hud(Section, frozen=True):
    """How the platform's jobs are named on PyTorch's dashboard."""

    name: str
    """The start of each job's name on the HUD."""
    runner: str
    """The runner in that name."""


class Platform(Section, frozen=True):
    """A file in `platforms/`: how PyTorch is built, and where it runs."""

    suite: Name
    """The suite to run."""
    image: ImageNames
    toolchain: Toolchain = Toolchain("")
    engine: Literal["podman", "docker", "apptainer", "host"] = "podman"
    """The default of `--engine`."""
    runner: tuple[str, ...] = ()
    """The labels of its runners in the matrix workflows."""
    full_tier_script: tuple[str, ...] = ()
    """PyTorch's own script for one shard of the full tier."""
    extends: str = ""
    """The platform to start from."""
    description: str = ""
    """One line for people."""
    upstream: str | None = None
    """The default of `--upstream`."""
    registry: RegistryOrNone = None
    """The default of `--registry`."""
    http_proxy: bool = False
    """`true` passes this host's proxy variables to containers."""
    ca_bundle: str | None = None
    """A file of certificate authorities, public ones included, for containers and torchrepro's own requests."""
    pip_index: IndexAddress | None = None
    """A package index to use in place of PyPI."""
    monitor_interval: Annotated[int, Meta(extra={"parse": parse_interval})] = 5
    """The time between samples of the host's load, or `off`."""
    build: Build = Build()
    pins: dict[Name, ExtraPackage] = {}
    """Packages of the toolchain that PyTorch pins, for bisect to search. The keys are those of `build.packages`."""
    gpu: GpuAccess | None = None
    limits: Limits = Limits()
    env: dict[EnvName, str] = {}
    """Variables for every test."""
    categories: dict[CategoryName, Category] = {}
    """Changes to the suite's categories."""
    default_categories: Names = ()
    """The categories that `nightly` runs."""
    may_run_nothing: dict[TestName, Reason] = {}
    """Critical files that may run no test here, each with its reason."""
    disabled_tests: str | None = None
    """The default of `--disabled-tests`."""
    hud: Hud | None = None
    wheel: PublishedWheels | None = None
    secrets: StepSecrets = StepSecrets()
    public_env: tuple[EnvName, ...] = ()
    """Variables of the config whose values records may hold."""
    nightly_tier: Tier = "critical"
    """The tier that `nightly` runs."""

    @property
    def hipifies(self) -> bool:
        is_for_amd = self.gpu is not None and self.gpu.vendor == "amd"
        return is_for_amd or "rocm" in self.build.env.get("BUILD_ENVIRONMENT", "")


class Matrix(Section, frozen=True):
    """A platform's variants."""

    builds: dict[Name, Platform | None] = {}
    """Named variants of the build, each with the keys that it changes."""
    tests: dict[Name, Platform | None] = {}
    """Named variants on which each build is tested."""


class PlatformFile(Platform, frozen=True):
    """A platform with its matrix. It only checks a file, since each cell gives just the keys that it changes."""

    matrix: Matrix = Matrix()

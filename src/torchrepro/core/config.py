"""Platforms and suites: what `config/` may say, and how it is found and merged."""

from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from torchrepro.core.cells import Cell, expand
from torchrepro.core.errors import UsageError, suggest
from torchrepro.core.fields import (
    Bytes,
    EnvName,
    FileName,
    FullCommit,
    GpuLimit,
    LockedMemory,
    Name,
    Reason,
    RelativePath,
    Repository,
    Seconds,
    SharedMemory,
    TestName,
)
from torchrepro.core.units import Budget, parse_budget, parse_interval
from torchrepro.core.yamlfile import read_yaml

_PACKAGE = Path(__file__).parent.parent
# A wheel carries config/ and docker/ inside the package; a checkout has them beside src/.
DATA_ROOT = _PACKAGE if (_PACKAGE / "config").is_dir() else _PACKAGE.parent.parent
SCRIPTS = DATA_ROOT / "docker" / "scripts"

_TAG_PART = r"(?:[\w.-]|\{sha7?\})"
Tag = Annotated[
    str, Meta(pattern=rf"\A(?=.*\{{sha){_TAG_PART}+\Z", extra={"means": "a tag that holds {sha} or {sha7}"})
]
LocalImage = Annotated[
    str,
    Meta(pattern=rf"\A[a-z0-9][a-z0-9._/-]*:(?=.*\{{sha){_TAG_PART}+\Z", extra={"means": "a name such as torch:{sha}"}),
]
_DEFAULT_BUDGET = Budget(4 * 3600, 0.0)
T = TypeVar("T")


class Section(Struct, frozen=True, kw_only=True):
    pass


class ImageNames(Section, frozen=True):
    local: LocalImage
    tag: Tag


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
    env: dict[EnvName, str] = {}
    outputs: tuple[RelativePath, ...] = ()
    memory_per_job: Bytes = 3 * 2**30
    max_jobs: Annotated[int, Meta(ge=1)] = 56
    timeout: Seconds = 10 * 3600
    expect: dict[EnvName, str] = {}
    free_space: Bytes = 2**30
    packages: dict[Name, ExtraPackage] = {}
    sccache: RemoteCache | None = None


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
    categories: dict[Name, Category]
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
    registry: Repository | None = None
    http_proxy: bool = False
    monitor_interval: Annotated[int, Meta(extra={"parse": parse_interval})] = 5
    build: Build = Build()
    gpu: GpuAccess | None = None
    limits: Limits = Limits()
    env: dict[EnvName, str] = {}
    categories: dict[Name, Category] = {}
    default_categories: tuple[Name, ...] = ()
    may_run_nothing: dict[TestName, Reason] = {}
    disabled_tests: str | None = None
    hud: Hud | None = None
    wheel: PublishedWheels | None = None
    secrets: StepSecrets = StepSecrets()
    nightly_tier: Literal["sanity", "critical", "full", "delta"] = "critical"


class Matrix(Section, frozen=True):
    builds: dict[Name, Platform | None] = {}
    tests: dict[Name, Platform | None] = {}


class PlatformFile(Platform, frozen=True):
    """Only ever read, never made: each cell gives just the keys that it changes."""

    matrix: Matrix = Matrix()


class Config(Section, frozen=True):
    name: str
    platform: Platform
    suite: Suite
    folders: tuple[Path, ...]
    family: str  # For a cell of a matrix, the platform that declares it; else the same as the name.
    builder: str  # For a test cell, the cell whose image it uses; else the same as the name.
    other_suite: str | None = None  # Its name, if it is not the platform's own.

    def category(self, name: str) -> Category:
        if name not in self.suite.categories:
            raise UsageError(f"There is no category '{name}'.", suggest(name, self.suite.categories))
        return self.suite.categories[name]

    def for_untrusted_code(self) -> "Config":
        """With no secrets, and a local name that no nightly looks up."""
        image = replace(self.platform.image, local=f"torchrepro-untrusted-{self.builder}:{{sha}}")
        toolchain = replace(self.platform.toolchain, secrets={})
        return replace(self, platform=replace(self.platform, image=image, toolchain=toolchain, secrets=StepSecrets()))

    @property
    def platform_names(self) -> list[str]:
        return platform_files(self.folders)

    def suite_file(self, name: str) -> bytes:
        places = [folder / "suites" / name for folder in self.folders]
        if (found := next(filter(Path.is_file, places), None)) is None or found.stat().st_size >= 2**24:
            raise UsageError(f"The suite needs the config file {name}, of under 16 MiB.", f"Put it at {places[0]}.")
        return found.read_bytes()

    def docker_file(self, name: str) -> Path:
        places = [place for folder in self.folders for place in (folder / "docker", folder.parent / "docker")]
        for place in places:
            if (place / name).exists():
                return place / name
        raise UsageError(
            f"The platform {self.name} needs docker/{name}, which does not exist.", f"Put it in {places[0]}."
        )


def config_folders(config_dir: Path | None) -> tuple[Path, ...]:
    """The user's folder comes first; what it lacks comes from ours."""
    if config_dir is None:
        return (DATA_ROOT / "config",)
    if not config_dir.is_dir():
        raise UsageError(f"--config-dir {config_dir} is not a folder.", "Name the folder that holds platforms/.")
    if stray := [path.name for path in config_dir.glob("*.y*ml") if not (DATA_ROOT / "config" / path.name).exists()]:
        raise UsageError(
            f"Nothing reads {config_dir / stray[0]}.", "Move it into platforms/ or suites/ in that folder."
        )
    return (config_dir, DATA_ROOT / "config")


def platform_files(folders: tuple[Path, ...]) -> list[str]:
    return sorted({path.stem for path in _files(folders, "platforms") if not path.stem.startswith("_")})


def _read_cell(folders: tuple[Path, ...], name: str) -> tuple[Path, dict[str, Any], list[Cell]]:
    """The file behind a platform or cell, the settings for that name, and the cells that it stands for."""
    families = [family for family in platform_files(folders) if f"{name}-".startswith(f"{family}-")]
    family = max(families, key=len, default=name)
    path, data = _read_with_bases(folders, "platforms", family, PlatformFile)
    cells = expand(path, family, data)
    if name == family:
        return path, data, list(cells.values())
    if name not in cells:
        raise UsageError(f"There is no platform '{name}'.", suggest(name, {*platform_files(folders), *cells}))
    own = [cell for cell in cells.values() if name in (cell.name, cell.builder)]
    return path, reduce(_merge, cells[name].layers, data), own


def load_cells(name: str, config_dir: Path | None = None) -> list[Cell]:
    return _read_cell(config_folders(config_dir), name)[2]


def load_config(name: str, config_dir: Path | None = None, suite_name: str | None = None) -> Config:
    folders = config_folders(config_dir)
    platform_path, platform_data, cells = _read_cell(folders, name)
    platform = convert(platform_path, platform_data, Platform)
    if platform.engine == "podman" and not platform.toolchain.dockerfile:
        raise UsageError(f"{platform_path}: podman needs a toolchain.", "Set toolchain.dockerfile, or engine: host.")
    builder = next((cell.builder for cell in cells if cell.name == name), name)
    if other := None if suite_name == platform.suite else suite_name:
        # These keys speak of the platform's own suite, and its HUD jobs are that suite's.
        platform_data |= {"suite": other, "categories": {}, "default_categories": (), "hud": None}
    named_by = None if other else platform_path
    suite_path, suite_data = _read_with_bases(folders, "suites", other or platform.suite, Suite, named_by)
    platform = convert(suite_path, _merge(platform_data, {"limits": suite_data.get("limits", {})}), Platform)
    if platform.gpu and (groups := suite_data.get("gpu_groups")):
        platform = replace(platform, gpu=replace(platform.gpu, groups=tuple(groups)))
    known = suite_data.get("categories", {})
    for category in (*platform.categories, *platform.default_categories):
        if category not in known:
            raise UsageError(f"{platform_path}: its suite has no category '{category}'.", suggest(category, known))
    suite = convert(suite_path, _merge(suite_data, {"categories": platform_data.get("categories", {})}), Suite)
    for category, settings in suite.categories.items():
        if settings.max_gpus != "all" and settings.max_gpus < settings.min_gpus:
            raise UsageError(f"{suite_path}: categories.{category}: min_gpus is above max_gpus.", "Raise max_gpus.")
    return Config(
        name=name,
        platform=platform,
        suite=suite,
        folders=folders,
        family=platform_path.stem,
        builder=builder,
        other_suite=other,
    )


def load_layers(config_dir: Path | None, name: str, schema: type[T]) -> T:
    """A single file of config/, with the user's own merged over it."""
    paths = [folder / name for folder in reversed(config_folders(config_dir)) if (folder / name).exists()]
    return convert(paths[-1], reduce(_merge, (read_yaml(path, schema) for path in paths)), schema)


def convert(path: Path, data: Any, schema: type[T]) -> T:
    try:
        return msgspec.convert(data, schema)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path}: {error}.", "docs/config.md lists the keys.") from None


def _files(folders: tuple[Path, ...], kind: str) -> list[Path]:
    return [path for folder in folders for path in sorted((folder / kind).glob("*")) if path.suffix in _SUFFIXES]


_SUFFIXES = (".yml", ".yaml")


def _read_with_bases(
    folders: tuple[Path, ...], kind: str, name: str, schema: type, named_by: Path | None = None
) -> tuple[Path, dict[str, Any]]:
    files = _files(folders, kind)
    chain: list[Path] = []
    data: dict[str, Any] = {}
    while name:
        # Skipping files already read lets a user's cuda.yml extend ours, and ends a cycle.
        path = next((path for path in files if path.stem == name and path not in chain), None)
        if path is None or (name.startswith("_") and not chain):
            source = chain[-1] if chain else named_by
            if any(path.stem == name for path in chain):
                raise UsageError(f"{source}: extends: '{name}' leads back to this file.", "Remove the cycle.")
            known = {path.stem for path in files if chain or not path.stem.startswith("_")}
            where = f"{source}: there" if source else "There"
            raise UsageError(f"{where} is no {kind[:-1]} '{name}'.", suggest(name, known))
        chain.append(path)
        layer = read_yaml(path, schema)
        name = layer.pop("extends", "")
        data = _merge(layer, data)
    if not chain:
        raise UsageError(f"The {kind[:-1]} has no name.", suggest("", {path.stem for path in files}))
    return chain[0], data


def _merge(base: Any, override: Any) -> Any:
    if isinstance(base, dict) and isinstance(override, dict):
        return base | {key: _merge(base.get(key), value) for key, value in override.items()}
    return override

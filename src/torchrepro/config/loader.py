"""Find, merge and check the files of `config/`.

The user's --config-dir comes before the shipped folder. A file is merged over the one that it `extends`, key by key,
and a list replaces a list.
"""

from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from torchrepro.config.cells import Cell, expand
from torchrepro.config.schema import (
    Category,
    External,
    Platform,
    PlatformFile,
    Section,
    StepSecrets,
    Suite,
)
from torchrepro.config.withheld import Withheld
from torchrepro.model.fields import PROJECT_SUITE
from torchrepro.util.errors import UsageError, suggest
from torchrepro.util.text import without_credentials
from torchrepro.util.yamlfile import read_yaml

_PACKAGE = Path(__file__).parent.parent
# A wheel carries config/ and docker/ in the package's data/; a checkout has them beside src/.
DATA_ROOT = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent.parent
SCRIPTS = DATA_ROOT / "docker" / "scripts"
_SUFFIXES = (".yml", ".yaml")
T = TypeVar("T")


class UnknownName(UsageError):
    """The request, and not a config file, names a platform or suite that does not exist."""


class Config(Section, frozen=True):
    """One platform or cell with its suite, merged and checked."""

    name: str
    platform: Platform
    suite: Suite
    folders: tuple[Path, ...]
    family: str  # For a cell of a matrix, the platform that declares it; else the same as the name.
    builder: str  # For a test cell, the cell whose image it uses; else the same as the name.
    other_suite: str | None = None  # Its name, if it is not the platform's own.
    withheld: Withheld = Withheld()  # The values behind the placeholders.

    def category(self, name: str) -> Category:
        if name not in self.suite.categories:
            raise UsageError(f"There is no category '{name}'.", suggest(name, self.suite.categories))
        return self.suite.categories[name]

    def for_untrusted_code(self) -> "Config":
        """Return the config for a pull request: no secrets, and an image name that no nightly uses."""
        image = replace(self.platform.image, local=f"torchrepro-untrusted-{self.builder}:{{sha}}")
        toolchain = replace(self.platform.toolchain, secrets={})
        index = self.platform.pip_index and without_credentials(self.platform.pip_index)
        platform = replace(self.platform, image=image, toolchain=toolchain, secrets=StepSecrets(), pip_index=index)
        return replace(self, platform=platform)

    def with_patches(self, digest: str) -> "Config":
        """Return the config for --patch, whose images have names that no other has."""
        old, mark = self.platform.image, f"-patched-{digest}"
        image = replace(old, local=old.local + mark, tag=old.tag + mark, old_tags=())
        return replace(self, platform=replace(self.platform, image=image))

    @property
    def platform_names(self) -> list[str]:
        return platform_files(self.folders)

    def suite_file(self, name: str) -> bytes:
        """Read a file below suites/."""
        places = [folder / "suites" / name for folder in self.folders]
        found = next(filter(Path.is_file, places), None)
        if found is None or found.stat().st_size >= 2**24:
            raise UsageError(f"The suite needs the config file {name}, of under 16 MiB.", f"Put it at {places[0]}.")
        return found.read_bytes()

    def docker_file(self, name: str) -> Path:
        """Find a file of docker/, which lies in a config folder or beside it."""
        places = [place for folder in self.folders for place in (folder / "docker", folder.parent / "docker")]
        for place in places:
            if (place / name).exists():
                return place / name
        raise UsageError(
            f"The platform {self.name} needs docker/{name}, which does not exist.", f"Put it in {places[0]}."
        )


def config_folders(config_dir: Path | None) -> tuple[Path, ...]:
    """List the folders to read: the user's, and then the shipped one."""
    if config_dir is None:
        return (DATA_ROOT / "config",)
    if not config_dir.is_dir():
        raise UsageError(f"--config-dir {config_dir} is not a folder.", "Name the folder that holds platforms/.")
    stray = [path.name for path in config_dir.glob("*.y*ml") if not (DATA_ROOT / "config" / path.name).exists()]
    if stray:
        raise UsageError(
            f"Nothing reads {config_dir / stray[0]}.", "Move it into platforms/ or suites/ in that folder."
        )
    return (config_dir, DATA_ROOT / "config")


def platform_files(folders: tuple[Path, ...]) -> list[str]:
    """List the platforms' names. A file that starts with an underscore is only a base for others."""
    return sorted({path.stem for path in _files(folders, "platforms") if not path.stem.startswith("_")})


def _read_cell(folders: tuple[Path, ...], name: str) -> tuple[Path, dict[str, Any], list[Cell]]:
    """Return the file behind a platform or cell, its merged settings, and the cells that the name covers."""
    families = [family for family in platform_files(folders) if f"{name}-".startswith(f"{family}-")]
    family = max(families, key=len, default=name)
    path, data = _read_with_bases(folders, "platforms", family, PlatformFile)
    cells = expand(path, family, data)
    if name == family:
        return path, data, list(cells.values())
    if name not in cells:
        raise UnknownName(f"There is no platform '{name}'.", suggest(name, {*platform_files(folders), *cells}))
    own = [cell for cell in cells.values() if name in (cell.name, cell.builder)]
    return path, reduce(_merge, cells[name].layers, data), own


def load_cells(name: str, config_dir: Path | None = None) -> list[Cell]:
    """List the cells of a platform, or of one of its builds."""
    return _read_cell(config_folders(config_dir), name)[2]


def load_config(name: str, config_dir: Path | None = None, suite_name: str | None = None) -> Config:
    """Load a platform or cell, with its own suite or the one that `suite_name` names."""
    folders = config_folders(config_dir)
    platform_path, platform_data, cells = _read_cell(folders, name)
    platform = convert(platform_path, platform_data, Platform)
    if platform.engine != "host" and not platform.toolchain.dockerfile:
        raise UsageError(
            f"{platform_path}: {platform.engine} needs a toolchain.", "Set toolchain.dockerfile, or engine: host."
        )
    builder = next((cell.builder for cell in cells if cell.name == name), name)
    other = None if suite_name == platform.suite else suite_name
    if other:
        # These keys speak of the platform's own suite, and its HUD jobs are that suite's.
        platform_data |= {"suite": other, "categories": {}, "default_categories": (), "hud": None}
    named_by = None if other else platform_path
    is_project = bool(other and other.startswith(PROJECT_SUITE))
    file = "_project" if is_project else other or platform.suite
    suite_path, suite_data = _read_with_bases(folders, "suites", file, Suite, named_by, may_be_base=is_project)
    if is_project:
        platform_data["default_categories"] = ("sgpu" if platform.gpu else "cpu",)
    platform = convert(suite_path, _merge(platform_data, {"limits": suite_data.get("limits", {})}), Platform)
    if platform.gpu and (groups := suite_data.get("gpu_groups")):
        platform = replace(platform, gpu=replace(platform.gpu, groups=tuple(groups)))
    if platform.default_categories == ("all",):
        platform = replace(platform, default_categories=())
    if "build-only" in platform.default_categories:
        raise UsageError(
            f"{platform_path}: default_categories: a platform needs a category to test.",
            "Name one here, and pass --categories build-only to leave it out.",
        )
    known = suite_data.get("categories", {})
    for category in (*platform.categories, *platform.default_categories):
        if category not in known:
            raise UsageError(f"{platform_path}: its suite has no category '{category}'.", suggest(category, known))
    suite = convert(suite_path, _merge(suite_data, {"categories": platform_data.get("categories", {})}), Suite)
    for category, settings in suite.categories.items():
        if settings.max_gpus != "all" and settings.max_gpus < settings.min_gpus:
            raise UsageError(f"{suite_path}: categories.{category}: min_gpus is above max_gpus.", "Raise max_gpus.")
    if is_project:
        suite = replace(suite, external=External(repository="", commit="", paths=(".",), install=True))
    withheld = Withheld()
    platform, suite = withheld.taken_from(platform, suite)
    return Config(
        name=name,
        platform=platform,
        suite=suite,
        folders=folders,
        family=platform_path.stem,
        builder=builder,
        other_suite=other,
        withheld=withheld,
    )


def load_layers(config_dir: Path | None, name: str, schema: type[T]) -> T:
    """Load a single file of config/, with the user's own merged over it."""
    paths = [folder / name for folder in reversed(config_folders(config_dir)) if (folder / name).exists()]
    return convert(paths[-1], reduce(_merge, (read_yaml(path, schema) for path in paths)), schema)


def convert(path: Path, data: Any, schema: type[T]) -> T:
    """Check plain data against a schema. `path` names it in the error."""
    try:
        return msgspec.convert(data, schema)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path}: {error}.", "docs/reference/config.md lists the keys.") from None


def _files(folders: tuple[Path, ...], kind: str) -> list[Path]:
    return [path for folder in folders for path in sorted((folder / kind).glob("*")) if path.suffix in _SUFFIXES]


def _read_with_bases(
    folders: tuple[Path, ...],
    kind: str,
    name: str,
    schema: type,
    named_by: Path | None = None,
    may_be_base: bool = False,
) -> tuple[Path, dict[str, Any]]:
    """Read a platform or suite file, merged over the files that it extends."""
    files = _files(folders, kind)
    chain: list[Path] = []
    data: dict[str, Any] = {}
    while name:
        # Skipping files already read lets a user's cuda.yml extend ours, and ends a cycle.
        path = next((path for path in files if path.stem == name and path not in chain), None)
        if path is None or (name.startswith("_") and not (chain or may_be_base)):
            source = chain[-1] if chain else named_by
            if any(path.stem == name for path in chain):
                raise UsageError(f"{source}: extends: '{name}' leads back to this file.", "Remove the cycle.")
            known = {path.stem for path in files if chain or not path.stem.startswith("_")}
            where = f"{source}: there" if source else "There"
            error = UsageError if source else UnknownName
            raise error(f"{where} is no {kind[:-1]} '{name}'.", suggest(name, known))
        chain.append(path)
        layer = read_yaml(path, schema)
        name = layer.pop("extends", "")
        data = _merge(layer, data)
    if not chain:
        raise UsageError(f"The {kind[:-1]} has no name.", suggest("", {path.stem for path in files}))
    return chain[0], data


def _merge(base: Any, override: Any) -> Any:
    if isinstance(base, dict) and isinstance(override, dict):
        if "command" in override and "incremental" in base:  # It is a shortcut for one build command only.
            base = base | {"incremental": ()}
        if "tag" in override and "old_tags" in base:  # A platform with a tag of its own has other images.
            base = base | {"old_tags": ()}
        return base | {key: _merge(base.get(key), value) for key, value in override.items()}
    return override

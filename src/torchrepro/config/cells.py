"""Expand a platform's matrix. A cell is the platform with overrides, under a name of its own."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchrepro.model.fields import MAX_NAME
from torchrepro.util.errors import UsageError

_OF_THE_IMAGE = {"image", "toolchain", "build", "wheel", "engine", "upstream", "registry"}


@dataclass(frozen=True)
class Cell:
    """One variant of a platform: a build, or the tests of a build on one kind of runner."""

    name: str
    builder: str  # The cell whose image it uses.
    is_tested: bool
    layers: tuple[dict[str, Any], ...] = ()  # To merge over the platform, in order.


def expand(path: Path, name: str, platform: dict[str, Any]) -> dict[str, Cell]:
    """List a platform's cells: each build, and then those that test it. Without a matrix there is one cell."""
    builds, tests = _axis(path, platform, "builds"), _axis(path, platform, "tests")
    cells = []
    for key, build in builds.items() or [("", {})]:
        builder = f"{name}-{key}" if key else name
        layers = (_names(platform, key), build, _runner(platform, build)) if key else ()
        cells.append(Cell(builder, builder, not tests, layers))
        for test_key, test in tests.items():
            hud = {"hud": {"runner": test_key}} if platform.get("hud") or build.get("hud") else {}
            runner = _runner(test if "runner" in test else platform, build)
            cells.append(Cell(f"{builder}-{test_key}", builder, True, (*layers, hud, test, runner)))
    names = [cell.name for cell in cells]
    for cell in names if builds or tests else ():
        if len(cell) > MAX_NAME or names.count(cell) > 1:
            raise UsageError(
                f"{path}: matrix: the cell name {cell} is taken twice, or longer than {MAX_NAME} characters.",
                "Rename its build or its test.",
            )
    return {cell.name: cell for cell in cells}


def _axis(path: Path, platform: dict[str, Any], axis: str) -> dict[str, dict[str, Any]]:
    cells = {key: cell for key, cell in platform.get("matrix", {}).get(axis, {}).items() if cell is not None}
    for key, cell in cells.items():
        where = f"{path}: matrix.{axis}.{key}"
        if "extends" in cell:
            raise UsageError(f"{where}: a cell extends only its platform.", "Leave out extends.")
        if axis == "tests" and (shared := sorted(cell.keys() & _OF_THE_IMAGE)):
            raise UsageError(f"{where}: test cells share their build's {shared[0]}.", "Set it under matrix.builds.")
    return cells


def _names(platform: dict[str, Any], key: str) -> dict[str, Any]:
    """Add the build's key to its image and HUD names, so that two builds of a commit do not overwrite each other."""
    names = {}
    for section, fields in (("image", ("local", "tag")), ("hud", ("name",))):
        if given := platform.get(section):
            names[section] = {field: f"{given[field]}-{key}" for field in fields if field in given}
    return names


def _runner(pool: dict[str, Any], build: dict[str, Any]) -> dict[str, Any]:
    """Join the runner labels of a platform or test cell with those of its build."""
    return {"runner": [*pool.get("runner", ()), *build.get("runner", ())]}

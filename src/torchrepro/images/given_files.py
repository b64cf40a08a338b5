"""Collect the wheels and libraries that a suite is given to test."""

import re
from collections.abc import Iterable
from pathlib import Path

from torchrepro.github.artifacts import download
from torchrepro.images.wheel_index import is_torch_wheel
from torchrepro.options.testing import LayerOptions
from torchrepro.util.cache import file_sha256
from torchrepro.util.errors import UsageError
from torchrepro.workspace.context import Context


def given_files(context: Context, options: LayerOptions) -> dict[str, Path]:
    """Collect the wheels and libraries of --packages, --libraries and --artifact-run, by their path in the layer."""
    suite = context.config.suite
    fetched = []
    if options.artifact_run:
        otherwise = "Download the files yourself, and pass --packages or --libraries."
        fetched = [folder for folder, _ in download(context, options.artifact_run, suite.artifacts, otherwise)]
    wheels = _matching([options.packages] if options.packages else fetched, "*.whl")
    if not wheels and (options.packages or (fetched and not suite.libraries)):
        raise UsageError(f"{options.packages or options.artifact_run} holds no wheel.", "Name the built packages.")
    if own := [wheel.name for wheel in wheels if is_torch_wheel(wheel)]:
        raise UsageError(f"{own[0]} would replace the torch under test.", "Remove it, or use a wheel platform.")
    found = [(f"packages/{wheel.name}", wheel) for wheel in wheels]
    for name in suite.libraries.names if suite.libraries else ():
        copies = _matching([options.libraries] if options.libraries else fetched, f"{name}.so*")
        copies = [path for path in copies if re.fullmatch(r"\.so[.\d]*", path.name.removeprefix(name))]
        if not copies:
            raise UsageError(f"{options.libraries or options.artifact_run} holds no {name}.so.", "Name its build.")
        found += [(f"libraries/{name}", path) for path in copies]
    files: dict[str, Path] = {}
    for name, path in found:
        first = files.setdefault(name, path)
        if not first.samefile(path) and file_sha256(first) != file_sha256(path):
            raise UsageError(f"{first} and {path} differ, and only one can be tested.", "Remove the other.")
    return files


def _matching(folders: Iterable[Path], pattern: str) -> list[Path]:
    return [path for folder in folders for path in sorted(folder.rglob(pattern)) if path.is_file()]

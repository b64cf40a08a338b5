"""Runs in the container that becomes a suite's image: add its checkout, its packages and the libraries under test."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import installed
from loaded import is_copy_of


def install(given: Path, suite: Path) -> None:
    recipe = json.loads((given / "recipe.json").read_text())
    # The image keeps the recipe, so a value that may not be stored comes with our own environment.
    env = os.environ | {name: value for name, value in recipe["env"].items() if not value.startswith("<not stored: ")}
    wheels = sorted(map(str, given.glob("packages/*.whl")))

    def pip(*arguments: str) -> None:
        command = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "--disable-pip-version-check", *arguments]
        if subprocess.run(command, cwd=suite if suite.exists() else "/", env=env).returncode:
            sys.exit("pip failed.")

    if wheels:  # Left to itself, pip keeps an installed package of the same version.
        pip("--force-reinstall", "--no-deps", *wheels)
    if wanted := [*wheels, *recipe["pip"], *(f"--requirement={file}" for file in recipe["requirements"])]:
        with tempfile.NamedTemporaryFile("w") as pin:  # No requirement may replace the torch under test.
            print(f"torch=={importlib.metadata.version('torch')}", file=pin, flush=True)
            pip(f"--constraint={pin.name}", *wanted)


def replace_copies(library: Path) -> None:
    """In place, because a wheel finds its libraries by paths that come before LD_LIBRARY_PATH."""
    packages = installed.torch_folder().parent
    copies = {path.resolve() for path in packages.rglob(f"{library.name}*") if is_copy_of(library.name, path.name)}
    if not copies:
        sys.exit(f"No package in {packages} has a {library.name}.so to replace.")
    for copy in copies:
        copy.unlink(missing_ok=True)
        shutil.copyfile(library, copy)
        copy.chmod(0o755)


def apply(given: Path, kept: Path, suite: Path) -> None:
    for folder in (suite, kept):
        shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(given, kept, symlinks=True)
    if (given / "suite").exists():
        shutil.copytree(given / "suite", suite, symlinks=True)
    install(kept, suite)
    for library in kept.glob("libraries/*"):
        replace_copies(library)


if __name__ == "__main__":
    action, source, target, *suite = sys.argv[1:]
    if action == "apply":
        apply(Path(source), Path(target), Path(suite[0]))
    else:
        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)

"""Find and read config files for --on, without checking them. The command that loads one says what is wrong with it."""

import os
from collections.abc import Iterator
from pathlib import Path

import yaml

from torchrepro.config.loader import config_folders


def yaml_files(config_dir: Path | None) -> list[Path]:
    """Return our config files and the user's. Only those that torchrepro reads count: the folder may be a checkout."""
    patterns = ("*.y*ml", "platforms/*.y*ml", "suites/**/*.y*ml")
    found = (path for folder in config_folders(config_dir) for pattern in patterns for path in folder.glob(pattern))
    return sorted(filter(Path.is_file, found))


def parts_to_send(config_dir: Path) -> list[Path]:
    """Return what to send of a --config-dir.

    Of a folder named docker, that is only what a toolchain names, since the one beside it may be another project's.
    """
    files = yaml_files(config_dir)
    names = {value for path in files for _, key, value in texts_in(path) if key in ("dockerfile", "context")}
    dockers = (config_dir / "docker", config_dir.parent / "docker")
    recipes = (Path(os.path.normpath(docker / name)) for docker in dockers for name in names)
    return [
        *(path for path in files if path.is_relative_to(config_dir)),
        config_dir / "suites",
        *(path for path in recipes if any(map(path.is_relative_to, dockers))),
    ]


def texts_in(path: Path) -> Iterator[tuple[str, str, str]]:
    """Yield each string of a YAML file as (the key above its key, its key, the string)."""
    try:
        document = yaml.load(path.read_bytes(), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    except (yaml.YAMLError, ValueError, RecursionError):
        return
    pending, seen = [("", "", document)], set()
    while pending:
        parent, key, value = pending.pop()
        if isinstance(value, str):
            yield parent, key, value
        elif value and id(value) not in seen:  # An alias can lead in a circle.
            seen.add(id(value))
            if isinstance(value, dict):
                pending += [(key, name, inner) for name, inner in value.items()]
            else:
                pending += [(parent, key, inner) for inner in reversed(value)]  # So that they come in order.

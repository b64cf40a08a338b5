"""Paths as people type them."""

import os
from pathlib import Path


def user_path(base: Path, given: str | Path) -> Path:
    # Path.expanduser raises on a user who does not exist.
    return (base / os.path.expanduser(given)).resolve()  # noqa: PTH111

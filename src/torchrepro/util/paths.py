"""Resolve paths as people type them."""

import os
from pathlib import Path


def user_path(base: Path, given: str | Path) -> Path:
    """Make a path absolute. It may start with ~, or be relative to `base`."""
    # Path.expanduser raises on a user who does not exist.
    return (base / os.path.expanduser(given)).resolve()  # noqa: PTH111

"""Read the value of --project."""

import re
from pathlib import Path

from torchrepro.util.errors import UsageError
from torchrepro.util.paths import user_path
from torchrepro.util.text import first_line, without_credentials

_REMOTE = re.compile(r"(https?|ssh|git|file)://\S+|\w[\w.-]*@\w[\w.-]*:\S+")


def split_revision(text: str) -> tuple[str, str]:
    """Split `DIR-OR-URL#REV` into its two parts. A folder may have that sign in its own name."""
    location, has_revision, name = text.rpartition("#")
    return (location, name) if has_revision and "/" in location and not Path(text).is_dir() else (text, "")


def lasting(text: str, cwd: Path) -> str:
    """Check the value, and make a folder's path absolute."""
    if _REMOTE.fullmatch(text):
        return text
    location, _, name = (text, "", "") if user_path(cwd, text).is_dir() else text.rpartition("#")
    if not location or not (path := user_path(cwd, location)).is_dir():
        cause = f"'{first_line(without_credentials(text))}' is neither a folder nor the address of a git repository."
        raise UsageError(cause, "Give --project the folder that has pyproject.toml or setup.py, or a URL.")
    return f"{path}#{name}" if name else str(path)


def name_of(text: str) -> str:
    """Name a project by its folder or its repository, in the letters that a suite's name may have."""
    last = re.split(r"[/:\\]", split_revision(text)[0].rstrip("/"))[-1].removesuffix(".git")
    return "-".join(re.findall(r"[a-z0-9_.]+", last.lower()))[:30].rstrip("-") or "yours"

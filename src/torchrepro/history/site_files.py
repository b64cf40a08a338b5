"""Write and delete the site's files. One is replaced or deleted only if its first bytes say that `history` wrote it."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from torchrepro.report.links import GENERATOR
from torchrepro.util.errors import UsageError
from torchrepro.util.state import write_atomically

PAGE, DATA, NIGHTS = "index.html", "history-data", "nights"
DATA_START = b'document.currentScript.packed = "'
_MARK = f'<meta name="generator" content="{GENERATOR}">'.encode()
# A user's copy of one of our pages has the mark too, so the name must fit as well.
_NIGHT = f"{NIGHTS}/{'[0-9]' * 8}-{'[0-9]' * 6}-{'[0-9a-f]' * 8}"
_NAMES = (f"{DATA}/{'[0-9a-f]' * 20}.js", f"{_NIGHT}/report.html", f"{_NIGHT}/bisect.html", f"{_NIGHT}/log-*.html")


def start_of(path: Path) -> bytes:
    """Read the first bytes of a plain file. Anything else gives none."""
    if path.is_symlink() or not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(1000)


def _is_ours(path: Path) -> bool:
    start = start_of(path)
    return start.startswith(DATA_START) if path.suffix == ".js" else _MARK in start


def _check(folder: Path, name: str) -> None:
    """Refuse a name that leads through a link, or to a file that `history` did not write."""
    path = folder / name
    for parent in path.parents:
        is_inside = folder in parent.parents  # A link there could lead into another site.
        if (parent.is_symlink() and is_inside) or ((parent.exists() or parent.is_symlink()) and not parent.is_dir()):
            raise UsageError(f"{parent} is not a folder.", "Give --output another folder.")
    if (path.exists() or path.is_symlink()) and not _is_ours(path):
        fix = f"Move it, or give --output another folder, as {folder}/history."
        raise UsageError(f"{path} was not written by `history`.", fix)


def check_output(folder: Path) -> None:
    """Refuse, before any work, a folder that cannot take the site. Other files may be there."""
    _check(folder, PAGE)


def write_file(folder: Path, name: str, content: bytes) -> None:
    """Write one of the site's files, unless it has this content already."""
    _check(folder, name)
    path = folder / name
    if not (path.exists() and path.read_bytes() == content):
        write_atomically(path, content)


def remove_others(folder: Path, kept: Collection[str]) -> None:
    """Delete our files that the site no longer has."""
    for path in [path for pattern in _NAMES for path in folder.glob(pattern)]:
        name = path.relative_to(folder)
        if str(name) not in kept and path.resolve() == folder.resolve() / name and _is_ours(path):
            path.unlink(missing_ok=True)
            with suppress(OSError):  # It is not empty.
                path.parent.rmdir()

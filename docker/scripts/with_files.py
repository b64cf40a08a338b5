"""Runs in any PyTorch image: unpack the user's files into a new folder, and become their command there."""

from __future__ import annotations

import errno
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

_INSTALLED = ("torch", "functorch", "torchgen")  # Python would import these sources in place of the built packages.


def new_folder() -> Path:
    folder = Path(tempfile.gettempdir(), "check")
    try:
        folder.mkdir()
    except FileExistsError:  # The user's TMPDIR outlasts a run.
        return Path(tempfile.mkdtemp(prefix="check-"))
    return folder


def unpack(archive: str, folder: Path) -> None:
    with tarfile.open(archive) as files:
        files.extraction_filter = lambda member, _: member  # torchrepro packed it, and its links stay inside.
        files.extractall(folder)


def link_checkout(checkout: Path, folder: Path) -> None:
    """So that a command can name test/test_nn.py, as it can without files."""
    for entry in checkout.iterdir():
        if entry.name not in _INSTALLED and not entry.name.startswith("."):
            with suppress(OSError):  # The user's file has that name, or Windows allows no link.
                (folder / entry.name).symlink_to(entry, target_is_directory=entry.is_dir())


def become(command: list[str]) -> None:
    if sys.platform == "win32":  # Where exec ends this process at once.
        sys.exit(subprocess.call(command))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        os.execvp("sh", ["sh", *command])  # As a shell does with a script that has no #! line.


def main(archive: str, sees: str, program: str, *arguments: str) -> None:
    folder = new_folder()
    unpack(archive, folder)
    if sees == "checkout":
        link_checkout(Path.cwd(), folder)
    else:  # Or a crash would lose all that the script printed.
        os.environ.setdefault("PYTHONUNBUFFERED", "1")
    os.chdir(folder)
    os.environ["PWD"] = str(folder)
    start(program, *arguments)


def start(program: str, *arguments: str) -> None:
    """Become a command, or end as a shell does if there is none."""
    try:
        become([sys.executable if program == "python" else program, *arguments])
    except OSError as error:
        is_missing = isinstance(error, FileNotFoundError)
        what = "bad interpreter: " if is_missing and "/" in program and Path(program).exists() else ""
        print(f"{program}: {what}{error.strerror}", file=sys.stderr)
        sys.exit(127 if is_missing else 126)


if __name__ == "__main__":
    main(*sys.argv[1:])

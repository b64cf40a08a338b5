"""Change a container's own files, and put them back even after a kill.

The journal is a folder with a numbered entry for each path that is about to change. An entry has `old`, a copy of what
was there, if anything was, and then `path`, which makes it count. docker/scripts/overlay.py adds entries too.
"""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

JOURNAL = "TORCHREPRO_JOURNAL"


def _copy(source: Path, target: Path) -> None:
    """Copy a file, link or folder with its times, if it exists."""
    if os.path.lexists(source):
        target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir() and not source.is_symlink():
        shutil.copytree(source, target, symlinks=True)
    elif os.path.lexists(source):
        shutil.copy2(source, target, follow_symlinks=False)


def _clear(path: Path) -> None:
    """Remove whatever is at a path, and its bytecode, which could pass for that of the next file there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()
    if path.suffix == ".py" and path.parent.is_dir():
        for compiled in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
            compiled.unlink()


def _entries(folder: Path) -> list[tuple[Path, Path]]:
    """List each entry of a journal or layer with its path, the first one first."""
    files = sorted(folder.glob("*/path"), key=lambda file: int(file.parent.name))
    return [(file.parent, Path(os.fsdecode(file.read_bytes()))) for file in files]


def _write_entry(entry: Path, path: Path) -> None:
    entry.mkdir(parents=True)
    _copy(path, entry / "old")
    (entry / "draft").write_bytes(os.fsencode(path))
    (entry / "draft").rename(entry / "path")


@dataclass(frozen=True)
class Journal:
    folder: Path

    def __len__(self) -> int:
        return sum(1 for _ in self.folder.glob("*"))

    def _make_room(self, path: Path) -> None:
        """Note a path, or the first of its folders that has yet to be made, and empty it."""
        first = next((folder for folder in reversed(path.parents) if not folder.is_dir()), path)
        _write_entry(self.folder / str(len(self)), first)
        _clear(first)

    def mount(self, source: Path, target: Path) -> None:
        """Stand in for a mount: link a folder, or copy a file."""
        self._make_room(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            target.symlink_to(source)
        else:
            shutil.copyfile(source, target)

    def save_as_layer(self, start: int, layer: Path) -> None:
        """Copy what is now at the paths of the entries from `start` on."""
        paths = {path for _, path in _entries(self.folder)[start:]}
        outermost = (path for path in paths if paths.isdisjoint(path.parents))
        for number, path in enumerate(sorted(outermost)):
            _write_entry(layer / str(number), path)

    def apply_layer(self, layer: Path) -> None:
        for entry, path in _entries(layer):
            self._make_room(path)
            _copy(entry / "old", path)

    def undo(self) -> None:
        for entry, path in reversed(_entries(self.folder)):
            _clear(path)
            _copy(entry / "old", path)
            (entry / "path").unlink()
        shutil.rmtree(self.folder, ignore_errors=True)

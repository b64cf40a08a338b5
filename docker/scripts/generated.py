"""Keep track of the C++ that a build generates, since ninja knows only the files that its own jobs declare."""

import json
import os
import posixpath
from dataclasses import dataclass, field
from pathlib import Path

from includes import is_includable

_RECORD = "build/torchrepro-generated.json"  # It goes when the objects go.
_ONLY_PACKAGED = ("torch/include/", "torchgen/packaged/", "build/lib.", "build/bdist.", "dist/", ".git/")


def compiled_from(tree: Path) -> list[str]:
    """List the tree's files that a compiler could read, sources or generated."""
    found: list[str] = []
    for folder, folders, files in os.walk(tree):
        prefix = f"{Path(folder).relative_to(tree).as_posix()}/".removeprefix("./")
        folders[:] = [name for name in folders if not f"{prefix}{name}/".startswith(_ONLY_PACKAGED)]
        found += filter(is_includable, (prefix + name for name in files))
    return found


def known_to_ninja(tree: Path) -> set[str]:
    log, root = tree / "build/.ninja_log", f"{tree.as_posix()}/"
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines() if log.is_file() else []
    outputs = (fields[3] for fields in (line.split("\t") for line in lines) if len(fields) == 5)
    return {posixpath.normpath((tree / "build" / output).as_posix()).removeprefix(root) for output in outputs}


@dataclass
class Generated:
    """What the last whole build had generated."""

    # For each file, whether a new configure or generator run would make it again. None before the first such build.
    files: dict[str, bool] | None = None
    removed: dict[str, tuple[str, int]] = field(default_factory=dict)  # The digest and time of each, until it is back.

    @classmethod
    def read(cls, tree: Path) -> "Generated":
        try:
            return cls(**json.loads((tree / _RECORD).read_bytes()))
        except (OSError, ValueError, TypeError):
            return cls()

    def save(self, tree: Path) -> None:
        if (tree / _RECORD).parent.is_dir():
            (tree / _RECORD).write_text(json.dumps(vars(self)))

    def comes_back(self, tree: Path, name: str) -> bool:
        """Whether a file would be made again if it were removed. An external project makes its own only once."""
        if self.files and name in self.files:
            return self.files[name]
        ninja = tree / "build/build.ninja"
        if not ninja.is_file() or "/_deps/" in name or "/CMakeFiles/" in name:
            return False
        is_from_configure = (tree / name).lstat().st_mtime_ns <= ninja.stat().st_mtime_ns
        return is_from_configure or not name.startswith(("build/", "third_party/"))

"""Tell which changes to PyTorch need a compile. Such a file is a *build input*.

--reuse, --src and bisect lay other files over an existing image. They do so only where that installs what a compile
would, apart from `torch.version`, the package's metadata and generated type stubs. These are the build inputs:

- C++, CUDA, build scripts, code generators, data files, and any path that is not known to be safe.
- A file of torch/ that comes or goes where packaging may leave it out, such as in a folder with no __init__.py.
- On ROCm, the Python files that hipify rewrites.
- A change of mode, an executable that comes or goes, a link and a submodule.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from torchrepro.upstream.mirror import Diff, FileChange, Mirror

_PROSE = ("docs/*", ".github/workflows/*", "*.md", "*.rst", "CODEOWNERS")
_NO_COMPILE = (
    "torch/*.py",
    "test/*.py",
    "test/*.expect",
    "test/*.json",
    "test/*.yaml",
    "test/dynamo_expected_failures/*",
    "test/dynamo_skips/*",
    "test/inductor_expected_failures/*",
    "test/inductor_skips/*",
    "tools/testing/*.py",
    "tools/stats/*.py",
    "benchmarks/*.py",
    *_PROSE,
)
# Python that the build runs, compiles in, or writes.
_EXCEPT = (
    "torch/csrc/*",
    "torch/lib/*",
    "torch/_native/*",
    "torch/_vendor/*",
    "torch/utils/data/datapipes/gen_pyi.py",
    "torch/utils/hipify/*",
    "torch/version.py",
    "test/cpp/*",
    "third_party/*",
)
_NATIVE = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".hip")
# setup.py copies or compiles these itself, so CMake alone does not bring them up to date.
_NOT_FOR_CMAKE = ("*/templates/*", "torchgen/*", "tools/*", "third_party/*", "torch/csrc/stub.c")
# Newer versions pack whole folders, less some examples and what .gitignore names.
_MAY_BE_EXCLUDED = ("*/examples/*", "*/env/*", "*/gen/*", "*/log/*", "*_pb2.py")
_PLAIN, _EXECUTABLE = frozenset({"100644"}), frozenset({"100755"})
HIPIFY_SCRIPT = "tools/amd_build/build_amd.py"


def _matches(path: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(path, pattern) for pattern in patterns)


def is_build_input(path: str) -> bool:
    """Tell from its path alone whether a change to this file needs a compile."""
    return _matches(path, _EXCEPT) or not _matches(path, _NO_COMPILE)


def hipified(script: bytes) -> frozenset[str]:
    """List the Python files that this version of HIPIFY_SCRIPT rewrites."""
    return frozenset(re.findall(r"""["'](torch/[\w/]+\.py)["']""", script.decode(errors="replace")))


def _unpackaged(paths: Collection[str]) -> set[str]:
    """Find the files of torch/ that some versions of the packaging leave out of the wheel."""
    packages = {path.removesuffix("/__init__.py") for path in paths if path.endswith("/__init__.py")}

    def is_packaged(path: PurePosixPath) -> bool:
        folders = path.parents[:-1]
        return path.suffix == ".py" and all(str(folder) in packages and "." not in folder.name for folder in folders)

    ours = (path for path in paths if path.startswith("torch/"))
    return {path for path in ours if _matches(path, _MAY_BE_EXCLUDED) or not is_packaged(PurePosixPath(path))}


def repackaged(old: set[str], new: set[str]) -> set[str]:
    """Find the files that come or go between two trees in such a way that only a build shows what the wheel holds."""
    moved, affected = old ^ new, _unpackaged(old) ^ _unpackaged(new)
    found = moved & affected
    for path in moved:
        if path.startswith("torch/") and path.endswith("/__init__.py"):
            folder = path.removesuffix("__init__.py")
            # A package that git has nothing else of may be there for generated modules.
            is_alone = sum(other.startswith(folder) for other in moved) == 1
            if is_alone or any(other.startswith(folder) for other in affected):
                found.add(path)
    return found


def keeps_its_mode(change: FileChange) -> bool:
    """Tell whether writing or deleting the file is all that the change takes."""
    return change.modes == _PLAIN or (change.modes == _EXECUTABLE and change.is_edit)


def is_native_edit(path: str, change: FileChange) -> bool:
    """Tell whether this is an edit of C++ or CUDA that CMake's incremental build alone can take care of."""
    return change.is_edit and keeps_its_mode(change) and path.endswith(_NATIVE) and not _matches(path, _NOT_FOR_CMAKE)


class Rules:
    """Tells which changes to a repository need a build. Of one that we know nothing about, all do."""

    def cannot_overlay(self, path: str, change: FileChange) -> bool:
        return True

    def ignores(self, path: str) -> bool:
        """Tell whether neither the build nor a test reads the file."""
        return False

    def among(self, diff: Diff, old: str, new: str) -> set[str]:
        """Return the paths that need a build, in the diff between these two commits."""
        return {path for path, change in diff.items() if self.cannot_overlay(path, change)}


@dataclass(frozen=True)
class BuildInputs(Rules):
    """Finds the changes to PyTorch that an overlay would not install as a compile does."""

    mirror: Mirror
    rewritten: frozenset[str]  # The Python files that the build rewrites before it packs them.

    @classmethod
    def of(cls, mirror: Mirror, commits: Collection[str], hipifies: bool) -> "BuildInputs":
        """Make the rules for changes between these commits. `hipifies` is true on ROCm."""
        scripts = (mirror.files(commit, (HIPIFY_SCRIPT,)).get(HIPIFY_SCRIPT, b"") for commit in commits if hipifies)
        return cls(mirror, hipified(b"\n".join(scripts)))

    def ignores(self, path: str) -> bool:
        return is_prose(path)

    def cannot_overlay(self, path: str, change: FileChange) -> bool:
        return is_build_input(path) or path in self.rewritten or not keeps_its_mode(change)

    def among(self, diff: Diff, old: str, new: str) -> set[str]:
        found = super().among(diff, old, new)
        if any(path.startswith("torch/") and not diff[path].is_edit for path in diff.keys() - found):
            found |= repackaged(set(self.mirror.names(old, "torch")), set(self.mirror.names(new, "torch")))
        return found


def is_prose(path: str) -> bool:
    """Tell whether the file is documentation or the like, which neither the build nor a test reads."""
    return _matches(path, _PROSE) and not path.startswith(("test/", "torch/"))

"""Tell which changes to a project need it built and installed again.

A project is installed in place, so a change to one of its modules or tests takes only a copy of that file. Anything
else is a build input: C++ and CUDA, data, requirements and build scripts. The build may read a module too, as when that
generates code. docker/scripts/project.py sees that, and then builds again after the copy.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePosixPath

from torchrepro.upstream.buildinputs import Rules, keeps_its_mode
from torchrepro.upstream.mirror import FileChange, Mirror

_PROSE = re.compile(r"(?!.*(requirements|CMakeLists))(docs?/.*|\.github/.*|.*\.(md|rst))")
_TEST = re.compile(r"((.*/)?tests?/.*|(.*/)?(test_[^/]*|[^/]*_test|conftest))\.py")


def needs_build(path: str, packages: Collection[str]) -> bool:
    """Tell from its path whether a file's content is a build input. `packages` are the folders with an __init__.py."""
    if _PROSE.fullmatch(path) or _TEST.fullmatch(path):
        return False
    return not (path.endswith(".py") and any(str(folder) in packages for folder in PurePosixPath(path).parents))


def packages_among(paths: Collection[str]) -> frozenset[str]:
    return frozenset(path.removesuffix("/__init__.py") for path in paths if path.endswith("/__init__.py"))


@dataclass(frozen=True)
class ProjectInputs(Rules):
    """The rules for a range of a project's commits."""

    packages: frozenset[str]  # Those that both ends have. Any other has to be installed.

    @classmethod
    def of(cls, mirror: Mirror, good: str, bad: str) -> "ProjectInputs":
        return cls(packages_among(mirror.names(good, ".")) & packages_among(mirror.names(bad, ".")))

    def cannot_overlay(self, path: str, change: FileChange) -> bool:
        comes_or_goes = "/" not in path and not change.is_edit  # A build may need its README.
        return needs_build(path, self.packages) or comes_or_goes or not keeps_its_mode(change)

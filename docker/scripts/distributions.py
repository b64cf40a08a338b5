"""The Python packages of the image that this runs in, and which files belong to each."""

import csv
import hashlib
import json
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import PathDistribution
from pathlib import Path

SEARCH_PATH = sys.path[1:]  # The first is the folder of our scripts.
_METADATA = (".dist-info", ".egg-info")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_FOR_ONE_PYTHON = re.compile(r".*\.(cpython-[^./]+\.so|cp\d[^./]+\.pyd)")


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


@cache
def _conda_packages() -> dict[Path, tuple[str, list[str]]]:
    """The name and files of each that holds one Python package, by that package's metadata."""
    found = {}
    for entry in Path(sys.prefix).glob("conda-meta/*-*-*.json"):
        files = json.loads(entry.read_bytes()).get("files", [])
        matches = (re.match(r".*site-packages/[^/]+\.(dist|egg)-info(?=/|$)", file) for file in files)
        if len(infos := {match[0] for match in matches if match}) == 1:
            found[Path(sys.prefix, *infos)] = (entry.stem.rsplit("-", 2)[0], files)
    return found


def _files_under(path: Path) -> list[Path]:
    return [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]


@dataclass
class Package:
    info: Path  # Its .dist-info or .egg-info.

    @property
    def site(self) -> Path:
        return self.info.parent

    @cached_property
    def headers(self) -> dict[str, list[str]]:
        try:
            metadata = PathDistribution(self.info).metadata
        except (OSError, TypeError, ValueError):  # An interrupted install leaves a folder with nothing to read.
            return {}
        return {name: metadata.get_all(name, []) for name in ("Name", "Version", "Requires-Python")} if metadata else {}

    def header(self, name: str) -> str:
        return str(next(iter(self.headers.get(name, ())), ""))

    def _text(self, name: str) -> str:
        file = self.info / name
        return file.read_text("utf-8", "surrogateescape") if file.is_file() else ""

    @cached_property
    def _record(self) -> list[list[str]]:
        return [row for row in csv.reader(self._text("RECORD").splitlines()) if row]

    @cached_property
    def _conda(self) -> tuple[str, list[str]]:
        """conda goes on listing a package that pip has installed again."""
        is_condas = self._text("INSTALLER").strip() in ("", "conda")
        return _conda_packages().get(self.info, ("", [])) if is_condas else ("", [])

    @cached_property
    def _listed(self) -> list[Path]:
        """By whoever installed it. Debian and RPM drop those lists, which leaves the names that it is imported by."""
        if self._conda[1]:
            return [Path(sys.prefix, file) for file in self._conda[1]]
        if self._record:
            return [self.site / row[0] for row in self._record]
        if lines := self._text("installed-files.txt").splitlines():
            return [self.info / line for line in lines]
        names = self._text("top_level.txt").split() or [canonical(self.header("Name")).replace("-", "_")]
        tops = (
            top for name in names if name.isidentifier() for top in (self.site / name, *self.site.glob(f"{name}.*"))
        )
        return [file for top in tops if top.suffix not in _METADATA for file in _files_under(top)]

    @cached_property
    def files(self) -> set[Path]:
        """Bytecode is left out, as it goes with its source."""
        paths = (*self._listed, *_files_under(self.info))
        return {Path(os.path.normpath(path)) for path in paths if path.parent.name != "__pycache__"}

    @property
    def modules(self) -> set[str]:
        """The top-level ones."""
        depth = len(self.site.parts)
        code = (file.parts for file in self.files if file.suffix in (".py", ".so", ".pyd"))
        tops = {parts[depth].partition(".")[0] for parts in code if parts[:depth] == self.site.parts}
        return set(filter(str.isidentifier, tops))

    def description(self) -> dict[str, object]:
        # Scripts and metadata differ from one install of a wheel to the next.
        hashes = sorted(
            row for row in self._record if row[1:2] != [""] and not row[0].startswith(("..", self.info.name))
        )
        is_editable = bool(re.search(r'"editable":\s*true', self._text("direct_url.json")))
        return {
            "name": self.header("Name"),
            "version": self.header("Version"),
            "requires": PathDistribution(self.info).requires or [],
            "requires_python": self.header("Requires-Python"),
            "modules": sorted(self.modules),
            "digest": hashlib.sha256(ascii(hashes).encode()).hexdigest() if hashes else "",
            "conda": self._conda[0],
            "is_for_one_python": any(_FOR_ONE_PYTHON.fullmatch(file.name) for file in self.files),
            "has_known_files": bool(self._listed) and not is_editable,
        }


def _all() -> Iterator[Package]:
    for folder in map(Path, dict.fromkeys(map(os.path.normpath, SEARCH_PATH))):
        if folder.is_dir():
            yield from (Package(info) for info in sorted(folder.iterdir()) if info.suffix in _METADATA)


def by_name() -> dict[str, list[Package]]:
    """Of several copies, the one that Python finds comes first."""
    found: dict[str, list[Package]] = {}
    for package in _all():
        if _NAME.fullmatch(package.header("Name")):
            found.setdefault(canonical(package.header("Name")), []).append(package)
    return found

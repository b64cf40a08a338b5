"""Bring the kept build tree up to a commit, so that building in it gives what an empty one would.

PyTorch's build writes among the sources, and would not write all of it again. So those files stay, unless the commit
may have outdated them. Every step here can be killed: the next update picks up from what is on disk.

Two things are hidden from ninja. A header that comes or goes can change what an unchanged file includes, so such a file
gets a new time. And CMake never removes a header that it has stopped generating, so they are all removed before it runs
again. One that comes back the same gets its old time.
"""

import hashlib
import json
import os
import posixpath
import re
import shutil
import stat
import subprocess
import sys
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from generated import Generated, compiled_from, known_to_ninja
from includes import HEADERS, includers, is_includable, system_headers

BUILD = "build"
MANIFEST = f"{BUILD}/install_manifest.txt"
_COMPILED = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".hip", ".in", ".S")
_PACKAGES = ("torch/", "torchgen/", "functorch/")
_GENERATOR = re.compile(r"(torchgen|tools(?!/(linter|stats|test|testing)/))/.*\.py")
_BUILD_SCRIPT = re.compile(
    r"(.*/)?CMakeLists\.txt|.*\.(cmake|bzl)|setup\.py|pyproject\.toml|version\.txt"
    rf"|\.ci/pytorch/[^/]*(build|common)[^/]*\.sh|{_GENERATOR.pattern}"
)
_GENERATOR_INPUT = re.compile(r"(aten|tools|torchgen)/.*\.yaml")
_SCRATCH = re.compile(r"\.git/.*|dist|(.*/)?__pycache__")
# setuptools adds to these and never takes away, so a deleted module would stay in the wheel.
_STAGING = ("*.egg-info", f"{BUILD}/lib.*", f"{BUILD}/bdist.*")

Signature = list[int]  # Mode, size and time.
_FOLDER = [stat.S_IFDIR, 0, 0]


@dataclass
class State:
    """Kept outside the tree, since a build may clean that."""

    key: str
    sources: dict[str, list[Signature]] = field(default_factory=dict)  # Each as checked out, and as in the tree.
    configured: bool = False  # The whole build has succeeded since the build scripts or the list of sources changed.
    awaited: list[str] = field(default_factory=list)  # Generated files that we removed, for the build to write again.


def remove(path: Path) -> None:
    if sys.platform == "win32" and path.exists():  # It refuses to delete read-only files, which git's objects are.
        for entry in (path, *path.rglob("*")):
            entry.chmod(0o700)
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def installed_by_cmake(tree: Path, *built_at: Path) -> list[str]:
    """`built_at` is where the tree was mounted then, if that is not where it is now."""
    manifest = tree / MANIFEST
    paths = manifest.read_text(encoding="utf-8").replace(os.sep, "/").splitlines() if manifest.is_file() else []
    roots = [f"{root.as_posix()}/" for root in (tree.resolve(), *built_at)]  # pathlib takes a second for 9,000 files.
    names = (posixpath.normpath(path[len(root) :]) for path in paths for root in roots if path.startswith(root))
    return [name for name in names if not name.startswith("../")]


def _signature(status: os.stat_result) -> Signature:
    return _FOLDER if stat.S_ISDIR(status.st_mode) else [status.st_mode, status.st_size, status.st_mtime_ns]


def _listing(root: Path) -> dict[str, Signature]:
    found, pending = {}, [""]
    while pending:
        folder = pending.pop()
        with os.scandir(root / folder) as entries:
            for entry in entries:
                if (name := folder + entry.name) != BUILD:
                    found[name] = _signature(entry.stat(follow_symlinks=False))
                    pending += [f"{name}/"] if found[name] == _FOLDER else []
    return found


def _content(path: Path) -> bytes:
    return os.fsencode(path.readlink()) if path.is_symlink() else path.read_bytes()


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _words(path: Path) -> set[str]:
    return set(re.findall(r"[\w.-]+", path.read_text(encoding="latin-1"))) if path.is_file() else set()


def _is_listed(name: str) -> bool:
    return name.endswith(_COMPILED) or name.startswith("torch/utils/data/datapipes/")


def _stem(name: str) -> str:
    """The same for a source and what is made from it: Config.h.in and Config.h, CUDABlas.cu and HIPBlas.hip."""
    return re.sub("cudnn|miopen|cuda|hip|^thc|^thh", "", name.rpartition("/")[2].partition(".")[0].lower())


class BuildTree:
    def __init__(self, source: Path, path: Path, state_file: Path, key: str) -> None:
        self.source, self.path, self._state_file = source, path, state_file
        self._undone: dict[Path, tuple[str, int]] = {}  # What the last build had made of a file, and when.
        self._updated = 0  # When the last update began to copy, by the file system's clock.
        try:
            self.state = State(**json.loads(state_file.read_bytes()))
        except (OSError, ValueError, TypeError):
            self.state = State("")
        if self.state.key != key:
            self.state = State(key)

    def _save(self) -> None:
        draft = self._state_file.with_suffix(".new")
        draft.write_text(json.dumps(vars(self.state)))
        draft.replace(self._state_file)

    def forget(self) -> None:
        """The next update starts from an empty tree."""
        self.state = State(self.state.key)

    def update(self) -> None:
        """Only files whose content differs are written, which also undoes hipify's edits."""
        if not self.state.sources:
            remove(self._state_file)
            for entry in self.path.iterdir():
                remove(entry)
        known, wanted, present = self.state.sources, _listing(self.source), _listing(self.path)
        stale = [name for name in wanted if not self._is_current(name, wanted[name], present.get(name))]
        removed = [name for name in known if name not in wanted]
        generated = present.keys() - known.keys() - wanted.keys()
        scratch = {name for name in generated if _SCRATCH.fullmatch(name)}

        committed = [name for name in stale if known.get(name, [])[:1] != [wanted[name]]]
        scripts = [name for name in (*committed, *removed) if _BUILD_SCRIPT.fullmatch(name)]
        # CMake lists the sources when it configures, and does not notice one that comes or goes.
        moved = [name for name in (*removed, *(set(stale) - present.keys())) if _is_listed(name)]
        if known:
            came_or_went = [name for name in (*removed, *(wanted.keys() - known.keys())) if is_includable(name)]
            for name in self._touch_includers({name for name in came_or_went if wanted.get(name) != _FOLDER}):
                if name in present:
                    present[name] = _signature((self.path / name).lstat())
        outdated: set[str] = set()
        if reconfigure := bool(scripts or moved):
            files = {name for name in generated if present[name] != _FOLDER and "__pycache__/" not in name}
            outdated = self._outdated(files, scripts, removed)
            outdated |= self._outdated_headers(wanted.keys() | known.keys(), scripts, moved) if known else set()

        edited = (name for name in {*stale} - {*committed} if name in present and stat.S_ISREG(present[name][0]))
        self._undone = {self.path / name: (_digest(self.path / name), present[name][2]) for name in edited}
        self._undone |= self._times_of_headers(outdated)
        self.state.sources = known | {name: [] for name in stale}
        self._save()
        self._updated = self._state_file.stat().st_mtime_ns
        if reconfigure:
            remove(self.path / BUILD / "CMakeCache.txt")  # Else an option would keep its old default.
            for name in filter(_GENERATOR.fullmatch, present):
                if stat.S_ISREG(present[name][0]):
                    os.utime(self.path / name)
                    present[name] = _signature((self.path / name).lstat())
        for name in (*outdated, *scratch, *removed):
            remove(self.path / name)
        for name in sorted(stale):
            present[name] = self._copy(name, wanted[name])
        self.state.sources = {name: [wanted[name], present[name]] for name in wanted}
        self._save()

    def _is_current(self, name: str, wanted: Signature, present: Signature | None) -> bool:
        if present is None or wanted[:2] != present[:2]:
            return False
        is_untouched = wanted == _FOLDER or self.state.sources.get(name) == [wanted, present]
        return is_untouched or _content(self.source / name) == _content(self.path / name)

    def _copy(self, name: str, wanted: Signature) -> Signature:
        copy = self.path / name
        remove(copy)
        if wanted == _FOLDER:
            copy.mkdir()
        else:  # With the time of now, so that ninja also sees a step back in history.
            shutil.copy(self.source / name, copy, follow_symlinks=False)
        return _signature(copy.lstat())

    def _outdated(self, generated: Collection[str], scripts: Iterable[str], removed: Collection[str]) -> set[str]:
        """What to remove before CMake and the generators run again. A header that is rewritten costs compiles."""
        stems = {_stem(name) for name in removed if name.endswith(_COMPILED)}
        unnamed = self._no_longer_named(scripts)
        orphans = {name for name in generated if _stem(name) in stems or name.rpartition("/")[2] in unnamed}
        packaged = {name for name in generated if name.startswith(_PACKAGES) and not name.endswith(_COMPILED)}
        gone = {name.rpartition("/")[2] for name in removed}  # setup.py copies some sources into the packages.
        awaited = {name for name in packaged - orphans if name.rpartition("/")[2] not in gone}
        awaited -= set(installed_by_cmake(self.path))
        self.state.configured, self.state.awaited = False, sorted({*self.state.awaited, *awaited})
        return orphans | packaged

    def _no_longer_named(self, scripts: Iterable[str]) -> set[str]:
        return {word for name in scripts for word in _words(self.path / name) - _words(self.source / name)}

    def _outdated_headers(self, sources: Collection[str], scripts: Collection[str], moved: Iterable[str]) -> set[str]:
        """The generated headers that the commit may have stopped making, and that ninja would not remove."""
        record, declared = Generated.read(self.path), known_to_ninja(self.path)
        # A header that was generated until now may have become a source, in another folder.
        names = self._no_longer_named(scripts) | {posixpath.basename(name).removesuffix(".in") for name in moved}
        return {
            name
            for name in compiled_from(self.path)
            if name.endswith(HEADERS) and name not in sources and name not in declared
            if posixpath.basename(name) in names or (scripts and record.comes_back(self.path, name))
        }

    def _times_of_headers(self, outdated: Iterable[str]) -> dict[Path, tuple[str, int]]:
        """Of those to be removed, and of those that a failed build has not made again. Nothing was built on either."""
        record = Generated.read(self.path)
        removed = {name: kept for name, kept in record.removed.items() if not os.path.lexists(self.path / name)}
        for name in outdated:
            if name.endswith(HEADERS) and (self.path / name).is_file():
                removed[name] = (_digest(self.path / name), (self.path / name).stat().st_mtime_ns)
        if removed or record.removed:
            Generated(record.files, removed).save(self.path)
        return {self.path / name: kept for name, kept in removed.items()}

    def _touch_includers(self, moved: Collection[str], older_than: float = float("inf")) -> list[str]:
        """Give a new time to each file that may mean one of these by an include, and list those files."""
        if not moved:
            return []
        files = [name for name in compiled_from(self.path) if (self.path / name).is_file()]
        files = [name for name in files if (self.path / name).stat().st_mtime_ns < older_than]
        # The system's headers cannot be touched, so all that might include them have to be.
        if not includers(self.path, system_headers(self.path / BUILD), moved):
            files = includers(self.path, files, moved)
        for name in files:
            os.utime(self.path / name)
        return files

    def touch_includers_of_generated(self) -> list[str]:
        """After a build: a file that names a newly generated header, and is not new itself, had meant another one."""
        record = Generated.read(self.path)
        names = [name for name in compiled_from(self.path) if name not in self.state.sources]
        new = set() if record.files is None else {*names} - record.files.keys()
        touched = self._touch_includers(new, older_than=self._updated)
        Generated({name: record.comes_back(self.path, name) for name in names}).save(self.path)
        return touched

    def header_list(self) -> str:
        """A digest of all that decides which headers there are: the sources' names, and what generates others."""
        digest = hashlib.sha256()
        for name, (signature, *_) in sorted(self.state.sources.items()):
            is_script = _BUILD_SCRIPT.fullmatch(name) or _GENERATOR_INPUT.fullmatch(name)
            if signature != _FOLDER and (is_script or is_includable(name)):
                digest.update(os.fsencode(f"{name}\0") + (_content(self.source / name) if is_script else b""))
        return digest.hexdigest()

    @contextmanager
    def keeping_times(self) -> Iterator[None]:
        """While the build runs, a file that hipify or CMake writes just as it did before gets its old time back.

        Else each build would compile all that includes it. They run within the commit's own script, so we can only
        watch for them. If ninja looks first, that costs those compiles and no more.
        """
        done = threading.Event()
        seen = {path: path.stat().st_mtime_ns if path.exists() else 0 for path in self._undone}

        def watch() -> None:
            is_over = False
            while seen and not is_over:
                is_over = done.wait(0.05)
                for path in list(seen):
                    with suppress(OSError):
                        if (time := path.stat().st_mtime_ns) != seen[path]:
                            seen[path] = time
                            if self._restore_time(path):
                                del seen[path]

        thread = threading.Thread(target=watch)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _restore_time(self, path: Path) -> bool:
        digest, time = self._undone[path]
        if _digest(path) != digest:
            return False
        os.utime(path, ns=(time, time))
        if _digest(path) != digest:  # It was written again in between.
            os.utime(path)
        return True

    def clear_packaging(self) -> None:
        """What `cmake --install` and setuptools copied for the last wheel."""
        for name in set(installed_by_cmake(self.path)) - self.state.sources.keys():
            remove(self.path / name)
        for path in [path for pattern in _STAGING for path in self.path.glob(pattern)]:
            remove(path)

    def remove_dead_outputs(self) -> list[str]:
        """Those that no rule makes any more, such as the headers of a removed operator. Objects do no harm."""
        if not ((self.path / BUILD / "build.ninja").is_file() and shutil.which("ninja")):
            return []
        command = ["ninja", "-C", str(self.path / BUILD), "-v", "-t", "cleandead"]
        listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        return [name for name in re.findall(r"^Remove (.*)", listing, re.MULTILINE) if name.endswith(_COMPILED)]

    def missing(self) -> list[str]:
        """The commit no longer generates these, or the build did not know that it had to."""
        return [name for name in self.state.awaited if not os.path.lexists(self.path / name)]

    def note_built(self) -> None:
        self.state.configured, self.state.awaited = True, []
        self._save()

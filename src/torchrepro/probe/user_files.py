"""Copy the user's files into one pinned archive, which a step unpacks and runs in.

The files are read once, and the user's own folder is never mounted. Each run gets a new copy, which it may write to.
"""

import hashlib
import io
import os
import stat
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from torchrepro.config.loader import SCRIPTS
from torchrepro.model.plan import CHECKOUT, SUITE, Mount, Step
from torchrepro.util.errors import UsageError
from torchrepro.util.units import show_size

MAX_FILES = 10_000
MAX_BYTES = 256 * 2**20
_LAUNCHER = "with_files.py"
_LEFT_OUT = ("__pycache__", ".git")
_HIDES_TORCH = ("torch", "torch.py")


@dataclass(frozen=True)
class _Member:
    source: Path
    link: str = ""  # Where it leads, if it stays a link.


@dataclass(frozen=True)
class UserFiles:
    """The files of --script and --file, packed into one archive."""

    archive: bytes  # The same for the same names, contents and permissions to execute.
    script: str | None = None  # Its name in the archive.

    @classmethod
    def read(cls, cwd: Path, script: str | None, files: Sequence[str]) -> "UserFiles":
        script_path = _absolute(cwd, script) if script else None
        paths = [*([script_path] if script_path else []), *(_absolute(cwd, file) for file in files)]
        try:
            if script_path and script_path.is_dir():
                raise UsageError(f"{script_path} is a folder.", "Give --script one file, and --file the folder.")
            members = _laid_out(paths, script_path.parent if script_path else cwd)
            return cls(_packed(members, script_path), script_path.name if script_path else None)
        except OSError as error:
            raise UsageError(f"Cannot read {error.filename}: {error.strerror}.", "Check --script and --file.") from None

    @property
    def _name(self) -> str:
        """The archive's name. Its hash ends up in the key of stored verdicts, so an edited script starts afresh."""
        return f"files-{hashlib.sha256(self.archive).hexdigest()[:16]}.tar"

    @property
    def inputs(self) -> dict[str, bytes]:
        """The files to pin in the record, for a step that `around` made."""
        return {self._name: self.archive, _LAUNCHER: (SCRIPTS / _LAUNCHER).read_bytes()}

    def around(self, step: Step) -> Step:
        """Make a step run in a new copy of the files."""
        launcher = Mount("input", f"/torchrepro/{_LAUNCHER}", file=_LAUNCHER)
        archive = Mount("input", "/torchrepro/files.tar", file=self._name)
        argv = ("python", "-I", launcher.target, archive.target, "files" if self.script else "checkout", *step.argv)
        needs = replace(step.needs, mounts=(*step.needs.mounts, launcher, archive))
        return replace(step, argv=argv, needs=needs, workdir=SUITE if step.workdir == SUITE else CHECKOUT)


def split_launcher(step: Step) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Split a step's command into the words that `UserFiles.around` put first, if any, and the user's own."""
    words = 5 if step.argv[2:3] == (f"/torchrepro/{_LAUNCHER}",) else 0
    return step.argv[:words], step.argv[words:]


def _absolute(cwd: Path, given: str) -> Path:
    """Make a path absolute without following links, so that a link keeps the name that the script knows."""
    return Path(os.path.normpath(cwd / os.path.expanduser(given)))  # noqa: PTH111


def _laid_out(paths: Sequence[Path], home: Path) -> dict[PurePosixPath, _Member]:
    """Name the archive's members. What is under `home` keeps its path, and is also at the top by its own name."""
    members: dict[PurePosixPath, _Member] = {}
    shortcuts, size = {}, 0
    for path in paths:
        top = PurePosixPath(path.relative_to(home).as_posix() if path.is_relative_to(home) else path.name)
        if len(top.parts) > 1:
            shortcuts[PurePosixPath(top.name)] = _Member(path, str(top))
        for name, member in _walk(path.resolve(), top, path.resolve()):
            if name not in members and not member.link:
                size += member.source.stat().st_size
            other = members.setdefault(name, member)
            if other.source.resolve() != member.source.resolve():
                raise UsageError(f"{other.source} and {member.source} would both be {name}.", "Rename one of them.")
            if len(members) > MAX_FILES or size > MAX_BYTES:
                limit = f"{MAX_FILES:,} files and {show_size(MAX_BYTES)}"
                raise UsageError(f"With {path}, the files exceed the limit of {limit}.", "Give only what is needed.")
    taken = {name.parts[0] for name in members if name.parts}
    if hiding := taken.intersection(_HIDES_TORCH):
        raise UsageError(f"Python would import your {min(hiding)} in place of the image's torch.", "Rename it.")
    taken.update(_HIDES_TORCH)
    return members | {name: shortcut for name, shortcut in shortcuts.items() if name.name not in taken}


def _walk(path: Path, name: PurePosixPath, root: Path) -> Iterator[tuple[PurePosixPath, _Member]]:
    if path.is_symlink():
        target = Path(os.path.realpath(path))
        if not (path.exists() and target.is_relative_to(root)):
            raise UsageError(f"The link {path} leads out of {root}, or nowhere.", "Put a copy in its place.")
        yield name, _Member(path, Path(os.path.relpath(target, path.parent)).as_posix())
        return
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        yield name, _Member(path)
        for entry in path.iterdir():
            if entry.name not in _LEFT_OUT:
                yield from _walk(entry, name / entry.name, root)
    elif stat.S_ISREG(mode):
        yield name, _Member(path)
    else:
        raise UsageError(f"{path} is neither a file nor a folder.", "Leave it out.")


def _packed(members: dict[PurePosixPath, _Member], script: Path | None) -> bytes:
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, member in sorted(members.items()):
            entry, content = tarfile.TarInfo(str(name)), b""
            if member.link:
                entry.type, entry.linkname = tarfile.SYMTYPE, member.link
            elif member.source.is_dir():
                entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            else:
                content = member.source.read_bytes()
                # A script that was downloaded has lost its permission to execute.
                is_script = script is not None and str(name) == script.name and content.startswith(b"#!")
                entry.size = len(content)
                entry.mode = 0o755 if is_script or member.source.stat().st_mode & stat.S_IXUSR else 0o644
            archive.addfile(entry, io.BytesIO(content))
    return stream.getvalue()

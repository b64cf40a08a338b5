"""Find the edits of --src: how the user's checkout differs from the sources in an image.

Only a git checkout shows deleted files, edits under third_party/, and changed submodules, links and modes. Of a plain
folder, the other files are compared.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from torchrepro.upstream.buildinputs import HIPIFY_SCRIPT, hipified, is_build_input, repackaged
from torchrepro.upstream.git import Git
from torchrepro.util.cache import file_sha256
from torchrepro.util.errors import UsageError

NOT_SOURCES = {".git", "__pycache__", "build", "dist", "third_party", "test-reports", ".pytest_cache"}
_FILE_MODES, _LINK, _ABSENT = {"100644", "100755"}, "120000", "000000"


@dataclass(frozen=True)
class ImageSources:
    """What an image's sources are, for a comparison that may happen on another machine."""

    hashes: dict[str, str]  # The SHA-256 of each file.
    sha: str
    hipifies: bool
    compiles: bool = False  # The edits are going to be compiled, so the native ones are wanted too.


@dataclass(frozen=True)
class Edits:
    """The files to put into the image, and the changes that need a compile."""

    files: Mapping[str, bytes | None]  # None deletes the file.
    native: tuple[str, ...]  # These need a compile.

    @property
    def left_out(self) -> tuple[str, ...]:
        """The native edits that are not applied: all without a compile, and with one those such as a submodule."""
        return tuple(path for path in self.native if path not in self.files)


def check_source(source: Path) -> None:
    """Raise UsageError unless the folder looks like a PyTorch checkout."""
    if not any((source / name).is_dir() for name in ("torch", "test")):
        raise UsageError(f"--src {source} has neither torch/ nor test/.", "Name the top folder of a PyTorch checkout.")


def find_edits(source: Path, image: ImageSources) -> Edits:
    """Compare a folder with an image's sources. It goes by content, so the folder may be on any commit, or none."""
    check_source(source)
    in_image, is_checkout = image.hashes, (source / ".git").exists()
    changes: set[str] = set()
    links: set[str] = set()
    for path in _files_of(source):
        file = source / path
        if not file.is_file():
            continue
        if NOT_SOURCES.isdisjoint(path.split("/")):
            if file_sha256(file) == in_image.get(path):
                continue
        elif not path.startswith("third_party/"):  # What a build or a test wrote.
            continue
        if file.is_symlink():
            links.add(path)
        else:
            changes.add(path)
    # In a plain folder, a missing file was just not copied.
    deleted, unhashed, others = _seen_by_git(source, image) if is_checkout else (set(), set(), set())
    changes |= unhashed | deleted
    edited = {(source / path).resolve() for path in changes}
    others |= {path for path in links if path not in in_image or (source / path).resolve() not in edited}

    # A new file outside the image's folders, such as a log, is in no build unless another edit puts it there.
    known = {path.partition("/")[0] for path in in_image} | {"third_party", "torch", "test"}
    strays = {path for path in {*changes, *others} - unhashed - deleted if path.partition("/")[0] not in known}
    native = set(filter(is_build_input, changes - strays)) | (others - strays)
    native |= repackaged(set(in_image), (in_image.keys() | changes) - deleted)
    if image.hipifies and (source / HIPIFY_SCRIPT).is_file():
        native |= hipified((source / HIPIFY_SCRIPT).read_bytes()) & changes
    scripts = {path for path in strays if "/" not in path and path.endswith(".py")}
    if native and image.compiles:
        native |= (strays & changes) - scripts
        wanted = changes - others
    else:
        wanted = changes - native - (strays - scripts)
    files = {path: None if path in deleted else (source / path).read_bytes() for path in sorted(wanted)}
    return Edits(files, tuple(sorted(native)))


def _ls_files(source: Path, which: str) -> list[str]:
    return os.fsdecode(Git(source).raw("ls-files", "-z", which, "--exclude-standard")).split("\0")


def _files_of(source: Path) -> Iterator[str]:
    """Yield the paths to compare. Inside NOT_SOURCES, those are only the files that git neither tracks nor ignores."""
    if (source / ".git").exists():
        yield from (path for path in _ls_files(source, "--cached") if NOT_SOURCES.isdisjoint(path.split("/")))
        yield from _ls_files(source, "--others")
        return
    for root, folders, names in os.walk(source):
        folders[:] = [name for name in folders if name not in NOT_SOURCES]
        yield from (Path(root, name).relative_to(source).as_posix() for name in names)


def _seen_by_git(source: Path, image: ImageSources) -> tuple[set[str], set[str], set[str]]:
    """Ask git for what hashes cannot show.

    Returns the deleted files, the edits inside NOT_SOURCES, and the changed submodules, links and modes.
    """
    git = Git(source)
    # diff-index, because `git diff` rewrites the user's index. It also lists files that were only touched.
    diff = ("--no-optional-locks", "diff-index", "-z", "--raw", "--no-abbrev", "--ignore-submodules=untracked")
    listings = (git.attempt(*diff, commit, "--") for commit in (image.sha, "HEAD"))
    fields = os.fsdecode(next((found.stdout for found in listings if found.code == 0), b"")).split("\0")
    deleted, edited, others = set[str](), set[str](), set[str]()
    for header, path in zip(fields[::2], fields[1::2], strict=False):
        old_mode, new_mode, old_id = header.lstrip(":").split()[:3]
        file, modes = source / path, {old_mode, new_mode} - {_ABSENT}
        is_hashed = NOT_SOURCES.isdisjoint(path.split("/"))
        if len(modes) > 1 or not modes <= {*_FILE_MODES, _LINK}:
            others.add(path)
        elif not os.path.lexists(file):
            if path in image.hashes or not is_hashed:
                deleted.add(path)
        elif file.is_symlink():
            if old_mode == _ABSENT or git("cat-file", "blob", old_id) != str(file.readlink()):
                others.add(path)
        elif not is_hashed and file.is_file() and git("hash-object", "--", path) != old_id:
            edited.add(path)
    new_links = {path for path in _ls_files(source, "--others") if path and (source / path).is_symlink()}
    return deleted, edited, others | new_links

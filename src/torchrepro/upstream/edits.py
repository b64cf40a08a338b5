"""How the user's checkout differs from the sources in an image."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from torchrepro.upstream.buildinputs import HIPIFY_SCRIPT, hipified, is_build_input, repackaged
from torchrepro.upstream.git import Git
from torchrepro.util.errors import UsageError

NOT_SOURCES = {".git", "__pycache__", "build", "dist", "third_party", "test-reports", ".pytest_cache"}


@dataclass(frozen=True)
class ImageSources:
    hashes: dict[str, str]  # The SHA-256 of each file.
    sha: str
    hipifies: bool


@dataclass(frozen=True)
class Edits:
    python: Mapping[str, bytes | None]  # None deletes the file.
    native: tuple[str, ...]


def check_source(source: Path) -> None:
    if not any((source / name).is_dir() for name in ("torch", "test")):
        raise UsageError(f"--src {source} has neither torch/ nor test/.", "Name the top folder of a PyTorch checkout.")


def find_edits(source: Path, image: ImageSources) -> Edits:
    """Compared by content, so that it works for any folder, whatever commit it stands on."""
    check_source(source)
    in_image = image.hashes
    changes: dict[str, bytes | None] = {}
    for path in _files_of(source):
        file = source / path
        if file.is_file() and not file.is_symlink():
            content = file.read_bytes()
            if hashlib.sha256(content).hexdigest() != in_image.get(path):
                changes[path] = content
    # In a plain folder, a missing file was just not copied.
    deleted = _deleted_since(source, image.sha) & in_image.keys() if (source / ".git").exists() else set()
    changes |= dict.fromkeys(deleted)

    native = set(filter(is_build_input, changes))
    native |= repackaged(set(in_image), (in_image.keys() | changes.keys()) - deleted)
    if image.hipifies and (source / HIPIFY_SCRIPT).is_file():
        native |= hipified((source / HIPIFY_SCRIPT).read_bytes()) & changes.keys()
    return Edits({path: changes[path] for path in sorted(changes.keys() - native)}, tuple(sorted(native)))


def _files_of(source: Path) -> Iterator[str]:
    if (source / ".git").exists():
        listing = Git(source).raw("ls-files", "-z", "--cached", "--others", "--exclude-standard")
        yield from (path for path in os.fsdecode(listing).split("\0") if NOT_SOURCES.isdisjoint(path.split("/")))
        return
    for root, folders, names in os.walk(source):
        folders[:] = [name for name in folders if name not in NOT_SOURCES]
        yield from (Path(root, name).relative_to(source).as_posix() for name in names)


def _deleted_since(source: Path, sha: str) -> set[str]:
    # diff-index, because `git diff` rewrites the user's index.
    for commit in (sha, "HEAD"):
        listing = Git(source).attempt("diff-index", "-z", "--name-only", "--diff-filter=D", commit, "--")
        if listing.code == 0:
            return {path for path in os.fsdecode(listing.stdout).split("\0") if not (source / path).exists()}
    return set()

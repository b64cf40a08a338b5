"""Make a clean checkout of a commit, with its submodules, in a folder of our own.

Containers see it read-only, so the commit's code cannot change what git on the host runs.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path

from torchrepro.upstream.git import Git
from torchrepro.upstream.mirror import remove_stale_locks
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.text import without_credentials

# A fetch tells the server of refs only, and without one it would be sent the whole tree again.
_REMEMBER = ("update-ref", "refs/torchrepro/last", "HEAD")


Moved = tuple[tuple[str, str], ...]  # The path and commit of each submodule that was moved, outer ones first.


def _git_in(folder: Path, url: str, trusted: bool) -> Git:
    # Submodules at local paths are allowed only where the upstream itself is one.
    is_local = Path(url).exists() or url.startswith("file:")
    # A pull request chooses its submodules' addresses, and must not reach private ones with this host's logins.
    anonymous = () if trusted else ("protocol.ssh.allow=never", "credential.helper=")
    return Git(folder, (*anonymous, *(["protocol.file.allow=always"] if is_local else [])), is_cache=True)


def check_out(
    folder: Path, url: str, commit: str, trusted: bool = True, submodules: bool = True, source: str = ""
) -> None:
    """Check the commit out into `folder`. It is fetched from `source`, if that is a copy of the repository at `url`.

    Files that stay the same are not rewritten, so a compile stays incremental.
    """
    git = _git_in(folder, url, trusted)
    try:
        _switch(git, url, source or url, commit, ("--depth=1",) if submodules else None)
    except InfraError:
        # It may be damaged or have a submodule half cloned, and some servers hand out only the tips of branches.
        shutil.rmtree(folder)
        _switch(git, url, source or url, commit, () if submodules else None)


def move_submodules(folder: Path, url: str, moved: Moved, trusted: bool = True) -> None:
    """Put submodules of a checkout at other commits, each with the submodules that it has there."""
    for path, commit in moved:
        git = _git_in(folder / path, url, trusted)
        own = git("config", "remote.origin.url")
        _switch(git, own, own, commit, ())


def _switch(git: Git, url: str, source: str, commit: str, submodule_depth: tuple[str, ...] | None) -> None:
    """Fetch the commit and check it out. `submodule_depth` holds the options for submodules, or None to skip them."""
    git.path.mkdir(parents=True, exist_ok=True)
    remove_stale_locks(git.path / ".git")
    git("init", "--quiet", "--template=")
    git("config", "remote.origin.url", without_credentials(url))  # Relative submodule addresses start from it.
    if git.attempt("cat-file", "-e", f"{commit}^{{tree}}").code:
        git(
            "fetch",
            "--quiet",
            "--no-tags",
            "--no-recurse-submodules",
            "--no-write-fetch-head",
            "--depth=1",
            source,
            commit,
        )
    git("checkout", "--quiet", "--force", "--no-recurse-submodules", "--detach", commit)
    git(*_REMEMBER)
    git("clean", "-ffdxq")
    if submodule_depth is not None and (git.path / ".gitmodules").exists():
        git("submodule", "--quiet", "sync", "--recursive")
        git("submodule", "--quiet", "update", "--init", "--recursive", "--force", "--jobs=4", *submodule_depth)
        git("submodule", "--quiet", "foreach", "--recursive", f"git {' '.join(_REMEMBER)} && git clean -ffdxq")


def write_edits(folder: Path, edits: Mapping[str, bytes | None]) -> None:
    """Write files into a checkout. A content of None deletes the file."""
    for path, content in edits.items():
        file = folder / path
        if not file.resolve().is_relative_to(folder.resolve()) or ".git" in path.split("/"):
            raise UsageError(f"The path {path} leads outside the checkout.")
        if content is None:
            file.unlink(missing_ok=True)
        else:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)


def commit_edits(folder: Path, edits: Mapping[str, bytes | None], moved: Moved = ()) -> str:
    """Commit edits and moved submodules, and return the new commit. Upstream's build script fails in a dirty tree."""
    write_edits(folder, edits)
    author = ("user.name=torchrepro", "user.email=torchrepro@localhost", "commit.gpgSign=false")
    for path, _ in (*moved[::-1], (".", "")):
        git = Git(folder / path, author, is_cache=True)
        git("add", "--all", "--force")
        git("commit", "--quiet", "--allow-empty", "--message=Edits")
    return git("rev-parse", "HEAD")

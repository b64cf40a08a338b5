"""Choose the folder in which a build keeps its checkout, build tree and compiler cache.

Builds of upstream's commits share one folder for each platform. A pull request's build could leave anything there, so
it gets a folder of its own, which starts as a copy and ends with the job.
"""

import shutil
from contextlib import suppress
from pathlib import Path

import msgspec
from filelock import Timeout

from torchrepro.config.loader import load_config
from torchrepro.util.cache import read_json
from torchrepro.util.process import capture
from torchrepro.util.state import free_space, lock_for, write_atomically
from torchrepro.workspace.context import Context

TREE_STATE = "tree.json"  # In the cache folder. docker/scripts/buildtree.py writes it.
_PAST_BUILDS = "builds.json"
_MOST_PAST_BUILDS = 64


def _shared_folder(context: Context) -> Path:
    # Each node of a cluster has its own, since the lock on it may not hold across nodes.
    parts = (context.config.builder, context.engine.name, context.workspace.node)
    return context.home.cache / "builds" / "-".join(filter(None, parts))


def build_folder(context: Context) -> Path:
    if not context.options.untrusted:
        return _shared_folder(context)
    lease = context.lease.path if context.options.dry_run else context.lease.scratch  # A dry run makes no folder.
    return lease / f"build-{context.config.builder}"


def copy_shared_caches(context: Context) -> None:
    """Copy the shared build tree and compiler cache for a pull request. What cannot be copied is compiled again."""
    shared, own = _shared_folder(context), build_folder(context)
    if own == shared or (own / "cache").exists() or not (shared / "cache").is_dir():
        return
    context.progress.say(f"Copying the caches of {shared}, which this build cannot change.")
    own.mkdir(exist_ok=True)
    # A build's logs and CMake's files may quote its environment. The compiler cache holds only what images do too.
    has_seen_secrets = load_config(context.config.name, context.options.config_dir).platform.secrets.build
    has_tree = False
    if not has_seen_secrets:
        # A tree that another job is building in is of no one commit, and that job may take hours.
        with suppress(Timeout), lock_for(shared).acquire(timeout=0):
            has_tree = _copy([shared / name for name in ("source", "tree", "cache")], own)
    if not has_tree:
        shutil.rmtree(own)
        own.mkdir()
        _copy([shared / "cache"], own)  # Each entry stands alone, so part of it will do.
        (own / "cache" / TREE_STATE).unlink(missing_ok=True)
    if free_space(own) < context.config.platform.build.free_space:
        context.progress.warn("The copy leaves too little room for the build, which starts from nothing instead.")
        shutil.rmtree(own)


def _copy(folders: list[Path], target: Path) -> bool:
    """Copy folders with their times, which ninja goes by. On XFS and Btrfs the copy takes no space."""
    return capture(["cp", "--archive", "--reflink=auto", "--", *map(str, folders), str(target)]).code == 0


class PastBuild(msgspec.Struct, frozen=True):
    """One compile in the kept tree. These only tell what the next one will cost."""

    key: str  # Names the toolchain and the flags.
    sha: str
    edited: frozenset[str]  # The files in which it differed from that commit.
    is_cached: bool  # All of its objects went to the compiler cache.


def past_builds(context: Context) -> list[PastBuild]:
    """List the latest compiles in the kept tree, oldest first."""
    return read_json(build_folder(context) / "cache" / _PAST_BUILDS, list[PastBuild]) or []


def note_build(context: Context, build: PastBuild) -> None:
    builds = [*(other for other in past_builds(context) if other != build), build][-_MOST_PAST_BUILDS:]
    write_atomically(build_folder(context) / "cache" / _PAST_BUILDS, msgspec.json.encode(builds))

"""Write the sample as a git repository: `tree/` is its first commit, and `commits.toml` has the edits that follow."""

import os
import subprocess
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path

from torchrepro.util.errors import UsageError

_AUTHOR = "Sample Developer <sample@example.invalid>"
FLAKY_TEST = "test/test_dataloader.py::TestDataLoader::test_workers_start_in_time"

_HERE = Path(__file__).parent
_FIRST_PULL_REQUEST = 1201
_FIRST_COMMIT_OF_DAY = time(9, 0, tzinfo=UTC)
_NIGHTLY_CUT = time(7, 30, tzinfo=UTC)
_COMMIT_INTERVAL = timedelta(minutes=35)


@dataclass(frozen=True)
class Commit:
    """One commit of the sample, with its whole tree."""

    message: str
    when: datetime
    files: Mapping[str, str]
    breaks: str | None = None
    """The test that fails from this commit on."""
    released_on: date | None = None
    """The date of the nightly that is cut from this commit."""


def main_commits() -> Iterator[Commit]:
    """Yield the commits of `main`, oldest first."""
    files = _read_tree(_HERE / "tree")
    number = _FIRST_PULL_REQUEST
    for day in tomllib.loads((_HERE / "commits.toml").read_text(encoding="utf-8"))["day"]:
        when = datetime.combine(day["date"], _FIRST_COMMIT_OF_DAY)
        for entry in day["commit"]:
            for edit in entry.get("edit", ()):
                files = {**files, edit["path"]: _apply(edit, files.get(edit["path"], ""))}
            link = f"https://example.invalid/sample/pull/{number}"
            message = f"{entry['title']} (#{number})\n\nPull Request resolved: {link}\n"
            released_on = day.get("nightly") if entry is day["commit"][-1] else None
            yield Commit(message, when, files, entry.get("breaks"), released_on)
            number += 1
            when += _COMMIT_INTERVAL


def nightly_commit(day: date, source: Commit, source_id: str) -> Commit:
    """Make the commit of the `nightly` branch that releases `source`, with PyTorch's form of message."""
    return Commit(f"{day} nightly release ({source_id})\n", datetime.combine(day, _NIGHTLY_CUT), source.files)


def _read_tree(root: Path) -> dict[str, str]:
    # pip compiles the tree's Python files when it installs them; that must not change the commit ids.
    paths = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
    return {
        path.as_posix(): (root / path).read_text(encoding="utf-8") for path in paths if "__pycache__" not in path.parts
    }


def _apply(edit: Mapping[str, str], text: str) -> str:
    if "append" in edit:
        return text + edit["append"]
    if text.count(edit["old"]) != 1:
        raise ValueError(f"commits.toml: {edit['old']!r} must occur exactly once in {edit['path']}")
    return text.replace(edit["old"], edit["new"])


@dataclass(frozen=True)
class Sample:
    """A written sample, and the answers that a search of it should find."""

    path: Path
    nights: tuple[str, ...]
    """The source commit of each nightly, oldest first. Only the last has failing tests."""
    culprits: Mapping[str, str]
    """Each test that fails on the last night, and the commit that broke it."""
    flaky_test: str


def write_sample(directory: Path) -> Sample:
    """Create the sample upstream in a new or empty directory. Its commit ids are the same everywhere."""
    directory = directory.absolute()
    _claim(directory)
    _git(directory, "init", "--quiet", "--template=", "--object-format=sha1", "--initial-branch=main")
    # Mirrors clone without blobs, and fetch single commits.
    _git(directory, "config", "uploadpack.allowFilter", "true")
    _git(directory, "config", "uploadpack.allowAnySHA1InWant", "true")

    commits = list(main_commits())
    main = dict(zip(_import_branch(directory, "main", commits), commits, strict=True))
    nightlies = {
        sha: nightly_commit(commit.released_on, commit, sha) for sha, commit in main.items() if commit.released_on
    }
    _import_branch(directory, "nightly", list(nightlies.values()))
    _git(directory, "read-tree", "--reset", "-u", "main")

    culprits = {commit.breaks: sha for sha, commit in main.items() if commit.breaks}
    return Sample(directory, tuple(nightlies), culprits, FLAKY_TEST)


def _claim(directory: Path) -> None:
    """Create the directory, or check that it is empty."""
    fix = "Name a new or empty directory that you can write to."
    try:
        directory.mkdir(parents=True, exist_ok=True)
        occupied = any(directory.iterdir())
    except FileExistsError:
        raise UsageError(f"{directory} is not a directory.", fix) from None
    except OSError as error:
        raise UsageError(f"Cannot create {directory}: {error.strerror}.", fix) from None
    if occupied:
        raise UsageError(f"{directory} is not empty.", fix)


def _import_branch(directory: Path, branch: str, commits: Sequence[Commit]) -> list[str]:
    """Write a linear branch and return its commit ids. Files are added or changed, never deleted."""
    stream = []
    previous: Mapping[str, str] = {}
    for mark, commit in enumerate(commits, 1):
        signature = f"{_AUTHOR} {int(commit.when.timestamp())} +0000"
        stream.append(f"commit refs/heads/{branch}\nmark :{mark}\nauthor {signature}\ncommitter {signature}\n")
        stream.append(_data(commit.message))
        for path, text in commit.files.items():
            if previous.get(path) != text:
                # Modes come from names, because installers do not all keep them.
                stream.append(f"M {'100755' if path.endswith('.sh') else '100644'} inline {path}\n{_data(text)}")
        stream.append(f"\nget-mark :{mark}\n")
        previous = commit.files
    return _git(directory, "-c", "fastimport.unpackLimit=0", "fast-import", "--quiet", stdin="".join(stream)).split()


def _data(text: str) -> str:
    return f"data {len(text.encode())}\n{text}\n"


def _git(directory: Path, *arguments: str, stdin: str = "") -> str:
    """Run git without the user's settings, which could redirect it or change what it writes."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
    command = ["git", "-C", str(directory), "-c", f"core.attributesFile={os.devnull}", *arguments]
    try:
        result = subprocess.run(command, input=stdin.encode(), capture_output=True, env=environment, check=False)
    except FileNotFoundError:
        raise UsageError("git is not on PATH.", "Install git 2.32 or newer.") from None
    if result.returncode:
        cause = f"git could not write the sample in {directory}: {result.stderr.decode(errors='replace').strip()}"
        raise UsageError(cause, "Check that the directory is writable, its disk has room and git is 2.32 or newer.")
    return result.stdout.decode()

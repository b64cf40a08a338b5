"""The sample's commits: `tree/` is the first, and `commits.toml` holds the edits that follow."""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path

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

"""Bring a job's records and files back to this machine."""

import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from torchrepro.cli.remote.messages import translated
from torchrepro.model.record import RUN_ID_PATTERN
from torchrepro.model.run import FETCHED, Settings
from torchrepro.ssh.connection import Connection
from torchrepro.store.local import open_local
from torchrepro.util.errors import UsageError
from torchrepro.util.exports import export_wheels
from torchrepro.util.state import Home, write_atomically

_HAVE_COMMANDS = (".json", ".md", ".html")


def fetch_runs(
    connection: Connection,
    job: str,
    runs: Mapping[str, int],
    home: Home,
    paths: Mapping[str, str],
    output: Path | None,
    settings: Settings,
) -> None:
    """Fetch the job's runs, their answers and its --output.

    `runs` has the time at which each record was written. A copy keeps that time, and so is fetched only once.
    """
    ids = [run for run in runs if re.fullmatch(RUN_ID_PATTERN, run)]
    changed = [run for run in ids if _written(home.runs / run / "run.json") != runs[run] and not _is_ours(home, run)]
    if not (ids or output):
        return
    home.runs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home.runs, prefix=".trash-") as scratch:  # If we are killed, `gc` removes it.
        draft = Path(scratch)
        connection.call("fetch", job, changed, ids)
        connection.receive_files(draft)
        for path in (*draft.glob("runs/*/*"), *draft.glob("answers/*")):
            if path.suffix in _HAVE_COMMANDS and path.is_file():
                _translate(path, paths)
        for run in changed:
            if (draft / "runs" / run / "run.json").exists():
                os.utime(draft / "runs" / run / "run.json", ns=(runs[run], runs[run]))
                write_atomically(draft / "runs" / run / FETCHED, msgspec.json.encode(settings))
                _move(draft / "runs" / run, home.runs / run)
        _move(draft / "answers", home.state / "answers")
        if output:
            _deliver(home, draft / "output", output)


def _deliver(home: Home, source: Path, output: Path) -> None:
    """Move the job's --output here, sparing the user's files. The other host could not see those."""
    if (source / "report.html").exists():
        from torchrepro.report.files import check_report_folder  # Its templates are slow to import.

        check_report_folder(output)
    if wheels := list(source.glob("*.whl")):
        export_wheels(home, wheels, output)
        return
    _move(source, output)


def _is_ours(home: Home, run_id: str) -> bool:
    """Whether this machine made and finished the run. The other host may not change such a one."""
    with suppress(UsageError):
        run = open_local(home, home.runs / run_id)
        return run.is_own and not run.record.is_unfinished
    return False


def _written(path: Path) -> int | None:
    with suppress(OSError):
        return path.stat().st_mtime_ns
    return None


def _translate(path: Path, paths: Mapping[str, str]) -> None:
    path.write_bytes(os.fsencode(translated(os.fsdecode(path.read_bytes()), paths)))


def _move(source: Path, target: Path) -> None:
    """Move a folder's files over those of `target`. The record goes last, so it never names files that are missing."""
    files = (path for path in source.rglob("*") if path.is_file())
    for path in sorted(files, key=lambda path: path == source / "run.json"):
        moved = target / path.relative_to(source)
        moved.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, moved)

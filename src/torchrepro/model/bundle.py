"""Pack and unpack runs as zip files. A zip may be untrusted, so it is checked before anything is written."""

import shutil
import stat
import tempfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from torchrepro.model.run import Run
from torchrepro.model.usage import USAGE_FILE
from torchrepro.util.errors import UsageError
from torchrepro.util.state import require_space
from torchrepro.util.text import first_line

MAX_ZIP_BYTES = 2**30
MAX_FILES = 200_000
MAX_UNPACKED_BYTES = 8 * 2**30
_MAX_RATIO = 300  # Logs shrink by 20 or so; a run of zeros by 1,000.
_SMALL = 64 * 2**20
_LOG_TAIL = 2**16
_FIX = "Check that it is a zip of a run's folder, and fetch it again."


def pack(run: Run, path: Path) -> None:
    """Zip what a replay and triage need: no reports, and only the ends of the logs of steps that went wrong."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        inputs = [f"inputs/{name}" for name in run.record.inputs]
        for name in ("run.json", "results.jsonl", "packages.json", USAGE_FILE, *inputs):
            if (run.path / name).is_file():
                archive.write(run.path / name, name)
        for index, step in enumerate(run.record.steps):
            if step.outcome != "passed" and run.log(index).is_file():
                with run.log(index).open("rb") as log:
                    log.seek(max(0, log.seek(0, 2) - _LOG_TAIL))
                    archive.writestr(f"logs/{run.log(index).name}", log.read())


def unpack(path: Path, folder: Path, shown_as: str) -> None:
    """Unpack a zip into a new folder, whole or not at all. `shown_as` names it in errors."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    size = path.stat().st_size
    if size > MAX_ZIP_BYTES:
        raise UsageError(f"{shown_as} is larger than the limit of 1 GiB.", "Unpack it yourself and name the folder.")
    draft = Path(tempfile.mkdtemp(prefix=".unpacking-", dir=folder.parent))
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = _check(archive.infolist(), size, shown_as)
            require_space(draft, unpacked, f"unpacking {shown_as}", "Free some space: `torchrepro gc`.")
            archive.extractall(draft)
        if not folder.exists():
            draft.rename(folder)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise UsageError(f"{shown_as} is not a readable zip: {first_line(str(error))}.", _FIX) from None
    except (FileExistsError, NotADirectoryError, IsADirectoryError):
        raise UsageError(f"{shown_as} has a file and a folder of the same name.", _FIX) from None
    except OSError:
        if not folder.exists():  # Else another job unpacked it meanwhile.
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _check(entries: list[zipfile.ZipInfo], size: int, shown_as: str) -> int:
    """Refuse a zip that is too large or has a path that leads outside it. Returns its unpacked size."""
    if len(entries) > MAX_FILES:
        raise UsageError(f"{shown_as} has more than {MAX_FILES:,} files.", _FIX)
    for entry in entries:
        name = PurePosixPath(entry.filename.replace("\\", "/"))
        if name.is_absolute() or ".." in name.parts or stat.S_ISLNK(entry.external_attr >> 16):
            raise UsageError(f"{shown_as} has a path that leads outside it: {first_line(entry.filename)}", _FIX)
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # Others unpack with no bound.
            raise UsageError(f"{shown_as} uses a compression other than deflate.", _FIX)
    unpacked = sum(entry.file_size for entry in entries)
    if unpacked > min(MAX_UNPACKED_BYTES, max(_SMALL, size * _MAX_RATIO)):
        limit = f"the limit is 8 GiB, and {_MAX_RATIO} times its size"
        raise UsageError(f"{shown_as} would expand to {unpacked:,} bytes; {limit}.", _FIX)
    return unpacked


def runs_in(folder: Path, shown_as: str) -> list[Run]:
    """Open the run in a folder, or the runs up to three levels below it.

    The depth varies, because an Actions artifact with a single run has no folder for that run.
    """
    found: list[Path] = []
    for pattern in ("run.json", "*/run.json", "*/*/run.json", "*/*/*/run.json"):
        above = set(found)  # A run.json inside a run is a file that some test wrote.
        found += [file.parent for file in sorted(folder.glob(pattern)) if above.isdisjoint(file.parent.parents)]
    if not found:
        raise UsageError(f"{shown_as} holds no run.json.", "Name a run's folder, or a zip of one.")
    return [Run.open(path) for path in found]

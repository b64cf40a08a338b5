"""Decide which files in the state and cache folders torchrepro made. `gc` removes no others.

TORCHREPRO_HOME may be a disk that holds much else, so a place proves nothing. A file needs our place and the exact name
that we give it. Where someone else might choose that name too, it also needs our content. A link is never ours.

A new kind of file in either folder needs a row in `_IN_CACHE` or `_IN_STATE`, or `gc` never frees it.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchrepro.engine.network import CA_FILE
from torchrepro.model.changes import CHANGES_FILE
from torchrepro.model.record import RUN_ID_PATTERN
from torchrepro.model.run import Run
from torchrepro.model.usage import USAGE_FILE
from torchrepro.util.state import MARK, Home

TRASH = ".trash-"  # With eight hex digits, it is what an interrupted `gc` was removing.
_KEY = "[0-9a-f]{16}"
_RANDOM = "[a-z0-9_]{8}"  # As tempfile names a folder.
_REPORT = r"report\.html|summary\.md|junit\.xml|upstream-[0-9a-f]{12}\.md"
_RESULTS = (
    "fetched.json",
    "results.jsonl",
    CHANGES_FILE,
    "packages.json",
    USAGE_FILE,
    "cut-off.json",
    "bisect.md",
    "bisect.json",
    "bisect.html",
)
_TREE = ("cache", "tree", "source", "out", "packages")  # `cache` first, as its state says that the rest is usable.


@dataclass(frozen=True)
class Entry:
    """One thing that `gc` can remove, such as a run or a build tree."""

    path: Path
    parts: tuple[Path, ...]  # Our files and whole folders in it, in the order of removal.


def _children(folder: Path, pattern: str) -> list[Path]:
    with suppress(OSError):
        return sorted(path for path in folder.iterdir() if re.fullmatch(pattern, path.name) and not path.is_symlink())
    return []


def _inside(folder: Path, names: Iterable[str]) -> list[Path]:
    paths = () if folder.is_symlink() else (folder / name for name in names)
    return [path for path in paths if path.exists() and not path.is_symlink()]


def _has(*names: str) -> Callable[[Path], bool]:
    return lambda folder: all((folder / name).exists() for name in names)


def _begins_with(pattern: bytes) -> Callable[[Path], bool]:
    def check(path: Path) -> bool:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return bool(re.match(pattern, file.read(4096), re.DOTALL))

    return check


def _was_locked(path: Path) -> bool:
    return path.with_name(f"{path.name}.lock").exists()


def _holds_a_run(folder: Path) -> bool:
    records = (file for depth in range(4) for file in folder.glob("*/" * depth + "run.json"))
    return (folder / ".torchrepro-checksums.json").exists() or any(map(_begins_with(rb'{\s*"format":'), records))


def _is_clone(folder: Path) -> bool:
    return _was_locked(folder) and _has("objects")(folder)


def _is_build_tree(folder: Path) -> bool:
    return _was_locked(folder) and bool(_inside(folder, _TREE))


def _is_job(folder: Path) -> bool:
    return _has("pid")(folder) or _has("request.json")(folder)


# Each row: a folder, the names that we give in it, and the proof that one is ours.
_Kind = tuple[str, str, Callable[[Path], bool]]
_IN_CACHE: tuple[_Kind, ...] = (
    ("builds", ".+", _has(MARK)),
    ("builds", ".+-(podman|host|untrusted)", _is_build_tree),
    ("ca", _KEY, _has(CA_FILE, "wgetrc")),
    ("contents", "[0-9a-f]{64}", _begins_with(rb'{"tests":\[')),
    ("contents", "[0-9a-f]{64}-(files|packages|tags|exported)", Path.is_file),
    ("fetched", rf"zip-[0-9a-f]{{24}}|artifact-.+-\d+|(run|plan)-.+-{RUN_ID_PATTERN}.*", _holds_a_run),
    ("fetched", rf"\.unpacking-{_RANDOM}|\.(zip|artifact|run|plan)-.+\.[0-9a-f]{{8}}", Path.is_dir),
    ("history", r".+\.sqlite", _begins_with(rb"SQLite format 3.*CREATE TABLE names \(category TEXT, first INTEGER")),
    ("index", rf"runs-\d|stat-{_KEY}|summary-\d+-(full|python)-{_KEY}|facts-\d+-(full|python)\.sqlite", Path.is_file),
    ("merged", r"[0-9a-f]{24}|\.[0-9a-f]{24}\.[0-9a-f]{8}", _holds_a_run),
    ("mirrors", f"{_KEY}(-shallow|-whole)?", _is_clone),
    ("packages", r"[0-9a-f]{64}|\.draft-torchrepro-.+", _has(MARK)),
    ("packages", "name-[0-9a-f]{64}", _begins_with(rb"[0-9a-f]{64}\Z")),
    ("projects", _KEY, _has(MARK)),
    ("remote", _KEY, _has(".torchrepro-manifest.json")),
    ("remote", rf"\.draft-{_RANDOM}", _was_locked),
    ("shelf", "[0-9a-f]+", _has(MARK)),
    ("suites", ".+", _has(MARK)),
    ("suites", "iree-models-(own|untrusted)", Path.is_dir),  # Earlier releases left no mark.
    ("uv", "cache|python", _has(MARK)),
)
_IN_STATE: tuple[_Kind, ...] = (
    ("attachments", rf"{_KEY}-\d+\.json", _begins_with(rb'{"job":')),
    ("remote-jobs", RUN_ID_PATTERN, _is_job),
    ("reports", RUN_ID_PATTERN, Path.is_dir),
    ("slurm", _KEY, _has(MARK)),
    # Runs on their way from another host.
    ("runs", rf"\.trash-{RUN_ID_PATTERN}", Path.is_dir),
    ("runs", rf"\.trash-{_RANDOM}", lambda folder: bool(_children(folder / "runs", RUN_ID_PATTERN))),
)


def _folders(home: Home) -> Iterator[tuple[Path, str, Callable[[Path], bool]]]:
    for top, kinds in ((home.cache, _IN_CACHE), (home.state, _IN_STATE)):
        for folder, pattern, is_ours in kinds:
            yield top / folder, pattern, is_ours


def trash(home: Home) -> list[Path]:
    """List what an interrupted `gc` left half removed."""
    folders = dict.fromkeys(folder for folder, _, _ in _folders(home))
    return [path for folder in folders for path in _children(folder, rf"\{TRASH}[0-9a-f]{{8}}")]


def caches(home: Home) -> list[Entry]:
    """List what can be made or fetched again."""
    found: dict[Path, list[Path]] = {}
    for folder, pattern, is_ours in _folders(home):
        for path in _children(folder, pattern):
            with suppress(OSError):  # It is closed to us, or has just gone.
                if is_ours(path):
                    found[path] = _parts(path)
    return [Entry(path, tuple(parts)) for path, parts in found.items() if parts]


def _parts(path: Path) -> list[Path]:
    if path.parent.name == "reports":
        return _report_files(path)
    if path.parent.name == "builds" and not (path / MARK).exists():
        return _inside(path, _TREE)
    return [path]


def _report_files(folder: Path) -> list[Path]:
    return [] if folder.is_symlink() else [path for path in _children(folder, _REPORT) if path.is_file()]


def answers(home: Home) -> list[Entry]:
    """List the stored answers of `bisect` and `investigate`."""
    is_ours = _begins_with(rb'{\s*"format":.*"run":')
    files = _children(home.state / "answers", rf"{RUN_ID_PATTERN}(-foreign)?\.json")
    return [Entry(file, (*_inside(file.parent, [f"{file.stem}.jsonl"]), file)) for file in files if is_ours(file)]


def logs_of(run: Run, even_if_cut_off: bool = False) -> list[Path]:
    """List a run's logs, reports and rendered report.

    A test step that was cut off keeps its own, unless `even_if_cut_off`: nothing else names what failed before the cut.
    """
    steps = run.record.steps
    done = [at for at, step in enumerate(steps) if even_if_cut_off or step.kind != "tests" or step.is_finished]
    return [
        *_inside(run.path / "logs", (run.log(index).name for index in done)),
        *_inside(run.path / "reports", (run.reports(index).name for index in done)),
        *_report_files(run.path / "report"),
    ]


def results_of(run: Run) -> list[Path]:
    """List a run's record, results and inputs. The record is last, because it proves that the rest is ours."""
    return [*_inside(run.inputs, run.record.inputs), *_inside(run.path, (*_RESULTS, "run.json"))]

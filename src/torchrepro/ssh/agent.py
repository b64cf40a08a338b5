"""Answer requests on the other host, for as long as one ssh connection lasts.

This file is the first thing sent, and runs before anything is installed, so it imports only the standard library.
A tree is a folder of files that never changes, named by its content. A job is a process that outlives the connection.
A frame is two lengths, a JSON message and some bytes, of which the last two are compressed.
"""

import hashlib
import importlib
import json
import os
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any

GREETING = b"torchrepro agent\n"
STREAMS = ("stdout", "stderr")
# By path: a file's SHA-256, with x in front if it may be executed; "/" for a folder; or ">" and a link's target.
Manifest = dict[str, str]

_HEADER = struct.Struct("!II")
_CHUNK = 2**20
_MANIFEST = ".torchrepro-manifest.json"
_POLL_SECONDS = 0.25


def write_frame(stream: IO[bytes], message: Any, data: bytes = b"") -> None:
    parts = [zlib.compress(part, 1) for part in (json.dumps(message).encode(), data)]
    stream.write(_HEADER.pack(*map(len, parts)) + b"".join(parts))
    stream.flush()


def read_frame(stream: IO[bytes]) -> tuple[Any, bytes]:
    def exactly(size: int) -> bytes:
        if len(content := stream.read(size)) < size:
            raise EOFError
        return content

    message, data = (zlib.decompress(exactly(size)) for size in _HEADER.unpack(exactly(_HEADER.size)))
    return json.loads(message), data


def send_files(stream: IO[bytes], files: Iterable[tuple[str, Path | bytes]]) -> None:
    for name, source in files:
        if isinstance(source, bytes):
            write_frame(stream, name, source)
            continue
        with source.open("rb") as file:
            write_frame(stream, name, file.read(_CHUNK))
            while data := file.read(_CHUNK):
                write_frame(stream, name, data)
    write_frame(stream, None)


def receive_files(stream: IO[bytes], folder: Path) -> None:
    """Receive files into an empty folder, and never outside it."""
    while (frame := read_frame(stream))[0] is not None:
        path = (folder / frame[0]).resolve()
        if not path.is_relative_to(folder.resolve()):
            raise ValueError(f"{frame[0]!r} leads out of its folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(frame[1])


def has_content(entry: str) -> bool:
    """Whether a manifest's entry is a file, and not a folder or a link."""
    return entry[0] not in "/>"


def home_folders() -> tuple[Path, Path]:
    """Return the state folder and the cache folder, where torchrepro has them on Linux."""
    if chosen := os.environ.get("TORCHREPRO_HOME"):
        root = Path(chosen).expanduser().resolve()
        return root, root / "cache"
    defaults = {"XDG_STATE_HOME": "~/.local/state", "XDG_CACHE_HOME": "~/.cache"}
    state, cache = (os.environ.get(name, "").strip() or default for name, default in defaults.items())
    return Path(state, "torchrepro").expanduser(), Path(cache, "torchrepro").expanduser()


def _lock(path: Path, exclusive: bool) -> IO[bytes] | None:
    """Take the lock that `gc` respects. Return None if an exclusive one is not to be had at once."""
    import fcntl

    file = path.with_name(f"{path.name}.lock").open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
    except BlockingIOError:
        file.close()
        return None
    return file


def _write(path: Path, content: object) -> None:
    draft = path.with_name(f".{path.name}")
    draft.write_text(json.dumps(content))
    draft.replace(path)


def _read(path: Path) -> Any:
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return None


def _files_in(folder: Path) -> Iterator[Path]:
    paths = [folder] if folder.is_file() else (Path(root, name) for root, _, names in os.walk(folder) for name in names)
    return (path for path in paths if path.is_file() and not path.is_symlink())


class Agent:
    """The requests that the user's machine can make. Each public method is one."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader, self._writer = reader, writer
        self._state, cache = home_folders()
        self._trees, self._jobs = cache / "remote", self._state / "remote-jobs"
        self._held: list[object] = []

    def describe(self) -> dict[str, Any]:
        """Make our folders, and return the facts of this host."""
        import pwd

        for folder in (self._trees, self._jobs):
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        has_systemd, user = Path("/run/systemd/system").is_dir(), pwd.getpwuid(os.getuid()).pw_name
        libc = ""
        with suppress(ValueError, OSError):
            libc = os.confstr("CS_GNU_LIBC_VERSION") or ""
        return {
            "python": "{}.{}".format(*sys.version_info),
            "machine": os.uname().machine,
            "libc": libc,
            "home": str(Path.home()),
            "runs": str(self._state / "runs"),
            "trees": str(self._trees),
            "jobs": str(self._jobs),
            "ends_with_login": has_systemd and user != "root" and not Path("/var/lib/systemd/linger", user).exists(),
        }

    def missing_trees(self, names: list[str]) -> list[str]:
        """Return the trees that this host lacks, and keep `gc` from removing the others."""
        self._held += [_lock(self._trees / name, exclusive=False) for name in names]
        present = [name for name in names if (self._trees / name / _MANIFEST).exists()]
        for name in present:
            os.utime(self._trees / name)  # `gc` takes that for its last use.
        return [name for name in names if name not in present]

    def missing_runs(self, ids: list[str]) -> list[str]:
        return [name for name in ids if not (self._state / "runs" / name / "run.json").exists()]

    def make_tree(self, name: str, manifest: Manifest) -> None:
        """Make a tree: reply with the contents that no other tree has, and then receive those."""
        with tempfile.TemporaryDirectory(dir=self._trees, prefix=".draft-") as scratch:
            self._held.append(_lock(Path(scratch), exclusive=False))
            contents, draft = Path(scratch, "contents"), Path(scratch, "tree")
            for folder in (contents, draft):
                folder.mkdir()
            needed = self._reuse(set(filter(has_content, manifest.values())), contents)
            write_frame(self._writer, {"value": sorted(needed)})
            receive_files(self._reader, contents)
            for path, entry in manifest.items():
                (draft / path).parent.mkdir(parents=True, exist_ok=True)
                if entry == "/":
                    (draft / path).mkdir(exist_ok=True)
                elif not has_content(entry):
                    (draft / path).symlink_to(entry[1:])
                elif entry in needed and not _is_intact(contents / entry, entry):
                    raise ValueError(f"{PurePosixPath(path).name} changed while it was being sent")
                else:
                    (contents / entry).chmod(0o755 if entry[0] == "x" else 0o644)
                    _link(contents / entry, draft / path)
            _write(draft / _MANIFEST, manifest)
            try:
                draft.rename(self._trees / name)
            except OSError:
                if not (self._trees / name / _MANIFEST).exists():  # Else another connection was quicker.
                    raise
        Path(f"{scratch}.lock").unlink()

    def _reuse(self, needed: set[str], contents: Path) -> set[str]:
        """Link the contents that other trees have, and return those that are still needed."""
        for listing in self._trees.glob(f"*/{_MANIFEST}"):
            for path, entry in (_read(listing) or {}).items():
                if entry in needed and _is_intact(listing.parent / path, entry):
                    _link(listing.parent / path, contents / entry)
                    needed.remove(entry)
        return needed

    def start(self, job: str, request: dict[str, Any], is_attended: bool) -> list[str]:
        """Start a job, and return its command. An attended one is started by a second connection, with a terminal."""
        folder = self._jobs / job
        folder.mkdir(mode=0o700)
        _write(folder / "request.json", request)
        source = self._trees / request["trees"][0] / "src/torchrepro/ssh/agent.py"
        argv = [sys.executable, "-I", "-S", str(source), str(folder)]
        if is_attended:
            return argv
        with (folder / "stdout").open("ab") as stdout, (folder / "stderr").open("ab") as stderr:
            errors = stdout if request["screen"]["is_one_stream"] else stderr
            child = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=stdout, stderr=errors, start_new_session=True
            )
        while not (folder / "pid").exists() and child.poll() is None:
            time.sleep(0.005)
        return argv

    def _is_running(self, job: str) -> bool:
        if not (self._jobs / job / "pid").exists():
            return False
        if lock := _lock(self._jobs / job, exclusive=True):
            lock.close()
        return lock is None

    def find(self, job: str) -> list[int] | None:
        """Return how much a job has written to each stream, or None if it never started or has been removed."""
        folder = self._jobs / job
        return [(folder / name).stat().st_size for name in STREAMS] if (folder / "pid").exists() else None

    def poll(self, job: str, offsets: list[int], answered: int, has_ended: bool | None) -> dict[str, Any]:
        """Wait a moment for a job's output, its question or its end. `has_ended` is given for an attended job."""
        folder, deadline = self._jobs / job, time.monotonic() + _POLL_SECONDS
        while True:
            is_over = not self._is_running(job) and has_ended is not False
            output = [_tail(folder / name, offset) for name, offset in zip(STREAMS, offsets, strict=True)]
            question = _read(folder / f"question-{answered}.json")
            if any(output) or question or is_over or time.monotonic() > deadline:
                return {"output": output, "question": question, "is_over": is_over and not (any(output) or question)}
            time.sleep(0.01)

    def answer(self, job: str, number: int, answer: object) -> bool:
        """Store the answer to a job's question. The first answer stands, so return False if this one differs."""
        path = self._jobs / job / f"answer-{number}.json"
        if not path.exists():
            _write(path, answer)
        return bool(_read(path) == answer)

    def cancel(self, job: str, signal_name: str) -> None:
        if self._is_running(job):
            with suppress(ProcessLookupError):
                os.kill(_read(self._jobs / job / "pid"), signal.Signals[signal_name])

    def outcome(self, job: str) -> dict[str, Any]:
        """Return the job's outcome, and when the record of each of its runs was last written."""
        folder = self._jobs / job
        records = (self._state / "runs" / marker.name / "run.json" for marker in (folder / "runs").glob("*"))
        runs = {record.parent.name: record.stat().st_mtime_ns for record in records if record.exists()}
        return {"outcome": _read(folder / "outcome.json"), "runs": runs}

    def fetch(self, job: str, runs: list[str], answered: list[str]) -> None:
        """Send the folders of `runs`, the stored answers of `answered`, and the job's --output."""
        answers = (f"answers/{run}.{suffix}" for run in answered for suffix in ("json", "jsonl"))
        kept = [*(f"runs/{run}" for run in runs), *answers]
        places = [*((self._state, name) for name in kept), (self._jobs / job, "output")]
        files = [(str(path.relative_to(top)), path) for top, name in places for path in _files_in(top / name)]
        write_frame(self._writer, {"value": None})
        send_files(self._writer, [(name, path) for name, path in files if os.access(path, os.R_OK)])

    def forget(self, job: str) -> None:
        shutil.rmtree(self._jobs / job, ignore_errors=True)
        (self._jobs / f"{job}.lock").unlink(missing_ok=True)


def _is_intact(path: Path, entry: str) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == entry.removeprefix("x")
    return False


def _link(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # Some file systems have no hard links.
        shutil.copy(source, target)


def _tail(path: Path, offset: int) -> str:
    """Read a file from an offset, as one character for each byte, since JSON holds only text."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        return file.read(_CHUNK).decode("latin-1")
    return ""


def serve(reader: IO[bytes], writer: IO[bytes]) -> None:
    """Answer requests until the connection ends."""
    agent = Agent(reader, writer)
    writer.write(b"\n" + GREETING)  # After whatever the login scripts printed.
    writer.flush()
    with suppress(EOFError, BrokenPipeError):
        while True:
            (name, arguments), _ = read_frame(reader)
            try:
                write_frame(writer, {"value": getattr(agent, name)(*arguments)})
            except (OSError, ValueError) as error:
                write_frame(writer, {"error": str(error)})
                while reader.read(_CHUNK):  # The other end may be sending files, and reads the error only after them.
                    pass


def launch(job: Path) -> None:
    """Become the job's process."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})  # Until they cancel in good order.
    request = _read(job / "request.json")
    (job / "request.json").unlink()  # It may hold secrets.
    trees = [home_folders()[1] / "remote" / name for name in request["trees"]]
    locks = [_lock(path, exclusive=False) for path in (job, *trees)]
    _write(job / "pid", os.getpid())
    sys.path[:0] = [str(trees[0] / "src"), str(trees[1])]
    importlib.import_module(request["worker"]).work(job, request)
    del locks


if __name__ == "__main__":
    if sys.argv[1:]:
        launch(Path(sys.argv[1]))
    else:
        serve(sys.stdin.buffer, sys.stdout.buffer)

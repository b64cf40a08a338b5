"""Build a project in place against the image's torch, and install it with what its tests need.

What a build leaves is cached, for the same build inputs, the same binaries of torch, and the same Python files
among those that it read.

A project that does not build is a failure of the project, or of PyTorch, and not of the host. So the image is made all
the same, with a mark, and each check in it tries the build again and fails with its error.

As a program:  start COMMAND...  runs a check,  again  tries the build,  hook NAME FILE  calls the build backend.
"""

from __future__ import annotations

import email
import hashlib
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import installed
from layer_pip import Pip, name_of

UNBUILT = "unbuilt"
_UNTESTABLE = 125
_FOR_TESTS = {"test", "tests", "testing"}
_REQUIREMENTS = (
    "requirements[-_]test*.txt",
    "test*[-_]requirements.txt",
    "requirements/test.txt",
    "test*/requirements.txt",
)
_LIBRARY = re.compile(r".*\.(so(\.\d+)*|dylib|dll|pyd|a)")
_EXTRA = re.compile(r"""extra\s*==\s*["']([^"']*)["']""")
_LEGACY = {"requires": ["setuptools", "wheel"], "build-backend": "setuptools.build_meta:__legacy__"}


class DoesNotBuild(Exception):
    """Its one argument is the build's output."""


def pyproject(suite: Path) -> dict[str, Any]:
    toml = importlib.import_module("tomllib" if sys.version_info >= (3, 11) else "pip._vendor.tomli")
    file = suite / "pyproject.toml"
    try:
        return dict(toml.loads(file.read_text(encoding="utf-8-sig"))) if file.is_file() else {}
    except ValueError as error:
        raise DoesNotBuild(f"error: pyproject.toml: {error}") from None


def is_installable(suite: Path) -> bool:
    """A folder of scripts may have a pyproject.toml only for its tools' settings."""
    return (suite / "setup.py").is_file() or bool({"project", "build-system"} & pyproject(suite).keys())


def call_hook(name: str, answer: Path) -> None:
    """As PEP 517 and 660 describe it. Runs in a process of its own."""
    system = {**_LEGACY, **pyproject(Path.cwd()).get("build-system", {})}
    sys.path[:1] = [str(Path(path).resolve()) for path in system.get("backend-path", ())]
    module, _, inner = system["build-backend"].partition(":")
    backend = importlib.import_module(module)
    for part in filter(None, inner.split(".")):
        backend = getattr(backend, part)
    kind = "editable" if hasattr(backend, "build_editable") else "wheel"
    if name == "build":
        result = [getattr(backend, f"build_{kind}")(str(answer.parent)), kind]
    else:
        result = getattr(backend, f"get_requires_for_build_{kind}", list)()
    answer.write_text(json.dumps(result))


def hook(name: str, suite: Path, out: Path, env: dict[str, str]) -> list[str]:
    # The sources come without git's files, from which these tools would read the version.
    pretend = {} if (suite / "PKG-INFO").exists() else {"SETUPTOOLS_SCM_PRETEND_VERSION": "0.0.0+torchrepro"}
    command = [sys.executable, "-B", __file__, "hook", name, str(out / "answer.json")]
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, cwd=suite, env={**pretend, **env}, check=False, **streams)
    if done.returncode:
        raise DoesNotBuild(done.stdout.decode(errors="replace"))
    return list(json.loads((out / "answer.json").read_text()))


def without_torch(requirements: list[str]) -> list[str]:
    """Whichever torch the project asks for, it gets the one under test."""
    return [line for line in requirements if name_of(line) != "torch"]


def lines_of(file: Path, suite: Path) -> list[str]:
    """The requirements of a file and of those that it includes. Its other options may lead to another torch."""
    found = []
    for raw in file.read_text(encoding="utf-8-sig").replace("\\\n", " ").splitlines():
        line = re.sub(r"(\A|\s)(#|--hash).*", "", raw).strip()
        if included := re.fullmatch(r"(?:-r|--requirement)[\s=]*(.+)", line):
            found += lines_of(file.parent / included[1], suite)
        elif name_of(line):
            found.append(line)
    return found


def group(groups: dict[str, list[Any]], name: str) -> list[str]:
    """One of PEP 735's dependency groups."""
    entries = groups.get(name, ())
    return [
        line for one in entries for line in ([one] if isinstance(one, str) else group(groups, one["include-group"]))
    ]


def for_tests(suite: Path) -> list[str]:
    files = [file for pattern in _REQUIREMENTS for file in sorted(suite.glob(pattern))]
    files += [] if is_installable(suite) else suite.glob("requirements.txt")
    groups = pyproject(suite).get("dependency-groups", {})
    grouped = [line for name in sorted(_FOR_TESTS) for line in group(groups, name)]
    return [*grouped, *(line for file in files for line in lines_of(file, suite))]


def dependencies(wheel: Path, listed: list[str]) -> list[str]:
    """Those of the wheel, of its extras for tests and of `listed`, less the project itself."""
    with zipfile.ZipFile(wheel) as archive:
        (file,) = (name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        metadata = email.message_from_bytes(archive.read(file))
    own, lines, extras = name_of(metadata["Name"]), [*metadata.get_all("Requires-Dist", ()), *listed], set(_FOR_TESTS)
    if own == "torch":
        sys.exit("This project is torch itself. To test edits of PyTorch, use --src.")
    for _ in lines:  # An extra may ask for others of the project's own.
        wanted = [line for line in lines if not _EXTRA.search(line) or extras & set(map(name_of, _EXTRA.findall(line)))]
        brackets = (re.match(r"[^[;]*\[(.*?)]", line) for line in wanted if name_of(line) == own)
        extras |= {name_of(extra) for found in brackets if found for extra in found[1].split(",")}

    def as_marker(extra: re.Match[str]) -> str:
        return f'python_version {">" if name_of(extra[1]) in extras else "<"} "0"'

    return [_EXTRA.sub(as_marker, line) for line in lines if name_of(line) != own]


def binaries() -> str:
    """Hash what an extension is compiled and linked against."""
    torch, total = installed.torch_folder(), hashlib.sha256()
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    total.update(subprocess.run([compiler, "--version"], capture_output=True, check=False).stdout if compiler else b"")
    total.update(repr((sys.version, installed.packages().get("pip:numpy"))).encode())
    for path in sorted(path for path in torch.rglob("*") if _LIBRARY.fullmatch(path.name) or "include" in path.parts):
        if path.is_file() and path.suffix not in (".py", ".pyc"):
            total.update(os.fsencode(path.relative_to(torch)))
            with path.open("rb") as file:
                while block := file.read(2**20):
                    total.update(block)
    return total.hexdigest()[:16]


def stamps(suite: Path) -> dict[Path, int]:
    files = (path for path in suite.rglob("*") if not path.is_dir() and path.suffix not in (".pyc", ".o"))
    return {path.relative_to(suite): path.lstat().st_mtime_ns for path in files}


@contextmanager
def noting_reads(suite: Path) -> Iterator[list[str]]:
    """List the Python files that any program reads meanwhile, by their access times. With no such times, list all."""
    files = [path for path in suite.rglob("*.py") if path.is_file()]
    read: list[str] = []
    with tempfile.NamedTemporaryFile(dir=suite.parent) as trial:
        os.write(trial.fileno(), b"x")
        for path in (Path(trial.name), *files):
            os.utime(path, ns=(0, path.stat().st_mtime_ns))
        has_times = os.name == "posix" and Path(trial.name).read_bytes() and Path(trial.name).stat().st_atime_ns
    yield read
    is_read = (path for path in files if not (has_times and path.exists()) or path.stat().st_atime_ns)
    read += (path.relative_to(suite).as_posix() for path in is_read)


def hash_of(sources: Path, names: list[str]) -> str:
    contents = [(sources / name).read_bytes() if (sources / name).is_file() else None for name in names]
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:16]


def fits(made: Path, sources: Path) -> bool:
    """Whether a build still holds for these sources. It may have read any module, such as one that generates code."""
    note = json.loads((made / "note.json").read_text())
    return bool(note["kind"] == "editable" and note["hash"] == hash_of(sources, note["read"]))


def build(suite: Path, kept: Path, env: dict[str, str], cache: Path, read_before: list[str]) -> str:
    """Leave the wheel and a note about it in made/, and the build's other files in the sources. Says how it did."""
    made, key = kept / "made", binaries() if cache.is_dir() else ""
    for entry in (entry for entry in cache.glob(f"{key}-*") if key and fits(entry / "made", kept / "suite")):
        shutil.copytree(entry / "made", made, dirs_exist_ok=True)
        shutil.copytree(entry / "files", suite, symlinks=True, dirs_exist_ok=True)
        return "cached"
    before = stamps(suite)
    with noting_reads(suite) as read:
        wheel, kind = hook("build", suite, made, env)
    read = sorted({*read, *read_before})
    note = {"wheel": wheel, "kind": kind, "at": str(suite), "read": read, "hash": hash_of(kept / "suite", read)}
    (made / "note.json").write_text(json.dumps(note))
    written = [path for path, stamp in stamps(suite).items() if before.get(path) != stamp]
    with zipfile.ZipFile(made / wheel) as archive:
        is_compiled = any(map(_LIBRARY.fullmatch, [*map(str, written), *archive.namelist()]))
    if is_compiled and kind == "editable":
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            draft = Path(folder, "draft")
            shutil.copytree(made, draft / "made")
            (draft / "files").mkdir()
            for path in written:
                (draft / "files" / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(suite / path, draft / "files" / path, follow_symlinks=False)
            with suppress(OSError):  # Another build of the same may have been quicker.
                draft.rename(cache / f"{key or binaries()}-{note['hash']}")
    return "compiled" if is_compiled else "built"


def put(made: Path, suite: Path, pip: Pip) -> None:
    """Install the wheel. It leads to the sources, which the host engine has in another place in each image."""
    note = json.loads((made / "note.json").read_text())
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(made / note["wheel"]) as old:
        with zipfile.ZipFile(Path(folder, note["wheel"]), "w") as new:
            for entry in old.infolist():
                content, is_text = old.read(entry), entry.filename.endswith((".pth", ".py"))
                new.writestr(
                    entry, content.replace(os.fsencode(note["at"]), os.fsencode(suite)) if is_text else content
                )
        pip.put(str(Path(folder, note["wheel"])))


def install(suite: Path, kept: Path, pip: Pip, wanted: list[str], cache: Path) -> str:
    """Install the project and `wanted`, or else only `wanted` and the mark. Returns a word for how it went."""
    made = kept / "made"
    shutil.rmtree(made, ignore_errors=True)
    made.mkdir()
    (kept / UNBUILT).unlink(missing_ok=True)
    try:
        if not is_installable(suite):
            pip.install(without_torch([*for_tests(suite), *wanted]))
            return "built"
        pip.install(without_torch(pyproject(suite).get("build-system", _LEGACY).get("requires", [])))
        with noting_reads(suite) as read:
            more = hook("requires", suite, made, pip.env)
        pip.install(without_torch(more))
        how = build(suite, kept, pip.env, cache, read)
    except DoesNotBuild:
        (kept / UNBUILT).touch()
        pip.install(wanted)
        return UNBUILT
    wheel = made / json.loads((made / "note.json").read_text())["wheel"]
    pip.install(without_torch(dependencies(wheel, [*for_tests(suite), *wanted])))
    put(made, suite, pip)
    return how


def follow_edits(suite: Path, kept: Path, pip: Pip) -> bool:
    """Have the installed project use its sources as they are now. False if that takes another build."""
    made = kept / "made"
    if (kept / UNBUILT).exists():
        return False
    if not (made / "note.json").exists():  # It is no package.
        return True
    if not fits(made, kept / "suite"):
        return False
    if json.loads((made / "note.json").read_text())["at"] != str(suite):
        put(made, suite, pip)
    return True


def again(suite: Path) -> int:
    """Try the build that failed once more, so that no blame rests on one compile. Its error is the last line."""
    try:
        with tempfile.TemporaryDirectory() as out:
            hook("build", suite, Path(out), dict(os.environ))
    except DoesNotBuild as failure:
        output = str(failure).replace(f"{suite}/", "").replace(f"{installed.torch_folder().parent}/", "").strip()
        errors = re.findall(r"(?m)^\S+: (?:fatal )?error: .*", output) or output.splitlines()[-1:]
        print(f"{output}\nRuntimeError: The project does not build: {''.join(errors[:1])}")
        return 1
    print("The project did not build when this image was made, and builds now. Run the command again.")
    return _UNTESTABLE


def main(action: str, *arguments: str) -> None:
    kept = Path(__file__).parent.parent  # The host engine has a link on the way, which must not be followed.
    if action == "hook":
        call_hook(arguments[0], Path(arguments[1]))
    elif (kept / UNBUILT).exists():
        sys.exit(again(kept.parent.parent / "suite"))
    elif action == "start":
        import with_files

        with_files.start(*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])

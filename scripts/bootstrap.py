"""Set up the checkout's pinned environment, and enter it.

This runs before anything is installed, on RHEL 9's Python 3.9 too, so it uses only the standard library.
Every call pays for its imports, so those that only set-up needs come late.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENV = ROOT / ".nox" / "env"
BIN = ENV / ("Scripts" if sys.platform == "win32" else "bin")
PYTHON = BIN / ("python.exe" if sys.platform == "win32" else "python")
CONSTRAINTS = ROOT / "constraints.txt"
PYPROJECT = ROOT / "pyproject.toml"
# Each is written last, so an interrupted set-up never passes for a finished one.
STAMP = ENV / "made-from"
DEV_STAMP = ENV / "has-dev-group"

NO_PYTHON = """torchrepro needs Python 3.11 or newer, with its venv module, and found none on PATH. Install one:
  RHEL 9:          sudo dnf install python3.12
  Debian, Ubuntu:  sudo apt-get install python3-venv
  Windows:         winget install Python.Python.3.12"""


class SetupError(Exception):
    """The environment cannot be made."""


def become(tool: str, args: Sequence[str]) -> None:
    """Replace this process with one of the pinned environment's tools."""
    ensure()
    if sys.platform == "win32":  # There exec starts a new process, and this one would end at once with code 0.
        import signal
        import subprocess

        signal.signal(signal.SIGINT, lambda *_: None)  # The child gets Ctrl-C too, and cleans up.
        sys.exit(subprocess.call([str(BIN / tool), *args]))
    os.execv(BIN / tool, [str(BIN / tool), *args])


def enter(tool: str) -> None:
    """Start this nox or invoke call again in the pinned environment, unless it can do its work where it is."""
    if Path(sys.prefix).resolve() != ENV.resolve() and not has_this_checkout():
        os.chdir(invoked_from())
        become(tool, sys.argv[1:])


def enter_script() -> None:
    """Start a script of this folder again in the pinned environment, unless it can do its work where it is."""
    if Path(sys.prefix).resolve() != ENV.resolve() and not has_this_checkout():
        become("python", sys.argv)


def has_this_checkout() -> bool:
    """Whether this interpreter has torchrepro's dependencies, and imports torchrepro itself from this checkout."""
    if sys.version_info < (3, 11):
        return False
    import importlib.metadata
    import importlib.util
    import re
    import tomllib

    spec = importlib.util.find_spec("torchrepro")
    if not (spec and spec.origin and Path(spec.origin).resolve().is_relative_to(ROOT / "src")):
        return False
    try:
        for requirement in tomllib.loads(PYPROJECT.read_text("utf-8"))["project"]["dependencies"]:
            importlib.metadata.distribution(re.split(r"[^\w.-]", requirement)[0])
    except importlib.metadata.PackageNotFoundError:
        return False
    return True


def ensure() -> None:
    """Make the environment, unless it was already made from these pins, for this place."""
    recipe = b"\0".join([bytes(ROOT), CONSTRAINTS.read_bytes(), PYPROJECT.read_bytes()])

    def is_current() -> bool:
        try:
            # bin/python is a link, which dangles once the system's Python is removed.
            return STAMP.read_bytes() == recipe and PYTHON.exists()
        except OSError:
            return False

    if is_current():
        return
    with _setting_up() as run:
        if is_current():  # Another caller made it while we waited.
            return
        python = find_python()
        print(f"Setting up {ENV} with {python}", file=sys.stderr)
        STAMP.unlink(missing_ok=True)
        run([python, "-m", "venv", "--clear", str(ENV)])
        run(_pip_install("--editable", str(ROOT)))
        STAMP.write_bytes(recipe)


def ensure_dev_group() -> None:
    """Add the tools that the repository's checks need. Sessions call this, so Python is 3.11 or newer."""
    import tomllib

    ensure()
    with _setting_up() as run:
        if not DEV_STAMP.exists():
            print(f"Adding the development tools to {ENV}", file=sys.stderr)
            # The pip that comes with Python 3.11 and 3.12 has no --group.
            run(_pip_install(*tomllib.loads(PYPROJECT.read_text("utf-8"))["dependency-groups"]["dev"]))
            DEV_STAMP.touch()


def find_python() -> str:
    """Return an interpreter that can make the environment, preferring the one that runs us."""
    import shutil
    import subprocess

    # Names prove nothing: pyenv has shims for versions that are not active, and Debian ships venv apart.
    probe = "import ensurepip, sys; sys.exit(sys.version_info < (3, 11))"
    ours = os.path.realpath(sys.executable)  # Not the link in the environment, which is about to be cleared.
    for name in (ours, "python3", *(f"python3.{minor}" for minor in range(11, 20))):
        python = shutil.which(name)
        if python and subprocess.run([python, "-I", "-c", probe], capture_output=True).returncode == 0:
            return python
    raise SetupError(NO_PYTHON)


def _pip_install(*what: str) -> list[str]:
    return [str(PYTHON), "-I", "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *what]


def _lock(file: int) -> list[int]:
    """Wait for the lock. Children get what this returns, so a pip that outlives its parent still keeps others out."""
    if sys.platform == "win32":
        import errno
        import msvcrt

        while True:
            try:
                msvcrt.locking(file, msvcrt.LK_LOCK, 1)
                return []
            except OSError as error:
                if error.errno != errno.EDEADLOCK:  # Which is how it gives up after ten seconds.
                    raise
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX)
        return [file]


@contextmanager
def _setting_up() -> Iterator[Callable[[list[str]], object]]:
    """Hold the environment's lock, lend a way to run set-up commands, and turn failure into an exit code."""
    import subprocess

    # Variables reach the build backend's own environment, which --constraint does not. A URI survives spaces.
    pins = {
        name: f"{os.environ.get(name, '')} {CONSTRAINTS.as_uri()}".strip()
        for name in ("PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT")
    }
    try:
        ENV.parent.mkdir(exist_ok=True)
        with ENV.with_suffix(".lock").open("w") as lock:
            inherited = _lock(lock.fileno())
            yield lambda argv: subprocess.run(
                argv,
                check=True,
                env={**os.environ, **pins},
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=inherited,
            )
    except (SetupError, OSError, subprocess.CalledProcessError) as error:
        print(f"Cannot set up {ENV}: {error}", file=sys.stderr)
        raise SystemExit(3) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def invoked_from() -> str:
    """Return the user's directory, for starting again there and for a relative --config-dir.

    nox leaves it before it loads a noxfile and tells only sessions where it was, and $PWD is stale when a program
    starts nox. So this looks in the frames of nox that are loading us.
    """
    import traceback

    for frame, _ in traceback.walk_stack(None):
        if directory := getattr(frame.f_locals.get("global_config"), "invoked_from", None):
            return str(directory)
    return str(Path.cwd())

"""Define the repository's own checks as nox sessions. Their Python tools are the pinned environment's."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import nox
from nox.command import CommandFailed

import bootstrap

SHELL_SHEBANG = re.compile(rb"#!.*\b(ba|da)?sh\b")
LINUX_ONLY = (
    "benchmarks/",
    "docker/rhel/",
    "docker/scripts/torchrepro_forks.py",
    "docker/scripts/torchrepro_snapshot.py",
    "src/torchrepro/cli/slurm_worker.py",
    "src/torchrepro/cli/worker.py",
    "src/torchrepro/ssh/agent.py",
    "src/torchrepro/engine/claims.py",
    "src/torchrepro/engine/pod_changes.py",
)
# Silent, since a file that is left out is still read where another imports it.
AS_ON_WINDOWS = ("--platform=win32", "--cache-dir=.mypy_cache/win32", "--follow-imports=silent")
NO_ACTIONLINT = (
    "actionlint is not on PATH. Run .ci/prepare as root, or "
    "`micromamba create -p DIR -c conda-forge actionlint` and add DIR/bin to PATH."
)


def register() -> None:
    for check in (selftest, lint, acceptance, benchmark):
        nox.session(venv_backend="none", default=False)(check)


def selftest(session: nox.Session) -> None:
    """Run this repository's quick tests. --all adds the slow ones, and --coverage prints what they reach."""
    arguments = ["--numprocesses=auto", "--dist=loadgroup", *(word for word in session.posargs if word != "--coverage")]
    # The tests start Python thousands of times, and with this set each would compile its imports again.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    if "--coverage" not in session.posargs:
        _run(session, "pytest", *arguments)
        return
    _run(session, "coverage", "erase")
    _run(session, "coverage", "run", "--module", "pytest", *arguments)
    _run(session, "coverage", "combine", "--quiet")
    _run(session, "coverage", "report")


def lint(session: nox.Session) -> None:
    """Check style, types, shell scripts, the layer rule and the workflows."""
    commands = [
        ["ruff", "check"],
        ["ruff", "format", "--check"],
        ["mypy"],
        # The host engine's path.
        ["mypy", *AS_ON_WINDOWS, *(f"--exclude=^{path}" for path in LINUX_ONLY)],
        ["shellcheck", *shell_scripts(bootstrap.ROOT)],
        ["lint-imports", "--no-logo"],
        ["zizmor", "--offline", "-qq", "--strict-collection", ".github"],
    ]
    failed = []
    if actionlint := shutil.which("actionlint"):
        commands.append([actionlint])
    else:
        failed.append(NO_ACTIONLINT)
    for command in commands:
        try:
            _run(session, *command)
        except CommandFailed:
            failed.append(" ".join(command[:2]))
    if failed:
        session.error(", ".join(failed))


def acceptance(session: nox.Session) -> None:
    """Test against real PyTorch 2.6.0 in podman. With --compile, compile it. Other arguments go to pytest."""
    folder = "tests/acceptance/compiled" if "--compile" in session.posargs else "tests/acceptance"
    arguments = [argument for argument in session.posargs if argument != "--compile"]
    _run(session, "pytest", f"--override-ini=testpaths={folder}", "--all", *arguments)


def benchmark(session: nox.Session) -> None:
    """Measure this tool's overhead. Arguments go to the benchmarks."""
    _run(session, "python", "-m", "benchmarks", *session.posargs)


def shell_scripts(root: Path) -> list[str]:
    """Return the shell scripts that git does not ignore, found by suffix or by first line."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=root, text=True).split("\0")
    return sorted(
        name
        for name in names
        if (root / name).is_file() and (name.endswith(".sh") or SHELL_SHEBANG.match((root / name).read_bytes()))
    )


def _run(session: nox.Session, tool: str, *args: str) -> None:
    bootstrap.ensure_dev_group()
    path = f"{bootstrap.BIN}{os.pathsep}{os.environ['PATH']}"
    # An absolute `tool` stays as it is. actionlint finds our shellcheck on PATH.
    session.run(bootstrap.BIN / tool, *args, env={"PATH": path})

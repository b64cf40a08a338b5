"""Choose the Python for wheels, and get the image or the interpreter that has it."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
from packaging.specifiers import SpecifierSet

from torchrepro.config.loader import SCRIPTS
from torchrepro.engine.base import BARE, HostPython
from torchrepro.engine.packaged import PYTHON_LABEL, Packaged
from torchrepro.images.published.uv import find_python
from torchrepro.images.toolchain import python_toolchain
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.process import capture
from torchrepro.workspace.context import Context

OWN_PYTHON = f"3.{sys.version_info.minor}"
_MINORS = range(8, sys.version_info.minor + 8)


class NoPythonImage(InfraError):
    """The container engine cannot make the image that has a Python."""


class Described(msgspec.Struct, frozen=True):
    """What docker/scripts/host_python.py prints."""

    version: str
    sites: tuple[str, ...]
    scripts: str
    has_torch: bool
    digest: str

    @property
    def short(self) -> str:
        return ".".join(self.version.split(".")[:2])


def describe_python(context: Context, python: Path) -> Described:
    """Ask an interpreter of the host about itself, once for each invocation."""

    def ask() -> Described:
        done = capture([str(python), "-B", "-E", str(SCRIPTS / "host_python.py")], timeout=120, cwd=SCRIPTS)
        if done.code:
            raise UsageError(f"{python} does not work:\n{done.complaint}", "It has to be Python 3.8 or newer.")
        return msgspec.json.decode(done.text.rpartition("\n")[2], type=Described)

    return context.workspace.once(("python", python), ask)


def choose_python(context: Context, supports: Mapping[str, Callable[[str], bool]], wanted: str = "") -> str:
    """Choose an X.Y that all of some wheels support. `supports` has a test for each, by its name.

    `wanted` is the script's own requires-python. Ours comes first, then one that needs no download, then the newest.
    """
    lists = {name: [f"3.{minor}" for minor in _MINORS if test(f"3.{minor}")] for name, test in supports.items()}
    shared = [f"3.{minor}" for minor in reversed(_MINORS) if all(f"3.{minor}" in own for own in lists.values())]
    asked = context.options.python
    if asked in shared:
        return asked
    fitting = [] if asked else [python for python in shared if SpecifierSet(wanted).contains(f"{python}.99")]
    if not fitting:
        each = "; ".join(f"{name} is for {', '.join(pythons) or 'none here'}" for name, pythons in lists.items())
        cause = f"Python {asked} does not fit" if asked else f"No Python {f'{wanted} ' if wanted else ''}fits"
        if not shared:
            fix = "Name closer versions."
        elif asked:
            fix = f"Name another with --python, such as {shared[0]}."
        else:
            fix = "Name another version, or change the script's requires-python."
        raise UsageError(f"{cause}: {each}.", fix)
    if OWN_PYTHON in fitting:
        return OWN_PYTHON
    at_hand = () if context.engine.runs_images else (python for python in fitting if find_python(context, python))
    return next(iter(at_hand), fitting[0])


@dataclass(frozen=True)
class Base:
    """What a folder of packages is laid on."""

    below: Packaged
    python: str  # For `Installer`.
    digest: str  # It changes with anything below the packages.


def on_host(context: Context, executable: Path, with_its_packages: bool) -> Base:
    found = describe_python(context, executable)
    python = HostPython(str(executable))
    if with_its_packages:
        python = HostPython(str(executable), found.sites, found.scripts)
    digest = f"{executable} {found.digest if with_its_packages else found.version}"
    return Base(Packaged(BARE, {PYTHON_LABEL: found.short}, python=python), str(executable), digest)


def base_with(context: Context, python: str) -> Base:
    """Get a bare Python of this X.Y, which may take a download or a build."""
    if not context.engine.runs_images:
        executable = getattr(sys, "_base_executable", sys.executable) if python == OWN_PYTHON else None
        executable = executable or find_python(context, python, may_download=True)
        assert executable
        return on_host(context, Path(executable), with_its_packages=False)
    try:
        image = python_toolchain(context, python)
    except InfraError as error:
        raise NoPythonImage(
            error.cause, f"{error.fix}\nTo do without a container, add --engine host.".strip()
        ) from None
    return Base(Packaged(image.id, {PYTHON_LABEL: python}, dict(image.env)), python, image.id)

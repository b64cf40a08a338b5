"""Find out what an image holds, by running a script in it. The answer is cached by the image's id."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import msgspec

from torchrepro.engine.base import Image
from torchrepro.images.labels import TORCH_LABEL
from torchrepro.images.scripts import Script, run_script
from torchrepro.model.fields import Argument, EnvName
from torchrepro.model.plan import CHECKOUT
from torchrepro.util.cache import read_json
from torchrepro.util.errors import UsageError
from torchrepro.util.state import Home, write_atomically
from torchrepro.util.text import first_line
from torchrepro.workspace.agreement import Torch
from torchrepro.workspace.context import Context

T = TypeVar("T")

_DESCRIBE = Script(
    "describe.py",
    failure="{image} is not a usable PyTorch image",
    fix=f"It needs Python, torch, and the sources in {CHECKOUT}.",
    error=UsageError,
)
_DESCRIBE_TORCH = replace(_DESCRIBE, fix="It needs Python and torch.")
_HASH_FILES = replace(_DESCRIBE, file="hash_files.py")
_WHEEL_TAGS = Script("wheel_tags.py", failure="Cannot ask pip in the toolchain {image}", is_for_toolchain=True)
_LIST_PACKAGES = Script(
    "list_packages.py", failure="Cannot list the packages of the toolchain {image}", is_for_toolchain=True
)


class Contents(msgspec.Struct, frozen=True):
    """An image's test files, its torch, and its packages."""

    tests: frozenset[str]
    torch: Torch
    env: dict[EnvName, Argument]  # What a command needs to find the image's Python.
    packages: dict[str, str]
    python: str = ""

    @property
    def commit(self) -> str | None:
        return self.torch.commit


def fallbacks_among(packages: Mapping[str, str]) -> tuple[str, ...]:
    """Word a note for each substitute that the toolchain's build took, such as a release of Triton for a nightly."""
    names = (name for name in sorted(packages) if name.startswith("resolved:fallback."))
    return tuple(f"The toolchain fell back: {first_line(packages[name])}" for name in names)


def toolchain_fallbacks(context: Context, toolchain: Image) -> tuple[str, ...]:
    return fallbacks_among(_asked_once(context, toolchain, "packages", dict[str, str], _LIST_PACKAGES))


def wheel_tags(context: Context, toolchain: Image) -> list[str]:
    """List the tags of the wheels that the toolchain's Python can install, best first."""
    return _asked_once(context, toolchain, "tags", list[str], _WHEEL_TAGS)


def _asked_once(context: Context, image: Image, name: str, kind: type[T], script: Script, *arguments: str) -> T:
    memo = context.home.cache / "contents" / f"{image.id}-{name}"
    if (found := read_json(memo, kind)) is None:
        _, answer = run_script(context, image, script, *arguments)
        found = msgspec.json.decode(answer, type=kind)
        write_atomically(memo, answer.encode())
    return found


def _memo(home: Home, name: str) -> Path:
    return home.cache / "contents" / hashlib.sha256(name.encode()).hexdigest()


def remembered_contents(home: Home, name: str) -> Contents | None:
    """Return the cached contents of the image that last had this id or name, without asking the engine."""
    return read_json(_memo(home, name), Contents)


def inspect(context: Context, image: Image, ref: str) -> Contents:
    """Return an image's contents and cache them under its id and `ref`. It also keeps `gc` from the image."""
    context.lease.note_image(image.id)
    contents = remembered_contents(context.home, image.id) or _describe(context, image)
    for name in (image.id, ref):
        if remembered_contents(context.home, name) != contents:
            write_atomically(_memo(context.home, name), msgspec.json.encode(contents))
    return contents


def _describe(context: Context, image: Image) -> Contents:
    """Ask the image for its contents. discover_tests.py is the commit's code, so it must run in the container."""
    script, tests = (_DESCRIBE_TORCH, "optional") if TORCH_LABEL in image.labels else (_DESCRIBE, "required")
    _, answer = run_script(context, image, script, CHECKOUT, tests)
    try:
        return msgspec.json.decode(answer, type=Contents)
    except msgspec.DecodeError as error:
        raise UsageError(f"The image {image.id[:12]} gave no usable list of tests: {error}.") from None


def file_hashes(context: Context, image: Image, skipped: Collection[str]) -> dict[str, str]:
    """Return the SHA-256 of each file of the image's checkout, outside the folders that are named in `skipped`."""
    return _asked_once(context, image, "files", dict[str, str], _HASH_FILES, CHECKOUT, *sorted(skipped))

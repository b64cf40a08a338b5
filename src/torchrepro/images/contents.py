"""Learn what is in an image, once for each image."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from torchrepro.engine.base import Image
from torchrepro.images.scripts import Script, run_script
from torchrepro.model.fields import Argument, EnvName
from torchrepro.model.plan import CHECKOUT
from torchrepro.util.cache import read_json
from torchrepro.util.errors import UsageError
from torchrepro.util.state import Home, write_atomically
from torchrepro.util.text import first_line
from torchrepro.workspace.context import Context

_DESCRIBE = Script(
    "describe.py",
    failure="{image} is not a usable PyTorch image",
    fix=f"It needs Python, torch, and the sources in {CHECKOUT}.",
    error=UsageError,
)
_HASH_FILES = replace(_DESCRIBE, file="hash_files.py")
_LIST_PACKAGES = Script(
    "list_packages.py", failure="Cannot list the packages of the toolchain {image}", is_for_toolchain=True
)


class Contents(msgspec.Struct, frozen=True):
    tests: frozenset[str]
    commit: str | None
    env: dict[EnvName, Argument]  # What a command needs to find the image's Python.
    packages: dict[str, str]


def fallbacks_among(packages: Mapping[str, str]) -> tuple[str, ...]:
    """What the toolchain's build took in place of what its recipe asks for, as notes for a run."""
    names = (name for name in sorted(packages) if name.startswith("resolved:fallback."))
    return tuple(f"The toolchain fell back: {first_line(packages[name])}" for name in names)


def toolchain_fallbacks(context: Context, toolchain: Image) -> tuple[str, ...]:
    memo = context.home.cache / "contents" / f"{toolchain.id}-packages"
    if (packages := read_json(memo, dict[str, str])) is None:
        _, answer = run_script(context, toolchain, _LIST_PACKAGES)
        packages = msgspec.json.decode(answer, type=dict[str, str])
        write_atomically(memo, answer.encode())
    return fallbacks_among(packages)


def _memo(home: Home, name: str) -> Path:
    return home.cache / "contents" / hashlib.sha256(name.encode()).hexdigest()


def remembered_contents(home: Home, name: str) -> Contents | None:
    """Of the image that last had this id or name."""
    return read_json(_memo(home, name), Contents)


def inspect(context: Context, image: Image, ref: str) -> Contents:
    context.lease.note_image(image.id)
    contents = remembered_contents(context.home, image.id) or _describe(context, image)
    for name in (image.id, ref):
        if remembered_contents(context.home, name) != contents:
            write_atomically(_memo(context.home, name), msgspec.json.encode(contents))
    return contents


def _describe(context: Context, image: Image) -> Contents:
    """discover_tests.py is the commit's code, so it runs in the container."""
    _, answer = run_script(context, image, _DESCRIBE, CHECKOUT)
    try:
        return msgspec.json.decode(answer, type=Contents)
    except msgspec.DecodeError as error:
        raise UsageError(f"The image {image.id[:12]} gave no usable list of tests: {error}.") from None


def file_hashes(context: Context, image: Image, skipped: Collection[str]) -> dict[str, str]:
    """The SHA-256 of each file of the image's checkout, outside the folders that are named in `skipped`."""
    memo = context.home.cache / "contents" / f"{image.id}-files"
    if (hashes := read_json(memo, dict[str, str])) is None:
        _, answer = run_script(context, image, _HASH_FILES, CHECKOUT, *sorted(skipped))
        hashes = msgspec.json.decode(answer, type=dict[str, str])
        write_atomically(memo, answer.encode())
    return hashes

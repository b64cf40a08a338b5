"""Lay other Python files over an image, with no compile."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import msgspec

from torchrepro.engine.base import KIND_LABEL, Image
from torchrepro.images.labels import torch_of
from torchrepro.images.scripts import Script, run_script
from torchrepro.model.plan import CHECKOUT, Mount
from torchrepro.util.errors import UsageError
from torchrepro.util.state import folder_size
from torchrepro.workspace.context import Context

Changes = Mapping[str, bytes | None]  # A path in the checkout, and its content. None deletes it.
_OVERLAY = Script("overlay.py", failure="Cannot lay files over the image {image}")
_FILES = Mount("source", "/torchrepro/overlay")
_TREE = Mount("tree", "/torchrepro/tree")
_OUT = Mount("out", "/torchrepro/out")


def write_changes(folder: Path, name: str, changes: Changes) -> None:
    """Write the new files below `name`, and beside it a list of those to delete."""
    for path, content in changes.items():
        if ".." in path.split("/") or path.startswith("/"):
            raise UsageError(f"The path {path} leads outside the checkout.")
        if content is not None:
            (folder / name / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / name / path).write_bytes(content)
    (folder / "deleted.json").write_bytes(msgspec.json.encode([path for path, new in changes.items() if new is None]))


def overlay(
    context: Context,
    base: Image,
    changes: Changes,
    labels: Mapping[str, str] | None = None,
    build: Path | None = None,
) -> Image:
    """Make an untagged image of `base` with the changes. With a `build` folder, its newly compiled files go in too."""
    folder = Path(tempfile.mkdtemp(dir=context.lease.scratch))
    write_changes(folder, "files", changes)
    torch = torch_of(base)
    has_own_copy = context.engine.runs_images or (torch and torch.kind in ("release", "nightly", "wheel"))
    arguments = [_FILES.target, CHECKOUT, *([] if has_own_copy else ["--on-a-copy"])]
    mounts = {_FILES: folder}
    size = sum(len(content or b"") for content in changes.values())
    if build:
        arguments += ["--tree", _TREE.target, "--out", _OUT.target]
        mounts |= {_TREE: build / "tree", _OUT: build / "out"}
        size += folder_size(build / "tree" / "torch" / "lib")
    try:
        placement, _ = run_script(context, base, _OVERLAY, *arguments, mounts=mounts, keep=True)
    finally:
        shutil.rmtree(folder)
    return context.engine.snapshot(placement, {**base.labels, KIND_LABEL: "overlay", **(labels or {})}, 2 * size)

"""Lay other Python files over an image, with no compile."""

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from torchrepro.engine.base import KIND_LABEL, Image
from torchrepro.images.contents import file_hashes, inspect
from torchrepro.images.scripts import Script, run_script
from torchrepro.images.stored import NamedImage
from torchrepro.images.under_test import ImageUnderTest
from torchrepro.model.plan import CHECKOUT, Mount
from torchrepro.model.provenance import Provenance
from torchrepro.upstream.edits import NOT_SOURCES, ImageSources
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import UsageError
from torchrepro.util.state import folder_size
from torchrepro.util.units import plural
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import how_to_compile

Changes = Mapping[str, bytes | None]  # A path in the checkout, and its content. None deletes it.
_OVERLAY = Script("overlay.py", failure="Cannot lay files over the image {image}")
_FILES = Mount("source", "/torchrepro/overlay")
_TREE = Mount("tree", "/torchrepro/tree")
_OUT = Mount("out", "/torchrepro/out")


def overlay(
    context: Context,
    base: Image,
    changes: Changes,
    labels: Mapping[str, str] | None = None,
    build: Path | None = None,
) -> Image:
    """An untagged image. `build` is a build folder, whose newly compiled files go in too."""
    folder = Path(tempfile.mkdtemp(dir=context.lease.scratch))
    for path, content in changes.items():
        if ".." in path.split("/") or path.startswith("/"):
            raise UsageError(f"The path {path} leads outside the checkout.")
        if content is not None:
            (folder / "files" / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / "files" / path).write_bytes(content)
    (folder / "deleted.json").write_bytes(msgspec.json.encode([path for path, new in changes.items() if new is None]))
    arguments = [_FILES.target, CHECKOUT, *([] if context.engine.isolated else ["--on-a-copy"])]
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


def with_sources(context: Context, tested: ImageUnderTest, category: str | None = None) -> ImageUnderTest:
    """Apply --src. The overlay lasts as long as this process."""
    source = context.options.src
    if source is None:
        return tested
    base = NamedImage(context, tested.identity.id).obtain()
    in_image = ImageSources(file_hashes(context, base, NOT_SOURCES), tested.sha, context.config.platform.hipifies)
    edits = context.workspace.find_edits(source, in_image)
    notes = [f"--src laid {plural(len(edits.python), 'edited file')} over the image: {_some(tuple(edits.python))}"]
    if edits.native:
        fix = how_to_compile(replace(context.options, platform=context.config.name), category)
        notes.append(f"These edits need a compile, and were not applied: {_some(edits.native)}. {fix}")
    for note in notes:
        context.progress.warn(note)
    provenance = tested.provenance.joined(Provenance(edited=tuple(edits.python) or edits.native))
    tested = replace(tested, notes_on_edits=tuple(notes), provenance=provenance)
    if not edits.python:
        return tested
    image = overlay(context, base, edits.python)
    context.lease.on_release(lambda: context.engine.remove_image(image.id))
    contents = inspect(context, image, image.id)
    return replace(tested, contents=contents, overlay=image.id, edits=digest_of(repr(edits.python)))


def _some(paths: tuple[str, ...]) -> str:
    return ", ".join(paths[:8]) + (f" and {len(paths) - 8:,} more" if len(paths) > 8 else "") or "none differs"

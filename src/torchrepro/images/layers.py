"""Make the layer that holds a project or a suite, and put it on other images.

A layer keeps what it was made from in /torchrepro/layer, with the versions of the packages that it got. So it can be
put on another commit's image, or get other sources, while all else stays as it is. Nothing in it may replace torch.

A project is installed in place. An image with the same build inputs needs only the other files copied in, and an image
with the same binaries of torch takes the compiled extension from the cache.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from torchrepro.config.loader import SCRIPTS
from torchrepro.engine.base import KIND_LABEL, Image
from torchrepro.images.overlay import Changes, write_changes
from torchrepro.images.scripts import Script, run_script
from torchrepro.model.plan import SUITE, SUITE_LAYER, Mount
from torchrepro.upstream.projectinputs import needs_build, packages_among
from torchrepro.util.cache import file_sha256
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import InfraError
from torchrepro.util.state import folder_size, make_marked
from torchrepro.workspace.context import Context
from torchrepro.workspace.secrets import withheld_env

LAYER_LABEL = "torchrepro.layer"
_BUILT_LABEL = "torchrepro.layer.built"  # A hash of what its project was built from, if it did build.
_BELOW_LABEL = "torchrepro.layer.below"  # The id of the image that had no layer.
_UNBUILT = "unbuilt"
_GIVEN = Mount("source", "/torchrepro/given")
_CACHE = Mount("cache", "/torchrepro/built", writable=True)
_RECIPE, _HELD = "recipe.json", "held.json"
_SAID = {
    "compiled": "Compiled the project's extension.",
    "cached": "The project's extension is not compiled again: its sources and torch's binaries are the same.",
    _UNBUILT: "The project does not build against this torch.",
}


class NotInstalled(InfraError):
    """The layer's script failed, and not the engine."""


_LAYER = Script(
    "layer.py",
    failure="Cannot add the suite's files to the image",
    fix="Check the suite's requirements, and the files that you passed.",
    error=NotInstalled,
    kind="install",
    timeout=10 * 3600,
)
_OF_A_PROJECT = replace(
    _LAYER,
    failure="Cannot install what the project needs beside this torch",
    fix="Check its requirements. Behind a proxy or a mirror, set ca_bundle and pip_index, or add --engine host.",
)


class Recipe(msgspec.Struct, frozen=True):
    """What docker/scripts/layer.py installs."""

    requirements: tuple[str, ...] = ()
    pip: tuple[str, ...] = ()
    env: dict[str, str] = {}
    project: str = ""  # Its address, if the sources are to be built and installed.
    inputs: str = ""  # A hash of what that build reads.


def scripts_digest() -> str:
    return digest_of([(SCRIPTS / f"{name}.py").read_bytes() for name in ("layer", "layer_pip", "project")])


def layer_ref(base: Image, key: str) -> str:
    return f"localhost/torchrepro-overlay:{base.id[:12]}-{key}"


def stored_layer(context: Context, base: Image, key: str) -> Image | None:
    """Find a layer that was made before. One whose project did not build is made again, as the host may be at fault."""
    image = context.engine.find(layer_ref(base, key))
    return None if image and image.labels.get(_BUILT_LABEL) == _UNBUILT else image


def _inputs_in(sources: Path, env: Mapping[str, str]) -> str:
    files = {path.relative_to(sources).as_posix(): path for path in sources.rglob("*")}
    packages = packages_among(files)
    contents = {
        name: os.readlink(path) if path.is_symlink() else file_sha256(path)  # noqa: PTH115
        for name, path in files.items()
        if path.is_symlink() or (path.is_file() and needs_build(name, packages))
    }
    outermost = sorted(name for name in packages if name.rpartition("/")[0] not in packages)
    top = sorted(name for name in files if "/" not in name and files[name].is_file())  # A build may need its README.
    return digest_of(contents, outermost, top, env, scripts_digest())


def make_layer(context: Context, base: Image, folder: Path, recipe: Recipe, label: str, key: str) -> Image:
    """Lay the files of `folder` over an image. `label` says what they are, and `key` finds the image again."""
    # Installing over another layer would keep packages that only that one needs.
    bare = context.engine.find(base.labels[_BELOW_LABEL]) if _BELOW_LABEL in base.labels else None
    bare = bare or base
    if not recipe.project:
        image = _apply(context, bare, folder, recipe, {LAYER_LABEL: label, _BUILT_LABEL: "none"})
    else:
        recipe = msgspec.structs.replace(recipe, inputs=_inputs_in(folder / "suite", recipe.env))
        given = sorted(path for name in ("packages", "libraries") for path in folder.glob(f"{name}/*"))
        built = digest_of(recipe, [file_sha256(path) for path in given])
        alike = digest_of(built, [path.read_bytes() for path in folder.glob(_HELD)])
        labels = {LAYER_LABEL: label, _BUILT_LABEL: built}
        if earlier := base if base.labels.get(_BUILT_LABEL) == built else stored_layer(context, bare, alike):
            image = _run(context, earlier, _OF_A_PROJECT, "edit", folder, recipe, labels)
        else:
            image = _apply(context, bare, folder, recipe, labels)
            context.engine.tag(image, layer_ref(bare, alike))
    context.engine.tag(image, layer_ref(base, key))
    return image


def _apply(context: Context, base: Image, folder: Path, recipe: Recipe, labels: dict[str, str]) -> Image:
    what = "Installing the project in" if recipe.project else "Adding the suite's files to"
    context.progress.say(f"{what} the image {base.id[:12]}")
    (folder / _RECIPE).write_bytes(msgspec.json.encode(recipe))
    labels = labels if LAYER_LABEL in base.labels else {**labels, _BELOW_LABEL: base.id}
    return _run(context, base, _OF_A_PROJECT if recipe.project else _LAYER, "apply", folder, recipe, labels)


def _run(
    context: Context,
    base: Image,
    script: Script,
    action: str,
    folder: Path,
    recipe: Recipe,
    labels: dict[str, str],
) -> Image:
    mounts, arguments = {_GIVEN: folder}, [action, _GIVEN.target, SUITE_LAYER, SUITE, _CACHE.target]
    if recipe.project:
        top = context.home.cache if context.is_trusted else context.lease.scratch
        mounts[_CACHE] = make_marked(top / "projects" / digest_of(recipe.project, context.engine.name))
    secrets = withheld_env(context, recipe.env)
    placement, ending = run_script(context, base, script, *arguments, mounts=mounts, keep=True, secrets=secrets)
    if ending in _SAID:
        context.progress.say(_SAID[ending])
    labels = {**base.labels, KIND_LABEL: "overlay", **labels, **({_BUILT_LABEL: ending} if ending == _UNBUILT else {})}
    return context.engine.snapshot(placement, labels, 4 * folder_size(folder))


def _exported(context: Context, image: Image) -> Path:
    """Return a folder with what an image's layer was made from. It lasts until the command ends."""

    def export() -> Path:
        folder = Path(tempfile.mkdtemp(dir=context.lease.scratch))
        mounts = {msgspec.structs.replace(_GIVEN, writable=True): folder}
        run_script(context, image, _LAYER, "export", SUITE_LAYER, _GIVEN.target, mounts=mounts)
        return folder

    return context.workspace.once(("layer", image.id), export)


def _recipe_of(context: Context, image: Image) -> Recipe:
    return msgspec.json.decode((_exported(context, image) / _RECIPE).read_bytes(), type=Recipe)


def hold_packages(context: Context, base: Image, folder: Path) -> None:
    """Have a new layer keep the versions of the packages that the image's present layer has, if it has one."""
    for held in _exported(context, base).glob(_HELD) if LAYER_LABEL in base.labels else ():
        shutil.copyfile(held, folder / _HELD)


def _like(context: Context, base: Image, model: Image, label: str, write: Callable[[Path], None] | None) -> Image:
    key = digest_of(model.id, label)
    if image := stored_layer(context, base, key):
        return image
    with tempfile.TemporaryDirectory(dir=context.lease.scratch) as name:
        folder, given = Path(name), _exported(context, model)
        shutil.copytree(given, folder, symlinks=True, dirs_exist_ok=True)
        hold_packages(context, base, folder)
        if write:
            shutil.rmtree(folder / "suite")
            write(folder / "suite")
        return make_layer(context, base, folder, _recipe_of(context, model), label, key)


def layered_like(context: Context, base: Image, model: Image) -> Image:
    """Return an image of `base` with the layer that `model` has."""
    label = model.labels[LAYER_LABEL]
    return base if base.labels.get(LAYER_LABEL) == label else _like(context, base, model, label, None)


def with_other_sources(context: Context, base: Image, model: Image, name: str, write: Callable[[Path], None]) -> Image:
    """Do the same, with the sources that `write` puts into a folder. Sources of one `name` must be the same."""
    return _like(context, base, model, digest_of(model.labels[LAYER_LABEL], name), write)


def with_edited_sources(context: Context, image: Image, model: Image, changes: Changes) -> Image:
    """Return an untagged image with these changes to its modules. Its layer was made like that of `model`."""
    with tempfile.TemporaryDirectory(dir=context.lease.scratch) as name:
        write_changes(Path(name), "suite", changes)
        label = digest_of(image.labels[LAYER_LABEL], changes)
        return _run(context, image, _OF_A_PROJECT, "edit", Path(name), _recipe_of(context, model), {LAYER_LABEL: label})


def with_wheels(context: Context, base: Image, folder: Path) -> Image:
    """Return an untagged image with the wheels of a folder, in place of its own copies of them."""
    script = replace(_LAYER, failure="Cannot install its wheel", fix="")
    placement, _ = run_script(context, base, script, "put", _GIVEN.target, mounts={_GIVEN: folder}, keep=True)
    return context.engine.snapshot(placement, {**base.labels, KIND_LABEL: "overlay"}, 4 * folder_size(folder))

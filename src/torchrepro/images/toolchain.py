"""Find or build the toolchain image, which holds the compilers and PyTorch's dependencies.

Its name is a hash of its recipe: the Dockerfile and its context, `toolchain.args`, and the files that
`toolchain.from_commit` takes from the commit. The recipe does not fix every byte. The base image's digest, system
packages and unpinned requirements can drift, so only the image id proves that two toolchains are the same. What a build
resolved is in the image, as name=value lines in /etc/torchrepro/resolved.txt.

An image that is less than the recipe asks for has a longer name, so that it is never taken for the real one:

- `-anonymous` if the variables of `toolchain.secrets` were not all set. The real one is preferred where it exists.
- `-fallback` if a step took a substitute, and wrote `fallback.NAME=what it did` to resolved.txt. Later builds try that
  step again, and keep the image while the outcome is the same.

So that the engine's layer cache does not answer for such steps, a Dockerfile declares `ARG TORCHREPRO_SECRETS` before
one that uses secrets, and `ARG TORCHREPRO_ATTEMPT` before one that can fall back.
"""

import os
import re
import secrets
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torchrepro.config.loader import Config, load_config
from torchrepro.engine.base import RUN_DOCTOR, Image, Placement, Recipe
from torchrepro.images.contents import toolchain_fallbacks
from torchrepro.images.stored import pull
from torchrepro.model.plan import Needs, Step
from torchrepro.runner.recorder import Recorder
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.process import Captured, Watch
from torchrepro.util.state import locked
from torchrepro.workspace.context import Context
from torchrepro.workspace.secrets import secrets_for

LOCAL_REPOSITORY = "localhost/torchrepro-toolchain"
_FALLBACK = "-fallback"
_FOR_PYTHON = "Dockerfile.python"
_PYTHON = "PYTHON"
_SECRETS = "TORCHREPRO_SECRETS"
_ATTEMPT = "TORCHREPRO_ATTEMPT"


def _context_files(context: Context, sha: str) -> dict[str, bytes]:
    """Read the files of the build context, by their path in it."""
    settings = context.config.platform.toolchain
    if not settings.dockerfile:
        raise UsageError(f"The platform {context.config.name} has no toolchain image.", "Use --engine host.")
    files = {}
    for name in (settings.dockerfile, *settings.context):
        found = context.config.docker_file(name)
        for path in [found] if found.is_file() else sorted(found.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                files[(Path(name) / path.relative_to(found)).as_posix()] = path.read_bytes()
    pins = context.mirror.files(sha, settings.from_commit) if settings.from_commit else {}
    return files | {f"commit/{name}": content for name, content in pins.items() if ".." not in name.split("/")}


def _recipe(context: Context, tag: str, rebuild: bool) -> Recipe:
    settings = context.config.platform.toolchain
    wanted = settings.secrets.items()
    return Recipe(
        ref=f"{LOCAL_REPOSITORY}:{tag}",
        context=context.lease.path / f"context-{tag}",
        dockerfile=settings.dockerfile,
        args=settings.args,
        secrets={
            name: variable
            for name, variable in wanted
            if variable in secrets_for(context, "toolchain") or context.options.dry_run
        },
        timeout=settings.timeout,
        fresh=rebuild,
        owner=context.lease.owner,
        architecture=settings.architecture,
    )


def _add_step(recorder: Recorder, recipe: Recipe) -> int:
    needs = Needs(timeout=recipe.timeout)
    argv = ("build", recipe.dockerfile)
    index = recorder.add(Step(name="toolchain", kind="toolchain", image=recipe.ref, argv=argv, needs=needs))
    recorder.show_as(index, recorder.context.engine.toolchain_command(recipe))
    return index


def dry_run_toolchain(recorder: Recorder, rebuild: bool) -> str:
    """Record the toolchain's step, with HASH in its name: the hash covers files that a dry run does not fetch."""
    recipe = _recipe(recorder.context, f"{recorder.context.config.builder}-HASH", rebuild)
    _add_step(recorder, recipe)
    return recipe.ref


def _python_argument(dockerfile: bytes, pythons: Sequence[str]) -> dict[str, str]:
    """Choose one of these for a Dockerfile that offers the choice, unless its default is among them."""
    default = re.search(rb"(?m)^ARG +DEFAULT_PYTHON=(\S+)", dockerfile)
    return {_PYTHON: pythons[0]} if pythons and default and default[1].decode() not in pythons else {}


def ensure_toolchain(
    recorder: Recorder, sha: str, rebuild: bool = False, pythons: Sequence[str] = ()
) -> tuple[Image, str] | None:
    """Find or build the toolchain for a commit. Returns the image and its tag, or None if it failed to build.

    `pythons` are those that a given wheel is for.
    """
    context = recorder.context
    context.prepare_engine()
    files = _context_files(context, sha) if context.engine.runs_images else {"python": os.fsencode(sys.base_prefix)}
    settings = context.config.platform.toolchain
    args = settings.args | _python_argument(files.get(settings.dockerfile, b""), pythons)
    whole = f"{context.config.builder}-{digest_of(files, args, *filter(None, [settings.architecture]))}"
    tag = f"{whole}-anonymous" if _lacks_secrets(context) else whole
    acceptable = list(dict.fromkeys((whole, tag)))
    if context.options.untrusted:  # It takes what the nightly has, so that it can reuse the nightly's builds.
        acceptable = [name for base in acceptable for name in (base, base + _FALLBACK)]
    with locked(context.home.cache / "locks" / f"toolchain-{whole}", context.progress.say):
        found = None if rebuild else _first_stored(context, acceptable)
        found = found or _build(recorder, replace(_recipe(context, tag, rebuild), args=args), tag, files)
    if found and found[1].endswith(_FALLBACK):
        for note in toolchain_fallbacks(context, found[0]):
            recorder.record.notes.append(note)
            context.progress.warn(note)
    return found


def _lacks_secrets(context: Context) -> bool:
    # The config is loaded again, since a pull request's has had its secrets removed.
    declared = load_config(context.config.name, context.options.config_dir).platform.toolchain.secrets
    return context.engine.runs_images and bool({*declared.values()} - {*secrets_for(context, "toolchain")})


def _stored(context: Context, tag: str) -> Image | None:
    """Find the toolchain with this tag on this host, or else in the registry."""
    ref, registry = f"{LOCAL_REPOSITORY}:{tag}", context.registry
    image = context.engine.find(ref)
    if image is None and registry:
        image = pull(context, registry, f"{registry.repository}:toolchain-{tag}")
        if image:
            context.engine.tag(image, ref)
    return image


def _first_stored(context: Context, tags: list[str]) -> tuple[Image, str] | None:
    for tag in tags:
        if image := _stored(context, tag):
            return image, tag
    return None


def _build(recorder: Recorder, recipe: Recipe, tag: str, files: dict[str, bytes]) -> tuple[Image, str] | None:
    context, engine = recorder.context, recorder.context.engine
    engine.require("build")
    declared = re.findall(r"(?m)^ARG +(\w+)", files.get(recipe.dockerfile, b"").decode(errors="replace"))
    ours = {_SECRETS: ",".join(sorted(recipe.secrets)), _ATTEMPT: secrets.token_hex(8)}
    recipe = replace(recipe, args={**recipe.args, **{name: ours[name] for name in declared if name in ours}})
    may_fall_back = _ATTEMPT in declared
    if may_fall_back:  # It gets its real name once we know whether it did.
        recipe = replace(recipe, ref=f"{recipe.ref}-unchecked")
    _write_context(recipe.context, files)
    placement = Placement("", context.lease.owner)
    passed = recorder.execute(_add_step(recorder, recipe), placement, lambda w: engine.build_toolchain(recipe, w))
    image = engine.find(recipe.ref) if passed else None
    if image is None:
        return None
    if may_fall_back:
        if fallbacks := toolchain_fallbacks(context, image):
            tag += _FALLBACK
            earlier = None if recipe.fresh else _stored(context, tag)
            if earlier and toolchain_fallbacks(context, earlier) == fallbacks:
                image = earlier  # A new id would empty the build tree each night.
        engine.tag(image, f"{LOCAL_REPOSITORY}:{tag}")
        engine.remove_image(recipe.ref)
    return image, tag


def python_toolchain(context: Context, python: str) -> Image:
    """Find or build the image that has this X.Y of Python and no torch. It needs no commit, and leaves no record."""
    engine, files = context.prepare_engine(), {_FOR_PYTHON: context.config.docker_file(_FOR_PYTHON).read_bytes()}
    tag = f"python{python}-{digest_of(files)}"
    folder, ref = context.lease.path / f"context-{tag}", f"{LOCAL_REPOSITORY}:{tag}"
    with locked(context.home.cache / "locks" / f"toolchain-{tag}", context.progress.say):
        if image := engine.find(ref):
            return image
        engine.require("build")
        context.progress.say(f"Making an image with Python {python} and a compiler. That takes a minute, once.")
        _write_context(folder, files)
        recipe = Recipe(ref, folder, _FOR_PYTHON, {_PYTHON: python}, {}, 3600, fresh=False, owner=context.lease.owner)
        watch = Watch(context.lease.scratch / f"{tag}.log", secrets=context.network.logins)
        if engine.build_toolchain(recipe, watch) == 0 and (image := engine.find(ref)):
            return image
    said = Captured(1, watch.log.read_bytes(), b"").complaint
    raise InfraError(f"{engine.name} cannot make the image with Python {python}:\n{said}", RUN_DOCTOR)


def _write_context(folder: Path, files: dict[str, bytes]) -> None:
    (folder / "commit").mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        # podman's layer cache goes by modes and times, and installing torchrepro from a wheel loses modes.
        path.chmod(0o755)
        os.utime(path, (0, 0))


def _fixed_tag(config: Config, image_id: str) -> str:
    return f"toolchain-{config.builder}-id-{image_id[:12]}"


def stored_toolchain(context: Context, image_id: str) -> Image | None:
    """Find the toolchain with exactly this id on this host, or else in the registry."""
    image, registry = context.prepare_engine().find(image_id), context.registry
    if image is None and registry:
        image = pull(context, registry, f"{registry.repository}:{_fixed_tag(context.config, image_id)}")
    return image if image and image.id == image_id else None


def push_toolchain(context: Context, image: Image, tag: str) -> None:
    for name in (_fixed_tag(context.config, image.id), f"toolchain-{tag}"):
        context.registry_to_push_to().push(context.engine, image, name)

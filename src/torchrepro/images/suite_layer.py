"""Add a suite's checkout, requirements, packages and libraries to the commit image, as one more layer.

The run records and pushes that image, so a replay, `repro` and `shell` need none of the user's files. The layer keeps
what it was made from in /torchrepro/layer, so bisect can put it on other commits. It is made once on each host for the
same inputs, so an unpinned requirement keeps the version that it had then. Nothing in it may replace torch.
"""

import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from torchrepro.config.loader import SCRIPTS
from torchrepro.engine.base import KIND_LABEL, Image
from torchrepro.github.artifacts import download
from torchrepro.images.contents import inspect
from torchrepro.images.scripts import Script, run_script
from torchrepro.images.stored import NamedImage
from torchrepro.images.under_test import ImageUnderTest, identify
from torchrepro.images.wheel_index import is_torch_wheel
from torchrepro.model.plan import SUITE, SUITE_LAYER, Mount
from torchrepro.options.testing import LayerOptions
from torchrepro.upstream.checkout import check_out
from torchrepro.util.cache import file_sha256
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.paths import user_path
from torchrepro.util.state import folder_size, locked
from torchrepro.util.text import without_credentials, without_logins
from torchrepro.workspace.context import Context
from torchrepro.workspace.secrets import withheld_env

LAYER_LABEL = "torchrepro.layer"
_GIVEN = "/torchrepro/given"
_LAYER = Script(
    "layer.py",
    failure="Cannot add the suite's files to the image",
    fix="Check the suite's requirements, and the files that you passed.",
    kind="install",
    timeout=3600,
)


def check_layer(context: Context, options: LayerOptions) -> None:
    """Refuse options that do not fit the suite, before anything is built or fetched."""
    suite, name = context.config.suite, context.config.platform.suite
    given = options.given()
    if (given and not suite.has_layer) or (options.libraries and not suite.libraries):
        option, key = ("--libraries", "libraries") if options.libraries else (given[0], "external or libraries")
        raise UsageError(f"{option} does not apply to the suite {name}.", f"Name a --suite with the key {key}.")
    if suite.external and any(word != without_logins(word) for word in suite.external.pip):
        raise UsageError(
            f"external.pip of the suite {name} holds a login, which the image would keep.",
            "Put the index with its login in the platform's pip_index.",
        )
    if suite.libraries and not context.engine.isolated:
        raise UsageError(f"The suite {name} replaces a library, in an image of its own.", "Use podman or Docker.")
    if suite.libraries and not (options.libraries or options.artifact_run or context.options.dry_run):
        raise UsageError(f"The suite {name} tests a library.", "Pass --libraries DIR or --artifact-run RUN.")
    for folder in filter(None, (options.packages, options.libraries)):
        if not folder.is_dir():
            raise UsageError(f"{folder} is not a folder.", "Name the folder that holds the files.")


def with_layer(context: Context, tested: ImageUnderTest, options: LayerOptions) -> ImageUnderTest:
    """Return the image under test with the suite's layer, if the suite has one."""
    suite, external = context.config.suite, context.config.suite.external
    if not suite.has_layer:
        return tested
    files = _given_files(context, options)
    held = {name: file_sha256(path) for name, path in files.items()}
    recipe: dict[str, object] = {"requirements": [], "pip": [], "env": suite.env}
    if external:
        held["suite"] = f"{without_credentials(external.repository)}@{external.commit}"
        pip = ["pytest", *(["pytest-timeout"] if external.test_timeout else []), *external.pip]
        recipe |= {"requirements": external.requirements, "pip": pip}
    key = digest_of(held, recipe, (SCRIPTS / _LAYER.file).read_bytes())
    base = NamedImage(context, tested.identity.id).obtain()
    with locked(context.home.cache / "locks" / f"layer-{key}", context.progress.say):
        if (image := context.engine.find(_ref(base, key))) is None:
            with tempfile.TemporaryDirectory(dir=context.lease.scratch) as folder:
                _lay_out(context, Path(folder), files, recipe)
                image = _apply(context, base, Path(folder), key)
    identity = msgspec.structs.replace(identify(image, _ref(base, key)), layer=held)
    return replace(tested, identity=identity, contents=inspect(context, image, image.id))


def layered_like(context: Context, base: Image, model: Image) -> Image:
    """Return an image of `base` with the layer that `model` has."""
    key = model.labels[LAYER_LABEL]
    if base.labels.get(LAYER_LABEL) == key:
        return base
    if image := context.engine.find(_ref(base, key)):
        return image
    with tempfile.TemporaryDirectory(dir=context.lease.scratch) as folder:
        mounts = {Mount("source", _GIVEN, writable=True): Path(folder)}
        run_script(context, model, _LAYER, "export", SUITE_LAYER, _GIVEN, mounts=mounts)
        return _apply(context, base, Path(folder), key)


def _ref(base: Image, key: str) -> str:
    return f"localhost/torchrepro-overlay:{base.id[:12]}-{key}"


def _given_files(context: Context, options: LayerOptions) -> dict[str, Path]:
    """Collect the wheels and libraries of --packages, --libraries and --artifact-run, by their path in the layer."""
    suite = context.config.suite
    fetched = []
    if options.artifact_run:
        otherwise = "Download the files yourself, and pass --packages or --libraries."
        fetched = [folder for folder, _ in download(context, options.artifact_run, suite.artifacts, otherwise)]
    wheels = _matching([options.packages] if options.packages else fetched, "*.whl")
    if not wheels and (options.packages or (fetched and not suite.libraries)):
        raise UsageError(f"{options.packages or options.artifact_run} holds no wheel.", "Name the built packages.")
    if own := [wheel.name for wheel in wheels if is_torch_wheel(wheel)]:
        raise UsageError(f"{own[0]} would replace the torch under test.", "Remove it, or use a wheel platform.")
    found = [(f"packages/{wheel.name}", wheel) for wheel in wheels]
    for name in suite.libraries.names if suite.libraries else ():
        copies = _matching([options.libraries] if options.libraries else fetched, f"{name}.so*")
        copies = [path for path in copies if re.fullmatch(r"\.so[.\d]*", path.name.removeprefix(name))]
        if not copies:
            raise UsageError(f"{options.libraries or options.artifact_run} holds no {name}.so.", "Name its build.")
        found += [(f"libraries/{name}", path) for path in copies]
    files: dict[str, Path] = {}
    for name, path in found:
        first = files.setdefault(name, path)
        if not first.samefile(path) and file_sha256(first) != file_sha256(path):
            raise UsageError(f"{first} and {path} differ, and only one can be tested.", "Remove the other.")
    return files


def _matching(folders: Iterable[Path], pattern: str) -> list[Path]:
    return [path for folder in folders for path in sorted(folder.rglob(pattern)) if path.is_file()]


def _lay_out(context: Context, folder: Path, files: Mapping[str, Path], recipe: Mapping[str, object]) -> None:
    """Put the layer's inputs into `folder`. They are copied, because SELinux would relabel the user's own folders."""
    for name, path in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)
    (folder / "recipe.json").write_bytes(msgspec.json.encode(recipe))
    if external := context.config.suite.external:
        local, shown = user_path(context.workspace.cwd, external.repository), without_credentials(external.repository)
        context.progress.say(f"Fetching {external.commit[:12]} from {shown}")
        try:
            check_out(folder / "suite", str(local) if local.is_dir() else external.repository, external.commit)
        except InfraError as error:
            cause = error.cause.replace(external.repository, shown)
            raise InfraError(cause, "Check the network, external.repository and external.commit.") from None
        shutil.rmtree(folder / "suite" / ".git")


def _apply(context: Context, base: Image, folder: Path, key: str) -> Image:
    context.progress.say(f"Adding the suite's files to the image {base.id[:12]}")
    mounts = {Mount("source", _GIVEN): folder}
    secrets = withheld_env(context, context.config.suite.env)
    placement, _ = run_script(
        context, base, _LAYER, "apply", _GIVEN, SUITE_LAYER, SUITE, mounts=mounts, keep=True, secrets=secrets
    )
    labels = {**base.labels, KIND_LABEL: "overlay", LAYER_LABEL: key}
    image = context.engine.snapshot(placement, labels, 4 * folder_size(folder))
    context.engine.tag(image, _ref(base, key))
    return image

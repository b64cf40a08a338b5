"""Put a suite's checkout, packages and libraries into one image on top of the commit image."""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from torchrepro.config.loader import SCRIPTS
from torchrepro.engine.base import KIND_LABEL, Image, Placement
from torchrepro.images.source import SCRIPTS_MOUNT, ImageUnderTest, identify, inspect, obtain_named
from torchrepro.images.wheel import is_torch_wheel
from torchrepro.model.plan import Mount, Needs, Step
from torchrepro.options.testing import LayerOptions
from torchrepro.upstream.checkout import check_out
from torchrepro.upstream.output.logscan import Log
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.paths import user_path
from torchrepro.util.process import Watch
from torchrepro.util.state import folder_size, locked
from torchrepro.util.text import without_credentials
from torchrepro.workspace.artifacts import download
from torchrepro.workspace.context import Context

LAYER_LABEL = "torchrepro.layer"
_KEPT = "/torchrepro/layer"  # The image keeps what it was made from, so that bisect can put it on other commits.
_GIVEN = "/torchrepro/given"
_TIMEOUT = 3600


def check_layer(context: Context, options: LayerOptions) -> None:
    """Before anything is built or fetched."""
    suite, name = context.config.suite, context.config.platform.suite
    given = options.given()
    if (given and not suite.has_layer) or (options.libraries and not suite.libraries):
        option, key = ("--libraries", "libraries") if options.libraries else (given[0], "external or libraries")
        raise UsageError(f"{option} does not apply to the suite {name}.", f"Name a --suite with the key {key}.")
    if suite.has_layer and not context.unchecked_engine.isolated:
        raise UsageError(f"The suite {name} needs an image of its own.", "Use --engine podman.")
    if suite.libraries and not (options.libraries or options.artifact_run or context.options.dry_run):
        raise UsageError(f"The suite {name} tests a library.", "Pass --libraries DIR or --artifact-run RUN.")
    for folder in filter(None, (options.packages, options.libraries)):
        if not folder.is_dir():
            raise UsageError(f"{folder} is not a folder.", "Name the folder that holds the files.")


def with_layer(context: Context, subject: ImageUnderTest, options: LayerOptions) -> ImageUnderTest:
    suite, external = context.config.suite, context.config.suite.external
    if not suite.has_layer:
        return subject
    files = _given_files(context, options)
    held = {name: _sha256(path) for name, path in files.items()}
    recipe: dict[str, object] = {"requirements": [], "pip": [], "env": suite.env}
    if external:
        held["suite"] = f"{without_credentials(external.repository)}@{external.commit}"
        pip = ["pytest", *(["pytest-timeout"] if external.test_timeout else []), *external.pip]
        recipe |= {"requirements": external.requirements, "pip": pip}
    key = digest_of(held, recipe, (SCRIPTS / "layer.py").read_bytes())
    base = obtain_named(context, subject.identity.id)
    with locked(context.home.cache / "locks" / f"layer-{key}", context.progress.say):
        if (image := context.engine.find(_ref(base, key))) is None:
            with tempfile.TemporaryDirectory(dir=context.lease.scratch) as folder:
                _lay_out(context, Path(folder), files, recipe)
                image = _apply(context, base, Path(folder), key)
    identity = msgspec.structs.replace(identify(image, _ref(base, key)), layer=held)
    return replace(subject, identity=identity, contents=inspect(context, image, image.id))


def layered_like(context: Context, base: Image, model: Image) -> Image:
    """`base`, with the layer that `model` has."""
    key = model.labels[LAYER_LABEL]
    if image := base if base.labels.get(LAYER_LABEL) == key else context.engine.find(_ref(base, key)):
        return image
    with tempfile.TemporaryDirectory(dir=context.lease.scratch) as folder:
        _run(context, model, ("export", _KEPT, _GIVEN), Path(folder), exports=True)
        return _apply(context, base, Path(folder), key)


def _ref(base: Image, key: str) -> str:
    return f"localhost/torchrepro-overlay:{base.id[:12]}-{key}"


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _given_files(context: Context, options: LayerOptions) -> dict[str, Path]:
    """By their path in the layer."""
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
        if not (copies := [path for path in copies if re.fullmatch(r"\.so[.\d]*", path.name.removeprefix(name))]):
            raise UsageError(f"{options.libraries or options.artifact_run} holds no {name}.so.", "Name its build.")
        found += [(f"libraries/{name}", path) for path in copies]
    files: dict[str, Path] = {}
    for name, path in found:
        if not (first := files.setdefault(name, path)).samefile(path) and _sha256(first) != _sha256(path):
            raise UsageError(f"{first} and {path} differ, and only one can be tested.", "Remove the other.")
    return files


def _matching(folders: Iterable[Path], pattern: str) -> list[Path]:
    return [path for folder in folders for path in sorted(folder.rglob(pattern)) if path.is_file()]


def _lay_out(context: Context, folder: Path, files: Mapping[str, Path], recipe: Mapping[str, object]) -> None:
    """Copies, because SELinux would relabel the user's own folders."""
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
    placement = _run(context, base, ("apply", _GIVEN, _KEPT), folder, exports=False)
    labels = {**base.labels, KIND_LABEL: "overlay", LAYER_LABEL: key}
    image = context.engine.snapshot(placement, labels, 4 * folder_size(folder))
    context.engine.tag(image, _ref(base, key))
    return image


def _run(context: Context, image: Image, arguments: tuple[str, ...], folder: Path, exports: bool) -> Placement:
    scripts = SCRIPTS_MOUNT
    step = Step(
        name="layer",
        kind="install",
        image=image.id,
        argv=("sh", f"{scripts.target}/find_python.sh", f"{scripts.target}/layer.py", *arguments),
        needs=Needs(timeout=_TIMEOUT, mounts=(scripts, Mount("source", _GIVEN, writable=exports))),
    )
    name, owner = context.workspace.container_name("layer"), context.lease.owner
    placement = Placement(name, owner, {"scripts": context.workspace.scripts, "source": folder}, keep=not exports)
    log = context.lease.scratch / f"{name}.log"
    if (code := context.engine.run(step, placement, Watch(log, secrets=context.network.logins))) != 0:
        with log.open("rb") as file:
            tail = Log(file).tail(2000)
        raise InfraError(
            f"Cannot add the suite's files to the image{' in time' if code is None else ''}:\n{tail}",
            context.engine.fault(code or 0, tail) or "Check the suite's requirements, and the files that you passed.",
        )
    return placement

"""Name commit images, find them, and learn what is in them."""

import hashlib
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import msgspec
from msgspec.structs import replace

from torchrepro.config.loader import Config
from torchrepro.engine.base import KIND_LABEL, Image, Placement
from torchrepro.engine.registry import Registry
from torchrepro.images.labels import (
    ASSERTED_LABEL,
    COMMIT_LABEL,
    RECIPE_LABEL,
    TOOLCHAIN_LABEL,
    local_ref,
    moving_tag,
)
from torchrepro.model.fields import Argument, EnvName
from torchrepro.model.plan import CHECKOUT, Mount, Needs, Step
from torchrepro.model.provenance import Provenance
from torchrepro.model.record import UNKNOWN_COMMIT, ImageIdentity
from torchrepro.upstream.output.logscan import Log
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.process import Watch
from torchrepro.util.state import write_atomically
from torchrepro.workspace.commit import requested_commit
from torchrepro.workspace.context import Context

SCRIPTS_MOUNT = Mount("scripts", "/torchrepro/scripts")


class NoImage(UsageError):
    pass


class Contents(msgspec.Struct, frozen=True):
    tests: frozenset[str]
    commit: str | None
    env: dict[EnvName, Argument]  # What a command needs to find the image's Python.
    packages: dict[str, str]


@dataclass(frozen=True)
class ImageUnderTest:
    """The image under test, and the commit that it stands for."""

    identity: ImageIdentity
    sha: str
    contents: Contents | None = None
    provenance: Provenance = field(default_factory=Provenance)  # What the image adds to a run's.
    overlay: str = ""  # The id of the image that has --src's edits.
    notes: tuple[str, ...] = ()

    @property
    def runnable(self) -> str:
        """The id where it is known, so that a tag which moves in mid-run changes nothing."""
        return self.overlay or self.identity.id or self.identity.ref


def identify(image: Image, ref: str) -> ImageIdentity:
    identity = ImageIdentity(ref=ref, id=image.id, toolchain=image.labels.get(TOOLCHAIN_LABEL))
    if (recipe := image.labels.get(RECIPE_LABEL, "")).startswith("wheel-"):
        identity = replace(identity, wheel=unquote(recipe.removeprefix("wheel-")))
    # An image that was built here also lists its local digest, which no registry knows.
    pulled = [digest.partition("@") for digest in image.digests if not digest.startswith("localhost/")]
    if len({digest for _, _, digest in pulled}) == 1:
        return replace(identity, repository=pulled[0][0], digest=pulled[0][2])
    return identity


def fetch(context: Context, registry: Registry, ref: str) -> Image | None:
    context.progress.say(f"Pulling {ref}")
    return context.engine.find(ref) if registry.pull(ref) else None


def local_commit_image(context: Context, sha: str, config: Config | None = None) -> Image | None:
    image = context.engine.find(local_ref(config or context.config, sha))
    # Earlier releases gave --reuse this label, and laid over some changes that need a compile.
    if image and (recipe := image.labels.get(RECIPE_LABEL, "")).startswith("reuse-"):
        old, new = (context.mirror.resolve(commit) for commit in (recipe.removeprefix("reuse-"), sha))
        if context.build_inputs(new).among(context.mirror.diff(old, new), old, new):
            context.progress.warn(f"The image that --reuse made of {sha[:12]} is not exact, so it is passed over.")
            return None
    return image


def find_commit_image(context: Context, sha: str, config: Config | None = None) -> tuple[Image, str] | None:
    """From the local store, else from the registry."""
    ref = local_ref(config or context.config, sha)
    if image := local_commit_image(context, sha, config):
        return image, ref
    if registry := context.registry:
        remote = f"{registry.repository}:{moving_tag(context.config, sha)}"
        image = fetch(context, registry, remote)
        # Seven digits can belong to two commits.
        if image and (image.labels.get(COMMIT_LABEL) or inspect(context, image, remote).commit or sha) == sha:
            context.engine.tag(image, ref)
            return image, ref
    return None


def obtain_named(context: Context, ref: str) -> Image:
    image = context.engine.find(ref)
    host = ref.partition("/")[0]
    if image is None and context.engine.isolated and "/" in ref and host != "localhost":
        # The platform's password goes to the platform's registry only.
        is_ours = bool(context.registry and context.registry.repository.partition("/")[0] == host)
        image = fetch(context, Registry(ref, lambda: context.lease.scratch, log_in=is_ours), ref)
    if image is None:
        raise NoImage(f"There is no image {ref}.", "Check the name: `podman images` lists those on this host.")
    return image


def image_under_test(context: Context) -> ImageUnderTest:
    if ref := context.options.image:
        return _named_image_under_test(context, ref)
    sha = requested_commit(context)
    found = find_commit_image(context, sha)
    if found is None:
        where = f"on this host or in {context.registry.repository}" if context.registry else "on this host"
        flags = context.options.words("platform", "upstream", "registry", "engine", "config_dir")
        build = shlex.join(["torchrepro", "build", "--sha", sha, *flags])
        raise NoImage(
            f"There is no {context.config.name} image of {sha[:12]} {where}.", f"Add --build, or run: {build}"
        )
    image, ref = found
    return ImageUnderTest(
        identify(image, ref),
        sha,
        inspect(context, image, ref),
        Provenance(sha_asserted=image.labels.get(ASSERTED_LABEL) == "true"),
    )


def _supplied(asserted: bool) -> Provenance:
    return Provenance(image_supplied=True, sha_asserted=asserted)


def _named_image_under_test(context: Context, ref: str) -> ImageUnderTest:
    image = obtain_named(context, ref)
    contents = inspect(context, image, ref)
    labelled = image.labels.get(COMMIT_LABEL) if image.labels.get(KIND_LABEL) != "toolchain" else None
    own = labelled or contents.commit
    asked = context.options.sha
    if asked is None or (own and own.startswith(asked.lower())):
        return ImageUnderTest(identify(image, ref), own or UNKNOWN_COMMIT, contents, _supplied(asserted=own is None))
    sha = requested_commit(context)
    if labelled and labelled != sha:
        raise UsageError(f"{ref} holds commit {labelled[:12]}, not {sha[:12]}.", "Leave out --sha or --image.")
    if own and own != sha:
        context.progress.warn(f"The torch in {ref} says that it was built from {own[:12]}, not {sha[:12]}.")
    return ImageUnderTest(identify(image, ref), sha, contents, _supplied(asserted=own != sha))


def dry_run_image(context: Context) -> ImageUnderTest:
    """Without touching the engine: for a dry run, or a run that is skipped."""
    options = context.options
    sha = requested_commit(context) if options.sha or not options.image else UNKNOWN_COMMIT
    ref = options.image or local_ref(context.config, sha)
    return ImageUnderTest(
        ImageIdentity(ref=ref),
        sha,
        _remembered(context, ref),
        _supplied(asserted=True) if options.image else Provenance(),
    )


def _memo(context: Context, key: str) -> Path:
    return context.home.cache / "contents" / hashlib.sha256(key.encode()).hexdigest()


def _remembered(context: Context, key: str) -> Contents | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(_memo(context, key).read_bytes(), type=Contents)
    return None


def inspect(context: Context, image: Image, ref: str) -> Contents:
    """Once for each image. discover_tests.py is the commit's code, so it runs in the container."""
    context.lease.note_image(image.id)
    contents = _remembered(context, image.id) or _describe(context, image)
    for key in (image.id, ref):
        if _remembered(context, key) != contents:
            write_atomically(_memo(context, key), msgspec.json.encode(contents))
    return contents


def _describe(context: Context, image: Image) -> Contents:
    _, answer = run_script(context, image, "describe.py", CHECKOUT)
    try:
        return msgspec.json.decode(answer, type=Contents)
    except msgspec.DecodeError as error:
        raise UsageError(f"The image {image.id[:12]} gave no usable list of tests: {error}.") from None


def run_script(
    context: Context,
    image: Image,
    script: str,
    *arguments: str,
    mounts: Mapping[Mount, Path] | None = None,
    keep: bool = False,
) -> tuple[Placement, str]:
    """Run one of docker/scripts in any PyTorch image, outside any record. Returns the last line that it printed."""
    folder = SCRIPTS_MOUNT.target
    runner = ("python",) if COMMIT_LABEL in image.labels else ("sh", f"{folder}/find_python.sh")
    mounts = {SCRIPTS_MOUNT: context.workspace.scripts, **(mounts or {})}
    needs = Needs(timeout=600, mounts=tuple(mounts))
    step = Step(
        name=script, kind="verify", image=image.id, argv=(*runner, f"{folder}/{script}", *arguments), needs=needs
    )
    volumes = {mount.volume: path for mount, path in mounts.items()}
    placement = Placement(context.workspace.container_name(Path(script).stem), context.lease.owner, volumes, keep=keep)
    log = context.lease.scratch / f"{placement.name}.log"
    code = context.engine.run(step, placement, Watch(log))
    with log.open("rb") as file:
        if code == 0:
            return placement, Log(file).tail(2**25).rpartition("\n")[2]
        tail = Log(file).tail(1500)
    fault = context.engine.fault(code or 0, tail)
    if fault or code is None or code > 128:
        raise InfraError(f"Cannot run {script} in the image {image.id[:12]}.", fault or tail)
    raise UsageError(
        f"{image.id[:12]} is not a usable PyTorch image:\n{tail}",
        f"It needs Python, torch, and the sources in {CHECKOUT}.",
    )

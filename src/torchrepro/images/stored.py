"""Find an image that exists already: stored under its commit, named by the user, or recorded by a run."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from torchrepro.config.loader import Config
from torchrepro.engine.base import KIND_LABEL, Engine, Image, NoEngine
from torchrepro.images.contents import inspect
from torchrepro.images.labels import (
    COMMIT_LABEL,
    PATCHES_LABEL,
    fixed_tag,
    local_ref,
    moving_tag,
    moving_tags,
    recipe_detail,
)
from torchrepro.images.patched import patches_digest
from torchrepro.images.source import ImageSource
from torchrepro.images.wheel_index import night_of
from torchrepro.model.listing import local_listings
from torchrepro.model.record import BUILD
from torchrepro.model.run import Run
from torchrepro.registry.client import Registry, split_ref
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.text import first_line
from torchrepro.workspace.agreement import accelerator_named, chosen_accelerator
from torchrepro.workspace.commit import requested_night
from torchrepro.workspace.context import Context

_PULL = 20.0


class NoImage(UsageError):
    """The image is neither on this host nor in the registry."""

    pass


def pull(context: Context, registry: Registry, ref: str) -> Image | None:
    """Pull an image. Returns None if the registry does not have it."""
    engine = context.prepare_engine()
    if not engine.runs_in_place:
        context.progress.say(f"Pulling {ref}")
    return engine.find(ref) if registry.pull(engine, ref) else None


def start_a_pod(ref: str) -> str:
    return f"Without an engine, start the pod or the rented box from {ref}, and run this inside it."


def pushed_ref(context: Context, sha: str) -> str | None:
    """Name a commit's image as the platform's registry would have it, whatever the engine."""
    repository = context.options.registry or context.config.platform.registry
    return None if repository in (None, "none") else f"{repository}:{moving_tag(context.config, sha)}"


def _engine_for(context: Context, ref: str | None) -> Engine:
    """Prepare the engine. If there is none, the error says which image would do without one."""
    try:
        return context.prepare_engine()
    except NoEngine as error:
        raise NoEngine(error.cause, f"{error.fix}\n{start_a_pod(ref)}" if ref else error.fix) from None


@dataclass(frozen=True)
class StoredCommitImage(ImageSource):
    """The platform's image of a commit: from this host, else from the registry."""

    context: Context
    sha: str
    config: Config | None = None  # Whose local name to look for, if not the context's.
    night: str | None = None  # On a wheel platform, the date of the wheel. By default, that of --sha.

    cost = _PULL

    @property
    def key(self) -> str:
        return local_ref(self.config or self.context.config, self.sha)

    def obtain(self) -> Image | None:
        if image := self.on_this_host():
            return image
        for tag in moving_tags(self.context.config, self.sha):
            if image := self._from_registry(tag):
                return image
        return None

    def on_this_host(self) -> Image | None:
        context = self.context
        image = _engine_for(context, pushed_ref(context, self.sha)).find(self.key)
        if image is None:
            return None
        if base := recipe_detail(image.labels, "reuse"):
            old, new = context.mirror.resolve(base), context.mirror.resolve(self.sha)
            if context.build_inputs(new).among(context.mirror.diff(old, new), old, new):
                context.progress.warn(
                    f"The image that --reuse made of {self.sha[:12]} is not exact, so it is not used."
                )
                return None
        return self._installed_earlier() if self._is_of_another_wheel(image) else image

    @cached_property
    def _wanted_night(self) -> str | None:
        named = requested_night(self.context) if self.context.config.platform.wheel and not self.night else None
        return named.date if named and named.source == self.sha else self.night

    def _is_of_another_wheel(self, image: Image) -> bool:
        """Tell whether the image has a nightly wheel of another night or accelerator than is wanted."""
        own = night_of(image)
        if own is None:
            return False
        if self._wanted_night not in (None, own.date):
            return True
        wanted, built_for = chosen_accelerator(self.context), accelerator_named(own.version)
        return bool(wanted and built_for and not wanted.agrees_with(built_for))

    def _installed_earlier(self) -> Image | None:
        """Find the wanted night's image through the records.

        Two nights of one commit share an image name, and the last build took it.
        """
        context = self.context
        for listing in local_listings(context.home):
            if (listing.category, listing.platform, listing.sha) == (BUILD, context.config.name, self.sha):
                with suppress(UsageError):  # A damaged record only costs an install.
                    built = Run.open(context.home.runs / listing.folder).record.image.id
                    image = context.engine.find(built) if built else None
                    is_alike = image and image.labels.get(PATCHES_LABEL) == patches_digest(context)
                    if image and is_alike and night_of(image) and not self._is_of_another_wheel(image):
                        return image
        return None

    def _from_registry(self, tag: str) -> Image | None:
        context, registry = self.context, self.context.registry
        if registry is None:
            return None
        remote = f"{registry.repository}:{tag}"
        if (image := pull(context, registry, remote)) is None:
            return None
        commit = image.labels.get(COMMIT_LABEL) or inspect(context, image, remote).commit
        # A tag's seven digits can belong to two commits.
        if (commit and commit != self.sha) or self._is_of_another_wheel(image):
            return None
        context.engine.tag(image, self.key)
        return image


def _check_the_name(engine: str) -> str:
    if engine in ("podman", "docker"):
        return f"Check the name: `{engine} images` lists those on this host."
    return "Name an image in a registry, or give the id of one that a run has used here."


@dataclass(frozen=True)
class NamedImage(ImageSource):
    """The image of this name or id. No other may take its place, so its absence is an error."""

    context: Context
    ref: str

    cost = _PULL

    @property
    def key(self) -> str:
        return self.ref

    def obtain(self) -> Image:
        context, ref = self.context, self.ref
        image = context.prepare_engine().find(ref)
        host = ref.partition("/")[0]
        if image is None and context.engine.runs_images and "/" in ref and host != "localhost":
            # The platform's password goes to the platform's registry only.
            is_ours = bool(context.registry and context.registry.repository.partition("/")[0] == host)
            registry = Registry(split_ref(ref)[0], lambda: context.lease.scratch, is_ours, lambda: context.web)
            image = pull(context, registry, ref)
        if image is None and context.engine.runs_in_place:
            raise NoImage(f"This container was not started from {ref}.", start_a_pod(ref))
        if image is None:
            raise NoImage(f"There is no image {ref}.", _check_the_name(context.engine.name))
        return image


@dataclass(frozen=True)
class RecordedImage(ImageSource):
    """The very image that a run used."""

    context: Context
    run: Run

    cost = _PULL

    @property
    def key(self) -> str:
        return self.run.record.image.id

    def obtain(self) -> Image | None:
        if (image := self._find()) is None:
            self.context.progress.warn(f"{self._where_it_went()} Another image of its commit takes its place.")
        return image

    def require(self) -> Image:
        """Return the image or raise, for a replay, in which no other image may take its place."""
        if (image := self._find()) is None:
            sha = self.run.record.sha
            fix = f"Build {sha[:12]} again and name it with --image, or test it with --fresh. Neither is exact."
            is_elsewhere = self.context.engine.runs_in_place and self._pushed_as
            raise InfraError(self._where_it_went(), start_a_pod(self._pushed_as) if is_elsewhere else fix)
        return image

    @property
    def _pushed_as(self) -> str:
        record, image = self.run.record, self.run.record.image
        tag = fixed_tag(self.context.config, record.sha, self.key)
        return f"{first_line(image.repository)}:{tag}" if image.repository else ""

    def _find(self) -> Image | None:
        record = self.run.record
        if not self.key:
            raise UsageError(f"Run {record.id} never had an image: {first_line(record.reason)}", "Name another run.")
        if local := _engine_for(self.context, self._pushed_as).find(self.key):
            is_of_commit = (local.labels.get(KIND_LABEL), local.labels.get(COMMIT_LABEL)) == ("commit", record.sha)
            if self.run.is_own or is_of_commit:  # An untrusted record may not pick among this host's other images.
                return local
        return self._from_registry() if record.image.repository else None

    def _from_registry(self) -> Image | None:
        context, registry, record = self.context, self.context.registry, self.run.record
        repository, digest = record.image.repository or "", record.image.digest
        if registry is None or registry.repository != repository:
            raise UsageError(
                f"The image of run {record.id} is in {first_line(repository)}, not the configured registry.",
                "If you trust it, name it with --registry, or name the image with --image.",
            )
        for ref in (f"{repository}@{digest}", self._pushed_as) if digest else (self._pushed_as,):
            # A push from another host can give the same image another digest, so the id decides.
            image = pull(context, registry, ref)
            if image and record.image.is_same(image.id, image.digests):
                return image
        return None

    def _where_it_went(self) -> str:
        record = self.run.record
        name = f"The image {self.key[:12]} of run {record.id}"
        if self.context.engine.runs_in_place:
            return f"{name} is not the one that this container was started from."
        if record.image.repository:
            return f"{name} has been removed from {record.image.repository}."
        return f"{name} is not on this host, and was never pushed."

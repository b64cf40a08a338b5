"""Make the image of one PyTorch with some packages beside it.

An image's id is a hash of all that is in it, so the same packages are installed once. It also gets a name for what was
asked, by which the next command finds it with no network. --fresh asks the indexes again.
"""

import hashlib
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from torchrepro.engine.base import FREE_SPACE, Image
from torchrepro.engine.packaged import Packaged, copy_to_edit
from torchrepro.images.contents import Contents, inspect
from torchrepro.images.labels import RECIPE_LABEL, TORCH_LABEL, recipe_label, torch_of
from torchrepro.images.package_index import IndexFile
from torchrepro.images.published.catalog import Catalog, Wheel, is_for_python, named_index, published_config
from torchrepro.images.published.names import FORMS, TorchName, python_in
from torchrepro.images.published.pythons import Base, base_with, choose_python, describe_python, on_host
from torchrepro.images.published.uv import Installer, Unusable, pins_of
from torchrepro.images.scripts import Script, run_script
from torchrepro.images.stored import NamedImage, NoImage
from torchrepro.images.wheel import local_wheel, torch_in
from torchrepro.images.wheel_index import fits
from torchrepro.model.plan import PACKAGES, Mount
from torchrepro.model.record import InstalledTorch, TorchKind
from torchrepro.results.tracebacks import last_exception
from torchrepro.util.cache import file_sha256
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import UsageError
from torchrepro.util.state import locked, require_space
from torchrepro.util.text import without_credentials
from torchrepro.util.units import show_size
from torchrepro.workspace.agreement import accelerator_named
from torchrepro.workspace.context import Context

_PREPARE = Script("prepare_packages.py", failure="torch does not import", error=Unusable, timeout=3600)
_UNPACKED = 2.2  # How much larger torch's wheels get.
_WORTH_TELLING = 2**26
_BUILT_FOR_ONE_TORCH = ("torch", "pytorch-", "triton", "nvidia-", "cuda-")
_FREE = "`torchrepro gc` frees what has not been used for 30 days, or for --older-than."


@dataclass(frozen=True)
class Extras:
    """What is wanted beside torch."""

    pip: tuple[str, ...] = ()
    for_tests: bool = False
    requires_python: str = ""
    pins: tuple[str, ...] = ()  # Of a record, to get its very packages again.
    liked: tuple[str, ...] = ()  # Those of another version in the same search, so that as little as possible differs.
    insists: bool = False  # On `liked`, even where this torch asks for other versions.


def _constraints(context: Context, version: str, extras: Extras) -> list[str]:
    """List the config's limits for this torch. What the user says of a package's version goes before them."""
    try:
        release = ".".join(map(str, Version(version).release))
    except InvalidVersion:
        return []
    limits = (
        line.replace("{version}", release)
        for versions, lines in published_config(context).constraints.items()
        if SpecifierSet(versions).contains(release)
        for line in lines
    )
    own = {canonicalize_name(one.name) for one in map(Requirement, extras.pip) if one.specifier or one.url}
    return [*(line for line in limits if canonicalize_name(Requirement(line).name) not in own), *extras.pins]


def _requirements(context: Context, extras: Extras) -> list[str]:
    files = published_config(context).for_tests if extras.for_tests else ()
    lines = (line for file in files for line in context.config.docker_file(file).read_text("utf-8").splitlines())
    return [*extras.pip, *lines]


def _of_indexes(pins: Sequence[str]) -> list[str]:
    """Leave out a wheel file of torch, which goes by its content and not by its place."""
    return [pin for pin in pins if not pin.startswith("torch @")]


def is_free_of_torch(package: str) -> bool:
    """Tell whether one version of a package could work with several of torch."""
    return not package.startswith(_BUILT_FOR_ONE_TORCH)


def finished(context: Context, ref: str) -> Image | None:
    """Look up an image that was installed to the end."""
    found = context.prepare_engine().find_packaged(ref)
    return found if found and torch_of(found) else None


@dataclass(frozen=True)
class Request:
    """One image to make."""

    context: Context
    kind: TorchKind
    name: str  # For --torch.
    extras: Extras
    base: Base
    version: str
    torch: str = ""  # The requirement that installs it. It is empty if the base has it.
    index: str = ""
    present: Mapping[str, str] | None = None  # The base's packages.
    content: str = ""  # A hash of a wheel file.

    def _installer(self) -> Installer:
        glibc = "2_40" if self.torch else "2_28"
        context = self.context
        only_wheels = not context.is_trusted or (context.has_inline_packages and context.engine.isolated)
        return Installer(context, self.base.python, self.index, glibc, only_wheels)

    def _pins(self) -> list[str]:
        context, wanted = self.context, _requirements(self.context, self.extras)
        if self.torch:
            wanted = [self.torch, *published_config(context).packages, *wanted]
        if not wanted:
            return []
        limits = _constraints(context, self.version, self.extras)
        liked = () if self.present else self.extras.liked
        pins = self._installer().resolve(wanted, limits, self.present or {}, liked)
        forced = {pin.partition("==")[0]: pin for pin in liked if self.extras.insists and is_free_of_torch(pin)}
        return [forced.get(pin.partition("==")[0], pin) for pin in pins]

    def image(self) -> Image:
        """Find or make the image. Raises Unusable if its packages do not go together, or torch does not import."""
        context, engine = self.context, self.context.prepare_engine()
        pins = self._pins()
        asked = (self.name, self.content, self.extras.pip, self.extras.for_tests)
        parts = (engine.name, self.base.digest, _of_indexes(pins), asked)
        image_id = hashlib.sha256(msgspec.json.encode(parts)).hexdigest()
        with locked(context.home.cache / "locks" / f"packages-{image_id[:16]}", context.progress.say):
            return finished(context, image_id) or self._make(image_id, pins)

    def _make(self, image_id: str, pins: Sequence[str]) -> Image:
        context, engine, draft = self.context, self.context.engine, self.context.workspace.container_name("packages")
        try:
            site = engine.draft(draft)
            site.mkdir()
            if pins:
                self._install(pins, site)
                self._prepare(site)
            image = engine.add(draft, image_id, self.base.below)
        finally:
            engine.discard(draft)
        contents = inspect(context, replace(image, labels={**image.labels, TORCH_LABEL: ""}), image.id)
        return engine.relabel(image, self._labels(contents, pins))  # Only now does it count as finished.

    def _install(self, pins: Sequence[str], site: Path) -> None:
        context, installer = self.context, self._installer()
        size = installer.download_size(pins)
        what = f"torch {self.version}" if self.torch else ", ".join(self.extras.pip) or "what the tests need"
        context.progress.say(f"Installing {what}{f', a download of {show_size(size)}' * (size > _WORTH_TELLING)}.")
        if size > _WORTH_TELLING:
            context.workspace.once(_FREE, lambda: context.progress.say(_FREE))
        require_space(site, int(size * _UNPACKED), what, FREE_SPACE)
        if context.engine.isolated:
            installer.install(pins, site)
        else:  # Nothing keeps a step from editing them, and that must not reach uv's cache.
            installer.install(pins, linked := site.with_name("linked"))
            copy_to_edit(linked, site)
            shutil.rmtree(linked)

    def _prepare(self, site: Path) -> None:
        below = self.base.below
        base = Image(below.base, below.labels)
        try:
            mounts = {Mount("packages", PACKAGES, writable=True): site}
            run_script(self.context, base, _PREPARE, PACKAGES, mounts=mounts, python=below.python)
        except Unusable as error:
            raise Unusable(f"torch does not import: {last_exception(error.cause) or error.cause}") from None

    def _labels(self, contents: Contents, pins: Sequence[str]) -> dict[str, str]:
        torch = InstalledTorch(
            kind=self.kind,
            name=without_credentials(self.name),
            version=contents.torch.version or self.version,
            build=str(contents.torch.accelerator or ""),
            python=contents.python,
            pip=self.extras.pip,
            pins=tuple(map(without_credentials, _of_indexes(pins))),
            present=tuple(pins_of(packages_of(contents))) if self.kind == "environment" else (),
            for_tests=self.extras.for_tests,
        )
        labels = {**self.base.below.labels, TORCH_LABEL: msgspec.json.encode(torch).decode()}
        return labels | ({RECIPE_LABEL: recipe_label("wheel", self.version)} if self.torch else {})


def remembered(context: Context, asked: Sequence[object], make: Callable[[], Image]) -> Image:
    """Return the image that was made for the same request, or else make it."""
    engine = context.prepare_engine()
    ref = digest_of(engine.name, sys.base_prefix, published_config(context), named_index(context), *asked)
    image = None if context.options.fresh else finished(context, ref)
    if image is None:
        engine.tag(image := make(), ref)
    return image


def of_wheel(context: Context, wheel: Wheel, python: str, extras: Extras) -> Image:
    """Get the image of a published wheel."""
    version = str(wheel.version)

    def make() -> Image:
        kind: TorchKind = "nightly" if wheel.version.is_devrelease else "release"
        base = base_with(context, python)
        return Request(context, kind, version, extras, base, version, f"torch=={version}", wheel.index).image()

    return remembered(context, (version, wheel.index, python, replace(extras, requires_python="")), make)


def packages_of(contents: Contents) -> dict[str, str]:
    return {name[4:]: version for name, version in contents.packages.items() if name.startswith("pip:")}


def beside(context: Context, name: TorchName, base: Base, extras: Extras) -> Image:
    """Get the image of a base that has torch already."""

    def make() -> Image:
        bare = Request(context, name.kind, name.text, Extras(), base, "").image()
        if not (extras.pip or extras.for_tests):
            return bare
        contents = inspect(context, bare, bare.id)
        present = {"torch": contents.torch.version or "0"} | packages_of(contents)
        on = base if base.below.python else replace(base, python=contents.python.rpartition(".")[0])
        index = Catalog(context, ()).folder_for(present["torch"], contents.torch.accelerator)
        return Request(context, name.kind, name.text, extras, on, present["torch"], "", index, present).image()

    return remembered(context, (name.text, base.digest, extras), make)


def _base_of_image(image: Image) -> Base:
    if torch := torch_of(image):
        raise UsageError(f"No packages can be added to the image of {torch.name}.", f"Give --torch {torch.name}.")
    return Base(Packaged(image.id, dict(image.labels), dict(image.env)), "", image.id)


def with_packages(context: Context, image: Image, pip: tuple[str, ...]) -> Image:
    """Add the packages of --pip to a commit's image."""
    try:
        return beside(context, TorchName("image", image.id), _base_of_image(image), Extras(pip))
    except Unusable as error:
        raise UsageError(f"The packages of --pip do not go with this torch. {error.cause}", "Change --pip.") from None


@dataclass(frozen=True)
class Named:
    """A name of the user's, as far as it can be looked up without installing anything."""

    context: Context
    name: TorchName
    catalog: Catalog

    def _file(self) -> Path:
        return self.context.workspace.once(self.name, lambda: local_wheel(self.context, self.name.text))

    def _python(self) -> Path:
        python = python_in(Path(self.name.text))
        assert python
        return python

    def _own_image(self) -> Image:
        try:
            return NamedImage(self.context, self.name.text).obtain()
        except NoImage as error:
            if ":" in self.name.text:
                raise
            raise UsageError(f"{error.cause} There is no such folder either.", f"Name {FORMS}.") from None

    def supports(self, python: str) -> bool:
        """Tell whether it goes with this X.Y. An image brings its own Python, and leaves the others free."""
        if self.name.is_published:
            return any(is_for_python(wheel.file, python) for wheel in self.catalog.wheels_of(self.name))
        if self.name.kind == "wheel":
            _, version, _, tags = parse_wheel_filename(self._file().name)
            file = IndexFile("", version, tags, "", "", False, "")
            return is_for_python(file, python) and fits(self.context, list(map(str, tags)))
        return self.name.kind == "image" or describe_python(self.context, self._python()).short == python

    def image(self, python: Callable[[], str], extras: Extras) -> Image:
        context, name = self.context, self.name
        if name.kind == "image":
            return beside(context, name, _base_of_image(self._own_image()), extras)
        if name.kind == "environment":
            if not describe_python(context, self._python()).has_torch:
                raise UsageError(f"{name.text} has no torch.", "Name an environment that has, or a version.")
            return beside(context, name, on_host(context, self._python(), with_its_packages=True), extras)
        if name.kind == "wheel":
            return self._of_file(python(), extras)
        version = python()
        wheels = [one for one in self.catalog.wheels_of(name) if is_for_python(one.file, version)]
        wheel = next((one for one in wheels if f"torch=={one.version}" in extras.pins), wheels[0])
        image = of_wheel(context, wheel, version, extras)
        torch, build = torch_of(image), accelerator_named(name.text)
        if torch and build and accelerator_named(torch.version) != build:
            raise UsageError(f"Only {torch.version} could be had, and not {name.text}.", "Drop the version's +suffix.")
        return image

    def _of_file(self, python: str, extras: Extras) -> Image:
        context, file = self.context, self._file()

        def make() -> Image:
            torch, base = torch_in(file), base_with(context, python)
            version = torch.version or ""
            request = Request(context, "wheel", self.name.text, extras, base, version, f"torch @ {file.as_uri()}")
            index = self.catalog.folder_for(version, accelerator_named(file.name))
            return replace(request, index=index, content=file_sha256(file)).image()

        status = file.stat()
        return remembered(context, (str(file), status.st_size, status.st_mtime_ns, status.st_ino, python, extras), make)


def unusable(name: str, cause: str, extras: Extras) -> UsageError:
    fix = "Name another version or --python" + (", or change --pip." if extras.pip else ".")
    return UsageError(f"{name} cannot be used. {cause}", fix)


def shared_python(context: Context, named: Sequence[Named], extras: Extras) -> str:
    """Choose the Python for the wheels among these, and for those between them."""
    return choose_python(context, {one.name.text: one.supports for one in named}, extras.requires_python)

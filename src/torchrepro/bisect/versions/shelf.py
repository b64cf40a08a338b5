"""The versions that a search can try, in their order, and the image of each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from packaging.version import InvalidVersion, Version

from torchrepro.engine.base import Image
from torchrepro.images.contents import inspect
from torchrepro.images.labels import torch_of
from torchrepro.images.layers import NotInstalled, layered_like
from torchrepro.images.published.catalog import Catalog, Listing, Wheel, builds_named, is_for_python
from torchrepro.images.published.for_runs import say_once
from torchrepro.images.published.install import Extras, Named, is_free_of_torch, of_wheel, packages_of, shared_python
from torchrepro.images.published.names import TorchName
from torchrepro.images.published.pythons import base_with
from torchrepro.images.published.uv import Unusable, pins_of
from torchrepro.images.wheel_index import Night
from torchrepro.model.record import InstalledTorch
from torchrepro.util.errors import UsageError
from torchrepro.util.text import first_line
from torchrepro.workspace.agreement import Accelerator
from torchrepro.workspace.context import Context

_INSTALL = 40.0  # In runs of a check.


@dataclass(frozen=True)
class Stop:
    """A version on the way from one end to the other."""

    version: Version  # Without its +suffix.
    label: str
    # None for one of the user's own, which has the id of its `image`, and for one that is for other Pythons.
    wheel: Wheel | None = field(default=None, compare=False)
    image: str = ""
    liked: tuple[str, ...] | None = None  # The packages to prefer, if not those of the whole search.
    insists: bool = False  # On those, whatever its torch asks for.

    @property
    def night(self) -> Night | None:
        day = str(self.version.dev)
        return Night(f"{day[:4]}-{day[4:6]}-{day[6:]}", self.label) if len(day) == len("20260821") else None

    @property
    def release(self) -> str | None:
        return None if self.version.is_prerelease else str(self.version)


class Shelf:
    """Installs versions as a search asks for them. One that does not install or import is skipped, with the reason."""

    def __init__(self, context: Context, names: Sequence[TorchName], extras: Extras) -> None:
        self.context, self.extras = context, extras
        self.skipped: dict[Stop, str] = {}
        self.gate: Callable[[Image], str] | None = None  # It says why a version cannot use the GPUs.
        self.model: Image | None = None  # Each version then gets the project as this image has it.
        self._images: dict[Stop, Image] = {}
        self._with_project: dict[tuple[Stop, str], Image] = {}
        self._gated: set[Stop] = set()
        self.catalog = Catalog(context, builds_named(names))
        self._named = [Named(context, name, self.catalog) for name in names]
        sides = zip(("bad", "good"), self._named[::-1], strict=False)
        own = {one.name: self._own_end(one, side) for side, one in sides if not one.name.is_published}
        # The versions in between are built for what the user's own torch is.
        if builds := [Accelerator(*self.torch(stop).build.split()) for stop in own.values()]:
            self.catalog = Catalog(context, [*builds_named(names), *builds])
        self.ends = [own.get(name) or self._published_end(name) for name in names]
        if any(name.is_published for name in names):
            base_with(context, self.python)  # If the engine cannot have it, that shows before there is a record.

    @cached_property
    def python(self) -> str:
        return shared_python(self.context, self._named, self.extras)

    def _own_end(self, named: Named, side: str) -> Stop:
        try:
            image = named.image(lambda: self.python, self.extras)
        except Unusable as error:
            raise UsageError(f"{named.name.text} cannot be used. {error.cause}", "Name another end.") from None
        torch = torch_of(image)
        assert torch
        try:
            version = Version(Version(torch.version).public)
        except InvalidVersion:
            raise UsageError(f"{torch.name} has a torch with no valid version.") from None
        stop = Stop(version, f"{torch.version} (the {side} {torch.kind})", image=image.id)
        self._add(stop, image)
        return stop

    def _published_end(self, name: TorchName) -> Stop:
        return self._stop(self.catalog.wheels_of(name))

    def _stop(self, wheels: Sequence[Wheel]) -> Stop:
        wheel = next((one for one in wheels if is_for_python(one.file, self.python)), None)
        version = (wheel or wheels[0]).version
        return Stop(Version(version.public), str(version), wheel)

    def between(self, listing: Listing, first: Stop, last: Stop) -> list[Stop]:
        """List a listing's versions between two, in order from the first. Either of them may be the older."""
        low, high = sorted((first.version, last.version))
        inner = [self._stop(wheels) for version, wheels in listing.items() if low < version < high]
        return inner if first.version < last.version else inner[::-1]

    def releases_before(self, stop: Stop) -> Iterator[Stop]:
        """Yield earlier releases at doubling distances, and at last the oldest that this Python can have."""
        earlier = (self._stop(wheels) for version, wheels in self.catalog.releases.items() if version < stop.version)
        usable, distance = [one for one in earlier if one.wheel][::-1], 1
        while distance < len(usable):
            yield usable[distance - 1]
            distance *= 2
        yield from usable[-1:]

    @property
    def installed(self) -> list[Stop]:
        stops = {image.id: stop for stop, image in reversed(self._images.items()) if stop.liked is None}
        return sorted(stops.values(), key=lambda stop: stop.version)

    def at_hand(self, stop: Stop) -> Image | None:
        return self._with_project.get((stop, self.model.id)) if self.model else self._images.get(stop)

    def is_skipped(self, stop: Stop) -> bool:
        if stop.wheel is None and stop not in self._images:
            self.skipped.setdefault(stop, f"It has no wheel for Python {self.python}.")
        return stop in self.skipped

    def cost(self, stop: Stop) -> float:
        return 0.0 if stop in self._images else _INSTALL

    def _add(self, stop: Stop, image: Image) -> None:
        """Keep a version's image. All later ones prefer the packages of the first, which may be months old."""
        self._images[stop] = image
        self.context.lease.note_image(image.id)
        if len(self._images) == 1:
            self.extras = replace(self.extras, liked=self.packages(stop))

    def _skip(self, stop: Stop, why: str) -> None:
        self.skipped[stop] = first_line(why, 500)
        self.context.progress.warn(f"Skipping {stop.label}. {self.skipped[stop]}")

    def image(self, stop: Stop) -> Image | None:
        """Install a version. Returns None if it is skipped. A fault of the host or the network is raised."""
        if stop.wheel and stop not in self._images and stop not in self.skipped:
            extras = self.extras if stop.liked is None else replace(self.extras, liked=stop.liked, insists=stop.insists)
            try:
                self._add(stop, image := of_wheel(self.context, stop.wheel, self.python, extras))
                say_once(self.context, image)
            except Unusable as error:
                self._skip(stop, error.cause)
        if self.gate and stop in self._images and stop not in self._gated:
            if why := self.gate(self._images[stop]):
                self._skip(stop, why)
            self._gated.add(stop)
        if self.model and stop in self._images and not (stop in self.skipped or self.at_hand(stop)):
            try:
                self._with_project[stop, self.model.id] = layered_like(self.context, self._images[stop], self.model)
            except NotInstalled as error:
                self._skip(stop, error.cause)
        return None if stop in self.skipped else self.at_hand(stop)

    def packages(self, stop: Stop) -> tuple[str, ...]:
        """Pin all of an installed version's packages but torch."""
        image = self._images[stop]
        return tuple(pins_of(packages_of(inspect(self.context, image, image.id))))

    def versions(self, stop: Stop) -> dict[str, str]:
        return dict(pin.split("==") for pin in self.packages(stop))

    def differing(self, one: Stop, other: Stop) -> list[str]:
        """Name the packages that two installed versions have in other versions, though they might do with one."""
        first, second = self.versions(one), self.versions(other)
        return [name for name in first if is_free_of_torch(name) and second.get(name, first[name]) != first[name]]

    def commit(self, stop: Stop) -> str | None:
        """Return the commit that an installed torch says it is of. A nightly wheel's is on the branch `nightly`."""
        image = self._images.get(stop)
        return inspect(self.context, image, image.id).commit if image else None

    def torch(self, stop: Stop) -> InstalledTorch:
        found = torch_of(self._images[stop])
        assert found
        return found

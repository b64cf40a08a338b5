"""Where binaries come from: a platform either compiles any commit, or installs the wheels that nights published.

`supply_of` is the one place in bisect that asks which of the two a platform does.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from torchrepro.bisect.commits.places import End, Place
from torchrepro.bisect.commits.wheel_ends import nearest_wheel, position_among_nights
from torchrepro.bisect.commits.wheels import PublishedImage, passed_over, published_nights
from torchrepro.images.build import NewlyBuiltImage
from torchrepro.images.source import ImageSource
from torchrepro.images.stored import StoredCommitImage
from torchrepro.workspace.context import Context

_ONLY_WHEELS = (
    "Going further takes a compile, and this platform installs published wheels and compiles nothing."
    " A platform that compiles can go on between the two nights."
)
_NO_ENGINE = "Going further takes other binaries than this image has. Go on where there is podman or Docker."


@dataclass(frozen=True)
class Supply:
    """The binaries of a platform that compiles. Any commit can have some, and nights make no difference."""

    context: Context

    from_source: ClassVar[bool] = True
    has_inner_images: ClassVar[bool] = True  # Images of the commits between the ends may be used.
    noun: ClassVar[str] = "commit"  # What an end has to be, for messages.
    fetch_cost: ClassVar[float] = StoredCommitImage.cost  # Of an image between the ends that is not on this host.

    @property
    def has_one_image(self) -> bool:
        """Whether we are inside the bad end's image with no engine. Every probe then has its binaries."""
        return self.context.engine.runs_in_place

    @property
    def compiles(self) -> bool:
        return self.from_source and not self.has_one_image

    @property
    def why_no_compile(self) -> str:
        return _NO_ENGINE if self.has_one_image else _ONLY_WHEELS

    @cached_property
    def nightly_sources(self) -> set[str]:
        """The commits that nightlies were cut from."""
        return {nightly.source for nightly in self.context.mirror.nightlies()}

    def place(self, sha: str, night: str | None) -> Place:
        """Name a commit, with its night if that makes a difference here."""
        return Place(sha)

    def latest(self) -> End:
        """Return the latest nightly as an end."""
        return End(self.context.mirror.latest_source())

    def usable_end(self, end: End, flag: str, is_older: bool) -> End:
        """Move an end that can have no binaries to the nearest place that can, widening the range."""
        return end

    def is_older(self, one: Place, other: Place) -> bool:
        """Order two places for `usable_end`. Here that moves nothing, so any answer will do."""
        return False

    def maker(self, place: Place) -> ImageSource:
        """Return the way to make an image for an end that has none."""
        return NewlyBuiltImage(self.context, place.sha)

    def fetchers(self, sha: str) -> list[ImageSource]:
        """List the ways to get a commit's image with no compile, in the order in which they are tried."""
        return [StoredCommitImage(self.context, sha)]

    def is_published(self, sha: str) -> bool:
        """Whether a commit has binaries outside of any image."""
        return False

    def passed_over(self, first: Place, last: Place) -> list[str]:
        """Say for each night between two places why its binaries were not tried."""
        return []


class WheelSupply(Supply):
    """The binaries of a platform that installs published wheels. Only nights have some, and nothing is compiled."""

    from_source = False
    noun = "wheel"
    fetch_cost = PublishedImage.cost

    def place(self, sha: str, night: str | None) -> Place:
        return Place(sha, night)

    def latest(self) -> End:
        mirror = self.context.mirror
        return End(mirror.latest_source(), mirror.nightlies()[0].date)

    def usable_end(self, end: End, flag: str, is_older: bool) -> End:
        return nearest_wheel(self.context, end, flag, is_older)

    def is_older(self, one: Place, other: Place) -> bool:
        return position_among_nights(self.context, one) < position_among_nights(self.context, other)

    def maker(self, place: Place) -> ImageSource:
        return PublishedImage(self.context, place)

    def fetchers(self, sha: str) -> list[ImageSource]:
        # What a commit broke shows on its first night.
        return [*super().fetchers(sha), PublishedImage(self.context, Place(sha), prefers_oldest=True)]

    def is_published(self, sha: str) -> bool:
        return sha in self.nightly_sources and any(night.source == sha for night in published_nights(self.context))

    def passed_over(self, first: Place, last: Place) -> list[str]:
        return passed_over(self.context, first, last)


class VersionSupply(Supply):
    """The binaries of a search between two installed versions. There are no others."""

    from_source = False
    has_inner_images = False


def supply_of(context: Context) -> Supply:
    if context.is_between_versions:
        return VersionSupply(context)
    return WheelSupply(context) if context.config.platform.wheel else Supply(context)

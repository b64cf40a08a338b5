"""What every way to get an image offers, and how one of several is taken."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

from torchrepro.engine.base import Image


class BuildFailed(Exception):
    """A step of a build did not pass, and the build's record says why."""


class ImageSource(ABC):
    """One way to get an image of a commit. Making one does nothing; only `obtain` acts."""

    cost: ClassVar[float]  # Roughly, at worst, in runs of one test.

    @property
    @abstractmethod
    def key(self) -> str:
        """Tells this image from the commit's others: the name to look it up by, or the recipe to label it with."""

    def add_steps(self) -> None:  # noqa: B027
        """Add the steps of `obtain` to the record of a dry run. A source that only looks an image up has none."""

    @abstractmethod
    def obtain(self) -> Image | None:
        """None only if this source has no such image. A failure is raised, so that the next source cannot hide it."""


def first_image(sources: Iterable[ImageSource]) -> Image | None:
    for source in sources:
        if image := source.obtain():
            return image
    return None

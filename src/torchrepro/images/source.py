"""`ImageSource` is one way to get an image, such as from this host, the registry, a wheel or a compile.

A command lists the sources that its options allow, and takes the first that has the image. A source that fails, such as
a registry that cannot be reached, ends the search.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

from torchrepro.engine.base import Image


class BuildFailed(Exception):
    """A step of a build did not pass, and the build's record says why."""


class ImageSource(ABC):
    """One way to get an image of a commit. Making one does nothing; only `obtain` acts."""

    cost: ClassVar[float]  # The most that `obtain` takes, roughly, counted in runs of one test.

    @property
    @abstractmethod
    def key(self) -> str:
        """What tells this image from the commit's others: the name to look it up by, or the recipe to label it with."""

    def add_steps(self) -> None:  # noqa: B027
        """Add the steps of `obtain` to the record of a dry run. A source that only looks an image up has none."""

    @abstractmethod
    def obtain(self) -> Image | None:
        """Return the image, or None only if this source has none.

        A failure raises, so the next source cannot hide it.
        """


def first_image(sources: Iterable[ImageSource]) -> Image | None:
    for source in sources:
        if image := source.obtain():
            return image
    return None

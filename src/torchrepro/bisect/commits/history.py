"""The history of a repository other than PyTorch's, for the same search to run on."""

from abc import ABC, abstractmethod
from typing import Protocol

from torchrepro.bisect.commits.commit_range import CommitRange, Sources
from torchrepro.engine.base import Image
from torchrepro.images.overlay import Changes
from torchrepro.probe.probe import Layer
from torchrepro.upstream.buildinputs import Rules
from torchrepro.upstream.patches import Patches
from torchrepro.upstream.repository import Repository


class Maker(Protocol):
    """Builds the commits of one repository, with all others held still."""

    def built(self, sources: Sources) -> Image | None:
        """Find the image of an earlier build."""

    def build(self, sources: Sources, is_end: bool) -> Image | None:
        """Build, unless that has been done. Returns None if the sources do not build."""

    def is_broken(self, sources: Sources) -> bool:
        """Whether they have failed to build in this command."""


class History(Maker, ABC):
    """A project, a submodule or the target of a pin, with the way to get an image of any of its commits."""

    name: str  # A finding's `repository`.
    repository: Repository
    key: str  # Tells it from the same repository on other binaries.
    layers: tuple[Layer, ...] = ()  # What every image gets on top.

    @property
    @abstractmethod
    def cost(self) -> float:
        """Estimate one build, in test runs. Infinite if none is allowed."""

    def rules(self, good: str, bad: str) -> Rules:
        return Rules()

    def commit_range(self, good: str, bad: str) -> CommitRange:
        good, bad = map(self.repository.resolve, (good, bad))
        return CommitRange.of(Patches(self.repository), good, bad, self.rules(good, bad))

    def overlay(self, base: Image, changes: Changes) -> Image:
        """Lay changes that need no build over an image. Under the default rules there are none."""
        raise NotImplementedError

    def path_of(self, test_file: str) -> str | None:
        """Return where this repository has a test's file, if it does."""
        return None

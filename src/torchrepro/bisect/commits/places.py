"""The places in PyTorch's history that a bisection starts from."""

from dataclasses import dataclass, field

from torchrepro.bisect.commits.history import History
from torchrepro.engine.base import Image
from torchrepro.model.run import Run


@dataclass(frozen=True)
class Place:
    """A commit and, where binaries are published wheels, the night of its wheel. Two nights can share a commit."""

    sha: str
    night: str | None = None  # A date. With None, any binaries of the commit will do.

    @property
    def argument(self) -> str:
        """What names it on a command line."""
        return self.night or self.sha

    def is_earlier_night_than(self, other: "Place") -> bool:
        return bool(self.night and other.night and self.night < other.night)

    def is_same_as(self, other: "Place") -> bool:
        """Whether both are one commit, and no two nights tell them apart."""
        return self.sha == other.sha and not (self.night and other.night and self.night != other.night)


@dataclass(frozen=True, kw_only=True)
class End(Place):
    """The good or the bad end of a range: a place, and what is known of its image."""

    ref: str | None = None  # An image that the user says is of this commit.
    run: Run | None = None  # A run that tested it.
    image: Image | None = field(default=None, compare=False)  # One that was made for it.
    history: History | None = None  # If its commit is not PyTorch's.
    name: str = field(default="", compare=False)  # As the user gave it, if they did.

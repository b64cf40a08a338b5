"""A probe says what to run, on which image, and how often. Making one does nothing: `ProbeRunner.run` runs it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from torchrepro.engine.base import Image
from torchrepro.probe.hangs import HangWatch, Patience
from torchrepro.probe.metric import NoNumber
from torchrepro.probe.trials import Scope, Target, Trial
from torchrepro.runner.recorder import FinishedStep

LayerKind = Literal["python", "undo", "suite", "packages", "pip"]
# Verdicts are stored under keys that are made of these marks, in this order.
_MARKS: dict[LayerKind, str] = {"python": "+", "undo": "-", "suite": "@", "packages": "&", "pip": "^"}


@dataclass(frozen=True)
class Layer:
    """Files to lay over an image. Two layers of one kind and name hold the same files."""

    kind: LayerKind
    name: str  # A commit, or a digest.
    lay: Callable[[Image], Image | None] = field(compare=False)  # Returns None if they cannot be laid.


@dataclass(frozen=True)
class LayeredImage:
    """A description of an image: one that exists, and the layers to put on it, lowest first."""

    base: Image
    layers: tuple[Layer, ...] = ()

    @property
    def key(self) -> str:
        """A name for what it is made of. The image itself gets a new id each time that it is made."""
        names = (mark + layer.name for kind, mark in _MARKS.items() for layer in self.layers if layer.kind == kind)
        return self.base.id + "".join(names)

    def with_layer(self, layer: Layer) -> "LayeredImage":
        return LayeredImage(self.base, (*self.layers, layer))


@dataclass(frozen=True)
class Check:
    """A test or command, the way to run it, and what to read from the run."""

    target: Target
    scope: Scope
    metric: str | None = None  # Read this number in place of a pass or a failure: time, memory, or a pattern.
    after: tuple[str, ...] | None = None  # Collect the whole file, and run these tests first in the same process.
    known_failure: str | None = None  # The signature of a failure that is no reason to suspect the GPUs.


@dataclass(frozen=True)
class Probe:
    """A check on an image. It is one step of the record, whatever its count."""

    check: Check
    image: LayeredImage | None = None  # None stands for the image that the check's step names.
    count: int = 1  # The most tries to make. Only a test that runs alone gets several, in forks of one import.
    riders: tuple[Target, ...] = ()  # Tests with the same step, to try after it in forks of its import. `count` is 1.
    patience: Patience = field(default_factory=Patience)  # When to stop it before its timeout.


@dataclass(frozen=True)
class ProbeResult:
    """How a probe went, and the step of the record that ran it."""

    step: FinishedStep
    trials: tuple[Trial, ...] = ()  # At least one, unless the check has a metric.
    number: float | NoNumber | None = None  # None unless the check has a metric.
    riders: tuple[Trial | None, ...] = ()  # Of the first riders, as far as they ran. None for one that was cut off.
    watch: HangWatch = field(default_factory=HangWatch)

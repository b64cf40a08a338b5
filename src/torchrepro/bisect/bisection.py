"""What the searches of one command share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torchrepro.bisect.commits.builder import BisectBudget, Builder
from torchrepro.bisect.commits.commit_range import CommitRange
from torchrepro.bisect.commits.stored_images import End, StoredImages
from torchrepro.engine.base import Image
from torchrepro.runner.recorder import Recorder
from torchrepro.workspace.context import Context


@dataclass
class Bisection:
    """What the searches of all tests share."""

    recorder: Recorder
    stored_images: StoredImages
    budget: BisectBudget
    builders: dict[tuple[str, bool], Builder] = field(default_factory=dict)
    overlays: dict[str, Image] = field(default_factory=dict)
    commit_ranges: dict[tuple[str, str], CommitRange] = field(default_factory=dict)
    suspicions: dict[tuple[str, str], list[Mapping[str, float]]] = field(default_factory=dict)
    gpus_counted: bool = False

    @property
    def context(self) -> Context:
        return self.recorder.context

    def commit_range(self, good: End, bad: End) -> CommitRange:
        if (good.sha, bad.sha) not in self.commit_ranges:
            self.commit_ranges[good.sha, bad.sha] = CommitRange.between(self.context, good.sha, bad.sha)
        return self.commit_ranges[good.sha, bad.sha]

"""What the searches of one command share: the record, the budget, the images and the builds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from torchrepro.bisect.commits.builder import BisectBudget, Builder
from torchrepro.bisect.commits.commit_range import CommitRange
from torchrepro.bisect.commits.places import End, Place
from torchrepro.bisect.commits.stored_images import StoredImages
from torchrepro.bisect.habits import Habits, must_run_alone
from torchrepro.bisect.riders import Riders
from torchrepro.probe.lanes import Lanes
from torchrepro.probe.runner import ProbeRunner
from torchrepro.probe.trials import Scope, Target
from torchrepro.runner.recorder import Recorder
from torchrepro.util.digest import digest_of
from torchrepro.workspace.context import Context


@dataclass
class Bisection:
    recorder: Recorder
    stored_images: StoredImages
    budget: BisectBudget
    builders: dict[tuple[str, bool], Builder] = field(default_factory=dict)
    commit_ranges: dict[tuple[str, str], CommitRange] = field(default_factory=dict)
    # For each range and each commit of it, the chance that test selection gives each file of being broken there.
    suspicions: dict[tuple[str, str], list[Mapping[str, float]]] = field(default_factory=dict)
    riders: Riders = field(default_factory=Riders)
    _habits: dict[str, Habits] = field(default_factory=dict)

    @property
    def context(self) -> Context:
        return self.recorder.context

    @cached_property
    def runner(self) -> ProbeRunner:
        return ProbeRunner(self.recorder, counts_gpus=True)

    @cached_property
    def lanes(self) -> Lanes:
        return Lanes(self.recorder)

    def habits(self, target: Target, scope: Scope) -> Habits:
        """Return what is known of how to run a test, whichever search has learnt it."""
        key = digest_of(target.id, target.variant, scope, target.step)
        return self._habits.setdefault(key, Habits(must_run_alone(target)))

    def commit_range(self, good: Place, bad: Place) -> CommitRange:
        if (good.sha, bad.sha) not in self.commit_ranges and isinstance(bad, End) and bad.history:
            self.commit_ranges[good.sha, bad.sha] = bad.history.commit_range(good.sha, bad.sha)
        if (good.sha, bad.sha) not in self.commit_ranges:
            self.commit_ranges[good.sha, bad.sha] = CommitRange.between(self.context, good.sha, bad.sha)
        return self.commit_ranges[good.sha, bad.sha]

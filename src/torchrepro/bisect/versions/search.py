"""Lead a search between versions through its stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from torchrepro.answers.findings import Finding
from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.versions.commits import CommitStage
from torchrepro.bisect.versions.failure import FailureStages, Pair
from torchrepro.bisect.versions.metric import MetricStages
from torchrepro.bisect.versions.request import VersionRequest
from torchrepro.bisect.versions.shelf import Shelf, Stop
from torchrepro.probe.trials import Target
from torchrepro.util.errors import TorchreproError
from torchrepro.util.text import first_line
from torchrepro.util.units import plural


@dataclass
class VersionSearch:
    """One check's search. Its fields say what is proved, wherever it was stopped."""

    bisection: Bisection
    request: VersionRequest
    target: Target
    stages: FailureStages | MetricStages
    good: Stop | None
    bad: Stop
    pair: Pair | None = None
    releases: Pair | None = None
    nights: Pair | None = None
    untested: list[Stop] = field(default_factory=list)  # Between the versions of a proved pair.
    is_package: bool = False  # The pair is one torch, with other packages.
    doubted: list[str] = field(default_factory=list)  # The packages that differ in the pair, and may be the cause.
    of_commits: Finding | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def shelf(self) -> Shelf:
        return self.request.shelf

    @cached_property
    def commits(self) -> CommitStage:
        """The last stage. Ask for it only once the pair is final."""
        assert self.pair
        return CommitStage(self.bisection, self.target, self.request, self.pair)

    def run(self) -> None:
        if not self.stages.is_worth_a_search(self.good, self.bad):
            return
        good, bad = (self.good, self.bad) if self.good else self._look_back()
        self.good = good
        if not (good and self.stages.ends_differ(good, bad)):
            return
        self.pair = self.releases = self._narrow(self.request.releases_between(good, bad), good, bad)
        if self.pair is None:
            return
        if not self._is_a_package():
            self._announce()
            if self.pair[0].version == self.pair[1].version and self.shelf.commit(good) == self.shelf.commit(bad):
                return
        elif not self.pair[0].insists:  # Otherwise torch began to ask for that package's version, on some night.
            return
        self._try("The nights were not searched.", self._search_nights)
        if not self.is_package:
            self._try("The commits were not searched.", self._search_commits)

    def _is_a_package(self) -> bool:
        """Try the bad version with the good one's packages. If that is good, they did it."""
        assert self.pair
        shelf, (good, bad) = self.shelf, self.pair
        liked, self.doubted, self.is_package = shelf.packages(good), [], False
        if liked == shelf.packages(bad):
            return False
        if bad.wheel is None:  # Nothing can be swapped in the user's own, but both may have one published torch.
            self.is_package = shelf.torch(good).version == shelf.torch(bad).version and bool(bad.release or bad.night)
            self.doubted = shelf.differing(good, bad)
            return self.is_package
        nearest = bad  # The most like the good version that is still bad.
        for insists in (False, True):  # First as far as it allows them, which is likelier to work.
            other = replace(bad, label=f"{bad.label} with the packages of {good.label}", liked=liked, insists=insists)
            if (insists and not shelf.differing(good, nearest)) or shelf.image(other) in (None, shelf.at_hand(nearest)):
                continue
            if self.stages.is_cured(other, self.pair):
                self.pair, self.is_package = (other, bad), True
                return True
            nearest = other if self.stages.is_still_bad(other, self.pair) else nearest
        self.doubted = shelf.differing(good, nearest)
        return False

    def _look_back(self) -> tuple[Stop | None, Stop]:
        """Find a good release, and the earliest bad one on the way. With no good one, the oldest tried stands in."""
        bad, oldest = self.bad, None
        for stop in self.shelf.releases_before(self.bad):
            if self.stages.is_good(stop):
                return stop, bad
            oldest = oldest if self.shelf.is_skipped(stop) else stop
            bad = stop if self.stages.is_bad(stop) else bad
        older = f"No release is good, back to {oldest.label}." if oldest else "There is no earlier release to try."
        self.notes.append(f"{older} An older --python may have older ones.")
        return oldest, self.bad

    def _narrow(self, inner: Sequence[Stop], good: Stop, bad: Stop) -> Pair | None:
        line = [good, *inner, bad]
        pair = self.stages.narrow(line)
        if pair:
            self.untested += line[line.index(pair[0]) + 1 : line.index(pair[1])]
        return pair

    def _announce(self) -> None:
        assert self.pair
        good, bad = self.pair
        line = f"{self.target.id} is good on {good.label}, and bad on {bad.label}."
        if not self.stages.has_passed(good):
            line = f"{self.target.id} fails in another way on {good.label} than on {bad.label}."
        elif good.release and bad.release and good.release != bad.release and not self.untested:
            word, first = ("fixed", good) if good.version > bad.version else ("bad", bad)
            line = f"First {word} release: {first.release}. {line}"
        self.bisection.context.progress.announce(line)

    def _try(self, lacking: str, stage: Callable[[], None]) -> None:
        """Run a later stage. Whatever stops it, the pair that is proved stands."""
        try:
            stage()
        except TorchreproError as error:
            self.notes.append(f"{lacking} {first_line(' '.join(error.cause.split()), 400)}")

    def _search_nights(self) -> None:
        assert self.releases
        good, bad = self.releases
        if good.release and bad.release and good.version.release[:2] == bad.version.release[:2]:
            return  # Patch releases come from a branch that has no nights.
        if good.version == bad.version:
            return
        if not (nights := self.shelf.between(self.shelf.catalog.nights, good, bad)):
            if not (good.night and bad.night):
                self.notes.append("The index has no nightly wheel between them. Nightly wheels expire.")
            return
        self.bisection.context.progress.say(f"Going on over the {plural(len(nights), 'night')} between them.")
        if pair := self._narrow(nights, good, bad):
            self.pair = self.nights = pair
            if not self._is_a_package():
                self._announce()

    def _search_commits(self) -> None:
        found = self.commits.search()
        if isinstance(found, str):
            self.notes.append(found)
        else:
            self.of_commits = found

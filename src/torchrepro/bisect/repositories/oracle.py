"""Run one test on images that are made as they are asked for."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Generic, TypeVar

from torchrepro.answers.findings import Observation
from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.failure.finding import observation
from torchrepro.bisect.judge import Judge
from torchrepro.bisect.rounds import Rounds, Site
from torchrepro.bisect.runs import Runs
from torchrepro.model.testid import TestId
from torchrepro.probe.probe import LayeredImage
from torchrepro.probe.trials import Scope, Target, Trial
from torchrepro.search.evidence import Oracle
from torchrepro.search.posterior import Tally
from torchrepro.util.text import first_line

P = TypeVar("P", bound=Hashable)


class ImagesOracle(Oracle[P], Generic[P]):
    """The oracle and the witness of a test at any points. One whose image cannot be made is untestable."""

    def __init__(
        self,
        bisection: Bisection,
        target: Target,
        scope: Scope,
        bad: P,
        image_of: Callable[[P], LayeredImage | None],
        describe: Callable[[P], str],
        price: Callable[[P], float] = lambda _: 0.0,
    ) -> None:
        self.bisection, self.scope = bisection, scope
        self._image_of, self._describe, self._price = image_of, describe, price
        self._images: dict[P, LayeredImage | None] = {}
        self._shown: set[tuple[P, str]] = set()
        self.judge = Judge(bisection, target, scope, lambda: self._key(bad))
        self._rounds = Rounds(Runs(self.judge, bisection.habits(target, scope), lambda _: target), lambda: iter(()))

    def _key(self, point: P) -> str | None:
        image = self._images.get(point)
        return image.key if image else None

    def trials(self, point: P) -> list[Trial]:
        return self.judge.trials(self._key(point))

    def seen(self, point: P) -> Tally:
        has_no_image = point in self._images and self._images[point] is None
        return Tally(untestable=2) if has_no_image else self.judge.seen(self._key(point))

    def cost(self, point: P) -> float:
        return 0.0 if point in self._images else self._price(point)

    def narrowed(self, before: P, after: P) -> None:
        self.bisection.context.progress.pin(f"After {self._describe(before)}\nBy {self._describe(after)}")

    def run(self, point: P) -> None:
        self._run([point], anew=False)

    def run_anew(self, points: Sequence[P]) -> Sequence[Tally]:
        return [self.judge.tally_of(trial) for trial in self._run(points, anew=True)]

    def _run(self, points: Sequence[P], anew: bool) -> list[Trial | None]:
        for point in points:
            self.bisection.budget.check_time()
            if point not in self._images:
                image = self._image_of(point)
                self._images[point] = image if image and self.bisection.runner.make_image(image) else None
        sites = [Site(self._images[point], 0, "") for point in points]
        trials = [made[0] if made else None for made in self._rounds.run(sites, anew)]
        for point, trial in zip(points, trials, strict=True):
            if (point, result := self.judge.describe(trial) if trial else "untestable") not in self._shown:
                self._shown.add((point, result))
                name = first_line(TestId.parse(self.judge.target.id).label, 60)
                self.bisection.context.progress.say(f"{name}: {result} with {self._describe(point)}")
        return trials

    def observations(self, points: Sequence[P]) -> Iterator[Observation]:
        for point in dict.fromkeys(points):
            if trials := self.trials(point):
                yield observation(self.judge, self._describe(point), True, trials)

"""Lead one test's search where the project has moved as well as PyTorch."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from torchrepro.answers.findings import Finding
from torchrepro.answers.verdicts import VERDICTS
from torchrepro.bisect.commits.commit_range import Sources
from torchrepro.bisect.failure.finding import in_its_run
from torchrepro.bisect.failure.search import FailureSearch
from torchrepro.bisect.failure.strategy import Answer
from torchrepro.bisect.failure.unusual_ends import FEW_TRIES
from torchrepro.bisect.point_images import PointImages
from torchrepro.bisect.questions import ProjectEnds
from torchrepro.bisect.repositories.histories import ProjectHistory
from torchrepro.bisect.repositories.in_step import InStep
from torchrepro.bisect.repositories.inside import moves_in, search_other
from torchrepro.bisect.repositories.oracle import ImagesOracle
from torchrepro.bisect.repositories.sides import (
    BAD,
    GOOD,
    IN_STEP,
    OLD_PROJECT,
    OLD_TORCH,
    Corner,
    Sides,
    cross,
    fails_at_all,
)
from torchrepro.engine.base import Image
from torchrepro.images.layers import NotInstalled, layered_like
from torchrepro.probe.probe import LayeredImage
from torchrepro.probe.trials import Scope

_NOT_IN_STEP = "That takes two ranges that each go forward in time, and a --platform for PyTorch's commits."


@dataclass
class WhoseSearch(FailureSearch):
    """Crosses the ends, and then searches the side that broke the test. What it inherits is PyTorch's side."""

    sides: Sides | None = None
    of_project: FailureSearch | None = None
    in_step: Finding | None = None
    _crossing: ImagesOracle[Corner] | None = None
    _histories: dict[bool, ProjectHistory | None] = field(default_factory=dict)  # By whether the torch is the new one.

    @property
    def project(self) -> ProjectEnds:
        assert self.question.project
        return self.question.project

    @cached_property
    def _bad_image(self) -> Image:
        image = self.bisection.stored_images.image_of(self.question.bad)
        assert image  # Its tests have run.
        return image

    def _history(self, has_new_torch: bool) -> ProjectHistory | None:
        """The project's history on one end's torch. None if the old one has no image, or cannot take the project."""
        if has_new_torch not in self._histories:
            bisection, good, image = self.bisection, self.question.good, self._bad_image
            old = bisection.stored_images.image_of(good) if good and not has_new_torch else None
            try:
                base = layered_like(bisection.context, old, image) if old else image if has_new_torch else None
            except NotInstalled as error:
                bisection.context.progress.warn(error.cause)
                base = None
            history = ProjectHistory(bisection, self.project.repository, base, self.project.bad) if base else None
            key = ("project history", base and base.id, id(bisection))  # All tests share its images.
            self._histories[has_new_torch] = bisection.context.workspace.once(key, lambda: history)
        return self._histories[has_new_torch]

    def _image_at(self, corner: Corner) -> Image | None:
        history = self._history(corner.has_new_torch)
        commit = self.project.bad if corner.has_new_project else self.project.good
        return history.build(Sources.of(commit), True) if history else None

    def _oracle(self, scope: Scope) -> ImagesOracle[Corner]:
        def image_of(corner: Corner) -> LayeredImage | None:
            image = self._image_at(corner)
            return LayeredImage(image) if image else None

        def describe(corner: Corner) -> str:
            torch, project = ("new" if is_new else "old" for is_new in corner)
            return f"the {project} project, on the {torch} torch"

        return ImagesOracle(self.bisection, self.question.target, scope, BAD, image_of, describe)

    def _cross(self) -> Sides:
        target = self.question.target
        oracle = self._oracle(target.narrowest_scope)
        if target.can_run_alone and not fails_at_all(oracle, FEW_TRIES):  # It may fail only after other tests.
            with_others = self._oracle("file")
            oracle = with_others if fails_at_all(with_others, 2) and not fails_at_all(oracle, 10) else oracle
        self._crossing = oracle
        sides = cross(oracle, has_old_torch=self.question.good is not None)
        others = {oracle.judge.describe(trial) for trial in oracle.trials(OLD_TORCH)}
        if sides.torch_at == OLD_PROJECT and others == {"failed in another way"}:
            sides = replace(sides, said=f"{sides.said} Your own change also fails on the old torch, in another way.")
        if sides.said:
            self.bisection.context.progress.announce(f"{target.id}: {sides.said}")
        if oracle.judge.expected:  # Each side is searched for the error of the real bad end.
            self.question = replace(self.question, target=replace(target, expected=oracle.judge.expected))
        return sides

    def start(self) -> None:
        self.sides = sides = self._cross() if self.project.has_moved else Sides("", torch_at=BAD)
        if sides.project_at:
            self._search_project(sides.project_at).start()
        if sides.torch_at:
            model = self._image_at(sides.torch_at)
            assert model  # The test has failed on it.
            self._start_torch(model)
        self._settle()

    def _search_project(self, corner: Corner) -> FailureSearch:
        history = self._history(corner.has_new_torch)
        assert history
        self.of_project = search_other(self, history, self.project.good, self.project.bad)
        return self.of_project

    def _use(self, model: Image) -> None:
        if model.id != self._bad_image.id:
            self.question = replace(self.question, bad=replace(self.question.bad, image=model))

    def _start_torch(self, model: Image) -> None:
        self._use(model)
        super().start()

    def _finish_torch(self) -> None:
        super().finish()

    def _finding_of_torch(self) -> Finding:
        return super().finding()

    def _settle(self) -> None:
        if self.of_project and self.sides and not self.sides.torch_at:
            self.answer = self.of_project.answer

    def finish(self) -> None:
        if self.of_project and self.of_project.answer is None:
            self.of_project.finish()
        if self.sides == IN_STEP:
            self.in_step, self.answer = self._in_step(), Answer("inconclusive")  # No other test can share it.
        elif self.sides and self.sides.torch_at:
            self._finish_torch()
        self._settle()

    def _in_step(self) -> Finding | None:
        question, history = self.question, self._history(True)
        assert question.good and history and self._crossing
        if self.bisection.context.is_between_versions:
            return None
        torch = self.bisection.commit_range(question.good, question.bad)
        project = history.commit_range(self.project.good, self.project.bad)
        if torch.steps_back or project.steps_back or question.good.sha == question.bad.sha:
            return None
        images = PointImages(self.bisection, torch, (question.good, question.bad))
        return InStep(images, history, project, question.target, self._crossing.scope).finding()

    def try_answer_of(self, other: FailureSearch) -> bool:
        """Take another test's commit, if one side alone broke that test and this one's own runs agree."""
        theirs = other.sides if isinstance(other, WhoseSearch) else None
        if not (isinstance(other, WhoseSearch) and theirs and other.project == self.project) or self.sides:
            return False
        if other.of_project and theirs.project_at and not theirs.torch_at:
            if not self._search_project(theirs.project_at).try_answer_of(other.of_project):
                self.of_project = None
                return False
        elif theirs.project_at or theirs.torch_at != BAD or not super().try_answer_of(other):
            return False
        self.sides = replace(theirs, said="")  # This test's own ends were not crossed.
        self._settle()
        return True

    def finding(self) -> Finding:
        question, sides = self.question, self.sides or Sides("")
        of_torch = self._finding_of_torch() if sides.torch_at else None
        finding = self.in_step or (self.of_project.finding() if self.of_project else of_torch)
        if finding is None:
            finding = Finding(test=question.target.id, verdict="inconclusive", bad=question.bad.sha)
            finding.unfinished = self.answer is None
            finding.notes += [_NOT_IN_STEP] if self.answer else []
        if self.of_project:
            finding.together_with = of_torch
        is_taken_back = VERDICTS[finding.verdict].is_chance  # The search has had far more runs than the crossing.
        if sides.said and self._crossing and not is_taken_back:
            finding.notes.insert(0, sides.said)
            finding.evidence[:0] = self._crossing.observations([GOOD, OLD_TORCH, OLD_PROJECT, BAD])
        finding.reproduce = in_its_run(self.bisection.context, question.bad, question.target.id)
        finding.unfinished |= bool(of_torch and of_torch.unfinished)
        return finding


def with_moves(search: FailureSearch) -> list[FailureSearch]:
    """List those sides of a search whose answer moved a submodule or a pin."""
    sides = (search.of_project if isinstance(search, WhoseSearch) else None, search)
    return [side for side in sides if side and moves_in(side)]

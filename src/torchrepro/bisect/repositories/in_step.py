"""Search a project and PyTorch together, where the project works only with the PyTorch of its own day.

The two histories are merged by date into one line, on which each step adds one commit to one of them. A step that is
proved names that commit, if its break lasts as `failure/lasting.py` demands.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from heapq import merge
from math import inf
from typing import NamedTuple

from torchrepro.answers.findings import PROJECT, PYTORCH, Finding
from torchrepro.bisect.commits.commit_range import CommitRange, Sources
from torchrepro.bisect.commits.points import Point, exact, image
from torchrepro.bisect.failure.lasting import SURE_OF_A_FIX, spread_over
from torchrepro.bisect.point_images import PointImages
from torchrepro.bisect.repositories.histories import ProjectHistory
from torchrepro.bisect.repositories.oracle import ImagesOracle
from torchrepro.engine.base import Image
from torchrepro.images.layers import NotInstalled
from torchrepro.probe.probe import Layer, LayeredImage
from torchrepro.probe.trials import Scope, Target
from torchrepro.search.evidence import Axis, Evidence
from torchrepro.search.proof import Proof
from torchrepro.util.units import plural

_SURE_OF_A_GUESS = 0.8
_MOST_GUESSES = 8
_MOST_LATER = 8


class Change(NamedTuple):
    """A point of PyTorch's range, and a position in the project's."""

    torch: Point
    project: int
    reverted: int | None = None  # With this commit of the project taken out.


@dataclass
class InStep:
    images: PointImages  # Of PyTorch's range.
    history: ProjectHistory
    project: CommitRange
    target: Target
    scope: Scope

    @cached_property
    def line(self) -> list[Change]:
        """The good ends, and then a point for each commit of either side, in the order of their dates."""
        torch, line = self.images.commit_range, [Change(image(0), 0)]
        stored = {*self.images.stored(), torch.last}
        is_alike = partial(self.images.same_toolchain, 0, torch.last)
        steps = ([(date, side, at) for at, date in enumerate(one.dates) if at] for side, one in self._sides.items())
        for _, side, at in merge(*steps):
            if side == PROJECT:
                line.append(line[-1]._replace(project=at))
            else:
                point = image(at) if at in stored else exact(at, torch.native, 0, torch.last, is_alike)
                line.append(line[-1]._replace(torch=point))
        return line

    @property
    def _sides(self) -> dict[str, CommitRange]:
        return {PYTORCH: self.images.commit_range, PROJECT: self.project}

    @cached_property
    def oracle(self) -> ImagesOracle[Change]:
        def price(change: Change) -> float:
            return self.images.cost(change.torch) + self.history.cost

        bisection = self.images.bisection
        return ImagesOracle(bisection, self.target, self.scope, self.line[-1], self._image, self._describe, price)

    def _sources(self, change: Change) -> Sources | None:
        if change.reverted is None:
            return Sources.of(self.project.sha(change.project))
        return self.project.reverting(change.reverted, change.project)

    def _describe(self, change: Change) -> str:
        sources, out = self._sources(change), change.torch.undone or change.torch.reverted
        torch = self.images.commit_range
        without = f" without {torch.sha(out)[:12]}" if out else ""
        return f"the project at {sources.name if sources else ''}, on {torch.sha(change.torch.python)[:12]}{without}"

    def _image(self, change: Change) -> LayeredImage | None:
        layered, sources = self.images.obtain(change.torch), self._sources(change)
        if not (layered and sources):
            return None

        def lay(base: Image) -> Image | None:
            try:
                return self.history.laid_on(base, sources)
            except NotInstalled:
                return None

        others = (layer for layer in layered.layers if layer.kind != "suite")
        return LayeredImage(layered.base, (Layer("suite", f"{self.history.key}{sources.key}", lay), *others))

    def finding(self) -> Finding:
        """Search, and return what is proved."""
        oracle, line = self.oracle, self.line
        evidence, proof = Evidence(oracle), Proof(oracle)
        oracle.run(line[-1])  # Its error is the one that is sought.
        for _ in range(_MOST_GUESSES):
            found = evidence.locate(Axis(line), _SURE_OF_A_GUESS)
            if found is None or not proof.shows(found.before, found.after):
                break
            before, after = found.before, found.after
            later = self._fix_after(evidence, before, after)
            if isinstance(later, Change):
                line = line[line.index(later) :]
            else:
                return self._finding(before, after, later, proof.confidence(before, after))
        finding = self._finding(line[0], line[-1], False, None)
        finding.verdict, finding.commits, finding.details = "inconclusive", [], []
        return finding

    def _fix_after(self, evidence: Evidence[Change], before: Change, after: Change) -> Change | bool:
        """Return a later point at which the test passes, or else whether the break is shown to last."""
        side, positions = self._between(before, after)[0]
        commits, later, end = self._sides[side], self.line[self.line.index(after) + 1 : -1], self.line[-1]
        related = [one for one in later if self._position(one, side) in commits.related(positions[-1])]
        tried = sorted({*spread_over(related, _MOST_LATER), *spread_over(later, _MOST_LATER)}, key=later.index)
        results = []
        for change in tried[::-1]:
            results.append(evidence.fails(change, SURE_OF_A_FIX))
            if results[-1] is False:
                return change
        if all(results) and not commits.undoings(positions[-1]):
            return True
        without = self._without(side, positions[-1], end)
        return self.oracle.cost(without) < inf and evidence.fails(without, SURE_OF_A_FIX) is False

    def _without(self, side: str, commit: int, end: Change) -> Change:
        last = end.torch.python
        if side == PROJECT:
            return end._replace(reverted=commit)
        if not self.images.commit_range.native[commit] and self.images.may_undo(commit, last):
            return end._replace(torch=Point(last, last, undone=commit))
        return end._replace(torch=Point(last, last, built_like=last, reverted=commit))

    @staticmethod
    def _position(change: Change, side: str) -> int:
        return change.project if side == PROJECT else change.torch.python

    def _between(self, before: Change, after: Change) -> Sequence[tuple[str, range]]:
        """List each side that moved between two points, with the positions that it gained."""
        gained = {
            side: range(self._position(before, side) + 1, self._position(after, side) + 1) for side in self._sides
        }
        return [(side, gained[side]) for side in (PROJECT, PYTORCH) if gained[side]]

    def _finding(self, before: Change, after: Change, lasts: bool, confidence: float | None) -> Finding:
        (side, positions), *others = self._between(before, after if lasts else self.line[-1])
        commits, bad = self._sides[side], self.line[-1]
        details = [commits.change(at) for at in positions]
        is_culprit = lasts and len(details) == 1 and not others
        notes = [
            f"It may also be among the {plural(len(gained), 'commit')} of PyTorch from"
            f" {self._sides[name].sha(gained[0])[:12]} to {self._sides[name].sha(gained[-1])[:12]}."
            for name, gained in others
        ]
        failures = [trial for trial in self.oracle.trials(bad) if trial.result == "failed"]
        return Finding(
            test=self.target.id,
            verdict="culprit" if is_culprit else "range",
            repository=side,
            commits=[commit.sha for commit in details],
            details=details,
            good=commits.sha(0),
            bad=commits.sha(-1),
            scope=self.scope,
            posterior=confidence if is_culprit else None,
            message=failures[0].message if failures else "",
            evidence=list(self.oracle.observations([self.line[0], before, after, bad])),
            notes=notes,
        )

"""Tie a build's error to the commits of a range. That only guides: every commit stays possible."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from torchrepro.bisect.commits.commit_range import CommitRange
from torchrepro.images.target import HEADERS
from torchrepro.results.build_failure import BuildFailure
from torchrepro.search.evidence import Axis
from torchrepro.upstream.buildinputs import is_native_edit
from torchrepro.upstream.mirror import Diff, FileChange

# A commit's weight, by the closest tie that one of its files has to the error.
_UNTIED, _POSSIBLE, _READ, _NAMED = 0.002, 1.0, 5.0, 100.0
_QUOTED = 30.0  # A factor, if it adds or removes something that the error quotes.
_MAX_BLOBS = 4000
_FEW_OBJECTS, _FEW_BUILDS = 32, 8  # Up to so many later commits are all tried. Of more, those with a tie to the error.


@dataclass(frozen=True)
class Suspects:
    """What is known of each step of a range, before the build has been run there."""

    commit_range: CommitRange
    failure: BuildFailure
    inputs: Collection[str]  # The files that the compiler has read for the object. It grows as the search goes.

    @cached_property
    def _named(self) -> set[str]:
        return self.failure.named_among(frozenset().union(*self.commit_range.paths))

    def _can_matter(self, path: str, change: FileChange) -> bool:
        part = self.failure.part
        if path in self._named or path in self.inputs:
            return True
        if is_native_edit(path, change):
            return path.endswith(HEADERS) if part.is_object else part.stage != "configure"
        is_packed = part.stage in ("wheel", "import") and path.startswith("torch/")
        return is_packed or self.commit_range.inputs.cannot_overlay(path, change)

    def _changes(self, position: int) -> Diff:
        return {path: one for path, one in self.commit_range.diffs[position].items() if self._can_matter(path, one)}

    @cached_property
    def _quoting(self) -> set[int]:
        """The steps that change how often a name or a line of the error occurs, as `git log -S` finds them."""
        words = [word.encode() for word in self.failure.words]
        changes = [
            (at, change)
            for at in range(1, self.commit_range.last + 1)
            for change in self._changes(at).values()
            if "160000" not in change.modes  # A submodule.
        ]
        blobs = {blob for _, change in changes for blob in (change.before, change.after) if blob}
        if not words or len(blobs) > _MAX_BLOBS:
            return set()
        contents = self.commit_range.mirror.blobs(blobs)

        def counts(blob: str | None) -> list[int]:
            return [contents.get(blob or "", b"").count(word) for word in words]

        return {at for at, change in changes if counts(change.before) != counts(change.after)}

    def _weight(self, position: int) -> float:
        ties = (
            _NAMED if path in self._named else _READ if path in self.inputs else _POSSIBLE
            for path in self._changes(position)
        )
        return max(ties, default=_UNTIED) * (_QUOTED if position in self._quoting else 1)

    def axis(self, start: int) -> Axis[str]:
        """Make the axis of the commits from this position to the bad end."""
        positions = range(start, self.commit_range.last + 1)
        weights = [self._weight(at) for at in positions[1:]]
        total = sum(weights)
        return Axis([self.commit_range.sha(at) for at in positions], [weight / total for weight in weights])

    def may_have_fixed(self, position: int) -> list[int]:
        """List the later commits, short of the bad end, at which a break that began here may have been over."""
        commits = self.commit_range
        later = [at for at in range(position + 1, commits.last + 1) if self._changes(at)]
        # A fix counts only if something after it can have broken the build again.
        candidates = later[:-1]
        if len(candidates) <= (_FEW_OBJECTS if self.failure.part.is_object else _FEW_BUILDS):
            return candidates
        related = set(commits.related(position))
        return [at for at in candidates if self._weight(at) > _POSSIBLE or at in related or self._is_reverted(at)]

    def _is_reverted(self, position: int) -> bool:
        return bool(self.commit_range.reverts(range(position, position + 1)))

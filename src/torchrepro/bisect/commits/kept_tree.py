"""Place the kept build tree in a commit range, to price the range's compiles from there."""

from dataclasses import dataclass, field
from functools import cached_property

from torchrepro.bisect.commits.builder import Builder
from torchrepro.bisect.commits.commit_range import CommitRange
from torchrepro.bisect.commits.prices import Prices, Standing
from torchrepro.images.compile import CompiledImage


@dataclass
class KeptTree:
    """The kept tree, as one builder and one range see it."""

    builder: Builder
    commit_range: CommitRange
    _prices: Prices | None = None
    _outside: dict[str, Standing | None] = field(default_factory=dict)

    def price(self, position: int, reverted: int | None) -> float:
        """Estimate a compile, in test runs. In a cold tree, or one with no logs of ninja's, all cost the same."""
        standing = self._standing()
        if standing and self._prices is None and (graph := self.builder.graph()):
            commits, compiler = self.commit_range, self.builder.compiler
            has_command = bool(compiler.settings.incremental) and not compiler.settings.packages
            is_incremental = [has_command and step for step in commits.is_incremental]
            self._prices = Prices(graph, commits.build_inputs, is_incremental, compiler.jobs())
        return self._prices.of(standing, position, reverted) if standing and self._prices else CompiledImage.cost

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {commit.sha: position for position, commit in enumerate(self.commit_range.commits)}

    def _standing(self) -> Standing | None:
        """Look where the tree is. Another test's search, or another command, may have moved it."""
        builds, positions = self.builder.compiler.earlier_builds(), self._positions
        if not builds:
            return None
        last = builds[-1]
        nearest = Standing(positions[last.sha]) if last.sha in positions else self._nearest_end(last.sha)
        cached = (positions[one.sha] for one in builds if one.is_cached and not one.edited and one.sha in positions)
        return nearest and Standing(nearest.position, nearest.edited | last.edited, frozenset(cached))

    def _nearest_end(self, sha: str) -> Standing | None:
        """Place a commit outside the range by how it differs from an end. None if it is another upstream's."""
        if sha not in self._outside:
            commits, mirror = self.commit_range, self.commit_range.mirror
            ends = (0, commits.last) if mirror.has(sha) else ()
            standings = (Standing(end, frozenset(mirror.diff(sha, commits.sha(end)))) for end in ends)
            self._outside[sha] = min(standings, key=lambda standing: len(standing.edited), default=None)
        return self._outside[sha]

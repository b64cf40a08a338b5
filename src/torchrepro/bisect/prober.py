"""Run one test at any point of a commit range, for the strategy that chooses the points."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from math import inf

from msgspec import structs

from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.clues import Clues
from torchrepro.bisect.commits.places import End
from torchrepro.bisect.commits.points import Point, commits_between, ever_fails, image
from torchrepro.bisect.commits.renames import earlier_names
from torchrepro.bisect.judge import Judge
from torchrepro.bisect.other_images import OtherImages
from torchrepro.bisect.point_images import PointImages
from torchrepro.bisect.rounds import Rounds, Site
from torchrepro.bisect.runs import Runs
from torchrepro.bisect.view import RangeView, describe
from torchrepro.model.testid import TestId, file_of
from torchrepro.probe.trials import Scope, Target, Trial
from torchrepro.search.posterior import Tally
from torchrepro.testing.delta import has_index, suspicion
from torchrepro.upstream.buildinputs import is_prose
from torchrepro.upstream.runtest import plugin_path
from torchrepro.workspace.context import Context

_FILE_RUN = 20.0  # What a run of a whole file costs, in runs of one test.
_MAX_RANKED = 1000  # In a longer range, asking test selection about each commit takes too long.
_PROSE_WEIGHT = 0.02  # Of a commit that changes only documentation, against 1 for any other.
_ODDS_OF_THE_LIKELY = 20
_OUT_OF_REACH = Tally(untestable=2)


def _renamed(target: Target, test: str) -> Target:
    """Make the target run the test under another id, which may be in another file."""
    step, name = target.step, TestId.parse(test).module
    mounts = tuple(
        structs.replace(mount, target=plugin_path(name)) if mount.target == plugin_path(step.test) else mount
        for mount in step.needs.mounts
    )
    argv = tuple(name if word == step.test else word for word in step.argv)
    step = structs.replace(step, test=name, argv=argv, needs=structs.replace(step.needs, mounts=mounts))
    return replace(target, id=test, step=step)


class ImageProber:
    """The real `Prober`: one test, in one scope, between two ends. That protocol describes most of its methods."""

    def __init__(
        self, bisection: Bisection, ends: tuple[End, End], target: Target, scope: Scope, recorded: tuple[Tally, Tally]
    ) -> None:
        self.recorded = recorded
        self.likely: Collection[str] = ()  # The commits that an earlier search pointed to.
        self.bisection, self.target, self.scope = bisection, target, scope
        self.commit_range = bisection.commit_range(*ends)
        self.history = ends[1].history
        self.images = (OtherImages if self.history else PointImages)(bisection, self.commit_range, ends)
        self.judge = Judge(bisection, target, scope, lambda: self._key(image(self.commit_range.last)))
        self.judge.good_run = ends[0].run
        self.view = RangeView(bisection.context.progress, self.commit_range, target.id)
        self.runs = Runs(self.judge, bisection.habits(target, scope), self.target_at)
        self._rounds = Rounds(self.runs, self._others)
        self._riders: dict[str, Runs] = {}  # By the test's id.
        self._is_worth_an_index = scope == "file"
        self._trusted: dict[int, bool] = {}  # Whether builds like the image at this position count.

    @property
    def context(self) -> Context:
        return self.bisection.context

    @property
    def native(self) -> Sequence[bool]:
        return self.commit_range.native

    @cached_property
    def prior(self) -> Sequence[float]:
        weights = self._weights_by_guesses()
        likely = {at for at in range(1, len(weights)) if self.commit_range.change(at).sha in self.likely}
        inside = sum(weights[at] for at in likely)
        scale = max(_ODDS_OF_THE_LIKELY * (sum(weights[1:]) - inside) / inside, 1.0) if likely else 1.0
        return [weight * scale if at in likely else weight for at, weight in enumerate(weights)]

    def expect_compiles(self) -> None:
        """Have test selection rank the commits from here on, even if it must first index the sources."""
        self._is_worth_an_index = True
        vars(self).pop("prior", None)

    def _weights_by_guesses(self) -> Sequence[float]:
        """Spread one share of the weight evenly, one by the names in the commits, and one by test selection.

        A wrong guess then costs a probe or two, and no more.
        """
        even = [_PROSE_WEIGHT if all(map(is_prose, paths)) else 1.0 for paths in self.commit_range.paths]
        if self.scope == "command" or self.history or self.commit_range.last > _MAX_RANKED:
            return even
        weights = even
        for guess in (self._by_names(), self._by_selection()):
            if total := sum(guess):
                weights = [weight + sum(even) * share / total for weight, share in zip(weights, guess, strict=True)]
        return weights

    @property
    def _ends_key(self) -> tuple[str, str]:
        return self.commit_range.sha(0), self.commit_range.sha(-1)

    def _by_names(self) -> Sequence[float]:
        clues = self.context.workspace.once(("clues", *self._ends_key), lambda: Clues(self.commit_range))
        return clues.ties(self.target.id)

    def _by_selection(self) -> Sequence[float]:
        key = self._ends_key
        if key not in self.bisection.suspicions:
            if not (self._is_worth_an_index or has_index(self.context, key[1])):
                return ()
            self.bisection.suspicions[key] = suspicion(self.context, key[1], self.commit_range.paths)
        return [chance.get(self.target.step.test, 0.0) for chance in self.bisection.suspicions[key]]

    def stored(self) -> Sequence[int]:
        return self.images.stored()

    def same_toolchain(self, one: int, other: int) -> bool:
        return self.images.same_toolchain(one, other)

    def may_undo(self, commit: int, at: int) -> bool:
        return self.images.may_undo(commit, at)

    def may_revert(self, commit: int, at: int) -> bool:
        return self.images.may_revert(commit, at)

    def changes_test(self, commit: int) -> bool:
        file = file_of(self.target_at(commit).id)
        return (self.history.path_of(file) if self.history else file) in self.commit_range.paths[commit]

    def needs_compile(self, point: Point) -> bool:
        return point.is_compiled and self.images.at_hand(point) is None

    def is_at_hand(self, point: Point) -> bool:
        return self.images.at_hand(point) is not None

    def set_up(self, point: Point) -> bool:
        return self.cost(point) < inf and self._site(point).image is not None

    def related(self, commit: int) -> Sequence[int]:
        return self.commit_range.related(commit)

    def forward_fixes(self, commit: int) -> Sequence[int]:
        return self.commit_range.forward_fixes(commit)

    def reverts(self, commits: range) -> Sequence[int]:
        return self.commit_range.reverts(commits)

    def undoings(self, commit: int) -> Sequence[int]:
        return self.commit_range.undoings(commit)

    def explain(self, reason: str) -> None:
        self.view.say(reason)

    def announce(self, commit: int) -> None:
        change, test = self.commit_range.change(commit), self.target.id
        line = f"Suspect for {test}: {change.sha[:12]} {change.subject}"
        self.context.workspace.once(line, lambda: self.context.progress.announce(line))

    def narrowed(self, before: Point, after: Point) -> None:
        self.view.narrowed(commits_between(before, after))

    @cached_property
    def renames(self) -> list[tuple[int, str]]:
        """The test's earlier ids, latest first. Each holds below the position that it comes with."""
        return [] if self.scope == "command" or self.history else earlier_names(self.commit_range, self.target.id)

    def renamed_since_good_end(self) -> Target | None:
        """Find what the test is called on the bad end, if it was given by the name that it has on the good one."""
        good, bad = self.images.ends
        names = [] if self.history else earlier_names(self.bisection.commit_range(bad, good), self.target.id)
        return _renamed(self.target, names[-1][1]) if names else None

    def target_at(self, commit: int) -> Target:
        """Return the target under the name that the test has at this commit."""
        names = [name for position, name in self.renames if commit < position]
        return _renamed(self.target, names[-1]) if names else self.target

    def _key(self, point: Point) -> str | None:
        layered = self.images.at_hand(point)
        return layered.key if layered else None

    def trials(self, point: Point) -> list[Trial]:
        """Return the trials that this command has made at a point."""
        return self.judge.trials(self._key(point))

    def is_absent(self, point: Point) -> bool:
        return {trial.result for trial in self.trials(point)} == {"absent"}

    def seen(self, point: Point) -> Tally:
        is_distrusted = point.built_like is not None and self._trusted.get(point.built_like) is False
        if is_distrusted or self.images.is_out_of_reach(point):
            return _OUT_OF_REACH
        return self.judge.seen(self._key(point))

    def remembered(self, point: Point) -> Tally:
        return self.judge.remembered(self._key(point))

    def forget(self) -> None:
        self.judge.forget()

    def cost(self, point: Point) -> float:
        return self.images.cost(point) / (_FILE_RUN if self.scope == "file" else 1)

    @property
    def lanes(self) -> int:
        return len(self._rounds.lanes()) or 1

    def _others(self) -> Iterator[Runs]:
        """Yield the tests that can share this one's import, with judges that store where their searches read."""
        ends = self.images.ends
        for target in (
            self.bisection.riders.of(self.target, ends[1]) if self.scope == "alone" and not self.history else ()
        ):
            if target.id not in self._riders:
                self._riders[target.id] = ImageProber(self.bisection, ends, target, "alone", self.recorded).runs
            yield self._riders[target.id]

    def run(self, point: Point) -> None:
        self.run_all([point])

    def run_all(self, points: Sequence[Point]) -> None:
        self.run_on([self._site(point) for point in points])

    def run_anew(self, points: Sequence[Point]) -> Sequence[Tally]:
        return [self.judge.tally_of(trial) for trial in self.trials_anew(points)]

    def trials_anew(self, points: Sequence[Point]) -> Sequence[Trial | None]:
        """Do what `run_anew` does, and return the trials themselves."""
        return self.run_on([self._site(point) for point in points], anew=True)

    def _site(self, point: Point) -> Site:
        """Get a point's binaries, by a pull or a compile if need be."""
        self.bisection.budget.check_time()
        where = describe(self.commit_range, self.images.as_run(point))
        if point.built_like is not None and not self.history and not self._builds_can_be_trusted(point.built_like):
            return Site(None, point.python, where)
        self.view.trying(point.python, where)
        return Site(self.images.obtain(point), point.python, where)

    def run_on(self, sites: Sequence[Site], anew: bool = False) -> Sequence[Trial | None]:
        """Run the test at each site, and show how it went. Returns the first trial of each, or None with no image.

        With `anew` the runs are for a proof, so each is one try on an import of its own.
        """
        firsts: list[Trial | None] = []
        for trials, site in zip(self._rounds.run(sites, anew), sites, strict=True):
            for result in [self.judge.describe(trial) for trial in trials] or ["no image could be made"]:
                self.view.tried(site.where, result)
            firsts.append(trials[0] if trials else None)
        return firsts

    def _builds_can_be_trusted(self, model: int) -> bool:
        """Check that the bad commit still fails when it is built here, if such builds differ from its own image."""
        builder = self.images.builder(model)
        if model in self._trusted:
            return self._trusted[model]
        if not builder.differs_from_model:
            return True
        self._trusted[model] = True  # So that the runs which find out are allowed.
        if ever_fails(self, Point(model, model, built_like=model)):
            return True
        if builder.is_narrow:
            self.images.needs_all_flags = True
            del self._trusted[model]
        else:
            self._trusted[model] = False
        what_next = "Compiling with all its flags" if builder.is_narrow else "So compiles on this host prove nothing"
        self.context.progress.warn(f"The bad commit does not fail when it is built again here. {what_next}.")
        return False

"""Run one test at any point of a commit range, and remember how it went."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf
from typing import Literal

from msgspec import structs

from torchrepro.bisect.builder import BisectBudget, Builder, same_environment
from torchrepro.bisect.commit_range import CommitRange
from torchrepro.bisect.journal import Journal, Tried
from torchrepro.bisect.points import Point, ever_fails, image
from torchrepro.bisect.search import Tally
from torchrepro.bisect.stored_images import End, StoredImages
from torchrepro.engine.base import Image
from torchrepro.images.compile import CompiledImage
from torchrepro.images.contents import inspect
from torchrepro.images.labels import COMMIT_LABEL
from torchrepro.images.overlay import Changes, overlay
from torchrepro.images.reuse import OverlaidImage
from torchrepro.images.stored import StoredCommitImage
from torchrepro.images.suite_layer import LAYER_LABEL, layered_like
from torchrepro.investigate.trials import KILLED, Target, Trials
from torchrepro.model.plan import Step
from torchrepro.runner.recorder import Recorder
from torchrepro.testing.delta import suspicion
from torchrepro.testing.plan import gpu_count_step
from torchrepro.upstream.buildinputs import is_prose
from torchrepro.upstream.runtest import without_plugin
from torchrepro.util.digest import digest_of
from torchrepro.workspace.context import Context

Scope = Literal["alone", "file", "command"]
# In runs of the test. A whole file takes so long that a compile is worth far fewer of them.
_COSTS = {"overlay": OverlaidImage.cost, "pull": StoredCommitImage.cost, "compile": CompiledImage.cost}
_FILE_RUN = 20.0
_MAX_RANKED = 1000
_PROSE_WEIGHT = 0.02
_IMAGE_VARIABLES = ("PATH", "CONDA_PREFIX")
_OUT_OF_REACH = Tally(untestable=2)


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


@dataclass
class ImageProber:
    bisection: Bisection
    commit_range: CommitRange
    ends: tuple[End, End]
    target: Target
    scope: Scope
    _gone: set[int] = field(default_factory=set)
    _needs_all_flags: bool = False  # For this test only: others keep their narrow builds.
    _trusted: dict[int, bool] = field(default_factory=dict)
    _undoing: dict[tuple[int, int], Changes | None] = field(default_factory=dict)
    _announced: range | None = None

    @property
    def context(self) -> Context:
        return self.bisection.context

    @property
    def native(self) -> Sequence[bool]:
        return self.commit_range.native

    @cached_property
    def prior(self) -> Sequence[float]:
        """Half of it is even, so that a wrong guess of test selection costs a probe or two and no more."""
        even = [_PROSE_WEIGHT if all(map(is_prose, paths)) else 1.0 for paths in self.commit_range.paths]
        if self.scope == "command" or self.commit_range.last > _MAX_RANKED:
            return even
        key = (self.commit_range.sha(0), self.commit_range.sha(-1))
        if key not in self.bisection.suspicions:
            self.bisection.suspicions[key] = suspicion(self.context, key[1], self.commit_range.paths)
        chances = [chance.get(self.target.step.test, 0.0) for chance in self.bisection.suspicions[key]]
        scale = sum(even) / (sum(chances) or 1.0)
        return [weight + scale * chance for weight, chance in zip(even, chances, strict=True)]

    def stored(self) -> Sequence[int]:
        inner = range(1, self.commit_range.last)
        found = self.bisection.stored_images.stored_among(self.commit_range.sha(position) for position in inner)
        return [position for position in inner if self.commit_range.sha(position) in found]

    def same_toolchain(self, one: int, other: int) -> bool:
        first, second = self.whole(one), self.whole(other)
        is_one_commit = self.commit_range.sha(one) == self.commit_range.sha(other)
        return bool(first and second and not is_one_commit and same_environment(self.context, first, second))

    def may_undo(self, commit: int, at: int) -> bool:
        if (commit, at) not in self._undoing:
            touches_test = self.target.id.partition("::")[0] in self.commit_range.paths[commit]
            self._undoing[commit, at] = None if touches_test else self.commit_range.undoing(commit, at)
        return self._undoing[commit, at] is not None

    def related(self, commit: int) -> Sequence[int]:
        return self.commit_range.related(commit)

    def narrowed(self, commits: range) -> None:
        # Each stage starts wide again before it catches up with the one before.
        announced = self._announced
        is_old_news = announced and announced[0] in commits and announced[-1] in commits
        if commits and not is_old_news:
            self._announced = commits
            ends = f"{self.commit_range.sha(commits[0])[:12]} to {self.commit_range.sha(commits[-1])[:12]}"
            self.context.progress.say(f"{self.target.id.rpartition('::')[2]}: {len(commits)} left, {ends}")

    def whole(self, position: int) -> Image | None:
        """The image of a commit, without pulling one from between the ends."""
        if position in (0, self.commit_range.last):
            end = self.ends[0] if position == 0 else self.ends[1]
            stored_images = self.bisection.stored_images
            if not stored_images.has_looked_for(end):  # It may have to be built.
                self.bisection.budget.check_time()
            return stored_images.image_of(end)
        return self.bisection.stored_images.on_this_host(self.commit_range.sha(position))

    def _builder(self, position: int) -> Builder:
        bisection, model = self.bisection, self.whole(position)
        assert model
        may_narrow = not self._needs_all_flags
        fresh = Builder(
            bisection.recorder,
            bisection.stored_images,
            bisection.budget,
            model,
            self.commit_range.sha(position),
            may_narrow,
        )
        return bisection.builders.setdefault((model.id, may_narrow), fresh)

    def _binaries(self, point: Point) -> Image | None:
        if point.built_like is None:
            return self.whole(point.binaries)
        return self._builder(point.built_like).built(self.commit_range.sha(point.binaries))

    @cached_property
    def _layered(self) -> Image | None:
        """The bad end, if it has a suite's files. Every probe gets the same, so that only PyTorch varies."""
        bad = self.whole(self.commit_range.last)
        return bad if bad and LAYER_LABEL in bad.labels else None

    def _key(self, point: Point, binaries: Image) -> str:
        python, base = self.commit_range.sha(point.python), self.commit_range.sha(point.binaries)
        undone = "" if point.undone is None else f"-{self.commit_range.sha(point.undone)}"
        layer = f"@{self._layered.labels[LAYER_LABEL]}" if self._layered else ""
        return binaries.id + ("" if python == base else f"+{python}") + undone + layer

    @cached_property
    def _journal(self) -> Journal[Tried]:
        target, context = self.target, self.context
        # The plugin only watches. Leaving it out keeps the name under which earlier releases stored their verdicts.
        step = structs.replace(without_plugin(target.step), image="", name="")
        gpus = [gpu.model for gpu in context.allocate(step.needs).gpus]
        return self.bisection.stored_images.journal(
            "tests-" + digest_of(target.id, target.variant, self.scope, step, gpus), Tried
        )

    def tried(self, point: Point) -> list[Tried]:
        """By this process. The host, the network and our reading of results may have changed since any other."""
        return self._runs_in(self._journal.added, point)

    def _runs_in(self, entries: Mapping[str, list[Tried]], point: Point) -> list[Tried]:
        binaries = self._binaries(point)
        return entries.get(self._key(point, binaries), []) if binaries else []

    def is_absent(self, point: Point) -> bool:
        return {tried.result for tried in self.tried(point)} == {"absent"}

    @property
    def expected(self) -> str | None:
        """With no record to go by, the original failure is the first one on the bad end."""
        if self.target.expected is not None:
            return self.target.expected
        for tried in self.tried(image(self.commit_range.last)):
            # A file that fails only when it is run directly lacks what run_test.py sets up.
            lacks_set_up = tried.whole_file and self.scope == "alone"
            if tried.result == "failed" and not lacks_set_up:
                return tried.signature
        return None

    def seen(self, point: Point) -> Tally:
        if self._is_out_of_reach(point):
            return _OUT_OF_REACH
        return self._tally(self.tried(point))

    def remembered(self, point: Point) -> Tally:
        return self._tally(self._runs_in(self._journal.earlier, point))

    def forget(self) -> None:
        if self._journal.earlier:
            self._journal.drop_earlier()
            self.context.progress.warn(
                f"{self.target.id} does not behave as its stored verdicts say, so they are dropped."
                " Something outside the images may have changed."
            )

    def _tally(self, runs: Sequence[Tried]) -> Tally:
        expected = self.expected if runs else None
        bad = sum(tried.result == "failed" and tried.signature == expected for tried in runs)
        good = sum(tried.result == "passed" for tried in runs)
        return Tally(bad, good, untestable=len(runs) - bad - good)

    def _is_out_of_reach(self, point: Point) -> bool:
        if point.built_like is not None:
            is_broken = self._builder(point.built_like).is_broken(self.commit_range.sha(point.binaries))
            return is_broken or self._trusted.get(point.built_like) is False
        if point.binaries in self._gone:
            return True
        is_end = point.binaries in (0, self.commit_range.last)
        return is_end and self.whole(point.binaries) is None

    def cost(self, point: Point) -> float:
        if binaries := self._binaries(point):
            key = self._key(point, binaries)
            if key == binaries.id or key in self.bisection.overlays:
                return 0.0
            work = "overlay"
        elif not point.is_compiled:
            work = "pull"
        elif self.bisection.budget.allows_compile() or point.binaries == 0:  # The ends are not in the budget.
            work = "compile"
        else:
            return inf
        return _COSTS[work] / (_FILE_RUN if self.scope == "file" else 1)

    def run(self, point: Point) -> None:
        self.bisection.budget.check_time()
        sha = self.commit_range.sha(point.binaries)
        if point.built_like is None:
            binaries = self.whole(point.binaries) or self.bisection.stored_images.pull(sha)
            if binaries is None:
                self._gone.add(point.binaries)
        elif self._builds_can_be_trusted(point.built_like):
            binaries = self._builder(point.built_like).build(sha, is_end=point.binaries in (0, point.built_like))
        else:
            return
        if binaries:
            self._try(point, binaries)

    def _builds_can_be_trusted(self, model: int) -> bool:
        """Builds that differ from the bad image count only if the bad commit, built so, still fails."""
        builder = self._builder(model)
        if model in self._trusted:
            return self._trusted[model]
        if not builder.differs_from_model:
            return True
        self._trusted[model] = True  # While we find out.
        if ever_fails(self, Point(model, model, built_like=model)):
            return True
        if builder.is_narrow:
            self._needs_all_flags = True
            del self._trusted[model]
        else:
            self._trusted[model] = False
        what_next = "Compiling with all its flags" if builder.is_narrow else "No compile can be trusted"
        self.context.progress.warn(f"The bad commit does not fail when it is built again here. {what_next}.")
        return False

    def _runnable(self, point: Point, binaries: Image) -> Image:
        key = self._key(point, binaries)
        if key not in self.bisection.overlays:
            changes = self.commit_range.python_between(point.binaries, point.python)
            if point.undone is not None:
                changes = self._undoing[point.undone, point.python] or {}
            if self._layered:
                binaries = layered_like(self.context, binaries, self._layered)
            self.bisection.overlays[key] = made = overlay(self.context, binaries, changes) if changes else binaries
            if changes:
                self.context.lease.on_release(lambda: self.context.engine.remove_image(made.id))
        return self.bisection.overlays[key]

    def _step_on(self, runnable: Image, binaries: Image) -> Step:
        step = self.target.step
        env = dict(step.env)
        if "CONDA_PREFIX" in env:  # These lead to the Python of the image that the step was recorded on.
            env = {name: value for name, value in env.items() if name not in _IMAGE_VARIABLES}
        if COMMIT_LABEL not in binaries.labels:  # It is not one of ours, so its Python may be anywhere.
            env |= inspect(self.context, binaries, binaries.id).env
        return structs.replace(step, image=runnable.id, env=env)

    def _try(self, point: Point, binaries: Image) -> None:
        bisection, trials = self.bisection, Trials(self.bisection.recorder)
        step = self._step_on(self._runnable(point, binaries), binaries)
        target = replace(self.target, step=step)
        if step.needs.max_gpus and not bisection.gpus_counted:
            trials.check(gpu_count_step(step))
            bisection.gpus_counted = True
        if self.scope == "command":
            trial = trials.command(step)
        else:
            trial = trials.alone(target) if self.scope == "alone" else trials.with_file([target])[0]
        # A GPU that drops out turns into skips and errors, which must not be stored as verdicts.
        if step.needs.max_gpus and trial.result != "passed" and trial.signature not in (self.expected, KILLED):
            trials.check(gpu_count_step(step))
        bisection.budget.probes += 1
        key, message = self._key(point, binaries), trial.message[:500]
        self._journal.add(
            Tried(key=key, result=trial.result, signature=trial.signature, message=message, whole_file=trial.whole_file)
        )

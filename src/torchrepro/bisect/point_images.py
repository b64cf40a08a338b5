"""Get an image for any point of a commit range: find, pull or compile its binaries, and say what to lay over them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import inf

from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.commits.builder import Builder, same_environment
from torchrepro.bisect.commits.commit_range import CommitRange, Sources
from torchrepro.bisect.commits.history import Maker
from torchrepro.bisect.commits.kept_tree import KeptTree
from torchrepro.bisect.commits.places import End, Place
from torchrepro.bisect.commits.points import Point
from torchrepro.bisect.commits.supply import Supply
from torchrepro.engine.base import Image
from torchrepro.images.contents import inspect
from torchrepro.images.layers import LAYER_LABEL, layered_like
from torchrepro.images.overlay import Changes, overlay
from torchrepro.images.reuse import OverlaidImage
from torchrepro.images.wheel_index import Night, night_of
from torchrepro.probe.probe import Layer, LayeredImage
from torchrepro.triage.result import PackageChange
from torchrepro.triage.triage import package_changes
from torchrepro.util.digest import digest_of
from torchrepro.workspace.context import Context

_FAILING_AGAIN = 3000.0  # In test runs. A compile that failed before most likely will again, and that empties the tree.


@dataclass
class PointImages:
    """The images of one search. A position is a commit's number in `commit_range`."""

    bisection: Bisection
    commit_range: CommitRange
    ends: tuple[End, End]
    needs_all_flags: bool = False  # Compile for all of the platform's GPUs. Other searches keep their narrow builds.
    _gone: set[int] = field(default_factory=set)  # Positions whose stored image could not be pulled.
    _undoing: dict[tuple[int, int], Changes | None] = field(default_factory=dict)
    _reverting: dict[tuple[int, int], Sources | None] = field(default_factory=dict)
    _trees: dict[tuple[int, bool], KeptTree] = field(default_factory=dict)  # For each model, and `needs_all_flags`.

    @property
    def context(self) -> Context:
        return self.bisection.context

    @property
    def supply(self) -> Supply:
        return self.bisection.stored_images.supply

    @property
    def compiles(self) -> bool:
        return self.supply.compiles

    @property
    def borrows_binaries(self) -> bool:
        """Whether the good end is only its Python on the bad end's binaries, as no other image can be run here."""
        return self.supply.has_one_image and not self.ends[0].ref and self.ends[0].sha != self.ends[1].sha

    def as_run(self, point: Point) -> Point:
        """Return the point that is really run for this one."""
        is_borrowed = self.borrows_binaries and not point.is_compiled
        return replace(point, binaries=self.commit_range.last) if is_borrowed else point

    def stored(self) -> Sequence[int]:
        """List the positions between the ends that have an image, or a wheel to make one of."""
        has_inner = self.supply.has_inner_images and not self.supply.has_one_image
        inner = range(1, self.commit_range.last) if has_inner else range(0)
        found = self.bisection.stored_images.stored_among(self.commit_range.sha(position) for position in inner)
        return [
            position
            for position in inner
            if self.commit_range.sha(position) in found and self.commit_range.can_be_patched(position)
        ]

    def same_toolchain(self, one: int, other: int) -> bool:
        """Whether the images of two commits can be taken to differ in nothing but PyTorch's sources."""
        if self.borrows_binaries:
            return not any(self.commit_range.native[1:])
        first, second = self.own_image(one), self.own_image(other)
        is_one_commit = self.commit_range.sha(one) == self.commit_range.sha(other)
        # Two wheels can differ in what no list of packages shows. With no native commit between, that can be tested.
        if not self.supply.compiles and not any(self.commit_range.native[min(one, other) + 1 : max(one, other) + 1]):
            return False
        if not (first and second) or is_one_commit:
            return False
        if self._suite_layers and self.package_changes(one, other):  # Two nights may each have installed its own.
            return False
        return same_environment(self.context, self._with_suite(one), self._with_suite(other))

    def _with_suite(self, position: int) -> Image:
        own = self.own_image(position)
        made = own and self.bisection.runner.make_image(LayeredImage(own, self._suite_layers))
        assert made
        return made

    def may_undo(self, commit: int, at: int) -> bool:
        """Whether the Python changes of `commit` can be taken out of the later commit `at` without a conflict."""
        if (commit, at) not in self._undoing:
            self._undoing[commit, at] = self.commit_range.undoing(commit, at)
        return self._undoing[commit, at] is not None

    def may_revert(self, commit: int, at: int) -> bool:
        """Whether all of `commit` can be taken out of the later commit `at` without a conflict, for a compile."""
        return self._sources(Point(at, at, reverted=commit)) is not None

    def _sources(self, point: Point) -> Sources | None:
        """Say what has to be compiled for a point. None if that cannot be done."""
        if not self.compiles:
            return None
        if point.reverted is None:
            return Sources.of(self.commit_range.sha(point.binaries))
        if (key := (point.reverted, point.binaries)) not in self._reverting:
            self._reverting[key] = self.commit_range.reverting(*key)
        return self._reverting[key]

    def _end_at(self, position: int) -> End | None:
        return {0: self.ends[0], self.commit_range.last: self.ends[1]}.get(position)

    def own_image(self, position: int) -> Image | None:
        """Find a commit's own image. An end's is pulled or built if need be, and any other must be on this host."""
        stored_images, end = self.bisection.stored_images, self._end_at(position)
        if self.borrows_binaries and position < self.commit_range.last:
            return None
        if end is None:
            return stored_images.on_this_host(self.commit_range.sha(position))
        if not stored_images.has_looked_for(end):  # It may have to be built.
            self.bisection.budget.check_time()
        return stored_images.image_of(end)

    def night(self, position: int) -> Night | None:
        """Find the nightly wheel in a commit's image. This installs nothing, so ask after the search."""
        end = self._end_at(position)
        if end and not self.bisection.stored_images.has_looked_for(end):
            return None
        image = self.own_image(position)
        return night_of(image) if image else None

    def place(self, position: int) -> Place:
        """Name the commit at a position, with the night whose wheel was tested for it."""
        night = self.night(position)
        return self.supply.place(self.commit_range.sha(position), night.date if night else None)

    def nights_passed_over(self, low: int, high: int) -> list[str]:
        """Say for each night between two commits why its wheel was not tried."""
        return self.supply.passed_over(self.place(low), self.place(high))

    def package_changes(self, low: int, high: int) -> list[PackageChange]:
        """List how the packages of two commits' images differ."""
        images = (self._with_suite(at) if self.own_image(at) else None for at in (low, high))
        before, after = (inspect(self.context, image, image.id).packages if image else None for image in images)
        return package_changes(before, after)

    def notes_on_ends(self) -> list[str]:
        """Give a note for each end whose image the user supplied."""
        return [
            f"The image {end.ref} was supplied for {end.sha[:12]}, and is unverified." for end in self.ends if end.ref
        ]

    def builder(self, position: int) -> Builder:
        """Get the builder that compiles as the image of this commit was compiled."""
        bisection, model = self.bisection, self.own_image(position)
        assert model
        sha, may_narrow = self.commit_range.sha(position), not self.needs_all_flags
        new = Builder(bisection.recorder, bisection.stored_images, bisection.budget, model, sha, may_narrow)
        return bisection.builders.setdefault((model.id, may_narrow), new)

    def maker(self, position: int) -> Maker:
        return self.builder(position)

    def lacks_patches(self, point: Point) -> bool:
        """Whether --patch does not apply to a point, which is then untestable."""
        return not self.commit_range.can_be_patched(point.python, point.binaries)

    def at_hand(self, point: Point) -> LayeredImage | None:
        """Describe a point's image. Returns None if its binaries have yet to be pulled or compiled."""
        point = self.as_run(point)
        if self.lacks_patches(point):
            return None
        if point.built_like is None:
            return self._layered(point, self.own_image(point.binaries))
        sources = self._sources(point)
        return self._layered(point, self.maker(point.built_like).built(sources)) if sources else None

    def obtain(self, point: Point) -> LayeredImage | None:
        """Describe a point's image, after pulling or compiling its binaries. None if they are gone or do not build."""
        point = self.as_run(point)
        if self.lacks_patches(point):
            return None
        if point.built_like is not None:
            sources, is_end = self._sources(point), point.binaries in (0, point.built_like) and point.reverted is None
            return self._layered(point, self.maker(point.built_like).build(sources, is_end)) if sources else None
        sha = self.commit_range.sha(point.binaries)
        binaries = self.own_image(point.binaries) or self.bisection.stored_images.pull(sha)
        if binaries is None:
            self._gone.add(point.binaries)
        return self._layered(point, binaries)

    def is_out_of_reach(self, point: Point) -> bool:
        """Whether a point's binaries are known to be gone, or not to build."""
        point = self.as_run(point)
        if self.lacks_patches(point):
            return True
        if point.built_like is not None:
            if sources := self._sources(point):
                return self.maker(point.built_like).is_broken(sources)
            return point.reverted is not None
        if point.binaries in self._gone:
            return True
        return self._end_at(point.binaries) is not None and self.own_image(point.binaries) is None

    def cost(self, point: Point) -> float:
        """Estimate what it takes to make a point's image, in test runs. Infinite if that is not allowed."""
        image, model, may_compile = self.at_hand(point), point.built_like, self.bisection.budget.allows_compile()
        if image and (model is None or may_compile or self._has_rebuilt(model)):
            return 0.0 if self.bisection.runner.has_made(image) else OverlaidImage.cost
        if model is None:
            return self.supply.fetch_cost
        if not (may_compile and (sources := self._sources(point))):
            return inf
        builder = self.builder(model)
        tree = self._trees.setdefault((model, self.needs_all_flags), KeptTree(builder, self.commit_range))
        return tree.price(point.binaries, point.reverted) + _FAILING_AGAIN * builder.was_broken(sources)

    def _has_rebuilt(self, model: int) -> bool:
        """Whether it takes no compile to check that builds like this commit's image still fail as it does."""
        return not self.builder(model).differs_from_model or bool(self.at_hand(Point(model, model, built_like=model)))

    @cached_property
    def _suite_layers(self) -> tuple[Layer, ...]:
        """The files of an external suite, if the bad end has some. Every probe gets them, so only PyTorch varies."""
        bad = self.own_image(self.commit_range.last)
        if bad is None or LAYER_LABEL not in bad.labels:
            return ()
        return (Layer("suite", bad.labels[LAYER_LABEL], partial(layered_like, self.context, model=bad)),)

    @cached_property
    def extra_layers(self) -> tuple[Layer, ...]:
        """What every image gets beside PyTorch."""
        options = self.context.options
        if not options.pip or options.project or self.context.is_between_versions:  # Those have them already.
            return self._suite_layers
        return *self._suite_layers, Layer("pip", digest_of(options.pip), self._lay_packages)

    def _layered(self, point: Point, binaries: Image | None) -> LayeredImage | None:
        if binaries is None:
            return None
        commits, layers = self.commit_range, list(self.extra_layers)
        if commits.sha(point.python) != commits.sha(point.binaries):
            layers.append(Layer("python", commits.sha(point.python), partial(self._lay_python, point)))
        if point.undone is not None:
            undo = partial(self._lay_undo, point.undone, point.python)
            layers.append(Layer("undo", commits.change(point.undone).sha, undo))
        return LayeredImage(binaries, tuple(layers))

    def _lay_packages(self, base: Image) -> Image:
        from torchrepro.images.published.install import with_packages

        return with_packages(self.context, base, self.context.options.pip)

    def _lay_python(self, point: Point, base: Image) -> Image:
        return self._overlay(base, self.commit_range.python_between(point.binaries, point.python))

    def _lay_undo(self, commit: int, at: int, base: Image) -> Image:
        return self._overlay(base, self._undoing[commit, at] or {})

    def _overlay(self, base: Image, changes: Changes) -> Image:
        """Make an image that lasts until the command ends."""
        if not changes:
            return base
        made = self._laid_over(base, changes)
        self.context.lease.on_release(lambda: self.context.engine.remove_image(made.id))
        return made

    def _laid_over(self, base: Image, changes: Changes) -> Image:
        return overlay(self.context, base, changes)

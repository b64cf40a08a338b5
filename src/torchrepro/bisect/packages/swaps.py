"""Run the test on the bad image with some of the good image's packages, or one release from an index, laid over it.

Such an image is a swap, and docker/scripts/swap.py makes it. Python must then find the intended version and no other
copy, or the swap is not used. torch is never swapped, and a package from conda comes without the libraries that it
links to. The host engine can only put a package in front of another, so it cannot remove one.
"""

import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import msgspec

from torchrepro.bisect.commits.points import Point
from torchrepro.bisect.packages.environment import PackageDiff, PackageSet, PythonEnvironment, listed, plain
from torchrepro.bisect.packages.index import PackageIndex, Release
from torchrepro.bisect.prober import ImageProber
from torchrepro.bisect.rounds import Site
from torchrepro.bisect.view import describe
from torchrepro.engine.base import KIND_LABEL, Image
from torchrepro.images.reuse import OverlaidImage
from torchrepro.images.scripts import Script, run_script
from torchrepro.model.plan import Mount
from torchrepro.probe.probe import Layer, LayeredImage
from torchrepro.probe.trials import Trial
from torchrepro.search.evidence import Oracle
from torchrepro.search.posterior import Tally
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import InfraError
from torchrepro.util.state import folder_size

T = TypeVar("T")


class SwapFailed(InfraError):
    """An image does not let its packages be swapped. That ends the search for packages, and the verdict stands."""


_SWAP = Script("swap.py", failure="Cannot swap the packages of the image {image}", error=SwapFailed, timeout=3600)
_PACKAGES = Mount("source", "/torchrepro/packages")
_WHEELS = Mount("out", "/torchrepro/wheels")
_UNPACKED = 5  # Times a wheel's size, at most.


@dataclass(frozen=True)
class Swap:
    """How to change the bad image's packages. The empty swap is the bad image itself."""

    names: PackageSet = frozenset()  # These are as in the good image.
    release: Release | None = None


class SwapOracle(Oracle[Swap]):
    """Runs one test on swaps. Their images serve all tests, and last until the command ends."""

    def __init__(self, prober: ImageProber, good: Point, bad: Point) -> None:
        self.prober, self.context, self.good, self.bad = prober, prober.context, good, bad
        self.index = PackageIndex(self.context)
        self.tried: dict[Swap, None] = {}  # In order.
        self._misses: Counter[Swap] = Counter()  # Tries for which no image could be made.

    def layered(self, point: Point) -> LayeredImage:
        """Describe the image of the good or the bad point. Both have been run, so their binaries are at hand."""
        layered = self.prober.images.at_hand(point)
        assert layered
        return layered

    def _image_of(self, point: Point) -> Image:
        image = self.prober.bisection.runner.make_image(self.layered(point))
        assert image
        return image

    def _describe(self, image: Image) -> PythonEnvironment:
        return _decoded(run_script(self.context, image, _SWAP, "describe")[1], PythonEnvironment)

    @cached_property
    def diff(self) -> PackageDiff:
        good, bad = (
            self.context.workspace.once(("python packages", image.id), partial(self._describe, image))
            for image in map(self._image_of, (self.good, self.bad))
        )
        return PackageDiff(good, bad, can_remove=self.context.engine.isolated)

    def _swapped(self, swap: Swap) -> LayeredImage:
        bad = self.layered(self.bad)
        if swap == Swap():
            return bad
        wheel = swap.release and (swap.release.file, swap.release.sha256)
        name = digest_of(self.layered(self.good).key, sorted(swap.names), wheel)
        return bad.with_layer(Layer("packages", name, partial(self._lay, swap)))

    def key(self, swap: Swap) -> str:
        return self._swapped(swap).key

    def words(self, swap: Swap) -> str:
        """Describe a swap, as in "the bad image with numpy 2.3.5"."""
        if swap == Swap():
            return describe(self.prober.commit_range, self.bad)
        versions = self._versions(swap)
        parts = [f"no {name}" if version is None else f"{name} {plain(version)}" for name, version in versions.items()]
        return f"the bad image with {listed(parts, 4)}"

    def _versions(self, swap: Swap) -> dict[str, str | None]:
        versions = {name: self.diff.change(name).before for name in sorted(swap.names)}
        return versions | ({swap.release.name: swap.release.version} if swap.release else {})

    def seen(self, point: Swap) -> Tally:
        return self.prober.judge.seen(self.key(point)) + Tally(untestable=self._misses[point])

    def remembered(self, point: Swap) -> Tally:
        return self.prober.judge.remembered(self.key(point))

    def cost(self, point: Swap) -> float:
        is_made = point == Swap() or self.prober.bisection.runner.has_made(self._swapped(point))
        return 0.0 if is_made else OverlaidImage.cost

    @property
    def lanes(self) -> int:
        return self.prober.lanes

    def is_at_hand(self, point: Swap) -> bool:
        return point.release is None or self.cost(point) == 0

    def run(self, point: Swap) -> None:
        self.run_all([point])

    def run_all(self, points: Sequence[Swap]) -> None:
        self._run(points, anew=False)

    def run_anew(self, points: Sequence[Swap]) -> Sequence[Tally]:
        return [self.prober.judge.tally_of(trial) for trial in self._run(points, anew=True)]

    def _run(self, swaps: Sequence[Swap], anew: bool) -> Sequence[Trial | None]:
        prober = self.prober
        prober.bisection.budget.check_time()
        sites = [Site(self._swapped(swap), self.bad.python, self.words(swap)) for swap in swaps]
        prober.view.trying(self.bad.python, sites[0].where)
        self.tried |= {swap: None for swap in swaps if swap != Swap()}
        trials = prober.run_on(sites, anew)
        self._misses.update(swap for swap, trial in zip(swaps, trials, strict=True) if trial is None)
        return trials

    def narrowed(self, before: Swap, after: Swap) -> None:
        """Do nothing: the view shows a range of commits, which stays as it is."""

    def _export(self) -> Path:
        """Copy all swappable packages out of the good image, into a new folder."""
        folder, names = Path(tempfile.mkdtemp(dir=self.context.lease.scratch)), self.diff.swappable
        packages = f"--packages={msgspec.json.encode(sorted(names & self.diff.good.packages.keys())).decode()}"
        mounts = {msgspec.structs.replace(_PACKAGES, writable=True): folder}
        run_script(self.context, self._image_of(self.good), _SWAP, "export", _PACKAGES.target, packages, mounts=mounts)
        return folder

    def _lay(self, swap: Swap, base: Image) -> Image | None:
        """Make a swap's image. Returns None if the release is gone from the index, or Python finds another copy."""
        context = self.context
        exported = context.workspace.once(("exported", self.layered(self.good).key, base.id), self._export)
        arguments = ["lay", _PACKAGES.target, f"--packages={msgspec.json.encode(self._versions(swap)).decode()}"]
        arguments += [] if context.engine.isolated else ["--on-a-copy"]
        size = sum(folder_size(exported / name) for name in swap.names)
        with tempfile.TemporaryDirectory(dir=context.lease.scratch) as folder:
            if swap.release:
                wheel = self.index.download(swap.release, Path(folder))
                if wheel is None:
                    return None
                arguments += ["--wheel", f"{_WHEELS.target}/{wheel.name}"]
                size += _UNPACKED * wheel.stat().st_size
            mounts = {_PACKAGES: exported, _WHEELS: Path(folder)}
            placement, answer = run_script(context, base, _SWAP, *arguments, mounts=mounts, keep=True)
        image = context.engine.snapshot(placement, {**base.labels, KIND_LABEL: "overlay"}, 2 * size)
        context.lease.note_image(image.id)
        context.lease.on_release(lambda: context.engine.remove_image(image.id))
        if missed := _decoded(answer, list[str]):
            context.progress.warn(f"Python finds another copy of {listed(missed)} than the one swapped in.")
            return None
        return image


@dataclass
class GroupOracle(Oracle[frozenset[PackageSet]]):
    """The same oracle for `smallest_set`, whose points are sets of groups of packages."""

    swaps: SwapOracle

    def seen(self, point: frozenset[PackageSet]) -> Tally:
        return self.swaps.seen(swap_of(point))

    def remembered(self, point: frozenset[PackageSet]) -> Tally:
        return self.swaps.remembered(swap_of(point))

    def cost(self, point: frozenset[PackageSet]) -> float:
        return self.swaps.cost(swap_of(point))

    def run(self, point: frozenset[PackageSet]) -> None:
        self.swaps.run(swap_of(point))

    def narrowed(self, before: frozenset[PackageSet], after: frozenset[PackageSet]) -> None:
        self.swaps.narrowed(swap_of(before), swap_of(after))


def swap_of(groups: Iterable[PackageSet]) -> Swap:
    return Swap(frozenset(name for group in groups for name in group))


def _decoded(answer: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(answer, type=kind)
    except msgspec.DecodeError as error:
        raise SwapFailed(f"The image's list of packages cannot be read: {error}.") from None

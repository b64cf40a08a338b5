"""List what differs between two images, or the hosts of their runs, and cannot be swapped."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from torchrepro.bisect.commits.builder import settings_of
from torchrepro.bisect.packages.environment import PackageSet
from torchrepro.bisect.packages.swaps import SwapOracle
from torchrepro.engine.base import Image
from torchrepro.images.contents import inspect
from torchrepro.triage.result import PackageChange
from torchrepro.triage.triage import package_changes
from torchrepro.util.text import without_credentials, without_proxies
from torchrepro.util.units import plural

# The words for each kind of difference, by what comes before the colon of its name.
_ONE = {"python": "Python itself", "cuda": "CUDA", "hip": "ROCm", "driver": "the GPU driver"}
_MANY = {
    "build": "build setting",
    "pip": "Python package",
    "conda": "conda package",
    "rpm": "RPM",
    "deb": "Debian package",
    "resolved": "toolchain setting",
}


def remaining(swaps: SwapOracle, swapped: PackageSet) -> list[PackageChange]:
    """List the differences that are left, after `swapped` were laid over the bad image to no effect."""
    diff = swaps.diff
    cleared = {name for name in swapped if all(package.has_known_files for package in diff.copies(name))}
    twins = {package.conda for name in (*cleared, "torch") for package in diff.copies(name)}
    hidden = {f"{source}{twin}" for twin in twins for source in ("conda:", "resolved:conda.")}
    images = [swaps.layered(point).base for point in (swaps.good, swaps.bad)]
    system = package_changes(*(inspect(swaps.context, image, image.id).packages for image in images))
    return [
        *package_changes(*({"python": side.python, **side.toolkits} for side in (diff.good, diff.bad))),
        *_driver(swaps),
        *package_changes(*map(_build_settings, images)),
        *(diff.change(name) for name in diff.changed if name not in cleared),
        *(change for change in system if not change.name.startswith("pip:") and change.name not in hidden),
    ]


def _driver(swaps: SwapOracle) -> list[PackageChange]:
    before, after = (end.run.record.host.driver if end.run else "" for end in swaps.prober.images.ends)
    return [PackageChange("driver", before, after)] if before and after and before != after else []


def _build_settings(image: Image) -> dict[str, str] | None:
    settings = settings_of(image)
    if settings is None:
        return None
    values: Mapping[str, str] = {"command": " ".join(settings.command), **without_proxies(settings.env)}
    return {f"build:{name}": without_credentials(value) for name, value in values.items()}


def notes_on(changes: Sequence[PackageChange]) -> Iterator[str]:
    """Sum up the differences that are left, by kind."""
    counts = Counter(change.name.partition(":")[0] for change in changes)
    kinds = [_ONE.get(kind) or plural(count, _MANY.get(kind, "other package")) for kind, count in counts.items()]
    if kinds:
        yield f"What differs and was not swapped: {', '.join(kinds)}."
    else:
        yield "No other package differs, so the cause may be a file or a variable outside any package."
    if "driver" in counts:
        yield "The two runs had different GPU drivers. Here both images ran on this host's, so neither was compared."

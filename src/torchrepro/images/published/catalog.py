"""List the published wheels of torch, and choose for each version the build that suits this host.

PyTorch's own indexes have every build, each in a folder of its name, and one page that lists them all. PyPI has one
build of each release, which on Linux is for CUDA and also runs on a CPU. It comes last.
"""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from packaging.specifiers import SpecifierSet
from packaging.tags import compatible_tags, cpython_tags
from packaging.version import Version

from torchrepro.config.published import PublishedConfig, load_published
from torchrepro.engine.gpus import architecture
from torchrepro.images.package_index import ABSENT, IndexFile, list_files
from torchrepro.images.published.names import TorchName
from torchrepro.images.wheel_index import fits
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.web import shown_url
from torchrepro.workspace.agreement import Accelerator, accelerator_named, stated_accelerator
from torchrepro.workspace.context import Context
from torchrepro.workspace.gpus import host_gpus
from torchrepro.workspace.web import downloader

_BUILD = re.compile(r"[cx]pu|cu\d+|rocm[\d.]+")
_CUDA_OF_DRIVER = {580: (13, 99), 525: (12, 99), 0: (11, 99)}  # Any minor version of CUDA runs on these.
_TURING, _CUDA_BEFORE_TURING = 7.5, (12, 6)  # Later builds have no kernels for older GPUs.
_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")
_PYPI_FIX = "Check the network. PIP_INDEX_URL names another index than PyPI."


def published_config(context: Context) -> PublishedConfig:
    folder = context.options.config_dir
    return context.workspace.once(("published config", folder), lambda: load_published(folder))


def named_index(context: Context) -> str | None:
    """Return the index that the config or the user's variables put in PyPI's place."""
    return next(filter(None, (context.config.platform.pip_index, *map(os.getenv, _INDEX_VARIABLES))), None)


def main_index(context: Context) -> str:
    if named := named_index(context):
        return named
    from pypi_simple import PYPI_SIMPLE_ENDPOINT

    return PYPI_SIMPLE_ENDPOINT


def is_for_python(file: IndexFile, python: str) -> bool:
    major, minor = map(int, python.split("."))
    name = f"cp{major}{minor}"
    own = (*cpython_tags((major, minor), [name], ["any"]), *compatible_tags((major, minor), name, ["any"]))
    is_tagged = bool({(tag.interpreter, tag.abi) for tag in file.tags} & {(tag.interpreter, tag.abi) for tag in own})
    return is_tagged and SpecifierSet(file.requires_python).contains(f"{python}.99")


@dataclass(frozen=True)
class Wheel:
    """A published wheel."""

    file: IndexFile
    index: str = ""  # PyTorch's folder for its build. It is empty for PyPI.

    @property
    def version(self) -> Version:
        return self.file.version

    @property
    def build(self) -> Accelerator | None:
        return accelerator_named(str(self.version))


Listing = dict[Version, list[Wheel]]  # By the version without its +suffix, oldest first. The best build leads.


def _numbers(build: Accelerator | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", build.version))) if build else ()


def builds_named(names: Iterable[TorchName]) -> list[Accelerator]:
    """List the builds that the versions' suffixes state, such as +cu126."""
    return list(filter(None, (accelerator_named(name.text) for name in names if name.is_published)))


def wanted_kind(context: Context, builds: Iterable[Accelerator]) -> str:
    """Say what torch should be built for: what the user or the platform states, or else this host's GPUs."""
    if stated := next(filter(None, (*builds, stated_accelerator(context.config.platform))), None):
        return stated.kind
    gpu = context.config.platform.gpu
    if gpu is None or not host_gpus(context).usable:
        return "CPU"
    return {"nvidia": "CUDA", "amd": "ROCm"}.get(gpu.vendor, gpu.device.upper())


def newest_cuda(context: Context) -> tuple[int, int]:
    """Find the newest CUDA that this host's driver and GPUs can run."""
    gpus, limit = host_gpus(context), (99, 99)
    if gpus.usable and gpus.driver:
        limit = next(cuda for oldest, cuda in _CUDA_OF_DRIVER.items() if int(gpus.driver.split(".")[0]) >= oldest)
    capabilities = map(float, re.findall(r"\d+\.\d+", architecture(gpus.usable) or "")) if gpus.usable else ()
    return min(limit, _CUDA_BEFORE_TURING) if any(one < _TURING for one in capabilities) else limit


@dataclass
class Catalog:
    """The wheels that this host can use. Each index is read when first needed."""

    context: Context
    builds: Sequence[Accelerator]  # Of what the user named. They are preferred for all other versions.

    @cached_property
    def kind(self) -> str:
        return wanted_kind(self.context, self.builds)

    @cached_property
    def _newest_cuda(self) -> tuple[int, int]:
        return newest_cuda(self.context)

    def _files(self, index: str, fix: str) -> list[IndexFile]:
        def read() -> list[IndexFile]:
            return list_files(downloader(self.context, fix), index, "torch", ABSENT)

        files = self.context.workspace.once(("wheels of torch", index), read)
        return [file for file in files if file.tags and fits(self.context, list(map(str, file.tags)))]

    def folder_for(self, version: str, build: Accelerator | None) -> str:
        """Name the folder of PyTorch's index that has the Triton and torchvision for a torch from elsewhere, if any."""
        config = published_config(self.context)
        root = config.nights if ".dev" in version else config.releases
        if root == "none" or build is None or not _BUILD.fullmatch(build.variant):
            return ""
        try:
            return f"{root.rstrip('/')}/{build.variant}" if self._files(root, "") else ""
        except InfraError:
            return ""

    def _of_pytorch(self, root: str) -> list[Wheel]:
        """List the wheels of one of PyTorch's indexes that suit this host, the best first."""
        files = [] if root == "none" else self._files(root, "Check the network, and published.yml in the config.")
        wheels = [Wheel(file, f"{root.rstrip('/')}/{file.version.local or 'cpu'}") for file in files]

        def suits(wheel: Wheel) -> bool:
            if wheel.build is None:  # Those for macOS have no suffix. PyPI has the same releases.
                return wheel.version.is_devrelease and self.kind == "CPU"
            is_runnable = wheel.build.kind != "CUDA" or _numbers(wheel.build) <= self._newest_cuda
            is_wanted = wheel.build in self.builds or (wheel.build.kind == self.kind and is_runnable)
            return is_wanted and bool(_BUILD.fullmatch(wheel.version.local or ""))

        return sorted(filter(suits, wheels), key=lambda one: (one.build in self.builds, _numbers(one.build)))[::-1]

    @cached_property
    def releases(self) -> Listing:
        root, pypi_will_do = published_config(self.context).releases, self.kind in ("CPU", "CUDA")
        try:
            wheels = self._of_pytorch(root)
        except InfraError:
            if not pypi_will_do:
                raise
            self.context.progress.warn(f"{shown_url(root)} cannot be reached, so PyPI's builds are used.")
            wheels = []
        if pypi_will_do:
            wheels += map(Wheel, self._files(main_index(self.context), _PYPI_FIX))
        return _by_version(wheel for wheel in wheels if not wheel.version.is_prerelease)

    @cached_property
    def nights(self) -> Listing:
        wheels = self._of_pytorch(published_config(self.context).nights)
        return _by_version(wheel for wheel in wheels if len(str(wheel.version.dev)) == len("20260821"))

    def wheels_of(self, name: TorchName) -> list[Wheel]:
        """List the wheels of a release or a night, the best first. Raises UsageError if there are none."""
        listing, asked = self.releases if name.kind == "release" else self.nights, name.revision
        versions = [
            version
            for version, wheels in listing.items()
            if not asked.version or version.release == Version(asked.full_version).release
            if not asked.night or str(version.dev) == asked.night.replace("-", "")
            if not (name.is_newest and all(wheel.file.is_yanked for wheel in wheels))
        ]
        if not versions:
            raise UsageError(f"No wheel of {name.text} is published for this host.", self._instead(name, listing))
        wheels, build = listing[versions[-1]], accelerator_named(name.text)
        # PyPI's wheel does not say which CUDA it is for until it is installed.
        fitting = [one for one in wheels if build in (None, one.build) or (not one.build and build.kind == "CUDA")]
        if not fitting:
            raise UsageError(f"No wheel of {name.text} is published for this host.", "Drop the version's +suffix.")
        return fitting

    def _instead(self, name: TorchName, listing: Listing) -> str:
        if not listing:
            return f"The index has no {self.kind} wheel for this system. Check published.yml in the config."
        oldest, *_ = listing
        if name.kind == "nightly":
            return f"Nightly wheels expire. The index has those from {oldest} to {max(listing)}."
        asked = Version(name.revision.full_version or "0")
        nearest = [*[one for one in listing if one < asked][-1:], *[one for one in listing if one > asked][:1]]
        return f"The nearest: {' and '.join(map(str, nearest))}."


def _by_version(wheels: Iterable[Wheel]) -> Listing:
    listing: Listing = {}
    for wheel in wheels:
        listing.setdefault(Version(wheel.version.public), []).append(wheel)
    return dict(sorted(listing.items()))

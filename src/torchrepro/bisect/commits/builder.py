"""Compile commits as the bad image was compiled, within the budget.

Commits with the same build inputs share one compile, and so do all tests. A commit that differs from an image at hand
only in plain Python and in edits to existing C++ or CUDA files gets an incremental build, laid over that image. A
commit does not build only if it fails in an empty tree, during this command: a stored failure makes it a late choice,
and no more. A compile that has started runs to its end.
"""

import time
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from urllib.parse import unquote

import msgspec
from msgspec.structs import replace

from torchrepro.bisect.commits.commit_range import Sources
from torchrepro.bisect.commits.stored_images import StoredImages
from torchrepro.config.schema import Build
from torchrepro.engine.base import KIND_LABEL, Image
from torchrepro.engine.gpus import architecture
from torchrepro.images.build_folders import build_folder
from torchrepro.images.build_graph import BuildGraph
from torchrepro.images.compile import Base, Compiler, StepFailed
from torchrepro.images.contents import inspect
from torchrepro.images.labels import BUILD_LABEL, COMMIT_LABEL, PATCHES_LABEL, TOOLCHAIN_LABEL
from torchrepro.images.patched import patches_digest
from torchrepro.images.toolchain import ensure_toolchain, stored_toolchain
from torchrepro.probe.journal import Built, Journal
from torchrepro.runner.recorder import Recorder
from torchrepro.upstream.buildinputs import is_native_edit
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import InfraError
from torchrepro.util.state import locked
from torchrepro.util.text import PROXY_VARIABLES, without_credentials, without_proxies
from torchrepro.workspace.context import Context
from torchrepro.workspace.gpus import host_gpus

_ARCHITECTURE_LISTS = ("TORCH_CUDA_ARCH_LIST", "PYTORCH_ROCM_ARCH")


class OutOfTime(Exception):
    """The budget is spent."""


@dataclass
class BisectBudget:
    """What a bisection may spend, and what it has spent. Compiles of the two ends are not counted.

    With no compile left, only an end that was named and has no image is still built.
    """

    max_compiles: float = inf
    deadline: float = inf
    native_arch: bool = False  # Compile for this host's GPU only, even with a warm tree to lose.
    compiles: int = 0
    probes: int = 0
    ran_out: bool = False

    def check_time(self) -> None:
        if time.monotonic() >= self.deadline:
            self.ran_out = True
            raise OutOfTime

    def allows_compile(self) -> bool:
        return self.compiles < self.max_compiles

    def check_compiles(self) -> None:
        if not self.allows_compile():
            self.ran_out = True
            raise OutOfTime


def settings_of(image: Image) -> Build | None:
    """Read the settings that an image was compiled with. None if torchrepro did not compile it."""
    try:
        return msgspec.json.decode(unquote(image.labels[BUILD_LABEL]), type=Build)
    except (KeyError, ValueError):
        return None


def _same_flags(one: Build, other: Build) -> bool:
    return (one.command, without_proxies(one.env)) == (other.command, without_proxies(other.env))


def same_environment(context: Context, one: Image, other: Image) -> bool:
    """Whether two images were built alike. Ours name their toolchain and flags; of others, packages are compared."""
    first, second = settings_of(one), settings_of(other)
    if first and second:
        is_same = one.labels[TOOLCHAIN_LABEL] == other.labels[TOOLCHAIN_LABEL]
        return is_same and _same_flags(first, second)
    lists = [{**inspect(context, image, image.id).packages, "pip:torch": ""} for image in (one, other)]
    return lists[0] == lists[1]


@dataclass
class Builder:
    """Compiles commits as the image `model` was compiled. All tests whose search ends at that image share it."""

    recorder: Recorder
    stored_images: StoredImages
    budget: BisectBudget
    model: Image
    model_sha: str
    may_narrow: bool  # It may compile for this host's GPU alone.
    _found: dict[str, Image | None] = field(default_factory=dict)
    _graph: BuildGraph | None = None
    _toolchain_used: str = ""

    @property
    def context(self) -> Context:
        return self.recorder.context

    @property
    def _toolchain_id(self) -> str:
        return self.model.labels.get(TOOLCHAIN_LABEL, "")

    @cached_property
    def _own_settings(self) -> Build:
        """The model's flags, with this host's limits."""
        ours, theirs = self.context.config.platform.build, settings_of(self.model)
        if theirs is None:
            return ours
        is_ours = ours.scrubbed(without_credentials).command == theirs.scrubbed(without_credentials).command
        ours = ours if is_ours else replace(ours, command=theirs.command, incremental=theirs.incremental)
        env = theirs.env | {name: value for name, value in ours.env.items() if name in PROXY_VARIABLES}
        return replace(ours, env=env, outputs=theirs.outputs, expect=theirs.expect)

    @cached_property
    def settings(self) -> Build:
        """The settings to compile with. For this host's GPU alone is far faster, unless that loses a warm tree."""
        context, own = self.context, self._own_settings
        lists = [name for name in _ARCHITECTURE_LISTS if name in own.env and self.may_narrow]
        keeps_tree = not self.budget.native_arch and Compiler(self.recorder, self._toolchain_id, own).is_warm()
        ours = architecture(host_gpus(context).usable) if lists and not keeps_tree else None
        return replace(own, env={**own.env, **dict.fromkeys(lists, ours)}) if ours else own

    @property
    def is_narrow(self) -> bool:
        """Whether it compiles for this host's GPU alone."""
        return self.settings != self._own_settings

    @property
    def differs_from_model(self) -> bool:
        """Whether its builds differ from the model. If so, the model's commit must still fail when built this way."""
        return self.is_narrow or not self._toolchain_id

    @cached_property
    def _journal(self) -> Journal[Built]:
        patches = self.context.patch_files
        name = digest_of(self._toolchain_id or self.model.id, self.settings.command, self.settings.env, *patches)
        return self.stored_images.journal(f"builds-{name}", Built)

    @property
    def compiler(self) -> Compiler:
        """The compiler, for questions about the kept tree. Asking builds no toolchain."""
        return Compiler(self.recorder, self._toolchain_id or self._toolchain_used, self.settings)

    def graph(self) -> BuildGraph | None:
        """Read the kept tree's graph, once: what includes what changes little within a range."""
        self._graph = self._graph or BuildGraph.read(build_folder(self.context) / "tree" / "build")
        return self._graph

    def is_broken(self, sources: Sources) -> bool:
        """Whether the sources have failed to compile in this command."""
        return any(entry.is_broken for entry in self._journal.added.get(sources.key, [])[-1:])

    def was_broken(self, sources: Sources) -> bool:
        """Whether their last compile by an earlier command failed, which may have been the host's fault."""
        return any(entry.is_broken for entry in self._journal.earlier.get(sources.key, [])[-1:])

    def built(self, sources: Sources) -> Image | None:
        """Find the image of an earlier compile of the sources, if it is still on this host."""
        entries = self._journal.entries.get(sources.key)
        image_id = entries[-1].image if entries else None
        if image_id and image_id not in self._found:
            self._found[image_id] = self.stored_images.keep(self.context.prepare_engine().find(image_id))
        return self._found.get(image_id or "")

    @cached_property
    def _toolchain(self) -> Image:
        if self._toolchain_id:
            found = stored_toolchain(self.context, self._toolchain_id)
            cause = f"The toolchain of the image of {self.model_sha[:12]} is neither on this host nor in the registry."
            fix = "Build both ends again, and name them with --good-image and --bad-image."
        else:  # An image that torchrepro did not build names no toolchain.
            found = (ensure_toolchain(self.recorder, self.model_sha) or [None])[0]
            cause = f"Going further takes a compile, and the toolchain for {self.model_sha[:12]} could not be built."
            fix = "To get as far as the images allow, add --max-compiles 0."
        if found is None:
            raise InfraError(cause, fix)
        self.stored_images.keep(found)
        return found

    def _is_built_alike(self, image: Image) -> bool:
        theirs = settings_of(image)
        if theirs is None or theirs.packages or image.labels[KIND_LABEL] != "commit":
            return False
        if image.labels.get(PATCHES_LABEL) != patches_digest(self.context):
            return False
        return _same_flags(theirs, self.settings) and image.labels[TOOLCHAIN_LABEL] == self._toolchain.id

    def _base_for(self, sources: Sources) -> Base | None:
        """Find an image that an incremental build can be laid over. That spares packing and installing a wheel."""
        mirror, sha = self.context.mirror, sources.sha
        if not (self.settings.incremental and sources.is_incremental) or self.settings.packages:
            return None
        for image in filter(self._is_built_alike, self.stored_images.seen.values()):
            old = mirror.resolve(image.labels[COMMIT_LABEL])
            diff = self.context.patches.diff(old, sha)
            inputs = self.context.build_inputs(old, sha).among(diff, old, sha)
            if all(path in diff and is_native_edit(path, diff[path]) for path in inputs):
                return Base(image, {**mirror.contents(diff), **(sources.edits or {})})
        return None

    def build(self, sources: Sources, is_end: bool) -> Image | None:
        """Compile, unless that has been done. Returns None if the sources do not build, and raises a host's fault."""
        if self.built(sources) or self.is_broken(sources):
            return self.built(sources)
        self.budget.check_time()
        self.budget.check_compiles()
        self.context.progress.say(f"Compiling {sources.name}")
        self._toolchain_used = self._toolchain.id
        try:
            with locked(build_folder(self.context), self.context.progress.say):
                # A revert that fails to compile blames nobody, so it is not worth the warm tree.
                made = self.compiler.compile(
                    sources.sha, self._base_for(sources), sources.edits, not sources.edits, sources.moved
                )
                image = self.stored_images.keep(made)
        except StepFailed as failure:
            if failure.step.record.outcome != "failed":
                raise InfraError(f"Compiling {sources.name}: {failure.step.record.message}") from None
            image = None
        self._journal.add(sources.key, Built(image.id if image else None, is_broken=image is None))
        self.budget.compiles += not is_end
        return self.built(sources)

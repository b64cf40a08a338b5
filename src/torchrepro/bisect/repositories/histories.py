"""How each kind of repository gets an image of one of its commits."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from pathlib import Path

from msgspec import structs

from torchrepro.answers.findings import PROJECT
from torchrepro.bisect.bisection import Bisection
from torchrepro.bisect.commits.commit_range import Sources
from torchrepro.bisect.commits.history import History, Maker
from torchrepro.config.schema import ExtraPackage
from torchrepro.engine.base import Image
from torchrepro.images.build_folders import build_folder
from torchrepro.images.compile import CompiledImage, Compiler, StepFailed
from torchrepro.images.layers import NotInstalled, layer_ref, with_edited_sources, with_other_sources, with_wheels
from torchrepro.images.overlay import Changes
from torchrepro.model.testid import EXTERNAL
from torchrepro.probe.probe import Layer
from torchrepro.upstream.buildinputs import Rules
from torchrepro.upstream.projectinputs import ProjectInputs
from torchrepro.upstream.repository import Repository
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import InfraError
from torchrepro.util.state import locked
from torchrepro.util.text import shorten

_INSTALL = 20.0  # In test runs.


@dataclass(eq=False)
class _Installed(History):
    """A repository whose commits are installed in one image of PyTorch, which is never compiled for them."""

    bisection: Bisection
    repository: Repository
    base: Image
    _made: dict[str, Image | None] = field(default_factory=dict, kw_only=True)

    @abstractmethod
    def _install(self, sources: Sources) -> Image: ...

    def write(self, sources: Sources, folder: Path) -> None:
        self.repository.write(folder, sources.sha, self.bisection.context.is_trusted, sources.edits, sources.moved)

    def built(self, sources: Sources) -> Image | None:
        return self._made.get(sources.key)

    def is_broken(self, sources: Sources) -> bool:
        return sources.key in self._made and self._made[sources.key] is None

    def build(self, sources: Sources, is_end: bool) -> Image | None:
        if sources.key not in self._made:
            self.bisection.budget.check_time()
            try:
                self._made[sources.key] = self.bisection.stored_images.keep(self._install(sources))
            except NotInstalled as error:
                self.bisection.context.progress.warn(f"{self.name} at {sources.name}: {shorten(error.cause, 1000)}")
                self._made[sources.key] = None
        return self._made[sources.key]


@dataclass(eq=False)
class ProjectHistory(_Installed):
    """A project, on the torch of an image that has it at `commit`."""

    commit: str

    def __post_init__(self) -> None:
        self.name, self.key, self._made[self.commit] = PROJECT, self.base.id, self.base

    @property
    def cost(self) -> float:
        return _INSTALL

    def rules(self, good: str, bad: str) -> Rules:
        return ProjectInputs.of(self.repository, good, bad)

    def _install(self, sources: Sources) -> Image:
        return self.laid_on(self.base, sources)

    def laid_on(self, torch: Image, sources: Sources) -> Image:
        """Install a commit in any image of PyTorch."""
        return with_other_sources(self.bisection.context, torch, self.base, sources.key, partial(self.write, sources))

    def overlay(self, base: Image, changes: Changes) -> Image:
        return with_edited_sources(self.bisection.context, base, self.base, changes)

    def path_of(self, test_file: str) -> str | None:
        return test_file.removeprefix(EXTERNAL)


@dataclass(eq=False)
class PinHistory(_Installed):
    """A package whose commit PyTorch pins. It is built as those of `build.packages` are, and counts as a compile."""

    name: str
    package: ExtraPackage

    def __post_init__(self) -> None:
        self.key = f"{self.base.id} {self.name}"

    @property
    def cost(self) -> float:
        return CompiledImage.cost if self.bisection.budget.allows_compile() else inf

    def _install(self, sources: Sources) -> Image:
        context, budget = self.bisection.context, self.bisection.budget
        key = digest_of(self.repository.shown, self.package.command, context.config.platform.build.env, sources.key)
        if image := context.engine.find(layer_ref(self.base, key)):
            return image
        budget.check_compiles()
        budget.compiles += 1
        context.progress.say(f"Building {self.name} at {sources.name}")
        settings = structs.replace(context.config.platform.build, packages={self.name: self.package})
        compiler, repository = Compiler(self.bisection.recorder, self.base.id, settings), self.repository
        state = (sources.sha, context.is_trusted, sources.edits, sources.moved)
        with locked(build_folder(context), context.progress.say):
            try:
                compiler.compile_package(self.name, lambda folder: repository.check_out(folder, *state))
            except StepFailed as failure:
                step = failure.step.record
                raise (NotInstalled if step.outcome == "failed" else InfraError)(step.message) from None
            image = with_wheels(context, self.base, compiler.out)
        context.engine.tag(image, layer_ref(self.base, key))
        return image


@dataclass(eq=False)
class SubmoduleHistory(History):
    """A submodule of one commit of another repository, which is built again for each of the submodule's commits."""

    bisection: Bisection
    repository: Repository
    name: str  # Its path from the top.
    path: str  # Its path in the repository around it.
    own: str  # The commit that this has it at.
    around: Maker
    sources: Sources  # Of the repository around it.
    layers: tuple[Layer, ...]

    def __post_init__(self) -> None:
        self.key = f"{getattr(self.around, 'key', '')} {self.sources.key} {self.path}"

    @property
    def cost(self) -> float:
        if isinstance(self.around, History):
            return self.around.cost
        return CompiledImage.cost if self.bisection.budget.allows_compile() else inf

    def _outer(self, inner: Sources) -> Sources:
        if inner == Sources.of(self.own):
            return self.sources
        edits = {f"{self.path}/{path}": content for path, content in (inner.edits or {}).items()}
        moved = ((self.path, inner.sha), *((f"{self.path}/{path}", commit) for path, commit in inner.moved))
        name, key = (
            f"{self.sources.name} with {self.path} at {inner.name}",
            f"{self.sources.key}:{self.path}@{inner.key}",
        )
        return replace(self.sources, name=name, key=key, edits=edits or None, is_incremental=False, moved=moved)

    def built(self, sources: Sources) -> Image | None:
        return self.around.built(self._outer(sources))

    def is_broken(self, sources: Sources) -> bool:
        return self.around.is_broken(self._outer(sources))

    def build(self, sources: Sources, is_end: bool) -> Image | None:
        return self.around.build(self._outer(sources), False)  # The user named no end here, so each one counts.

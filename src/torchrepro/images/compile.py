"""Turn sources into a verified image, in these steps: compile, extra packages, install, verify.

The *kept tree* is the last build's checkout with its objects. It stays in the cache folder with the compiler cache, so
the next build compiles only what ninja would. Another toolchain, `build.command` or `build.env` empties it, and
--no-cache uses neither. docker/scripts/buildtree.py has the rules for moving it to another commit.

A commit never fails because of the kept tree. If a step fails there, the build is repeated in an empty tree, and only
that result counts. The first attempt stays in the record as `retried`. A fault of the host, such as a failed download,
is not retried.

A warm build has the code of a clean one. Only COMMIT_SHA in `torch.__config__.show()` can differ: as with bare ninja,
it names the commit at which CMake last ran.
"""

import dataclasses
import json
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from torchrepro.config.loader import SCRIPTS
from torchrepro.config.schema import Build
from torchrepro.engine import facts
from torchrepro.engine.base import KIND_LABEL, PLATFORM_LABEL, Image, Placement
from torchrepro.images.build_folders import (
    TREE_STATE,
    PastBuild,
    build_folder,
    copy_shared_caches,
    note_build,
    past_builds,
)
from torchrepro.images.labels import (
    BUILD_LABEL,
    COMMIT_LABEL,
    PACKAGES_LABEL,
    RECIPE_LABEL,
    TOOLCHAIN_LABEL,
    recipe_label,
)
from torchrepro.images.overlay import Changes, overlay
from torchrepro.images.patched import patch_contents, patch_labels
from torchrepro.images.scripts import script_placement, script_step
from torchrepro.images.source import BuildFailed, ImageSource
from torchrepro.model.plan import CHECKOUT, Mount, Needs, StepKind, Volume
from torchrepro.model.record import CompilerCache, Record
from torchrepro.runner.recorder import FinishedStep, Recorder
from torchrepro.upstream.checkout import Moved, check_out, commit_edits, move_submodules
from torchrepro.upstream.mirror import FULL_ID
from torchrepro.util.cache import read_json
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import UsageError
from torchrepro.util.state import folder_size, require_space
from torchrepro.util.text import without_credentials, without_logins, without_proxies
from torchrepro.workspace.context import Context
from torchrepro.workspace.project import repository_at
from torchrepro.workspace.secrets import secrets_for

_SOURCE = Mount("source", "/torchrepro/source")
_OUT = Mount("out", "/torchrepro/out", writable=True)
_CACHE = Mount("cache", "/torchrepro/cache", writable=True)
_TREE = Mount("tree", CHECKOUT, writable=True)
_PACKAGE_TREE = Mount("tree", "/torchrepro/package", writable=True)
_WHEEL_EXPANSION = 4
_BUILD_SCRIPTS = ("buildtree", "generated", "includes", "compile", "install")

Placed = tuple[int, Placement]
# Each is slower than the one before, and trusts less of what earlier builds left.
Method = Literal["incremental", "kept", "empty"]
_RETRIES: dict[Method, str] = {
    "kept": "The incremental build of {sha} failed, so the whole build was run.",
    "empty": "The build of {sha} failed in the warm build tree, so it was repeated in an empty one.",
}


class StepFailed(BuildFailed):
    """This step of a build did not pass."""

    def __init__(self, step: FinishedStep) -> None:
        super().__init__(step.record.name)
        self.step = step


@dataclass(frozen=True)
class Base:
    """An image from which a commit differs only in what an incremental build and an overlay can change."""

    image: Image
    changes: Changes


class _TreeState(msgspec.Struct):
    key: str


def _require_pass(step: FinishedStep) -> None:
    if step.record.outcome != "passed":
        raise StepFailed(step)


def parallel_jobs(settings: Build, cpus: int, memory: int) -> int:
    """Choose MAX_JOBS from the cores, the memory and the platform's limits."""
    return max(1, min(settings.max_jobs, cpus, memory // settings.memory_per_job))


@dataclass(frozen=True)
class Compiler:
    """Builds commits on one toolchain, in the platform's kept tree. Hold the lock on the build folder to use it."""

    recorder: Recorder
    toolchain: str
    settings: Build
    no_cache: bool = False

    @property
    def context(self) -> Context:
        return self.recorder.context

    @property
    def out(self) -> Path:
        """The folder with the wheels of the last build."""
        return build_folder(self.context) / "out"

    @property
    def recipe(self) -> str:
        """A hash that is equal for two builds of a commit only if they would give the same image."""
        scripts = [(SCRIPTS / f"{name}.py").read_bytes() for name in _BUILD_SCRIPTS]
        settings = self.settings.scrubbed(without_logins)
        patches = self.context.patch_files
        return digest_of(self._tree_key, settings.outputs, settings.expect, settings.packages, scripts, *patches)

    @property
    def _tree_key(self) -> str:
        settings = self.settings.scrubbed(without_logins)
        return digest_of(self.toolchain, settings.command, settings.env)

    def is_warm(self) -> bool:
        """Tell whether the kept tree has objects from this toolchain and these flags."""
        state = read_json(build_folder(self.context) / "cache" / TREE_STATE, _TreeState)
        return state is not None and state.key == self._tree_key

    def earlier_builds(self) -> list[PastBuild]:
        """List the compiles on this toolchain and these flags, oldest first. There are none if the tree is cold."""
        builds, key = past_builds(self.context), self._tree_key
        return [build for build in builds if build.key == key] if builds and builds[-1].key == key else []

    @property
    def _memory(self) -> int | None:
        """The limit for a build's steps. A bisection's --memory that no compiler could live in is for its check."""
        asked = self.context.options.memory
        is_for_check = self.context.purpose == "bisect" and asked and asked < self.settings.memory_per_job
        return (None if is_for_check else asked) or self.context.config.platform.limits.memory

    def jobs(self) -> int:
        """Count the compilers that run side by side."""
        jobs = self._compile_env(self._memory)["MAX_JOBS"]
        return max(int(jobs), 1) if jobs.isdecimal() else 1

    def _volumes(self, package: str = "") -> dict[Volume, Path]:
        folder = build_folder(self.context)
        own = folder / "packages" / package if package else folder
        return {"source": own / "source", "tree": own / "tree", "cache": folder / "cache", "out": self.out}

    def _compile_env(self, memory: int | None) -> dict[str, str]:
        jobs = parallel_jobs(self.settings, facts.usable_cpus(), memory or facts.usable_memory())
        env = {"MAX_JOBS": os.environ.get("MAX_JOBS") or str(jobs), **self.settings.env}
        # A pull request could fill a shared bucket with objects of its choosing.
        remote = self.settings.sccache
        if remote and not self.context.options.untrusted:
            env |= {"SCCACHE_BUCKET": remote.bucket, "SCCACHE_REGION": remote.region}
        return env

    def _add(self, kind: StepKind, image: str, arguments: Sequence[str], *mounts: Mount, package: str = "") -> Placed:
        """Add the step that runs docker/scripts/KIND.py to the record, and return its index and placement."""
        context, limits = self.context, self.context.config.platform.limits
        memory = self._memory
        needs = Needs(timeout=self.settings.timeout, pids=limits.pids, memory=memory, swap=limits.swap, mounts=mounts)
        step = replace(
            script_step(f"{kind}.py", kind, image, arguments, needs),
            name=f"{kind} {package}".strip(),
            env=self._compile_env(memory) if kind == "compile" else {},
        )
        placement = script_placement(context, kind, self._volumes(package), keep=kind == "install")
        placement = dataclasses.replace(placement, secrets=secrets_for(context, kind))
        index = self.recorder.add(step)
        self.recorder.show_as(index, context.engine.command(step, placement))
        return index, placement

    def add_compile(self, package: str = "", method: Method = "kept") -> Placed:
        """Add the step that compiles torch, or one of `build.packages`."""
        mounts = (_SOURCE, _PACKAGE_TREE if package else _TREE, _CACHE, _OUT)
        arguments = [word for mount in mounts for word in (f"--{mount.volume}", mount.target)]
        if package:
            arguments += ["--state", f"package-{package}.json", "--against-torch"]
        else:
            arguments += ["--state", TREE_STATE, "--key", self._tree_key]
            arguments += [f"--output={pattern}" for pattern in self.settings.outputs]
        # An extra package is compiled against torch's headers, so nothing of its last build can be kept.
        if package or self.no_cache or method == "empty":
            arguments.append("--empty")
        if self.no_cache:
            arguments.append("--no-cache")
        if method == "incremental":
            arguments += [f"--incremental={word}" for word in self.settings.incremental]
        command = self.settings.packages[package].command if package else self.settings.command
        return self._add("compile", self.toolchain, [*arguments, "--", *command], *mounts, package=package)

    def add_install(self, *options: str) -> Placed:
        """Add the step that installs the wheels. Its container becomes the image."""
        arguments = ["--source", _SOURCE.target, "--out", _OUT.target, "--checkout", CHECKOUT, *options]
        return self._add("install", self.toolchain, arguments, _SOURCE, _OUT)

    def add_verify(self, image: str, commits: Sequence[str]) -> Placed:
        """Add the step that imports torch, and checks `build.expect` and that it is of one of `commits`, if any."""
        expected = {"git_version": "|".join(commits)} if commits else {}
        expected |= self.settings.expect
        return self._add("verify", image, [f"{name}={value}" for name, value in expected.items()])

    def check_out(self, sha: str, submodules: bool = True) -> None:
        context, volumes = self.context, self._volumes()
        shutil.rmtree(self.out, ignore_errors=True)
        for volume in ("tree", "cache", "out"):
            volumes[volume].mkdir(parents=True, exist_ok=True)
        require_space(self.out, self.settings.free_space, "a build", "Free some space: `torchrepro gc`.")
        if context.purpose != "bisect":  # Bisect has just printed the commit.
            context.progress.say(f"Checking out {sha[:12]}")
        check_out(volumes["source"], context.mirror.url, sha, not context.options.untrusted, submodules)

    def _run_compile(self, package: str = "", method: Method = "kept") -> FinishedStep:
        step = self.recorder.observe(*self.add_compile(package, method))
        for path in self.out.iterdir():  # The commit's code could leave a link to a host file where we will read.
            if path.is_symlink() or not (path.is_file() or path.is_dir()):
                path.unlink()
        return step

    def _check_out_package(self, name: str, sha: str) -> None:
        context, package, volumes = self.context, self.settings.packages[name], self._volumes(name)
        pin = self._volumes()["source"] / (package.pin or "")  # A patch or an edit may have moved it.
        pinned = pin.read_bytes() if pin.is_file() and not pin.is_symlink() else b""
        commit = (package.commit or pinned.decode(errors="replace")).strip().lower()
        if not FULL_ID.fullmatch(commit):
            raise UsageError(
                f"build.packages.{name} has no pinned commit at {sha[:12]}.",
                "Give it `commit`, with all 40 digits, or a `pin` file that holds them.",
            )
        volumes["tree"].mkdir(parents=True, exist_ok=True)
        self.recorder.record.notes.append(f"{name} is built at {commit}.")
        repository = repository_at(context, package.repository, f"build.packages.{name}")
        repository.check_out(volumes["source"], commit, not context.options.untrusted)

    def compile_package(self, name: str, write: Callable[[Path], None]) -> None:
        """Build only one of the packages into `out`, or raise StepFailed. The toolchain must have torch."""
        volumes = self._volumes(name)
        shutil.rmtree(self.out, ignore_errors=True)
        for volume in ("tree", "cache", "out"):
            volumes[volume].mkdir(parents=True, exist_ok=True)
        write(volumes["source"])
        _require_pass(self._run_compile(name))

    def compile(
        self,
        sha: str,
        base: Base | None = None,
        edits: Changes | None = None,
        may_empty: bool = True,
        moved: Moved = (),
    ) -> Image:
        """Make an untagged image that passed its checks, or raise StepFailed.

        If that step's outcome is `failed`, the commit does not build even in an empty tree. Without `may_empty`, that
        is not tried, and the kept tree stays warm.
        """
        methods: list[Method] = ["kept"]
        if not self.no_cache:
            copy_shared_caches(self.context)
        if self.is_warm() and not self.no_cache:
            methods = ["incremental", "kept"] if base else ["kept"]
            methods += ["empty"] if may_empty else []
        changes = {**patch_contents(self.context, sha), **(edits or {})}
        self.check_out(sha)
        source = self._volumes()["source"]
        move_submodules(source, self.context.mirror.url, moved, not self.context.options.untrusted)
        built = commit_edits(source, changes, moved) if changes or moved else sha
        # Nothing may take an image with edits for the commit's own.
        not_own = {KIND_LABEL: "overlay", RECIPE_LABEL: recipe_label("edited", built)} if edits or moved else {}
        labels = not_own | patch_labels(self.context, built)
        for name in self.settings.packages:  # First, since a wrong pin should not wait for hours of compiling.
            self._check_out_package(name, sha)
        while True:
            try:
                return self._attempt(sha, built, methods.pop(0), base, frozenset(changes), labels)
            except StepFailed as failure:
                if not methods or failure.step.record.outcome != "failed":
                    raise
                self._prepare_retry(failure.step, _RETRIES[methods[0]].format(sha=sha[:12]))

    def _prepare_retry(self, failed: FinishedStep, note: str) -> None:
        record = self.recorder.record
        record.steps[failed.index] = replace(failed.record, outcome="retried")
        record.notes.append(note)
        self.context.progress.warn(note)
        self.recorder.stopped = False
        shutil.rmtree(self.out, ignore_errors=True)
        self.out.mkdir(exist_ok=True)

    def _attempt(
        self, sha: str, built: str, method: Method, base: Base | None, edited: frozenset[str], marks: dict[str, str]
    ) -> Image:
        """Build once, by one method. `built` is the commit that is checked out: `sha`, or that with edits on top."""
        compiled = self._run_compile(method=method)
        if counts := read_json(self.out / "cache.json", CompilerCache):
            self.recorder.record.compiler_cache = counts
        is_cached = bool(counts) and compiled.record.outcome == "passed"
        with suppress(OSError):  # The disk may be full, which the step's own message says better.
            note_build(self.context, PastBuild(self._tree_key, sha, edited, is_cached))
        _require_pass(compiled)
        for package in self.settings.packages:
            _require_pass(self._run_compile(package))
        # Where the tree had to be configured again, the whole build ran instead.
        if base and not any(self.out.glob("*.whl")):
            labels = {COMMIT_LABEL: sha, RECIPE_LABEL: recipe_label("incremental", base.image.id[:12])}
            image = overlay(self.context, base.image, base.changes, labels | marks, build_folder(self.context))
            return self._verified(image, [built])
        shown = replace(self.settings, env=without_proxies(self.settings.env)).scrubbed(without_credentials)
        settings = msgspec.json.encode(shown)
        labels = {RECIPE_LABEL: self.recipe, BUILD_LABEL: quote(settings, "")}
        return self.assemble(sha, [built], labels | marks)

    def assemble(self, sha: str, commits: Sequence[str], labels: Mapping[str, str], *options: str) -> Image:
        """Make and verify an image of the checked-out sources and the wheels in `out`, or those that `options` name."""
        source = self._volumes()["source"]
        index, placement = self.add_install(*options)
        _require_pass(self.recorder.observe(index, placement))
        size = folder_size(source) - folder_size(source / ".git") + _WHEEL_EXPANSION * folder_size(self.out)
        return self._verified(self.context.engine.snapshot(placement, {**self._labels(sha), **labels}, size), commits)

    def _verified(self, image: Image, commits: Sequence[str]) -> Image:
        """Verify a new image, and remove it if that fails."""
        try:
            _require_pass(self.recorder.observe(*self.add_verify(image.id, commits)))
        except BaseException:
            self.context.engine.remove_image(image.id)
            raise
        return image

    def _labels(self, sha: str) -> dict[str, str]:
        packages = json.loads((self.out / "packages.json").read_bytes())
        # Percent-encoded, because podman versions differ in how they read quotes and spaces in a label.
        listing = ",".join(f"{quote(name, ':')}={quote(version, ':+')}" for name, version in sorted(packages.items()))
        return {
            KIND_LABEL: "commit",
            COMMIT_LABEL: sha,
            PLATFORM_LABEL: self.context.config.name,
            TOOLCHAIN_LABEL: self.toolchain,
            PACKAGES_LABEL: listing or "none",
        }


@dataclass(frozen=True)
class BuildSource(ImageSource):
    """A way for `build` to get its image. Its steps go into the build's record, and the last one verifies the image."""

    compiler: Compiler

    @property
    def context(self) -> Context:
        return self.compiler.context

    @property
    def record(self) -> Record:
        return self.compiler.recorder.record

    @property
    def key(self) -> str:
        return self.compiler.recipe

    def add_steps(self) -> None:
        self.compiler.add_verify(self.record.image.ref, [self.record.sha])

    def verified(self, image: Image, commit: str) -> Image:
        """Verify an image whose binaries are of `commit`, or raise StepFailed."""
        _require_pass(self.compiler.recorder.observe(*self.compiler.add_verify(image.id, [commit])))
        return image


class CompiledImage(BuildSource):
    """The image that a compile of the commit gives."""

    cost = 300.0

    def add_steps(self) -> None:
        for package in ("", *self.compiler.settings.packages):
            self.compiler.add_compile(package)
        self.compiler.add_install()
        super().add_steps()

    def obtain(self) -> Image:
        return self.compiler.compile(self.record.sha)

"""From a commit to a verified image."""

import json
import os
import shlex
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from torchrepro.core.config import SCRIPTS, Build
from torchrepro.core.errors import UsageError
from torchrepro.core.plan import CHECKOUT, Mount, Needs, Step, StepKind, Volume
from torchrepro.core.record import CompilerCache, ImageIdentity
from torchrepro.core.runs import Run
from torchrepro.core.state import folder_size, locked, require_space
from torchrepro.engine import facts
from torchrepro.engine.base import KIND_LABEL, Image, Placement
from torchrepro.pipeline import images
from torchrepro.pipeline.commits import requested_commit
from torchrepro.pipeline.context import Context
from torchrepro.pipeline.recorder import Recorder, new_run
from torchrepro.pipeline.toolchain import digest_of, ensure_toolchain, imagine_toolchain, push_toolchain
from torchrepro.upstream.checkout import check_out

_SOURCE = Mount("source", "/torchrepro/source")
_OUT = Mount("out", "/torchrepro/out", writable=True)
_CACHE = Mount("cache", "/torchrepro/cache", writable=True)
_TREE = Mount("tree", CHECKOUT, writable=True)
_WHEEL_EXPANSION = 4


def parallel_jobs(settings: Build, cpus: int, memory: int) -> int:
    return max(1, min(settings.max_jobs, cpus, memory // settings.memory_per_job))


def build_folder(context: Context) -> Path:
    kind = "untrusted" if context.request.untrusted else context.renderer.name
    return context.home.cache / "builds" / f"{context.config.name}-{kind}"


@dataclass(frozen=True)
class Compiler:
    """Compiles commits on one toolchain, in the platform's kept tree."""

    recorder: Recorder
    toolchain: str
    settings: Build

    @property
    def context(self) -> Context:
        return self.recorder.context

    @property
    def recipe(self) -> str:
        """Equal for two builds of a commit only if they would give the same image."""
        scripts = [(SCRIPTS / name).read_bytes() for name in ("compile.py", "install.py")]
        settings = self.settings
        return digest_of(self.toolchain, settings.command, settings.env, settings.outputs, settings.expect, scripts)

    @property
    def _tree_key(self) -> str:
        return digest_of(self.toolchain, self.settings.command, self.settings.env)

    def is_warm(self) -> bool:
        """The kept tree has objects from this toolchain and these flags."""
        stamp = build_folder(self.context) / "tree" / "build" / ".torchrepro-key"
        return stamp.is_file() and stamp.read_bytes() == self._tree_key.encode()

    def _volumes(self) -> dict[Volume, Path]:
        context, folder = self.context, build_folder(self.context)
        kept: tuple[Volume, ...] = ("source", "tree", "cache", "out")
        scripts = SCRIPTS if context.request.dry_run else context.scripts
        return {"scripts": scripts, **{volume: folder / volume for volume in kept}}

    def _add(self, kind: StepKind, image: str, arguments: list[str], *mounts: Mount) -> tuple[int, Placement]:
        context, limits = self.context, self.context.config.platform.limits
        memory = context.request.memory or limits.memory
        env = {}
        if kind == "compile":
            jobs = parallel_jobs(self.settings, facts.usable_cpus(), memory or facts.usable_memory())
            env = {"MAX_JOBS": os.environ.get("MAX_JOBS") or str(jobs), **self.settings.env}
        step = Step(
            name=kind,
            kind=kind,
            image=image,
            argv=("python", f"{images.SCRIPTS_MOUNT.target}/{kind}.py", *arguments),
            env=env,
            needs=Needs(
                timeout=self.settings.timeout, pids=limits.pids, memory=memory, mounts=(images.SCRIPTS_MOUNT, *mounts)
            ),
        )
        placement = Placement(
            context.container_name(kind), context.lease.owner, self._volumes(), keep=kind == "install"
        )
        index = self.recorder.add(step)
        self.recorder.show_as(index, context.renderer.command(step, placement))
        return index, placement

    def add_compile(self) -> tuple[int, Placement]:
        mounts = (_SOURCE, _TREE, _CACHE, _OUT)
        arguments = [word for mount in mounts for word in (f"--{mount.volume}", mount.target)]
        arguments += ["--key", self._tree_key]
        arguments += [f"--output={pattern}" for pattern in self.settings.outputs]
        arguments += ["--clean"] if self.context.request.no_cache else []
        return self._add("compile", self.toolchain, [*arguments, "--", *self.settings.command], *mounts)

    def add_install(self) -> tuple[int, Placement]:
        arguments = ["--source", _SOURCE.target, "--out", _OUT.target, "--checkout", CHECKOUT]
        return self._add("install", self.toolchain, arguments, _SOURCE, _OUT)

    def add_verify(self, image: str, sha: str) -> tuple[int, Placement]:
        expected = {"git_version": sha, **self.settings.expect}
        return self._add("verify", image, [f"{name}={value}" for name, value in expected.items()])

    def compile(self, sha: str) -> Image | None:
        """An untagged image that passed its checks, or None. Call it while holding the lock on the build folder."""
        context, recorder, volumes = self.context, self.recorder, self._volumes()
        source, out = volumes["source"], volumes["out"]
        shutil.rmtree(out, ignore_errors=True)
        for volume in ("tree", "cache", "out"):
            volumes[volume].mkdir(parents=True, exist_ok=True)
        require_space(source, self.settings.free_space, "a build", "Free some space: `torchrepro gc`.")
        context.progress.say(f"Checking out {sha[:12]}")
        check_out(source, context.mirror.url, sha, trusted=not context.request.untrusted)
        compiled = recorder.execute(*self.add_compile())
        for path in out.iterdir():  # The commit's code could leave a link to a host file where we will read.
            if path.is_symlink() or not (path.is_file() or path.is_dir()):
                path.unlink()
        with suppress(OSError, msgspec.DecodeError):
            recorder.record.compiler_cache = msgspec.json.decode((out / "cache.json").read_bytes(), type=CompilerCache)
        if not compiled:
            return None
        index, placement = self.add_install()
        if not recorder.execute(index, placement):
            return None
        size = folder_size(source) - folder_size(source / ".git") + _WHEEL_EXPANSION * folder_size(out)
        image = context.engine.snapshot(placement, self._labels(sha, out), size)
        verified = False
        try:
            verified = recorder.execute(*self.add_verify(image.id, sha))
        finally:
            if not verified:
                context.engine.remove_image(image.id)
        return image if verified else None

    def _labels(self, sha: str, out: Path) -> dict[str, str]:
        packages = json.loads((out / "packages.json").read_bytes())
        # Percent-encoded, because podman versions differ in how they read quotes and spaces in a label.
        listing = ",".join(
            f"{quote(name, ':')}={quote(str(version), ':+')}" for name, version in sorted(packages.items())
        )
        return {
            KIND_LABEL: "commit",
            images.COMMIT_LABEL: sha,
            images.PLATFORM_LABEL: self.context.config.name,
            images.TOOLCHAIN_LABEL: self.toolchain,
            images.RECIPE_LABEL: self.recipe,
            images.BUILD_LABEL: quote(msgspec.json.encode(self.settings), ""),
            images.PACKAGES_LABEL: listing or "none",
        }


def build(context: Context) -> Run:
    request, config = context.request, context.config
    if request.image:
        raise UsageError("--image names a finished image, so there is nothing to build.", "Leave out one of the two.")
    if request.push:
        context.registry_to_push_to()
    sha = requested_commit(context)
    ref = images.local_ref(config, sha)
    flags = request.flags("upstream", "registry", "engine", "config_dir", "no_cache", "memory", "untrusted")
    reproduce = shlex.join(["torchrepro", "build", "--platform", config.name, "--sha", sha, *flags])
    run = new_run(context, category="build", sha=sha, image=ImageIdentity(ref=ref), reproduce=reproduce)
    recorder = Recorder(context, run)
    if request.dry_run:
        context.progress.say("Between these lines torchrepro checks out the commit, and commits and tags the image.")
        compiler = Compiler(recorder, imagine_toolchain(recorder), config.platform.build)
        compiler.add_compile()
        compiler.add_install()
        compiler.add_verify(ref, sha)
        return run
    _ = context.engine, context.mirror  # A wrong request leaves no record.
    with recorder.recording():
        _build_and_push(recorder, sha, ref)
    return run


def _build_and_push(recorder: Recorder, sha: str, ref: str) -> None:
    context, record = recorder.context, recorder.record
    # A commit's own installers run in the toolchain's build, and the result is shared.
    found = ensure_toolchain(recorder, context.mirror.latest_source() if context.request.untrusted else sha)
    if found is None:
        return
    toolchain, toolchain_tag = found
    context.lease.note_image(toolchain.id)
    compiler = Compiler(recorder, toolchain.id, context.config.platform.build)
    with locked(build_folder(context), context.progress):
        image = None if context.request.no_cache else context.engine.find(ref)
        if image and image.labels.get(images.RECIPE_LABEL) == compiler.recipe:
            record.notes.append("This commit was already built with this toolchain and these flags.")
            image = image if recorder.execute(*compiler.add_verify(image.id, sha)) else None
        elif image := compiler.compile(sha):
            context.engine.tag(image, ref)
    if image is None:
        return
    record.image = images.identify(image, ref)
    if context.request.push:
        registry = context.registry_to_push_to()
        context.progress.say(f"Pushing to {registry.repository}")
        push_toolchain(context, toolchain, toolchain_tag)
        digest = registry.push(image.id, images.fixed_tag(context.config, sha, image.id))
        record.image = replace(record.image, digest=digest, repository=registry.repository)
        registry.push(image.id, images.moving_tag(context.config, sha))

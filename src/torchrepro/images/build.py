"""From a commit to a tagged image: by a compile, from a wheel, or over an earlier image."""

import dataclasses
import shlex
import shutil
from pathlib import Path

from msgspec.structs import replace

from torchrepro.engine.base import Image
from torchrepro.images.compile import Compiler, build_folder
from torchrepro.images.labels import RECIPE_LABEL, fixed_tag, local_ref, moving_tag
from torchrepro.images.reuse import reuse
from torchrepro.images.source import identify
from torchrepro.images.toolchain import dry_run_toolchain, ensure_toolchain, push_toolchain
from torchrepro.images.wheel import Wheel, given_wheel, install_options, install_wheel, published_wheel
from torchrepro.model.provenance import Provenance
from torchrepro.model.record import BUILD, ImageIdentity
from torchrepro.model.run import Run
from torchrepro.options.testing import BuildOptions
from torchrepro.runner.recorder import Recorder, new_run
from torchrepro.util.errors import Conclusion, UsageError
from torchrepro.util.state import locked
from torchrepro.workspace.commit import requested_commit
from torchrepro.workspace.context import Context

_CONFLICTS = (
    ("--reuse", "--push"),
    ("--reuse", "--no-cache"),
    ("--reuse", "--output"),
    ("--reuse", "--wheel"),
    ("--wheel", "--no-cache"),
)


def _check(context: Context, options: BuildOptions, export_to: Path | None) -> None:
    if context.options.image:
        raise UsageError("--image names a finished image, so there is nothing to build.", "Leave out one of the two.")
    given = {*options.given(), *context.options.given(), *(["--output"] if export_to else [])}
    for one, other in _CONFLICTS:
        if one in given and other in given:
            raise UsageError(f"{one} and {other} do not go together.", "Leave out one of them.")
    if export_to and context.config.platform.wheel and not options.wheel:
        raise UsageError(f"The platform {context.config.name} builds no wheel to export.", "Leave out --output.")
    if context.options.push:
        context.registry_to_push_to()


def build(context: Context, options: BuildOptions, export_to: Path | None = None, is_needed: bool = True) -> Run:
    config = context.config
    _check(context, options, export_to)
    wheel = given_wheel(context, options.wheel) if options.wheel else None
    sha = requested_commit(context)
    ref = local_ref(config, sha)
    provenance = Provenance(untrusted=context.options.untrusted, upstream=context.provenance.upstream)
    run = new_run(context, BUILD, sha, ImageIdentity(ref=ref), provenance)
    words = context.options.words("upstream", "registry", "engine", "config_dir", "memory", "untrusted")
    words += dataclasses.replace(options, wheel=wheel.name if wheel else None).words()
    run.record.reproduce = shlex.join(["torchrepro", "build", "--platform", config.name, "--sha", sha, *words])
    recorder = Recorder(context, run)
    if context.options.dry_run:
        _dry_run(recorder, options, sha, ref)
        return run
    _ = context.engine, context.mirror  # A wrong request leaves no record.
    with recorder.recording():
        if not is_needed:
            run.record.conclusion, run.record.reason = (
                Conclusion.SKIPPED,
                "This platform runs none of those categories.",
            )
            return run
        # Before the toolchain, so that a night with no wheel fails at once.
        if config.platform.wheel and not wheel:
            wheel = published_wheel(context, sha)
        _build_and_push(recorder, options, export_to, wheel)
    return run


def _dry_run(recorder: Recorder, options: BuildOptions, sha: str, ref: str) -> None:
    context, platform = recorder.context, recorder.context.config.platform
    context.progress.say("Between these lines torchrepro checks out the commit, and commits and tags the image.")
    compiler = Compiler(
        recorder, dry_run_toolchain(recorder, options.rebuild_toolchain), platform.build, options.no_cache
    )
    for package in () if platform.wheel or options.wheel else ("", *platform.build.packages):
        compiler.add_compile(package)
    compiler.add_install(*install_options(context, None if options.wheel else "VERSION"))
    compiler.add_verify(ref, [sha])


def _make(compiler: Compiler, options: BuildOptions, exports: bool, wheel: Wheel | None) -> Image | None:
    context, recorder = compiler.context, compiler.recorder
    sha, ref, notes = recorder.record.sha, recorder.record.image.ref, recorder.record.notes
    if wheel:
        notes.append(f"torch is the wheel {wheel.name}; nothing was compiled.")
        recorder.record.sha_asserted = not wheel.commits
        return install_wheel(compiler, sha, wheel)
    if options.no_cache or exports:
        return compiler.compile(sha)
    image, binaries = context.engine.find(ref), sha
    if image and image.labels.get(RECIPE_LABEL) == compiler.recipe:
        notes.append("This commit was already built with this toolchain and these flags.")
    elif (options.reuse or context.options.untrusted) and (reused := reuse(context, sha, compiler.recipe)):
        image, binaries = reused
        notes.append(f"Only Python differs from {binaries[:12]}, so its binaries are reused.")
    else:
        return compiler.compile(sha)
    return image if recorder.execute(*compiler.add_verify(image.id, [binaries])) else None


def _build_and_push(recorder: Recorder, options: BuildOptions, export_to: Path | None, wheel: Wheel | None) -> None:
    context, record = recorder.context, recorder.record
    sha, ref = record.sha, record.image.ref
    # A commit's own installers run in the toolchain's build, and the result is shared.
    found = ensure_toolchain(
        recorder, context.mirror.latest_source() if context.options.untrusted else sha, options.rebuild_toolchain
    )
    if found is None:
        return
    toolchain, toolchain_tag = found
    context.lease.note_image(toolchain.id)
    compiler = Compiler(recorder, toolchain.id, context.config.platform.build, options.no_cache)
    with locked(build_folder(context), context.progress.say):
        if (image := _make(compiler, options, export_to is not None, wheel)) is None:
            return
        context.engine.tag(image, ref)
        if export_to:
            export_to.mkdir(parents=True, exist_ok=True)
            for file in compiler.out.glob("*.whl"):
                record.notes.append(f"Exported {shutil.copy(file, export_to)}")
    record.image = identify(image, ref)
    if context.options.push:
        registry = context.registry_to_push_to()
        context.progress.say(f"Pushing to {registry.repository}")
        push_toolchain(context, toolchain, toolchain_tag)
        digest = registry.push(image.id, fixed_tag(context.config, sha, image.id))
        record.image = replace(record.image, digest=digest, repository=registry.repository)
        registry.push(image.id, moving_tag(context.config, sha))

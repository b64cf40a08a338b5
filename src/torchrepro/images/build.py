"""The command `build`: make a commit's image by a compile, from a wheel or from an earlier image, and tag it.

The image is tagged only once its torch imports and reports that commit. It gets the platform's local name. With --push
it also gets the platform's tag, which moves on a rebuild, and one with its id, which never does.
"""

import dataclasses
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from torchrepro.engine.base import Image
from torchrepro.images.build_folders import build_folder
from torchrepro.images.compile import CompiledImage, Compiler
from torchrepro.images.labels import fixed_tag, local_ref, moving_tag
from torchrepro.images.patched import check_patches, patched_wheel
from torchrepro.images.reuse import AlreadyBuiltImage, OverlaidImage
from torchrepro.images.source import BuildFailed, ImageSource, first_image
from torchrepro.images.toolchain import dry_run_toolchain, ensure_toolchain, push_toolchain
from torchrepro.images.under_test import identify
from torchrepro.images.wheel import Wheel, WheelImage, fitted, given_wheel, published_wheel
from torchrepro.model.provenance import Provenance
from torchrepro.model.record import BUILD, ImageIdentity
from torchrepro.model.run import Run
from torchrepro.options.testing import BuildOptions
from torchrepro.runner.recorder import Recorder, new_run
from torchrepro.util.errors import Conclusion, InfraError, UsageError
from torchrepro.util.exports import export_wheels
from torchrepro.util.paths import user_path
from torchrepro.util.signals import raise_if_cancelled
from torchrepro.util.state import locked
from torchrepro.util.web import is_url
from torchrepro.workspace.commit import lasting_name, requested_commit
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import line_of

_CONFLICTS = (
    ("--reuse", "--push"),
    ("--reuse", "--no-cache"),
    ("--reuse", "--output"),
    ("--reuse", "--wheel"),
    ("--reuse", "--patch"),
    ("--wheel", "--no-cache"),
)


def _check(context: Context, options: BuildOptions, export_to: Path | None) -> None:
    """Refuse options that contradict each other, before anything is fetched."""
    if context.options.image:
        raise UsageError(
            "--image names a finished image, so there is nothing to build.", "Leave out --image, or skip the build."
        )
    given = {*options.given(), *context.options.given(), *(["--output"] if export_to else [])}
    for one, other in _CONFLICTS:
        if one in given and other in given:
            raise UsageError(f"{one} and {other} do not go together.", "Leave out one of them.")
    if export_to and context.config.platform.wheel and not options.wheel:
        raise UsageError(f"The platform {context.config.name} builds no wheel to export.", "Leave out --output.")
    if context.options.push:
        context.registry_to_push_to()


def sources_for(
    compiler: Compiler, options: BuildOptions, wheel: Wheel | None, *, exports: bool, untrusted: bool
) -> list[ImageSource]:
    """List the ways to get the image, in the order in which they are tried. The last one gives an image or fails."""
    if wheel:
        return [WheelImage(compiler, wheel)]
    must_compile = options.no_cache or exports  # Only a compile leaves wheels to export.
    may_overlay = options.reuse or untrusted
    candidates = [
        (AlreadyBuiltImage(compiler), not must_compile),
        (OverlaidImage(compiler), may_overlay and not must_compile),
        (CompiledImage(compiler), True),
    ]
    return [source for source, applies in candidates if applies]


def build(context: Context, options: BuildOptions, export_to: Path | None = None, is_needed: bool = True) -> Run:
    """Build the requested commit and return the build's run, which is a failure if the commit does not build."""
    config = context.config
    _check(context, options, export_to)
    wheel = given_wheel(context, options.wheel) if options.wheel else None
    sha = requested_commit(context)
    ref = local_ref(config, sha)
    provenance = Provenance(
        untrusted=context.options.untrusted, upstream=context.provenance.upstream, patches=context.provenance.patches
    )
    run = new_run(context, BUILD, sha, ImageIdentity(ref=ref), provenance)
    words = context.options.words(
        "upstream", "registry", "engine", "config_dir", "memory", "patch", "untrusted", "on", "send_secret"
    )
    is_file = options.wheel and not is_url(options.wheel)
    given = str(user_path(context.workspace.cwd, options.wheel or "")) if is_file else options.wheel
    words += dataclasses.replace(options, wheel=given).words()
    name = sha if wheel else lasting_name(context, sha)
    run.record.reproduce = line_of("build", "--platform", config.name, "--sha", name, *words)
    recorder = Recorder(context, run)
    if context.options.dry_run:
        _dry_run(recorder, options, export_to, wheel)
        return run
    # A missing engine or a wrong upstream raises here, and so leaves no record.
    context.prepare_engine()
    _ = context.mirror
    if context.options.patch:
        check_patches(context, sha, is_wheel=bool(wheel or config.platform.wheel))
    with recorder.recording():
        if not is_needed:
            run.record.conclusion = Conclusion.SKIPPED
            run.record.reason = "This platform runs none of those categories."
            return run
        # Before the toolchain, so that a night with no wheel fails at once.
        if config.platform.wheel and not wheel:
            wheel = published_wheel(context, sha)
        with suppress(BuildFailed):  # The record concludes from its steps.
            _build_and_push(recorder, options, export_to, wheel)
    return run


def _dry_run(recorder: Recorder, options: BuildOptions, export_to: Path | None, wheel: Wheel | None) -> None:
    """Record the steps of the costliest way to get the image, since a dry run looks nothing up."""
    context, platform = recorder.context, recorder.context.config.platform
    context.progress.say("Between these commands torchrepro checks out the commit, and commits and tags the image.")
    if platform.wheel and not wheel:
        wheel = Wheel("VERSION", (recorder.record.sha,))
    toolchain = dry_run_toolchain(recorder, options.rebuild_toolchain)
    compiler = Compiler(recorder, toolchain, platform.build, options.no_cache)
    sources = sources_for(compiler, options, wheel, exports=bool(export_to), untrusted=context.options.untrusted)
    max(sources, key=lambda source: source.cost).add_steps()


def _build_and_push(recorder: Recorder, options: BuildOptions, export_to: Path | None, wheel: Wheel | None) -> None:
    context, record = recorder.context, recorder.record
    sha, ref = record.sha, record.image.ref
    # The toolchain runs the commit's own installers and is shared, so a pull request gets the latest nightly's.
    pins_from = context.mirror.latest_source() if context.options.untrusted else sha
    found = ensure_toolchain(recorder, pins_from, options.rebuild_toolchain, wheel.pythons if wheel else ())
    if found is None:
        raise BuildFailed
    toolchain, toolchain_tag = found
    context.lease.note_image(toolchain.id)
    wheel = wheel and fitted(context, wheel, sha, toolchain)
    compiler = Compiler(recorder, toolchain.id, context.config.platform.build, options.no_cache)
    sources = sources_for(compiler, options, wheel, exports=bool(export_to), untrusted=context.options.untrusted)
    with locked(build_folder(context), context.progress.say):
        image = first_image(sources)
        assert image
        if wheel and context.options.patch:
            image = patched_wheel(context, image, sha)
        context.engine.tag(image, ref)
        if export_to:
            exported = export_wheels(context.home, list(compiler.out.glob("*.whl")), export_to)
            record.notes += [f"Exported {path}" for path in exported]
    record.image = identify(image, ref)
    if context.options.push:
        registry = context.registry_to_push_to()
        context.progress.say(f"Pushing to {registry.repository}")
        push_toolchain(context, toolchain, toolchain_tag)
        digest = registry.push(context.engine, image, fixed_tag(context.config, sha, image.id))
        record.image = replace(record.image, digest=digest, repository=registry.repository)
        registry.push(context.engine, image, moving_tag(context.config, sha))


@dataclasses.dataclass(frozen=True)
class NewlyBuiltImage(ImageSource):
    """A plain `build` with a record of its own, for another command that needs an image."""

    context: Context
    sha: str

    cost = CompiledImage.cost

    @property
    def key(self) -> str:
        return local_ref(self.context.config, self.sha)

    def obtain(self) -> Image | None:
        self.context.progress.say(f"{self.sha[:12]} has no image, so it is built first.")
        record = build(self.context.for_commit(self.sha), BuildOptions()).record
        raise_if_cancelled()
        if record.conclusion == Conclusion.ERROR:
            raise InfraError(f"Building {self.sha[:12]} failed. {record.reason}")
        if record.conclusion != Conclusion.SUCCESS:
            raise BuildFailed
        return self.context.engine.find(self.key)

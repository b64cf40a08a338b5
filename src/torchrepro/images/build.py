"""From a commit to a tagged image: by a compile, from a wheel, or over an earlier image."""

import shlex
import shutil

from msgspec.structs import replace

from torchrepro.engine.base import Image
from torchrepro.images.compile import Compiler, build_folder
from torchrepro.images.labels import RECIPE_LABEL, fixed_tag, local_ref, moving_tag
from torchrepro.images.reuse import reuse
from torchrepro.images.source import identify
from torchrepro.images.toolchain import dry_run_toolchain, ensure_toolchain, push_toolchain
from torchrepro.images.wheel import Wheel, given_wheel, install_options, install_wheel, published_wheel
from torchrepro.model.record import ImageIdentity
from torchrepro.model.run import Run
from torchrepro.runner.recorder import Recorder, new_run
from torchrepro.util.errors import Conclusion, UsageError
from torchrepro.util.state import locked
from torchrepro.workspace.commit import requested_commit
from torchrepro.workspace.context import Context

_EXCLUSIVE = (("reuse", "push"), ("reuse", "no_cache"), ("reuse", "output"), ("reuse", "wheel"), ("wheel", "no_cache"))


def _check(context: Context) -> None:
    request = context.request
    if request.image:
        raise UsageError("--image names a finished image, so there is nothing to build.", "Leave out one of the two.")
    for names in _EXCLUSIVE:
        if all(getattr(request, name) for name in names):
            flags = " and ".join(f"--{name.replace('_', '-')}" for name in names)
            raise UsageError(f"{flags} do not go together.", "Leave out one of them.")
    if request.output and context.config.platform.wheel and not request.wheel:
        raise UsageError(f"The platform {context.config.name} builds no wheel to export.", "Leave out --output.")
    if request.push:
        context.registry_to_push_to()


def _is_needed(context: Context) -> bool:
    """Not if tests were asked for and the platform runs none of them."""
    config, asked = context.config, set(context.request.categories) - {"all", "build-only"}
    for category in asked:
        config.category(category)
    return not (context.request.only_if_needed and asked) or bool(
        asked & {*(config.platform.default_categories or config.suite.categories)}
    )


def build(context: Context) -> Run:
    request, config = context.request, context.config
    _check(context)
    wheel = given_wheel(context) if request.wheel else None
    sha = requested_commit(context)
    ref = local_ref(config, sha)
    flags = request.flags("upstream", "registry", "engine", "config_dir", "no_cache", "memory", "untrusted", "reuse")
    flags += ["--wheel", wheel.name] if wheel else []
    reproduce = shlex.join(["torchrepro", "build", "--platform", config.name, "--sha", sha, *flags])
    run = new_run(context, category="build", sha=sha, image=ImageIdentity(ref=ref), reproduce=reproduce)
    recorder = Recorder(context, run)
    if request.dry_run:
        _dry_run(recorder, sha, ref)
        return run
    is_needed = _is_needed(context)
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
        _build_and_push(recorder, sha, ref, wheel)
    return run


def _dry_run(recorder: Recorder, sha: str, ref: str) -> None:
    context, platform = recorder.context, recorder.context.config.platform
    context.progress.say("Between these lines torchrepro checks out the commit, and commits and tags the image.")
    compiler = Compiler(recorder, dry_run_toolchain(recorder), platform.build)
    for package in () if platform.wheel or context.request.wheel else ("", *platform.build.packages):
        compiler.add_compile(package)
    compiler.add_install(*install_options(context, None if context.request.wheel else "VERSION"))
    compiler.add_verify(ref, [sha])


def _make(compiler: Compiler, sha: str, ref: str, wheel: Wheel | None) -> Image | None:
    context, recorder = compiler.context, compiler.recorder
    request, notes = context.request, recorder.record.notes
    if wheel:
        notes.append(f"torch is the wheel {wheel.name}; nothing was compiled.")
        recorder.record.sha_asserted = not wheel.commits
        return install_wheel(compiler, sha, wheel)
    if request.no_cache or request.output:
        return compiler.compile(sha)
    image, binaries = context.engine.find(ref), sha
    if image and image.labels.get(RECIPE_LABEL) == compiler.recipe:
        notes.append("This commit was already built with this toolchain and these flags.")
    elif (request.reuse or request.untrusted) and (reused := reuse(context, sha, compiler.recipe)):
        image, binaries = reused
        notes.append(f"Only Python differs from {binaries[:12]}, so its binaries are reused.")
    else:
        return compiler.compile(sha)
    return image if recorder.execute(*compiler.add_verify(image.id, [binaries])) else None


def _build_and_push(recorder: Recorder, sha: str, ref: str, wheel: Wheel | None) -> None:
    context, record, request = recorder.context, recorder.record, recorder.context.request
    # A commit's own installers run in the toolchain's build, and the result is shared.
    found = ensure_toolchain(recorder, context.mirror.latest_source() if request.untrusted else sha)
    if found is None:
        return
    toolchain, toolchain_tag = found
    context.lease.note_image(toolchain.id)
    compiler = Compiler(recorder, toolchain.id, context.config.platform.build)
    with locked(build_folder(context), context.progress.say):
        if (image := _make(compiler, sha, ref, wheel)) is None:
            return
        context.engine.tag(image, ref)
        if request.output:
            request.output.mkdir(parents=True, exist_ok=True)
            for file in compiler.out.glob("*.whl"):
                record.notes.append(f"Exported {shutil.copy(file, request.output)}")
    record.image = identify(image, ref)
    if request.push:
        registry = context.registry_to_push_to()
        context.progress.say(f"Pushing to {registry.repository}")
        push_toolchain(context, toolchain, toolchain_tag)
        digest = registry.push(image.id, fixed_tag(context.config, sha, image.id))
        record.image = replace(record.image, digest=digest, repository=registry.repository)
        registry.push(image.id, moving_tag(context.config, sha))

"""Put the edits of --src into the image under test, by an overlay or by a compile.

An edit that needs a compile is never left out unasked. It is refused, unless --native-edits says `compile` or `skip`.
"""

from contextlib import suppress
from dataclasses import replace

from torchrepro.engine.base import Image
from torchrepro.images.build_folders import build_folder
from torchrepro.images.compile import Compiler, StepFailed
from torchrepro.images.contents import file_hashes, inspect
from torchrepro.images.labels import BUILD_LABEL, TOOLCHAIN_LABEL
from torchrepro.images.layers import LAYER_LABEL, layered_like
from torchrepro.images.overlay import overlay
from torchrepro.images.stored import NamedImage
from torchrepro.images.toolchain import ensure_toolchain, stored_toolchain
from torchrepro.images.under_test import ImageUnderTest
from torchrepro.model.notes import Note, NoteKind
from torchrepro.model.provenance import Provenance
from torchrepro.model.record import BUILD, UNKNOWN_COMMIT, ImageIdentity
from torchrepro.runner.recorder import Recorder, new_run
from torchrepro.upstream.edits import NOT_SOURCES, Edits, ImageSources
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import Conclusion, InfraError, UsageError
from torchrepro.util.signals import raise_if_cancelled
from torchrepro.util.state import locked
from torchrepro.util.units import plural
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import how_to_compile

_SKIP = "To test without them, add --native-edits skip."


def with_sources(context: Context, tested: ImageUnderTest, category: str | None = None) -> ImageUnderTest:
    """Return the image under test with the edits of --src, if any. The new image lasts as long as this process."""
    source, policy = context.options.src, context.options.native_edits
    if source is None:
        return tested
    if context.config.suite.external and not (source / "torch").is_dir():  # Its test/ would be taken for PyTorch's.
        raise UsageError(f"--src is for edits of PyTorch, and {source} has no torch/.", "For a project, use --project.")
    base = NamedImage(context, tested.identity.id).obtain()
    compiles = policy == "compile" and not _why_no_compile(context, tested)
    hashes = file_hashes(context, base, NOT_SOURCES)
    edits = context.workspace.find_edits(
        source, ImageSources(hashes, tested.sha, context.config.platform.hipifies, compiles)
    )
    if edits.left_out and policy != "skip":
        raise _refusal(context, tested, edits, category)
    needs_compile, files = compiles and bool(edits.native), tuple(edits.files)
    count = plural(len(files), "edited file")
    how = f"compiles {count}" if needs_compile else f"copied {count} into the image"
    has_edits = files or needs_compile
    notes = [Note(f"--src {how}: {_some(files)}" if has_edits else "--src has no edited file to copy into the image.")]
    if edits.left_out:
        text = f"These edits need a compile, and were not applied: {_some(edits.left_out)}."
        notes.append(Note(text, NoteKind.EDITS_LEFT_OUT))
    for note in notes:
        context.progress.warn(note.text)
    provenance = tested.provenance.joined(Provenance(edited=files or edits.native))
    tested = replace(tested, notes_on_edits=tuple(notes), provenance=provenance)
    if not files:
        return tested
    digest = digest_of(repr(edits.files))

    def make() -> Image:
        image = _compiled(context, tested, base, edits) if needs_compile else overlay(context, base, edits.files)
        return _for_this_process(context, image)

    image = context.workspace.once(("edited image", base.id, digest), make)
    if needs_compile and not _is_built_alike(image, base):
        notes.append(Note("The edits were compiled with another toolchain or other flags than the image was."))
        context.progress.warn(notes[-1].text)
        tested = replace(tested, notes_on_edits=tuple(notes))
    if needs_compile and LAYER_LABEL in base.labels:
        image = _for_this_process(context, layered_like(context, image, base))
    return replace(tested, contents=inspect(context, image, image.id), overlay=image.id, edits=digest)


def _for_this_process(context: Context, image: Image) -> Image:
    """Have the image removed when this process ends."""
    context.lease.on_release(lambda: context.engine.remove_image(image.id))
    return image


def _is_built_alike(one: Image, other: Image) -> bool:
    return all(one.labels.get(label) == other.labels.get(label) for label in (TOOLCHAIN_LABEL, BUILD_LABEL))


def _why_no_compile(context: Context, tested: ImageUnderTest) -> str:
    """Say why edits cannot be compiled for this image. Returns an empty string if they can."""
    if context.config.platform.wheel:
        return f"The platform {context.config.name} compiles nothing, so name one that does."
    return "To compile them, name the image's commit with --sha." if tested.sha == UNKNOWN_COMMIT else ""


def _refusal(context: Context, tested: ImageUnderTest, edits: Edits, category: str | None) -> UsageError:
    cause = f"These files of --src differ from {tested.sha[:12]}, and need a compile: {_some(edits.left_out)}."
    fix = _why_no_compile(context, tested)
    if not fix and context.options.native_edits == "compile":
        cause = f"--src cannot carry a changed submodule, link or file mode: {_some(edits.left_out)}."
        by_commit = how_to_compile(replace(context.options, platform=context.config.name), category)
        fix = f"If a submodule is only out of date, git submodule update fixes that. Otherwise: {by_commit}"
    fix = fix or "To compile them, add --native-edits compile, which --build implies."
    return UsageError(cause, f"{fix}\n{_SKIP}")


def _compiled(context: Context, tested: ImageUnderTest, base: Image, edits: Edits) -> Image:
    """Compile the edits, in a build with a record of its own, which no lookup takes for the commit's."""
    context = replace(context.for_commit(tested.sha), purpose="repro", request=None)
    provenance = context.provenance.joined(tested.provenance)
    recorder = Recorder(
        context, new_run(context, BUILD, tested.sha, ImageIdentity(ref=tested.identity.ref), provenance)
    )
    record, image = recorder.record, None
    with recorder.recording():
        if toolchain := _toolchain_of(recorder, base):
            context.lease.note_image(toolchain.id)
            compiler = Compiler(recorder, toolchain.id, context.config.platform.build)
            # The record concludes from its steps.
            with locked(build_folder(context), context.progress.say), suppress(StepFailed):
                image = compiler.compile(tested.sha, edits=edits.files)
    raise_if_cancelled()
    if image and record.conclusion == Conclusion.SUCCESS:
        return image
    logs = f"The logs are in {recorder.run.path}."
    if record.conclusion == Conclusion.FAILURE:
        raise UsageError(f"The edits of --src do not compile. {record.reason}", logs)
    raise InfraError(f"Compiling the edits of --src failed. {record.reason}", logs)


def _toolchain_of(recorder: Recorder, base: Image) -> Image | None:
    """Find the image's own toolchain, so that only the edits differ. Failing that, find or build the commit's."""
    context = recorder.context
    own_id = base.labels.get(TOOLCHAIN_LABEL)
    own = stored_toolchain(context, own_id) if own_id else None
    if own:
        return own
    pins_from = context.mirror.latest_source() if context.options.untrusted else recorder.record.sha
    found = ensure_toolchain(recorder, pins_from)
    return found[0] if found else None


def _some(paths: tuple[str, ...]) -> str:
    """List the first few paths for a message."""
    if not paths:
        return "none differs"
    more = f" and {len(paths) - 8:,} more" if len(paths) > 8 else ""
    return ", ".join(paths[:8]) + more

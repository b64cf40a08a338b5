"""Find the image that a command's tests run in, and which commit it holds."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from torchrepro.engine.base import KIND_LABEL, Image
from torchrepro.images.contents import Contents, fallbacks_among, inspect, remembered_contents
from torchrepro.images.labels import COMMIT_LABEL, TOOLCHAIN_LABEL, UNVERIFIED_LABEL, local_ref, recipe_detail, torch_of
from torchrepro.images.stored import NamedImage, NoImage, RecordedImage, StoredCommitImage, pushed_ref, start_a_pod
from torchrepro.model.notes import Note
from torchrepro.model.provenance import Provenance
from torchrepro.model.record import CHECK, UNKNOWN_COMMIT, ImageIdentity
from torchrepro.model.run import Run
from torchrepro.util.errors import UsageError
from torchrepro.workspace.agreement import check_torch, is_commit
from torchrepro.workspace.commit import requested_commit
from torchrepro.workspace.context import Context
from torchrepro.workspace.reproduce import advice


@dataclass(frozen=True)
class ImageUnderTest:
    """An image, with what a run's record must say about it."""

    identity: ImageIdentity
    sha: str
    contents: Contents | None = None
    provenance: Provenance = field(default_factory=Provenance)  # What the image adds to a run's.
    overlay: str = ""  # The id of the image that has --src's edits.
    edits: str = ""  # A hash of those edits, as that id is new each time.
    notes_on_edits: tuple[Note, ...] = ()

    @property
    def notes(self) -> tuple[Note, ...]:
        """The notes that each run in this image gets."""
        fallbacks = fallbacks_among(self.contents.packages if self.contents else {})
        return *map(Note, fallbacks), *self.notes_on_edits

    @property
    def runnable(self) -> str:
        """The name to run it by. That is its id where known, so a tag that moves in mid-run changes nothing."""
        return self.overlay or self.identity.id or self.identity.ref


def identify(image: Image, ref: str) -> ImageIdentity:
    """Describe an image for a record, with its repository and digest if it came from a registry."""
    labels = image.labels
    identity = ImageIdentity(
        ref=ref, id=image.id, toolchain=labels.get(TOOLCHAIN_LABEL), wheel=recipe_detail(labels, "wheel")
    )
    # An image that was built here also lists its local digest, which no registry knows.
    pulled = [digest.partition("@") for digest in image.digests if not digest.startswith("localhost/")]
    if len({digest for _, _, digest in pulled}) == 1:
        repository, _, digest = pulled[0]
        return replace(identity, repository=repository, digest=digest)
    return identity


def with_setting(context: Context, run: Run | None = None, for_tests: bool = True) -> Context:
    """Choose the platform and the engine for --torch, or for the replay of a run that had it. Others have theirs."""
    if not (context.options.torch or (run and run.record.image.torch and not context.options.image)):
        return context
    from torchrepro.images.published.for_runs import in_setting_for  # Most calls start sooner without it.

    for_tests = run.record.category != CHECK if run else for_tests
    return in_setting_for(context, run, for_tests and not context.config.suite.external)


def image_under_test(context: Context, for_tests: bool = True) -> ImageUnderTest:
    """Return the image of --torch or --image, or else the requested commit's, from this host or the registry."""
    if context.options.torch:
        from torchrepro.images.published.for_runs import image_of_option
        from torchrepro.images.published.install import Extras

        return torch_under_test(
            context, image_of_option(context, Extras(for_tests=for_tests and not context.config.suite.external))
        )
    if ref := context.options.image:
        return _named_image_under_test(context, ref)
    sha = requested_commit(context)
    stored = StoredCommitImage(context, sha)
    if (image := stored.obtain()) is None:
        where = f"on this host or in {context.registry.repository}" if context.registry else "on this host"
        build = advice(context.options, "build", "--sha", sha)
        fix, pushed = f"To build it:\n  {build}", pushed_ref(context, sha)
        if pushed and context.engine.runs_in_place:
            raise NoImage(f"This container is not of an image of {sha[:12]} in the registry.", start_a_pod(pushed))
        if pushed and not context.engine.runs_images:
            fix = f"{start_a_pod(pushed)}\n{fix}"
        raise NoImage(f"There is no {context.config.name} image of {sha[:12]} {where}.", fix)
    contents = inspect(context, image, stored.key)
    has_only_its_tag = not (image.labels.get(COMMIT_LABEL) or contents.commit)
    provenance = Provenance(sha_unverified=has_only_its_tag or image.labels.get(UNVERIFIED_LABEL) == "true")
    return ImageUnderTest(identify(image, stored.key), sha, contents, provenance)


def torch_under_test(context: Context, image: Image) -> ImageUnderTest:
    """Describe an image that was made for --torch or --pip."""
    torch, below, contents = torch_of(image), context.engine.below(image), inspect(context, image, image.id)
    assert torch and below
    identity = ImageIdentity(ref=torch.name, id=image.id, toolchain=below.base, torch=torch)
    sha = image.labels.get(COMMIT_LABEL) or contents.commit
    is_unverified = sha is None or image.labels.get(UNVERIFIED_LABEL) == "true"
    return ImageUnderTest(identity, sha or UNKNOWN_COMMIT, contents, _supplied(is_unverified))


def _supplied(unverified: bool) -> Provenance:
    return Provenance(image_supplied=True, sha_unverified=unverified)


def check_supplied(context: Context, image: Image, ref: str, name: str | None, sha: str | None) -> str | None:
    """Refuse a user's image that contradicts the request. Returns the commit that it is verified to hold, if any."""
    torch = inspect(context, image, ref).torch
    labelled = image.labels.get(COMMIT_LABEL) if image.labels.get(KIND_LABEL) != "toolchain" else None
    if labelled and sha and labelled != sha:
        raise UsageError(f"{ref} holds commit {labelled[:12]}, not {sha[:12]}.", "Name that commit, or another image.")
    # Ours may have a later commit's Python over the binaries.
    check_torch(context, ref, replace(torch, commit=labelled or torch.commit), name, sha)
    if labelled:
        return None if image.labels.get(UNVERIFIED_LABEL) == "true" else labelled
    if sha is None:
        return torch.commit
    return sha if is_commit(context, torch.commit, sha) else None


def _asked_or_own(context: Context, image: Image, ref: str) -> tuple[str | None, bool]:
    """Return the commit of --image, and whether that is unverified."""
    asked = context.options.sha
    own = image.labels.get(COMMIT_LABEL) or inspect(context, image, ref).commit
    needs_no_git = asked is None or (own and own.startswith(asked.lower()))
    sha = own if needs_no_git else requested_commit(context)
    return sha, check_supplied(context, image, ref, asked, sha) is None


def _named_image_under_test(context: Context, ref: str) -> ImageUnderTest:
    image = NamedImage(context, ref).obtain()
    sha, unverified = _asked_or_own(context, image, ref)
    contents = inspect(context, image, ref)
    return ImageUnderTest(identify(image, ref), sha or UNKNOWN_COMMIT, contents, _supplied(unverified))


def recorded_image_under_test(context: Context, run: Run) -> ImageUnderTest:
    """Return the very image that the run used, unless --image names another."""
    record = run.record
    if context.options.torch or (record.image.torch and not context.options.image):
        from torchrepro.images.published.for_runs import image_for_replay

        return torch_under_test(context, image_for_replay(context, run))
    if ref := context.options.image:
        image, identity = NamedImage(context, ref).obtain(), ImageIdentity(ref=ref)
    else:
        image, identity = RecordedImage(context, run).require(), record.image
    identity = replace(identity, id=image.id, toolchain=image.labels.get(TOOLCHAIN_LABEL))
    sha, unverified = record.sha, record.sha_unverified
    if ref and not record.image.is_same(image.id, image.digests):
        own, unverified = _asked_or_own(context, image, ref)
        sha = own or record.sha
    provenance = Provenance(sha_unverified=unverified, image_supplied=bool(ref) or run.provenance.image_supplied)
    return ImageUnderTest(identity, sha, inspect(context, image, image.id), provenance)


def dry_run_image(context: Context) -> ImageUnderTest:
    """Name the image without asking the engine, for a dry run or a run that is skipped."""
    options = context.options
    if options.torch:
        return ImageUnderTest(ImageIdentity(ref="IMAGE"), UNKNOWN_COMMIT, provenance=_supplied(unverified=True))
    sha = requested_commit(context) if options.sha or not options.image else UNKNOWN_COMMIT
    ref = options.image or local_ref(context.config, sha)
    provenance = _supplied(unverified=True) if options.image else Provenance()
    return ImageUnderTest(ImageIdentity(ref=ref), sha, remembered_contents(context.home, ref), provenance)

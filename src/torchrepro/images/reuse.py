"""Spare a build its compile, with the commit's own earlier image or with an overlay on an ancestor's."""

from functools import cached_property

from torchrepro.config.loader import load_config
from torchrepro.engine.base import KIND_LABEL, Image
from torchrepro.images.compile import BuildSource
from torchrepro.images.labels import BUILT_LABEL, COMMIT_LABEL, RECIPE_LABEL, moving_tags, recipe_label
from torchrepro.images.overlay import overlay
from torchrepro.images.stored import StoredCommitImage
from torchrepro.model.listing import local_listings
from torchrepro.model.record import BUILD

_ANCESTORS = 300
_MAX_TRIED = 20


class AlreadyBuiltImage(BuildSource):
    """The image that this host compiled before, with the same toolchain and flags."""

    cost = 1.0

    def obtain(self) -> Image | None:
        image = self.context.engine.find(self.record.image.ref)
        if image is None or image.labels.get(RECIPE_LABEL) != self.key:
            return None
        self.record.notes.append("This commit was already built with this toolchain and these flags.")
        return self.verified(image, image.labels.get(BUILT_LABEL, self.record.sha))


class OverlaidImage(BuildSource):
    """The image of an earlier commit, with this commit's Python laid over it. Its `torch.version` is the older one."""

    cost = 3.0

    @property
    def key(self) -> str:
        """A recipe that differs from the compiler's, so that a later plain build does not take this for a compile."""
        return recipe_label("overlay", self._base[1] if self._base else "")

    def obtain(self) -> Image | None:
        if self.context.options.patch or self._base is None:
            return None
        base, old = self._base
        mirror = self.context.mirror
        changes = mirror.contents(mirror.diff(old, self.record.sha))
        image = overlay(self.context, base, changes, {COMMIT_LABEL: self.record.sha, RECIPE_LABEL: self.key})
        self.record.notes.append(f"Only Python differs from {old[:12]}, so its binaries are reused.")
        return self.verified(image, old)

    @cached_property
    def _base(self) -> tuple[Image, str] | None:
        """A compiled image of an ancestor with the same build inputs, toolchain and flags, and that ancestor.

        It is never a pull request's image.
        """
        context, mirror = self.context, self.context.mirror
        sha = mirror.resolve(self.record.sha)
        trusted = load_config(context.config.name, context.options.config_dir)  # With the nightly's names for images.
        known = {run.sha for run in local_listings(context.home) if run.category == BUILD}
        known |= {night.source for night in mirror.nightlies()}
        tags = set(context.registry.tags if context.registry else ())
        ancestors = mirror.git("rev-list", f"--max-count={_ANCESTORS}", sha).split()[1:]
        stored = [old for old in ancestors if old in known or tags.intersection(moving_tags(trusted, old))]
        inputs = context.build_inputs(sha)
        for old in stored[:_MAX_TRIED]:
            if inputs.among(mirror.diff(old, sha), old, sha):
                continue
            image = StoredCommitImage(context, old, trusted).obtain()
            if image and self._is_compiled_alike(image):
                return image, old
        return None

    def _is_compiled_alike(self, image: Image) -> bool:
        return image.labels.get(KIND_LABEL) == "commit" and image.labels.get(RECIPE_LABEL) == self.compiler.recipe

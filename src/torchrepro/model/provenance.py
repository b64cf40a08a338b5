"""Where a run came from, and whether it is a full run of its commit. Shards, replays and repros inherit it."""

from enum import StrEnum
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from torchrepro.model.variables import by_name


class PartialReason(StrEnum):
    """Why a run is not a full run of its commit. Each value ends a sentence that starts with the run's id."""

    EDITED = "ran with --src"
    PATCHED = "ran with --patch"
    FILTERED = "was narrowed by a filter"
    EXTRA_ENV = "ran with --env"
    REPLAY = "is a replay"
    UNTRUSTED_RECORD = "ran the steps of an untrusted record"
    PULL_REQUEST = "is of a pull request"
    UNVERIFIED = "is of an image that does not prove its commit"


class Provenance(Struct, frozen=True, kw_only=True):
    """The fields of a record that say how the run was narrowed or changed, and how far it is trusted."""

    filtered: bool = False  # Narrowed by -i or -k, so it did not run its whole tier.
    edited: tuple[str, ...] = ()  # Files that --src laid over the image.
    patches: tuple[str, ...] = ()  # The names, among the record's inputs, of those that its image carries.
    extra_env: tuple[str, ...] = ()  # NAME=value for each --env, or only the name of a secret.
    replay_of: str | None = None
    foreign: bool = False  # Its steps came from a folder, zip or artifact that anyone could have written.
    untrusted: bool = False  # It is of a pull request, so it gets no secrets and none of the nightly's caches.
    sha_unverified: bool = False  # The image does not prove its commit; the user said which it is.
    image_supplied: bool = False  # Somebody else named the image, so that name is not ours to remove.
    upstream: str | None = None

    def why_partial(self, *despite: PartialReason) -> list[PartialReason]:
        """List why this is not a full run of its commit, apart from the reasons in `despite`."""
        applies = {
            PartialReason.EDITED: bool(self.edited),
            PartialReason.PATCHED: bool(self.patches),
            PartialReason.FILTERED: self.filtered,
            PartialReason.EXTRA_ENV: bool(self.extra_env),
            PartialReason.REPLAY: self.replay_of is not None,
            PartialReason.UNTRUSTED_RECORD: self.foreign,
            PartialReason.PULL_REQUEST: self.untrusted,
            PartialReason.UNVERIFIED: self.sha_unverified,
        }
        return [reason for reason in PartialReason if applies[reason] and reason not in despite]

    def joined(self, other: "Provenance") -> Self:
        """Combine two provenances. The result is partial for every reason that either is."""
        return replace(
            self,
            filtered=self.filtered or other.filtered,
            edited=tuple(dict.fromkeys((*self.edited, *other.edited))),
            patches=self.patches or other.patches,
            extra_env=tuple(by_name((*self.extra_env, *other.extra_env)).values()),
            replay_of=self.replay_of or other.replay_of,
            foreign=self.foreign or other.foreign,
            untrusted=self.untrusted or other.untrusted,
            sha_unverified=self.sha_unverified or other.sha_unverified,
            image_supplied=self.image_supplied or other.image_supplied,
            upstream=self.upstream or other.upstream,
        )

    def passed_on(self) -> "Provenance":
        """Keep what stays true wherever the same steps run. The rest belongs to the image or the host."""
        return Provenance(
            filtered=self.filtered,
            patches=self.patches,
            extra_env=self.extra_env,
            foreign=self.foreign,
            untrusted=self.untrusted,
        )

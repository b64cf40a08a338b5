"""Pass images between the nodes of a cluster, which share the cache folder and not their stores, with no registry."""

import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torchrepro.engine.base import Image
from torchrepro.util.digest import digest_of
from torchrepro.util.state import make_marked, write_atomically


class Store(Protocol):
    def in_store(self, ref: str) -> Image | None: ...

    def save(self, image_id: str, archive: Path) -> None: ...

    def load(self, archive: Path) -> None: ...

    def tag(self, image: Image, ref: str) -> None: ...


@dataclass(frozen=True)
class Shelf:
    """A folder for each id, with the image's archive, and one for each name, with the id that it last had."""

    folder: Path

    def put(self, store: Store, image_id: str, ref: str | None, only_the_name: bool = False) -> None:
        archive = self.folder / image_id / "image.tar"
        if not (only_the_name or archive.exists()) and store.in_store(image_id):
            draft = make_marked(archive.parent) / f"draft-{secrets.token_hex(4)}"
            try:
                store.save(image_id, draft)
                draft.replace(archive)
            finally:
                draft.unlink(missing_ok=True)
        if ref:
            write_atomically(make_marked(self.folder / digest_of(ref)) / "id", image_id.encode())

    def find(self, store: Store, ref: str) -> Image | None:
        """Look an image up. The shelf says what a name means, as this node may have an earlier build under it."""
        named, image = self.folder / digest_of(ref) / "id", store.in_store(ref)
        image_id = named.read_text() if named.is_file() else ref
        if image and image_id in (ref, image.id):
            return image
        image, archive = store.in_store(image_id) if image_id != ref else None, self.folder / image_id / "image.tar"
        if image is None and image_id.isalnum() and os.access(archive, os.R_OK):
            os.utime(archive)  # `gc` goes by its time.
            store.load(archive)
            image = store.in_store(image_id)
        if image and image_id != ref:
            store.tag(image, ref)
        return image

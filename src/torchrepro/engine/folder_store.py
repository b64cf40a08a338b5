"""An image store in a folder of ours, for the engines that have none: an image is a list of folders, its layers."""

import hashlib
import secrets
import shutil
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path

import msgspec

from torchrepro.engine.base import Engine, Image, Placement, Remote
from torchrepro.util.cache import read_json
from torchrepro.util.state import free_space, write_atomically


class FolderImage(msgspec.Struct, omit_defaults=True):
    """The stored entry of an image."""

    id: str
    layers: list[str]  # Folder names, this image's own first.
    labels: dict[str, str]
    digests: tuple[str, ...] = ()
    env: dict[str, str] = {}


class FolderEngine(Engine):
    """Keeps images/, with an entry under each id and name, and roots/, with the layers and the steps that run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._below: dict[str, FolderImage] = {}  # The image of each step that has started.

    @abstractmethod
    def _is_whole(self, image: FolderImage) -> bool:
        """Tell whether the image's layers can still be used."""

    def _root(self, name: str) -> Path:
        return self.folder / "roots" / name

    def _entry(self, ref: str) -> Path:
        return self.folder / "images" / f"{hashlib.sha256(ref.encode()).hexdigest()}.json"

    def _stored(self, ref: str) -> FolderImage | None:
        stored = read_json(self._entry(ref), FolderImage)
        return stored if stored and self._is_whole(stored) else None

    def _store(self, image: FolderImage, *refs: str) -> None:
        for ref in (image.id, *refs):
            write_atomically(self._entry(ref), msgspec.json.encode(image))

    def _store_pulled(self, image: Image, ref: str) -> None:
        """Store an image from a registry. Its one layer has the name of its id."""
        self._store(FolderImage(image.id, [image.id], dict(image.labels), image.digests, dict(image.env)), ref)

    def find(self, ref: str) -> Image | None:
        stored = self._stored(ref)
        if stored and self._stored(stored.id):  # Steps go by the id.
            return Image(stored.id, stored.labels, stored.digests, stored.env)
        return None

    def push(self, image: Image, remote: Remote, scratch: Path) -> str:
        self.require("push")
        raise AssertionError("No engine with this store can push.")

    def free_space(self) -> int:
        return free_space(self.folder)

    def snapshot(self, placement: Placement, labels: Mapping[str, str], size: int) -> Image:
        below = self._below[placement.name]
        stored = FolderImage(secrets.token_hex(32), [placement.name, *below.layers], dict(labels), env=below.env)
        self._store(stored)
        return Image(stored.id, labels)

    def tag(self, image: Image, ref: str) -> None:
        write_atomically(self._entry(ref), self._entry(image.id).read_bytes())

    def images(self) -> list[FolderImage]:
        entries = (self.folder / "images").glob("*.json")
        stored = filter(None, (read_json(entry, FolderImage) for entry in entries))
        return list({image.id: image for image in stored}.values())

    def remove_image(self, ref: str) -> None:
        image = self._stored(ref) or next((image for image in self.images() if image.id == ref), None)
        if image is None or any(image.layers[0] in other.layers[1:] for other in self.images()):
            return
        for entry in (self.folder / "images").glob("*.json"):
            if image.id.encode() in entry.read_bytes()[:80]:
                entry.unlink()
        remove_folder(self._root(image.layers[0]))

    def _remove_roots(self, owner: str) -> None:
        """Remove the folders of one process's steps, but for those that became layers."""
        in_use = {layer for image in self.images() for layer in image.layers}
        for root in (self.folder / "roots").glob(f"*-{owner}-*"):
            if root.name not in in_use:
                remove_folder(root)


def remove_folder(folder: Path) -> None:
    """Remove a folder, even if a step or an overlay file system has closed some of its folders to their owner."""
    shutil.rmtree(folder, ignore_errors=True)
    pending = [folder]
    while pending:
        if (path := pending.pop()).is_dir() and not path.is_symlink():
            try:
                path.chmod(0o700)
                pending += path.iterdir()
            except OSError:
                continue
    shutil.rmtree(folder, ignore_errors=True)

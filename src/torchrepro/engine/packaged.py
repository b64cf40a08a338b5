"""Images that are a folder of Python packages on top of another image, for every engine.

A release of torch with its CUDA libraries has 5 GB. Committing that takes minutes, and stores the libraries again for
each release. So the packages stay on the host, as hard links into uv's cache, and each step gets them as a read-only
mount. A shell, or a step that makes a new image, gets a copy to change, which is mostly hard links too.

Each image is a folder below the cache's packages/, named by its id.
"""

import dataclasses
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from torchrepro.engine.base import KIND_LABEL, Engine, HostPython, Image, Placement, Recipe, Remote
from torchrepro.engine.folder_store import remove_folder
from torchrepro.model.plan import PACKAGES, Mount, Step
from torchrepro.util.cache import read_json
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import UsageError
from torchrepro.util.process import Watch
from torchrepro.util.state import make_marked, write_atomically

PYTHON_LABEL = "torchrepro.python"  # Of an image whose `python` looks into PACKAGES by itself. The value is its X.Y.
_ENTRY = "image.json"
_LIBRARY = 2**21
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Packaged(msgspec.Struct, frozen=True):
    """What lies below a folder of packages."""

    base: str  # The id of the engine's own image.
    labels: dict[str, str]
    env: dict[str, str] = {}  # The base's.
    python: HostPython | None = None  # For the host engine.
    owns_base: bool = False
    stamp: str = ""  # A hash of its files' sizes and times, which tells if one was edited.
    libraries: tuple[str, ...] = ()  # If it has these, the stamp is of them alone: a container can reach no other.


def _files(site: Path) -> Iterator[str]:
    for folder, folders, names in os.walk(site):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        yield from (f"{folder[len(str(site)) :]}/{name}" for name in sorted(names))


def _stamp(site: Path, files: Iterable[str]) -> str:
    try:
        return digest_of([(status.st_size, status.st_mtime_ns) for status in (os.lstat(f"{site}{x}") for x in files)])
    except FileNotFoundError:
        return ""


def copy_to_edit(site: Path, copy: Path) -> None:
    """Copy packages that someone may edit in place. Only the large files, which are libraries, stay hard links."""

    def copy_or_link(source: str, target: str) -> None:
        if os.lstat(source).st_size < _LIBRARY:
            shutil.copy2(source, target)
        else:
            os.link(source, target)

    shutil.copytree(site, copy, symlinks=True, copy_function=copy_or_link, dirs_exist_ok=True)


class WithPackages(Engine):
    """Adds such images to an engine. All others pass straight through."""

    def __init__(self, inner: Engine, cache: Path) -> None:
        self.inner, self.folder = inner, cache / "packages"
        self.downloads = cache / "uv" / "cache"
        self.name, self.isolated, self.note = inner.name, inner.isolated, inner.note
        self.runs_images, self.runs_in_place = inner.runs_images, inner.runs_in_place
        self._kept: dict[str, Packaged] = {}  # By the name of the step that changed it.

    def _name_file(self, ref: str) -> Path:
        return self.folder / f"name-{hashlib.sha256(ref.encode()).hexdigest()}"

    def _stored(self, image_id: str) -> Packaged | None:
        return read_json(self.folder / image_id / _ENTRY, Packaged) if image_id.isalnum() else None

    def draft(self, name: str) -> Path:
        """Make the folder in which a new image's packages are put together."""
        return make_marked(self.folder / f".draft-{name}") / "site"

    def discard(self, name: str) -> None:
        remove_folder(self.folder / f".draft-{name}")

    def add(self, name: str, image_id: str, below: Packaged) -> Image:
        """Turn a draft into an image."""
        draft = self.draft(name)
        draft.mkdir(exist_ok=True)
        files = _files(draft) if self.isolated else ()
        large = tuple(file for file in files if os.lstat(f"{draft}{file}").st_size >= _LIBRARY)
        below = replace(below, stamp=_stamp(draft, large or _files(draft)), libraries=large)
        write_atomically(draft.parent / _ENTRY, msgspec.json.encode(below))
        remove_folder(self.folder / image_id)  # One that no longer counts.
        draft.parent.rename(self.folder / image_id)
        return Image(image_id, below.labels, env=below.env)

    def relabel(self, image: Image, labels: dict[str, str]) -> Image:
        below = self._stored(image.id)
        assert below
        write_atomically(self.folder / image.id / _ENTRY, msgspec.json.encode(replace(below, labels=labels)))
        return dataclasses.replace(image, labels=labels)

    def below(self, image: Image) -> Packaged | None:
        return self._stored(image.id)

    def _is_intact(self, image_id: str, below: Packaged) -> bool:
        """Tell whether no file was edited. If one was, remove the image, and the cache that may share the file."""
        site = self.folder / image_id / "site"
        if below.stamp == _stamp(site, below.libraries or _files(site)):
            return True
        remove_folder(self.downloads)
        self.remove_image(image_id)
        return False

    def find_packaged(self, ref: str) -> Image | None:
        """Look up an image of packages. One that was edited, or whose base or Python is gone, does not count."""
        with suppress(FileNotFoundError):
            ref = self._name_file(ref).read_text(encoding="ascii")
        below = self._stored(ref)
        if below is None or (below.python and not Path(below.python.executable).exists()):
            return None
        if not self._is_intact(ref, below) or self.inner.find(below.base) is None:
            return None
        (self.folder / ref / _ENTRY).touch()  # For `gc`.
        return Image(ref, below.labels, env=below.env)

    def find(self, ref: str) -> Image | None:
        return self.find_packaged(ref) or self.inner.find(ref)

    def _on_base(self, step: Step, placement: Placement) -> tuple[Step, Placement]:
        """Move a step from an image of packages to the image below it."""
        below = self._stored(step.image)
        if below is None:
            return step, placement
        env = dict(step.env)
        if self.runs_images:  # The host engine sees to this itself.
            env["PATH"] = f"{PACKAGES}/bin:{(below.env | env).get('PATH', _SYSTEM_PATH)}"
            if PYTHON_LABEL not in below.labels:
                env["PYTHONPATH"] = f"{PACKAGES}:{(below.env | env).get('PYTHONPATH', '')}".rstrip(":")
        has_copy = placement.keep or placement.interactive
        site = self.draft(placement.name) if has_copy else self.folder / step.image / "site"
        needs = replace(step.needs, mounts=(*step.needs.mounts, Mount("packages", PACKAGES, has_copy)))
        placement = dataclasses.replace(placement, volumes={**placement.volumes, "packages": site}, python=below.python)
        return replace(step, image=below.base, env=env, needs=needs), placement

    def command(self, step: Step, placement: Placement) -> list[str]:
        return self.inner.command(*self._on_base(step, placement))

    def run(self, step: Step, placement: Placement, watch: Watch) -> int | None:
        below = self._stored(step.image) if placement.keep else None
        if below is None:
            return self.inner.run(*self._on_base(step, placement), watch)
        code = None
        try:
            site, copy = self.folder / step.image / "site", self.draft(placement.name)
            shutil.copytree(site, copy, symlinks=True, copy_function=os.link)
            self._kept[placement.name] = below
            code = self.inner.run(*self._on_base(step, placement), watch)
        finally:
            if code != 0:
                self.discard(placement.name)
        return code

    def interact(self, step: Step, placement: Placement) -> int:
        if (below := self._stored(step.image)) is None:
            return self.inner.interact(step, placement)
        try:
            copy_to_edit(self.folder / step.image / "site", self.draft(placement.name))
            return self.inner.interact(*self._on_base(step, placement))
        finally:
            self.discard(placement.name)
            self._is_intact(step.image, below)

    def snapshot(self, placement: Placement, labels: Mapping[str, str], size: int) -> Image:
        below = self._kept.pop(placement.name, None)
        if below is None:
            return self.inner.snapshot(placement, labels, size)
        image_id = secrets.token_hex(32)
        base = self.inner.snapshot(placement, {KIND_LABEL: "overlay", "torchrepro.below": image_id}, size)
        return self.add(placement.name, image_id, replace(below, base=base.id, labels=dict(labels), owns_base=True))

    def tag(self, image: Image, ref: str) -> None:
        if self._stored(image.id):
            write_atomically(self._name_file(ref), image.id.encode())
        else:
            self.inner.tag(image, ref)

    def remove_image(self, ref: str) -> None:
        below = self._stored(ref)
        if below:
            remove_folder(self.folder / ref)
        if below is None or below.owns_base:
            self.inner.remove_image(below.base if below else ref)

    def push(self, image: Image, remote: Remote, scratch: Path) -> str:
        if self._stored(image.id):
            raise UsageError("An image of --torch or --pip is not pushed.", "Leave out --push.")
        return self.inner.push(image, remote, scratch)

    def version(self) -> str:
        return self.inner.version()

    def variables(self) -> tuple[str, ...]:
        return self.inner.variables()

    def secrets(self) -> list[str]:
        return self.inner.secrets()

    def changed_files(self) -> list[str]:
        return self.inner.changed_files()

    def require(self, job: Literal["build", "push"]) -> None:
        self.inner.require(job)

    def as_in_image(self, output: str) -> str:
        return self.inner.as_in_image(output)

    def free_space(self) -> int:
        return self.inner.free_space()

    def fault(self, code: int, log_tail: str) -> str | None:
        return self.inner.fault(code, log_tail)

    def toolchain_command(self, recipe: Recipe) -> list[str]:
        return self.inner.toolchain_command(recipe)

    def build_toolchain(self, recipe: Recipe, watch: Watch) -> int | None:
        return self.inner.build_toolchain(recipe, watch)

    def pull(self, remote: Remote, scratch: Path) -> None:
        self.inner.pull(remote, scratch)

    def remove_owned(self, owner: str) -> None:
        self.inner.remove_owned(owner)

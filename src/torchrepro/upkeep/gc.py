"""List what torchrepro keeps on this host, choose what goes, and remove it."""

import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from filelock import Timeout

from torchrepro.engine.base import KIND_LABEL, OWNER_LABEL
from torchrepro.engine.host import HostEngine
from torchrepro.engine.inventory import Container, Store, StoredImage, engine_processes
from torchrepro.engine.podman import checked
from torchrepro.engine.registry import RECORDS_LOCK, host_lock
from torchrepro.images.labels import TOOLCHAIN_LABEL
from torchrepro.model.record import Record
from torchrepro.model.run import Run
from torchrepro.upkeep.activity import Activity, find_activity, held_images, images_of, run_folders
from torchrepro.upkeep.gc_pins import holds
from torchrepro.upkeep.ownership import our_build_containers, our_images
from torchrepro.util.errors import InfraError
from torchrepro.util.state import Home, is_locked, lock_for

DEFAULT_AGE = 30 * 86400
DEBRIS = 0.0  # As a time of last use: it is of use to nobody, and goes at any age.
FOREIGN = "it is not ours"
_JOB = "a job is using it"
_BISECT = "an unfinished bisect needs it"
_GRACE = 3600
_TRASH = ".trash-"
_NOT_CACHES = ("locks", "host")
_UNFETCHED = ("remote-jobs", "attachments")
_STATE_CACHES = ("reports", "pending", "answers", *_UNFETCHED)


class InUse(Exception):
    """A job took it after we chose it."""


@dataclass(frozen=True)
class Item:
    kind: str
    id: str
    name: str
    size: int
    used: float
    kept: str = ""  # Why it stays at any age.
    needs: tuple[str, ...] = ()
    remove: Callable[[], object] = lambda: None


def choose(items: Sequence[Item], now: float, older_than: int | None, max_size: int | None) -> list[Item]:
    """In an order that can be removed: oldest first, and nothing before what rests on it."""
    by_id = {item.id: item for item in items}
    # What an item needs is as recent and as protected as the item, and comes after it.
    rank = {item.id: (float("inf") if item.kept else item.used, 0) for item in items}
    pending = list(items)
    while pending:
        item = pending.pop()
        used, depth = rank[item.id]
        for key in item.needs:
            if key in rank and rank[key] <= (used, depth):
                rank[key] = (used, depth + 1)
                pending.append(by_id[key])
    left = sum(item.size for item in items)
    chosen = []
    for item in sorted(items, key=lambda item: rank[item.id]):
        used = rank[item.id][0]
        is_old = used == DEBRIS or (older_than is not None and used < now - older_than)
        if used != float("inf") and (is_old or (max_size is not None and left > max_size)):
            chosen.append(item)
            left -= item.size
    return chosen


@dataclass(frozen=True)
class _Use:
    """What gc needs of a record. Thousands of whole ones would not fit in memory."""

    started: float
    ended: float
    is_bisect: bool
    image: str
    images: set[str]
    names: list[str]  # Those that the run gave its image.

    @classmethod
    def of(cls, record: Record) -> "_Use":
        image, ended = record.image, record.finished or record.started
        names = [f"{image.repository}@{image.digest}", *([] if record.provenance.image_supplied else [image.ref])]
        is_bisect = record.purpose == "bisect"
        return cls(record.started.timestamp(), ended.timestamp(), is_bisect, image.id, images_of(record), names)


class Survey:
    def __init__(self, home: Home, store: Store, now: float, older_than: int | None) -> None:
        """Read `store` first: a job that starts after it has nothing in it."""
        self.home, self.store = home, store
        self.recently, self.abandoned_before = now - _GRACE, now - DEFAULT_AGE
        self.stale_before = now - min(older_than or _GRACE, _GRACE)
        self.folders = {path: _Use.of(run.record) if isinstance(run, Run) else None for path, run in run_folders(home)}
        self.caches = [
            entry
            for folder in (*sorted(home.cache.glob("*/")), *(home.state / name for name in _STATE_CACHES))
            if folder.name not in _NOT_CACHES and folder.is_dir()
            for entry in sorted(folder.iterdir())
            if entry.suffix != ".lock"
        ]
        self.activity, self.held, self.is_bisecting = find_activity(home), held_images(home), bool(holds(home))
        self.uses = sorted(filter(None, self.folders.values()), key=lambda use: use.started)
        self.last_use = {image: use.started for use in self.uses for image in use.images}

    def items(self) -> list[Item]:
        ours = our_images(self.store, {name for use in self.uses for name in use.names})
        return [*self._containers(ours), *self._images(ours), *self._host_images(), *self._caches(), *self._runs()]

    def _containers(self, ours: set[str]) -> Iterator[Item]:
        processes = engine_processes()
        is_building = any({"build", "bud", "build-using-dockerfile"} & set(line) for line in processes)
        of_builds = {container.id for container in our_build_containers(self.store, ours)}
        for container in sorted(self.store.containers, key=lambda container: container.changed):
            if container.id in of_builds:
                kept = "a build is running" if is_building else ""
            else:
                kept = self._why_keep(container, any(container.name in line for line in processes))
            size = 0 if kept == FOREIGN else container.size
            remove = partial(checked, "rm", "--force", "--time=0", "--ignore", container.id)
            yield Item("container", container.id, container.name, size, DEBRIS, kept, (container.image,), remove)

    def _why_keep(self, container: Container, is_attended: bool) -> str:
        owner = container.labels.get(OWNER_LABEL, "none")
        if owner == "none":
            return FOREIGN
        if owner in self.activity.alive | self.activity.dead:
            return _JOB if owner in self.activity.alive else ""
        # Another home's lease is out of sight, and its stopped container may be about to become an image.
        is_active = container.running or is_attended or container.changed > self.stale_before
        return "a job of another home may be using it" if is_active else ""

    def _image(
        self, key: str, name: str, size: int, made: float, parents: Sequence[str], act: Callable[[], None]
    ) -> Item:
        def remove() -> None:
            if _why_keep_image(key, find_activity(self.home), held_images(self.home)):
                raise InUse
            act()

        kept = _why_keep_image(key, self.activity, self.held)
        return Item("image", key, name, size, max(made, self.last_use.get(key, 0), 1), kept, tuple(parents), remove)

    def _images(self, ours: set[str]) -> Iterator[Item]:
        sizes = {image.id: image.size for image in self.store.images}
        for image in self.store.images:
            parents = (image.parent, image.labels.get(TOOLCHAIN_LABEL, ""))
            if image.id not in ours:
                yield Item("image", image.id, "", 0, image.created, FOREIGN, parents)
                continue
            name = image.names[0] if image.names else f"{image.id[:12]} ({image.labels[KIND_LABEL]})"
            size = max(0, image.size - sizes.get(image.parent, 0))
            item = self._image(image.id, name, size, image.created, parents, partial(_remove_image, image))
            # A job makes these on its way, and no container or record names them at first.
            is_passing = image.labels[KIND_LABEL] == "record" or (not image.names and image.created > self.recently)
            yield replace(item, kept=_JOB) if is_passing and self.activity.alive else item

    def _host_images(self) -> Iterator[Item]:
        engine = HostEngine(self.home.cache / "host", None)
        images = engine.images()
        ids = {image.layers[0]: image.id for image in images}
        for image in images:
            size, made = _measure(engine.folder / "roots" / image.layers[0])
            parents = [ids.get(layer, "") for layer in image.layers[1:2]]
            name = f"{image.id[:12]} (host engine)"
            yield self._image(image.id, name, size, made, parents, partial(engine.remove_image, image.id))

    def _caches(self) -> Iterator[Item]:
        for path in self.caches:
            size, used = _measure(path)
            is_build, is_trash = path.parent.name == "builds", path.name.startswith(_TRASH)
            kept = ""
            if Path(sys.prefix).resolve().is_relative_to(path.resolve()):
                kept = "torchrepro is running from it"
            # Only a build tree is locked for as long as it is read.
            elif not is_trash and (is_locked(path) or (self.activity.alive and not is_build)):
                kept = _JOB
            elif not is_trash and is_build and self.is_bisecting:
                kept = _BISECT
            elif not is_trash and path.parent.name in _UNFETCHED and used > self.abandoned_before:
                kept = "the result of a command with --on has not been fetched"
            remove = partial(_remove_path, path, locks=not is_trash and path.parent.name in ("builds", "mirrors"))
            name = f"{path.parent.name}/{path.name}"
            yield Item("cache", str(path), name, size, DEBRIS if is_trash else used, kept, remove=remove)

    def _runs(self) -> Iterator[Item]:
        for path in self.home.runs.glob(f"{_TRASH}*"):
            yield Item("run", str(path), path.name, _measure(path)[0], DEBRIS, remove=partial(_remove_path, path))
        for path, use in self.folders.items():
            size, used = _measure(path)
            kept = _JOB if path.name in self.activity.runs else ""
            if use:
                used = use.ended
                if self.is_bisecting and (use.is_bisect or use.image in self.held):
                    kept = _BISECT
            yield Item("run", str(path), path.name, size, used, kept, remove=partial(_remove_path, path))


def _why_keep_image(key: str, activity: Activity, held: set[str]) -> str:
    return _JOB if key in activity.images else _BISECT if key in held else ""


def _measure(path: Path) -> tuple[int, float]:
    """Its size and last change. Files may vanish meanwhile, and links lead nowhere."""
    size, changed = 0, 1.0
    walk = () if path.is_symlink() else os.walk(path)
    for entry in (path, *(Path(root, name) for root, folders, files in walk for name in (*folders, *files))):
        with suppress(OSError):
            status = entry.lstat()
            size, changed = size + status.st_size, max(changed, status.st_mtime)
    return size, changed


def _remove_image(image: StoredImage) -> None:
    # Never by force, so that podman refuses if a container has appeared. It then wants all names but one gone first.
    with host_lock(RECORDS_LOCK) if image.labels[KIND_LABEL] == "record" else nullcontext():
        for name in sorted(image.names, key=lambda name: not name.startswith("localhost/"))[1:]:
            checked("rmi", "--no-prune", "--ignore", name)
        checked("rmi", "--no-prune", "--ignore", image.id)


def _remove_path(path: Path, locks: bool = False) -> None:
    # Moved aside first: an interruption must not leave half a build tree that looks whole.
    trash = path.with_name(f"{_TRASH}{secrets.token_hex(4)}")
    try:
        with lock_for(path).acquire(timeout=0) if locks else nullcontext():
            if is_locked(path) and not locks:
                raise InUse
            path.rename(trash)
        if trash.is_dir() and not trash.is_symlink():
            shutil.rmtree(trash)
        else:
            trash.unlink()
    except Timeout:
        raise InUse from None
    except FileNotFoundError:  # Another gc was quicker.
        pass
    except OSError as error:
        raise InfraError(f"{error.filename}: {error.strerror}.", f"Remove what is left in {path.parent}.") from None

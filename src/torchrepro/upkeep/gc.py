"""List what torchrepro keeps on this host, choose what `gc` removes, and remove it.

An image's age counts from its build or the last run that used it, a run's from its end, and a cache's from its last
change. Whatever its age, a thing stays while a job, a container, a hold or a remaining image needs it. Records and
answers stay unless --results is given. The containers of dead jobs go at any age.

Several state folders can share a store. An image then stays until the `gc` of each that used it has released it,
and one that none of them has used stays until it is 30 days old. Sizes are estimates, since pulled images that share
layers each count them in full.
"""

import os
import secrets
import shutil
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from filelock import Timeout

from torchrepro.engine.apptainer import Apptainer
from torchrepro.engine.base import KIND_LABEL, OWNER_LABEL
from torchrepro.engine.container_line import Policy
from torchrepro.engine.docker import docker
from torchrepro.engine.folder_store import FolderEngine
from torchrepro.engine.homes import RegisteredHome
from torchrepro.engine.host import HostEngine
from torchrepro.engine.podman import podman
from torchrepro.engine.store import Container, Store, StoredImage, engine_processes
from torchrepro.images.labels import TOOLCHAIN_LABEL
from torchrepro.model.run import Run
from torchrepro.upkeep import own_files
from torchrepro.upkeep.activity import Activity, find_activity, held_images, images_of, run_folders
from torchrepro.upkeep.holds import is_bisecting
from torchrepro.upkeep.own_files import TRASH, Entry
from torchrepro.upkeep.ownership import is_intermediate, our_build_containers, our_images
from torchrepro.util.errors import InfraError, UsageError
from torchrepro.util.state import Home, is_locked, lock_for

DEFAULT_AGE = 30 * 86400
DEBRIS = 0.0  # A time of last use that means: nobody needs this, so it goes at any age.
FOREIGN = "it is not ours"
_JOB = "a job is using it"
_BISECT = "an unfinished bisect or the next investigation needs it"
_RESULT = "it is a result, which only --results removes"
_UNKNOWN = "it is under 30 days old, and may belong to another TORCHREPRO_HOME"
_GRACE = 3600
_UNFETCHED = ("remote-jobs", "attachments", "slurm")


class InUse(Exception):
    """A job started to use the item after it was chosen for removal."""


@dataclass(frozen=True)
class Item:
    """One thing on the disk, with its last use, the ids of what it needs, and how to remove it."""

    kind: str
    id: str
    name: str
    size: int
    used: float
    kept: str = ""  # Why it stays at any age.
    needs: tuple[str, ...] = ()
    remove: Callable[[], object] = lambda: None


def choose(items: Sequence[Item], now: float, older_than: int | None, max_size: int | None) -> list[Item]:
    """Choose the items to remove, oldest first, and none before the items that need it."""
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
        is_over_size = max_size is not None and left > max_size
        if used != float("inf") and (is_old or is_over_size):
            chosen.append(item)
            left -= item.size
    return chosen


def release_time(
    items: Sequence[Item], chosen: Sequence[Item], now: float, older_than: int | None, max_size: int | None
) -> float:
    """Return the time before which this `gc` releases its images to the other state folders.

    What was last used before then would have been removed, if nobody else needed it.
    """
    if max_size is not None and sum(item.size for item in items) - sum(item.size for item in chosen) > max_size:
        return now
    return max([now - older_than if older_than else 0, *(item.used for item in chosen)])


@dataclass(frozen=True)
class _Use:
    """The little that gc needs of a record. Thousands of whole ones would not fit in memory."""

    ended: float
    is_bisect: bool
    image: str
    images: set[str]
    names: list[str]  # Those that the run gave its image.

    @classmethod
    def of(cls, run: Run) -> "_Use":
        record, image = run.record, run.record.image
        names = [f"{image.repository}@{image.digest}", *([] if record.provenance.image_supplied else [image.ref])]
        ended = (record.finished or record.started).timestamp()
        return cls(ended, record.purpose == "bisect", image.id, images_of(record), names)


def _runs(home: Home) -> Iterator[Run]:
    """Yield the runs that are provably ours: readable, and in the folder that their id names."""
    for path, run in run_folders(home):
        if isinstance(run, Run) and run.record.id == path.name:
            yield run


def _last_uses(uses: Sequence[_Use]) -> dict[str, float]:
    return {image: use.ended for use in sorted(uses, key=lambda use: use.ended) for image in use.images}


class _Neighbour:
    """Another state folder on the same image store."""

    def __init__(self, registered: RegisteredHome) -> None:
        self.home, self.released_before = Home(registered.path, registered.path / "cache"), registered.released_before
        self.uses = [_Use.of(run) for run in _runs(self.home)]
        self.last_use = _last_uses(self.uses)

    def wanted(self) -> tuple[set[str], set[str]]:
        """Return the images that it still wants, and the owners of its live jobs."""
        try:
            activity, held = find_activity(self.home), held_images(self.home)
        except (UsageError, OSError):  # That is for its own gc to report.
            return set(self.last_use), set()
        kept = {image for image, used in self.last_use.items() if used > self.released_before}
        return kept | held | activity.images, activity.alive


class Survey:
    """A snapshot of the state folder and of the engines' stores, from which the items are listed."""

    def __init__(
        self,
        home: Home,
        stores: Sequence[Store],
        others: Sequence[RegisteredHome],
        now: float,
        older_than: int | None,
        results: bool,
    ) -> None:
        """Look at the state folder. Read `stores` first, so that a job which starts later is not in them."""
        self.home, self.stores, self.with_results = home, stores, results
        self.recently, self.abandoned_before = now - _GRACE, now - DEFAULT_AGE
        self.stale_before = now - min(older_than or _GRACE, _GRACE)
        self.runs = {
            run.path: (_Use.of(run), own_files.logs_of(run, even_if_cut_off=results), own_files.results_of(run))
            for run in _runs(home)
        }
        self.caches = own_files.caches(home)
        self.neighbours = list(map(_Neighbour, others))
        self.activity, self.held, self.is_bisecting = find_activity(home), held_images(home), is_bisecting(home)
        self.uses = [use for use, _, _ in self.runs.values()]
        self.last_use = _last_uses(self.uses)
        self.wanted_by: dict[str, Path] = {}
        self.alive_elsewhere: set[str] = set()
        for neighbour in self.neighbours:
            images, alive = neighbour.wanted()
            self.wanted_by |= dict.fromkeys(images, neighbour.home.state)
            self.alive_elsewhere |= alive

    def items(self) -> list[Item]:
        """List everything, with the reason why it stays where there is one."""
        uses = [*self.uses, *(use for neighbour in self.neighbours for use in neighbour.uses)]
        names = {name for use in uses for name in use.names}
        used = {image for use in uses for image in use.images} | self.held
        items: list[Item] = []
        for store in self.stores:
            ours = our_images(store, names)
            items += _of(store.engine, [*self._containers(store, ours), *self._images(store, ours, set(used))])
        items += _of("apptainer", self._in_folder(Apptainer(self.home.cache / "apptainer", Policy())))
        items += self._in_folder(HostEngine(self.home.cache / "host", None))
        return [*items, *self._caches(), *self._runs(), *self._answers()]

    def _containers(self, store: Store, ours: set[str]) -> Iterator[Item]:
        processes = engine_processes()
        is_building = any({"build", "bud", "build-using-dockerfile"} & set(line) for line in processes)
        of_builds = {container.id for container in our_build_containers(store, ours)}
        for container in sorted(store.containers, key=lambda container: container.changed):
            if container.id in of_builds:
                kept = "a build is running" if is_building else ""
            else:
                kept = self._why_keep(container, any(container.name in line for line in processes))
            size = 0 if kept == FOREIGN else container.size
            remove = partial(_remove, store, "container", container.id)
            yield Item("container", container.id, container.name, size, DEBRIS, kept, (container.image,), remove)

    def _why_keep(self, container: Container, is_attended: bool) -> str:
        owner = container.labels.get(OWNER_LABEL, "none")
        if owner == "none":
            return FOREIGN
        if owner in self.activity.alive | self.activity.dead:
            return _JOB if owner in self.activity.alive else ""
        # Another home's lease may be out of sight, and its stopped container may be about to become an image.
        is_active = container.running or is_attended or container.changed > self.stale_before
        return "another state folder's job may be using it" if is_active or owner in self.alive_elsewhere else ""

    def _image(
        self, key: str, name: str, size: int, made: float, parents: Sequence[str], act: Callable[[], None]
    ) -> Item:
        def remove() -> None:
            if _why_keep_image(key, find_activity(self.home), held_images(self.home)):
                raise InUse
            if any(key in neighbour.wanted()[0] for neighbour in self.neighbours):
                raise InUse
            act()

        kept = _why_keep_image(key, self.activity, self.held)
        return Item("image", key, name, size, max(made, self.last_use.get(key, 0), 1), kept, tuple(parents), remove)

    def _images(self, store: Store, ours: set[str], used: set[str]) -> Iterator[Item]:
        """List a store's images. `used` has those that any registered state folder has used."""
        by_id = {image.id: image for image in store.images}
        for key in list(used):
            image = by_id.get(key)
            while image and image.parent:
                used.add(image.parent)
                image = by_id.get(image.parent)
        for image in store.images:
            parents = (image.parent, image.labels.get(TOOLCHAIN_LABEL, ""))
            if image.id not in ours:
                yield Item("image", image.id, "", 0, image.created, FOREIGN, parents)
                continue
            name = image.names[0] if image.names else f"{image.id[:12]} ({image.labels[KIND_LABEL]})"
            size = max(0, image.size - (by_id[image.parent].size if image.parent in by_id else 0))
            item = self._image(image.id, name, size, image.created, parents, partial(_remove_image, store, image))
            # A job makes these on its way, and no container or record names them at first.
            is_new = image.labels[KIND_LABEL] == "record" or (not image.names and image.created > self.recently)
            if item.kept or (is_new and (self.activity.alive or self.alive_elsewhere)):
                yield replace(item, kept=item.kept or _JOB)
            elif other := self.wanted_by.get(image.id):
                own_size = size if image.id in self.last_use else 0
                yield replace(item, size=own_size, kept=f"the state folder {other} still uses it")
            elif image.id not in used and not is_intermediate(image) and image.created > self.abandoned_before:
                yield replace(item, size=0, kept=_UNKNOWN)
            else:
                yield item

    def _in_folder(self, engine: FolderEngine) -> Iterator[Item]:
        images = engine.images()
        ids = {image.layers[0]: image.id for image in images}
        for image in images:
            size, made = _measure(engine.folder / "roots" / image.layers[0])
            parents = [ids.get(layer, "") for layer in image.layers[1:2]]
            name = f"{image.id[:12]} ({engine.name} engine)"
            yield self._image(image.id, name, size, made, parents, partial(engine.remove_image, image.id))

    def _caches(self) -> Iterator[Item]:
        for path in own_files.trash(self.home):
            yield replace(_files("cache", Entry(path, (path,))), used=DEBRIS)
        items = {entry: _files("cache", entry) for entry in self.caches}
        installed = [item.used for entry, item in items.items() if entry.path.match("packages/[0-9a-f]*")]
        for entry, item in items.items():
            path, folder = entry.path, entry.path.parent.name
            if path.match("uv/cache"):  # It has a link to each file of theirs, so removing one alone frees nothing.
                item = replace(item, used=min([item.used, *installed]))
            if Path(sys.prefix).resolve().is_relative_to(path.resolve()):
                item = replace(item, kept="torchrepro is running from it")
            # Only a build tree is locked for as long as it is read.
            elif is_locked(path) or (self.activity.alive and folder != "builds"):
                item = replace(item, kept=_JOB)
            elif folder == "builds" and self.is_bisecting:
                item = replace(item, kept=_BISECT)
            elif folder in _UNFETCHED and item.used > self.abandoned_before:
                item = replace(item, kept="the result of a command with --on or --slurm has not been fetched")
            yield item

    def _runs(self) -> Iterator[Item]:
        for path, (use, logs, results) in self.runs.items():
            if path.is_symlink():
                continue
            kept = _JOB if path.name in self.activity.runs else ""
            if self.is_bisecting and (use.is_bisect or use.image in self.held):
                kept = _BISECT
            of_run = partial(replace, name=path.name, used=use.ended)
            if self.with_results:
                yield of_run(_files("run", Entry(path, (*logs, *results))), kept=kept)
                continue
            yield of_run(_files("run", Entry(path, tuple(results))), kept=kept or _RESULT)
            if logs:
                yield of_run(_files("logs", Entry(path, tuple(logs))), id=str(path / "logs"), kept=kept)

    def _answers(self) -> Iterator[Item]:
        kept = _RESULT
        if self.with_results:
            kept = _JOB if self.activity.alive else ""
        return (replace(_files("answers", entry), kept=kept) for entry in own_files.answers(self.home))


def _files(kind: str, entry: Entry) -> Item:
    sizes, changes = zip(*map(_measure, entry.parts), strict=True)
    name = f"{entry.path.parent.name}/{entry.path.name}"
    return Item(kind, str(entry.path), name, sum(sizes), max(changes), remove=partial(_remove_files, entry))


def size_now(item: Item) -> int:
    """Measure an installed PyTorch or uv's cache again. Their files are links, whose size moves to the last one."""
    is_shared = item.kind == "cache" and item.name.startswith(("packages/", "uv/"))
    return _measure(Path(item.id))[0] if is_shared else item.size


def _why_keep_image(key: str, activity: Activity, held: set[str]) -> str:
    if key in activity.images:
        return _JOB
    return _BISECT if key in held else ""


def _measure(path: Path) -> tuple[int, float]:
    """Return the size and last change of a file or folder. Links are not followed."""
    size, changed = 0, 1.0
    walk = () if path.is_symlink() else os.walk(path)
    for entry in (path, *(Path(root, name) for root, folders, files in walk for name in (*folders, *files))):
        with suppress(OSError):
            status = entry.lstat()
            share = status.st_size // (1 if stat.S_ISDIR(status.st_mode) else status.st_nlink)  # Hard links split it.
            size, changed = size + share, max(changed, status.st_mtime)
    return size, changed


def _of(engine: str, items: Iterable[Item]) -> Iterable[Item]:
    """Keep another engine's ids apart from podman's. An image that both have pulled has the same id in each."""
    if engine == "podman":
        return items
    return (replace(x, id=f"{engine}:{x.id}", needs=tuple(f"{engine}:{key}" for key in x.needs)) for x in items)


def _remove(store: Store, kind: str, name: str) -> None:
    """Remove an image or a container, unless it has gone already."""
    flags = ["rmi", "--no-prune"] if kind == "image" else ["rm", "--force"]
    if store.engine == "podman":
        podman.checked(*flags, "--ignore", *([] if kind == "image" else ["--time=0"]), name)
    elif (result := docker(*flags, name)).code and "No such" not in result.complaint:
        if "conflict: " in result.complaint:
            raise InUse
        raise InfraError(f"docker {flags[0]} failed:\n{result.complaint}", docker.fix_for(result.complaint))


def _remove_image(store: Store, image: StoredImage) -> None:
    # Never by force, so that the engine refuses if a container has appeared. It wants all names but one gone first.
    for name in sorted(image.names, key=lambda name: not name.startswith("localhost/"))[1:]:
        _remove(store, "image", name)
    _remove(store, "image", image.id)


def _remove_files(entry: Entry) -> None:
    path = entry.path
    locks = path.parent.name in ("builds", "mirrors") and not path.name.startswith(TRASH)
    try:
        with lock_for(path).acquire(timeout=0) if locks else nullcontext():
            if is_locked(path) and not locks:
                raise InUse
            for part in entry.parts:
                _remove_part(part, path.parent)
            for folder in (*{part.parent for part in entry.parts} - {path, path.parent}, path):
                with suppress(OSError):  # It still holds files that stay.
                    folder.rmdir()
    except Timeout:
        raise InUse from None
    except OSError as error:
        raise InfraError(f"{error.filename}: {error.strerror}.", f"Remove what is left in {path.parent}.") from None


def _remove_part(part: Path, trash_folder: Path) -> None:
    with suppress(FileNotFoundError):  # Another gc was quicker.
        if part.is_dir():
            # Moved aside first: an interruption must not leave half a build tree that looks whole.
            shutil.rmtree(part.rename(trash_folder / f"{TRASH}{secrets.token_hex(4)}"))
        else:
            part.unlink()

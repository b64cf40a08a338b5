"""Know a repository's tags without listing them.

Quay's list of tags is up to two minutes old, and takes a request for every hundred tags. A pull by name has neither
fault, so we keep lists of our own under fixed tags, and a night's requests do not grow with the years:

- `tag-index-1` lists all other tags. Each push of a record adds to it.
- A tag that starts with `job-` lists the attempts at one job of a workflow run, for the next job to read.

The index can miss a push by another program, or one at the same moment as another host's, since a registry cannot
compare and swap. A job's list has one writer, and misses nothing. So `list_all` asks the registry itself: when the
index is absent or damaged, once a week, and whenever a caller must be sure. The next save adds what that found.
"""

import os
import re
import time
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from torchrepro.engine.base import Engine, Image
from torchrepro.registry.client import Registry, host_lock, split_ref
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import UsageError
from torchrepro.util.web import Web

INDEX_TAG = "tag-index-1"
JOB_PREFIX = "job-"
_HEADING = "torchrepro tags"
_TAG = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_LISTED = re.compile(r"# listed (\d{1,12})")  # When the index was last checked against the registry's own list.
_CATCH_UP_SECONDS = 7 * 24 * 3600
_MAX_BYTES = 2**27


class IndexedRegistry(Registry):
    """A repository, with what this invocation knows of its tags."""

    def __init__(
        self, repository: str, scratch: Callable[[], Path], log_in: bool = True, web: Callable[[], Web] = Web
    ) -> None:
        super().__init__(repository, scratch, log_in, web)
        self._found: set[str] = set()  # Pushed by us, or learned from another list than the index.
        self._gone: set[str] = set()
        self._job_lists: dict[str, set[str] | None] = {}
        self._has_listed = False
        self._listed_at: int | None = None  # As the index that was last read says.

    @cached_property
    def _indexed(self) -> set[str]:
        stored = self._read(INDEX_TAG)
        if stored is None:
            self.list_all()
        return stored or set()

    @property
    def was_asked(self) -> bool:
        """Whether this invocation has read the index."""
        return "_indexed" in vars(self)

    @property
    def tags(self) -> set[str]:
        """The tags that are known so far. The first use pulls the index."""
        return (self._indexed | self._found) - self._gone

    def list_all(self) -> bool:
        """Ask the registry for the tags that the index lacks. Returns False if that was done before."""
        if self._has_listed:
            return False
        self._found.update(self.list_tags())
        self._has_listed = True
        return True

    def read_job_list(self, name: str) -> bool:
        """Add the tags of a job's list to those that are known. Returns False if there is no such list."""
        if name not in self._job_lists:
            self._job_lists[name] = self._read(name)
            self._found |= self._job_lists[name] or set()
        return self._job_lists[name] is not None

    def add_to_job_list(self, name: str, tag: str) -> None:
        listed = self._read(name) or set()
        if tag not in listed:
            self._write(name, {*listed, tag})

    def forget(self, tag: str) -> None:
        """Leave a tag that has expired or was deleted out of `tags`, and out of the index when it is saved."""
        self._gone.add(tag)

    def pull(self, engine: Engine, ref: str) -> bool:
        if not (is_there := super().pull(engine, ref)):
            self.forget(split_ref(ref)[1])
        return is_there

    def pull_file(self, tag: str, file: Path, max_bytes: int) -> bool:
        if not (is_there := super().pull_file(tag, file, max_bytes)):
            self.forget(tag)
        return is_there

    def push(self, engine: Engine, image: Image, tag: str) -> str:
        digest = super().push(engine, image, tag)
        self._note_pushed(tag)
        return digest

    def push_file(self, file: Path, tag: str) -> None:
        super().push_file(file, tag)
        self._note_pushed(tag)

    def _note_pushed(self, tag: str) -> None:
        self._found.add(tag)
        self._gone.discard(tag)

    def save_index(self) -> None:
        """Merge what this invocation has learned into the index, and push that if it changed."""
        with host_lock(f"index-{digest_of(self.repository)}"):
            stored = self._read(INDEX_TAG)
            now = int(time.time())
            if stored is None or abs(now - (self._listed_at or now)) > _CATCH_UP_SECONDS:
                self.list_all()
            listed_at = now if self._has_listed else self._listed_at or now
            known = {*(stored or ()), *self._found} - self._gone
            tags = {tag for tag in known if tag != INDEX_TAG and not tag.startswith(JOB_PREFIX)}
            if tags != stored or listed_at != self._listed_at:
                self._write(INDEX_TAG, {*tags, f"# listed {listed_at}"})

    def _read(self, name: str) -> set[str] | None:
        """Pull one of our lists. Returns None if it is absent or damaged."""
        file = self._scratch() / f"tags-{os.urandom(4).hex()}"
        try:
            if not self.pull_file(name, file, _MAX_BYTES):
                return None
            heading, *lines = file.read_text("ascii").split("\n")
        except (UsageError, ValueError):
            return None
        finally:
            file.unlink(missing_ok=True)
        if name == INDEX_TAG:
            listed = _LISTED.fullmatch(lines[0]) if lines else None
            self._listed_at = int(listed[1]) if listed else None
        return set(filter(_TAG.fullmatch, lines)) if heading == _HEADING else None

    def _write(self, name: str, tags: Iterable[str]) -> None:
        file = self._scratch() / f"tags-{os.urandom(4).hex()}"
        file.write_text("\n".join([_HEADING, *sorted(tags)]), "ascii")
        self.push_file(file, name)

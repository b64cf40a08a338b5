"""Know a repository's tags without listing them.

Quay's list is up to two minutes old, and takes a request for every hundred tags. A pull by name is neither, so we keep
lists of our own under fixed names: one of all tags, and a small one for each job of a workflow run.
"""

import os
import re
import time
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from torchrepro.registry.client import Registry, host_lock
from torchrepro.util.digest import digest_of
from torchrepro.util.errors import UsageError

INDEX_TAG = "tag-index-1"
JOB_PREFIX = "job-"
_HEADING = "torchrepro tags"
_TAG = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_LISTED = re.compile(r"# listed (\d{1,12})")  # When the index last caught up. Earlier releases pass over this line.
_CATCH_UP_SECONDS = 7 * 24 * 3600
_MAX_BYTES = 2**27


class IndexedRegistry(Registry):
    """A registry cannot compare and swap, so of two hosts that save the index at once, one may lose its tags.

    A job's own list has one writer and loses nothing, and `list_all` finds the rest, as well as what other programs
    pushed. Whoever saves the index does that once a week.
    """

    def __init__(self, repository: str, scratch: Callable[[], Path], log_in: bool = True) -> None:
        super().__init__(repository, scratch, log_in)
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
        return "_indexed" in vars(self)

    @property
    def tags(self) -> set[str]:
        return (self._indexed | self._found) - self._gone

    def list_all(self) -> bool:
        """Ask the registry itself, for what the index lacks. False if that was done before."""
        if self._has_listed:
            return False
        self._found.update(self.list_tags())
        self._has_listed = True
        return True

    def read_job_list(self, name: str) -> bool:
        """False if there is none of that name."""
        if name not in self._job_lists:
            self._job_lists[name] = self._read(name)
            self._found |= self._job_lists[name] or set()
        return self._job_lists[name] is not None

    def add_to_job_list(self, name: str, tag: str) -> None:
        listed = self._read(name) or set()
        if tag not in listed:
            self._write(name, {*listed, tag})

    def forget(self, tag: str) -> None:
        """For a tag that has expired or was deleted."""
        self._gone.add(tag)

    def pull(self, ref: str) -> bool:
        is_there = super().pull(ref)
        if not is_there and ref.startswith(f"{self.repository}:"):
            self.forget(ref.rpartition(":")[2])
        return is_there

    def push(self, image: str, tag: str) -> str:
        digest = super().push(image, tag)
        self._found.add(tag)
        self._gone.discard(tag)
        return digest

    def save_index(self) -> None:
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
        """None if it is absent or damaged."""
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
            self._listed_at = next((int(found[1]) for found in map(_LISTED.fullmatch, lines[:1]) if found), None)
        return set(filter(_TAG.fullmatch, lines)) if heading == _HEADING else None

    def _write(self, name: str, tags: Iterable[str]) -> None:
        file = self._scratch() / f"tags-{os.urandom(4).hex()}"
        file.write_text("\n".join([_HEADING, *sorted(tags)]), "ascii")
        self.push_file(file, name)

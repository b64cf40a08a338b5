"""Stop a run that hangs, before its timeout. Whoever sets the limits answers for them: this only keeps the time."""

import time
from dataclasses import dataclass, field
from math import inf
from pathlib import Path

from torchrepro.results.exits import is_at_exit

_EVERY = 0.25  # Seconds between two looks at the log.
_MAX_LINE = 2**12


@dataclass(frozen=True)
class Patience:
    """How many seconds a run may take in all, and how many its process may take to exit once the tests have ended."""

    run: float = inf
    exit: float = inf


@dataclass
class HangWatch:
    """Follows the log of one run. Its clock starts at the first call of `gives_up`."""

    patience: Patience = field(default_factory=Patience)
    longest_exit: float = 0.0
    gave_up_at_exit: bool = False
    has_given_up: bool = False
    _started: float | None = None
    _looked: float = -inf
    _at_exit_since: float | None = None
    _offset: int = 0

    def gives_up(self, log: Path) -> bool:
        now = time.monotonic()
        self._started = self._started or now
        if now - self._looked >= _EVERY:
            self._looked = now
            self._follow(log, now)
        exiting = now - (self._at_exit_since or now)
        self.longest_exit = max(self.longest_exit, exiting)
        self.gave_up_at_exit = exiting > self.patience.exit
        self.has_given_up = self.gave_up_at_exit or now - self._started > self.patience.run
        return self.has_given_up

    def _follow(self, log: Path, now: float) -> None:
        with log.open("rb") as file:
            file.seek(self._offset)
            new = file.read()
        # An unfinished line is read again. It counts at once, since a test's name has no newline while it runs.
        unfinished = new.rpartition(b"\n")[2]
        self._offset += len(new) - (len(unfinished) if len(unfinished) < _MAX_LINE else 0)
        text = new.decode(errors="replace")
        if not is_at_exit(text, was_at_exit=self._at_exit_since is not None):
            self._at_exit_since = None
        elif self._at_exit_since is None or (is_at_exit(text) and new != unfinished):
            self._at_exit_since = now

"""The interface through which the layers below the terminal tell the user what is happening."""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from torchrepro.model.record import StepRecord
from torchrepro.util.process import Output
from torchrepro.util.text import first_line

_NINJA = re.compile(r" *\[([0-9]{1,9})/([0-9]{1,9})\] ")  # pip indents what a build prints.
_PACE_SECONDS = 600


def job_title(platform: str, category: str, sha: str, torch: str = "") -> str:
    """Name a job for the user. The platform is left out where it has the category's name, as cpu does."""
    if torch:
        return f"{category} on torch {first_line(torch)}"
    return f"{category}{'' if platform == category else f' on {platform}'} at {sha[:12]}"


class Progress:
    """Receives progress and shows none of it. The terminal overrides its methods."""

    side_by_side = False

    def say(self, message: str) -> None:
        pass

    def warn(self, message: str) -> None:
        pass

    def announce(self, message: str) -> None:
        """Show good news."""

    def pin(self, text: str) -> None:
        """Keep a line about the current work in view, in place of the last one, on a screen that can."""

    @contextmanager
    def step(self, step: StepRecord, number: int, total: int) -> Iterator[Output | None]:
        """Show a step for as long as it runs, and yield where its output goes."""
        yield None

    def step_ended(self, step: StepRecord, number: int, total: int) -> None:
        pass


class NinjaProgress:
    """Tracks how far a compile is, from ninja's lines such as `[123/4567] Building CXX object`."""

    def __init__(self) -> None:
        self.done = self.total = 0
        self._recent: deque[tuple[float, int]] = deque()

    def read(self, line: str, now: float) -> bool:
        """Take in one line of output, and return whether it was a progress line."""
        found = _NINJA.match(line)
        if not (found and int(found[1]) <= int(found[2])):
            return False
        # Another ninja has started. The total alone also changes when ninja finds that it can skip some work.
        if int(found[1]) < self.done or self.done == self.total:
            self._recent.clear()
        self.done, self.total = int(found[1]), int(found[2])
        self._recent.append((now, self.done))
        while len(self._recent) > 2 and now - self._recent[1][0] > _PACE_SECONDS:
            self._recent.popleft()
        return True

    def seconds_left(self, now: float) -> float | None:
        """Estimate the time left, or return None until there is a pace.

        It uses the recent pace, since cached files go far quicker than the others.
        """
        if not self._recent or self.done == self.total:
            return None
        since, done_then = self._recent[0]
        if self.done == done_then or now - since < 1:
            return None
        return (self.total - self.done) * (now - since) / (self.done - done_then)

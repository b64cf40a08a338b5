"""How the layers below the terminal tell the user what is happening."""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from torchrepro.model.record import StepRecord
from torchrepro.util.process import Output

_NINJA = re.compile(r" *\[([0-9]{1,9})/([0-9]{1,9})\] ")  # pip indents what a build prints.
_PACE_SECONDS = 600


def job_title(platform: str, category: str, sha: str) -> str:
    """A platform and a category can have one name, as cpu does."""
    return f"{category}{'' if platform == category else f' on {platform}'} at {sha[:12]}"


class Progress:
    """Says nothing. The terminal overrides it."""

    side_by_side = False

    def say(self, message: str) -> None:
        pass

    def warn(self, message: str) -> None:
        pass

    def announce(self, message: str) -> None:
        """Good news."""

    def pin(self, text: str) -> None:
        """What is going on now, for a screen that can keep it in view. It replaces the last."""

    @contextmanager
    def step(self, step: StepRecord, number: int, total: int) -> Iterator[Output | None]:
        """Lasts as long as the step runs, and yields where its output goes."""
        yield None

    def step_ended(self, step: StepRecord, number: int, total: int) -> None:
        pass


class NinjaProgress:
    """How far a compile is, from ninja's lines such as `[123/4567] Building CXX object`."""

    def __init__(self) -> None:
        self.done = self.total = 0
        self._recent: deque[tuple[float, int]] = deque()

    def read(self, line: str, now: float) -> bool:
        """True if the line is one of those."""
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
        """At the recent pace, since cached files go far quicker than the others. None until there is a pace."""
        if not self._recent or self.done == self.total:
            return None
        since, done_then = self._recent[0]
        if self.done == done_then or now - since < 1:
            return None
        return (self.total - self.done) * (now - since) / (self.done - done_then)

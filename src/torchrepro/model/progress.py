"""How the layers below the terminal tell the user what is happening."""

from collections.abc import Iterator
from contextlib import contextmanager

from torchrepro.model.record import StepRecord
from torchrepro.util.process import Output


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

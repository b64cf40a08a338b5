"""Errors that say whose problem it is, and how a run can conclude, with the exit code of each."""

import signal
from collections.abc import Iterable
from enum import StrEnum


class Conclusion(StrEnum):
    """How a run ended. They are listed from least to most severe, and several add up to the most severe."""

    SUCCESS = "success"
    SKIPPED = "skipped"
    FAILURE = "failure"
    ERROR = "error"
    CANCELLED = "cancelled"
    RUNNING = "running"


EXIT_CODES = {
    Conclusion.SUCCESS: 0,
    Conclusion.FAILURE: 1,
    Conclusion.ERROR: 3,
    Conclusion.RUNNING: 3,
    Conclusion.SKIPPED: 4,
    Conclusion.CANCELLED: 128 + signal.SIGINT,
}


def worst(conclusions: Iterable[Conclusion]) -> Conclusion:
    return max(conclusions, key=list(Conclusion).index, default=Conclusion.SKIPPED)


class TorchreproError(Exception):
    """An error that is shown without a traceback. It gives the cause, and the fix if one is known."""

    exit_code: int

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(f"{cause}\n{fix}".strip())
        self.cause = cause
        self.fix = fix


class UsageError(TorchreproError):
    """The request or the config is wrong."""

    exit_code = 2


class InfraError(TorchreproError):
    """The engine, a device, the disk or the network is at fault."""

    exit_code = 3


class Cancelled(KeyboardInterrupt):
    """A signal asked us to stop. Like Ctrl-C, it passes through `except Exception`."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"Cancelled by {signal.Signals(signal_number).name}.")
        self.exit_code = 128 + signal_number


def suggest(word: str, known: Iterable[str]) -> str:
    """Word the fix for a misspelt name: the nearest known one, and all of them when they are few."""
    import difflib

    names = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.5)
    guess = f"Did you mean '{nearest[0]}'? " if nearest else ""
    choices = f"Choose from: {', '.join(names)}." if 0 < len(names) <= 20 else ""
    return (guess + choices).strip()

"""Turn INT, TERM and HUP into one exception, so that clean-up runs once and undisturbed."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torchrepro.util.errors import Cancelled

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


@dataclass
class _State:
    received: int | None = None
    deferred: bool = False
    shields: int = 0


_state = _State()


def _on_signal(number: int, _frame: object) -> None:
    if _state.received is not None:
        return
    _state.received = number
    if not _state.shields:
        raise Cancelled(number)
    _state.deferred = True


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def cancellable() -> Iterator[None]:
    """Raise Cancelled inside the block at the first signal. Later signals are ignored."""
    if not _in_main_thread():
        yield
        return
    # nohup ignores HUP on purpose.
    wanted = [n for n in _SIGNALS if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, _on_signal) for number in wanted}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        _state.received, _state.deferred = None, False


@contextmanager
def shielded() -> Iterator[None]:
    """Hold a signal back until the block ends."""
    if not _in_main_thread():
        yield
        return
    _state.shields += 1
    try:
        yield
    finally:
        _state.shields -= 1
        if _state.deferred and not _state.shields:
            _state.deferred = False
            raise_if_cancelled()


@contextmanager
def passed_on() -> Iterator[None]:
    """Keep signals from raising inside the block, which checks `received` and tells another process to stop."""
    with shielded():
        try:
            yield
        finally:
            _state.deferred = False


def raise_if_cancelled() -> None:
    """Raise Cancelled if a signal has come. Worker threads call this, as no signal handler interrupts them."""
    if _state.received is not None:
        raise Cancelled(_state.received)


def received() -> int | None:
    """Return the number of the signal that has come, if any."""
    return _state.received

"""The signals that end a job, and a way to put them off until its work is saved."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator


def ending_signals() -> list[signal.Signals]:
    """Under `nohup` a hang-up is ignored, and stays so."""
    hang_up = getattr(signal, "SIGHUP", None)
    return [
        signal.SIGINT,
        signal.SIGTERM,
        *([hang_up] if hang_up and signal.getsignal(hang_up) != signal.SIG_IGN else []),
    ]


@contextlib.contextmanager
def handling_endings(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Only the main thread can handle signals."""
    numbers = ending_signals() if threading.current_thread() is threading.main_thread() else []
    previous = {}
    try:
        for number in numbers:
            if signal.getsignal(number) is not None:  # A handler that Python did not set could not be put back.
                previous[number] = signal.signal(number, handler)
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, before)


@contextlib.contextmanager
def holding_endings() -> Iterator[None]:
    """For work that must not stop half way. The signals that come meanwhile take effect after it."""
    caught: list[int] = []
    try:
        with handling_endings(lambda number, frame: caught.append(number)):
            yield
    finally:
        for number in caught:
            signal.raise_signal(number)


class Postponed:
    """A handler that only notes the first signal. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.number, self._time = 0, 0.0

    def __call__(self, number: int, frame: object) -> None:
        if self.number == number == signal.SIGINT and time.monotonic() - self._time > 1:
            raise KeyboardInterrupt
        self.number, self._time = self.number or number, self._time or time.monotonic()

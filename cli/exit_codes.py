"""How a command ends: its exit codes, and the signals that stop it."""

from __future__ import annotations

import signal
import sys
from typing import NamedTuple

from tfl.graphio.signals import ending_signals

FAILED, CHECK_FAILED, BROKEN_PIPE = 1, 3, 141
_interruption = 128 + signal.SIGINT
_RETRY_SECONDS = 0.01  # Long enough for a destructor to end.


class Ending(NamedTuple):
    code: int
    message: str | None = None  # For standard error. Any but None means that the command broke off.


class _Terminated(SystemExit):
    pass


def interrupted() -> Ending:
    """A library may report any signal as Ctrl-C, so the code is that of the one which came."""
    return Ending(_interruption, "")


def exit_on_signals() -> None:
    """They raise an exception. Python drops one that meets a destructor, so the signal is sent again."""

    def terminate(number: int, frame: object) -> None:
        global _interruption
        _interruption = 128 + number
        raise _Terminated(128 + number)

    def on_dropped(dropped: sys.UnraisableHookArgs) -> None:
        if number := {_Terminated: signal.SIGTERM, KeyboardInterrupt: signal.SIGINT}.get(dropped.exc_type):
            _send_soon(number)
        else:
            sys.__unraisablehook__(dropped)

    for number in ending_signals():
        if number != signal.SIGINT:
            signal.signal(number, terminate)
    sys.unraisablehook = on_dropped


def _send_soon(number: signal.Signals) -> None:
    import _thread
    import threading

    def send() -> None:
        if sys.platform == "win32":
            _thread.interrupt_main(number)
        else:  # A real signal also ends a wait for input.
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    timer = threading.Timer(_RETRY_SECONDS, send)
    timer.daemon = True
    timer.start()

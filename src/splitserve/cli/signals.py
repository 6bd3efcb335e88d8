"""What Ctrl-C and SIGTERM do.

Before there are workers, they end the process at once. After, the first asks for a clean stop, and
a later one ends it at once, leaving the workers to notice that their parent is gone.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(BaseException):
    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def on_every_signal(handle: Callable[[int, object], object]) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, handle)


def exit_at_once(status: int | None = None) -> None:
    """By default, with the status that a shell gives to death by that signal."""
    on_every_signal(lambda got, _: os._exit(128 + got if status is None else status))


def on_first_signal(stop: Callable[[int], object]) -> None:
    def handle(number: int, frame: object) -> None:
        exit_at_once()
        stop(number)

    on_every_signal(handle)


def interrupt(signal_number: int) -> NoReturn:
    raise Interrupted(signal_number)


def leave(status: int) -> NoReturn:
    """Exit now. Python's own shutdown would wait for, or trip over, a thread still loading."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, AttributeError):  # a closed pipe, or no stream at all
            stream.flush()
    os._exit(status)

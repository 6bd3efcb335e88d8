"""Blocking work that must not keep a process from ending."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(call: Callable[[], T], name: str) -> Future[T]:
    """On a thread that can be abandoned, which an executor's can't."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:  # such as a panic in Rust, or the waiter would hang
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future

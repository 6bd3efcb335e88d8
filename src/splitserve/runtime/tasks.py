"""Background tasks whose failures are reported, and cancellation that can't hang."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

logger = logging.getLogger("splitserve")

_RETRY_S = 0.1
_GIVE_UP_S = 10.0


class BackgroundTasks:
    """Tasks that nobody awaits. An exception in one is logged, and `on_failure` gets its cause."""

    def __init__(self, on_failure: Callable[[str], object] = lambda _: None) -> None:
        self._on_failure = on_failure
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None], doing: str) -> asyncio.Task[None]:
        """`doing` completes "an internal error while"."""
        task = asyncio.create_task(work, name=doing)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    async def close(self) -> None:
        await cancel_and_wait(*self._tasks)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            cause = f"an internal error while {task.get_name()}"
            logger.error("%s", cause, exc_info=error)
            self._on_failure(f"{cause}: {type(error).__name__}: {error}")


async def cancel_and_wait(*tasks: "asyncio.Future[Any]") -> None:
    """Cancels repeatedly: Python 3.11's `wait_for` may drop a cancellation."""
    for _ in range(round(_GIVE_UP_S / _RETRY_S)):
        running = [task for task in tasks if task.cancel()]
        if not running or not (await asyncio.wait(running, timeout=_RETRY_S))[1]:
            return
    logger.warning("leaving tasks that will not end: %s", [t for t in tasks if not t.done()])

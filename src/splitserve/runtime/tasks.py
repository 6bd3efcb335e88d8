"""Ending asyncio tasks."""

import asyncio
from typing import Any

_RETRY_S = 0.1


async def cancel_and_wait(*tasks: "asyncio.Future[Any]") -> None:
    """Insists: Python 3.11's `wait_for` drops a cancellation that comes with its result."""
    while running := [task for task in tasks if not task.done()]:
        for task in running:
            task.cancel()
        await asyncio.wait(running, timeout=_RETRY_S)

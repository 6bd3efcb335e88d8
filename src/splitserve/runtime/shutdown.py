"""Stopping in two stages. Our child processes are kept out of the first, and end when we do."""

import asyncio
import contextlib
import os
import select
import signal
from collections.abc import Awaitable, Iterator
from dataclasses import dataclass, field

from splitserve.runtime.tasks import cancel_and_wait


@dataclass(frozen=True)
class Shutdown:
    asked: asyncio.Event = field(default_factory=asyncio.Event)  # take no more work
    hurried: asyncio.Event = field(default_factory=asyncio.Event)  # wait for none either


async def unless(event: asyncio.Event, work: Awaitable[object]) -> bool:
    """Whether `work` ran to its end. If `event` comes first, it is cancelled."""
    working, waiting = asyncio.ensure_future(work), asyncio.ensure_future(event.wait())
    try:
        await asyncio.wait((working, waiting), return_when=asyncio.FIRST_COMPLETED)
    finally:
        waiting.cancel()
        # Cancel once and wait, so that its clean-up is not cut short.
        if working.cancel():
            await asyncio.wait([working], timeout=1)
            await cancel_and_wait(working)
    if working.cancelled():
        return False
    working.result()
    return True


@contextlib.contextmanager
def shielding_children() -> Iterator[None]:
    """Processes started within never get SIGTERM, nor do theirs: a signal mask is inherited.

    systemd sends it to every process of a service at once, and a drain needs the workers.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def wait_for_parent_to_go(fd: int) -> None:
    """In the child. Blocks until the parent closes its end of that pipe or socket, or dies."""
    parent, hang_up = os.getppid(), select.poll()
    hang_up.register(fd, select.POLLRDHUP)
    # A process that the parent forked may hold it open, so watch the parent too.
    while os.getppid() == parent and not hang_up.poll(1000):
        pass

import asyncio
import contextlib

from splitserve.runtime.tasks import cancel_and_wait


async def test_a_task_that_drops_a_cancellation_still_ends():
    async def deaf_once():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(60)
        await asyncio.sleep(60)

    task = asyncio.create_task(deaf_once())
    await asyncio.sleep(0)
    await cancel_and_wait(task)
    assert task.cancelled()

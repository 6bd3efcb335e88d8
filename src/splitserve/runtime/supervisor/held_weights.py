"""Keeps the ranks' packed weights open, so that a replacement can map them at once."""

import asyncio
from concurrent.futures import Future
from functools import partial

from splitserve.models.loader.threads import in_background
from splitserve.transport.net.shared_files import SharedFile, fetch


class HeldWeights:
    def __init__(self, token: str) -> None:
        self._token = token
        self._fetches: dict[str, Future[SharedFile]] = {}

    async def hold(self, name: str) -> None:
        """Has no effect if they are on another machine, or their rank has died."""
        if name not in self._fetches:
            self._fetches[name] = in_background(partial(fetch, name, self._token), "weights")
        try:
            await asyncio.wrap_future(self._fetches[name])
        except OSError:
            self._fetches.pop(name, None)

    def close(self) -> None:
        while self._fetches:
            self._fetches.popitem()[1].add_done_callback(_release)


def _release(fetched: Future[SharedFile]) -> None:
    if fetched.exception() is None:
        fetched.result().close()

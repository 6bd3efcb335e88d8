"""Admission control: counts open requests and their bytes, and refuses new ones while draining."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from splitserve.errors import OverloadedError
from splitserve.server.http.errors import RefusalError, error_response

MAX_HELD_BODY_BYTES = 512 << 20
# A body this small is admitted anyway, so that a few large ones can't shut everybody out.
SMALL_BODY_BYTES = 64 << 10


class Admission:
    def __init__(self) -> None:
        self.open_requests = 0
        self._is_closed = False
        self._held_bytes = 0
        self._emptied = asyncio.Event()

    def close(self) -> None:
        """Refuses new requests. One whose headers have arrived counts as open, and goes on."""
        self._is_closed = True

    def check_open(self) -> None:
        if self._is_closed:
            raise stopping_error()

    async def emptied(self) -> None:
        while self.open_requests:
            self._emptied.clear()
            await self._emptied.wait()

    def middleware(self, app: ASGIApp, paths: frozenset[str]) -> ASGIApp:
        """`app`, with each POST to one of `paths` counted or refused."""

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["method"] != "POST" or scope["path"] not in paths:
                await app(scope, receive, send)
            elif self._is_closed:
                await error_response(stopping_error())(scope, receive, send)
            else:
                await self._admit(app, scope, receive, send)

        return guarded

    async def _admit(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        size_bytes = 0

        async def receive_and_count() -> Message:
            nonlocal size_bytes
            message = await receive()
            if more_bytes := len(message.get("body", b"")):
                size_bytes += more_bytes
                self._held_bytes += more_bytes
                if self._held_bytes > MAX_HELD_BODY_BYTES and size_bytes > SMALL_BODY_BYTES:
                    raise OverloadedError(
                        f"the bodies of open requests are over {MAX_HELD_BODY_BYTES >> 20} MiB "
                        "in all; try again later"
                    )
            return message

        self.open_requests += 1
        try:
            await app(scope, receive_and_count, send)
        finally:
            self._held_bytes -= size_bytes
            self.open_requests -= 1
            if not self.open_requests:
                self._emptied.set()


def stopping_error() -> RefusalError:
    message = "the server is stopping, and takes no new requests; send this one to another"
    return RefusalError(503, message, code="stopping", headers={"Retry-After": "1"})

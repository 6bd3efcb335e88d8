"""`/health` and `/live` for an instance, which has no other HTTP."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable
from http import HTTPStatus

import msgspec

from splitserve.server.listener import listen, url_of
from splitserve.spec.errors import ConfigError

_log = logging.getLogger("splitserve")

MAX_HEAD_BYTES = 8192
TIMEOUT_S = 5.0

Unhealthy = Callable[[], str | None]


def listen_for_probes(host: str, port: int) -> socket.socket:
    try:
        return listen(host, port)
    except ConfigError:
        raise ConfigError(
            f"can't listen for probes on {host!r}, port {port}; check --node-ip, and that "
            "--probe-port is a free port"
        ) from None


async def answer_probes(listener: socket.socket, unhealthy: Unhealthy) -> asyncio.Server:
    """Replies come from the running loop, so they stop if it does."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with (
            contextlib.closing(writer),
            contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError),
        ):
            async with asyncio.timeout(TIMEOUT_S):
                head = await reader.readuntil(b"\r\n\r\n")
            writer.write(_reply(head, unhealthy))

    _log.info("answering probes on %s", url_of(listener, "http"))
    return await asyncio.start_server(answer, sock=listener, limit=MAX_HEAD_BYTES)


def _reply(head: bytes, unhealthy: Unhealthy) -> bytes:
    method, _, rest = head.partition(b" ")
    path = rest.partition(b" ")[0].partition(b"?")[0]
    status, trouble = HTTPStatus.OK, None
    if method not in (b"GET", b"HEAD") or path not in (b"/health", b"/live"):
        status, trouble = HTTPStatus.NOT_FOUND, "an instance answers only GET /health and GET /live"
    elif path == b"/health" and (trouble := unhealthy()):
        status = HTTPStatus.SERVICE_UNAVAILABLE
    body = msgspec.json.encode({"error": {"message": trouble}} if trouble else {"status": "ok"})
    headers = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return headers.encode() + (b"" if method == b"HEAD" else body)

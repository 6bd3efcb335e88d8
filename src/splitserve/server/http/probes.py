"""`/health` and `/live` for an instance, which has no other HTTP."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable
from http import HTTPStatus

import msgspec

from splitserve.errors import ConfigError
from splitserve.server.http.access import AccessPolicy
from splitserve.server.http.listener import listen, url_of
from splitserve.server.settings import Allowed

_log = logging.getLogger("splitserve")

MAX_HEAD_BYTES = 8192
TIMEOUT_S = 5.0
# Few, since this process needs files to start ranks again.
MAX_CONNECTIONS = 16

Unhealthy = Callable[[], str | None]


def listen_for_probes(host: str, port: int) -> socket.socket:
    try:
        return listen(host, port)
    except ConfigError:
        raise ConfigError(
            f"can't listen for probes on {host!r}, port {port}; check --node-ip, and that "
            "--probe-port is a free port"
        ) from None


async def answer_probes(
    listener: socket.socket, unhealthy: Unhealthy, allowed: Allowed
) -> asyncio.Server:
    """Replies come from the running loop, so they stop if it does."""
    access = AccessPolicy.of(listener, allowed, has_key=False)
    waiting: dict[asyncio.StreamWriter, None] = {}  # the oldest first

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        waiting[writer] = None
        if len(waiting) > MAX_CONNECTIONS:
            oldest = next(iter(waiting))
            del waiting[oldest]
            oldest.close()
        try:
            with contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError):
                async with asyncio.timeout(TIMEOUT_S):
                    head = await reader.readuntil(b"\r\n\r\n")
                if writer in waiting:
                    writer.write(_reply(head, unhealthy, access))
        finally:
            waiting.pop(writer, None)
            writer.close()

    _log.info("answering probes on %s", url_of(listener, "http"))
    return await asyncio.start_server(answer, sock=listener, limit=MAX_HEAD_BYTES)


def _reply(head: bytes, unhealthy: Unhealthy, access: AccessPolicy) -> bytes:
    method, _, rest = head.partition(b" ")
    path = rest.partition(b" ")[0].partition(b"?")[0]
    lines = (line.partition(b":") for line in head.split(b"\r\n")[1:])
    status, trouble = HTTPStatus.OK, None
    if refusal := access.refusal((name.lower(), value) for name, _, value in lines):
        status, trouble = HTTPStatus.FORBIDDEN, str(refusal)
    elif method not in (b"GET", b"HEAD") or path not in (b"/health", b"/live"):
        status, trouble = HTTPStatus.NOT_FOUND, "an instance answers only GET /health and GET /live"
    elif path == b"/health" and (trouble := unhealthy()):
        status = HTTPStatus.SERVICE_UNAVAILABLE
    cors = "" if refusal else "Access-Control-Allow-Origin: *\r\n"  # foreign ones were refused
    body = msgspec.json.encode({"error": {"message": trouble}} if trouble else {"status": "ok"})
    headers = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: application/json\r\n"
        f"{cors}Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return headers.encode() + (b"" if method == b"HEAD" else body)

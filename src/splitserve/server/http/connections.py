"""What a client's connection may cost. uvicorn bounds neither a head nor a client's slowness.

    accepted -> (TLS handshake ->) awaiting a head -> replying -> idle -> awaiting a head -> ...

A body is read while replying, within `body.py`'s limits. If the reply comes first, what is left of
the body counts against the time for the next head.
"""

import asyncio
import logging
import resource
import socket
import ssl
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from splitserve.server.http.admission import stopping_error
from splitserve.server.http.errors import RefusalError, error_json

_log = logging.getLogger("splitserve")

MAX_HEAD_BYTES = 64 << 10
MAX_PIPELINED = 16
HEAD_TIMEOUT_S = 30
# Longer than clients and load balancers keep an idle connection, so that they close it first.
IDLE_TIMEOUT_S = 75
UNREAD_TIMEOUT_S = 60
MIN_CONNECTIONS = 16
# Files that clients never get: for the process itself, and for each rank its pipes, sockets and
# weights, with as many again for the time in which it is being replaced.
_OWN_FILES = 48
_FILES_PER_RANK = 10
_MOST_REFUSING = 4  # connections over the limit that are being told so
_TICK_S = 1.0


class Connections:
    """All of one server's. Time is counted in `watch`'s wakings, so our own pause convicts none."""

    def __init__(self) -> None:
        self.open: set[Connection] = set()
        self.quiet: dict[Connection, None] = {}  # with no reply under way, the longest so first
        self.refusing: dict[Connection, None] = {}  # the oldest first
        self.reserve_files(0)

    def reserve_files(self, ranks: int) -> None:
        """Leave enough of the limit on open files to reach this many ranks, and to replace them."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        reserved = max(limit // 16, _OWN_FILES + _FILES_PER_RANK * ranks)
        self.most = max(MIN_CONNECTIONS, limit - reserved)
        while len(self.open) > self.most and self._drop_quietest():
            pass

    def admit(self, connection: "Connection") -> None:
        if len(self.open) < self.most or self._drop_quietest():
            self.quiet[connection] = None
        else:
            self.refusing[connection] = None
            if len(self.refusing) > _MOST_REFUSING:
                next(iter(self.refusing)).abort()
        self.open.add(connection)

    async def watch(self) -> None:
        """Until it is cancelled."""
        while True:
            await asyncio.sleep(_TICK_S)
            for connection in list(self.open):
                connection.tick(_TICK_S)

    async def flushed(self) -> None:
        """Returns once the system has taken every reply's last byte."""
        while any(connection.unsent_bytes for connection in self.open):
            await asyncio.sleep(0.02)

    def refuse_unread_requests(self) -> None:
        for connection in list(self.open):
            if connection.awaits_body:
                connection.refuse(stopping_error())

    def abort(self) -> None:
        for connection in list(self.open):
            connection.abort()

    def _drop_quietest(self) -> bool:
        oldest = next((each for each in self.quiet if not each.unsent_bytes), None)
        if oldest is not None:
            oldest.abort()
        return oldest is not None


class Connection(HttpToolsProtocol):
    def __init__(self, connections: Connections, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._all = connections
        self._unanswered: list[RequestResponseCycle] = []
        self._head_bytes = 0  # read since the last byte of a head or a body; trailers count too
        self._patience_s: float = HEAD_TIMEOUT_S  # what is left; it runs only while quiet
        self._is_idle = False
        self._is_in_head = False
        self._is_deaf = False
        self._opening: asyncio.Task[object] | None = None
        self._plain_head = b""  # of a request that offered an upgrade, to be parsed again
        self._unread_s = 0.0
        self._unsent_before = 0

    def take(self, accepted: socket.socket, tls: ssl.SSLContext | None) -> None:
        """It counts from now, since it holds a file throughout a handshake that may never end."""

        def opened(task: asyncio.Task[object]) -> None:
            if task.cancelled() or task.exception():
                accepted.close()
                self._forget()

        self._opening = asyncio.create_task(
            self.loop.connect_accepted_socket(lambda: self, accepted, ssl=tls)
        )
        self._opening.add_done_callback(opened)
        self._all.admit(self)

    @property
    def unsent_bytes(self) -> int:
        return 0 if self._opening else self.transport.get_write_buffer_size()

    @property
    def awaits_body(self) -> bool:
        return any(each.more_body and not each.response_started for each in self._unanswered[:1])

    def tick(self, seconds: float) -> None:
        unsent = self.unsent_bytes
        self._unread_s = self._unread_s + seconds if unsent and unsent >= self._unsent_before else 0
        self._unsent_before = unsent
        if self._unread_s > UNREAD_TIMEOUT_S:
            _log.warning("dropping a client that has read nothing for %g s", UNREAD_TIMEOUT_S)
            self.abort()
        elif not (self._unanswered or unsent):
            self._patience_s -= seconds
            if self._patience_s >= 0:
                return
            if self._opening:
                self.abort()
            elif self._is_in_head:
                message = f"the request's head did not arrive within {HEAD_TIMEOUT_S:g} s"
                self.refuse(RefusalError(408, message))
            else:
                self.transport.close()

    def refuse(self, error: RefusalError) -> None:
        """Answer what the app will never see, unless that would break into a reply. Then close."""
        if not self.transport.is_closing() and (not self._unanswered or self.awaits_body):
            body, status = error_json(error), HTTPStatus(error.status)
            self.transport.write(
                b"HTTP/1.1 %d %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n"
                b"connection: close\r\n\r\n%b" % (status, status.phrase.encode(), len(body), body)
            )
        self._hang_up()
        self.transport.close()

    def abort(self) -> None:
        self._hang_up()
        self._forget()
        if self._opening:
            self._opening.cancel()
        else:
            self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._opening = None
        if self._is_deaf:
            transport.abort()
        elif self in self._all.refusing:
            message = f"{self._all.most} connections are in use; try again, or raise `ulimit -Hn`"
            self.refuse(RefusalError(503, message, code="unavailable"))

    def connection_lost(self, exc: Exception | None) -> None:
        self._hang_up()
        self._forget()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_idle:
            self._is_idle, self._patience_s = False, HEAD_TIMEOUT_S
        # In slices, since the parser keeps all that it is given of a head.
        while data and not self._is_deaf:
            if not (room := MAX_HEAD_BYTES - self._head_bytes):
                message = f"the request's line and headers are over {MAX_HEAD_BYTES >> 10} KiB"
                self.refuse(RefusalError(431, message))
                return
            part, data = data[:room], data[room:]
            self._head_bytes += len(part)
            try:
                self.parser.feed_data(part)
            except httptools.HttpParserUpgrade as upgrade:
                # The parser skips the body of a request that offers an upgrade, such as curl's to
                # HTTP/2. We decline, and so a fresh one reads the request without the offer.
                data = self._plain_head + part[upgrade.args[0] :] + data
                self._plain_head = b""
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's
            except httptools.HttpParserError:
                if not self._is_deaf:
                    self.refuse(RefusalError(400, "the request is not valid HTTP/1.1"))

    def on_message_begin(self) -> None:
        self._is_in_head = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._is_in_head, self._is_idle, self._head_bytes = False, False, 0
        if self.parser.should_upgrade() and b"upgrade" in dict(self.headers):
            version = self.parser.get_http_version().encode()
            lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
            lines += [b"%b:%b" % header for header in self.headers if header[0] != b"upgrade"]
            self._plain_head = b"\r\n".join(lines) + b"\r\n\r\n"
            return
        if len(self._unanswered) >= MAX_PIPELINED:
            # The connection ends after the last that we took, and the client sends the rest again.
            self._is_deaf, self.cycle.keep_alive = True, False
        if not self._is_deaf:
            super().on_headers_complete()
            self._unanswered.append(self.cycle)
            self._all.quiet.pop(self, None)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if not self._is_deaf:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not (self._is_deaf or self._plain_head):
            super().on_message_complete()
            if not self._unanswered:
                self._rest()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        del self._unanswered[:1]
        if not self._unanswered and self in self._all.open:
            self._all.quiet[self] = None
            self._rest()

    def timeout_keep_alive_handler(self) -> None:
        """uvicorn's timer ends for good at any stray byte, so `tick` does its job."""

    def resume_writing(self) -> None:
        self._unread_s = 0.0
        super().resume_writing()

    def _rest(self) -> None:
        self._is_idle, self._patience_s = True, IDLE_TIMEOUT_S

    def _hang_up(self) -> None:
        """Tell every request. uvicorn tells only the last to come, which may not be running."""
        self._is_deaf = True
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()
        self._unanswered.clear()

    def _forget(self) -> None:
        self._all.open.discard(self)
        self._all.refusing.pop(self, None)
        self._all.quiet.pop(self, None)

"""The load generator's HTTP client: one request for each connection, and the time of each read.

connected -> `send` -> each read goes to a `BodyReader` -> complete | the reader is done | failed

A general client costs many times more for each token, on cores that the server may need.
"""

import asyncio
import os
import re
import socket
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import quote, urlsplit

import httptools
import msgspec

from splitserve.errors import ConfigError, PeerError

MAX_BODY_BYTES = 1 << 24  # of a reply that is not streamed, or of one event
_CONNECT_TIMEOUT_S = 10.0
_MESSAGE_CHARS = 200


class HTTPStatusError(PeerError):
    """The server answered with a status other than 200."""

    def __init__(self, status: int, body: bytes) -> None:
        self.status, self.body = status, body
        super().__init__(f"HTTP {status}: {error_message(body)}".removesuffix(": "))


class ServerTimeoutError(PeerError):
    """The server took too long."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    host: str
    port: int
    root: str
    tls: ssl.SSLContext | None
    headers: str = field(repr=False)  # holds the key

    @classmethod
    def parse(cls, url: str, api_key: str | None = None) -> Self:
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        except ValueError:
            host = ""
        if not re.fullmatch(r"[\w.:%-]+", host) or parts.scheme not in ("http", "https"):
            raise ConfigError(f"--url is like http://127.0.0.1:8000, not {url!r}")
        if parts.username is not None or parts.query:
            raise ConfigError("--url takes no user name or query; give a key with --api-key")
        if api_key is not None and not re.fullmatch(r"[ -~]+", api_key):
            raise ConfigError("the API key is empty, or has a character that is not plain ASCII")
        root = re.sub(r"/v1(/completions|/chat/completions|/models)?$", "", parts.path.rstrip("/"))
        authority = (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
        headers = f"Host: {authority}\r\nUser-Agent: splitserve-bench\r\nConnection: close\r\n"
        headers += f"Authorization: Bearer {api_key}\r\n" if api_key else ""
        tls = ssl.create_default_context() if parts.scheme == "https" else None
        root, port = quote(root, "/%:@", errors="replace"), port or (443 if tls else 80)
        return cls(f"{parts.scheme}://{authority}{root}", host, port, root, tls, headers)

    def request(self, path: str, body: object = None) -> bytes:
        """A POST of `body` as JSON, or a GET if there is no body."""
        head = f"{self.root}{path} HTTP/1.1\r\n{self.headers}"
        if body is None:
            return f"GET {head}\r\n".encode()
        data = msgspec.json.encode(body)
        head += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n"
        return f"POST {head}\r\n".encode() + data

    async def connect(self, timeout_s: float) -> "ClientConnection":
        """`timeout_s` also bounds each later wait for progress."""
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(min(timeout_s, _CONNECT_TIMEOUT_S)):
                _, connection = await loop.create_connection(
                    lambda: ClientConnection(timeout_s), self.host, self.port, ssl=self.tls
                )
        except TimeoutError:
            raise ServerTimeoutError("can't connect: timed out") from None
        except ssl.SSLCertVerificationError as error:
            raise PeerError(
                f"can't connect: {error.verify_message}; SSL_CERT_FILE names certificates to trust"
            ) from None
        except OSError as error:
            is_plain = error.errno and not isinstance(error, ssl.SSLError | socket.gaierror)
            cause = os.strerror(error.errno or 0) if is_plain else error.strerror or repr(error)
            raise PeerError(f"can't connect: {cause}") from None
        return connection


# Takes part of the body and when it came. Returns whether that was progress, or None if it has
# all that it needs. It may raise `PeerError`.
BodyReader = Callable[[bytes, float], bool | None]


class ClientConnection(asyncio.Protocol):
    """The `on_` methods are the parser's callbacks."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[PeerError | None] = self._loop.create_future()
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._reader: BodyReader | None = None
        self._body = bytearray()
        self._status = 0
        self._head_bytes = 0
        self._has_length = False
        self._read_at = self._progressed_at = 0.0

    async def send(self, request: bytes, reader: BodyReader | None = None) -> bytes:
        """Returns the body, unless a reader took it. Raises `PeerError`."""
        self._reader, self._progressed_at = reader, time.perf_counter()
        if not self._ended.done():
            self._transport.write(request)
        try:
            # Check on waking, since resetting a timer for every token would be slow.
            while not self._ended.done():
                left_s = self._progressed_at + self._timeout_s - time.perf_counter()
                if left_s <= 0:
                    raise ServerTimeoutError(f"no token for {self._timeout_s:g} s (--timeout)")
                await asyncio.wait([self._ended], timeout=left_s)
        finally:
            self.close()
        if self._status not in (0, 200):
            raise HTTPStatusError(self._status, bytes(self._body))
        if error := self._ended.result():
            raise error
        return bytes(self._body)

    def close(self) -> None:
        self._transport.abort()
        self._parser = self._reader = None  # the parser points back here

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.Transport = transport  # type: ignore[assignment]

    def connection_lost(self, error: Exception | None) -> None:
        is_whole = self._status and not self._has_length and error is None
        self._end(None if is_whole else PeerError("the server closed the connection early"))

    def data_received(self, data: bytes) -> None:
        self._read_at = time.perf_counter()
        if self._parser is None or self._ended.done():
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._end(PeerError("the reply is not HTTP"))
        if not self._status:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_BODY_BYTES:
                self._end(PeerError("the reply's headers never end"))

    def on_header(self, name: bytes, value: bytes) -> None:
        self._has_length |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        status = self._parser.get_status_code()
        self._status = status if status >= 200 else 0

    def on_body(self, data: bytes) -> None:
        if self._ended.done():
            return
        if self._reader is None or self._status != 200:
            self._body += data
            if len(self._body) > MAX_BODY_BYTES:
                self._end(PeerError(f"the reply is over {MAX_BODY_BYTES >> 20} MiB"))
            return
        try:
            progressed = self._reader(data, self._read_at)
        except PeerError as error:
            self._end(error)
            return
        if progressed:
            self._progressed_at = self._read_at
        elif progressed is None:
            self._end(None)

    def on_message_complete(self) -> None:
        if self._status:
            self._end(None)

    def _end(self, error: PeerError | None) -> None:
        if not self._ended.done():
            self._ended.set_result(error)


def error_message(body: bytes) -> str:
    """The server's error message, as one short line that is safe to print."""
    try:
        said = msgspec.json.decode(body)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
        said = body[: 10 * _MESSAGE_CHARS].decode(errors="replace")
    for key in ("error", "detail", "message"):
        if isinstance(said, dict) and said.get(key):
            said = said[key]
    return printable(" ".join(str(said).split())[:_MESSAGE_CHARS])


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)

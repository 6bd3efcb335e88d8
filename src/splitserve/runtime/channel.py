"""One control connection: the token handshake, then typed messages in length-prefixed frames."""

import asyncio
import struct
from collections.abc import Callable
from typing import cast

import msgspec

from splitserve.spec import network as handshake
from splitserve.spec.errors import PeerError
from splitserve.spec.messages import Message
from splitserve.spec.ranks import RankMessage

AnyMessage = Message | RankMessage

# Room for a pipeline's activations. Only a peer that has proved the token can send a frame at all.
MAX_FRAME_BYTES = 1 << 30
_LENGTH = struct.Struct("<I")
_encode = msgspec.msgpack.Encoder().encode
_decode: Callable[[bytearray], AnyMessage] = msgspec.msgpack.Decoder(AnyMessage).decode


class Channel(asyncio.Protocol):
    """Messages sent before the handshake is over wait for it. `on_lost` is called once."""

    def __init__(
        self,
        token: str,
        on_message: Callable[[AnyMessage], None],
        on_lost: Callable[[str], None],
        *,
        is_caller: bool,
    ) -> None:
        self._on_message = on_message
        self._on_lost = on_lost
        self._transport: asyncio.Transport | None = None
        self._received = bytearray()
        self._unsent: list[bytes] = []
        self._closed = False
        self.is_trusted = False
        # What to read next: its size, and who takes it.
        self._expected: tuple[int, Callable[[bytearray], None]]
        if is_caller:
            self._caller = handshake.CallerHandshake(token)
            self._greeting = b""
            self._expected = (handshake.GREETING_BYTES, self._on_greeting)
        else:
            self._listener = handshake.ListenerHandshake(token)
            self._greeting = self._listener.greeting
            self._expected = (handshake.RESPONSE_BYTES, self._on_response)
        timeout_s = handshake.HANDSHAKE_TIMEOUT_S
        self._deadline = asyncio.get_running_loop().call_later(
            timeout_s, self.close, f"no handshake within {timeout_s:g} s"
        )

    def send(self, message: AnyMessage) -> None:
        payload = _encode(message)
        frame = _LENGTH.pack(len(payload)) + payload
        if self.is_trusted:
            self._write(frame)
        else:
            self._unsent.append(frame)

    def close(self, cause: str) -> None:
        if self._closed:
            return
        self._closed = True
        self._deadline.cancel()
        if self._transport:
            self._transport.abort()
        # Later, so that whoever is sending is not entered again.
        asyncio.get_running_loop().call_soon(self._on_lost, cause)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self._closed:
            self._transport.abort()
        elif self._greeting:
            self._write(self._greeting)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close("the connection closed")

    def data_received(self, data: bytes) -> None:
        self._received += data
        while not self._closed and len(self._received) >= self._expected[0]:
            size, take = self._expected
            part = self._received[:size]
            del self._received[:size]
            take(part)

    def _on_greeting(self, greeting: bytearray) -> None:
        try:
            self._write(self._caller.respond(bytes(greeting)))
        except PeerError as error:
            self.close(str(error))
        self._expected = (handshake.VERDICT_BYTES, self._on_verdict)

    def _on_verdict(self, verdict: bytearray) -> None:
        try:
            self._caller.check(bytes(verdict))
        except PeerError as error:
            self.close(str(error))
        else:
            self._trust()

    def _on_response(self, response: bytearray) -> None:
        trusted, verdict = self._listener.judge(bytes(response))
        self._write(verdict)
        if trusted:
            self._trust()
        else:
            self.close("the caller does not know the cluster token")

    def _trust(self) -> None:
        self.is_trusted = True
        self._deadline.cancel()
        self._expected = (_LENGTH.size, self._on_length)
        self._write(b"".join(self._unsent))
        self._unsent.clear()

    def _on_length(self, header: bytearray) -> None:
        [size] = _LENGTH.unpack(header)
        if size > MAX_FRAME_BYTES:
            self.close(f"a frame of {size} bytes is over the limit of {MAX_FRAME_BYTES}")
        self._expected = (size, self._on_frame)

    def _on_frame(self, frame: bytearray) -> None:
        self._expected = (_LENGTH.size, self._on_length)
        try:
            message = _decode(frame)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            self.close(f"a frame could not be read: {error}")
        else:
            self._on_message(message)

    def _write(self, data: bytes) -> None:
        if self._closed or self._transport is None or self._transport.is_closing():
            return
        if self._transport.get_write_buffer_size() > MAX_FRAME_BYTES:
            self.close("it has stopped reading")
        else:
            self._transport.write(data)

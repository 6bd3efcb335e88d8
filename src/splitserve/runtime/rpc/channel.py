"""One control connection, which carries typed messages in length-prefixed frames.

token handshake -> beyond loopback: TLS handshake -> the listener's address -> frames
"""

import asyncio
import ssl
import struct
from collections.abc import Callable
from typing import cast

import msgspec

from splitserve.config.network import Address
from splitserve.errors import PeerError
from splitserve.protocol import handshake
from splitserve.protocol.messages import Message
from splitserve.protocol.rank_messages import RankMessage
from splitserve.transport import tls

AnyMessage = Message | RankMessage

# Room for a pipeline's activations. Only a peer that has proved the token can send a frame at all.
MAX_FRAME_BYTES = 1 << 30
_LENGTH = struct.Struct("<I")
_encode = msgspec.msgpack.Encoder().encode
_decode: Callable[[bytearray], AnyMessage] = msgspec.msgpack.Decoder(AnyMessage).decode


class Channel(asyncio.Protocol):
    """Messages sent before the handshake is over wait for it. `on_lost` is called once.

    A caller that is given `listener_address` accepts no other listener over TLS.
    """

    def __init__(
        self,
        token: str,
        on_message: Callable[[AnyMessage], None],
        on_lost: Callable[[str], None],
        *,
        is_caller: bool,
        listener_address: Address | None = None,
    ) -> None:
        self._token = token
        self._is_caller = is_caller
        self._listener_address = listener_address
        self._tls: tls.TlsStream | None = None
        self._on_message = on_message
        self._on_lost = on_lost
        self._transport: asyncio.Transport | None = None
        self._received = bytearray()
        self._unsent: list[bytes] = []
        self._closed = False
        self.is_trusted = False
        # What to read next: its size, and who takes it.
        self._expected: tuple[int, Callable[[bytearray], None]]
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
        peer = transport.get_extra_info("peername")  # None if it has hung up already
        if self._closed or peer is None:
            self._transport.abort()
            return
        wants_tls = tls.is_beyond_loopback(peer[0])
        if self._is_caller:
            self._caller = handshake.CallerHandshake(self._token, wants_tls=wants_tls)
            self._expected = (handshake.GREETING_BYTES, self._on_greeting)
        else:
            self._own_address = Address(*transport.get_extra_info("sockname")[:2])
            self._listener = handshake.ListenerHandshake(self._token, wants_tls=wants_tls)
            self._expected = (handshake.RESPONSE_BYTES, self._on_response)
            self._write(self._listener.greeting)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close("the connection closed")

    def data_received(self, data: bytes) -> None:
        if self._tls:
            self._decrypt(self._tls, data)
        else:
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
            self._proceed(uses_tls=self._caller.uses_tls)

    def _on_response(self, response: bytearray) -> None:
        trusted, verdict = self._listener.judge(bytes(response))
        self._write(verdict)
        if trusted:
            self._proceed(uses_tls=self._listener.uses_tls)
        else:
            self.close("the caller does not know the cluster token")

    def _proceed(self, *, uses_tls: bool) -> None:
        if not uses_tls:
            self._trust()
            return
        # Bytes that came in the clear behind the handshake must not pass for decrypted ones.
        early = bytes(self._received)
        self._received.clear()
        self._expected = (tls.ADDRESS_BYTES, self._on_address)
        self._tls = tls.TlsStream(self._token, is_caller=self._is_caller)
        self._decrypt(self._tls, early)

    def _decrypt(self, stream: tls.TlsStream, data: bytes) -> None:
        try:
            if reply := stream.decrypt(data, self._received):
                self._write_raw(reply)
        except ssl.SSLError as error:
            self.close(tls.describe(error))
            return
        if stream.is_established and not (self._is_caller or self.is_trusted):
            self._write(tls.encode_address(self._own_address))
            self._trust()

    def _on_address(self, stated: bytearray) -> None:
        try:
            if self._listener_address:
                tls.check_address(bytes(stated), self._listener_address)
        except PeerError as error:
            self.close(str(error))
        else:
            self._trust()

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
        if not self._closed:
            self._write_raw(self._tls.encrypt(data) if self._tls else data)

    def _write_raw(self, data: bytes) -> None:
        if self._closed or self._transport is None or self._transport.is_closing():
            return
        if self._transport.get_write_buffer_size() > MAX_FRAME_BYTES:
            self.close("it has stopped reading")
        else:
            self._transport.write(data)

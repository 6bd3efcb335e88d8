"""One control connection, which carries typed messages in length-prefixed frames.

token handshake -> beyond loopback: TLS handshake -> the listener's address -> frames
"""

import asyncio
import ssl
from collections.abc import Callable, Generator
from typing import cast

import msgspec

from splitserve.config.network import Address
from splitserve.errors import PeerError
from splitserve.protocol import handshake
from splitserve.protocol.messages import Message
from splitserve.protocol.rank_messages import RankMessage
from splitserve.transport.net import tls
from splitserve.transport.net.sockets import FRAME_HEADER, decode_frame, encode_frame, frame_size

AnyMessage = Message | RankMessage

# Room for a pipeline's activations. Only a peer that has proved the token can send a frame at all.
MAX_FRAME_BYTES = 1 << 30
_DECODER: "msgspec.msgpack.Decoder[AnyMessage]" = msgspec.msgpack.Decoder(AnyMessage)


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
        self._reader: Generator[int, bytearray, None]
        self._wanted_bytes = 0
        timeout_s = handshake.HANDSHAKE_TIMEOUT_S
        self._deadline = asyncio.get_running_loop().call_later(
            timeout_s, self.close, f"no handshake within {timeout_s:g} s"
        )

    def send(self, message: AnyMessage) -> None:
        frame = encode_frame(message)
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
        self._own_address = Address(*transport.get_extra_info("sockname")[:2])
        self._reader = self._read(wants_tls=tls.is_beyond_loopback(peer[0]))
        self._wanted_bytes = next(self._reader)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close("the connection closed")

    def data_received(self, data: bytes) -> None:
        try:
            if self._tls:
                self._decrypt(self._tls, data)
            else:
                self._received += data
            while not self._closed and len(self._received) >= self._wanted_bytes:
                part = self._received[: self._wanted_bytes]
                del self._received[: self._wanted_bytes]
                self._wanted_bytes = self._reader.send(part)
        except ssl.SSLError as error:
            self.close(tls.describe(error))
        except PeerError as error:
            self.close(str(error))

    def _read(self, *, wants_tls: bool) -> Generator[int, bytearray, None]:
        """The whole conversation. It yields how many bytes it needs, and is sent them."""
        shake_hands = handshake.as_caller if self._is_caller else handshake.as_listener
        if not (yield from shake_hands(self._token, self._write, wants_tls=wants_tls)):
            self._trust()
        elif self._is_caller:
            self._start_tls()
            stated = yield tls.ADDRESS_BYTES
            if self._listener_address:
                tls.check_address(bytes(stated), self._listener_address)
            self._trust()
        else:
            self._start_tls()  # `_decrypt` trusts the caller once TLS is established
        while True:
            size = frame_size((yield FRAME_HEADER.size), MAX_FRAME_BYTES)
            self._on_message(decode_frame(_DECODER, (yield size)))

    def _start_tls(self) -> None:
        # Bytes that came in the clear behind the handshake must not pass for decrypted ones.
        early = bytes(self._received)
        self._received.clear()
        self._tls = tls.TlsStream(self._token, is_caller=self._is_caller)
        self._decrypt(self._tls, early)

    def _decrypt(self, stream: tls.TlsStream, data: bytes) -> None:
        if reply := stream.decrypt(data, self._received):
            self._write_raw(reply)
        if stream.is_established and not (self._is_caller or self.is_trusted):
            self._write(tls.encode_address(self._own_address))
            self._trust()

    def _trust(self) -> None:
        self.is_trusted = True
        self._deadline.cancel()
        self._write(b"".join(self._unsent))
        self._unsent.clear()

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

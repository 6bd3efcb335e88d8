"""What a producer gives a proxy to pass on: who has the KV, and of which prompts.

It is signed with the cluster token, so a client can't make a consumer dial an address. It carries
no time: the KV expires at the producer, by that machine's own clock.
"""

import base64
import hmac
import ipaddress

import msgspec

from splitserve.config.network import TOKEN_VARIABLE
from splitserve.errors import PeerError
from splitserve.protocol.handshake import token_mac
from splitserve.protocol.instance_info import InstanceInfo

_SIGNATURE_BYTES = 32
_MAX_CHARS = 1 << 18


class KVTicket(msgspec.Struct, frozen=True, array_like=True):
    producer: InstanceInfo  # with its fingerprint
    prompts: list[bytes]  # their hashes

    def __post_init__(self) -> None:
        host, port = self.producer.address
        ipaddress.ip_address(host)
        layout, ranks = self.producer.layout, len(self.producer.endpoints)
        if not (0 < port < 1 << 16 and min(layout.tp, layout.dp) > 0 and layout.size == ranks > 0):
            raise ValueError("the producer needs a port, and an endpoint for each rank")

    def sign(self, token: str) -> str:
        body = msgspec.msgpack.encode(self)
        return base64.urlsafe_b64encode(_signature(token, body) + body).decode()

    @classmethod
    def verify(cls, token: str, text: object) -> "KVTicket":
        try:
            if not isinstance(text, str) or len(text) > _MAX_CHARS:
                raise ValueError
            signed = base64.urlsafe_b64decode(text)
        except ValueError:
            raise PeerError("its ticket is malformed") from None
        body = signed[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signed[:_SIGNATURE_BYTES], _signature(token, body)):
            raise PeerError(
                f"its ticket is not signed with our token; set the same {TOKEN_VARIABLE} on both"
            )
        try:
            return msgspec.msgpack.decode(body, type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise PeerError("its ticket is from another version of splitserve") from None


def _signature(token: str, body: bytes) -> bytes:
    return token_mac(token, b"ticket", body)

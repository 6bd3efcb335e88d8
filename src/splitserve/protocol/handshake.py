"""How two processes prove that they share the cluster token.

    listener -> greeting:  magic, nonce
    caller   -> response:  nonce, whether it wants TLS, MAC(token, "caller", all so far)
    listener -> verdict:   whether TLS follows, MAC(token, "listener", all so far); or zeros

Each part has a fixed size, so a stranger can make us read only a few bytes. The token itself never
travels. TLS follows if either end wants it, and the MACs keep a relay from changing that.
"""

import hmac
import secrets
from collections.abc import Callable, Generator

from splitserve.config.network import TOKEN_VARIABLE
from splitserve.errors import PeerError

HANDSHAKE_TIMEOUT_S = 10.0

_NAME = b"splitserve/"
_MAGIC = _NAME + b"2"
_NONCE_BYTES = 16
_MAC_BYTES = 32
VERDICT_BYTES = 1 + _MAC_BYTES
GREETING_BYTES = len(_MAGIC) + _NONCE_BYTES
RESPONSE_BYTES = _NONCE_BYTES + VERDICT_BYTES

# One end's part. It yields how many bytes it needs, is sent them, and returns whether TLS follows.
Exchange = Generator[int, bytes | bytearray, bool]


def as_listener(token: str, send: Callable[[bytes], None], *, wants_tls: bool) -> Exchange:
    greeting = _MAGIC + secrets.token_bytes(_NONCE_BYTES)
    send(greeting)
    response = yield RESPONSE_BYTES
    transcript = greeting + response[:-_MAC_BYTES]
    if not hmac.compare_digest(response[-_MAC_BYTES:], token_mac(token, b"caller", transcript)):
        send(bytes(VERDICT_BYTES))
        raise PeerError("the caller does not know the cluster token")
    uses_tls = wants_tls or bool(response[_NONCE_BYTES])
    decision = bytes([uses_tls])
    send(decision + token_mac(token, b"listener", transcript + decision))
    return uses_tls


def as_caller(token: str, send: Callable[[bytes], None], *, wants_tls: bool) -> Exchange:
    greeting = bytes((yield GREETING_BYTES))
    if not greeting.startswith(_NAME):
        raise PeerError("it does not speak splitserve's protocol")
    if not greeting.startswith(_MAGIC):
        raise PeerError("it runs another release of splitserve; install the same version on both")
    proposal = secrets.token_bytes(_NONCE_BYTES) + bytes([wants_tls])
    transcript = greeting + proposal
    send(proposal + token_mac(token, b"caller", transcript))
    verdict = yield VERDICT_BYTES
    expected = token_mac(token, b"listener", transcript + verdict[:1])
    if not hmac.compare_digest(verdict[1:], expected):
        raise PeerError(f"the cluster token differs; set the same {TOKEN_VARIABLE} on both")
    return wants_tls or bool(verdict[0])


def tls_seed(token: str) -> bytes:
    """The private key of the cluster's certificate authority. No MAC that travels equals it."""
    return token_mac(token, b"tls authority", b"")


def token_mac(token: str, purpose: bytes, data: bytes) -> bytes:
    """`purpose` keeps a MAC that was made for one use from passing for another."""
    return hmac.digest(token.encode(errors="surrogateescape"), purpose + data, "sha256")

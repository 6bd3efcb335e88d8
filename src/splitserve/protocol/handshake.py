"""How two processes prove that they share the cluster token.

    listener -> greeting:  magic, nonce
    caller   -> response:  nonce, whether it wants TLS, MAC(token, "caller", all so far)
    listener -> verdict:   whether TLS follows, MAC(token, "listener", all so far); or zeros

Each part has a fixed size, so a stranger can make us read only a few bytes. The token itself never
travels. TLS follows if either end wants it, and the MACs keep a relay from changing that.
"""

import hmac
import secrets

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


class ListenerHandshake:
    def __init__(self, token: str, *, wants_tls: bool = False) -> None:
        self._token = token
        self.uses_tls = wants_tls
        self.greeting = _MAGIC + secrets.token_bytes(_NONCE_BYTES)

    def judge(self, response: bytes) -> tuple[bool, bytes]:
        """Whether the caller knows the token, and the verdict to send."""
        transcript = self.greeting + response[:-_MAC_BYTES]
        if not hmac.compare_digest(
            response[-_MAC_BYTES:], token_mac(self._token, b"caller", transcript)
        ):
            return False, bytes(VERDICT_BYTES)
        self.uses_tls |= bool(response[_NONCE_BYTES])
        decision = bytes([self.uses_tls])
        return True, decision + token_mac(self._token, b"listener", transcript + decision)


class CallerHandshake:
    def __init__(self, token: str, *, wants_tls: bool = False) -> None:
        self._token = token
        self.uses_tls = wants_tls
        self._transcript = b""

    def respond(self, greeting: bytes) -> bytes:
        if not greeting.startswith(_NAME):
            raise PeerError("it does not speak splitserve's protocol")
        if not greeting.startswith(_MAGIC):
            raise PeerError(
                "it runs another release of splitserve; install the same version on both"
            )
        proposal = secrets.token_bytes(_NONCE_BYTES) + bytes([self.uses_tls])
        self._transcript = greeting + proposal
        return proposal + token_mac(self._token, b"caller", self._transcript)

    def check(self, verdict: bytes) -> None:
        expected = token_mac(self._token, b"listener", self._transcript + verdict[:1])
        if not hmac.compare_digest(verdict[1:], expected):
            raise PeerError(f"the cluster token differs; set the same {TOKEN_VARIABLE} on both")
        self.uses_tls |= bool(verdict[0])


def tls_seed(token: str) -> bytes:
    """The private key of the cluster's certificate authority. No MAC that travels equals it."""
    return token_mac(token, b"tls authority", b"")


def token_mac(token: str, purpose: bytes, data: bytes) -> bytes:
    """`purpose` keeps a MAC that was made for one use from passing for another."""
    return hmac.digest(token.encode(errors="surrogateescape"), purpose + data, "sha256")

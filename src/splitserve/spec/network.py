"""Where a process may listen, and how two processes prove that they share the cluster token.

    listener -> greeting:  magic, nonce
    caller   -> response:  nonce, whether it wants TLS, MAC(token, "caller", all so far)
    listener -> verdict:   whether TLS follows, MAC(token, "listener", all so far); or zeros

Each part has a fixed size, so a stranger can make us read only a few bytes. The token itself never
travels. TLS follows if either end wants it, and the MACs keep a relay from changing that.
"""

import hmac
import os
import re
import reprlib
import secrets
from typing import Literal

import msgspec

from splitserve.spec.errors import ConfigError, PeerError

TOKEN_VARIABLE = "SPLITSERVE_CLUSTER_TOKEN"
HANDSHAKE_TIMEOUT_S = 10.0

_NAME = b"splitserve/"
_MAGIC = _NAME + b"2"
_NONCE_BYTES = 16
_MAC_BYTES = 32
VERDICT_BYTES = 1 + _MAC_BYTES
GREETING_BYTES = len(_MAGIC) + _NONCE_BYTES
RESPONSE_BYTES = _NONCE_BYTES + VERDICT_BYTES


class Fabric(msgspec.Struct, frozen=True, kw_only=True):
    """How Mooncake and NIXL reach their peers."""

    protocol: Literal["tcp", "rdma"] = "tcp"
    devices: tuple[str, ...] = ()  # none: whichever the library finds
    etcd: str | None = None  # HOST:PORT for Mooncake's metadata; None: its peer-to-peer handshake


class Network(msgspec.Struct, frozen=True, kw_only=True):
    token: str
    host: str = "127.0.0.1"
    ports: tuple[int, int] | None = None  # first and last
    fabric: Fabric = Fabric()
    trust_network: bool = False  # `tcp` KV goes without TLS, if the other end says so too

    def __repr__(self) -> str:
        return f"Network(host={self.host!r}, ports={self.ports})"


def cluster_token() -> str | None:
    # A token that was read from a file often ends in a newline.
    return os.environ.get(TOKEN_VARIABLE, "").strip() or None


def required_cluster_token() -> str:
    if token := cluster_token():
        return token
    raise ConfigError(
        f"set {TOKEN_VARIABLE} to one secret for every router and instance, such as the output of "
        "`openssl rand -hex 32`"
    )


def parse_port_range(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,5})\s*[-:]\s*(\d{1,5})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= 65535:
        raise ConfigError(f"--port-range is FIRST-LAST, such as 20000-20100, not {text!r}")
    return int(match[1]), int(match[2])


def parse_host_and_port(text: str, what: str, scheme: str, lowest_port: int = 1) -> tuple[str, int]:
    """The scheme may be left out."""
    name = r"\[(?P<v6>[0-9a-fA-F:.]+)\]|(?P<host>[a-zA-Z0-9_-]{1,63}(\.[a-zA-Z0-9_-]{1,63})*)"
    match = re.fullmatch(rf"({scheme}://)?({name}):(?P<port>[0-9]{{1,5}})/?", text.strip())
    if not match or not lowest_port <= int(match["port"]) <= 65535:
        raise ConfigError(f"{what} is HOST:PORT, not {reprlib.repr(text)}")
    return match["v6"] or match["host"], int(match["port"])


class ListenerHandshake:
    def __init__(self, token: str, *, wants_tls: bool = False) -> None:
        self._token = token
        self.uses_tls = wants_tls
        self.greeting = _MAGIC + secrets.token_bytes(_NONCE_BYTES)

    def judge(self, response: bytes) -> tuple[bool, bytes]:
        """Whether the caller knows the token, and the verdict to send."""
        transcript = self.greeting + response[:-_MAC_BYTES]
        if not hmac.compare_digest(
            response[-_MAC_BYTES:], _mac(self._token, b"caller", transcript)
        ):
            return False, bytes(VERDICT_BYTES)
        self.uses_tls |= bool(response[_NONCE_BYTES])
        decision = bytes([self.uses_tls])
        return True, decision + _mac(self._token, b"listener", transcript + decision)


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
        offer = secrets.token_bytes(_NONCE_BYTES) + bytes([self.uses_tls])
        self._transcript = greeting + offer
        return offer + _mac(self._token, b"caller", self._transcript)

    def check(self, verdict: bytes) -> None:
        expected = _mac(self._token, b"listener", self._transcript + verdict[:1])
        if not hmac.compare_digest(verdict[1:], expected):
            raise PeerError(f"the cluster token differs; set the same {TOKEN_VARIABLE} on both")
        self.uses_tls |= bool(verdict[0])


def tls_seed(token: str) -> bytes:
    """The private key of the cluster's certificate authority. No MAC that travels equals it."""
    return _mac(token, b"tls authority", b"")


def _mac(token: str, purpose: bytes, data: bytes) -> bytes:
    return hmac.digest(token.encode(errors="surrogateescape"), purpose + data, "sha256")

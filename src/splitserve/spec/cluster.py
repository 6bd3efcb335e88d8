"""What instances and routers post for each other to find, over HTTP or in etcd.

Each notice is sealed with the cluster token, so whoever carries it need not be trusted. A notice
admits nobody by itself: the router then dials the instance, and each proves the token to the other.
"""

import hmac
from typing import Self, TypeVar

import msgspec

from splitserve.spec.errors import PeerError
from splitserve.spec.peers import PROTOCOL_VERSION, Fingerprint, InstanceInfo

MAX_NOTICE_BYTES = 1 << 18
JOIN_PATH = "/cluster/join"

_SEAL_BYTES = 64
_Notice = TypeVar("_Notice", "Announcement", "Terms")


class WrongTokenError(PeerError):
    """A notice that was not sealed with our token."""


class Announcement(msgspec.Struct, frozen=True, tag=True):
    instance: InstanceInfo | None  # None: not ready, and only asking for the terms


class Terms(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """The fingerprint that a router admits. What is None, its first instance will decide."""

    protocol: int = PROTOCOL_VERSION
    model: str
    dtype: str | None
    block_size: int
    kv_format: str | None = None

    @classmethod
    def of(cls, fingerprint: Fingerprint) -> Self:
        return cls(**msgspec.structs.asdict(fingerprint))

    def objection(self, offered: "Fingerprint | Terms", whose: str) -> str | None:
        """The first field that differs, with both values. `whose` says who holds these terms."""
        for field in Fingerprint.__struct_fields__:
            wanted, given = getattr(self, field), getattr(offered, field)
            if None not in (wanted, given) and wanted != given:
                name = "model digest" if field == "model" else field
                return f"its {name} is {given}, and that of {whose} is {wanted}; {_CURES[field]}"
        return None


_CURES = {
    "protocol": "install the same version of splitserve on both",
    "model": "give both the same checkpoint",
    "dtype": "give both the same --dtype",
    "block_size": "give both the same --block-size",
    "kv_format": "give both the same --backend, and on unlike CPUs the same SPLITSERVE_CPU_ISA",
}


def seal(token: str, notice: Announcement | Terms) -> bytes:
    """A line of hex, and then the notice as JSON that an operator can read."""
    body = msgspec.json.encode(notice)
    return _seal_of(token, body) + b"\n" + body


def unseal(token: str, sealed: bytes, kind: type[_Notice]) -> _Notice:
    if len(sealed) > MAX_NOTICE_BYTES:
        raise PeerError(f"a notice is at most {MAX_NOTICE_BYTES} bytes")
    body = sealed[_SEAL_BYTES + 1 :]
    if not hmac.compare_digest(sealed[:_SEAL_BYTES], _seal_of(token, body)):
        raise WrongTokenError("the cluster token differs")
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.DecodeError as error:
        raise PeerError(f"a notice can't be read ({error}); {_CURES['protocol']}") from None


def _seal_of(token: str, body: bytes) -> bytes:
    key = token.encode(errors="surrogateescape")
    return hmac.digest(key, b"notice" + body, "sha256").hex().encode()

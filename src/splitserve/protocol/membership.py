"""What instances and routers post for each other to find, over HTTP or in etcd.

Each notice is sealed with the cluster token, so whoever carries it need not be trusted. A notice
admits nobody by itself: the router then dials the instance, and each proves the token to the other.
An instance acts only on an answer that names its ticket, so an old answer tells it nothing.
"""

import hmac
import re
import secrets
from typing import Self, TypeVar

import msgspec

from splitserve.errors import PeerError
from splitserve.protocol.handshake import token_mac
from splitserve.protocol.instance_info import PROTOCOL_VERSION, Fingerprint, InstanceInfo

MAX_NOTICE_BYTES = 1 << 18
JOIN_PATH = "/cluster/join"

_SEAL_BYTES = 64
_TICKET = re.compile(rb'[0-9a-f]{64}\n\{"type":"Announcement","ticket":"([0-9a-f]{16})"')
_Notice = TypeVar("_Notice", "Announcement", "Answer")


class WrongTokenError(PeerError):
    """A notice that was not sealed with our token."""


class NoJoinersError(PeerError):
    """The address is that of `splitserve serve`."""


class Announcement(msgspec.Struct, frozen=True, tag=True):
    ticket: str  # random, and new for each process
    instance: InstanceInfo | None  # None: not ready, and only asking for the terms
    wants_members: bool = False  # as `splitserve doctor` does


class CompatibilityKey(msgspec.Struct, frozen=True, kw_only=True):
    """The fingerprint that a router admits. What is None, its first instance will decide."""

    protocol: int = PROTOCOL_VERSION
    quantization: str | None = None
    model: str
    weights_version: str | None = None
    dtype: str | None
    block_size: int
    kv_format: str | None = None

    @classmethod
    def of(cls, fingerprint: Fingerprint) -> Self:
        return cls(**msgspec.structs.asdict(fingerprint))

    def objection(self, offered: "Fingerprint | CompatibilityKey", whose: str) -> str | None:
        """The first field that differs, with both values. `whose` says who holds these terms."""
        for field in Fingerprint.__struct_fields__:
            wanted, given = getattr(self, field), getattr(offered, field)
            if None not in (wanted, given) and wanted != given:
                name = _NAMES.get(field, field)
                return f"its {name} is {given}, and that of {whose} is {wanted}; {_CURES[field]}"
        return None


class MemberStatus(msgspec.Struct, frozen=True, omit_defaults=True):
    has_joined: bool = False
    trouble: str | None = None  # why the router's last call to the instance failed


class Answer(msgspec.Struct, frozen=True, tag=True):
    terms: CompatibilityKey
    standings: dict[str, MemberStatus]  # by ticket
    members: tuple[InstanceInfo, ...] = ()  # only for whoever asked


_NAMES = {"model": "model digest", "weights_version": "weights version"}
_CURES = {
    "protocol": "install the same version of splitserve on both",
    "quantization": "give both the same checkpoint and --quantization",
    "model": "give both the same checkpoint",
    "weights_version": "give both copies of the same checkpoint files",
    "dtype": "give both the same --dtype",
    "block_size": "give both the same --block-size",
    "kv_format": "give both the same --backend",
}


def new_ticket() -> str:
    return secrets.token_hex(8)


def ticket_of(sealed: bytes) -> str | None:
    """Unverified, so that an instance with another token can be shown that it was heard."""
    match = _TICKET.match(sealed)
    return match[1].decode() if match else None


def seal(token: str, notice: Announcement | Answer) -> bytes:
    """A line of hex, and then the notice as JSON that an operator can read."""
    body = msgspec.json.encode(notice)
    return _seal_of(token, body) + b"\n" + body


def unseal(token: str, sealed: bytes, kind: type[_Notice]) -> _Notice:
    if len(sealed) > MAX_NOTICE_BYTES:
        raise PeerError(f"a notice is at most {MAX_NOTICE_BYTES} bytes")
    body = sealed[_SEAL_BYTES + 1 :]
    if not hmac.compare_digest(sealed[: _SEAL_BYTES + 1], _seal_of(token, body) + b"\n"):
        raise WrongTokenError("it is not sealed with this cluster token")
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise PeerError(f"a notice can't be read ({error}); {_CURES['protocol']}") from None


def _seal_of(token: str, body: bytes) -> bytes:
    return token_mac(token, b"notice", body).hex().encode()

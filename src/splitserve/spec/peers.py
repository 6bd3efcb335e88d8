"""How to reach an instance and its KV, and whether its KV means the same as ours."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from splitserve.spec.geometry import Layout
from splitserve.spec.model import DType
from splitserve.spec.status import Role

PROTOCOL_VERSION = 2


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Fingerprint(msgspec.Struct, frozen=True, kw_only=True):
    """What two instances must share for KV to move. Layout and pool size may differ."""

    protocol: int = PROTOCOL_VERSION
    model: str
    dtype: DType
    block_size: int
    kv_format: str


class KvEndpoint(msgspec.Struct, frozen=True, kw_only=True):
    """Where one rank's pool can be read."""

    machine: str  # equal where two processes can share memory
    addresses: dict[str, str]  # by transport, each in that transport's own form


class InstanceInfo(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    incarnation: int  # random, and new at each start
    role: Role
    address: Address
    layout: Layout
    backend: str
    fingerprint: Fingerprint
    kv_tokens: int
    max_model_len: int
    max_running: int
    pids: list[int]  # by rank
    transports: tuple[str, ...]  # by which it will read KV, best first
    endpoints: list[KvEndpoint]  # by rank


def transport_between(ours: KvEndpoint, theirs: KvEndpoint, allowed: Sequence[str]) -> str | None:
    """The first allowed transport by which our rank can read theirs."""
    for name in allowed:
        if name in theirs.addresses and (name != "shm" or ours.machine == theirs.machine):
            return name
    return None

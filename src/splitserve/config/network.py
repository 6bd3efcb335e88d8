"""Addresses, the cluster token, and where a process may listen."""

import os
import re
import reprlib
from typing import Literal, NamedTuple

import msgspec

from splitserve.errors import ConfigError

LIBRARIES = ("nixl", "mooncake")  # transports whose listeners check no token


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


TOKEN_VARIABLE = "SPLITSERVE_CLUSTER_TOKEN"


class TransferEngineConfig(msgspec.Struct, frozen=True, kw_only=True):
    """How Mooncake and NIXL reach their peers."""

    transfer_protocol: Literal["tcp", "rdma"] = "tcp"
    transfer_device: tuple[str, ...] = ()  # none: whichever the library finds
    mooncake_etcd: str | None = None  # HOST:PORT; None: Mooncake's peer-to-peer handshake


class Network(msgspec.Struct, frozen=True, kw_only=True):
    token: str
    host: str = "127.0.0.1"
    port_range: tuple[int, int] | None = None  # first and last
    transfer_engine: TransferEngineConfig = TransferEngineConfig()
    trust_network: bool = False  # `tcp` KV goes without TLS, if the other end says so too

    def __repr__(self) -> str:
        return f"Network(host={self.host!r}, port_range={self.port_range})"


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


def parse_host_and_port(text: str, what: str, scheme: str, lowest_port: int = 1) -> Address:
    """The scheme may be left out."""
    name = r"\[(?P<v6>[0-9a-fA-F:.]+)\]|(?P<host>[a-zA-Z0-9_-]{1,63}(\.[a-zA-Z0-9_-]{1,63})*)"
    match = re.fullmatch(rf"({scheme}://)?({name}):(?P<port>[0-9]{{1,5}})/?", text.strip())
    if not match or not lowest_port <= int(match["port"]) <= 65535:
        raise ConfigError(f"{what} is HOST:PORT, not {reprlib.repr(text)}")
    return Address(match["v6"] or match["host"], int(match["port"]))

"""`mooncake.json`, the one file that both halves read."""

import dataclasses
import json
import os
import reprlib
import stat
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from splitserve.spec.config import EngineConfig
from splitserve.spec.errors import ConfigError
from splitserve.spec.network import parse_host_and_port
from splitserve.spec.peers import LIBRARIES, Address

KvRole = Literal["producer", "consumer"]

_MAX_BYTES = 1 << 16
_TYPOGRAPHIC_QUOTES = "\u201c\u201d\u201e\u2018\u2019"


@dataclass(frozen=True)
class PairFile:
    producer: Address
    consumer: Address
    etcd: Address | None
    protocol: Literal["tcp", "rdma"]
    devices: str

    def applied_to(self, config: EngineConfig, role: KvRole) -> EngineConfig:
        """`--transport`, `--node-ip` and the like win, if they were given."""
        own = self.producer if role == "producer" else self.consumer
        config = dataclasses.replace(
            config,
            node_ip=config.node_ip or own.host,
            transport="mooncake" if config.transport == "auto" else config.transport,
        )
        if config.transport not in LIBRARIES:
            return config
        # People leave a card's name in the file when they fall back to tcp.
        devices = self.devices if self.protocol == "rdma" else None
        return dataclasses.replace(
            config,
            transfer_protocol="rdma" if self.protocol == "rdma" else config.transfer_protocol,
            transfer_device=config.transfer_device or devices,
            mooncake_etcd=config.mooncake_etcd or (str(self.etcd) if self.etcd else None),
        )


def read_pair_file(path: str) -> PairFile:
    fields = _Fields(path, _read_text(path))
    protocol = fields.text("protocol")
    if protocol not in ("tcp", "rdma"):
        fields.refuse("protocol", f"protocol is tcp or rdma, not {reprlib.repr(protocol)}")
    etcd = None
    if (server := fields.text("metadata_server")) != "P2PHANDSHAKE":
        scheme = server.rpartition("://")[0]
        if (backend := scheme or fields.text("metadata_backend", "") or "etcd") != "etcd":
            fields.refuse(
                "metadata_server" if scheme else "metadata_backend",
                f"metadata in {reprlib.repr(backend)} is not supported; use etcd, or set "
                "metadata_server to P2PHANDSHAKE",
            )
        etcd = fields.address("metadata_server", "etcd")
    return PairFile(
        producer=fields.address("prefill_url", "tcp"),
        consumer=fields.address("decode_url", "tcp"),
        etcd=etcd,
        protocol="rdma" if protocol == "rdma" else "tcp",
        devices=fields.text("device_name", ""),
    )


def _read_text(path: str) -> str:
    try:
        expanded = os.path.expanduser(path)
        if not stat.S_ISREG(os.stat(expanded).st_mode):  # a pipe would wait for ever
            raise ConfigError(f"{path} is not a regular file")
        with open(expanded, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(
            f"can't read {path}: {error.strerror}; check --kv-config or MOONCAKE_CONFIG_PATH"
        ) from None
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{path} is over the limit of {_MAX_BYTES >> 10} KiB")
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ConfigError(f"{path}, line {line}: this is not Unicode; save it as UTF-8") from None


class _Fields:
    def __init__(self, path: str, text: str) -> None:
        self._path, self._text = path, text
        try:
            self._values: Any = json.loads(text)
        except json.JSONDecodeError as error:
            has_curly = set(text.split("\n")[error.lineno - 1]) & set(_TYPOGRAPHIC_QUOTES)
            cause = 'it has typographic quotes; use plain " ones' if has_curly else error.msg
            raise ConfigError(f"{path}, line {error.lineno}: not valid JSON: {cause}") from None
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(self._values, dict):
            raise ConfigError(f"{path} must hold a JSON object")

    def text(self, key: str, default: str | None = None) -> str:
        value = self._values.get(key)
        if value is None:
            if default is None:
                raise ConfigError(f'{self._path} has no "{key}"; add it')
            return default
        if not isinstance(value, str):
            self.refuse(key, f"{key} is a string, not {reprlib.repr(value)}")
        return value.strip()

    def address(self, key: str, scheme: str) -> Address:
        text = self.text(key)
        try:
            return Address(*parse_host_and_port(text, key, scheme))
        except ConfigError as error:
            self.refuse(key, str(error))

    def refuse(self, key: str, cause: str) -> NoReturn:
        line = self._text.rpartition(f'"{key}"')[0].count("\n") + 1
        raise ConfigError(f"{self._path}, line {line}: {cause}") from None

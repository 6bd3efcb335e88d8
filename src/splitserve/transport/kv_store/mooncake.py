"""Mooncake Store, through its own library. The master holds names, and its clients lend memory.

    no client -> a trial one connects, in a child process -> ours connects, and reconnects by itself

The library keeps the GIL while it connects, for minutes if the master is silent. Hence the trial.
It may also write to a buffer after a read has failed, so it gets buffers of its own, and an object
is checked only after it has been copied out.
"""

import errno
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from splitserve.config.network import Address, TransferEngineConfig
from splitserve.errors import ConfigError
from splitserve.transport.kv_store.base import FORMAT_VERSION, TRAILER_BYTES, StoredObject
from splitserve.transport.memory import Bytes
from splitserve.transport.transfer_engines.mooncake import configure
from splitserve.transport.transfer_engines.requirements import import_library

FLAG = "--kv-store-mooncake"

_BUFFER_BYTES = 1 << 23  # for each thread, or one object if that is larger
_BATCH_OBJECTS = 512  # its queue overflows at about 2,000 pieces
_DIAL_TIMEOUT_S = 2.0
_TRIAL_TIMEOUT_S = 15
_RETRY_S = 5.0
_ERRORS = {-200: "its clients lend it no free memory", -900: "its master does not answer"}
_ABSENT = (-703, -704)  # still being written, or not there


class MooncakeSettings(msgspec.Struct, frozen=True):
    master: str
    host: str  # by which other clients reach this one
    engine: TransferEngineConfig
    port_range: tuple[int, int] | None = None


class MooncakeStore:
    """Implements `Store`."""

    def __init__(self, settings: MooncakeSettings, lent_bytes: int) -> None:
        self._settings, self._lent_bytes = settings, lent_bytes
        self._client: Any = None
        self._connecting = threading.Lock()
        self._retry_at, self._failure = 0.0, "not connected yet"
        self._local = threading.local()
        self._buffers: list[Bytes] = []  # all that the library knows, so none may be freed

    def connect(self) -> Any:
        """Only one thread waits for an attempt."""
        if self._client is None and self._connecting.acquire(blocking=False):
            try:
                if self._client is None and time.monotonic() >= self._retry_at:
                    _try_in_child(settings := _reachable(self._settings))
                    self._client = _new_client(settings, self._lent_bytes)
            except (OSError, ConfigError) as error:
                self._retry_at = time.monotonic() + _RETRY_S
                self._failure = getattr(error, "strerror", None) or str(error)
            finally:
                self._connecting.release()
        if self._client is None:
            raise OSError(errno.ENOTCONN, f"can't use {self._settings.master}: {self._failure}")
        return self._client

    def contains(self, names: Sequence[bytes], size_bytes: int) -> list[bool]:
        codes = self.connect().batch_is_exist([_key(name) for name in names])
        _raise_if_failed(codes)
        return [code == 1 for code in codes]

    def get(self, objects: Sequence[StoredObject]) -> list[bool]:
        client, found = self.connect(), []
        for batch, rows in self._batches(objects):
            codes = client.batch_get_into(*_arguments(batch, rows))
            _raise_if_failed([code for code in codes if code not in _ABSENT])
            for each, row, code in zip(batch, rows, codes, strict=True):
                np.copyto(each.data, row[:-TRAILER_BYTES])
                found.append(code == len(row) and row[-TRAILER_BYTES:].tobytes() == each.trailer())
                if code >= 0 and not found[-1]:
                    client.remove(_key(each.name), True)
        return found

    def put(self, objects: Sequence[StoredObject]) -> None:
        client = self.connect()
        for batch, rows in self._batches(objects):
            for each, row in zip(batch, rows, strict=True):
                np.copyto(row[:-TRAILER_BYTES], each.data)
                row[-TRAILER_BYTES:] = np.frombuffer(each.trailer(), np.uint8)
            _raise_if_failed(client.batch_put_from(*_arguments(batch, rows)))

    def used_bytes(self) -> None:
        """Only its master's own metrics say."""

    def close(self) -> None:
        """No call may be under way."""
        if self._client is not None:
            self._client.close()

    def _batches(
        self, objects: Sequence[StoredObject]
    ) -> Iterator[tuple[Sequence[StoredObject], list[Bytes]]]:
        """Some objects at a time, each with its place in this thread's buffer."""
        row_bytes = max((each.data.nbytes for each in objects), default=0) + TRAILER_BYTES
        buffer: Bytes | None = getattr(self._local, "buffer", None)
        if buffer is None or len(buffer) < row_bytes:
            buffer = np.empty(max(_BUFFER_BYTES, row_bytes), np.uint8)
            _raise_if_failed([self._client.register_buffer(buffer.ctypes.data, len(buffer))])
            self._buffers.append(buffer)
            self._local.buffer = buffer
        count = min(len(buffer) // row_bytes, _BATCH_OBJECTS)
        for start in range(0, len(objects), count):
            batch = objects[start : start + count]
            sizes = [each.data.nbytes + TRAILER_BYTES for each in batch]
            yield batch, [buffer[n * row_bytes :][:size] for n, size in enumerate(sizes)]


def _key(name: bytes) -> str:
    return f"splitserve-kv-v{FORMAT_VERSION}-{name.hex()}"


def _arguments(
    objects: Sequence[StoredObject], rows: list[Bytes]
) -> tuple[list[str], list[int], list[int]]:
    keys = [_key(each.name) for each in objects]
    return keys, [row.ctypes.data for row in rows], [len(row) for row in rows]


def _raise_if_failed(codes: Sequence[int]) -> None:
    if (code := min(codes, default=0)) < 0:
        raise OSError(errno.EIO, _ERRORS.get(code, f"Mooncake gave error {code}"))


def _reachable(settings: MooncakeSettings) -> MooncakeSettings:
    """Other machines can't read the memory that is lent at a loopback address, our default."""
    with socket.create_connection(Address.parse(settings.master), _DIAL_TIMEOUT_S) as connection:
        route = connection.getsockname()[0]
    return (
        msgspec.structs.replace(settings, host=route) if settings.host == "127.0.0.1" else settings
    )


def _try_in_child(settings: MooncakeSettings) -> None:
    try:
        trial = subprocess.run(
            [sys.executable, "-P", "-m", __name__, msgspec.json.encode(settings)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            timeout=_TRIAL_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"no Mooncake master answered in {_TRIAL_TIMEOUT_S} s") from None
    if trial.returncode:
        said = trial.stdout.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(said or f"a trial client ended with status {trial.returncode}")


def _new_client(settings: MooncakeSettings, lent_bytes: int) -> Any:
    engine = settings.engine
    host = configure(settings.host, engine, settings.port_range)
    client = import_library("mooncake", engine, ".store", FLAG).MooncakeDistributedStore()
    protocol, devices = engine.transfer_protocol, ",".join(engine.transfer_device)
    code = client.setup(host, "P2PHANDSHAKE", lent_bytes, 0, protocol, devices, settings.master)
    _raise_if_failed([code])
    return client


if __name__ == "__main__":
    signal.alarm(_TRIAL_TIMEOUT_S + 1)  # in case the parent is killed meanwhile
    try:
        trial_client = _new_client(msgspec.json.decode(sys.argv[1], type=MooncakeSettings), 0)
    except (OSError, ConfigError) as failure:
        print(getattr(failure, "strerror", None) or failure, flush=True)
        os._exit(1)
    os._exit(0)  # the library's threads would hold up Python's shutdown

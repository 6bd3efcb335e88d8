"""The interface that every store implements, and the checksum that follows each object."""

import struct
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from zlib_ng.zlib_ng import crc32  # four times as fast as the standard library's

from splitserve.transport.memory import Bytes

FORMAT_VERSION = 1
NAME_BYTES = 16

_TRAILER = struct.Struct(f"<{NAME_BYTES}sI")
TRAILER_BYTES = _TRAILER.size


class StoredObject(NamedTuple):
    name: bytes
    data: Bytes  # flat and contiguous

    def trailer(self) -> bytes:
        """It has the name too, so that the right bytes in the wrong place don't pass."""
        return _TRAILER.pack(self.name, crc32(self.data.data, crc32(self.name)))


class Store(Protocol):
    """Safe to call from many threads. A call may block, and raises `OSError` if the store fails.

    Other processes may add and evict objects at any time.
    """

    def contains(self, names: Sequence[bytes], size_bytes: int) -> list[bool]:
        """This counts as a use of each, and of the first one last."""

    def get(self, objects: Sequence[StoredObject]) -> list[bool]:
        """Fill each one's data. False: it is missing, or was damaged and is now deleted."""

    def put(self, objects: Sequence[StoredObject]) -> None:
        """One that is there already may stay as it is."""

    def used_bytes(self) -> int | None:
        """Of the whole store, if that is known."""

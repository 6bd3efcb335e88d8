"""Keeps a folder to its size, among any number of processes.

A file's mtime is its last use. The index has the folder's size, and a queue of the files as one
scan found them, the oldest at its end. Eviction pops that queue, and passes over files that have
been used since. So it is exactly LRU, and a scan is needed only when the queue or the index is
gone.

Room is counted before a file is made and after one is deleted, so a crash can only count too much.
The next scan puts that right.
"""

import contextlib
import errno
import fcntl
import os
import re
import struct
import time
import zlib
from collections.abc import Iterator

import numpy as np

from splitserve.transport.kv_store.base import NAME_BYTES, TRAILER_BYTES
from splitserve.transport.kv_store.folder import closing_fd, free_bytes, open_file

_INDEX = "index"
_HEADER = struct.Struct("<QI")  # bytes in use, and the CRC-32 of that number
_RECORD = struct.Struct(f"<{NAME_BYTES}sQq")  # a file's name, size of data and mtime
_FILE_NAME = re.compile(rf"([0-9a-f]{{{2 * NAME_BYTES}}})-(0|[1-9][0-9]{{0,14}})\.kv")
_PAGE_BYTES = 4096
_ENTRY_BYTES = 128  # for a file's place in the folder and in the index
_POP_RECORDS = 64
_LOCK_TIMEOUT_S = 30.0
_LOCK_POLL_S = 0.001


def file_name(name: bytes, size_bytes: int) -> str:
    return f"{name.hex()}-{size_bytes}.kv"


def room_for(size_bytes: int) -> int:
    return -(-(size_bytes + TRAILER_BYTES) // _PAGE_BYTES) * _PAGE_BYTES + _ENTRY_BYTES


def read_used_bytes(folder: int) -> int | None:
    """Needs no lock. None if the index is missing or damaged."""
    try:
        with closing_fd(open_file(folder, _INDEX, os.O_RDONLY)) as index:
            header = os.pread(index, _HEADER.size, 0)
    except FileNotFoundError:
        return None
    used_bytes = int.from_bytes(header[:8], "little")
    return used_bytes if header == _header(used_bytes) else None


@contextlib.contextmanager
def locked_index(folder: int) -> Iterator["DiskIndex"]:
    """The lock is the folder's own, so it holds even if the index is deleted."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_S
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        if time.monotonic() > deadline:
            raise OSError(errno.EBUSY, f"another process has locked it for {_LOCK_TIMEOUT_S:g} s")
        time.sleep(_LOCK_POLL_S)
    try:
        with closing_fd(open_file(folder, _INDEX, os.O_RDWR | os.O_CREAT)) as index:
            yield DiskIndex(folder, index)
    finally:
        fcntl.flock(folder, fcntl.LOCK_UN)


class DiskIndex:
    def __init__(self, folder: int, index: int) -> None:
        self._folder, self._index = folder, index
        self.used_bytes = 0
        if (used_bytes := read_used_bytes(folder)) is None:
            self._scan()
        else:
            self.used_bytes = used_bytes

    def reserve(self, size_bytes: int, limit_bytes: int) -> None:
        """Evict until `size_bytes` more are within the limit, or until nothing is left."""
        has_scanned = False
        while self.used_bytes + size_bytes > limit_bytes:
            if not self._evict_some(limit_bytes - size_bytes, spares_used=not has_scanned):
                if has_scanned:
                    break
                self._scan()
                has_scanned = True
        self.used_bytes += size_bytes
        os.pwrite(self._index, _header(self.used_bytes), 0)

    def _evict_some(self, wanted_bytes: int, *, spares_used: bool) -> bool:
        """False if the queue is empty."""
        count = max(0, os.fstat(self._index).st_size - _HEADER.size) // _RECORD.size
        first = max(0, count - _POP_RECORDS)
        start = _HEADER.size + first * _RECORD.size
        tail = os.pread(self._index, (count - first) * _RECORD.size, start)
        records = list(_RECORD.iter_unpack(tail[: len(tail) - len(tail) % _RECORD.size]))
        while records and self.used_bytes > wanted_bytes:
            name, size_bytes, used_at = records.pop()
            file = file_name(name, size_bytes)
            with contextlib.suppress(FileNotFoundError):
                if not spares_used or os.lstat(file, dir_fd=self._folder).st_mtime_ns == used_at:
                    os.unlink(file, dir_fd=self._folder)
                    self.used_bytes = max(0, self.used_bytes - room_for(size_bytes))
        os.ftruncate(self._index, start + len(records) * _RECORD.size)
        return count > 0

    def _scan(self) -> None:
        """Only files with our form of name are counted, so no other is ever deleted."""
        found, self.used_bytes = bytearray(), 0
        with os.scandir(self._folder) as entries:
            for entry in entries:
                match = _FILE_NAME.fullmatch(entry.name)
                with contextlib.suppress(FileNotFoundError):
                    if match and entry.is_file(follow_symlinks=False):
                        used_at, size_bytes = entry.stat().st_mtime_ns, int(match[2])
                        found += _RECORD.pack(bytes.fromhex(match[1]), size_bytes, used_at)
                        self.used_bytes += room_for(size_bytes)
        records = np.frombuffer(found, "<i8").reshape(-1, _RECORD.size // 8)
        queue = records[np.argsort(-records[:, -1])]
        # The queue must fit even on a full disk, or nothing could be evicted there.
        room_bytes = max(free_bytes(self._folder), _PAGE_BYTES - _HEADER.size)
        queue = queue[-(room_bytes // _RECORD.size) :]
        written = os.pwrite(self._index, _header(self.used_bytes) + queue.tobytes(), 0)
        os.ftruncate(self._index, written)


def _header(used_bytes: int) -> bytes:
    return _HEADER.pack(used_bytes, zlib.crc32(used_bytes.to_bytes(8, "little")))

"""A KV pool in host memory. Pages are committed as they are first written."""

import contextlib
import ctypes
import errno
import mmap
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from splitserve.errors import ConfigError
from splitserve.protocol.kv_pool import PoolShape
from splitserve.transport.base import PageRange, Region
from splitserve.transport.pieces import PageSpan, copy

Bytes = NDArray[np.uint8]

_DIRECT_PIECE_BYTES = 1 << 16
_BATCH_BYTES = 1 << 20
_MADV_POPULATE_WRITE = 23
_madvise = ctypes.CDLL(None).madvise  # `mmap.madvise` would keep the GIL
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_LIMITS = {errno.ENOMEM: "`ulimit -v` or `ulimit -d`", errno.EFBIG: "`ulimit -f`"}


class PoolTooLargeError(ConfigError, OSError):
    """The system refused the mapping. It is an `OSError` too, for a transfer that is staging."""


class HostPool:
    """Implements `Pool` and `RegisteredPool`. Large contiguous pieces are used in place.

    Small or strided ones are packed in batches, since a system call costs more than copying them.
    """

    def __init__(self, shape: PoolShape, *, shareable: bool) -> None:
        self.shape = shape
        self.fd: int | None = None
        try:
            if shareable:
                self.fd = shared_file("splitserve-kv", shape.size_bytes)
                memory = mmap.mmap(self.fd, shape.size_bytes)
            else:
                # Private memory can have huge pages, which most systems deny to shared memory.
                memory = mmap.mmap(-1, shape.size_bytes, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            if error.errno not in _LIMITS:
                raise
            raise PoolTooLargeError(
                f"can't map {shape.size_bytes >> 20:,} MiB of KV ({error.strerror}); raise "
                f"{_LIMITS[error.errno]}, or lower --kv-cache-tokens, --swap-space or "
                "--kv-store-ram"
            ) from None
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        self.array: Bytes = np.frombuffer(memory, np.uint8).reshape(shape.dims)

    @property
    def region(self) -> Region:
        return Region(self.array.ctypes.data, self.array.nbytes, None)

    def commit(self, start: int, end: int) -> bool:
        """Fault these bytes in, and change none. False where that fails, as before Linux 5.14."""
        start -= start % mmap.PAGESIZE
        return not _madvise(self.array.ctypes.data + start, end - start, _MADV_POPULATE_WRITE)

    def span(self, pages: PageRange) -> PageSpan:
        return PageSpan(self.array.ctypes.data, self.shape, pages)

    def staging(self, size_bytes: int) -> Bytes:
        # Aligned as a pool is: some CPUs copy at half speed between addresses that nearly are.
        return HostPool(PoolShape(1, 1, 1, size_bytes), shareable=False).array.reshape(-1)

    def pack(self, pages: PageRange, buffer: Bytes) -> None:
        view = self._view(pages)
        for block, packed in zip(pages.blocks, buffer.reshape(-1, *view.shape[1:]), strict=True):
            packed[...] = view[block]

    def unpack(self, buffer: Bytes, pages: PageRange) -> None:
        shape = pages.within(self.shape)
        assert buffer.nbytes == shape.size_bytes
        copy(PageSpan.packed(buffer.ctypes.data, shape), self.span(pages))

    def read(self, pages: PageRange) -> Iterator[memoryview]:
        view = self._view(pages)
        if _is_direct(view):
            pieces = (view[block] for block in pages.blocks)
        else:
            pieces = (np.ascontiguousarray(view[each.blocks]) for each in _batches(view, pages))
        return (piece.data.cast("B") for piece in pieces)

    def write(self, pages: PageRange) -> Iterator[memoryview]:
        view = self._view(pages)
        if _is_direct(view):
            yield from self.read(pages)
            return
        for batch in _batches(view, pages):
            packed = np.empty((len(batch.blocks), *view.shape[1:]), np.uint8)
            yield packed.data.cast("B")
            self.unpack(packed, batch)

    def _view(self, pages: PageRange) -> Bytes:
        return self.array.reshape(pages.view_of(self.shape).dims)[:, *pages.rectangle]


def _is_direct(view: Bytes) -> bool:
    piece: Bytes = view[0]
    return piece.flags.c_contiguous and piece.nbytes >= _DIRECT_PIECE_BYTES


def _batches(view: Bytes, pages: PageRange) -> Iterator[PageRange]:
    return pages.batches(max(1, _BATCH_BYTES // view[0].nbytes))


def shared_file(name: str, size_bytes: int) -> int:
    """Memory with no path: a container's small /dev/shm is no limit, and a kill leaves nothing."""
    fd = os.memfd_create(name)
    os.ftruncate(fd, size_bytes)
    return fd


def machine_id() -> str:
    """Equal where two processes can pass each other memory: one kernel, one network namespace."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()

"""A KV pool in host memory. Pages are committed as they are first written."""

import contextlib
import mmap
import os
import socket
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from splitserve.spec.kv import PoolShape

Bytes = NDArray[np.uint8]


class HostPool:
    def __init__(self, shape: PoolShape, *, shareable: bool) -> None:
        self.shape = shape
        self.fd: int | None = None
        if shareable:
            self.fd = shared_file("splitserve-kv", shape.size_bytes)
            memory = mmap.mmap(self.fd, shape.size_bytes)
        else:
            # Private memory can have huge pages, which most systems deny to shared memory.
            memory = mmap.mmap(-1, shape.size_bytes, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        self.array: Bytes = np.frombuffer(memory, np.uint8).reshape(shape.dims)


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

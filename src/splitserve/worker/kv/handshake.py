"""Two spare blocks at the end of every pool, for the KV handshake between two instances.

The first always holds a known pattern for peers to read. What we read from them goes in the second.
"""

import hashlib

from splitserve.transport.base import PageRange, Pool

SPARE_BLOCKS = 2


def pattern(rank: int, size_bytes: int) -> bytes:
    """A rank's first spare block. No two pages are alike, so a misplaced one shows too."""
    return hashlib.shake_128(f"rank {rank}".encode()).digest(size_bytes)


def put(pool: Pool, pages: PageRange, contents: bytes) -> None:
    rest = memoryview(contents)
    for piece in pool.write(pages):
        piece[:], rest = rest[: len(piece)], rest[len(piece) :]


def get(pool: Pool, pages: PageRange) -> bytes:
    return b"".join(bytes(piece) for piece in pool.read(pages))

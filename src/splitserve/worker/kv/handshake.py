"""Two spare blocks at the end of every pool, for the KV handshake between two instances.

The first always holds a known pattern for peers to read. What we read from them goes in the second.
"""

import hashlib

from splitserve.transport.base import PageRange, Pool

SPARE_BLOCKS = 2


def pattern(rank: int, layers: range, heads: range, page_bytes: int) -> bytes:
    """Every page of every rank has its own, so a misplaced one shows too."""
    names = (f"{rank} {layer} {head}".encode() for layer in layers for head in heads)
    return b"".join(hashlib.shake_128(name).digest(page_bytes) for name in names)


def put(pool: Pool, pages: PageRange, contents: bytes) -> None:
    rest = memoryview(contents)
    for piece in pool.write(pages):
        piece[:], rest = rest[: len(piece)], rest[len(piece) :]


def get(pool: Pool, pages: PageRange) -> bytes:
    return b"".join(bytes(piece) for piece in pool.read(pages))

"""Two spare blocks at the end of every pool, by which a pair of instances proves its path.

The first always holds a known pattern for peers to read. What we read from them goes in the second.
"""

import hashlib
from collections.abc import Iterable

from splitserve.transport.base import PageRange, Pool

SPARE_BLOCKS = 2


def pattern(layers: Iterable[int], heads: range, page_bytes: int) -> bytes:
    """Every cell of the whole model has its own, so a misplaced one shows too."""
    names = (f"{layer} {head}".encode() for layer in layers for head in heads)
    return b"".join(hashlib.shake_128(name).digest(page_bytes) for name in names)


def put(pool: Pool, window: PageRange, contents: bytes) -> None:
    rest = memoryview(contents)
    for piece in pool.write(window):
        piece[:], rest = rest[: len(piece)], rest[len(piece) :]


def get(pool: Pool, window: PageRange) -> bytes:
    return b"".join(bytes(piece) for piece in pool.read(window))

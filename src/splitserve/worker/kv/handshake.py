"""Two spare blocks at the end of every pool, for the KV handshake between two instances.

The first always holds its rank's `pattern` for peers to read. What we read from them goes in the
second.
"""

import numpy as np

from splitserve.transport.base import PageRange, Pool

SPARE_BLOCKS = 2


def pattern(seed: int, size_bytes: int) -> bytes:
    """No two pages of it are alike, so a misplaced one shows too."""
    words = np.random.SFC64(seed).random_raw(-(-size_bytes // 8))
    return np.asarray(words).tobytes()[:size_bytes]


def put(pool: Pool, pages: PageRange, contents: bytes) -> None:
    rest = memoryview(contents)
    for piece in pool.write(pages):
        piece[:], rest = rest[: len(piece)], rest[len(piece) :]


def get(pool: Pool, pages: PageRange) -> bytes:
    return b"".join(bytes(piece) for piece in pool.read(pages))
